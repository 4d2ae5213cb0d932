/*
 * A hub takes traffic from a bystander, which is left alone, and from victims, which are killed and stopped. All share
 * the hub's CQ, channel, SRQ, UD QPs and atomic counter. Each victim's signal comes from a timer of its own, so it
 * lands on any instruction.
 */
#include <signal.h>
#include <sys/wait.h>

#include "load.h"

#define VICTIMS 4
#define BYSTANDER VICTIMS
#define RECEIVES 16 /* in each queue */
#define RECEIVE_BYTES (32 << 10)
#define GRH_BYTES 40
#define PROBE UINT64_MAX

enum traffic { SMALL_SEND, LARGE_SEND, DATAGRAM, SRQ_DATAGRAM, ATOMIC, SMALL_WRITE, LARGE_WRITE, READ, CONTROL, KINDS };
enum stage { VACANT, RUNNING, STOPPED, DEAD, DRAINING };
enum queue { SHARED = BYSTANDER + 1, UD, QUEUES }; /* after those of the RC QPs */

struct guest {
    struct endpoint end;
    enum stage stage;
    pid_t pid;
    bool probing, is_cut_off;
    uint64_t messages, probes, laps_at_stop, probes_at_stop;
};

_Static_assert((QUEUES * RECEIVES + 1) * RECEIVE_BYTES <= BUFFER_SIZE, "the counter and the receives share a buffer");

static struct endpoint hub, ud, ud_on_srq;
static struct guest guests[VICTIMS + 1];
static struct ibv_srq *srq;
static char (*receives)[RECEIVES][RECEIVE_BYTES];
static unsigned outstanding[QUEUES];
static bool is_withheld[QUEUES];
static long kills, stops;
static uint64_t laps, bystander_datagrams[2];

/* ---- In a guest's process ---- */

static struct {
    int number, signal;
    enum traffic traffic;
    long fuse_ns;
    struct address ud[2], counter;
} orders;

static void complete(struct endpoint *end, int err)
{
    CHECK(!err && next_completion(end->cq).status == IBV_WC_SUCCESS);
}

/* The bystander counts in the low half, so it would see an addition lost to a victim's late write. */
static void add(struct endpoint *end)
{
    static uint32_t added;
    bool is_bystander = orders.number == BYSTANDER;
    complete(end, post_addition(end, orders.counter, is_bystander ? 1 : UINT64_C(1) << 32));
    CHECK(!is_bystander || *(uint32_t *)end->buffer == added++);
}

static void act(struct endpoint *end, struct endpoint *datagrams, struct ibv_ah *ah, enum traffic traffic)
{
    static uint64_t sent;
    uint32_t small = sizeof(struct stamp) + random() % 900, large = RECEIVE_BYTES - random() % 28000;
    if (traffic == SMALL_SEND || traffic == LARGE_SEND) {
        uint32_t length = traffic == SMALL_SEND ? small : large;
        stamp(end->buffer, length, orders.number, sent++);
        complete(end, post(end, IBV_WR_SEND, length));
    } else if (traffic == DATAGRAM || traffic == SRQ_DATAGRAM) {
        stamp(end->buffer, sizeof(struct stamp), orders.number, sent);
        complete(end, post_datagram(datagrams, ah, orders.ud[traffic - DATAGRAM].qp_num, sizeof(struct stamp)));
    } else if (traffic == ATOMIC) {
        add(end);
    } else if (traffic == CONTROL) {
        use_every_kind_of_object(end->context);
    } else {
        enum ibv_wr_opcode opcode = traffic == READ ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;
        complete(end, post(end, opcode, traffic == SMALL_WRITE ? small : BUFFER_SIZE / 16));
    }
}

static void work(struct endpoint *end)
{
    struct endpoint datagrams = *end;
    make_datagram_qp(&datagrams, NULL);
    struct ibv_ah *ah = ibv_create_ah(end->pd, &(struct ibv_ah_attr){ .dlid = end->peer.lid, .port_num = 1 });
    CHECK(ah);
    for (unsigned turn = 0; orders.number == BYSTANDER; turn++)
        act(end, &datagrams, ah, turn % CONTROL);
    act(end, &datagrams, ah, orders.traffic);
    signal_after(orders.signal, orders.fuse_ns);
    for (;;)
        act(end, &datagrams, ah, orders.traffic);
}

/* ---- In the hub ---- */

