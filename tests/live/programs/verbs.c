/* The corners of the ABI that rdma-core's own suite does not reach. */
#include <endian.h>
#include <fcntl.h>
#include <sys/mman.h>

#include "rig.h"

static struct endpoint a, b;

static void replace_qp(struct endpoint *end, struct ibv_qp_init_attr_ex recipe)
{
    CHECK(!ibv_destroy_qp(end->qp) && (end->qp = ibv_create_qp_ex(end->context, &recipe)));
}

static void registration_needs_mapped_memory_with_the_right_protection(void)
{
    size_t page = getpagesize();
    char *pages = mmap(NULL, 3 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    equip(&a, open_host("node0"));
    CHECK(!mprotect(pages + page, page, PROT_READ) && !munmap(pages + 2 * page, page));
    REFUSED(!ibv_reg_mr(a.pd, pages, 2 * page + 1, 0), EFAULT);
    REFUSED(!ibv_reg_mr(a.pd, pages, page + 1, IBV_ACCESS_LOCAL_WRITE), EFAULT);
    struct ibv_mr *mr = ibv_reg_mr(a.pd, pages, 2 * page, IBV_ACCESS_REMOTE_READ);
    CHECK(mr);
    REFUSED(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, ALL_ACCESS) == IBV_REREG_MR_ERR_CMD, EFAULT);
}

static void a_region_is_reached_at_its_iova(void)
{
    connect_pair(&a, &b);
    uint64_t iova = 0x70000000 + (uintptr_t)b.buffer % getpagesize();
    struct ibv_mr *mr = ibv_reg_mr_iova(b.pd, b.buffer, 64, iova, ALL_ACCESS);
    CHECK(mr);
    a.peer = (struct address){ .buffer = iova + 8, .rkey = mr->rkey };
    strcpy(a.buffer, "shifted");
    CHECK(!post(&a, IBV_WR_RDMA_WRITE, 8) && next_completion(a.cq).status == IBV_WC_SUCCESS);
    CHECK(!strcmp(b.buffer + 8, "shifted"));
}

static void a_long_list_stops_at_the_request_that_does_not_fit(void)
{
    enum { LENGTH = 200 };
    static struct ibv_send_wr wrs[LENGTH], *bad;
    struct ibv_qp_init_attr init;
    connect_pair(&a, &b);
    CHECK(!ibv_query_qp(a.qp, &(struct ibv_qp_attr){ 0 }, IBV_QP_CAP, &init));
    for (int i = 0; i < LENGTH; i++)
        wrs[i] = (struct ibv_send_wr){ .wr_id = i, .next = i + 1 < LENGTH ? &wrs[i + 1] : NULL };
    CHECK(ibv_post_send(a.qp, wrs, &bad) == ENOMEM && bad == &wrs[init.cap.max_send_wr]);
    for (uint32_t i = 0; i < init.cap.max_send_wr; i++)
        CHECK(next_completion(a.cq).wr_id == i);
}

static void add_inline_send(struct ibv_qp_ex *qp, char *text, size_t length)
{
    ibv_wr_send_imm(qp, htobe32(7));
    ibv_wr_set_inline_data(qp, text, length);
}

static void built_requests_are_posted_whole_or_not_at_all(void)
{
    equip(&a, open_host("node0"));
    struct ibv_qp_init_attr_ex recipe = qp_recipe(&a, IBV_QPT_RC);
    recipe.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    recipe.send_ops_flags = IBV_QP_EX_WITH_SEND_WITH_IMM;
    replace_qp(&a, recipe);
    connect_pair(&a, &b);
    post_receive(&b, 64);
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);
    CHECK(qp && !ibv_qp_to_qp_ex(b.qp));

    ibv_wr_start(qp);
    add_inline_send(qp, "refused", 8);
    add_inline_send(qp, a.buffer, 5000);
    CHECK(ibv_wr_complete(qp) == EINVAL);
    ibv_wr_start(qp);
    for (int i = 0; i < 1000; i++)
        add_inline_send(qp, "too many", 9);
    CHECK(ibv_wr_complete(qp) == ENOMEM);
    ibv_wr_start(qp);
    add_inline_send(qp, "aborted", 8);
    ibv_wr_abort(qp);

    char text[] = "kept";
    ibv_wr_start(qp);
    add_inline_send(qp, text, sizeof text);
    strcpy(text, "late");
    CHECK(!ibv_wr_complete(qp));
    CHECK(next_completion(b.cq).imm_data == htobe32(7) && !strcmp(b.buffer, "kept"));
}

