/*
 * The ibv_wr_* interface. Requests are gathered here and posted whole, or not at all, by ibv_wr_complete.
 *
 * What exceeds the QP's capacities is recorded by its size and not copied. The engine refuses it without reading it,
 * and so explains it as it would for ibv_post_send.
 */
#include <endian.h>
#include <sys/param.h>

#include "shim.h"

struct builder {
    pthread_mutex_t lock; /* from ibv_wr_start to ibv_wr_complete or ibv_wr_abort */
    uint32_t count;
    size_t payload_size;
    char *payloads;           /* for each request: its scatter list, its binding, or one SGE and the inline data */
    struct hca_send_wr wrs[]; /* one more than the send queue holds */
};

static struct builder *builder_of(struct ibv_qp_ex *qp)
{
    return ((struct qp *)qp)->builder;
}

static const struct ibv_qp_cap *cap_of(struct ibv_qp_ex *qp)
{
    return &((struct qp *)qp)->cap;
}

static struct hca_send_wr *current(struct ibv_qp_ex *qp)
{
    struct builder *builder = builder_of(qp);
    return &builder->wrs[builder->count ? builder->count - 1 : 0];
}

static void *current_payload(struct ibv_qp_ex *qp)
{
    struct builder *builder = builder_of(qp);
    return builder->payloads + (current(qp) - builder->wrs) * builder->payload_size;
}

static struct hca_send_wr *add(struct ibv_qp_ex *qp, enum hca_wr_opcode opcode)
{
    struct builder *builder = builder_of(qp);
    builder->count += builder->count <= cap_of(qp)->max_send_wr;
    struct hca_send_wr *wr = current(qp);
    *wr = (struct hca_send_wr){ .wr_id = qp->wr_id, .opcode = opcode, .flags = qp->wr_flags & ~IBV_SEND_INLINE };
    return wr;
}

static struct hca_send_wr *add_remote(struct ibv_qp_ex *qp, enum hca_wr_opcode opcode, uint32_t rkey, uint64_t addr)
{
    struct hca_send_wr *wr = add(qp, opcode);
    wr->rkey = rkey;
    wr->remote_addr = addr;
    return wr;
}

static void wr_send(struct ibv_qp_ex *qp)
{
    add(qp, HCA_WR_SEND);
}

static void wr_send_imm(struct ibv_qp_ex *qp, __be32 imm_data)
{
    add(qp, HCA_WR_SEND_WITH_IMM)->imm_data = be32toh(imm_data);
}

static void wr_send_inv(struct ibv_qp_ex *qp, uint32_t rkey)
{
    add(qp, HCA_WR_SEND_WITH_INV)->imm_data = rkey;
}

static void wr_local_inv(struct ibv_qp_ex *qp, uint32_t rkey)
{
    add(qp, HCA_WR_LOCAL_INV)->imm_data = rkey;
}

static void wr_rdma_read(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr)
{
    add_remote(qp, HCA_WR_RDMA_READ, rkey, addr);
}

static void wr_rdma_write(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr)
{
    add_remote(qp, HCA_WR_RDMA_WRITE, rkey, addr);
}

static void wr_rdma_write_imm(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, __be32 imm_data)
{
    add_remote(qp, HCA_WR_RDMA_WRITE_WITH_IMM, rkey, addr)->imm_data = be32toh(imm_data);
}

static void wr_atomic_cmp_swp(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, uint64_t compare, uint64_t swap)
{
    struct hca_send_wr *wr = add_remote(qp, HCA_WR_ATOMIC_CMP_AND_SWP, rkey, addr);
    wr->compare_add = compare;
    wr->swap = swap;
}

static void wr_atomic_fetch_add(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, uint64_t addend)
{
    add_remote(qp, HCA_WR_ATOMIC_FETCH_AND_ADD, rkey, addr)->compare_add = addend;
}

static void wr_atomic_write(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, const void *value)
{
    memcpy(&add_remote(qp, HCA_WR_ATOMIC_WRITE, rkey, addr)->compare_add, value, sizeof(uint64_t));
}

static void wr_bind_mw(struct ibv_qp_ex *qp, struct ibv_mw *mw, uint32_t rkey, const struct ibv_mw_bind_info *info)
{
    struct hca_send_wr *wr = add(qp, HCA_WR_BIND_MW);
    struct hca_binding *binding = current_payload(qp);
    *binding = window_binding(mw, rkey, info);
    wr->binding = binding;
}

static void wr_set_ud_addr(struct ibv_qp_ex *qp, struct ibv_ah *ah, uint32_t remote_qpn, uint32_t remote_qkey)
{
    struct hca_send_wr *wr = current(qp);
    wr->av = ah ? &((struct ah *)ah)->av : NULL;
    wr->remote_number = remote_qpn;
    wr->remote_qkey = remote_qkey;
}

static void wr_set_xrc_srqn(struct ibv_qp_ex *qp, uint32_t remote_srqn)
{
    current(qp)->remote_number = remote_srqn;
}

static uint32_t saturate(size_t size)
{
    return size < UINT32_MAX ? size : UINT32_MAX;
}

