/* When, and in what order, a message's bytes appear in memory, for a program that looks there and not at its CQ. */
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "load.h"

#define ROUNDS 400
#define GRH_BYTES 40
#define PAYLOAD 'p'
#define CANARY 'c'

static const uint32_t sizes[] = { 7, 100, 1024, 4099, 65536 };
#define SIZES (sizeof sizes / sizeof *sizes)

static struct endpoint end, other;
static _Atomic uint32_t *rounds_seen; /* shared with a forked peer */

static uint32_t size_in(uint32_t round)
{
    return sizes[round / ROUNDS];
}

static void spin(uint32_t *turns)
{
    if (++*turns > 2000)
        sched_yield();
}

static void watch_last_byte(struct endpoint *own)
{
    volatile char *buffer = own->buffer;
    for (uint32_t round = 0; round < SIZES * ROUNDS; round++) {
        uint32_t size = size_in(round), turns = 0;
        while (!buffer[size - 1])
            spin(&turns);
        CHECK(buffer[0]);
        for (uint32_t offset = size; offset--;)
            CHECK(buffer[offset]);
        memset(own->buffer, 0, size);
        ++*rounds_seen;
    }
}

static void *write_rounds(void *own)
{
    struct endpoint *writer = own;
    memset(writer->buffer, 1, sizes[SIZES - 1]);
    for (uint32_t round = 0; round < SIZES * ROUNDS; round++) {
        CHECK(!post(writer, IBV_WR_RDMA_WRITE, size_in(round)));
        CHECK(next_completion(writer->cq).status == IBV_WC_SUCCESS);
        for (uint32_t turns = 0; *rounds_seen == round;)
            spin(&turns);
    }
    return NULL;
}

static void *shared(size_t bytes)
{
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

static void a_write_from_a_thread_ends_with_its_last_byte(void)
{
    pthread_t writer;
    rounds_seen = shared(sizeof *rounds_seen);
    connect_pair(&end, &other);
    CHECK(!pthread_create(&writer, NULL, write_rounds, &other));
    watch_last_byte(&end);
    CHECK(!pthread_join(writer, NULL));
}

static void write_as_peer(struct endpoint *own)
{
    write_rounds(own);
}

static void a_write_from_a_process_ends_with_its_last_byte(void)
{
    rounds_seen = shared(sizeof *rounds_seen);
    pid_t peer = fork_peer(&end, write_as_peer);
    watch_last_byte(&end);
    CHECK(status_of(peer) == 0);
}

/* ---- One message from another process, whose size is the second argument ---- */

static struct ibv_srq *srq;
static uint32_t receive_bytes = 8192;

static bool is_filled(const char *bytes, char value)
{
    return bytes[0] == value && !memcmp(bytes, bytes + 1, scale - 1);
}

static void offer(struct endpoint *own, uint64_t slot)
{
    struct ibv_sge sge = { (uintptr_t)own->buffer + slot * receive_bytes, receive_bytes, own->mr->lkey };
    struct ibv_recv_wr *bad, wr = { .wr_id = slot, .sg_list = &sge, .num_sge = 1 };
    CHECK(srq ? !ibv_post_srq_recv(srq, &wr, &bad) : !ibv_post_recv(own->qp, &wr, &bad));
}

static void open_receiver(bool has_srq)
{
    equip(&end, open_host("node0"));
    CHECK(!has_srq || (srq = ibv_create_srq(end.pd, &(struct ibv_srq_init_attr){ .attr = { 16, 1, 0 } })));
}

static void send_payload(struct endpoint *own)
{
    memset(own->buffer, PAYLOAD, scale);
    CHECK(!post(own, IBV_WR_SEND, scale) && next_completion(own->cq).status == IBV_WC_SUCCESS);
}

static void receive_without_polling(void)
{
    pid_t sender = fork_peer(&end, send_payload);
    offer(&end, 0);
    CHECK(status_of(sender) == 0);
}

/* Says when the message reached its buffer. */
static void observe(struct endpoint *own, uint32_t offset)
{
    bool is_early = is_filled(own->buffer + offset, PAYLOAD);
    struct ibv_wc wc = next_completion(own->cq);
    CHECK(wc.status == IBV_WC_SUCCESS && wc.byte_len == offset + scale && is_filled(own->buffer + offset, PAYLOAD));
    puts(is_early ? "on arrival" : "at poll");
}

static void rc(void)
{
    receive_without_polling();
    observe(&end, 0);
}

static void rc_srq(void)
{
    open_receiver(true);
    struct ibv_qp_init_attr_ex recipe = qp_recipe(&end, IBV_QPT_RC);
    recipe.srq = srq;
    CHECK(end.qp = ibv_create_qp_ex(end.context, &recipe));
    rc();
}

/* The RC connection of fork_peer carries the numbers of the QPs that are under test. */
static uint32_t swap_numbers(struct endpoint *own, uint32_t number)
{
    memcpy(own->buffer, &number, sizeof number);
    struct ibv_sge sge = { (uintptr_t)own->buffer + BUFFER_SIZE / 2, sizeof number, own->mr->lkey };
    CHECK(
        !ibv_post_recv(own->qp, &(struct ibv_recv_wr){ .sg_list = &sge, .num_sge = 1 }, &(struct ibv_recv_wr *){ 0 }));
    CHECK(!post(own, IBV_WR_SEND, sizeof number));
    CHECK(!next_completion(own->cq).status && !next_completion(own->cq).status);
    return *(uint32_t *)sge.addr;
}

static void connect_beside(struct endpoint *own, struct ibv_qp *qp)
{
    struct address peer = { .qp_num = swap_numbers(own, qp->qp_num), .lid = own->peer.lid };
    struct ibv_qp_attr attr = { .port_num = 1,
                                .ah_attr = { .dlid = peer.lid, .port_num = 1 },
                                .path_mtu = IBV_MTU_1024,
                                .dest_qp_num = peer.qp_num,
                                .timeout = 14,
                                .retry_cnt = 7 };
    int masks[] = { IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
                    IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN, IBV_QP_SQ_PSN };
    if (qp->qp_type == IBV_QPT_XRC_SEND)
        masks[2] |= IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    if (qp->qp_type == IBV_QPT_XRC_RECV)
        masks[1] |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER, masks[2] |= IBV_QP_TIMEOUT;
    for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
        CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state - IBV_QPS_INIT]));
}

