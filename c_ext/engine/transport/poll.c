/*
 * The consuming side of a CQ, in its owner's process: turning CQEs into work completions.
 *
 * Finishing a CQE looks up its WQE and frees it if it is a receive. hca_cq_clean finishes CQEs ahead of the poll, and
 * keeps the results in a backlog. A staged message (scatter to CQE) is written only by the poll that returns it,
 * because until then the program may free the buffer and never poll.
 */
#include "audit/audit.h"
#include "audit/trace.h"

#define POISON_WORD 0xdeadbeefu

/* A message that came in its CQE, and where it belongs. There is none if the length is 0. */
struct staged {
    struct hca_sge sge;
    uint32_t pd;
    unsigned char data[HCA_MAX_SCATTER_TO_CQE];
};

/* A finished CQE. A send's slots are freed only when this is polled. */
struct backlog_entry {
    hca_ref next;
    uint32_t qp_index;
    uint32_t serial; /* 0 if it does not depend on its QP */
    bool is_send;
    uint32_t position;
    struct hca_wc wc;
    struct staged staged;
};

/* False if the QP has been reset or destroyed since. */
static bool find_view(struct hca_actor *actor, struct cq *cq, uint32_t key, uint32_t serial, struct qp_view *view)
{
    struct node *node = at(actor, cq->node);
    struct qp *qp = table_get(actor, &node->qps, key);
    *view = qp ? view_of(actor, qp) : (struct qp_view){ .actor = actor, .node = node };
    return qp && view->ctx->serial == serial;
}

static void describe(struct hca_wc *wc, const struct cqe *cqe, const struct cqe_details *details)
{
    static const struct cqe_details none;
    if (!(cqe->traits & CQE_HAS_DETAILS))
        details = &none;
    wc->timestamp_ns = details->timestamp_ns;
    wc->byte_len = cqe->byte_len;
    wc->imm_data = cqe->flags & (HCA_WCF_WITH_IMM | HCA_WCF_WITH_INV) ? cqe->imm_data : 0;
    wc->qp_num = cqe->qp_index & SPECIAL_QP_BIT ? cqe->qp_index & 1 : cqe->qp_index;
    wc->src_qp = details->source.src_qp;
    wc->slid = details->source.slid;
    wc->pkey_index = details->source.pkey_index;
    wc->status = cqe->status;
    wc->opcode = cqe->opcode;
    wc->flags = cqe->flags;
    wc->sl = details->source.sl;
    wc->dlid_path_bits = details->source.dlid_path_bits;
    wc->vendor_err = 0;
    if (cqe->status)
        wc->cause = details->cause;
}

/* Only wr_id, status, qp_num and vendor_err are defined in an error completion. */
COLD static void mark_failed(struct hca_wc *wc, const struct hca_quirks *quirks)
{
    wc->vendor_err = quirks->vendor_err[wc->status];
    wc->flags = 0;
    if (!quirks->poisons_failed_wc)
        return;
    wc->opcode = HCA_OP_POISONED;
    wc->byte_len = wc->imm_data = wc->src_qp = POISON_WORD;
    wc->slid = wc->pkey_index = (uint16_t)POISON_WORD;
    wc->sl = wc->dlid_path_bits = (uint8_t)POISON_WORD;
}

static void keep_staged(struct staged *staged, const struct recv_wqe *wqe, uint32_t pd, struct cqe *cqe, void *trailer)
{
    staged->sge = (struct hca_sge){ wqe->sges->addr, cqe->byte_len, wqe->sges->lkey };
    staged->pd = pd;
    if (cqe->byte_len <= CQE_DATA_BYTES)
        memcpy(staged->data, cqe->data, CQE_DATA_BYTES); /* a constant length needs no call */
    else
        memcpy(staged->data, cqe_staged_data(cqe, trailer), cqe->byte_len);
}

