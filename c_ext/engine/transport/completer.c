/*
 * The completer handles responses, decides what to retransmit, and completes send WQEs in the order of posting, like
 * rxe_completer() in Linux's rxe_comp.c.
 *
 * Any response, even a NAK, acknowledges every PSN before its own. That completes SENDs and WRITEs. A READ or an atomic
 * needs its own response, so a later one shows that it was lost (rxe: check_psn). Recovery is go-back-N: a lost
 * response, a sequence NAK or the ACK timeout rewinds the requester to the oldest unacknowledged PSN. Progress resets
 * both retry counts (rxe: reset_retry_counters).
 *
 * Unlike in rxe, retry_cnt 7 means seven retries, and only rnr_retry 7 is infinite. An error on a UC or UD QP leads to
 * SQE and not ERR, so the QP goes on receiving. When retries run out, an armed alternate path is tried.
 */
#include "audit/audit.h"
#include "audit/trace.h"

/* In units of 10 us, by RNR timer code. */
static const uint32_t rnr_delays[32] = {
    65536, 1,   2,   3,   4,    6,    8,    12,   16,   24,   32,   48,    64,    96,    128,   192,
    256,   384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768, 49152,
};

/* Complete the oldest WQE. An error makes a CQE even if it is unsignalled (IBA 10.7.3.1; rxe: do_complete). */
static NOINLINE void complete(const struct qp_view *view, enum hca_wc_status status, const struct hca_cause *cause)
{
    struct requester *requester = &view->ctx->requester;
    uint32_t position = requester->completed++;
    const struct send_wqe *wqe = send_wqe_at(view, position);
    if (requester->sending == position)
        requester->sending++;
    if (requester->started == position)
        requester->started++;
    else if (opcodes[wqe->opcode].traits & OP_RD_ATOMIC)
        requester->reads_open--;
    if (!status && !(wqe->flags & HCA_SEND_SIGNALED)) {
        if (unlikely(wqe->flags & WQE_DIGESTED))
            audit_buffer_released(view, position);
        return;
    }

    struct cq *cq = at(view->actor, view->qp->init.send_cq);
    struct completion completion;
    completion.cqe = (struct cqe){
        .kind = CQE_SEND,
        .qp_index = view->qp->index,
        .serial = view->ctx->serial,
        .index = position,
        .status = status,
        .traits = (status ? CQE_HAS_DETAILS : 0) | (opcodes[wqe->opcode].traits & OP_LOCAL ? CQE_QUIESCES : 0),
    };
    if (cq_begin(view->actor, cq, &completion)) {
        if (status)
            completion.details->cause = *cause;
        if (cq_push(view->actor, &completion))
            return;
    }
    qp_cq_overrun(view, cq);
}

/* Fail the oldest WQE. A reliable QP enters ERR, and any other SQE. */
COLD static void fail(const struct qp_view *view, enum hca_wc_status status, struct hca_cause cause)
{
    uint32_t state = load(&view->ctx->state);
    if (is_reliable(view->qp->init.type)) {
        qp_set_error(view, &cause, status);
    } else if (sends_in(state)) {
        qp_record_error(view, &cause, status);
        if (atomic_compare_exchange_strong(&view->ctx->state, &state, HCA_QPS_SQE))
            TRACE(view->actor, qp_state, view, state, HCA_QPS_SQE);
    }
    qp_report_failure(view, HCA_REPORT_SEND_FAILED, status, send_wqe_at(view, view->ctx->requester.completed)->wr_id,
                      &cause);
    complete(view, status, &cause);
}

static bool is_sending(const struct qp_view *view)
{
    return sends_in(load(&view->ctx->state));
}

void completer_complete_wqes(const struct qp_view *view)
{
    struct requester *requester = &view->ctx->requester;
    while (requester->completed != requester->started && is_sending(view)) {
        const struct send_wqe *wqe = send_wqe_at(view, requester->completed);
        if (unlikely(wqe->status))
            fail(view, wqe->status, requester->local_error);
        else if (wqe->first_psn + wqe->packets <= requester->acked)
            complete(view, HCA_WC_SUCCESS, NULL);
        else
            break;
    }
}

