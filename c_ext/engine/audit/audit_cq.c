/* Audits of a CQ: more requests posted than it has room for, and a thread that sleeps while CQEs wait. */
#include "audit.h"
#include <pthread.h>

/* How many queues and requests the counting may look at, for each CQ. */
#define COUNTING_BUDGET (UINT64_C(1) << 17)
#define FULL_COUNTING_BUDGET (UINT64_C(1) << 27)

enum side { SENDS, RECEIVES };

static struct cq *cq_of(const struct hca_actor *actor, const struct qp *qp, enum side side)
{
    hca_ref ref = side == SENDS ? qp->init.send_cq : qp->init.srq ? 0 : qp->init.recv_cq;
    return ref ? at(actor, ref) : NULL;
}

static uint32_t slots_of(const struct qp *qp, enum side side)
{
    return side == SENDS ? qp->init.cap.max_send_wr : qp->init.cap.max_recv_wr;
}

static struct qp_link *link_at(const struct hca_actor *actor, hca_ref qp, enum side side)
{
    return &((struct qp *)at(actor, qp))->on_cq[side];
}

void audit_add_qp(struct hca_actor *actor, struct qp *qp)
{
    qp->audits_left = qp->init.type > HCA_QPT_GSI ? HCA_AUDITED_SENDS : 0;
    for (enum side side = SENDS; side <= RECEIVES; side++) {
        struct cq *cq = cq_of(actor, qp, side);
        if (!cq)
            continue;
        hca_ref first = load(&cq->audit.queues[side]);
        store(&qp->on_cq[side].next, first);
        if (first)
            link_at(actor, first, side)->previous = ref_of(actor, qp);
        store(&cq->audit.queues[side], ref_of(actor, qp));
        cq->audit.wqe_capacity += slots_of(qp, side);
        if (cq->audit.headroom > cq->attr.size)
            cq->audit.headroom = 0;
    }
}

void audit_remove_qp(struct hca_actor *actor, struct qp *qp)
{
    for (enum side side = SENDS; side <= RECEIVES; side++) {
        struct cq *cq = cq_of(actor, qp, side);
        hca_ref next = load(&qp->on_cq[side].next), previous = qp->on_cq[side].previous;
        if (!cq)
            continue;
        store(previous ? &link_at(actor, previous, side)->next : &cq->audit.queues[side], next);
        if (next)
            link_at(actor, next, side)->previous = previous;
        cq->audit.wqe_capacity -= slots_of(qp, side);
    }
}

/* Counting reads other threads' queues without their locks, since a count that is a moment old will do. */
#define UNLOCKED __attribute__((no_sanitize_thread))

/* The completions that a QP's side is sure to bring, or has brought and not had polled. */
UNLOCKED static uint32_t demand_of(const struct qp_view *view, enum side side, uint64_t *work)
{
    struct qp_context *ctx = view->ctx;
    uint32_t posted = side == SENDS ? ctx->requester.posted : load(&ctx->receives_posted), signalled = 0;
    uint32_t polled = load(side == SENDS ? &ctx->sends_polled : &ctx->receives_polled);
    ++*work;
    if (side == RECEIVES)
        return (uint32_t)MAX((int32_t)(posted - polled), 0);
    for (; (int32_t)(posted - polled) > 0; polled++, ++*work)
        signalled += !!(send_wqe_at(view, polled)->flags & HCA_SEND_SIGNALED);
    return signalled;
}

UNLOCKED void audit_cq_capacity(struct hca_actor *actor, struct cq *cq)
{
    struct cq_audit *audit = &cq->audit;
    uint64_t demand[2] = { 0 }, budget = actor->fabric->audits_everything ? FULL_COUNTING_BUDGET : COUNTING_BUDGET;
    if (audit->wqe_capacity <= cq->attr.size || cq->attr.ignore_overrun || audit->work > budget) {
        audit->headroom = INT64_MAX;
        return;
    }
    for (enum side side = SENDS; side <= RECEIVES; side++) {
        FOR_EACH_LINKED (struct qp, qp, load(&audit->queues[side]), on_cq[side].next) {
            struct qp_view view = view_of(actor, qp);
            demand[side] += demand_of(&view, side, &audit->work);
        }
    }
    int64_t headroom = (int64_t)cq->attr.size - (int64_t)(demand[SENDS] + demand[RECEIVES]);
    audit->headroom = headroom;
    if (headroom < 0) {
        audit->work = UINT64_MAX / 2;
        report_finding(actor, HCA_FINDING_CQ_TOO_SMALL, cq->attr.cookie, 0, 0,
                       &(struct hca_cause){ .a = demand[RECEIVES], .b = demand[SENDS] });
    }
}

