/* Each case makes the mistake that it is named for. Its finding must point at the line that bears its name. */
#include <pthread.h>
#include <sys/mman.h>

#include "rig.h"

static struct endpoint a, b;

static void pair_up(void)
{
    a.context = open_host("node0");
    struct ibv_comp_channel *channel = ibv_create_comp_channel(a.context);
    a.cq = ibv_create_cq(a.context, 4, NULL, channel, 0); /* cq-too-small events-unacknowledged */
    equip(&a, a.context);
    equip(&b, open_host("node1"));
}

static void write_eight_bytes_with(unsigned flags)
{
    struct ibv_sge sge = { (uintptr_t)a.buffer, 8, a.mr->lkey };
    struct ibv_send_wr *bad, wr = { .sg_list = &sge,
                                    .num_sge = 1,
                                    .opcode = IBV_WR_RDMA_WRITE,
                                    .send_flags = flags,
                                    .wr.rdma = { (uintptr_t)b.buffer, b.mr->rkey } };
    CHECK(!ibv_post_send(a.qp, &wr, &bad)); /* buffer-changed, send-before-rtr */
}

static void write_eight_bytes(void)
{
    write_eight_bytes_with(IBV_SEND_SIGNALED);
}

static void connect_and_write(void)
{
    pair_up();
    connect_pair(&a, &b);
    write_eight_bytes();
}

static void buffer_changed(void)
{
    pair_up();
    connect_pair(&a, &b);
    struct ibv_send_wr *bad, elsewhere = { .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED };
    CHECK(!ibv_post_send(a.qp, &elsewhere, &bad));
    next_completion(a.cq);
    write_eight_bytes();
    a.buffer[0]++;
    next_completion(a.cq);
}

static void write_unsignalled(void)
{
    pair_up();
    struct ibv_qp_init_attr_ex recipe = qp_recipe(&a, IBV_QPT_RC);
    recipe.sq_sig_all = false;
    CHECK(a.qp = ibv_create_qp_ex(a.context, &recipe));
    connect_pair(&a, &b);
    write_eight_bytes_with(0);
}

static void buffer_changed__under_an_unsignalled_send(void)
{
    write_unsignalled();
    a.buffer[0]++;
    struct ibv_send_wr *bad, empty = { .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED };
    CHECK(!ibv_post_send(a.qp, &empty, &bad));
    next_completion(a.cq);
}

static void buffer_changed__and_never_polled(void)
{
    connect_and_write();
    a.buffer[0]++;
    write_eight_bytes();
}

static void buffer_deregistered(void)
{
    connect_and_write();
    ibv_dereg_mr(a.mr); /* buffer-deregistered */
    next_completion(a.cq);
    ibv_destroy_qp(a.qp);
}

static void send_before_rtr(void)
{
    pair_up();
    bring_up(&a, address_of(&b));
    write_eight_bytes();
}

static void cq_too_small(void)
{
    pair_up();
    connect_pair(&a, &b);
    for (int i = 0; i <= a.cq->cqe; i++)
        post_receive(&a, 8);
}

static void *write_later(void *unused)
{
    await_asleep(&(_Atomic pid_t){ getpid() });
    write_eight_bytes();
    return unused;
}

static void get_event(void)
{
    struct ibv_cq *cq;
    void *context;
    CHECK(!ibv_get_cq_event(a.cq->channel, &cq, &context)); /* asleep-on-cq */
}

static void asleep_on_cq(void)
{
    pthread_t writer;
    connect_and_write();
    ibv_req_notify_cq(a.cq, 0);
    pthread_create(&writer, NULL, write_later, NULL);
    get_event();
    ibv_ack_cq_events(a.cq, 1);
    next_completion(a.cq);
}

static void events_unacknowledged(void)
{
    pair_up();
    connect_pair(&a, &b);
    ibv_req_notify_cq(a.cq, 0);
    write_eight_bytes();
    get_event();
}

static void lid_unassigned(void)
{
    pair_up();
    CHECK(ibv_create_ah(a.pd, &(struct ibv_ah_attr){ .dlid = lid_of(b.context), .port_num = 1 })); /* lid-unassigned */
}

static void lid_stale(void)
{
    pair_up();
    bring_up(&a, address_of(&b));
    bring_up(&b, address_of(&a));
    ctl("sm restart --reassign-lids");
    struct ibv_send_wr *bad, wr = { .opcode = IBV_WR_SEND };
    CHECK(!ibv_post_send(a.qp, &wr, &bad)); /* lid-stale */
}

/* What a needs to match b, which the rig brings up. */
static struct ibv_qp_attr agreed(void)
{
    struct ibv_qp_attr attr;
    pair_up();
    bring_up(&b, address_of(&a));
    CHECK(!ibv_query_qp(b.qp, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){ 0 }));
    attr.ah_attr.dlid = lid_of(b.context);
    attr.dest_qp_num = b.qp->qp_num;
    return attr;
}

static void bring_up_with(struct ibv_qp_attr attr)
{
    int to_rtr = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                 IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    int to_rts =
        IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    attr.qp_state = IBV_QPS_INIT;
    CHECK(!ibv_modify_qp(a.qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    attr.qp_state = IBV_QPS_RTR;
    CHECK(!ibv_modify_qp(a.qp, &attr, to_rtr)); /* mtu-mismatch */
    attr.qp_state = IBV_QPS_RTS;
    CHECK(!ibv_modify_qp(a.qp, &attr, to_rts)); /* psn-mismatch read-depth-mismatch */
}

static void mtu_mismatch(void)
{
    struct ibv_qp_attr attr = agreed();
    attr.path_mtu = IBV_MTU_256;
    bring_up_with(attr);
}

static void psn_mismatch(void)
{
    struct ibv_qp_attr attr = agreed();
    attr.sq_psn++;
    bring_up_with(attr);
}

static void read_depth_mismatch(void)
{
    struct ibv_qp_attr attr = agreed();
    attr.max_rd_atomic = attr.max_dest_rd_atomic + 1;
    bring_up_with(attr);
}

const struct test_case cases[] = {
    CASE(buffer_changed),
    CASE(buffer_changed__under_an_unsignalled_send),
    CASE(buffer_changed__and_never_polled),
    CASE(buffer_deregistered),
    CASE(send_before_rtr),
    CASE(cq_too_small),
    CASE(asleep_on_cq),
    CASE(events_unacknowledged),
    CASE(lid_unassigned),
    CASE(lid_stale),
    CASE(mtu_mismatch),
    CASE(psn_mismatch),
    CASE(read_depth_mismatch),
    { 0 },
};
