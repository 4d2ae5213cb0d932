/* Posting work requests: what is refused at once, and how the rest is written to a queue. */
#include "audit/audit.h"
#include "audit/trace.h"

COLD static int refuse_full_send_queue(const struct qp_view *view, uint32_t position, struct hca_cause *why)
{
    uint32_t completed = view->ctx->requester.completed, polled = load(&view->ctx->sends_polled), signalled = 0;
    for (uint32_t i = polled; i != completed; i++)
        signalled += !!(send_wqe_at(view, i)->flags & HCA_SEND_SIGNALED);
    return REFUSE(ENOMEM, SQ_FULL, view->qp->init.cap.max_send_wr, position - completed, signalled,
                  completed - polled - signalled);
}

static int check_send_queue(const struct qp_view *view, struct hca_cause *why)
{
    uint32_t state = load(&view->ctx->state);
    if (unlikely(!view->qp->init.send_cq))
        return REFUSE(EINVAL, NO_SUCH_QUEUE, view->qp->init.type, false);
    if (unlikely(state < HCA_QPS_RTS) && view->node->config.quirks.early_send_errno)
        return REFUSE(view->node->config.quirks.early_send_errno, POST_IN_STATE, state);
    return 0;
}

static void copy_inline(struct send_wqe *wqe, const struct hca_send_wr *wr)
{
    unsigned char *next = (unsigned char *)wqe->sges;
    for (uint32_t i = 0; i < wr->num_sge; next += wr->sg_list[i++].length)
        if (wr->sg_list[i].length)
            memcpy(next, (const void *)(uintptr_t)wr->sg_list[i].addr, wr->sg_list[i].length);
}

static int write_send(const struct qp_view *view, uint32_t position, const struct hca_send_wr *wr,
                      struct hca_cause *why)
{
    const struct hca_qp_init *init = &view->qp->init;
    const struct hca_node_config *config = &view->node->config;
    if (unlikely(position - load(&view->ctx->sends_polled) >= init->cap.max_send_wr))
        return refuse_full_send_queue(view, position, why);
    if (unlikely(wr->opcode > HCA_WR_REG_MR || !opcodes[wr->opcode].traits || !(config->opcodes >> wr->opcode & 1)))
        return REFUSE(EINVAL, UNKNOWN_OPCODE, wr->opcode);

    uint8_t traits = opcodes[wr->opcode].traits;
    bool has_list = !(traits & OP_LOCAL) && wr->opcode != HCA_WR_ATOMIC_WRITE;
    bool is_inline = wr->flags & HCA_SEND_INLINE && has_list && !(traits & OP_RD_ATOMIC);
    uint32_t num_sge = has_list ? wr->num_sge : 0;
    if (unlikely(num_sge > init->cap.max_send_sge))
        return REFUSE(config->quirks.oversize_errno ?: EINVAL, TOO_MANY_SGES, num_sge, init->cap.max_send_sge);
    uint64_t length = wr->opcode == HCA_WR_ATOMIC_WRITE ? sizeof(uint64_t) : total_length(wr->sg_list, num_sge);
    if (unlikely(is_inline && length > init->cap.max_inline_data))
        return REFUSE(config->quirks.oversize_errno ?: EINVAL, INLINE_TOO_LONG, length, init->cap.max_inline_data);
    if (unlikely(traits & OP_ATOMIC && length != sizeof(uint64_t)))
        return REFUSE(EINVAL, ATOMIC_LENGTH, length);
    if (unlikely(is_datagram(init->type) && traits & OP_ON_UD && !wr->av))
        return REFUSE(EINVAL, NO_ADDRESS);

    struct send_wqe *wqe = send_wqe_at(view, position);
    wqe->wr_id = wr->wr_id;
    wqe->posted_ns = view->actor->fabric->now_ns;
    wqe->length = length;
    wqe->imm_data = wr->imm_data;
    wqe->remote_number = wr->remote_number & HCA_MULTICAST_QPN;
    wqe->opcode = (uint8_t)wr->opcode;
    wqe->flags = (uint8_t)((wr->flags & (HCA_SEND_FENCE | HCA_SEND_SIGNALED | HCA_SEND_SOLICITED)) |
                           (is_inline ? HCA_SEND_INLINE : 0) | (init->sq_sig_all ? HCA_SEND_SIGNALED : 0));
    wqe->num_sge = (uint8_t)num_sge;
    wqe->status = HCA_WC_SUCCESS;
    if (is_datagram(init->type)) {
        wqe->datagram.av = traits & OP_ON_UD ? *wr->av : (struct hca_av){ 0 };
        wqe->datagram.qkey = wr->remote_qkey;
        wqe->datagram.pkey_index = wr->pkey_index;
    } else if (wr->opcode == HCA_WR_BIND_MW || wr->opcode == HCA_WR_REG_MR) {
        wqe->binding = binding_from(view->actor, wr->binding ?: &(struct hca_binding){ 0 });
    } else {
        wqe->remote.addr = wr->remote_addr;
        wqe->remote.rkey = wr->rkey;
        wqe->remote.compare_add = wr->compare_add;
        wqe->remote.swap = wr->swap;
    }
    if (is_inline)
        copy_inline(wqe, wr);
    else
        for (uint32_t i = 0; i < num_sge; i++)
            wqe->sges[i] = wr->sg_list[i];
    return 0;
}

