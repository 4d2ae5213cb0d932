/* A QP from creation to destruction, and what happens to it as a whole: being served, breaking, migrating. */
#include "audit/audit.h"
#include "audit/trace.h"

#define BUSY_QP_DELAY_NS 500000 /* before the driver tries again for a QP whose owner is in it */

bool ring_create(struct hca_actor *actor, struct ring *ring, uint32_t slots, uint32_t stride)
{
    ring->mask = slots > 1 ? UINT32_MAX >> __builtin_clz(slots - 1) : 0;
    ring->stride = stride;
    ring->slots = arena_alloc_raw(actor, (ring->mask + UINT64_C(1)) * stride, 0);
    return ring->slots;
}

void ring_retire(struct hca_actor *actor, const struct ring *ring)
{
    arena_retire(actor, ring->slots, (ring->mask + UINT64_C(1)) * ring->stride);
}

static size_t life_bytes(const struct node *node)
{
    return sizeof(struct life) + MAX(node->config.max_qp_rd_atom, 1) * sizeof(struct atomic_answer);
}

/* Call it after the life has become unreachable. */
static void end_life(const struct end *end)
{
    store(&end->life->state, HCA_QPS_RESET);
    rewire(end->actor);
    fence();
    receive_return_claim(end);
    hca_ref cqs[] = { end->qp->init.send_cq, end->qp->init.recv_cq };
    for (int i = 0; i < 2; i++)
        if (cqs[i])
            store(&((struct cq *)at(end->actor, cqs[i]))->has_stale, true);
    timer_set(end->actor, &end->qp->timer, HCA_NEVER);
    hca_ref life = ref_of(end->actor, end->life);
    bool is_last = load(&end->qp->life) == life;
    arena_retire_behind(end->actor, life, life_bytes(end->node), is_last ? ref_of(end->actor, end->qp) : life);
}

bool qp_begin_life(struct hca_actor *actor, struct qp *qp)
{
    struct end old = end_of(actor, qp);
    hca_ref ref = arena_alloc(actor, life_bytes(old.node));
    if (!ref)
        return false;
    struct life *life = at(actor, ref);
    struct requester *requester = &life->requester;
    life->serial = new_serial(actor);
    life->attr.port_num = qp->init.type <= HCA_QPT_GSI ? qp->init.port : 0;
    requester->ack_deadline = requester->rnr_deadline = requester->send_deadline = requester->alarm_ns = HCA_NEVER;
    if (atomic_exchange(&qp->life, ref))
        end_life(&old);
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
    qp->key = init->number;
    if (init->type <= HCA_QPT_GSI) {
        qp->init.number = init->type;
        qp->key = special_qp_key(init->port, init->type);
    }
    assert(!table_get(actor, &node->qps, qp->key));

    size_t send_tail = MAX(cap->max_send_sge * sizeof(struct hca_sge), cap->max_inline_data);
    if (!ring_create(actor, &qp->sq, cap->max_send_wr, whole_lines(sizeof(struct send_wqe) + send_tail)))
        goto free_qp;
    if (!ring_create(actor, &qp->rq, init->srq ? 0 : cap->max_recv_wr, recv_stride(cap->max_recv_sge)))
        goto free_sq;
    if (!qp_begin_life(actor, qp))
        goto free_rq;
    if (!table_set(actor, &node->qps, qp->key, ref)) /* Last, because packets can now find the QP. */
        goto free_life;
    actor->fabric->qps++;
    audit_enrol(actor, qp);
    return ref;

free_life:
    arena_free(actor, load(&qp->life), life_bytes(node));
free_rq:
    ring_retire(actor, &qp->rq);
free_sq:
    ring_retire(actor, &qp->sq);
free_qp:
    arena_free(actor, ref, sizeof(*qp));
    return 0;
}

void hca_qp_destroy(struct hca_actor *actor, hca_ref ref)
{
    struct end end = end_of(actor, at(actor, ref));
    table_set(actor, &end.node->qps, end.qp->key, 0);
    audit_withdraw(actor, end.qp);
    end_life(&end);
    ring_retire(actor, &end.qp->rq);
    ring_retire(actor, &end.qp->sq);
    arena_retire(actor, ref, sizeof(struct qp));
    actor->fabric->qps--;
}

/* An XRC target has no queues and several owners, so only the driver ever serves it. */
void hca_qp_hold(struct hca_actor *actor, hca_ref ref)
{
    struct qp *qp = at(actor, ref);
    if (actor->live && qp->init.type != HCA_QPT_XRC_RECV)
        lock(actor, &qp->lock);
}

void hca_qp_release(struct hca_actor *actor, hca_ref ref)
{
    struct qp *qp = at(actor, ref);
    if (actor->live && qp->init.type != HCA_QPT_XRC_RECV)
        unlock(&qp->lock);
}