static void offer(enum queue queue, unsigned slot)
{
    struct ibv_sge sge = { (uintptr_t)receives[queue][slot], RECEIVE_BYTES, hub.mr->lkey };
    struct ibv_recv_wr *bad, wr = { .wr_id = queue * RECEIVES + slot, .sg_list = &sge, .num_sge = 1 };
    CHECK(queue == SHARED ? !ibv_post_srq_recv(srq, &wr, &bad)
                          : !ibv_post_recv(queue == UD ? ud.qp : guests[queue].end.qp, &wr, &bad));
    outstanding[queue]++;
}

static void fill(enum queue queue)
{
    for (unsigned slot = 0; slot < RECEIVES; slot++)
        offer(queue, slot);
}

static struct guest *guest_of(const struct ibv_wc *wc)
{
    for (struct guest *guest = guests; guest <= &guests[BYSTANDER]; guest++)
        if (guest->stage != VACANT && guest->end.qp->qp_num == wc->qp_num)
            return guest;
    return NULL;
}

static void take_message(const struct ibv_wc *wc, const char *bytes)
{
    if (wc->qp_num == ud.qp->qp_num || wc->qp_num == ud_on_srq.qp->qp_num) {
        struct stamp found = checked_stamp(bytes + GRH_BYTES, wc->byte_len - GRH_BYTES);
        bystander_datagrams[wc->qp_num == ud.qp->qp_num] += found.sender == BYSTANDER;
        return;
    }
    struct stamp found = checked_stamp(bytes, wc->byte_len);
    struct guest *guest = &guests[found.sender];
    CHECK(guest == guest_of(wc) && found.sequence == guest->messages++);
    laps += found.sender == BYSTANDER && found.sequence % 2;
}

static void take_receive(const struct ibv_wc *wc)
{
    enum queue queue = wc->wr_id / RECEIVES;
    unsigned slot = wc->wr_id % RECEIVES;
    CHECK(outstanding[queue]--);
    if (wc->status == IBV_WC_SUCCESS)
        take_message(wc, receives[queue][slot]);
    else
        CHECK(wc->status == IBV_WC_WR_FLUSH_ERR && guest_of(wc) && guest_of(wc)->stage != STOPPED);
    if (!is_withheld[queue] && (queue == SHARED || wc->status == IBV_WC_SUCCESS))
        offer(queue, slot);
}

/* The driver destroys a dead process's QPs before its regions, so nobody answers. */
static void take_probe(const struct ibv_wc *wc)
{
    struct guest *guest = guest_of(wc);
    guest->probing = false;
    guest->probes++;
    if (wc->status == IBV_WC_SUCCESS)
        return;
    CHECK_STATUS(*wc, IBV_WC_RETRY_EXC_ERR);
    guest->is_cut_off = true;
}

static int take_completions(void)
{
    struct ibv_wc wcs[QUEUES * RECEIVES + VICTIMS];
    int count = ibv_poll_cq(hub.cq, sizeof wcs / sizeof *wcs, wcs);
    CHECK(count >= 0);
    for (struct ibv_wc *wc = wcs; wc < wcs + count; wc++)
        (wc->wr_id == PROBE ? take_probe : take_receive)(wc);
    return count;
}

/* The bystander never rests, so a lost wake-up is a hang. */
static void await_completions(void)
{
    CHECK(!ibv_req_notify_cq(hub.cq, false));
    if (take_completions())
        return;
    CHECK(!ibv_get_cq_event(hub.cq->channel, &(struct ibv_cq *){ 0 }, &(void *){ 0 }));
    ibv_ack_cq_events(hub.cq, 1);
}

static void probe(struct guest *guest)
{
    struct ibv_sge sge = { (uintptr_t)hub.buffer + sizeof(uint64_t), 8, hub.mr->lkey };
    struct ibv_send_wr *bad, wr = { .wr_id = PROBE, .sg_list = &sge, .num_sge = 1 };
    wr.opcode = guest->probes % 2 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;
    wr.wr.rdma.remote_addr = guest->end.peer.buffer + BUFFER_SIZE / 2;
    wr.wr.rdma.rkey = guest->end.peer.rkey;
    CHECK(!ibv_post_send(guest->end.qp, &wr, &bad));
    guest->probing = true;
}