/* How many CQEs have ever been queued, or taken. Both counts wrap. */
static uint32_t total_entries(const struct hca_actor *actor, struct cq *cq, bool received)
{
    uint32_t count = 0;
    FOR_EACH_LINKED (struct producer_ring, ring, load(&cq->queue.rings), next)
        count += load(received ? &ring->received : &ring->sent);
    return count;
}

void audit_arming(struct hca_actor *actor, struct cq *cq)
{
    cq->audit.sent_when_armed = total_entries(actor, cq, false);
}

/* The waiting CQEs that came before the CQ was armed, and so raise no event. A later one's may be on its way. */
static uint32_t unsignalled_cqes(const struct hca_actor *actor, struct cq *cq)
{
    uint32_t backlog = load(&cq->backlog_count), taken = total_entries(actor, cq, true) - backlog;
    return load(&cq->has_stale) ? 0 : (uint32_t)MAX((int32_t)(cq->audit.sent_when_armed - taken), 0);
}

bool hca_channel_has_unnotified_cqes(struct hca_actor *actor, hca_ref channel)
{
    bool has_unsignalled = false, has_event = false;
    enter(actor);
    fence();
    FOR_EACH_LINKED (struct cq, cq, load(&((struct channel *)at(actor, channel))->cqs), next_on_channel) {
        if ((has_event = cq_events_unread(cq)))
            break;
        has_unsignalled |= cq_is_armed(cq) && unsignalled_cqes(actor, cq);
    }
    leave(actor);
    return has_unsignalled && !has_event;
}

static uint64_t thread_of(const struct hca_actor *actor)
{
    return actor->caller.thread + (uint64_t)pthread_self();
}

void hca_channel_note_sleep(struct hca_actor *actor, hca_ref channel)
{
    enter(actor);
    fence();
    FOR_EACH_LINKED (struct cq, cq, load(&((struct channel *)at(actor, channel))->cqs), next_on_channel) {
        if (cq_is_armed(cq) && !cq->audit.is_sleep_checked && (cq->audit.slept_on = unsignalled_cqes(actor, cq))) {
            cq->audit.sleeper_callsite = actor->caller.callsite;
            store(&cq->audit.sleeper, thread_of(actor));
        }
    }
    leave(actor);
    actor->caller.callsite = 0;
}

static void report_sleeper(struct hca_actor *actor, struct cq *cq)
{
    cq->audit.is_sleep_checked = true;
    report_finding(actor, HCA_FINDING_ASLEEP, cq->attr.cookie, cq->audit.sleeper_callsite, 0,
                   &(struct hca_cause){ .a = cq->audit.slept_on });
}

/* One thread may wait for events and leave the polling to others. */
void audit_poll(struct hca_actor *actor, struct cq *cq)
{
    cq->audit.is_sleep_checked = true;
    if (atomic_exchange(&cq->audit.sleeper, 0) == thread_of(actor))
        report_sleeper(actor, cq);
}

void hca_cq_note_ack(struct hca_actor *actor, hca_ref cq)
{
    ((struct cq *)at(actor, cq))->audit.has_ack = true;
}

uint32_t hca_cq_audit_destroy(struct hca_actor *actor, hca_ref ref)
{
    struct cq *cq = at(actor, ref);
    if (atomic_exchange(&cq->audit.sleeper, 0))
        report_sleeper(actor, cq);
    return cq->audit.has_ack ? 0 : load(&cq->events_taken);
}