/* If the QP's owner holds the lock, the packet is simply lost, and the fault rule can fail its retransmission. */
void completer_fail_sent(struct hca_actor *actor, struct qp *qp, uint32_t psn, const struct hca_cause *why)
{
    if (!qp_trylock(actor, qp))
        return;
    struct qp_view view = view_of(actor, qp);
    struct requester *requester = &view.ctx->requester;
    for (uint32_t position = requester->completed; position != requester->started; position++) {
        struct send_wqe *wqe = send_wqe_at(&view, position);
        if (((psn - wqe->first_psn) & PSN_MASK) < wqe->packets) {
            wqe->status = why->status;
            requester->local_error = *why;
            break;
        }
    }
    completer_complete_wqes(&view);
    qp_progress(&view);
    qp_unlock(&view);
}

NOINLINE void completer_flush(const struct qp_view *view)
{
    struct requester *requester = &view->ctx->requester;
    while (requester->completed != requester->posted)
        complete(view, HCA_WC_WR_FLUSH_ERR, &view->ctx->first_error);
    requester->acked = requester->next_psn = requester->high_psn = requester->free_psn;
    requester->ack_deadline = requester->rnr_deadline = requester->send_deadline = HCA_NEVER;
    requester->draining = false;
}

static void advance_acked(const struct qp_view *view, uint64_t psn)
{
    struct requester *requester = &view->ctx->requester;
    if (psn <= requester->acked)
        return;
    requester->acked = psn;
    requester->next_psn = MAX(requester->next_psn, psn);
    requester->retries = requester->rnr_retries = 0;
    requester->rewound = requester->has_drop = requester->is_early_retry = false;
    requester->ack_deadline = requester->rnr_deadline = HCA_NEVER;
    completer_complete_wqes(view);
}

/* Everything before `psn` has been executed. False if the response to a READ or an atomic among that is missing. */
static bool acknowledge(const struct qp_view *view, uint64_t psn)
{
    struct requester *requester = &view->ctx->requester;
    uint64_t reach = psn;
    for (uint32_t position = requester->completed; requester->reads_open && position != requester->started;
         position++) {
        const struct send_wqe *wqe = send_wqe_at(view, position);
        if (wqe->first_psn >= psn)
            break;
        if (opcodes[wqe->opcode].traits & OP_RD_ATOMIC) {
            reach = MAX(wqe->first_psn, requester->acked);
            break;
        }
    }
    advance_acked(view, reach);
    return reach >= psn;
}

static void rewind_to_oldest(const struct qp_view *view)
{
    struct requester *requester = &view->ctx->requester;
    requester->sending = requester->completed;
    requester->next_psn = requester->acked;
    requester->ack_deadline = HCA_NEVER;
    requester->rewound = requester->was_blocked = true;
    requester->has_drop = false;
}

static void retry(const struct qp_view *view, enum hca_retry reason)
{
    struct requester *requester = &view->ctx->requester;
    const struct hca_qp_attr *attr = &view->ctx->attr;
    if (requester->retries++ >= attr->retry_cnt) {
        if (attr->path_mig_state != HCA_MIG_ARMED) {
            struct hca_cause cause = requester->last_drop;
            cause.attempts = requester->retries;
            fail(view, HCA_WC_RETRY_EXC_ERR, cause);
            return;
        }
        qp_migrate(view);
        requester->retries = 0;
    }
    TRACE(view->actor, retry, view, reason);
    rewind_to_oldest(view);
}

/* One loss shows in many responses, but costs only one retry (rxe: started_retry). */
static NOINLINE void retry_after_loss(const struct qp_view *view)
{
    if (!view->ctx->requester.rewound && is_sending(view))
        retry(view, HCA_RETRY_SEQUENCE);
}

void completer_check_timers(const struct qp_view *view)
{
    struct requester *requester = &view->ctx->requester;
    int64_t time = now(view->actor);
    if (requester->rnr_deadline <= time)
        requester->rnr_deadline = HCA_NEVER;
    if (requester->ack_deadline <= time && is_sending(view))
        retry(view, HCA_RETRY_TIMEOUT);
}

static NOINLINE void handle_rnr_nak(const struct qp_view *view, const struct packet *nak)
{
    struct requester *requester = &view->ctx->requester;
    uint32_t allowed = view->ctx->attr.rnr_retry;
    requester->is_early_retry = false;
    if (requester->rnr_deadline == HCA_NEVER) {
        requester->rnr_naks++;
        requester->last_drop = *nak->why;
        if (allowed != RNR_RETRY_FOREVER && requester->rnr_retries++ >= allowed) {
            struct hca_cause cause = *nak->why;
            cause.attempts = requester->rnr_retries;
            fail(view, HCA_WC_RNR_RETRY_EXC_ERR, cause);
            return;
        }
        requester->retries = 0;
        requester->rnr_deadline = now(view->actor) + rnr_delays[nak->syndrome] * INT64_C(10000);
        TRACE(view->actor, retry, view, HCA_RETRY_RNR);
    }
    rewind_to_oldest(view);
    if (!in_virtual_time(view->actor)) {
        struct cq *cq = at(view->actor, view->qp->init.send_cq);
        store(&cq->rnr_waiters[view->qp->index % CQ_RNR_WAITERS], view->qp->index);
        store(&cq->has_rnr_waiters, true);
    }
}

