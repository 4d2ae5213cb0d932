/* Completion channels and async_fd behave as the kernel's descriptors do. */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>

#include "rig.h"

static struct endpoint a, b;
static struct ibv_comp_channel *channel;
static _Atomic pid_t sleeper;
static _Atomic bool interrupted, acknowledged;

static void set_up(void)
{
    b.context = open_host("node1");
    CHECK(channel = ibv_create_comp_channel(b.context));
    CHECK(b.cq = ibv_create_cq(b.context, 4, &b, channel, 0));
    connect_pair(&a, &b);
}

static void raise_cq_event(void)
{
    CHECK(!ibv_req_notify_cq(b.cq, false));
    send_one(&a, &b);
}

static void raise_qp_event(void)
{
    a.peer.rkey ^= 0x5500;
    CHECK(!post(&a, IBV_WR_RDMA_WRITE, 8));
    CHECK(readable(b.context->async_fd, -1));
}

static int get_cq_event(void)
{
    struct ibv_cq *cq;
    void *cq_context;
    int result = ibv_get_cq_event(channel, &cq, &cq_context);
    CHECK(result || (cq == b.cq && cq_context == &b));
    return result;
}

static struct ibv_async_event event;

static int get_qp_event(void)
{
    int result = ibv_get_async_event(b.context, &event);
    CHECK(result || (event.event_type == IBV_EVENT_QP_ACCESS_ERR && event.element.qp == b.qp));
    return result;
}

static void check_readiness(int fd, void (*raise_event)(void), int (*get_event)(void))
{
    CHECK(fcntl(fd, F_GETFD) == FD_CLOEXEC && !fcntl(fd, F_SETFL, O_NONBLOCK));
    CHECK(!readable(fd, 0));
    REFUSED(get_event() == -1, EAGAIN);
    raise_event();
    CHECK(readable(fd, -1) && !get_event() && !readable(fd, 0));
    REFUSED(get_event() == -1, EAGAIN);
}

static void descriptors_are_readable_only_while_they_hold_an_event(void)
{
    set_up();
    check_readiness(channel->fd, raise_cq_event, get_cq_event);
    check_readiness(b.context->async_fd, raise_qp_event, get_qp_event);
}

static void note_signal(int number)
{
    interrupted = number;
}

static void *sleep_in(void *get_event)
{
    sleeper = gettid();
    return (void *)(intptr_t)(((int (*)(void))get_event)() ? errno : 0);
}

static pthread_t interrupt_sleeper(int (*get_event)(void), int flags)
{
    pthread_t thread;
    sleeper = interrupted = 0;
    sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = note_signal, .sa_flags = flags }, NULL);
    CHECK(!pthread_create(&thread, NULL, sleep_in, get_event));
    await_asleep(&sleeper);
    pthread_kill(thread, SIGUSR1);
    while (!interrupted)
        sched_yield();
    return thread;
}

static intptr_t result_of(pthread_t thread)
{
    void *result;
    CHECK(!pthread_join(thread, &result));
    return (intptr_t)result;
}

static void a_signal_interrupts_a_wait(void)
{
    set_up();
    CHECK(result_of(interrupt_sleeper(get_cq_event, 0)) == EINTR);
    CHECK(result_of(interrupt_sleeper(get_qp_event, 0)) == EINTR);
}

static void sa_restart_resumes_a_wait(void)
{
    set_up();
    pthread_t thread = interrupt_sleeper(get_cq_event, SA_RESTART);
    raise_cq_event();
    CHECK(result_of(thread) == 0);

    thread = interrupt_sleeper(get_qp_event, SA_RESTART);
    a.peer.rkey ^= 0x5500;
    CHECK(!post(&a, IBV_WR_RDMA_WRITE, 8));
    CHECK(result_of(thread) == 0);
}

static void a_waiting_thread_can_be_cancelled(void)
{
    set_up();
    pthread_t thread = interrupt_sleeper(get_cq_event, SA_RESTART);
    CHECK(!pthread_cancel(thread) && result_of(thread) == (intptr_t)PTHREAD_CANCELED);
    raise_cq_event();
    CHECK(!get_cq_event());
}

