/* Long runs and crowded ones. */
#include <rdma/rdma_cma.h>
#include <sched.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "load.h"

#define PAIRS 8
#define DEEP_SRQ 4096

static struct endpoint end;

static void check_repeating_stays_flat(void (*step)(void))
{
    struct footprint before = { 0 };
    for (long i = 0; i < scale; i++) {
        if (i == scale / 4)
            before = footprint();
        step();
        note_progress();
    }
    check_flat(before);
}

static void open_use_and_close(void)
{
    struct ibv_context *context = open_host("node0");
    use_every_kind_of_object(context);
    CHECK(!ibv_close_device(context));
}

static void objects_come_and_go(void)
{
    check_repeating_stays_flat(open_use_and_close);
}

static void use_every_kind_here(void)
{
    use_every_kind_of_object(end.context);
}

/* It has the QP in hand all the while, and goes on with it after that has been reset and destroyed. */
static void objects_come_and_go_while_a_sender_is_stopped(void)
{
    end.context = open_host("node0");
    CHECK(end.cq = ibv_create_cq(end.context, 16, NULL, ibv_create_comp_channel(end.context), 0));
    pid_t sender = fork_stopped_sender(&end, BEFORE_SIGNAL);
    check_repeating_stays_flat(use_every_kind_here);
    move_to(end.qp, IBV_QPS_RESET);
    CHECK(!ibv_destroy_qp(end.qp));
    check_repeating_stays_flat(use_every_kind_here);
    resume_sender(sender);
    use_every_kind_here();
}

static void await_a_message(struct endpoint *peer)
{
    use_every_kind_of_object(peer->context);
    post_receive(peer, 8);
    CHECK_STATUS(next_completion(peer->cq), IBV_WC_SUCCESS);
}

static void meet_a_process(void)
{
    pid_t peer = fork_peer(&end, await_a_message);
    CHECK(!post(&end, IBV_WR_RDMA_WRITE, 8) && !post(&end, IBV_WR_SEND, 8));
    CHECK(!next_completion(end.cq).status && !next_completion(end.cq).status && status_of(peer) == 0);
    move_to(end.qp, IBV_QPS_RESET);
}

static void processes_come_and_go(void)
{
    check_repeating_stays_flat(meet_a_process);
}

static struct rdma_cm_id *listener;

static struct rdma_cm_id *expect(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event;
    CHECK(!rdma_get_cm_event(channel, &event) && event->event == type);
    struct rdma_cm_id *id = event->id;
    rdma_ack_cm_event(event);
    return id;
}

static void connect_and_disconnect(void)
{
    struct ibv_qp_init_attr recipe = { .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1, 0 } }, copy = recipe;
    struct rdma_event_channel *channel = rdma_create_event_channel();
    struct rdma_cm_id *client;
    CHECK(channel && !rdma_create_id(channel, &client, NULL, RDMA_PS_TCP));
    CHECK(!rdma_resolve_addr(client, NULL, rdma_get_local_addr(listener), 60000));
    CHECK(!rdma_resolve_route(expect(channel, RDMA_CM_EVENT_ADDR_RESOLVED), 60000));
    CHECK(!rdma_create_qp(expect(channel, RDMA_CM_EVENT_ROUTE_RESOLVED), NULL, &recipe) && !rdma_connect(client, NULL));
    struct rdma_cm_id *server = expect(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
    CHECK(!rdma_create_qp(server, NULL, &copy) && !rdma_accept(server, NULL));
    expect(channel, RDMA_CM_EVENT_ESTABLISHED);
    CHECK(!rdma_disconnect(expect(listener->channel, RDMA_CM_EVENT_ESTABLISHED)));
    CHECK(!rdma_disconnect(expect(channel, RDMA_CM_EVENT_DISCONNECTED)));
    rdma_destroy_qp(expect(listener->channel, RDMA_CM_EVENT_DISCONNECTED));
    rdma_destroy_qp(client);
    CHECK(!rdma_destroy_id(server) && !rdma_destroy_id(client));
    rdma_destroy_event_channel(channel);
}

static void connections_come_and_go(void)
{
    struct sockaddr_in loopback = { AF_INET, htons(7471), { htonl(INADDR_LOOPBACK) }, { 0 } };
    CHECK(!rdma_create_id(rdma_create_event_channel(), &listener, NULL, RDMA_PS_TCP));
    CHECK(!rdma_bind_addr(listener, (struct sockaddr *)&loopback) && !rdma_listen(listener, 1));
    check_repeating_stays_flat(connect_and_disconnect);
}

