/* Pointers and counts that a card or its driver would refuse. */
#include <limits.h>
#include <sys/mman.h>

#include "load.h"

static struct endpoint a, b;

static void *hole(void)
{
    void *page = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(page != MAP_FAILED);
    return page;
}

static void registering_what_is_not_there(void)
{
    equip(&a, open_host("node0"));
    REFUSED(!ibv_reg_mr(a.pd, NULL, 4096, 0), EFAULT);
    REFUSED(!ibv_reg_mr(a.pd, hole(), 1, 0), EFAULT);
    REFUSED(!ibv_reg_mr(a.pd, "constant", 8, IBV_ACCESS_LOCAL_WRITE), EFAULT);
    REFUSED(!ibv_reg_mr(a.pd, (void *)-4096, 8192, 0), EINVAL);
    REFUSED(!ibv_reg_mr(a.pd, a.buffer, SIZE_MAX, 0), EINVAL);
    CHECK(!ibv_reg_mr(a.pd, a.buffer, SIZE_MAX / 2, 0) && !ibv_reg_mr(a.pd, (void *)-8192, 8, 0));
    CHECK(!ibv_reg_mr_iova(a.pd, a.buffer, 8192, (uintptr_t)a.buffer % 4096 - 4096, 0));
    CHECK(!ibv_reg_mr(a.pd, a.buffer, 8, -1));
    CHECK(ibv_rereg_mr(a.mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, hole(), 8, 0));
}

static void sizes_out_of_range(void)
{
    equip(&a, open_host("node0"));
    struct ibv_srq *srq = ibv_create_srq(a.pd, &(struct ibv_srq_init_attr){ .attr = { 4, 1, 0 } });
    for (const int *bad = (int[]){ -1, INT_MIN, INT_MAX, 0 }; *bad; bad++) {
        REFUSED(!ibv_create_cq(a.context, *bad, NULL, NULL, 0), EINVAL);
        REFUSED(!ibv_create_cq(a.context, 1, NULL, NULL, *bad), EINVAL);
        CHECK(ibv_resize_cq(a.cq, *bad) == EINVAL);
        REFUSED(!ibv_create_srq(a.pd, &(struct ibv_srq_init_attr){ .attr = { *bad, 1, 0 } }), EINVAL);
        REFUSED(!ibv_create_srq(a.pd, &(struct ibv_srq_init_attr){ .attr = { 1, *bad, 0 } }), EINVAL);
        CHECK(ibv_modify_srq(srq, &(struct ibv_srq_attr){ .srq_limit = *bad }, IBV_SRQ_LIMIT) == EINVAL);
        CHECK(ibv_query_gid(a.context, 1, *bad, &(union ibv_gid){ 0 }));
        CHECK(ibv_query_pkey(a.context, 1, *bad, &(__be16){ 0 }));
        CHECK(!ibv_alloc_dm(a.context, &(struct ibv_alloc_dm_attr){ .length = *bad }) && !ibv_alloc_mw(a.pd, *bad));
        CHECK(ibv_modify_qp(a.qp, &(struct ibv_qp_attr){ .qp_state = *bad }, IBV_QP_STATE) == EINVAL);
        CHECK(ibv_modify_qp(a.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_INIT }, *bad));
        for (int field = 0; field < 6; field++) {
            struct ibv_qp_init_attr_ex recipe = qp_recipe(&a, field == 5 ? (enum ibv_qp_type) * bad : IBV_QPT_RC);
            if (field < 5)
                ((uint32_t *)&recipe.cap)[field] = *bad;
            CHECK(!ibv_create_qp_ex(a.context, &recipe) && errno);
        }
    }
    for (int port = 0; port < 256; port += 255) {
        CHECK(ibv_query_port(a.context, port, &(struct ibv_port_attr){ 0 }) == EINVAL);
        REFUSED(!ibv_create_ah(a.pd, &(struct ibv_ah_attr){ .dlid = 1, .port_num = port }), EINVAL);
    }
    REFUSED(!ibv_create_qp(a.pd, &(struct ibv_qp_init_attr){ .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1, 0 } }),
            EINVAL);
    CHECK(ibv_poll_cq(a.cq, -1, NULL) == 0 && ibv_poll_cq(a.cq, 0, NULL) == 0);
}

static void device_memory_out_of_range(void)
{
    equip(&a, open_host("node0"));
    struct ibv_dm *dm = ibv_alloc_dm(a.context, &(struct ibv_alloc_dm_attr){ .length = 64 });
    CHECK(dm && ibv_memcpy_to_dm(dm, 60, a.buffer, 8) && ibv_memcpy_to_dm(dm, -4, a.buffer, 8));
    CHECK(ibv_memcpy_from_dm(a.buffer, dm, 8, -4) && !ibv_reg_dm_mr(a.pd, dm, -4, 8, IBV_ACCESS_ZERO_BASED));
}

