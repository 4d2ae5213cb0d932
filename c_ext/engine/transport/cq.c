/* The producing side of a CQ: entries, overrun, and events on its channel. */
#include "audit/audit.h"
#include "audit/trace.h"

static_assert(sizeof(struct cqe) == ENTRY_BYTES, "a CQE is the body of a queue entry");

/*
 * cq.notification has the count of events raised in its upper half, and these bits below, so that one compare-and-swap
 * disarms the CQ, queues its event and notes that the channel's descriptor has yet to be signalled.
 */
#define ARMED_FOR_SOLICITED 1u
#define ARMED_FOR_ANY 2u
#define SIGNAL_PENDING UINT64_C(4)
#define ONE_EVENT (UINT64_C(1) << 32)

bool cq_is_armed(struct cq *cq)
{
    return load(&cq->notification) & ARMED_FOR_ANY;
}

uint32_t cq_events_unread(struct cq *cq)
{
    uint32_t taken = load(&cq->events_taken);
    return (uint32_t)(load(&cq->notification) / ONE_EVENT) - taken;
}

/*
 * Make the channel's descriptor readable, unless the CQ's events have been taken. The attempt is counted before that is
 * checked, so a reader that takes the last event either is seen here, or sees the count and cancels the attempt.
 */
static void signal_channel(struct hca_actor *actor, struct cq *cq, uint64_t raised)
{
    struct channel *channel = at(actor, cq->attr.channel);
    store(&actor->thread_slot->signalling, cq->attr.channel);
    do {
        store(&actor->thread_slot->signal_value, 1);
        channel->signals++;
    } while (cq_events_unread(cq) && !actor->platform->signal_channel(actor, channel->id));
    store(&actor->thread_slot->signalling, 0);

    uint64_t word = load(&cq->notification);
    while (word / ONE_EVENT == raised / ONE_EVENT &&
           !atomic_compare_exchange_weak(&cq->notification, &word, word & ~SIGNAL_PENDING))
        continue;
}

static NOINLINE void raise_completion_event(struct hca_actor *actor, struct cq *cq, bool solicited)
{
    struct channel *channel = at(actor, cq->attr.channel);
    uint64_t word = load(&cq->notification);
    while (word & (ARMED_FOR_ANY | (solicited ? ARMED_FOR_SOLICITED : 0))) {
        uint64_t raised = (word / ONE_EVENT + 1) * ONE_EVENT | SIGNAL_PENDING;
        if (!cq_events_unread(cq))
            store(&cq->oldest_event, ++channel->events);
        if (atomic_compare_exchange_weak(&cq->notification, &word, raised)) {
            signal_channel(actor, cq, raised);
            return;
        }
    }
    /* The actor that raised the event may be stopped before signalling it, so signal on its behalf. */
    if (unlikely(word & SIGNAL_PENDING) && cq_events_unread(cq))
        signal_channel(actor, cq, word);
}

void cq_notify_for_dead(struct hca_actor *actor, struct thread_slot *dead)
{
    struct cq *cq = dead->completing_cq && load(&dead->entered) ? at(actor, dead->completing_cq) : NULL;
    dead->completing_cq = 0;
    store(&dead->signalling, 0);
    if (!cq)
        return;
    if (hca_cq_pending(actor, ref_of(actor, cq)))
        raise_completion_event(actor, cq, dead->completing_solicited);
    else if (cq_events_unread(cq))
        signal_channel(actor, cq, load(&cq->notification));
}

uint64_t hca_channel_signals(struct hca_actor *actor, hca_ref ref)
{
    return atomic_load(&((struct channel *)at(actor, ref))->signals);
}

void hca_channel_cancel_signals(struct hca_actor *actor, hca_ref ref)
{
    for (uint32_t number = load(&actor->fabric->last_thread_slot); number; number--) {
        struct thread_slot *slot = thread_slot_at(actor, number);
        if (number == actor->number || load(&slot->signalling) != ref)
            continue;
        atomic_store(&slot->signal_value, SIGNAL_CANCELLED);
        /* A running actor may be inside write(), and the kernel may have read the value already. */
        for (uint32_t spins = 0; load(&slot->signalling) == ref && load(&slot->signal_value) == SIGNAL_CANCELLED;)
            if (wait_for(actor, number, &spins))
                break;
    }
}

