/*
 * Receive queues as the responder sees them: claiming a WQE, completing it, and flushing.
 *
 * An SRQ's WQEs complete out of order, so they live in slots, and a ring lists the posted slots in order. Senders claim
 * one without a lock, by a compare-and-swap on the WQE. The poller frees the slot. As in rxe's get_srq_wqe(), falling
 * below the limit raises one event and disarms it.
 */
#include "qp.h"

hca_ref hca_srq_create(struct hca_actor *actor, hca_ref node, const struct hca_srq_attr *attr)
{
    assert(attr->max_sge <= HCA_MAX_SGE && attr->number <= HCA_MULTICAST_QPN);
    hca_ref ref = arena_alloc(actor, sizeof(struct srq));
    if (!ref)
        return 0;
    struct srq *srq = at(actor, ref);
    srq->attr = *attr;
    srq->node = node;
    srq->serial = new_serial(actor);
    if (ring_create(actor, &srq->wqes, attr->max_wr, recv_stride(attr->max_sge)) &&
        ring_create(actor, &srq->posted_wqe_slots, attr->max_wr, sizeof(uint32_t)) &&
        table_set(actor, &node_at(actor, node)->srqs, attr->number, ref))
        return ref;
    ring_retire(actor, &srq->posted_wqe_slots);
    ring_retire(actor, &srq->wqes);
    arena_free(actor, ref, sizeof(*srq));
    return 0;
}

void hca_srq_destroy(struct hca_actor *actor, hca_ref ref)
{
    struct srq *srq = at(actor, ref);
    table_set(actor, &node_at(actor, srq->node)->srqs, srq->attr.number, 0);
    ring_retire(actor, &srq->posted_wqe_slots);
    ring_retire(actor, &srq->wqes);
    arena_retire(actor, ref, sizeof(*srq));
}

void hca_srq_set_limit(struct hca_actor *actor, hca_ref srq, uint32_t limit)
{
    store(&((struct srq *)at(actor, srq))->limit, limit);
}

uint32_t hca_srq_limit(struct hca_actor *actor, hca_ref srq)
{
    return load(&((struct srq *)at(actor, srq))->limit);
}

uint32_t hca_srq_available(struct hca_actor *actor, hca_ref ref)
{
    struct srq *srq = at(actor, ref);
    uint32_t next = load(&srq->next_unclaimed);
    return load(&srq->posted) - next;
}

/* *claim is recorded before the compare-and-swap, so that a flush can find the slot if the sender dies. */
NOINLINE bool srq_claim(const struct qp_view *view, struct srq *srq, struct claim *claim, bool *has_claim)
{
    uint64_t mark = claim_mark(view->ctx->serial, view->actor->number, view->actor->slot_generation);
    for (bool won = false; !won;) {
        uint32_t position = load(&srq->next_unclaimed);
        if (position == load(&srq->posted))
            return *has_claim = false;
        uint32_t slot = load((_Atomic uint32_t *)ring_at(view->actor, &srq->posted_wqe_slots, position));
        struct recv_wqe *wqe = ring_at(view->actor, &srq->wqes, slot);
        uint64_t posted = SRQ_WQE_POSTED | position;
        *claim = (struct claim){ .srq_number = srq->attr.number, .srq_serial = srq->serial, .index = slot };
        *has_claim = true;
        won = atomic_compare_exchange_strong(&wqe->claim, &posted, mark);
        atomic_compare_exchange_strong(&srq->next_unclaimed, &position, position + 1);
    }
    uint32_t limit = load(&srq->limit);
    if (unlikely(limit) && hca_srq_available(view->actor, ref_of(view->actor, srq)) < limit &&
        atomic_compare_exchange_strong(&srq->limit, &limit, 0))
        raise_event(view->actor, view->node, HCA_EVENT_SRQ_LIMIT_REACHED, srq->attr.number, srq->attr.cookie, NULL);
    return true;
}

/* With the SRQ's lock. */
void srq_publish(struct hca_actor *actor, struct srq *srq, uint32_t wqe_slot)
{
    uint32_t position = load(&srq->posted);
    store(&((struct recv_wqe *)ring_at(actor, &srq->wqes, wqe_slot))->claim, SRQ_WQE_POSTED | position);
    store((_Atomic uint32_t *)ring_at(actor, &srq->posted_wqe_slots, position), wqe_slot);
    store(&srq->posted, position + 1);
}

void srq_release(struct hca_actor *actor, struct srq *srq, uint32_t wqe_slot)
{
    struct recv_wqe *wqe = ring_at(actor, &srq->wqes, wqe_slot);
    lock(actor, &srq->lock);
    store(&wqe->claim, 0);
    wqe->next_free = srq->first_free;
    srq->first_free = wqe_slot + 1;
    srq->in_use--;
    unlock(&srq->lock);
}

