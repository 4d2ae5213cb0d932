/* Where the engine tells the trace what it does. While the trace is off, each of these costs one test. */
#pragma once
#include "transport/qp.h"
#include <hca/trace.h>

#define TRACE(actor, what, ...)                                                                                        \
    do {                                                                                                               \
        if (unlikely((actor)->fabric->is_traced))                                                                      \
            trace_##what(__VA_ARGS__);                                                                                 \
    } while (0)

struct trace {
    struct mpsc_queue records;
    struct hca_trace_options options;
    _Atomic uint32_t packets;  /* numbered so far */
    _Atomic uint64_t lost;     /* new records that there was no room for */
    _Atomic uint64_t stuck_at; /* one more than `taken` was when a program last gave up waiting for room */
    _Atomic bool is_reported;  /* the supervisor has been told that there are records to read */

    OWN_LINE _Atomic uint64_t taken;
    uint64_t forgotten; /* old records that were discarded unread */
};

static inline struct trace *trace_of(const struct hca_actor *actor)
{
    return at(actor, actor->fabric->trace);
}

/* trace_ring.c: add a record, followed by the first `bytes` of a payload. */
void record_with_payload(struct hca_actor *actor, const struct hca_record *content, const struct buffer *payload,
                         uint32_t bytes);

/* trace.c */
COLD void trace_sends(const struct qp_view *view, uint32_t count, int error, const struct hca_cause *why);
COLD void trace_receives(struct hca_actor *actor, struct node *node, enum hca_queue queue, uint32_t number,
                         const struct hca_recv_wr *wrs, uint32_t count);
COLD void trace_refusal(struct hca_actor *actor, enum hca_queue queue, uint32_t number, int error,
                        const struct hca_cause *why);
COLD void trace_queued(struct hca_actor *actor, const struct completion *completion);
COLD void trace_polled(struct hca_actor *actor, const struct cq *cq, const struct hca_wc *wc, bool is_send);
COLD void trace_cq(struct hca_actor *actor, const struct cq *cq, enum hca_record_kind kind, bool solicited_only);
COLD void trace_arrival(struct hca_actor *actor, const struct packet *packet, const struct node *node, uint32_t qp);
COLD void trace_drop(struct hca_actor *actor, const struct packet *packet, const struct hca_cause *cause);
COLD void trace_fault(struct hca_actor *actor, const struct packet *packet, uint32_t rule_id);
COLD void trace_retry(const struct qp_view *view, enum hca_retry reason);
COLD void trace_qp_state(const struct qp_view *view, uint32_t from, uint32_t to);
COLD void trace_port_state(struct hca_actor *actor, const struct port *port, enum hca_port_state state);

/* Gives a copy of the packet that carries its number in the trace. */
COLD struct packet trace_transmit(struct hca_actor *actor, const struct packet *packet);
