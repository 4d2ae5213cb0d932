/* Makes more events than can wait for a supervisor that is not reading them. */
#include <signal.h>

#include "rig.h"

static void resume_supervisor(void)
{
    kill(getppid(), SIGCONT);
}

static void while_the_supervisor_is_stopped(void)
{
    static struct endpoint a, b;
    equip(&a, open_host("node0"));
    equip(&b, open_host("node1"));
    connect_pair(&a, &b);
    atexit(resume_supervisor);
    kill(getppid(), SIGSTOP);
    for (int i = 0; i < 1000; i++) {
        send_one(&a, &b);
        next_completion(b.cq);
    }
}

const struct test_case cases[] = { CASE(while_the_supervisor_is_stopped), { 0 } };