static enum ibv_qp_type sender_type;

static void send_beside(struct endpoint *own)
{
    struct ibv_qp_init_attr_ex recipe = qp_recipe(own, sender_type);
    struct ibv_qp *qp = ibv_create_qp_ex(own->context, &recipe);
    CHECK(qp);
    connect_beside(own, qp);
    struct ibv_sge sge = { (uintptr_t)own->buffer, scale, own->mr->lkey };
    struct ibv_send_wr *bad, wr = { .opcode = IBV_WR_SEND, .sg_list = &sge, .num_sge = 1 };
    wr.qp_type.xrc.remote_srqn = swap_numbers(own, 0);
    memset(own->buffer, PAYLOAD, scale);
    CHECK(!ibv_post_send(qp, &wr, &bad) && next_completion(own->cq).status == IBV_WC_SUCCESS);
}

static void receive_beside(enum ibv_qp_type type)
{
    sender_type = type;
    pid_t sender = fork_peer(&end, send_beside);
    other = (struct endpoint){ .pd = end.pd };
    equip(&other, end.context);
    struct ibv_qp_init_attr_ex recipe = qp_recipe(&other, IBV_QPT_UC);
    uint32_t srq_number = 0;
    if (type == IBV_QPT_XRC_SEND) {
        struct ibv_xrcd_init_attr domain = { IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT };
        recipe = (struct ibv_qp_init_attr_ex){ .qp_type = IBV_QPT_XRC_RECV,
                                               .comp_mask = IBV_QP_INIT_ATTR_XRCD,
                                               .xrcd = ibv_open_xrcd(end.context, &domain) };
        struct ibv_srq_init_attr_ex queue = { .attr = { 1, 1, 0 },
                                              .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
                                                           IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
                                              .srq_type = IBV_SRQT_XRC,
                                              .pd = other.pd,
                                              .xrcd = recipe.xrcd,
                                              .cq = other.cq };
        CHECK((srq = ibv_create_srq_ex(end.context, &queue)) && !ibv_get_srq_num(srq, &srq_number));
    }
    CHECK(other.qp = ibv_create_qp_ex(end.context, &recipe));
    connect_beside(&end, other.qp);
    offer(&other, 0);
    swap_numbers(&end, srq_number);
    CHECK(status_of(sender) == 0);
    observe(&other, 0);
}