/* Unlike the rig, this never yields: only ibv_poll_cq can let the peer run. */
static void bounce(struct endpoint *player, bool serves)
{
    post_receive(player, 8);
    for (long due = 2 * scale; due; due--) {
        struct ibv_wc wc;
        if (due % 2 != serves) {
            CHECK(!post(player, IBV_WR_SEND, 8));
            continue;
        }
        while (!ibv_poll_cq(player->cq, 1, &wc) || (!wc.status && wc.opcode == IBV_WC_SEND))
            continue;
        CHECK_STATUS(wc, IBV_WC_SUCCESS);
        post_receive(player, 8);
    }
}

static void serve(struct endpoint *player)
{
    bounce(player, true);
}

/* If each turn took a time slice, this would take minutes of CPU time. */
static void more_pollers_than_cores_make_progress(void)
{
    cpu_set_t one_cpu;
    CPU_ZERO(&one_cpu);
    CPU_SET(sched_getcpu(), &one_cpu);
    CHECK(!sched_setaffinity(0, sizeof one_cpu, &one_cpu));
    for (int pair = 0; pair < PAIRS; pair++) {
        if (fork())
            continue;
        pid_t server = fork_peer(&end, serve);
        bounce(&end, false);
        _exit(status_of(server) != 0);
    }
    for (int status; wait(&status) > 0; note_progress())
        CHECK(status == 0);
    struct rusage usage;
    getrusage(RUSAGE_CHILDREN, &usage);
    double each_us = (usage.ru_utime.tv_sec * 1e6 + usage.ru_utime.tv_usec) / (2 * PAIRS * scale);
    printf("%.1f us of CPU time for each message\n", each_us);
    CHECK(each_us < 500); /* no time slice is shorter than 750 */
}

static struct ibv_ah *way_to(struct endpoint *from, uint16_t lid)
{
    struct ibv_ah *ah = ibv_create_ah(from->pd, &(struct ibv_ah_attr){ .dlid = lid, .port_num = 1 });
    CHECK(ah);
    return ah;
}

static void send_datagrams_until_killed(struct address target)
{
    struct endpoint sender = { .buffer = end.buffer };
    sender.context = open_host("node1");
    CHECK((sender.pd = ibv_alloc_pd(sender.context)) && (sender.mr = ibv_reg_mr(sender.pd, sender.buffer, 8, 0)));
    CHECK(sender.cq = ibv_create_cq(sender.context, 4, NULL, NULL, 0));
    make_datagram_qp(&sender, NULL);
    struct ibv_ah *ah = way_to(&sender, target.lid);
    for (int sent = 0;; sent++) {
        CHECK(!post_datagram(&sender, ah, target.qp_num, 8) && !next_completion(sender.cq).status);
        if (sent == 100)
            signal_after(SIGKILL, 20000 + getpid() % 50 * 1000);
    }
}

static void offer(struct ibv_srq *srq)
{
    struct ibv_sge sge = { (uintptr_t)end.buffer, 64, end.mr->lkey };
    CHECK(
        !ibv_post_srq_recv(srq, &(struct ibv_recv_wr){ .sg_list = &sge, .num_sge = 1 }, &(struct ibv_recv_wr *){ 0 }));
}

static int count_receives(void)
{
    int receives = 0;
    for (struct ibv_wc wc; ibv_poll_cq(end.cq, 1, &wc) == 1; receives += wc.opcode == IBV_WC_RECV)
        CHECK_STATUS(wc, IBV_WC_SUCCESS);
    return receives;
}

/* The SRQ is deep, so most senders die while they are taking receives from it. */
static void an_srq_loses_no_receive_to_killed_datagram_senders(void)
{
    CHECK(end.cq = ibv_create_cq(end.context = open_host("node0"), 2 * DEEP_SRQ, NULL, NULL, 0));
    equip(&end, end.context);
    struct ibv_srq *srq = ibv_create_srq(end.pd, &(struct ibv_srq_init_attr){ .attr = { DEEP_SRQ, 1, 0 } });
    make_datagram_qp(&end, srq);
    struct address target = address_of(&end);
    int taken = DEEP_SRQ;
    for (long round = 0; round < scale; round++, note_progress()) {
        while (taken--)
            offer(srq);
        pid_t sender = fork();
        if (!sender)
            send_datagrams_until_killed(target);
        CHECK(WIFSIGNALED(status_of(sender)) && lid_of(end.context));
        taken = count_receives();
    }
    struct ibv_ah *ah = way_to(&end, target.lid);
    for (int sent = 0; sent < DEEP_SRQ; sent++, taken += count_receives())
        CHECK(!post_datagram(&end, ah, target.qp_num, 8));
    CHECK(taken == DEEP_SRQ);
}

const struct test_case cases[] = {
    CASE(objects_come_and_go),
    CASE(objects_come_and_go_while_a_sender_is_stopped),
    CASE(processes_come_and_go),
    CASE(connections_come_and_go),
    CASE(more_pollers_than_cores_make_progress),
    CASE(an_srq_loses_no_receive_to_killed_datagram_senders),
    { 0 },
};