/* The sender that failed the receive also moves the QP to ERR, but the poller may get here first. */
COLD static void after_failed_receive(const struct qp_view *view, const struct hca_wc *wc)
{
    if (wc->status == HCA_WC_WR_FLUSH_ERR)
        return;
    qp_set_error(view, &wc->cause, wc->status);
    qp_report_failure(view, HCA_REPORT_RECV_FAILED, wc->status, wc->wr_id, &wc->cause);
}

COLD static void fail_scatter(const struct qp_view *view, const struct buffer *target, struct hca_wc *wc)
{
    /* The key was good on arrival, so the receive succeeded. But memory that was deregistered may be anyone's now. */
    if (!buffer_check(view->actor, target, wc->byte_len, IGNORED_CAUSE)) {
        report_finding(view->actor, HCA_FINDING_POLLED_LATE, view->qp->init.cookie, 0, wc->wr_id,
                       &(struct hca_cause){ .a = wc->byte_len });
        return;
    }
    wc->status = HCA_WC_LOC_PROT_ERR;
    view->ctx->has_polled_error = true;
    after_failed_receive(view, wc);
    mark_failed(wc, &view->node->config.quirks);
}

static inline void scatter(const struct qp_view *view, struct staged *staged, struct hca_wc *wc)
{
    struct buffer target = {
        .sges = &staged->sge, .num_sge = 1, .access = HCA_ACCESS_LOCAL_WRITE, .user = key_user_of(view, staged->pd)
    };
    if (unlikely(!dma_scatter(view->actor, &target, staged->data, staged->sge.length, &wc->cause)))
        fail_scatter(view, &target, wc);
}

COLD static void repost(struct hca_actor *actor, struct srq *srq, const struct recv_wqe *wqe, const struct cqe *cqe)
{
    uint64_t mark;
    memcpy(&mark, cqe->data, sizeof(mark));
    lock(actor, &srq->lock);
    if (load(&wqe->claim) == mark)
        srq_publish(actor, srq, cqe->index);
    unlock(&srq->lock);
}

/* This and finish_from_rq are false for a CQE that is to be discarded. */
static bool finish_from_srq(const struct qp_view *view, bool is_current, struct cqe *cqe, void *trailer,
                            struct hca_wc *wc, struct staged *staged)
{
    struct srq *srq = table_get(view->actor, &view->node->srqs, cqe->srq_number);
    if (!srq || is_foreign(view->actor, srq->attr.space) || cqe->index >= srq->wqe_slots_touched)
        return false;
    struct recv_wqe *wqe = ring_at(view->actor, &srq->wqes, cqe->index);
    if (unlikely(cqe->traits & CQE_REPOST))
        return repost(view->actor, srq, wqe, cqe), false;
    if (!is_claimed_by(wqe, cqe->serial))
        return false;
    bool is_wanted = is_current || cqe->traits & CQE_XRC;
    wc->wr_id = wqe->wr_id;
    if (is_wanted && cqe->traits & CQE_STAGED)
        keep_staged(staged, wqe, srq->attr.pd, cqe, trailer);
    srq_release(view->actor, srq, cqe->index);
    if (unlikely(wc->status) && is_current)
        after_failed_receive(view, wc);
    return is_wanted;
}

static bool finish_from_rq(const struct qp_view *view, struct cqe *cqe, void *trailer, struct hca_wc *wc,
                           struct staged *staged)
{
    struct qp_context *ctx = view->ctx;
    /* A stalled sender's CQE comes second if a flush or another sender has completed its receive. */
    if ((int32_t)(cqe->index - load(&ctx->receives_polled)) < 0)
        return false;
    const struct recv_wqe *wqe = ring_at(view->actor, &view->qp->rq, cqe->index);
    wc->wr_id = wqe->wr_id;
    if (unlikely(ctx->has_polled_error)) {
        wc->status = HCA_WC_WR_FLUSH_ERR;
        wc->cause = ctx->first_error;
    } else if (cqe->traits & CQE_STAGED) {
        keep_staged(staged, wqe, view->qp->init.pd, cqe, trailer);
    }
    store(&ctx->receives_polled, cqe->index + 1);
    if (unlikely(wc->status)) {
        ctx->has_polled_error = true;
        after_failed_receive(view, wc);
    }
    return true;
}

