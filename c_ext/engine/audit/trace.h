/* Where the engine tells the trace what it does. While the trace is off, each of these costs one test. */
#pragma once
#include "transport/qp.h"
#include <hca/trace.h>

#define TRACE(actor, what, ...)                                                                                        \
    do {                                                                                                               \
        if (unlikely((actor)->fabric->is_traced))                                                                      \
            trace_##what(__VA_ARGS__);                                                                                 \
    } while (0)

/* trace_ring.c: fill the record that record_begin gives, unless that is NULL, and then end it. */
struct hca_record *record_begin(struct hca_actor *actor, struct mpsc_reservation *reservation, uint32_t payload_bytes);
void record_end(struct hca_actor *actor, struct mpsc_reservation *reservation);
bool trace_captures(const struct hca_actor *actor);
uint32_t trace_number_packet(struct hca_actor *actor);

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