static void a_process_with_a_channel_ends_with_its_last_thread(void)
{
    set_up();
    pthread_exit(NULL);
}

static void *destroy_qp(void *unused)
{
    CHECK(!ibv_destroy_qp(b.qp) && acknowledged);
    return unused;
}

static void *destroy_cq(void *unused)
{
    CHECK(!ibv_destroy_cq(b.cq) && acknowledged);
    return unused;
}

/* glibc counts a condition's waiters above the low three bits of __wrefs. */
static pthread_t start_until_waiting_on(pthread_cond_t *cond, void *(*destroy)(void *))
{
    pthread_t thread;
    acknowledged = false;
    CHECK(!pthread_create(&thread, NULL, destroy, NULL));
    while (!(__atomic_load_n(&cond->__data.__wrefs, __ATOMIC_RELAXED) >> 3))
        sched_yield();
    acknowledged = true;
    return thread;
}

static void destroying_waits_for_acknowledgement(void)
{
    set_up();
    raise_cq_event();
    raise_qp_event();
    CHECK(!get_cq_event() && !get_qp_event());

    pthread_t thread = start_until_waiting_on(&b.qp->cond, destroy_qp);
    ibv_ack_async_event(&event);
    result_of(thread);
    thread = start_until_waiting_on(&b.cq->cond, destroy_cq);
    ibv_ack_cq_events(b.cq, 1);
    result_of(thread);
}

static void unread_events_vanish_with_their_object(void)
{
    set_up();
    raise_cq_event();
    raise_cq_event();
    raise_qp_event();
    CHECK(readable(channel->fd, -1));
    CHECK(!ibv_destroy_qp(b.qp) && !readable(b.context->async_fd, 0));
    CHECK(ibv_destroy_comp_channel(channel) == EBUSY);
    CHECK(!ibv_destroy_cq(b.cq) && !readable(channel->fd, 0));
    CHECK(!ibv_destroy_comp_channel(channel));
}

/* With a thread asleep on the channel, and this one about to sleep on async_fd. */
static void check_fatal(const char *command)
{
    set_up();
    pthread_t thread = interrupt_sleeper(get_cq_event, SA_RESTART);
    CHECK(!system(command));
    CHECK(!ibv_get_async_event(b.context, &event) && event.event_type == IBV_EVENT_DEVICE_FATAL);
    CHECK(result_of(thread) == EIO);
    REFUSED(ibv_get_async_event(b.context, &event) == -1, EIO);
    REFUSED(!ibv_alloc_pd(b.context), EIO);
    CHECK(ibv_destroy_qp(b.qp) == EIO);
    setenv("RDMAV_ALLOW_DISASSOC_DESTROY", "1", true);
    CHECK(!ibv_destroy_qp(b.qp) && !ibv_dereg_mr(b.mr) && !ibv_destroy_cq(b.cq) && !ibv_dealloc_pd(b.pd));
    CHECK(!ibv_destroy_comp_channel(channel) && !ibv_close_device(b.context));
}

static void removing_the_device_wakes_every_sleeper(void)
{
    int count;
    check_fatal("hca-emu ctl device node1 remove");
    setenv("HCA_EMU_HOST", "node1", true);
    CHECK(ibv_get_device_list(&count) && count == 0);
}

static void outlive_the_supervisor(void)
{
    char command[32];
    snprintf(command, sizeof command, "kill -KILL %d", getppid());
    check_fatal(command);
    puts("survived");
}

const struct test_case cases[] = {
    CASE(descriptors_are_readable_only_while_they_hold_an_event),
    CASE(a_signal_interrupts_a_wait),
    CASE(sa_restart_resumes_a_wait),
    CASE(a_waiting_thread_can_be_cancelled),
    CASE(a_process_with_a_channel_ends_with_its_last_thread),
    CASE(destroying_waits_for_acknowledgement),
    CASE(unread_events_vanish_with_their_object),
    CASE(removing_the_device_wakes_every_sleeper),
    { "outlive_the_supervisor", outlive_the_supervisor },
    { 0 },
};