static void finish_send(const struct qp_view *view, const struct cqe *cqe, struct hca_wc *wc)
{
    const struct send_wqe *wqe = send_wqe_at(view, cqe->index);
    wc->wr_id = wqe->wr_id;
    wc->opcode = opcodes[wqe->opcode].wc_opcode;
    wc->byte_len = (uint32_t)wqe->length;
}

/* Finish CQEs until one gives a completion. *cqe is that one, and *view its QP. */
static bool finish_next(struct hca_actor *actor, struct cq *cq, struct cqe *cqe, struct qp_view *view,
                        struct hca_wc *wc, struct staged *staged)
{
    staged->sge.length = 0;
    for (struct producer_ring *ring; (ring = mpsc_oldest(actor, &cq->queue));) {
        const struct mpsc_entry *entry = producer_head(actor, ring);
        void *trailer = at(actor, entry->trailer);
        memcpy(cqe, entry->body, sizeof(*cqe));
        bool is_current = find_view(actor, cq, cqe->qp_index, cqe->serial, view);
        bool is_wanted = is_current;
        describe(wc, cqe, trailer);
        if (cqe->kind == CQE_SRQ)
            is_wanted = finish_from_srq(view, is_current, cqe, trailer, wc, staged);
        else if (is_current && cqe->kind == CQE_SEND)
            finish_send(view, cqe, wc);
        else if (is_current)
            is_wanted = finish_from_rq(view, cqe, trailer, wc, staged);
        producer_pop(actor, ring);
        if (!is_wanted)
            continue;
        if (unlikely(cqe->traits & CQE_QUIESCES) && is_shared(actor))
            hca_quiesce(actor);
        if (unlikely(wc->status))
            mark_failed(wc, &view->node->config.quirks);
        return true;
    }
    return false;
}

/* Unlink the entry that `link` points to. */
static void backlog_drop(struct hca_actor *actor, struct cq *cq, hca_ref *link, hca_ref previous)
{
    hca_ref ref = *link;
    if (!(*link = ((struct backlog_entry *)at(actor, ref))->next))
        cq->backlog_tail = previous;
    store(&cq->backlog_count, load(&cq->backlog_count) - 1);
    arena_free(actor, ref, sizeof(struct backlog_entry));
}

void cq_free_entries(struct hca_actor *actor, void *block)
{
    struct cq *cq = block;
    mpsc_free(actor, &cq->queue);
    while (cq->backlog_head)
        backlog_drop(actor, cq, &cq->backlog_head, 0);
}

static inline void release_sends(const struct qp_view *view, uint32_t position, const struct hca_wc *wc)
{
    if (unlikely(send_wqe_at(view, position)->flags & WQE_AUDITED) && !wc->status)
        audit_polled(view, position);
    store(&view->ctx->sends_polled, position + 1);
}

static bool backlog_take(struct hca_actor *actor, struct cq *cq, struct hca_wc *wc)
{
    for (bool is_taken = false; cq->backlog_head;) {
        struct backlog_entry *backlog = at(actor, cq->backlog_head);
        struct qp_view view;
        if ((is_taken = !backlog->serial || find_view(actor, cq, backlog->qp_index, backlog->serial, &view))) {
            *wc = backlog->wc;
            if (backlog->serial && backlog->staged.sge.length)
                scatter(&view, &backlog->staged, wc);
            if (backlog->serial && backlog->is_send)
                release_sends(&view, backlog->position, wc);
            TRACE(actor, polled, actor, cq, wc, backlog->is_send);
        }
        backlog_drop(actor, cq, &cq->backlog_head, 0);
        if (is_taken)
            return true;
    }
    return false;
}