static uint64_t device_clock(struct ibv_context *context)
{
    struct ibv_values_ex values = { .comp_mask = IBV_VALUES_MASK_RAW_CLOCK };
    CHECK(!ibv_query_rt_values_ex(context, &values));
    return values.raw_clock.tv_nsec;
}

static void a_timestamp_lies_between_two_readings_of_the_clock(void)
{
    struct ibv_cq_init_attr_ex attr = { .cqe = 4, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP };
    struct ibv_cq_ex *cq = ibv_create_cq_ex(b.context = open_host("node1"), &attr);
    CHECK(b.cq = ibv_cq_ex_to_cq(cq));
    connect_pair(&a, &b);
    uint64_t before = device_clock(b.context);
    send_one(&a, &b);
    CHECK(!ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 }));
    uint64_t stamp = ibv_wc_read_completion_ts(cq);
    CHECK(before <= stamp && stamp <= device_clock(b.context) && ibv_next_poll(cq) == ENOENT);
    ibv_end_poll(cq);
}

static void send_datagram(struct endpoint *end, struct ibv_ah *ah, uint32_t qp_num)
{
    struct ibv_send_wr *bad, wr = { .opcode = IBV_WR_SEND, .wr.ud = { ah, qp_num, QKEY } };
    CHECK(ah && !ibv_post_send(end->qp, &wr, &bad) && next_completion(end->cq).status == IBV_WC_SUCCESS);
}

static void connect_datagram_pair(struct endpoint *from, struct endpoint *to, const char *host_of_to)
{
    equip(from, open_host("node0"));
    equip(to, open_host(host_of_to));
    replace_qp(from, qp_recipe(from, IBV_QPT_UD));
    replace_qp(to, qp_recipe(to, IBV_QPT_UD));
    connect_pair(from, to);
}

static void a_reply_is_addressed_from_a_completion(void)
{
    connect_datagram_pair(&a, &b, "node1");
    struct ibv_ah_attr attr = { .dlid = a.peer.lid, .port_num = 1, .is_global = true, .grh.hop_limit = 1 };
    CHECK(!ibv_query_gid(b.context, 1, 0, &attr.grh.dgid));
    post_receive(&b, 64);
    send_datagram(&a, ibv_create_ah(a.pd, &attr), a.peer.qp_num);
    struct ibv_wc wc = next_completion(b.cq);
    post_receive(&a, 64);
    send_datagram(&b, ibv_create_ah_from_wc(b.pd, &wc, (struct ibv_grh *)b.buffer, 1), wc.src_qp);
    wc = next_completion(a.cq);
    CHECK(wc.status == IBV_WC_SUCCESS && wc.wc_flags & IBV_WC_GRH && wc.src_qp == b.qp->qp_num);
}

/* Without a join no switch forwards the group, but the sender's own HCA loops it back. */
static void an_attached_qp_gets_multicast_and_cannot_be_destroyed(void)
{
    struct ibv_ah_attr attr = { .dlid = 0xc001, .port_num = 1, .is_global = true, .grh.dgid.raw = { 0xff, 0x12, 1 } };
    connect_datagram_pair(&a, &b, "node0");
    CHECK(!ibv_attach_mcast(b.qp, &attr.grh.dgid, attr.dlid) && ibv_destroy_qp(b.qp) == EBUSY);
    post_receive(&b, 64);
    send_datagram(&a, ibv_create_ah(a.pd, &attr), 0xffffff);
    CHECK(next_completion(b.cq).src_qp == a.qp->qp_num);
    CHECK(!ibv_detach_mcast(b.qp, &attr.grh.dgid, attr.dlid) && !ibv_destroy_qp(b.qp));
}

static struct ibv_xrcd *open_xrcd(struct ibv_context *context, int fd, int oflags)
{
    struct ibv_xrcd_init_attr attr = { IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, fd, oflags };
    return ibv_open_xrcd(context, &attr);
}

static void processes_share_an_xrc_domain_and_its_qp_through_a_file(void)
{
    int fd = memfd_create("xrcd", 0);
    struct ibv_context *context = open_host("node0");
    CHECK(!open_xrcd(context, fd, 0));
    struct ibv_qp_init_attr_ex recipe = { .qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD };
    CHECK((recipe.xrcd = open_xrcd(context, fd, O_CREAT)) && (a.qp = ibv_create_qp_ex(context, &recipe)));
    CHECK(!open_xrcd(context, fd, O_CREAT | O_EXCL) && ibv_close_xrcd(recipe.xrcd) == EBUSY);

    pid_t child = fork();
    if (!child) {
        context = open_host("node0");
        struct ibv_qp_open_attr attr = { IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
                                         a.qp->qp_num, open_xrcd(context, fd, 0), NULL, IBV_QPT_XRC_RECV };
        struct ibv_qp_attr init = { .qp_state = IBV_QPS_INIT, .port_num = 1 };
        CHECK(attr.xrcd && (b.qp = ibv_open_qp(context, &attr)));
        _exit(ibv_modify_qp(b.qp, &init, IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS));
    }
    CHECK(status_of(child) == 0);
    CHECK(!ibv_query_qp(a.qp, &(struct ibv_qp_attr){ 0 }, IBV_QP_STATE, &(struct ibv_qp_init_attr){ 0 }));
    CHECK(a.qp->state == IBV_QPS_INIT && !ibv_destroy_qp(a.qp) && !ibv_close_xrcd(recipe.xrcd));
}