void qp_serve(const struct end *end)
{
    struct requester *requester = &end->life->requester;
    requester_run(end);
    uint32_t state = load(&end->life->state);
    if (unlikely(state >= HCA_QPS_SQE))
        completer_flush(end);
    if (unlikely(load(&end->life->state) == HCA_QPS_ERR))
        receive_flush(end);

    int64_t deadline = MIN(MIN(requester->ack_deadline, requester->rnr_deadline), requester->send_deadline);
    if (is_driver(end->actor)) {
        requester->alarm_ns = deadline;
        timer_set(end->actor, &end->qp->timer, deadline);
    } else if (unlikely(deadline < requester->alarm_ns)) {
        requester->alarm_ns = deadline;
        alarm_for_qp(end->actor, end->qp, deadline);
    }
}

void qp_wake(struct hca_actor *actor, struct qp *qp)
{
    if (!try_lock(actor, &qp->lock)) {
        timer_set(actor, &qp->timer, now(actor) + BUSY_QP_DELAY_NS);
        return;
    }
    struct end end = end_of(actor, qp);
    actor->holding = qp;
    completer_check_timers(&end);
    qp_serve(&end);
    actor->holding = NULL;
    unlock(&qp->lock);
}

void qp_blame(const struct end *end, const struct hca_cause *cause, enum hca_wc_status status)
{
    if (atomic_exchange(&end->life->has_error, true))
        return;
    end->life->first_error = *cause;
    end->life->first_error.status = status;
}

NOINLINE bool qp_break(const struct end *end, const struct hca_cause *cause, enum hca_wc_status status)
{
    uint32_t state = load(&end->life->state);
    do {
        if (state == HCA_QPS_RESET || state == HCA_QPS_ERR)
            return false;
        qp_blame(end, cause, status);
    } while (!atomic_compare_exchange_weak(&end->life->state, &state, HCA_QPS_ERR));
    TRACE(end->actor, qp_state, end, state, HCA_QPS_ERR);
    if (end->actor->holding != end->qp)
        alarm_for_qp(end->actor, end->qp, now(end->actor));
    return true;
}

NOINLINE void qp_raise(const struct end *end, enum hca_event event, const struct hca_cause *cause)
{
    raise_event(end->actor, end->node, event, end->qp->init.number, end->qp->init.cookie, cause);
}

NOINLINE void qp_break_with_event(const struct end *end, const struct hca_cause *cause, enum hca_event event)
{
    if (qp_break(end, cause, HCA_WC_SUCCESS))
        qp_raise(end, event, cause);
}

NOINLINE void qp_overran(const struct end *end, const struct cq *cq)
{
    qp_break_with_event(end, &CAUSE_AT(end, CQ_OVERRUN, cq->attr.size, cq->attr.number), HCA_EVENT_QP_FATAL);
}

/* A Python program has the cause in hand. One in another process has only the status, so the driver is told. */
NOINLINE void qp_report_failure(const struct end *end, enum hca_notice_kind kind, uint32_t code, uint64_t wr_id,
                                const struct hca_cause *cause)
{
    if (end->qp->init.space != HCA_DRIVER_SPACE)
        notify_driver(end->actor, (struct hca_notice){ .kind = kind,
                                                       .code = code,
                                                       .node = end->node->config.id,
                                                       .object = end->qp->init.number,
                                                       .cookie = end->qp->init.cookie,
                                                       .wr_id = wr_id,
                                                       .cause = *cause });
}

void qp_migrate(const struct end *end)
{
    struct hca_qp_attr *attr = &end->life->attr;
    attr->av = attr->alt_av;
    attr->port_num = attr->alt_av.port_num;
    attr->pkey_index = attr->alt_pkey_index;
    attr->timeout = attr->alt_timeout;
    attr->path_mig_state = HCA_MIG_MIGRATED;
    end->life->has_migrated = true;
    rewire(end->actor);
    qp_raise(end, HCA_EVENT_PATH_MIG, NULL);
}

void hca_qp_fail(struct hca_actor *actor, hca_ref ref, const struct hca_cause *cause, bool fatal_event)
{
    struct end end = end_of(actor, at(actor, ref));
    if (!qp_break(&end, cause, HCA_WC_SUCCESS))
        return;
    if (fatal_event)
        qp_raise(&end, HCA_EVENT_QP_FATAL, cause);
    qp_wake(actor, end.qp);
}

enum hca_qp_state hca_qp_state(struct hca_actor *actor, hca_ref ref)
{
    return load(&end_of(actor, at(actor, ref)).life->state);
}

void hca_qp_status(struct hca_actor *actor, hca_ref ref, struct hca_qp_status *status)
{
    struct life *life = end_of(actor, at(actor, ref)).life;
    const struct requester *requester = &life->requester;
    *status = (struct hca_qp_status){
        .sends_queued = requester->posted - load(&life->sends_polled),
        .sends_unfinished = requester->posted - requester->completed,
        .receives_queued = load(&life->receives_posted) - load(&life->receives_polled),
        .retransmissions = requester->retransmissions,
        .rnr_naks_received = requester->rnr_naks,
        .requests_dropped = requester->drops,
        .duplicates_received = life->responder.duplicates,
        .last_drop = requester->last_drop,
        .first_error = load(&life->has_error) ? life->first_error : (struct hca_cause){ 0 },
    };
}