static void uc(void)
{
    receive_beside(IBV_QPT_UC);
}

static void xrc(void)
{
    receive_beside(IBV_QPT_XRC_SEND);
}

static struct ibv_ah_attr destination = { .port_num = 1 };
static uint32_t destination_qp;

static void open_datagram_receiver(bool has_srq)
{
    open_receiver(has_srq);
    make_datagram_qp(&end, srq);
    destination.dlid = lid_of(end.context);
    destination_qp = end.qp->qp_num;
}

static pid_t fork_datagram_sender(void (*body)(struct ibv_ah *))
{
    pid_t pid = fork();
    if (pid)
        return pid;
    equip(&other, open_host("node1"));
    make_datagram_qp(&other, NULL);
    struct ibv_ah *ah = ibv_create_ah(other.pd, &destination);
    CHECK(ah);
    body(ah);
    _exit(0);
}

static void send_datagram(struct ibv_ah *ah, uint32_t length)
{
    CHECK(!post_datagram(&other, ah, destination_qp, length) && next_completion(other.cq).status == IBV_WC_SUCCESS);
}

static void send_one_datagram(struct ibv_ah *ah)
{
    memset(other.buffer, PAYLOAD, scale);
    send_datagram(ah, scale);
}

static void receive_datagram_without_polling(void)
{
    offer(&end, 0);
    CHECK(status_of(fork_datagram_sender(send_one_datagram)) == 0);
}

static void ud(void)
{
    open_datagram_receiver(false);
    receive_datagram_without_polling();
    observe(&end, GRH_BYTES);
}

static void ud_srq(void)
{
    open_datagram_receiver(true);
    receive_datagram_without_polling();
    observe(&end, GRH_BYTES);
}

/* On Ethernet, where a group needs no join. */
static void multicast(void)
{
    open_datagram_receiver(false);
    destination = (struct ibv_ah_attr){ .grh = { .dgid.raw = { 0xff, 0x0e, [15] = 7 }, .hop_limit = 1 },
                                        .is_global = true,
                                        .port_num = 1 };
    destination_qp = 0xffffff;
    CHECK(!ibv_attach_mcast(end.qp, &destination.grh.dgid, 0));
    receive_datagram_without_polling();
    CHECK(!memcmp(&((struct ibv_grh *)end.buffer)->dgid, &destination.grh.dgid, sizeof destination.grh.dgid));
    observe(&end, GRH_BYTES);
}

static void check_datagram_fails_on_arrival(enum ibv_wc_status status)
{
    struct ibv_qp_attr attr;
    receive_datagram_without_polling();
    CHECK(!ibv_query_qp(end.qp, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){ 0 }) && attr.qp_state == IBV_QPS_ERR);
    CHECK(next_completion(end.cq).status == status);
}

static void short_receive(void)
{
    open_datagram_receiver(false);
    receive_bytes = GRH_BYTES + scale - 1;
    check_datagram_fails_on_arrival(IBV_WC_LOC_LEN_ERR);
}

static void read_only_receive(void)
{
    open_datagram_receiver(true);
    CHECK(end.mr = ibv_reg_mr(end.pd, end.buffer, BUFFER_SIZE, 0));
    check_datagram_fails_on_arrival(IBV_WC_LOC_PROT_ERR);
}

/* The canary stands for whatever has the memory after free(). */
static void teardown_after_free(void)
{
    receive_without_polling();
    struct ibv_qp_init_attr_ex recipe = qp_recipe(&end, IBV_QPT_RC);
    memset(end.buffer, CANARY, scale);
    CHECK(!ibv_destroy_qp(ibv_create_qp_ex(end.context, &recipe)));
    CHECK(!ibv_dereg_mr(ibv_reg_mr(end.pd, end.buffer, 1, 0)));
    move_to(end.qp, IBV_QPS_RESET);
    CHECK(!ibv_destroy_qp(end.qp) && !ibv_dereg_mr(end.mr) && !ibv_close_device(end.context));
    CHECK(is_filled(end.buffer, CANARY));
}

