/* The supervisor's timers. Equal deadlines fire in the order in which they were set. */
#pragma once
#include "actor.h"

/* It is the first member of the QP or in-flight packet that it wakes. */
struct timer {
    uint32_t position; /* in the heap, from 1; 0 while not set */
    enum { TIMER_QP, TIMER_INFLIGHT } kind;
};

void timers_init(struct hca_actor *actor);

/* The next to fire, and the deadline of the one after it. */
struct timer *timer_first(struct hca_actor *actor, int64_t *following_ns);

/* Supervisor only. HCA_NEVER cancels. */
void timer_set(struct hca_actor *actor, struct timer *timer, int64_t deadline_ns);

/* From any actor: have the supervisor run a QP, or deliver an in-flight packet, no later than the deadline. */
void alarm_for_qp(struct hca_actor *actor, struct qp *qp, int64_t deadline_ns);
bool alarm_for_inflight(struct hca_actor *actor, struct timer *inflight, int64_t deadline_ns);