static struct qp_view enter_qp(struct hca_actor *actor, hca_ref ref)
{
    struct qp *qp = at(actor, ref);
    enter(actor);
    lock(actor, &qp->lock);
    actor->locked_qp = qp;
    return view_of(actor, qp);
}

static void leave_qp(const struct qp_view *view)
{
    view->actor->caller.callsite = 0;
    qp_unlock(view);
    leave(view->actor);
}

/* Some programs spin on a full queue, so a refusal is reported only when it differs from the last. */
static bool is_new_refusal(uint16_t *last_refusal_code, const struct hca_cause *why)
{
    bool differs = *last_refusal_code != why->code;
    *last_refusal_code = why->code;
    return differs;
}

/* How many WQEs to keep, of `written` that were accepted: without `posted`, an error keeps none. */
static uint32_t count_kept(uint32_t written, int error, uint32_t *posted)
{
    if (posted)
        *posted = written;
    return error && !posted ? 0 : written;
}

FLATTEN int hca_post_send(struct hca_actor *actor, hca_ref ref, const struct hca_send_wr *wrs, uint32_t count,
                          uint32_t *posted, struct hca_cause *why)
{
    struct qp_view view = enter_qp(actor, ref);
    struct requester *requester = &view.ctx->requester;
    uint32_t written = 0;
    int error = count ? check_send_queue(&view, why) : 0;
    while (!error && written < count && !(error = write_send(&view, requester->posted + written, &wrs[written], why)))
        written++;
    uint32_t kept = count_kept(written, error, posted);
    requester->posted += kept;
    TRACE(actor, sends, &view, kept, error, why);
    if (unlikely(view.qp->audits_left))
        audit_posted(&view, kept);
    if (likely(kept))
        audit_cq_posted(actor, view.qp->init.send_cq, kept);
    if (unlikely(error) && is_new_refusal(&requester->last_refusal_code, why))
        qp_report_failure(&view, HCA_REPORT_SEND_REFUSED, (uint32_t)error, wrs[written].wr_id, why);
    requester->is_early_retry = !in_virtual_time(actor) && requester->rnr_deadline != HCA_NEVER;
    qp_progress(&view);
    leave_qp(&view);
    return error;
}

static void write_recv(struct recv_wqe *wqe, const struct hca_recv_wr *wr)
{
    wqe->wr_id = wr->wr_id;
    wqe->length = total_length(wr->sg_list, wr->num_sge);
    wqe->num_sge = wr->num_sge;
    for (uint32_t i = 0; i < wr->num_sge; i++)
        wqe->sges[i] = wr->sg_list[i];
}

/* How many of the receives a queue can take. *why, without its node and QP, says what is wrong with the next. */
static uint32_t acceptable(const struct hca_recv_wr *wrs, uint32_t count, uint32_t in_use, uint32_t max_wr,
                           uint32_t max_sge, int *error, struct hca_cause *why)
{
    for (uint32_t i = 0; i < count; i++) {
        bool is_full = in_use + i >= max_wr;
        if (unlikely(is_full || wrs[i].num_sge > max_sge)) {
            *why = is_full ? CAUSE(0, 0, RQ_FULL, max_wr) : CAUSE(0, 0, TOO_MANY_SGES, wrs[i].num_sge, max_sge);
            *error = is_full ? ENOMEM : EINVAL;
            return i;
        }
    }
    return count;
}

static int check_receive_queue(const struct qp_view *view, struct hca_cause *why)
{
    if (unlikely(view->qp->init.srq || !view->qp->init.recv_cq))
        return REFUSE(EINVAL, NO_SUCH_QUEUE, view->qp->init.type, !!view->qp->init.srq);
    if (unlikely(load(&view->ctx->state) == HCA_QPS_RESET) && view->node->config.quirks.early_recv_errno)
        return REFUSE(view->node->config.quirks.early_recv_errno, POST_IN_STATE, HCA_QPS_RESET);
    return 0;
}

