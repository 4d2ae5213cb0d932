/* A binary heap that only the supervisor touches. Programs send it alarms, which are requests to set a timer. */
#include "timer.h"
#include "mpsc_queue.h"
#include "transport/qp.h"

struct deadline {
    int64_t time_ns;
    uint64_t order;
    hca_ref timer;
};

struct alarm {
    int64_t deadline_ns;
    hca_ref inflight;
    hca_ref node;
    uint32_t qp_index; /* and not a reference, since the QP may be destroyed before this is read */
};

void timers_init(struct hca_actor *actor)
{
    actor->fabric->timers = arena_alloc(actor, (MAX_QPS + MAX_INFLIGHT_PACKETS + 1) * sizeof(struct deadline));
}

static struct deadline *heap_of(const struct hca_actor *actor)
{
    return at(actor, actor->fabric->timers);
}

static bool is_before(const struct deadline *a, const struct deadline *b)
{
    return a->time_ns != b->time_ns ? a->time_ns < b->time_ns : a->order < b->order;
}

static void put(struct hca_actor *actor, uint32_t position, struct deadline deadline)
{
    heap_of(actor)[position] = deadline;
    ((struct timer *)at(actor, deadline.timer))->position = position;
}

static void sift(struct hca_actor *actor, uint32_t hole, struct deadline deadline)
{
    struct deadline *heap = heap_of(actor);
    uint32_t count = actor->fabric->timer_count;
    for (; hole > 1 && is_before(&deadline, &heap[hole / 2]); hole /= 2)
        put(actor, hole, heap[hole / 2]);
    for (uint32_t child; (child = 2 * hole) <= count; hole = child) {
        if (child < count && is_before(&heap[child + 1], &heap[child]))
            child++;
        if (!is_before(&heap[child], &deadline))
            break;
        put(actor, hole, heap[child]);
    }
    put(actor, hole, deadline);
}

static int64_t deadline_of(const struct hca_actor *actor, const struct timer *timer)
{
    return timer->position ? heap_of(actor)[timer->position].time_ns : HCA_NEVER;
}

NOINLINE void timer_set(struct hca_actor *actor, struct timer *timer, int64_t deadline_ns)
{
    struct fabric *fabric = actor->fabric;
    uint32_t position = timer->position;
    if (deadline_ns == deadline_of(actor, timer))
        return;
    if (deadline_ns != HCA_NEVER) {
        struct deadline deadline = { deadline_ns, fabric->timers_set++, ref_of(actor, timer) };
        sift(actor, position ? position : ++fabric->timer_count, deadline);
        return;
    }
    timer->position = 0;
    struct deadline last = heap_of(actor)[fabric->timer_count--];
    if (position <= fabric->timer_count)
        sift(actor, position, last);
}

static void set_alarm(struct hca_actor *actor, const struct alarm *alarm)
{
    struct timer *timer = alarm->inflight ? at(actor, alarm->inflight)
                                          : table_get(actor, &node_at(actor, alarm->node)->qps, alarm->qp_index);
    if (timer && alarm->deadline_ns < deadline_of(actor, timer))
        timer_set(actor, timer, alarm->deadline_ns);
}

static bool request_alarm(struct hca_actor *actor, struct alarm alarm)
{
    if (is_supervisor(actor)) {
        set_alarm(actor, &alarm);
        return true;
    }
    if (!mpsc_send(actor, &actor->fabric->alarms, &alarm, sizeof(alarm)))
        return false;
    actor->platform->wake_supervisor(actor);
    return true;
}

NOINLINE void alarm_for_qp(struct hca_actor *actor, struct qp *qp, int64_t deadline_ns)
{
    request_alarm(actor, (struct alarm){ .deadline_ns = deadline_ns, .node = qp->node, .qp_index = qp->index });
}

bool alarm_for_inflight(struct hca_actor *actor, struct timer *inflight, int64_t deadline_ns)
{
    return request_alarm(actor, (struct alarm){ .deadline_ns = deadline_ns, .inflight = ref_of(actor, inflight) });
}

int64_t hca_next_deadline(struct hca_actor *actor)
{
    struct alarm alarm;
    while (is_shared(actor) && mpsc_receive(actor, &actor->fabric->alarms, &alarm, sizeof(alarm)))
        set_alarm(actor, &alarm);
    return actor->fabric->timer_count ? heap_of(actor)[1].time_ns : HCA_NEVER;
}

struct timer *timer_first(struct hca_actor *actor, int64_t *following_ns)
{
    const struct deadline *heap = heap_of(actor);
    *following_ns = HCA_NEVER;
    for (uint32_t child = 2; child <= MIN(3, actor->fabric->timer_count); child++)
        *following_ns = MIN(*following_ns, heap[child].time_ns);
    return at(actor, heap[1].timer);
}

enum hca_stop hca_advance(struct hca_actor *actor, int64_t until, uint32_t max_steps)
{
    for (;; max_steps--) {
        if (!mpsc_is_empty(actor, &actor->fabric->reports))
            return HCA_STOP_REPORT;
        int64_t deadline = hca_next_deadline(actor);
        if (deadline > until || deadline == HCA_NEVER)
            return HCA_STOP_TIME;
        if (!max_steps)
            return HCA_STOP_STEPS;
        hca_set_time(actor, deadline);
        struct timer *timer = at(actor, heap_of(actor)[1].timer);
        timer_set(actor, timer, HCA_NEVER);
        if (timer->kind == TIMER_QP)
            qp_on_timer(actor, (struct qp *)timer);
        else
            inflight_deliver(actor, timer);
    }
}

bool hca_await_cq(struct hca_actor *actor, hca_ref cq, struct hca_wc *wc, int64_t until)
{
    until = MIN(until, actor->fabric->now_ns + HCA_LONGEST_AWAIT_NS);
    for (enum hca_stop stop = HCA_STOP_STEPS;; stop = hca_advance(actor, until, 1)) {
        bool found = hca_poll_cq(actor, cq, 1, wc);
        if (found || stop != HCA_STOP_STEPS)
            return found;
    }
}

void hca_set_time(struct hca_actor *actor, int64_t now_ns)
{
    actor->fabric->now_ns = MAX(actor->fabric->now_ns, now_ns);
}

const int64_t *hca_clock(struct hca_actor *actor)
{
    return &actor->fabric->now_ns;
}