static bool take(struct hca_actor *actor, struct cq *cq, struct hca_wc *wc)
{
    struct cqe cqe;
    struct qp_view view;
    struct staged staged;
    if (unlikely(cq->backlog_head) && backlog_take(actor, cq, wc))
        return true;
    if (!finish_next(actor, cq, &cqe, &view, wc, &staged))
        return false;
    if (staged.sge.length)
        scatter(&view, &staged, wc);
    if (cqe.kind == CQE_SEND)
        release_sends(&view, cqe.index, wc);
    TRACE(actor, polled, actor, cq, wc, cqe.kind == CQE_SEND);
    return true;
}

static bool is_empty(const struct hca_actor *actor, struct cq *cq)
{
    /* A CQE that another thread is moving to the backlog is briefly in neither, but that thread has the lock. */
    return mpsc_is_empty(actor, &cq->queue) && !load(&cq->lock) && !load(&cq->backlog_count);
}

uint32_t hca_poll_cq(struct hca_actor *actor, hca_ref ref, uint32_t max, struct hca_wc *wcs)
{
    struct cq *cq = at(actor, ref);
    if (is_empty(actor, cq)) {
        if (unlikely(load(&cq->has_rnr_waiters)))
            requester_retry_early(actor, cq);
        return 0;
    }
    uint32_t count = 0;
    enter(actor);
    lock(actor, &cq->lock);
    if (unlikely(load(&cq->audit.sleeper)))
        audit_poll(actor, cq);
    for (; count < max && take(actor, cq, &wcs[count]); count++)
        if (wcs[count].opcode & HCA_OP_RECV && wcs[count].qp_num > HCA_QPT_GSI)
            audit_receive_polled(actor);
    unlock(&cq->lock);
    leave(actor);
    return count;
}

static void drop_stale(struct hca_actor *actor, struct cq *cq)
{
    hca_ref previous = 0;
    for (hca_ref *link = &cq->backlog_head; *link;) {
        struct backlog_entry *backlog = at(actor, *link);
        struct qp_view view;
        if (backlog->serial && !find_view(actor, cq, backlog->qp_index, backlog->serial, &view)) {
            backlog_drop(actor, cq, link, previous);
        } else {
            previous = *link;
            link = &backlog->next;
        }
    }
}

static bool backlog_append(struct hca_actor *actor, struct cq *cq)
{
    hca_ref ref = mpsc_is_empty(actor, &cq->queue) ? 0 : arena_alloc(actor, sizeof(struct backlog_entry));
    struct backlog_entry *backlog = at(actor, ref);
    struct cqe cqe;
    struct qp_view view;
    if (!ref || !finish_next(actor, cq, &cqe, &view, &backlog->wc, &backlog->staged)) {
        arena_free(actor, ref, sizeof(*backlog));
        return false;
    }
    backlog->qp_index = cqe.qp_index;
    backlog->serial = cqe.traits & CQE_XRC ? 0 : cqe.serial;
    backlog->is_send = cqe.kind == CQE_SEND;
    backlog->position = cqe.index;
    *(cq->backlog_head ? &((struct backlog_entry *)at(actor, cq->backlog_tail))->next : &cq->backlog_head) = ref;
    cq->backlog_tail = ref;
    store(&cq->backlog_count, load(&cq->backlog_count) + 1);
    return true;
}

void hca_cq_clean(struct hca_actor *actor, hca_ref ref)
{
    struct cq *cq = at(actor, ref);
    if (is_empty(actor, cq) && !load(&cq->has_stale))
        return;
    enter(actor);
    lock(actor, &cq->lock);
    if (load(&cq->has_stale) && atomic_exchange(&cq->has_stale, false))
        drop_stale(actor, cq);
    while (backlog_append(actor, cq))
        continue;
    unlock(&cq->lock);
    leave(actor);
}