static void *counted_alloc(struct ibv_pd *pd, void *count, size_t size, size_t alignment, uint64_t type)
{
    (void)pd, (void)type;
    ++*(int *)count;
    return aligned_alloc(alignment, size);
}

static void counted_free(struct ibv_pd *pd, void *count, void *memory, uint64_t type)
{
    (void)pd, (void)type;
    --*(int *)count;
    free(memory);
}

static void a_parent_domain_lends_its_allocator_and_holds_its_parts(void)
{
    int blocks = 0;
    a.context = open_host("node0");
    struct ibv_parent_domain_init_attr attr = {
        .pd = ibv_alloc_pd(a.context),
        .td = ibv_alloc_td(a.context, &(struct ibv_td_init_attr){ 0 }),
        .comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT,
        .alloc = counted_alloc,
        .free = counted_free,
        .pd_context = &blocks,
    };
    CHECK(attr.td && (a.pd = ibv_alloc_parent_domain(a.context, &attr)));
    connect_pair(&a, &b);
    send_one(&a, &b);
    CHECK(blocks > 0 && ibv_dealloc_pd(a.pd) == EBUSY);
    CHECK(!ibv_destroy_qp(a.qp) && !ibv_dereg_mr(a.mr) && blocks == 0);
    CHECK(ibv_dealloc_td(attr.td) == EBUSY && ibv_dealloc_pd(attr.pd) == EBUSY);
    CHECK(!ibv_dealloc_pd(a.pd) && !ibv_dealloc_td(attr.td) && !ibv_dealloc_pd(attr.pd));
}

static void what_is_not_emulated_gives_eopnotsupp(void)
{
    equip(&a, open_host("node0"));
    struct ibv_qp_init_attr_ex raw = qp_recipe(&a, IBV_QPT_RAW_PACKET);
    REFUSED(!ibv_create_qp_ex(a.context, &raw), EOPNOTSUPP);
    REFUSED(!ibv_create_flow(a.qp, &(struct ibv_flow_attr){ 0 }), EOPNOTSUPP);
    REFUSED(!ibv_reg_dmabuf_mr(a.pd, 0, 4096, 0, 0, 0), EOPNOTSUPP);
    REFUSED(!ibv_import_device(a.context->cmd_fd), EOPNOTSUPP);
    REFUSED(!ibv_create_cq_ex(a.context, &(struct ibv_cq_init_attr_ex){ 4, .wc_flags = IBV_WC_EX_WITH_CVLAN }),
            EOPNOTSUPP);
    CHECK(ibv_query_ece(a.qp, &(struct ibv_ece){ 0 }) == EOPNOTSUPP);
}

static void make_mistakes(void)
{
    connect_pair(&a, &b);
    CHECK(ibv_dealloc_pd(a.pd) == EBUSY);
    move_to(b.qp, IBV_QPS_RESET);
    CHECK(!post(&a, IBV_WR_SEND, 8) && next_completion(a.cq).status == IBV_WC_RETRY_EXC_ERR);
    CHECK(post(&b, IBV_WR_SEND, 8) == EINVAL);
}

const struct test_case cases[] = {
    CASE(registration_needs_mapped_memory_with_the_right_protection),
    CASE(a_region_is_reached_at_its_iova),
    CASE(a_long_list_stops_at_the_request_that_does_not_fit),
    CASE(built_requests_are_posted_whole_or_not_at_all),
    CASE(a_timestamp_lies_between_two_readings_of_the_clock),
    CASE(a_reply_is_addressed_from_a_completion),
    CASE(an_attached_qp_gets_multicast_and_cannot_be_destroyed),
    CASE(processes_share_an_xrc_domain_and_its_qp_through_a_file),
    CASE(a_parent_domain_lends_its_allocator_and_holds_its_parts),
    CASE(what_is_not_emulated_gives_eopnotsupp),
    { "make_mistakes", make_mistakes },
    { 0 },
};
