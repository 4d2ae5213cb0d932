/*
 * Audits look for misuse of verbs that hardware lets pass. The data path pays one branch for each. Unless the fabric
 * has audits_everything set, a queue is audited only within a budget, such as a QP's first HCA_AUDITED_SENDS sends.
 */
#pragma once
#include "transport/qp.h"
#include <hca/audit.h>

/* In send_wqe.flags. */
#define WQE_AUDITED 0x40  /* its `callsite` and `arrivals` are filled in */
#define WQE_DIGESTED 0x80 /* and `digest` is a hash of its buffer as it was posted */

/* One step of a multiplicative hash, for call sites and for buffers. */
static inline uint64_t mix(uint64_t value)
{
    value *= UINT64_C(0x9e3779b97f4a7c15);
    return value ^ value >> 32;
}

/* audit_sends.c: a send is posted, its buffer is read by the device, is given back, and its completion is polled. */
COLD void audit_posted(const struct qp_view *view, uint32_t count);
COLD void audit_buffer_read(const struct qp_view *view, struct send_wqe *wqe);
COLD void audit_buffer_released(const struct qp_view *view, uint32_t position);
COLD void audit_polled(const struct qp_view *view, uint32_t position);
COLD void audit_count_packet(const struct qp_view *receiver, const struct packet *packet);
COLD void audit_count_arrival(struct hca_actor *actor, uint32_t space);
COLD void audit_drop(const struct qp_view *sender, const struct packet *packet, const struct hca_cause *cause);
void report_finding(struct hca_actor *actor, enum hca_finding finding, uint64_t cookie, uint32_t callsite,
                    uint64_t wr_id, const struct hca_cause *cause);

/* Each process has a count of arrivals: messages that reach it. It stands still until a send sets this low bit. */
#define ARRIVAL_AWAITED 1u

/* Processes that share a count can hide a finding, but never cause one. A private fabric is one process. */
static inline _Atomic uint32_t *arrivals_of(const struct hca_actor *actor, uint32_t space)
{
    return &actor->fabric->arrivals[is_shared(actor) ? space % ARRIVAL_COUNTS : 0];
}

static inline bool awaits_arrival(const struct hca_actor *actor, uint32_t space)
{
    return load(arrivals_of(actor, space)) & ARRIVAL_AWAITED;
}

static inline void audit_receive_polled(struct hca_actor *actor)
{
    if (unlikely(awaits_arrival(actor, actor->space)))
        audit_count_arrival(actor, actor->space);
}

/* A request, or the response to a READ or an atomic. */
static inline void audit_packet(const struct qp_view *receiver, const struct packet *packet)
{
    if (unlikely(awaits_arrival(receiver->actor, receiver->qp->init.space)))
        audit_count_packet(receiver, packet);
}

/* These go around the delivery of a request, whose data may be seen before it has been counted. */
static inline void audit_delivering(const struct qp_view *receiver)
{
    store(&receiver->actor->thread_slot->delivering_to, receiver->qp->init.space);
}

static inline void audit_delivered(const struct qp_view *receiver, const struct packet *packet)
{
    audit_packet(receiver, packet);
    store(&receiver->actor->thread_slot->delivering_to, 0);
}

/* audit_cq.c: a CQ keeps a list of its QPs, to count the completions that they may demand room for. */
void audit_add_qp(struct hca_actor *actor, struct qp *qp);
void audit_remove_qp(struct hca_actor *actor, struct qp *qp);
COLD void audit_cq_capacity(struct hca_actor *actor, struct cq *cq);
void audit_arming(struct hca_actor *actor, struct cq *cq);
COLD void audit_poll(struct hca_actor *actor, struct cq *cq);

/* Threads may race over `headroom`, which only says when to count again. */
static inline void audit_cq_posted(struct hca_actor *actor, hca_ref ref, uint32_t requests)
{
    struct cq *cq = at(actor, ref);
    int64_t headroom = load(&cq->audit.headroom) - requests;
    store(&cq->audit.headroom, headroom);
    if (unlikely(headroom < 0))
        audit_cq_capacity(actor, cq);
}
