/* Posting lists of work requests. They are translated a batch at a time, and the engine validates them. */
#include <endian.h>

#include "shim.h"

#define POST_BATCH 16 /* more would overflow a small stack */

_Static_assert(sizeof(struct hca_sge) == sizeof(struct ibv_sge), "scatter lists are passed through");

struct hca_binding window_binding(struct ibv_mw *mw, uint32_t rkey, const struct ibv_mw_bind_info *info)
{
    return (struct hca_binding){ .target = mw ? ((struct mw *)mw)->ref : 0,
                                 .region = info->mr ? ((struct mr *)info->mr)->ref : 0,
                                 .key = rkey,
                                 .access = info->mw_access_flags,
                                 .iova = info->addr,
                                 .length = info->length };
}

static inline void address_datagram(struct hca_send_wr *out, const struct ibv_send_wr *wr)
{
    /* Under any other opcode the union holds no address handle, and the request is bound to fail. */
    static const struct hca_av nowhere;
    if (unlikely(wr->opcode != IBV_WR_SEND && wr->opcode != IBV_WR_SEND_WITH_IMM))
        out->av = &nowhere;
    else if (wr->wr.ud.ah)
        out->av = &((struct ah *)wr->wr.ud.ah)->av;
    out->remote_number = wr->wr.ud.remote_qpn;
    out->remote_qkey = wr->wr.ud.remote_qkey;
}

static inline void translate_send(struct hca_send_wr *out, struct hca_binding *binding, const struct ibv_send_wr *wr,
                                  enum ibv_qp_type qp_type)
{
    *out = (struct hca_send_wr){ .wr_id = wr->wr_id,
                                 .sg_list = (const struct hca_sge *)wr->sg_list,
                                 .num_sge = wr->num_sge,
                                 .opcode = wr->opcode,
                                 .flags = wr->send_flags,
                                 .imm_data = be32toh(wr->imm_data),
                                 .remote_addr = wr->wr.rdma.remote_addr,
                                 .rkey = wr->wr.rdma.rkey };
    if (qp_type == IBV_QPT_UD)
        address_datagram(out, wr);
    else if (unlikely(qp_type == IBV_QPT_XRC_SEND))
        out->remote_number = wr->qp_type.xrc.remote_srqn;
    if (out->opcode <= HCA_WR_RDMA_READ)
        return;

    switch (out->opcode) {
    case HCA_WR_ATOMIC_CMP_AND_SWP:
    case HCA_WR_ATOMIC_FETCH_AND_ADD:
        out->rkey = wr->wr.atomic.rkey;
        out->compare_add = wr->wr.atomic.compare_add;
        out->swap = wr->wr.atomic.swap;
        break;
    case HCA_WR_LOCAL_INV:
    case HCA_WR_SEND_WITH_INV:
        out->imm_data = wr->invalidate_rkey;
        break;
    case HCA_WR_BIND_MW:
        *binding = window_binding(wr->bind_mw.mw, wr->bind_mw.rkey, &wr->bind_mw.bind_info);
        out->binding = binding;
        out->num_sge = 0;
        break;
    case HCA_WR_ATOMIC_WRITE: /* only ibv_wr_atomic_write can give it a value */
    case HCA_WR_REG_MR:       /* only kernel ULPs may post it */
        out->opcode = IBV_WR_DRIVER1;
        break;
    }
}

static int post_send(struct ibv_qp *verbs, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr)
{
    struct qp *qp = (struct qp *)verbs;
    struct hca_actor *actor = actor_for(qp->id);
    int err = begin_call(actor, HCA_CALL_POST_SEND, qp->id);
    if (!err)
        record_send_callsite(actor, qp);

    while (wr && !err) {
        struct hca_send_wr batch[POST_BATCH];
        struct hca_binding bindings[POST_BATCH];
        struct hca_cause why;
        struct ibv_send_wr *first = wr;
        uint32_t count = 0, posted;
        for (; wr && count < POST_BATCH; wr = wr->next, count++)
            translate_send(&batch[count], &bindings[count], wr, verbs->qp_type);
        if (unlikely(err = hca_post_send(actor, qp->ref, batch, count, &posted, &why)))
            for (wr = first; posted--;)
                wr = wr->next;
    }
    if (!unlikely(err))
        end_call(actor, HCA_CALL_POST_SEND);
    else if (bad_wr)
        *bad_wr = wr;
    return after_post(err);
}

static int bind_mw(struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mw_bind *bind)
{
    struct ibv_send_wr wr = { .wr_id = bind->wr_id,
                              .opcode = IBV_WR_BIND_MW,
                              .send_flags = bind->send_flags,
                              .bind_mw = { .mw = mw, .rkey = ibv_inc_rkey(mw->rkey), .bind_info = bind->bind_info } };
    int err = post_send(qp, &wr, NULL);
    if (!err)
        mw->rkey = wr.bind_mw.rkey;
    return err;
}

typedef __typeof__(hca_post_recv) engine_post;

static inline int post_receives(engine_post *post, enum hca_data_call call, object_id id, hca_ref queue, bool is_noted,
                                struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
    struct hca_actor *actor = actor_for(id);
    int err = begin_call(actor, call, id);
    if (unlikely(is_noted) && !err)
        record_callsite(actor);

    while (wr && !err) {
        struct hca_recv_wr batch[POST_BATCH];
        struct hca_cause why;
        struct ibv_recv_wr *first = wr;
        uint32_t count = 0, posted;
        for (; wr && count < POST_BATCH; wr = wr->next, count++)
            batch[count] = (struct hca_recv_wr){ wr->wr_id, (const struct hca_sge *)wr->sg_list, wr->num_sge };
        if (unlikely(err = post(actor, queue, batch, count, &posted, &why)))
            for (wr = first; posted--;)
                wr = wr->next;
    }
    if (!unlikely(err))
        end_call(actor, call);
    else if (bad_wr)
        *bad_wr = wr;
    return after_post(err);
}

static int post_recv(struct ibv_qp *verbs, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
    struct qp *qp = (struct qp *)verbs;
    return post_receives(hca_post_recv, HCA_CALL_POST_RECV, qp->id, qp->ref, qp->posts_to_note < 0, wr, bad_wr);
}

static int post_srq_recv(struct ibv_srq *verbs, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
    struct srq *srq = (struct srq *)verbs;
    return post_receives(hca_post_srq_recv, HCA_CALL_POST_SRQ_RECV, srq->id, srq->ref, false, wr, bad_wr);
}

void install_post_ops(struct verbs_context *ops)
{
    ops->context.ops.post_send = post_send;
    ops->context.ops.post_recv = post_recv;
    ops->context.ops.post_srq_recv = post_srq_recv;
    ops->context.ops.bind_mw = bind_mw;
}
