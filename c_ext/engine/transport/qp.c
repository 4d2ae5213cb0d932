/* A QP as a whole: creation, reset and destruction, progress and timers, entering ERR, and path migration. */
#include "audit/audit.h"
#include "audit/trace.h"

#define BUSY_QP_DELAY_NS 500000 /* before the supervisor tries again for a QP's lock */

bool ring_create(struct hca_actor *actor, struct ring *ring, uint32_t count, uint32_t stride)
{
    ring->mask = count > 1 ? UINT32_MAX >> __builtin_clz(count - 1) : 0;
    ring->stride = stride;
    ring->entries = arena_alloc_raw(actor, (ring->mask + UINT64_C(1)) * stride, 0);
    return ring->entries;
}

void ring_retire(struct hca_actor *actor, const struct ring *ring)
{
    arena_retire(actor, ring->entries, (ring->mask + UINT64_C(1)) * ring->stride);
}

static size_t context_bytes(const struct node *node)
{
    return sizeof(struct qp_context) + results_kept(node) * sizeof(struct atomic_result);
}

/* Free a context once no actor can be using it. It must be unreachable already. */
static void retire_context(const struct qp_view *view)
{
    store(&view->ctx->state, HCA_QPS_RESET);
    hca_invalidate_routes(view->actor);
    fence();
    receive_return_claim(view);
    hca_ref cqs[] = { view->qp->init.send_cq, view->qp->init.recv_cq };
    for (int i = 0; i < 2; i++)
        if (cqs[i])
            store(&((struct cq *)at(view->actor, cqs[i]))->has_stale, true);
    timer_set(view->actor, &view->qp->timer, HCA_NEVER);
    hca_ref ctx = ref_of(view->actor, view->ctx);
    bool is_last = load(&view->qp->ctx) == ctx;
    arena_retire_behind(view->actor, ctx, context_bytes(view->node), is_last ? ref_of(view->actor, view->qp) : ctx);
}

bool qp_new_context(struct hca_actor *actor, struct qp *qp)
{
    struct qp_view old = view_of(actor, qp);
    hca_ref ref = arena_alloc(actor, context_bytes(old.node));
    if (!ref)
        return false;
    struct qp_context *ctx = at(actor, ref);
    struct requester *requester = &ctx->requester;
    ctx->serial = new_serial(actor);
    ctx->attr.port_num = qp->init.type <= HCA_QPT_GSI ? qp->init.port : 0;
    requester->ack_deadline = requester->rnr_deadline = requester->send_deadline = requester->alarm_ns = HCA_NEVER;
    if (atomic_exchange(&qp->ctx, ref))
        retire_context(&old);
    return true;
}

hca_ref hca_qp_create(struct hca_actor *actor, hca_ref node_ref, const struct hca_qp_init *init)
{
    const struct hca_qp_cap *cap = &init->cap;
    struct node *node = at(actor, node_ref);
    assert(cap->max_send_sge <= HCA_MAX_SGE && cap->max_recv_sge <= HCA_MAX_SGE);
    hca_ref ref = actor->fabric->qps < MAX_QPS ? arena_alloc(actor, sizeof(struct qp)) : 0;
    if (!ref)
        return 0;
    struct qp *qp = at(actor, ref);
    qp->timer.kind = TIMER_QP;
    qp->init = *init;
    qp->node = node_ref;
    qp->index = init->number;
    if (init->type <= HCA_QPT_GSI) {
        qp->init.number = init->type;
        qp->index = special_qp_index(init->port, init->type);
    }
    assert(!table_get(actor, &node->qps, qp->index));

    size_t send_tail = MAX(cap->max_send_sge * sizeof(struct hca_sge), cap->max_inline_data);
    /* The table comes last, because packets can then find the QP. */
    if (ring_create(actor, &qp->sq, cap->max_send_wr, whole_lines(sizeof(struct send_wqe) + send_tail)) &&
        ring_create(actor, &qp->rq, init->srq ? 0 : cap->max_recv_wr, recv_stride(cap->max_recv_sge)) &&
        qp_new_context(actor, qp) && table_set(actor, &node->qps, qp->index, ref)) {
        actor->fabric->qps++;
        audit_add_qp(actor, qp);
        return ref;
    }
    arena_free(actor, load(&qp->ctx), context_bytes(node)); /* Each of these ignores a block that was never made. */
    ring_retire(actor, &qp->rq);
    ring_retire(actor, &qp->sq);
    arena_free(actor, ref, sizeof(*qp));
    return 0;
}

void hca_qp_destroy(struct hca_actor *actor, hca_ref ref)
{
    struct qp_view view = view_of(actor, at(actor, ref));
    table_set(actor, &view.node->qps, view.qp->index, 0);
    audit_remove_qp(actor, view.qp);
    retire_context(&view);
    ring_retire(actor, &view.qp->rq);
    ring_retire(actor, &view.qp->sq);
    arena_retire(actor, ref, sizeof(struct qp));
    actor->fabric->qps--;
}

/* An XRC target has no queues and several owners, so only the supervisor ever takes its lock. */
void hca_qp_lock(struct hca_actor *actor, hca_ref ref)
{
    struct qp *qp = at(actor, ref);
    if (is_shared(actor) && qp->init.type != HCA_QPT_XRC_RECV)
        lock(actor, &qp->lock);
}

void hca_qp_unlock(struct hca_actor *actor, hca_ref ref)
{
    struct qp *qp = at(actor, ref);
    if (is_shared(actor) && qp->init.type != HCA_QPT_XRC_RECV)
        unlock(&qp->lock);
}