NOINLINE uint32_t hca_cq_pending(struct hca_actor *actor, hca_ref ref)
{
    struct cq *cq = at(actor, ref);
    uint32_t backlog = load(&cq->backlog_count); /* first, so that a CQE being moved there is not counted twice */
    return backlog + mpsc_count(actor, &cq->queue);
}

void hca_req_notify_cq(struct hca_actor *actor, hca_ref ref, bool solicited_only)
{
    struct cq *cq = at(actor, ref);
    TRACE(actor, cq, actor, cq, HCA_RECORD_ARMED, solicited_only);
    if (!cq->attr.channel)
        return;
    if (!cq_is_armed(cq))
        audit_arming(actor, cq);
    cq->notification |= solicited_only ? ARMED_FOR_SOLICITED : ARMED_FOR_ANY;
    if (node_at(actor, cq->node)->config.quirks.notifies_if_not_empty && hca_cq_pending(actor, ref))
        raise_completion_event(actor, cq, false);
}

static struct cq *cq_with_oldest_event(struct hca_actor *actor, struct channel *channel)
{
    struct cq *oldest = NULL;
    FOR_EACH_LINKED (struct cq, cq, load(&channel->cqs), next_on_channel)
        if (cq_events_unread(cq) && (!oldest || load(&cq->oldest_event) < load(&oldest->oldest_event)))
            oldest = cq;
    return oldest;
}

bool hca_channel_has_event(struct hca_actor *actor, hca_ref ref)
{
    enter(actor);
    fence();
    bool found = cq_with_oldest_event(actor, at(actor, ref));
    leave(actor);
    return found;
}

bool hca_channel_take(struct hca_actor *actor, hca_ref ref, uint64_t *cookie)
{
    struct channel *channel = at(actor, ref);
    struct cq *oldest;
    enter(actor);
    fence();
    while ((oldest = cq_with_oldest_event(actor, channel))) {
        uint32_t count = load(&oldest->events_taken);
        if (cq_events_unread(oldest) && atomic_compare_exchange_strong(&oldest->events_taken, &count, count + 1))
            break;
    }
    if (oldest) {
        *cookie = oldest->attr.cookie;
        TRACE(actor, cq, actor, oldest, HCA_RECORD_NOTIFIED, false);
        if (cq_events_unread(oldest))
            store(&oldest->oldest_event, ++channel->events);
    }
    leave(actor);
    return oldest;
}

COLD static bool overrun(struct hca_actor *actor, struct cq *cq)
{
    struct node *node = at(actor, cq->node);
    if (!atomic_exchange(&cq->overrun, true))
        raise_event(actor, node, HCA_EVENT_CQ_ERR, cq->attr.number, cq->attr.cookie,
                    &CAUSE(node->config.id, 0, CQ_OVERRUN, cq->attr.size, cq->attr.number));
    return false;
}

/* Counting reads the consumer's cache line, so the free room that it finds is used up before counting again. */
static bool has_room(struct hca_actor *actor, struct cq *cq, const struct mpsc_reservation *reservation)
{
    struct producer_ring *ring = reservation->ring;
    uint32_t size = cq->attr.size;
    if (likely(reservation->seq <= ring->room_until_seq && ring->room_for_size == size))
        return true;
    uint32_t held = hca_cq_pending(actor, ref_of(actor, cq));
    if (held >= size)
        return false;
    ring->room_until_seq = reservation->seq + (size - held - 1);
    ring->room_for_size = size;
    return true;
}

bool cq_begin(struct hca_actor *actor, struct cq *cq, struct completion *completion)
{
    struct cqe *cqe = &completion->cqe;
    if (cq->attr.timestamps)
        cqe->traits |= CQE_HAS_DETAILS;
    uint32_t details = cqe->traits & CQE_HAS_DETAILS ? sizeof(struct cqe_details) : 0, staged = cqe_staged_bytes(cqe);
    if (unlikely(load(&cq->overrun)))
        return false;
    if (!mpsc_reserve(actor, &cq->queue, details + (staged > CQE_DATA_BYTES ? staged : 0), &completion->reservation))
        return overrun(actor, cq);
    completion->cq = cq;
    completion->details = completion->reservation.trailer;
    completion->data = cqe_staged_data(cqe, completion->reservation.trailer);
    if (details)
        *completion->details = (struct cqe_details){ .timestamp_ns = cq->attr.timestamps ? now(actor) : 0 };
    return true;
}