/* An MR that was deregistered after its QP stopped is no access error, since a stopped QP sends nothing. */
COLD static bool responder_has_stopped(struct hca_actor *actor, const struct packet *response)
{
    struct qp *qp = table_get(actor, &port_node(actor, response->source)->qps, response->src_qp);
    return !qp || !receives_in(load(&view_of(actor, qp).ctx->state));
}

/* Store the response that the oldest WQE is waiting for (rxe: do_read, do_atomic). */
static NOINLINE void store_response(const struct qp_view *view, const struct packet *response)
{
    struct requester *requester = &view->ctx->requester;
    struct send_wqe *wqe = send_wqe_at(view, requester->completed);
    uint32_t mtu = mtu_bytes(view->ctx->attr.path_mtu);
    uint8_t traits = opcodes[wqe->opcode].traits;
    bool is_atomic = response->kind == HCA_PACKET_ATOMIC_ACK;
    uint64_t value = response->compare_add, offset = (requester->acked - wqe->first_psn) * mtu;
    uint64_t length = is_atomic ? sizeof(value) : response->length;
    uint64_t expected = MIN(wqe->length - offset, (uint64_t)response->count * mtu);
    if (!(traits & OP_RD_ATOMIC) || is_atomic != !!(traits & OP_ATOMIC) || length != expected ||
        response->count != packets_in(length, mtu)) {
        fail(view, HCA_WC_BAD_RESP_ERR, CAUSE_AT(view, BAD_RESPONSE, response->psn, length, expected));
        return;
    }

    struct buffer target = wqe_buffer(view, wqe), value_buffer = { .bytes = (unsigned char *)&value };
    struct hca_cause why;
    target.offset = offset;
    if (!buffer_check(view->actor, &target, wqe->length - offset, &why)) {
        fail(view, HCA_WC_LOC_PROT_ERR, why);
        return;
    }
    enum copy_result result =
        dma_copy(view->actor, &target, is_atomic ? &value_buffer : &response->payload, length, &view->ctx->state, &why);
    switch (result == COPY_BAD_SOURCE && responder_has_stopped(view->actor, response) ? COPY_ABANDONED : result) {
    case COPIED:
        advance_acked(view, requester->acked + response->count);
        break;
    case COPY_BAD_TARGET:
        fail(view, HCA_WC_LOC_PROT_ERR, why);
        break;
    case COPY_BAD_SOURCE:
        fail(view, HCA_WC_REM_ACCESS_ERR, why);
        break;
    case COPY_ABANDONED:
        packet_drop(view->actor, response,
                    CAUSE(port_node(view->actor, response->source)->config.id, response->src_qp, PROCESS_GONE));
    }
}

void completer_receive(const struct qp_view *view, const struct packet *response)
{
    struct requester *requester = &view->ctx->requester;
    if (!is_sending(view))
        return;
    /* A READ can take half of all PSNs, so distances are measured forwards only. */
    uint64_t psn = requester->acked + ((response->psn - requester->acked) & PSN_MASK);
    if (psn >= requester->high_psn) {
        bool is_old = psn_distance(response->psn, (uint32_t)requester->acked) < 0;
        if (response->why && (response->kind == HCA_PACKET_ACK ? !is_old : response->kind == HCA_PACKET_SEQUENCE_NAK))
            packet_drop(view->actor, &(struct packet){ .origin = response->origin }, *response->why);
        return;
    }
    if (!acknowledge(view, response->kind == HCA_PACKET_ACK ? psn + 1 : psn)) {
        retry_after_loss(view);
        return;
    }
    if (!is_sending(view))
        return;
    switch (response->kind) {
    case HCA_PACKET_READ_RESPONSE:
    case HCA_PACKET_ATOMIC_ACK:
        store_response(view, response);
        break;
    case HCA_PACKET_RNR_NAK:
        handle_rnr_nak(view, response);
        break;
    case HCA_PACKET_SEQUENCE_NAK:
        retry_after_loss(view);
        break;
    case HCA_PACKET_FATAL_NAK:
        fail(view, response->syndrome, *response->why);
    }
}
