/* A completion channel is readable while it holds an event and never otherwise, whatever happens to its senders. */
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>

#include "load.h"

#define PATIENCE_MS 30000
#define READERS 4

static struct ibv_comp_channel *channel;
static struct endpoint victim, own; /* the first hears from another process, and the second from itself */

static void open_channel(void)
{
    CHECK(channel = ibv_create_comp_channel(open_host("node0")));
    CHECK(!fcntl(channel->fd, F_SETFL, O_NONBLOCK));
}

static struct ibv_cq *new_cq(void)
{
    struct ibv_cq *cq = ibv_create_cq(channel->context, 1024, NULL, channel, 0);
    CHECK(cq);
    return cq;
}

static void connect_to_itself(struct endpoint *end, struct ibv_cq *cq)
{
    end->cq = cq;
    equip(end, channel->context);
    bring_up(end, address_of(end));
}

static void raise_event(struct endpoint *end)
{
    CHECK(!ibv_req_notify_cq(end->cq, false) && !post(end, IBV_WR_RDMA_WRITE, 8));
    CHECK_STATUS(next_completion(end->cq), IBV_WC_SUCCESS);
}

static void take_event(struct ibv_cq *expected)
{
    struct ibv_cq *cq;
    CHECK(readable(channel->fd, PATIENCE_MS) && !ibv_get_cq_event(channel, &cq, &(void *){ 0 }) && cq == expected);
    ibv_ack_cq_events(cq, 1);
}

static void check_empty(void)
{
    CHECK(!readable(channel->fd, 0));
    REFUSED(ibv_get_cq_event(channel, &(struct ibv_cq *){ 0 }, &(void *){ 0 }), EAGAIN);
}

static pid_t stop_a_sender(enum stop_point point)
{
    open_channel();
    connect_to_itself(&own, victim.cq = new_cq());
    victim.context = channel->context;
    return fork_stopped_sender(&victim, point);
}

static void a_sender_stopped_before_its_signal_delays_nobody_and_wakes_nobody_later(void)
{
    pid_t sender = stop_a_sender(BEFORE_SIGNAL);
    CHECK(!readable(channel->fd, 0) && !post(&own, IBV_WR_RDMA_WRITE, 8));
    take_event(own.cq);
    check_empty();
    resume_sender(sender);
    check_empty();
}

static void a_sender_stopped_after_its_signal_gives_one_event(void)
{
    pid_t sender = stop_a_sender(AFTER_SIGNAL);
    CHECK(!post(&own, IBV_WR_RDMA_WRITE, 8));
    take_event(own.cq);
    CHECK(!post(&own, IBV_WR_RDMA_WRITE, 8));
    check_empty();
    resume_sender(sender);
    check_empty();
}

static void a_stopped_senders_event_comes_when_it_continues(void)
{
    resume_sender(stop_a_sender(BEFORE_SIGNAL));
    take_event(victim.cq);
    check_empty();
}

static void a_killed_senders_event_comes_with_no_other_traffic(void)
{
    kill(stop_a_sender(BEFORE_SIGNAL), SIGKILL);
    take_event(victim.cq);
    check_empty();
}

static void a_stopped_senders_event_is_not_lost_behind_another_cqs(void)
{
    struct endpoint other = { 0 };
    stop_a_sender(BEFORE_SIGNAL);
    connect_to_itself(&other, new_cq());
    raise_event(&other);
    take_event(victim.cq);
    take_event(other.cq);
    check_empty();
}

static void a_stopped_sender_does_not_signal_for_a_destroyed_cq(void)
{
    pid_t sender = stop_a_sender(BEFORE_SIGNAL);
    CHECK(!ibv_destroy_qp(own.qp) && !ibv_destroy_qp(victim.qp) && !ibv_destroy_cq(victim.cq));
    resume_sender(sender);
    check_empty();
}

static void destroying_a_cq_leaves_just_the_events_of_the_others(void)
{
    struct endpoint doomed = { 0 };
    open_channel();
    connect_to_itself(&own, new_cq());
    connect_to_itself(&doomed, new_cq());
    for (int i = 0; i < 1000; i++) {
        raise_event(&doomed);
        raise_event(&own);
    }
    CHECK(!ibv_destroy_qp(doomed.qp) && !ibv_destroy_cq(doomed.cq));
    for (int i = 0; i < 1000; i++)
        take_event(own.cq);
    check_empty();
}

static sem_t taken;

static void *read_events(void *unused)
{
    for (struct ibv_cq *cq; !ibv_get_cq_event(channel, &cq, &(void *){ 0 }); sem_post(&taken))
        ibv_ack_cq_events(cq, 1);
    return unused;
}

static void several_readers_take_each_event_once(void)
{
    open_channel();
    connect_to_itself(&own, new_cq());
    CHECK(!fcntl(channel->fd, F_SETFL, 0) && !sem_init(&taken, 0, 0));
    for (int i = 0; i < READERS; i++)
        CHECK(!pthread_create(&(pthread_t){ 0 }, NULL, read_events, NULL));
    for (int round = 0; round < 500; round++) {
        int burst = 1 + round % (2 * READERS);
        for (int i = 0; i < burst; i++)
            raise_event(&own);
        for (int i = 0; i < burst; i++)
            CHECK(!sem_wait(&taken));
        CHECK(!readable(channel->fd, 0) && sem_trywait(&taken));
    }
}

const struct test_case cases[] = {
    CASE(a_sender_stopped_before_its_signal_delays_nobody_and_wakes_nobody_later),
    CASE(a_sender_stopped_after_its_signal_gives_one_event),
    CASE(a_stopped_senders_event_comes_when_it_continues),
    CASE(a_killed_senders_event_comes_with_no_other_traffic),
    CASE(a_stopped_senders_event_is_not_lost_behind_another_cqs),
    CASE(a_stopped_sender_does_not_signal_for_a_destroyed_cq),
    CASE(destroying_a_cq_leaves_just_the_events_of_the_others),
    CASE(several_readers_take_each_event_once),
    { 0 },
};