static void lists_too_long_are_refused_unread(void)
{
    connect_pair(&a, &b);
    struct ibv_srq *srq = ibv_create_srq(a.pd, &(struct ibv_srq_init_attr){ .attr = { 4, 1, 0 } });
    for (const int *count = (int[]){ -1, INT_MIN, INT_MAX, 257, 0 }; *count; count++) {
        struct ibv_send_wr *bad_send, send = { .opcode = IBV_WR_SEND, .sg_list = hole(), .num_sge = *count };
        struct ibv_recv_wr *bad_receive, receive = { .sg_list = hole(), .num_sge = *count };
        CHECK(ibv_post_send(a.qp, &send, &bad_send) && bad_send == &send);
        CHECK(ibv_post_recv(a.qp, &receive, &bad_receive) && ibv_post_srq_recv(srq, &receive, &bad_receive));
        CHECK(post(&a, *count, 8) == EINVAL);
    }
    struct ibv_sge huge[] = { { (uintptr_t)hole(), UINT32_MAX, 0 }, { (uintptr_t)hole(), 2, 0 } };
    struct ibv_send_wr *bad,
        wr = { .opcode = IBV_WR_SEND, .sg_list = huge, .num_sge = 2, .send_flags = IBV_SEND_INLINE };
    CHECK(ibv_post_send(a.qp, &wr, &bad));
    send_one(&a, &b);
}

static void a_list_that_is_a_ring_fills_the_queue(void)
{
    connect_pair(&a, &b);
    struct ibv_send_wr *bad_send, send = { .opcode = IBV_WR_RDMA_WRITE, .next = &send };
    struct ibv_recv_wr *bad_receive, receive = { .next = &receive };
    CHECK(ibv_post_send(a.qp, &send, &bad_send) == ENOMEM && ibv_post_recv(a.qp, &receive, &bad_receive) == ENOMEM);
}

static enum ibv_wc_status outcome(struct ibv_send_wr wr, struct ibv_sge sge)
{
    wr.sg_list = &sge;
    wr.num_sge = 1;
    CHECK(!ibv_post_send(a.qp, &wr, &(struct ibv_send_wr *){ 0 }));
    enum ibv_wc_status status = next_completion(a.cq).status;
    move_to(a.qp, IBV_QPS_RESET);
    move_to(b.qp, IBV_QPS_RESET);
    connect_pair(&a, &b);
    return status;
}

static void wild_addresses_complete_in_error(void)
{
    connect_pair(&a, &b);
    struct ibv_sge good = { (uintptr_t)a.buffer, 8, a.mr->lkey };
    uint64_t wild[] = { 0, (uintptr_t)hole(), -8, UINT64_C(1) << 63, (uintptr_t)a.buffer - 8 };
    for (uint64_t *address = wild; address < wild + sizeof wild / sizeof *wild; address++) {
        struct ibv_sge bad = { *address, 16, a.mr->lkey };
        for (int opcode = IBV_WR_RDMA_WRITE; opcode <= IBV_WR_RDMA_READ; opcode += IBV_WR_RDMA_READ) {
            struct ibv_send_wr wr = { .opcode = opcode, .wr.rdma = { a.peer.buffer, a.peer.rkey } };
            CHECK(outcome(wr, bad) == IBV_WC_LOC_PROT_ERR);
            wr.wr.rdma.remote_addr = *address;
            CHECK(outcome(wr, good) == IBV_WC_REM_ACCESS_ERR);
        }
        bad.lkey = b.mr->lkey;
        struct ibv_recv_wr receive = { .sg_list = &bad, .num_sge = 1 };
        CHECK(!ibv_post_recv(b.qp, &receive, &(struct ibv_recv_wr *){ 0 }));
        CHECK(outcome((struct ibv_send_wr){ .opcode = IBV_WR_SEND }, good) == IBV_WC_REM_OP_ERR);
    }
    struct ibv_send_wr write = { .opcode = IBV_WR_RDMA_WRITE, .wr.rdma = { a.peer.buffer, UINT32_MAX } };
    CHECK(outcome(write, good) == IBV_WC_REM_ACCESS_ERR);
    CHECK(outcome(write, (struct ibv_sge){ good.addr, 8, UINT32_MAX }) == IBV_WC_LOC_PROT_ERR);
    CHECK(outcome(write, (struct ibv_sge){ good.addr, UINT32_MAX, good.lkey }) == IBV_WC_LOC_LEN_ERR);
    CHECK(outcome((struct ibv_send_wr){ .opcode = IBV_WR_LOCAL_INV, .invalidate_rkey = UINT32_MAX }, good));
    CHECK(outcome((struct ibv_send_wr){ .opcode = IBV_WR_BIND_MW }, good));
}

static void a_datagram_needs_an_address(void)
{
    equip(&a, open_host("node0"));
    make_datagram_qp(&a, NULL);
    CHECK(post_datagram(&a, NULL, 1, 8) == EINVAL);
    struct ibv_ah *ah = ibv_create_ah(a.pd, &(struct ibv_ah_attr){ .dlid = lid_of(a.context), .port_num = 1 });
    CHECK(!post_datagram(&a, ah, UINT32_MAX, 8) && next_completion(a.cq).status == IBV_WC_SUCCESS);
    CHECK(!post_datagram(&a, ah, a.qp->qp_num, 8192) && next_completion(a.cq).status == IBV_WC_LOC_LEN_ERR);
}

const struct test_case cases[] = {
    CASE(registering_what_is_not_there),
    CASE(sizes_out_of_range),
    CASE(device_memory_out_of_range),
    CASE(lists_too_long_are_refused_unread),
    CASE(a_list_that_is_a_ring_fills_the_queue),
    CASE(wild_addresses_complete_in_error),
    CASE(a_datagram_needs_an_address),
    { 0 },
};
