/* Programs for sweeps and faults: each case has one flaw, or only seems to. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/wait.h>

#include "rig.h"

#define HUGE (64 << 20)

static struct ibv_context *open_or_give_up(void)
{
    struct ibv_device **list = ibv_get_device_list(NULL);
    struct ibv_context *context = ibv_open_device(list[0]);
    ibv_free_device_list(list);
    if (!context)
        exit(3);
    return context;
}

static void loops_and_gives_up_cleanly(void)
{
    struct ibv_context *context = open_or_give_up();
    struct ibv_pd *pds[50];
    int count = 0;
    while (count < 50 && (pds[count] = ibv_alloc_pd(context)))
        count++;
    bool failed = count < 50;
    while (count)
        ibv_dealloc_pd(pds[--count]);
    ibv_close_device(context);
    exit(failed);
}

static void trusts_the_result(void)
{
    struct ibv_context *context = open_or_give_up();
    struct ibv_pd *pd = ibv_alloc_pd(context); /* the failed call */
    printf("%p\n", (void *)pd->context);       /* the crash */
    ibv_dealloc_pd(pd);
    ibv_close_device(context);
}

static void waits_for_ever(void)
{
    struct ibv_context *context = open_or_give_up();
    struct ibv_pd *pd = ibv_alloc_pd(context);
    while (!pd)
        pause();
    ibv_dealloc_pd(pd);
    ibv_close_device(context);
}

static void frees_twice(void)
{
    struct ibv_context *context = open_or_give_up();
    char *volatile buffer = malloc(8);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    if (pd)
        ibv_dealloc_pd(pd);
    else
        free(buffer);
    free(buffer);
    ibv_close_device(context);
}

static void leave(int number)
{
    _exit(!number);
}

/* Servers that hold a PD when they are told to stop. */
static void dies_of_sigterm(void)
{
    ibv_alloc_pd(open_or_give_up());
    pause();
}

static void exits_on_sigterm(void)
{
    signal(SIGTERM, leave);
    dies_of_sigterm();
}

static void tidies_badly_on_sigterm(void)
{
    sigset_t term;
    sigemptyset(&term);
    sigaddset(&term, SIGTERM);
    sigprocmask(SIG_BLOCK, &term, NULL);
    struct ibv_context *context = open_or_give_up();
    ibv_alloc_pd(context); /* the forgotten PD */
    sigwait(&term, &(int){ 0 });
    ibv_close_device(context);
}

static void child_leaks(void)
{
    pid_t child = fork();
    if (!child)
        _exit(!open_or_give_up());
    CHECK(!status_of(child));
}

static void connect_hosts(struct endpoint *a, struct endpoint *b)
{
    equip(a, open_host("node0"));
    equip(b, open_host("node1"));
    connect_pair(a, b);
}

/* Prints the status of a 64 MiB WRITE, and how many of its bytes arrived. */
static void huge_write(void)
{
    struct endpoint ends[2] = { 0 };
    for (int i = 0; i < 2; i++) {
        CHECK(ends[i].pd = ibv_alloc_pd(open_host(i ? "node1" : "node0")));
        CHECK(ends[i].buffer = calloc(1, HUGE));
        CHECK(ends[i].mr = ibv_reg_mr(ends[i].pd, ends[i].buffer, HUGE, ALL_ACCESS));
        equip(&ends[i], ends[i].pd->context);
    }
    connect_pair(&ends[0], &ends[1]);
    memset(ends[0].buffer, 1, HUGE);
    CHECK(!post(&ends[0], IBV_WR_RDMA_WRITE, HUGE));
    struct ibv_wc wc;
    while (!ibv_poll_cq(ends[0].cq, 1, &wc))
        usleep(1000);
    printf("%d %zu\n", wc.status, strnlen(ends[1].buffer, HUGE));
}

/* Prints what each data verb returns, three times over. */
static void data_verbs(void)
{
    struct endpoint a = { 0 }, b = { 0 };
    connect_hosts(&a, &b);
    for (int i = 0; i < 3; i++) {
        struct ibv_recv_wr *bad, wr = { 0 };
        int received = ibv_post_recv(b.qp, &wr, &bad), sent = post(&a, IBV_WR_RDMA_WRITE, 8);
        int armed = ibv_req_notify_cq(b.cq, 0), polled = ibv_poll_cq(b.cq, 1, &(struct ibv_wc){ 0 });
        printf("%d,%d,%d,%d ", received, sent, armed, polled);
    }
}

static void *allocate_a_pd(void *context)
{
    return ibv_alloc_pd(context);
}

/* Ends while its other thread is still paused. */
static void overtakes_a_paused_thread(void)
{
    pthread_t thread;
    struct ibv_context *context = open_or_give_up();
    pthread_create(&thread, NULL, allocate_a_pd, context);
    CHECK(!system("hca-emu ctl wait fault 1"));
    CHECK(ibv_create_cq(context, 1, NULL, NULL, 0));
    CHECK(pthread_tryjoin_np(thread, NULL) == EBUSY);
}

static struct ibv_pd *shared_pd;
static atomic_int pds_made;

static void *need_the_shared_pd(void *context)
{
    if (!shared_pd) {
        shared_pd = ibv_alloc_pd(context); /* the race */
        pds_made++;
    }
    return NULL;
}

static void initialises_lazily_without_a_lock(void)
{
    pthread_t thread;
    struct ibv_context *context = open_or_give_up();
    pthread_create(&thread, NULL, need_the_shared_pd, context);
    usleep(200000);
    need_the_shared_pd(context);
    pthread_join(thread, NULL);
    CHECK(pds_made == 1);
}

const struct test_case cases[] = {
    CASE(initialises_lazily_without_a_lock),
    CASE(loops_and_gives_up_cleanly),
    CASE(trusts_the_result),
    CASE(waits_for_ever),
    CASE(frees_twice),
    CASE(dies_of_sigterm),
    CASE(exits_on_sigterm),
    CASE(tidies_badly_on_sigterm),
    CASE(child_leaks),
    CASE(huge_write),
    CASE(data_verbs),
    CASE(overtakes_a_paused_thread),
    { 0 },
};