static struct cq *receive_cq(const struct qp_view *view, const struct srq *srq)
{
    return at(view->actor, srq && srq->attr.cq ? srq->attr.cq : view->qp->init.recv_cq);
}

bool receive_begin(const struct qp_view *view, const struct srq *srq, uint32_t index, struct completion *completion)
{
    struct cqe *cqe = &completion->cqe;
    cqe->qp_index = view->qp->index;
    cqe->serial = view->ctx->serial;
    cqe->index = index;
    if (srq) {
        cqe->kind = CQE_SRQ;
        cqe->srq_number = srq->attr.number & HCA_MULTICAST_QPN;
        cqe->traits |= srq->attr.xrcd ? CQE_XRC : 0;
    } else {
        cqe->kind = CQE_RECV;
    }
    if (likely(cq_begin(view->actor, receive_cq(view, srq), completion)))
        return true;
    qp_cq_overrun(view, receive_cq(view, srq));
    return false;
}

bool receive_push(const struct qp_view *view, struct completion *completion)
{
    if (likely(cq_push(view->actor, completion)))
        return true;
    qp_cq_overrun(view, completion->cq);
    return false;
}

void receive_fail(const struct qp_view *view, const struct srq *srq, uint32_t index, enum hca_wc_status status,
                  const struct hca_cause *cause)
{
    struct completion completion = {
        .cqe = { .status = status, .opcode = HCA_OP_RECV, .traits = CQE_HAS_DETAILS | CQE_QUIESCES }
    };
    if (!receive_begin(view, srq, index, &completion))
        return;
    completion.details->cause = *cause;
    receive_push(view, &completion);
}

void receive_return_claim(const struct qp_view *view)
{
    const struct responder *responder = &view->ctx->responder;
    struct claim claim = responder->claim;
    struct srq *srq =
        responder->has_claim && claim.srq_serial ? table_get(view->actor, &view->node->srqs, claim.srq_number) : NULL;
    if (srq && srq->serial == claim.srq_serial &&
        is_claimed_by(recv_wqe_at(view, srq, claim.index), view->ctx->serial)) {
        atomic_exchange(&view->ctx->first_flushed, claim.index + UINT64_C(1));
        receive_fail(view, srq, claim.index, HCA_WC_WR_FLUSH_ERR, &view->ctx->first_error);
    }
}

/*
 * A datagram's sender claimed a WQE of an SRQ, and then died or could not fill it. No flush will return it, so the
 * poller is asked to repost it, which it does unless it has seen the sender's own CQE first.
 */
void receive_abandon_claim(const struct qp_view *view, uint32_t thread_slot)
{
    const struct thread_slot *slot = thread_slot_at(view->actor, thread_slot);
    struct srq *srq = view->qp->init.srq ? at(view->actor, view->qp->init.srq) : NULL;
    uint64_t mark = claim_mark(view->ctx->serial, thread_slot, slot->slot_generation);
    if (!slot->has_datagram_claim || !srq || srq->serial != slot->datagram_claim.srq_serial ||
        load(&recv_wqe_at(view, srq, slot->datagram_claim.index)->claim) != mark)
        return;
    struct completion completion = { .cqe.traits = CQE_REPOST };
    memcpy(completion.cqe.data, &mark, sizeof(mark));
    if (receive_begin(view, srq, slot->datagram_claim.index, &completion))
        receive_push(view, &completion);
}

/* A receive counts as taken only once its CQE is queued, so this also flushes one that a stopped sender began. */
NOINLINE void receive_flush(const struct qp_view *view)
{
    struct qp_context *ctx = view->ctx;
    if (view->qp->init.srq || view->qp->init.type == HCA_QPT_XRC_RECV) {
        if (ctx->flushed)
            return;
        ctx->flushed = true;
        receive_return_claim(view);
        qp_raise(view, HCA_EVENT_QP_LAST_WQE_REACHED, NULL);
        return;
    }
    uint32_t posted = ctx->receives_written, taken = load(&ctx->responder.taken);
    if (!ctx->flushed) {
        /* The program may have polled a message before its sender got to count it. */
        uint32_t polled = load(&ctx->receives_polled);
        taken = (int32_t)(polled - taken) > 0 ? polled : taken;
        ctx->flushed_until = (int32_t)(posted - taken) > 0 ? taken : posted;
        atomic_exchange(&ctx->first_flushed, ctx->flushed_until + UINT64_C(1));
    }
    ctx->flushed = true;
    for (; ctx->flushed_until != posted; ctx->flushed_until++)
        receive_fail(view, NULL, ctx->flushed_until, HCA_WC_WR_FLUSH_ERR, &ctx->first_error);
}