static void admit(struct guest *guest)
{
    int number = guest - guests;
    bool uses_srq = number == BYSTANDER || random() % 2;
    struct endpoint *end = &guest->end;
    *guest = (struct guest){ .stage = RUNNING, .end = *end };
    end->context = hub.context, end->pd = hub.pd, end->cq = hub.cq;
    struct ibv_qp_init_attr_ex recipe = qp_recipe(end, IBV_QPT_RC);
    recipe.srq = uses_srq ? srq : NULL;
    CHECK(end->qp = ibv_create_qp_ex(hub.context, &recipe));
    orders.number = number;
    orders.traffic = random() % KINDS;
    orders.signal = random() % 2 ? SIGKILL : SIGSTOP;
    orders.fuse_ns = 1 + random() % (1000 << random() % 12);
    guest->pid = fork_peer(end, work);
    if (!uses_srq)
        fill(number);
}

static void notice_signal(struct guest *guest)
{
    int status;
    if (!waitpid(guest->pid, &status, WNOHANG | WUNTRACED))
        return;
    CHECK(WIFSTOPPED(status) || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
    guest->stage = WIFSTOPPED(status) ? STOPPED : DEAD;
    guest->laps_at_stop = laps;
    guest->probes_at_stop = guest->probes;
    ++*(WIFSTOPPED(status) ? &stops : &kills);
    note_progress();
}

/* Once the bystander has done every kind of thing meanwhile, the victim dies where it stands or runs on for a while. */
static void end_stop(struct guest *guest)
{
    CHECK(!guest->is_cut_off);
    if (laps < guest->laps_at_stop + RECEIVES || guest->probes == guest->probes_at_stop)
        return;
    if (random() % 2) {
        kill(guest->pid, SIGCONT);
        for (uint64_t until = laps + RECEIVES; laps < until;)
            await_completions();
    }
    kill(guest->pid, SIGKILL);
    guest->stage = RUNNING;
}

static void tend(struct guest *guest)
{
    if (guest->stage == RUNNING)
        notice_signal(guest);
    else if (guest->stage == STOPPED)
        end_stop(guest);
    if (!guest->is_cut_off && !guest->probing)
        probe(guest);
    if (guest->stage == DRAINING) {
        CHECK(!ibv_destroy_qp(guest->end.qp) && !ibv_dereg_mr(guest->end.mr));
        guest->end.mr = NULL;
        guest->stage = VACANT;
    } else if (guest->stage == DEAD && guest->is_cut_off && !outstanding[guest - guests]) {
        if (guest->end.qp->srq)
            await_last_wqe(guest->end.qp);
        take_completions();
        guest->stage = DRAINING;
    }
}

static void weather(long signals)
{
    long until = kills + stops + signals;
    for (int present = 1; present;) {
        await_completions();
        present = 0;
        for (struct guest *guest = guests; guest < &guests[VICTIMS]; guest++) {
            if (guest->stage != VACANT)
                tend(guest);
            if (guest->stage == VACANT && kills + stops < until)
                admit(guest);
            present += guest->stage != VACANT;
        }
    }
    CHECK(!waitpid(guests[BYSTANDER].pid, NULL, WNOHANG));
}

static void open_hub(void)
{
    hub.context = open_host("node0");
    CHECK(hub.cq = ibv_create_cq(hub.context, 1024, NULL, ibv_create_comp_channel(hub.context), 0));
    equip(&hub, hub.context);
    receives = (void *)(hub.buffer + RECEIVE_BYTES);
    CHECK(srq = ibv_create_srq(hub.pd, &(struct ibv_srq_init_attr){ .attr = { RECEIVES, 1, 0 } }));
    ud = ud_on_srq = hub;
    make_datagram_qp(&ud, NULL);
    make_datagram_qp(&ud_on_srq, srq);
    orders.ud[0] = address_of(&ud), orders.ud[1] = address_of(&ud_on_srq), orders.counter = address_of(&hub);
    fill(SHARED);
    fill(UD);
}

/* No receive went with a victim: the bystander can still use up every one. */
static void check_every_receive_is_left(void)
{
    for (enum queue queue = UD; queue >= SHARED; queue--)
        for (is_withheld[queue] = true; outstanding[queue];)
            await_completions();
}

static void survivors_carry_on_and_nothing_leaks(void)
{
    open_hub();
    admit(&guests[BYSTANDER]);

    weather(scale / 4);
    struct footprint before = footprint();
    weather(scale - scale / 4);
    check_flat(before);
    printf("%ld kills, %ld stops, %lu laps of the bystander\n", kills, stops, laps);
    fflush(stdout);
    check_every_receive_is_left();
    CHECK(bystander_datagrams[0] && bystander_datagrams[1]);
}

const struct test_case cases[] = { CASE(survivors_carry_on_and_nothing_leaks), { 0 } };
