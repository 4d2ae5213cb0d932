/*
 * An echo server as tgt is written: it waits in epoll, and reads a blocking channel once for each wake-up. Its clients
 * keep one request in flight, so a wake-up with no event, or an event with no wake-up, leaves everyone asleep. One
 * client is left alone, and the others are stopped or killed by timers of their own, at any instruction.
 */
#include <fcntl.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/wait.h>

#include "load.h"

#define VICTIMS 3
#define BYSTANDER VICTIMS
#define CQS 2

struct client {
    struct endpoint end;
    pid_t pid;
    bool is_stopped;
    uint64_t requests, resume_at;
};

static struct client clients[VICTIMS + 1];
static struct ibv_comp_channel *channel;
static struct ibv_cq *cqs[CQS];
static int epoll_fd;
static long kills, stops, wake_ups;

static struct {
    int number, signal;
    long fuse_ns;
} orders;

static void make_requests(struct endpoint *end)
{
    for (uint64_t sequence = 0;; sequence++) {
        if (sequence == 1 && orders.number != BYSTANDER)
            signal_after(orders.signal, orders.fuse_ns);
        post_receive(end, 0);
        stamp(end->buffer, sizeof(struct stamp), orders.number, sequence);
        CHECK(!post(end, IBV_WR_SEND, sizeof(struct stamp)));
        CHECK(!next_completion(end->cq).status && !next_completion(end->cq).status);
    }
}

static void admit(struct client *client)
{
    struct endpoint *end = &client->end;
    *client = (struct client){ .end = *end };
    orders.number = client - clients;
    orders.signal = random() % 2 ? SIGKILL : SIGSTOP;
    orders.fuse_ns = 1 + random() % (1000 << random() % 10);
    end->context = channel->context;
    end->cq = cqs[orders.number == BYSTANDER ? 0 : random() % CQS];
    client->pid = fork_peer(end, make_requests);
    post_receive(end, sizeof(struct stamp));
}

static void answer(const struct ibv_wc *wc)
{
    struct client *client = clients;
    while (!client->end.qp || client->end.qp->qp_num != wc->qp_num)
        CHECK(++client <= &clients[BYSTANDER]);
    CHECK(!wc->status || client != &clients[BYSTANDER]);
    if (wc->status || wc->opcode != IBV_WC_RECV)
        return;
    CHECK(checked_stamp(client->end.buffer, wc->byte_len).sequence == client->requests++);
    post_receive(&client->end, sizeof(struct stamp));
    CHECK(!post(&client->end, IBV_WR_SEND, 0));
}

/* Another client's request would end a sleep in the read, so at every other wake-up the read may not sleep. */
static struct ibv_cq *take_event(void)
{
    struct ibv_cq *cq;
    CHECK(!fcntl(channel->fd, F_SETFL, kills && wake_ups % 2 ? O_NONBLOCK : 0));
    CHECK(!ibv_get_cq_event(channel, &cq, &(void *){ 0 }));
    ibv_ack_cq_events(cq, 1);
    return cq;
}

static void serve_one_wake_up(void)
{
    CHECK(epoll_wait(epoll_fd, &(struct epoll_event){ 0 }, 1, -1) == 1);
    struct ibv_cq *cq = take_event();
    struct ibv_wc wcs[64];
    CHECK(!ibv_req_notify_cq(cq, false));
    int count = ibv_poll_cq(cq, 64, wcs);
    CHECK(count >= 0 && count < 64);
    for (int i = 0; i < count; i++)
        answer(&wcs[i]);
    wake_ups++;
}

/* A stopped client stays so while the bystander is served a few times. Then it runs on for a while or not, and dies. */
static void tend(struct client *client)
{
    int status;
    uint64_t served = clients[BYSTANDER].requests;
    if (client->is_stopped && served >= client->resume_at) {
        client->is_stopped = random() % 2;
        client->resume_at = served + 4;
        kill(client->pid, client->is_stopped ? SIGCONT : SIGKILL);
    }
    if (!waitpid(client->pid, &status, WNOHANG | WUNTRACED))
        return;
    note_progress();
    if (WIFSTOPPED(status)) {
        client->is_stopped = true;
        client->resume_at = served + 4;
        stops++;
        return;
    }
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL && !ibv_destroy_qp(client->end.qp));
    client->end.qp = NULL;
    kills++;
    admit(client);
}

static void every_wake_up_has_an_event_and_none_is_lost(void)
{
    CHECK(channel = ibv_create_comp_channel(open_host("node0")));
    CHECK((epoll_fd = epoll_create1(0)) >= 0);
    CHECK(!epoll_ctl(epoll_fd, EPOLL_CTL_ADD, channel->fd, &(struct epoll_event){ .events = EPOLLIN }));
    for (int i = 0; i < CQS; i++)
        CHECK((cqs[i] = ibv_create_cq(channel->context, 256, NULL, channel, 0)) && !ibv_req_notify_cq(cqs[i], false));

    admit(&clients[BYSTANDER]);
    while (clients[BYSTANDER].requests < 1000) /* Alone, nobody else's request can end a sleep. */
        serve_one_wake_up();
    for (int i = 0; i < VICTIMS; i++)
        admit(&clients[i]);
    while (kills < scale) {
        serve_one_wake_up();
        for (int i = 0; i < VICTIMS; i++)
            tend(&clients[i]);
    }
    printf("%ld kills, %ld stops, %ld wake-ups\n", kills, stops, wake_ups);
}

const struct test_case cases[] = { CASE(every_wake_up_has_an_event_and_none_is_lost), { 0 } };