int hca_post_recv(struct hca_actor *actor, hca_ref ref, const struct hca_recv_wr *wrs, uint32_t count, uint32_t *posted,
                  struct hca_cause *why)
{
    struct qp_view view = enter_qp(actor, ref);
    struct qp_context *ctx = view.ctx;
    const struct hca_qp_cap *cap = &view.qp->init.cap;
    uint32_t position = ctx->receives_written, in_use = position - load(&ctx->receives_polled);
    int error = count ? check_receive_queue(&view, why) : 0;
    uint32_t good = error ? 0 : acceptable(wrs, count, in_use, cap->max_recv_wr, cap->max_recv_sge, &error, why);
    uint32_t kept = count_kept(good, error, posted);
    for (uint32_t i = 0; i < kept; i++)
        write_recv(ring_at(actor, &view.qp->rq, position++), &wrs[i]);
    TRACE(actor, receives, actor, view.node, HCA_QUEUE_RECEIVE, view.qp->init.number, wrs, kept);
    ctx->receives_written = position;
    store(&ctx->receives_posted, position);
    if (likely(kept))
        audit_cq_posted(actor, view.qp->init.recv_cq, kept);
    if (unlikely(error)) {
        why->node = view.node->config.id;
        why->qpn = view.qp->init.number;
        TRACE(actor, refusal, actor, HCA_QUEUE_RECEIVE, why->qpn, error, why);
        if (is_new_refusal(&ctx->requester.last_refusal_code, why))
            qp_report_failure(&view, HCA_REPORT_RECV_REFUSED, (uint32_t)error, wrs[good].wr_id, why);
    }
    if (unlikely(load(&ctx->state) == HCA_QPS_ERR))
        qp_progress(&view);
    leave_qp(&view);
    return error;
}

static void post_to_srq(struct hca_actor *actor, struct srq *srq, const struct hca_recv_wr *wr)
{
    uint32_t slot = srq->first_free ? srq->first_free - 1 : srq->wqe_slots_touched;
    struct recv_wqe *wqe = ring_at(actor, &srq->wqes, slot);
    if (srq->first_free)
        srq->first_free = wqe->next_free;
    else
        srq->wqe_slots_touched++;
    srq->in_use++;
    write_recv(wqe, wr);
    srq_publish(actor, srq, slot);
}

int hca_post_srq_recv(struct hca_actor *actor, hca_ref ref, const struct hca_recv_wr *wrs, uint32_t count,
                      uint32_t *posted, struct hca_cause *why)
{
    struct srq *srq = at(actor, ref);
    int error = 0;
    lock(actor, &srq->lock);
    uint32_t good = acceptable(wrs, count, srq->in_use, srq->attr.max_wr, srq->attr.max_sge, &error, why);
    uint32_t kept = count_kept(good, error, posted);
    TRACE(actor, receives, actor, at(actor, srq->node), HCA_QUEUE_SHARED, srq->attr.number, wrs, kept);
    for (uint32_t i = 0; i < kept; i++)
        post_to_srq(actor, srq, &wrs[i]);
    if (unlikely(error)) {
        why->node = node_at(actor, srq->node)->config.id;
        TRACE(actor, refusal, actor, HCA_QUEUE_SHARED, srq->attr.number, error, why);
        if (srq->attr.space != HCA_SUPERVISOR_SPACE && is_new_refusal(&srq->last_refusal_code, why))
            report_to_supervisor(actor, (struct hca_report){ .kind = HCA_REPORT_SRQ_REFUSED,
                                                             .code = (uint32_t)error,
                                                             .node = why->node,
                                                             .object = srq->attr.number,
                                                             .cookie = srq->attr.cookie,
                                                             .wr_id = wrs[good].wr_id,
                                                             .cause = *why });
    }
    unlock(&srq->lock);
    actor->caller.callsite = 0;
    return error;
}

int hca_post_send_one(struct hca_actor *actor, hca_ref qp, uint64_t wr_id, uint32_t opcode, uint32_t flags,
                      uint64_t addr, uint32_t length, uint32_t lkey, uint64_t remote_addr, uint32_t rkey,
                      uint32_t imm_data)
{
    struct hca_send_wr wr = { .wr_id = wr_id,
                              .sg_list = &(struct hca_sge){ addr, length, lkey },
                              .num_sge = !!length,
                              .opcode = opcode,
                              .flags = flags & ~HCA_SEND_INLINE,
                              .imm_data = imm_data,
                              .remote_addr = remote_addr,
                              .rkey = rkey };
    return hca_post_send(actor, qp, &wr, 1, NULL, &actor->last_refusal);
}

int hca_post_recv_one(struct hca_actor *actor, hca_ref qp, uint64_t wr_id, uint64_t addr, uint32_t length,
                      uint32_t lkey)
{
    struct hca_recv_wr wr = { wr_id, &(struct hca_sge){ addr, length, lkey }, !!length };
    return hca_post_recv(actor, qp, &wr, 1, NULL, &actor->last_refusal);
}

const struct hca_cause *hca_last_refusal(struct hca_actor *actor)
{
    return &actor->last_refusal;
}