static void poll_after_deregistration(void)
{
    receive_without_polling();
    memset(end.buffer, CANARY, scale);
    CHECK(!ibv_dereg_mr(end.mr));
    CHECK(next_completion(end.cq).status == IBV_WC_SUCCESS && is_filled(end.buffer, CANARY));
}

static void poll_after_another_qp_goes(void)
{
    receive_without_polling();
    struct ibv_qp_init_attr_ex recipe = qp_recipe(&end, IBV_QPT_RC);
    CHECK(!ibv_destroy_qp(ibv_create_qp_ex(end.context, &recipe)));
    observe(&end, 0);
}

/* ---- Several senders to one UD QP ---- */

#define SENDERS 3
#define WINDOW 4
#define STOPS 300

static _Atomic uint64_t *received; /* from each sender */
static int sender_number;

/* All but the first keep stopping themselves, at any instruction. The window leaves a receive for every datagram. */
static void send_and_stop(struct ibv_ah *ah)
{
    timer_t timer = signal_after(SIGSTOP, 0);
    for (uint64_t sent = 0;; sent++) {
        uint32_t length = sizeof(struct stamp) + random() % 900;
        while (sent - received[sender_number] == WINDOW)
            sched_yield();
        stamp(other.buffer, length, sender_number, sent);
        if (sender_number)
            timer_settime(timer, 0, &(struct itimerspec){ .it_value.tv_nsec = 1 + random() % 20000 }, NULL);
        send_datagram(ah, length);
    }
}

static void take_datagram(void)
{
    static uint64_t count;
    struct ibv_wc wc = next_completion(end.cq);
    CHECK(wc.status == IBV_WC_SUCCESS && wc.wr_id == count++ % (SENDERS * WINDOW));
    struct stamp found = checked_stamp(end.buffer + wc.wr_id * receive_bytes + GRH_BYTES, wc.byte_len - GRH_BYTES);
    offer(&end, wc.wr_id);
    CHECK(found.sequence == received[found.sender]++);
}

static void datagrams_of_stopping_senders_arrive_once_and_in_order(void)
{
    pid_t senders[SENDERS], stopped;
    received = shared(SENDERS * sizeof *received);
    open_datagram_receiver(false);
    for (int slot = 0; slot < SENDERS * WINDOW; slot++)
        offer(&end, slot);
    for (sender_number = 0; sender_number < SENDERS; sender_number++)
        senders[sender_number] = fork_datagram_sender(send_and_stop);
    for (int stops = 0, status; stops < STOPS; take_datagram()) {
        if (!(stopped = waitpid(senders[1 + stops % (SENDERS - 1)], &status, WNOHANG | WUNTRACED)))
            continue;
        CHECK(WIFSTOPPED(status));
        for (uint64_t until = received[0] + 2 * WINDOW; received[0] < until;)
            take_datagram();
        kill(stopped, SIGCONT);
        stops++;
    }
    for (int sender = 0; sender < SENDERS; sender++) {
        kill(senders[sender], SIGKILL);
        waitpid(senders[sender], NULL, 0);
    }
}

/* Those that are not a CASE need a size or options, which test_placement.py gives. */
#define SCENE(function) { #function, function }

const struct test_case cases[] = {
    CASE(a_write_from_a_thread_ends_with_its_last_byte),
    CASE(a_write_from_a_process_ends_with_its_last_byte),
    CASE(datagrams_of_stopping_senders_arrive_once_and_in_order),
    SCENE(rc),
    SCENE(rc_srq),
    SCENE(uc),
    SCENE(xrc),
    SCENE(ud),
    SCENE(ud_srq),
    SCENE(multicast),
    SCENE(short_receive),
    SCENE(read_only_receive),
    SCENE(teardown_after_free),
    SCENE(poll_after_deregistration),
    SCENE(poll_after_another_qp_goes),
    { 0 },
};