void qp_progress(const struct qp_view *view)
{
    struct requester *requester = &view->ctx->requester;
    requester_run(view);
    uint32_t state = load(&view->ctx->state);
    if (unlikely(state >= HCA_QPS_SQE))
        completer_flush(view);
    if (unlikely(load(&view->ctx->state) == HCA_QPS_ERR))
        receive_flush(view);

    int64_t deadline = MIN(MIN(requester->ack_deadline, requester->rnr_deadline), requester->send_deadline);
    if (is_supervisor(view->actor)) {
        requester->alarm_ns = deadline;
        timer_set(view->actor, &view->qp->timer, deadline);
    } else if (unlikely(deadline < requester->alarm_ns)) {
        requester->alarm_ns = deadline;
        alarm_for_qp(view->actor, view->qp, deadline);
    }
}

void qp_on_timer(struct hca_actor *actor, struct qp *qp)
{
    if (!qp_trylock(actor, qp)) {
        timer_set(actor, &qp->timer, now(actor) + BUSY_QP_DELAY_NS);
        return;
    }
    struct qp_view view = view_of(actor, qp);
    completer_check_timers(&view);
    qp_progress(&view);
    qp_unlock(&view);
}

void qp_record_error(const struct qp_view *view, const struct hca_cause *cause, enum hca_wc_status status)
{
    if (atomic_exchange(&view->ctx->has_error, true))
        return;
    view->ctx->first_error = *cause;
    view->ctx->first_error.status = status;
}

NOINLINE bool qp_set_error(const struct qp_view *view, const struct hca_cause *cause, enum hca_wc_status status)
{
    uint32_t state = load(&view->ctx->state);
    do {
        if (state == HCA_QPS_RESET || state == HCA_QPS_ERR)
            return false;
        qp_record_error(view, cause, status);
    } while (!atomic_compare_exchange_weak(&view->ctx->state, &state, HCA_QPS_ERR));
    TRACE(view->actor, qp_state, view, state, HCA_QPS_ERR);
    if (view->actor->locked_qp != view->qp)
        alarm_for_qp(view->actor, view->qp, now(view->actor));
    return true;
}

NOINLINE void qp_raise(const struct qp_view *view, enum hca_event event, const struct hca_cause *cause)
{
    raise_event(view->actor, view->node, event, view->qp->init.number, view->qp->init.cookie, cause);
}

NOINLINE void qp_raise_error(const struct qp_view *view, const struct hca_cause *cause, enum hca_event event)
{
    if (qp_set_error(view, cause, HCA_WC_SUCCESS))
        qp_raise(view, event, cause);
}

NOINLINE void qp_cq_overrun(const struct qp_view *view, const struct cq *cq)
{
    qp_raise_error(view, &CAUSE_AT(view, CQ_OVERRUN, cq->attr.size, cq->attr.number), HCA_EVENT_QP_FATAL);
}

/* A Python program has the cause in hand. One in another process has only the status, so the supervisor is told. */
NOINLINE void qp_report_failure(const struct qp_view *view, enum hca_report_kind kind, uint32_t code, uint64_t wr_id,
                                const struct hca_cause *cause)
{
    if (view->qp->init.space != HCA_SUPERVISOR_SPACE)
        report_to_supervisor(view->actor, (struct hca_report){ .kind = kind,
                                                               .code = code,
                                                               .node = view->node->config.id,
                                                               .object = view->qp->init.number,
                                                               .cookie = view->qp->init.cookie,
                                                               .wr_id = wr_id,
                                                               .cause = *cause });
}

void qp_migrate(const struct qp_view *view)
{
    struct hca_qp_attr *attr = &view->ctx->attr;
    attr->av = attr->alt_av;
    attr->port_num = attr->alt_av.port_num;
    attr->pkey_index = attr->alt_pkey_index;
    attr->timeout = attr->alt_timeout;
    attr->path_mig_state = HCA_MIG_MIGRATED;
    view->ctx->has_migrated = true;
    hca_invalidate_routes(view->actor);
    qp_raise(view, HCA_EVENT_PATH_MIG, NULL);
}

void hca_qp_fail(struct hca_actor *actor, hca_ref ref, const struct hca_cause *cause, bool fatal_event)
{
    struct qp_view view = view_of(actor, at(actor, ref));
    if (!qp_set_error(&view, cause, HCA_WC_SUCCESS))
        return;
    if (fatal_event)
        qp_raise(&view, HCA_EVENT_QP_FATAL, cause);
    qp_on_timer(actor, view.qp);
}

enum hca_qp_state hca_qp_state(struct hca_actor *actor, hca_ref ref)
{
    return load(&view_of(actor, at(actor, ref)).ctx->state);
}

void hca_qp_status(struct hca_actor *actor, hca_ref ref, struct hca_qp_status *status)
{
    struct qp_context *ctx = view_of(actor, at(actor, ref)).ctx;
    const struct requester *requester = &ctx->requester;
    *status = (struct hca_qp_status){
        .sends_queued = requester->posted - load(&ctx->sends_polled),
        .sends_unfinished = requester->posted - requester->completed,
        .receives_queued = load(&ctx->receives_posted) - load(&ctx->receives_polled),
        .retransmissions = requester->retransmissions,
        .rnr_naks_received = requester->rnr_naks,
        .requests_dropped = requester->drops,
        .duplicates_received = ctx->responder.duplicates,
        .last_drop = requester->last_drop,
        .first_error = load(&ctx->has_error) ? ctx->first_error : (struct hca_cause){ 0 },
    };
}