static void wr_set_sge_list(struct ibv_qp_ex *qp, size_t num_sge, const struct ibv_sge *sg_list)
{
    struct hca_send_wr *wr = current(qp);
    if (wr->binding) /* a bind has no data, and its payload is taken */
        return;
    wr->num_sge = saturate(num_sge);
    wr->sg_list = current_payload(qp);
    if (num_sge <= cap_of(qp)->max_send_sge)
        memcpy(current_payload(qp), sg_list, num_sge * sizeof *sg_list);
}

static void wr_set_sge(struct ibv_qp_ex *qp, uint32_t lkey, uint64_t addr, uint32_t length)
{
    wr_set_sge_list(qp, 1, &(struct ibv_sge){ .addr = addr, .length = length, .lkey = lkey });
}

/* The program may reuse its buffers as soon as this returns. */
static void wr_set_inline_data_list(struct ibv_qp_ex *qp, size_t count, const struct ibv_data_buf *buffers)
{
    struct hca_send_wr *wr = current(qp);
    if (wr->binding)
        return;
    struct hca_sge *sge = current_payload(qp);
    char *data = (char *)(sge + 1);
    size_t length = 0;
    for (size_t i = 0; i < count; length += saturate(buffers[i++].length))
        if (length + saturate(buffers[i].length) <= cap_of(qp)->max_inline_data)
            memcpy(data + length, buffers[i].addr, buffers[i].length);
    *sge = (struct hca_sge){ .addr = (uintptr_t)data, .length = saturate(length) };
    wr->sg_list = sge;
    wr->num_sge = length != 0;
    wr->flags |= HCA_SEND_INLINE;
}

static void wr_set_inline_data(struct ibv_qp_ex *qp, void *addr, size_t length)
{
    wr_set_inline_data_list(qp, 1, &(struct ibv_data_buf){ addr, length });
}

static void wr_start(struct ibv_qp_ex *qp)
{
    lock_across_verbs(&builder_of(qp)->lock);
    builder_of(qp)->count = 0;
}

static void wr_abort(struct ibv_qp_ex *qp)
{
    pthread_mutex_unlock(&builder_of(qp)->lock);
}

static int wr_complete(struct ibv_qp_ex *extended)
{
    struct qp *qp = (struct qp *)extended;
    struct builder *builder = qp->builder;
    struct hca_actor *actor = actor_for(qp->id);
    struct hca_cause why;
    object_id id = qp->id;
    int err = begin_call(actor, HCA_CALL_POST_SEND, id);
    if (unlikely(err) && actor && inherited(id)) /* another task has destroyed it */
        return err;
    if (!err)
        record_send_callsite(actor, qp);
    if (!err && builder->count && (err = hca_post_send(actor, qp->ref, builder->wrs, builder->count, NULL, &why)))
        err = why.code == HCA_WHY_POST_IN_STATE ? EINVAL : err; /* even where ibv_post_send says ENOMEM */
    if (!err)
        end_call(actor, HCA_CALL_POST_SEND);
    pthread_mutex_unlock(&builder->lock);
    return after_post(err);
}

static void install_builders(struct ibv_qp_ex *qp)
{
    qp->wr_start = wr_start;
    qp->wr_complete = wr_complete;
    qp->wr_abort = wr_abort;
    qp->wr_send = wr_send;
    qp->wr_send_imm = wr_send_imm;
    qp->wr_send_inv = wr_send_inv;
    qp->wr_local_inv = wr_local_inv;
    qp->wr_rdma_read = wr_rdma_read;
    qp->wr_rdma_write = wr_rdma_write;
    qp->wr_rdma_write_imm = wr_rdma_write_imm;
    qp->wr_atomic_cmp_swp = wr_atomic_cmp_swp;
    qp->wr_atomic_fetch_add = wr_atomic_fetch_add;
    qp->wr_atomic_write = wr_atomic_write;
    qp->wr_bind_mw = wr_bind_mw;
    qp->wr_set_ud_addr = wr_set_ud_addr;
    qp->wr_set_xrc_srqn = wr_set_xrc_srqn;
    qp->wr_set_sge = wr_set_sge;
    qp->wr_set_sge_list = wr_set_sge_list;
    qp->wr_set_inline_data = wr_set_inline_data;
    qp->wr_set_inline_data_list = wr_set_inline_data_list;
}

bool builder_create(struct qp *qp)
{
    size_t slots = (size_t)qp->cap.max_send_wr + 1;
    size_t scatter_size = qp->cap.max_send_sge * sizeof(struct hca_sge);
    size_t inline_size = roundup(sizeof(struct hca_sge) + qp->cap.max_inline_data, sizeof(struct hca_sge));
    size_t payload_size = MAX(sizeof(struct hca_binding), MAX(scatter_size, inline_size));

    /* Not cleared, so that a deep queue costs memory only as far as a program's lists reach. */
    struct builder *builder = malloc(sizeof *builder + slots * (sizeof *builder->wrs + payload_size));
    if (!builder)
        return false;
    *builder = (struct builder){ .payload_size = payload_size, .payloads = (char *)&builder->wrs[slots] };
    pthread_mutex_init(&builder->lock, NULL);
    qp->builder = builder;
    install_builders(&qp->extended);
    return true;
}
