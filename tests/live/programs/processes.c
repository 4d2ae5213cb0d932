/* Threads, fork and exec. The run allows few PDs, so a device that has one to give has had one back. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "rig.h"

#define THREADS 4
#define ADDITIONS 500

static struct endpoint a, b;
static _Atomic int completions;
static _Atomic bool done;

static void in_threads(void *(*body)(void *))
{
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        CHECK(!pthread_create(&threads[i], NULL, body, NULL));
    for (int i = 0; i < THREADS; i++)
        CHECK(!pthread_join(threads[i], NULL));
}

static void reap_completion(void)
{
    struct ibv_wc wc;
    if (ibv_poll_cq(a.cq, 1, &wc) == 1) {
        CHECK(wc.status == IBV_WC_SUCCESS);
        completions++;
    }
}

static void *add_ones(void *unused)
{
    for (int posted = 0; posted < ADDITIONS; reap_completion()) {
        int err = post_addition(&a, a.peer, 1);
        CHECK(!err || err == ENOMEM);
        if (!err && ++posted % 50 == 0)
            CHECK(!ibv_dereg_mr(ibv_reg_mr(a.pd, a.buffer, 64, 0)));
    }
    return unused;
}

static void threads_share_a_qp_and_a_cq(void)
{
    connect_pair(&a, &b);
    in_threads(add_ones);
    while (completions < THREADS * ADDITIONS)
        reap_completion();
    CHECK(*(uint64_t *)b.buffer == THREADS * ADDITIONS);
}

static void *poll_once(void *unused)
{
    CHECK(ibv_poll_cq(a.cq, 1, &(struct ibv_wc){ 0 }) == 0);
    return unused;
}

static void more_threads_come_and_go_than_a_run_has_room_for(void)
{
    equip(&a, open_host("node0"));
    for (int i = 0; i < 5000 / THREADS; i++)
        in_threads(poll_once);
}

static void a_child_cannot_disturb_what_it_inherits(void)
{
    connect_pair(&a, &b);
    pid_t child = fork();
    if (!child) {
        CHECK(post(&a, IBV_WR_SEND, 8) == EINVAL && ibv_poll_cq(a.cq, 1, &(struct ibv_wc){ 0 }) < 0);
        REFUSED(!ibv_reg_mr(a.pd, a.buffer, 8, 0), EINVAL);
        CHECK(!ibv_destroy_qp(a.qp) && !ibv_dereg_mr(a.mr) && !ibv_destroy_cq(a.cq) && !ibv_close_device(a.context));
        memset(b.buffer, 'c', 8);
        exit(0);
    }
    CHECK(status_of(child) == 0 && b.buffer[0] == 0);
    strcpy(a.buffer, "parent");
    send_one(&a, &b);
    CHECK(next_completion(b.cq).status == IBV_WC_SUCCESS && !strcmp(b.buffer, "parent"));
}

static void *keep_calling(void *unused)
{
    while (!done)
        lid_of(a.context);
    return unused;
}

static void a_child_uses_an_inherited_context_even_if_another_thread_was_calling(void)
{
    pthread_t thread;
    a.context = open_host("node0");
    b.context = open_host("node1");
    CHECK(!pthread_create(&thread, NULL, keep_calling, NULL));
    for (int i = 0; i < 5; i++) {
        pid_t child = fork();
        if (!child) {
            connect_pair(&a, &b);
            send_one(&a, &b);
            _exit(0);
        }
        CHECK(status_of(child) == 0);
    }
    done = true;
    CHECK(!pthread_join(thread, NULL));
}

static void take_every_pd(struct ibv_context *context)
{
    equip(&a, context);
    while (ibv_alloc_pd(context))
        ;
    CHECK(errno == ENOMEM);
}

/* Returns a stopped process that holds every PD of node0, and runs `then` when continued. */
static pid_t fork_hoarder(void (*then)(void))
{
    pid_t pid = fork();
    if (!pid) {
        take_every_pd(open_host("node0"));
        raise(SIGSTOP);
        then();
        _exit(0);
    }
    CHECK(WIFSTOPPED(status_of(pid)));
    b.context = open_host("node0");
    REFUSED(!ibv_alloc_pd(b.context), ENOMEM);
    return pid;
}

static void leave_a_raw_clone(void)
{
    if (!syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0))
        pause();
}

static void leave_a_child_and_exec(void)
{
    if (!fork())
        pause();
    execlp("sleep", "sleep", "600", NULL);
}

static void a_killed_process_has_its_objects_freed(void)
{
    pid_t hoarder = fork_hoarder(abort);
    kill(hoarder, SIGKILL);
    status_of(hoarder);
    CHECK(ibv_alloc_pd(b.context));
}

static void a_dead_process_has_its_objects_freed_though_a_raw_clone_lives_on(void)
{
    pid_t hoarder = fork_hoarder(leave_a_raw_clone);
    kill(hoarder, SIGCONT);
    CHECK(status_of(hoarder) == 0 && ibv_alloc_pd(b.context));
}

static void an_exec_frees_the_objects_though_a_child_lives_on(void)
{
    kill(fork_hoarder(leave_a_child_and_exec), SIGCONT);
    while (!ibv_alloc_pd(b.context))
        CHECK(errno == ENOMEM);
}

static void closing_a_device_frees_what_it_still_holds(void)
{
    take_every_pd(open_host("node0"));
    CHECK(!ibv_close_device(a.context) && ibv_alloc_pd(open_host("node0")));
}

const struct test_case cases[] = {
    CASE(threads_share_a_qp_and_a_cq),
    CASE(more_threads_come_and_go_than_a_run_has_room_for),
    CASE(a_child_cannot_disturb_what_it_inherits),
    CASE(a_child_uses_an_inherited_context_even_if_another_thread_was_calling),
    CASE(a_killed_process_has_its_objects_freed),
    CASE(a_dead_process_has_its_objects_freed_though_a_raw_clone_lives_on),
    CASE(an_exec_frees_the_objects_though_a_child_lives_on),
    CASE(closing_a_device_frees_what_it_still_holds),
    { 0 },
};