bool cq_push(struct hca_actor *actor, struct completion *completion)
{
    struct cq *cq = completion->cq;
    mpsc_take_seq(&cq->queue, &completion->reservation);
    if (!has_room(actor, cq, &completion->reservation))
        return cq->attr.ignore_overrun || overrun(actor, cq);
    TRACE(actor, queued, actor, completion);
    bool solicited = completion->cqe.status || completion->cqe.traits & CQE_SOLICITED;
    if (cq->attr.channel) {
        actor->thread_slot->completing_solicited = solicited;
        actor->thread_slot->completing_cq = ref_of(actor, cq);
    }
    mpsc_publish(actor, &completion->reservation, &completion->cqe);
    if (is_shared(actor) && (cq->attr.channel || cq->was_watched))
        fence(); /* Either the owner's poll after arming sees the entry, or we see the CQ armed. */
    if (cq->attr.channel) {
        raise_completion_event(actor, cq, solicited);
        actor->thread_slot->completing_cq = 0;
    }
    if (unlikely(load(&cq->watched)) && atomic_exchange(&cq->watched, false))
        report_to_supervisor(actor, (struct hca_report){ .kind = HCA_REPORT_CQ_READY,
                                                         .node = node_at(actor, cq->node)->config.id,
                                                         .object = cq->attr.number,
                                                         .cookie = cq->attr.cookie });
    return true;
}

hca_ref hca_channel_create(struct hca_actor *actor, uint32_t id)
{
    hca_ref ref = arena_alloc(actor, sizeof(struct channel));
    if (ref)
        ((struct channel *)at(actor, ref))->id = id;
    return ref;
}

void hca_channel_destroy(struct hca_actor *actor, hca_ref channel)
{
    arena_retire(actor, channel, sizeof(struct channel));
}

hca_ref hca_cq_create(struct hca_actor *actor, hca_ref node, const struct hca_cq_attr *attr)
{
    hca_ref ref = arena_alloc(actor, sizeof(struct cq));
    if (!ref)
        return 0;
    struct cq *cq = at(actor, ref);
    cq->attr = *attr;
    cq->node = node;
    if (attr->channel) {
        struct channel *channel = at(actor, attr->channel);
        store(&cq->next_on_channel, load(&channel->cqs));
        store(&channel->cqs, ref);
    }
    return ref;
}

int hca_cq_resize(struct hca_actor *actor, hca_ref ref, uint32_t size, struct hca_cause *why)
{
    struct cq *cq = at(actor, ref);
    uint32_t held = hca_cq_pending(actor, ref);
    if (size < held) {
        *why = CAUSE(node_at(actor, cq->node)->config.id, 0, CQ_TOO_SMALL, size, held);
        return EINVAL;
    }
    cq->attr.size = size;
    cq->audit.headroom = 0;
    return 0;
}

void hca_cq_watch(struct hca_actor *actor, hca_ref ref, bool watched)
{
    struct cq *cq = at(actor, ref);
    cq->was_watched = true;
    cq->watched = watched;
}

void hca_cq_destroy(struct hca_actor *actor, hca_ref ref)
{
    struct cq *cq = at(actor, ref);
    uint32_t raised = (uint32_t)((cq->notification &= ~(uint64_t)(ARMED_FOR_ANY | ARMED_FOR_SOLICITED)) / ONE_EVENT);
    cq->events_taken = raised;
    if (cq->attr.channel) {
        _Atomic hca_ref *link = &((struct channel *)at(actor, cq->attr.channel))->cqs;
        while (load(link) != ref)
            link = &((struct cq *)at(actor, load(link)))->next_on_channel;
        store(link, load(&cq->next_on_channel));
    }
    arena_retire_with(actor, ref, sizeof(*cq), cq_free_entries);
}
