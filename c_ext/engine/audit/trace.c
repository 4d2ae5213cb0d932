/* What goes into each record of the trace. Nothing here changes the fabric. */
#include "trace.h"
#include "firmware/management.h"
#include "network/network.h"

static void record(struct hca_actor *actor, const struct hca_record *content)
{
    record_with_payload(actor, content, NULL, 0);
}

/* QP0 and QP1 keep hundreds of receives posted, and their MADs have records of their own. */
static bool is_routine(uint32_t qp_number, uint8_t status)
{
    return qp_number <= HCA_QPT_GSI && (!status || status == HCA_WC_WR_FLUSH_ERR);
}

static struct hca_record of_call(const struct hca_actor *actor, enum hca_record_kind kind, uint32_t node, uint32_t qp)
{
    return (struct hca_record){ .kind = kind, .node = node, .qp = qp, .callsite = actor->caller.callsite };
}

/* Addresses differ from run to run, and offsets do not. */
static void locate(const struct hca_actor *actor, struct node *node, const struct hca_sge *sge,
                   struct hca_request_record *request)
{
    const struct mpt *region = sge ? table_get(actor, &node->mpt, mpt_index(node, sge->lkey)) : NULL;
    bool is_inside = region && region->attr.lkey == sge->lkey && region->attr.length != UINT64_MAX &&
                     sge->addr - region->attr.iova <= region->attr.length;
    request->lkey = sge ? sge->lkey : 0;
    request->offset = is_inside ? (int64_t)(sge->addr - region->attr.iova) : -1;
}

void trace_sends(const struct qp_view *view, uint32_t count, int error, const struct hca_cause *why)
{
    for (; count && !is_routine(view->qp->init.number, 0); count--) {
        const struct send_wqe *wqe = send_wqe_at(view, view->ctx->requester.posted - count);
        const struct opcode *opcode = &opcodes[wqe->opcode];
        bool is_remote =
            !is_datagram(view->qp->init.type) && opcode->packet_kind != HCA_PACKET_SEND && !(opcode->traits & OP_LOCAL);
        struct hca_record posted =
            of_call(view->actor, HCA_RECORD_POSTED, view->node->config.id, view->qp->init.number);
        posted.request = (struct hca_request_record){ .wr_id = wqe->wr_id,
                                                      .length = wqe->length,
                                                      .rkey = is_remote ? wqe->remote.rkey : 0,
                                                      .opcode = wqe->opcode,
                                                      .flags = wqe->flags };
        locate(view->actor, view->node, wqe->num_sge && !(wqe->flags & HCA_SEND_INLINE) ? wqe->sges : NULL,
               &posted.request);
        record(view->actor, &posted);
    }
    if (error)
        trace_refusal(view->actor, HCA_QUEUE_SEND, view->qp->init.number, error, why);
}

void trace_receives(struct hca_actor *actor, struct node *node, enum hca_queue queue, uint32_t number,
                    const struct hca_recv_wr *wrs, uint32_t count)
{
    if (queue != HCA_QUEUE_SHARED && is_routine(number, 0))
        return;
    for (const struct hca_recv_wr *wr = wrs; wr < wrs + count; wr++) {
        struct hca_record posted = of_call(actor, HCA_RECORD_POSTED, node->config.id, number);
        posted.request = (struct hca_request_record){ .wr_id = wr->wr_id,
                                                      .length = total_length(wr->sg_list, wr->num_sge),
                                                      .queue = queue };
        locate(actor, node, wr->num_sge ? wr->sg_list : NULL, &posted.request);
        record(actor, &posted);
    }
}

void trace_refusal(struct hca_actor *actor, enum hca_queue queue, uint32_t number, int error,
                   const struct hca_cause *why)
{
    struct hca_record refused = of_call(actor, HCA_RECORD_REFUSED, why->node, number);
    refused.a = (uint64_t)error;
    refused.request.queue = queue;
    refused.cause = *why;
    record(actor, &refused);
}

void trace_queued(struct hca_actor *actor, const struct completion *completion)
{
    const struct cqe *cqe = &completion->cqe;
    struct node *node = at(actor, completion->cq->node);
    struct qp *qp = table_get(actor, &node->qps, cqe->qp_index);
    if (!qp || is_routine(qp->init.number, cqe->status) || cqe->traits & CQE_REPOST)
        return;
    struct qp_view view = view_of(actor, qp);
    struct hca_record queued = { .kind = HCA_RECORD_QUEUED, .node = node->config.id, .qp = qp->init.number };
    queued.completion = (struct hca_completion_record){ .cq = completion->cq->attr.number,
                                                        .byte_len = cqe->byte_len,
                                                        .is_send = cqe->kind == CQE_SEND,
                                                        .status = cqe->status,
                                                        .opcode = cqe->opcode };
    const struct srq *srq = cqe->kind == CQE_SRQ ? table_get(actor, &node->srqs, cqe->srq_number) : NULL;
    if (cqe->kind == CQE_SEND) {
        const struct send_wqe *wqe = send_wqe_at(&view, cqe->index);
        queued.completion.wr_id = wqe->wr_id;
        queued.completion.opcode = opcodes[wqe->opcode].wc_opcode;
        queued.completion.byte_len = (uint32_t)wqe->length;
    } else if (srq || cqe->kind == CQE_RECV) {
        queued.completion.wr_id = recv_wqe_at(&view, srq, cqe->index)->wr_id;
    }
    if (cqe->status)
        queued.cause = completion->details->cause;
    record(actor, &queued);
}

void trace_polled(struct hca_actor *actor, const struct cq *cq, const struct hca_wc *wc, bool is_send)
{
    struct hca_record polled = { .kind = HCA_RECORD_POLLED,
                                 .node = node_at(actor, cq->node)->config.id,
                                 .qp = wc->qp_num };
    polled.completion =
        (struct hca_completion_record){ wc->wr_id, cq->attr.number, wc->byte_len, is_send, wc->status, wc->opcode };
    if (wc->status)
        polled.cause = wc->cause;
    if (!is_routine(wc->qp_num, wc->status))
        record(actor, &polled);
}

void trace_cq(struct hca_actor *actor, const struct cq *cq, enum hca_record_kind kind, bool solicited_only)
{
    struct hca_record call = of_call(actor, kind, node_at(actor, cq->node)->config.id, 0);
    call.a = solicited_only;
    call.completion.cq = cq->attr.number;
    record(actor, &call);
    actor->caller.callsite = 0;
}

/* Fields that this kind of packet does not carry were never set. */
static struct hca_record of_packet(const struct hca_actor *actor, enum hca_record_kind kind,
                                   const struct packet *packet)
{
    struct hca_record made = { .kind = kind, .node = port_node(actor, packet->source)->config.id };
    made.packet = (struct hca_packet_record){ .number = packet->origin.number,
                                              .source = made.node,
                                              .src_qp = packet->src_qp,
                                              .dest_qp = packet->dest_qp,
                                              .psn = packet->psn,
                                              .count = packet->count,
                                              .length = packet->length,
                                              .slid = packet->slid,
                                              .pkey = packet->pkey,
                                              .kind = packet->kind,
                                              .transport = packet->transport,
                                              .first = packet->traits & PACKET_FIRST,
                                              .last = packet->traits & PACKET_LAST,
                                              .solicited = packet->traits & PACKET_SOLICITED,
                                              .immediate = packet->traits & PACKET_IMMEDIATE,
                                              .invalidate = packet->traits & PACKET_INVALIDATE,
                                              .migrated = packet->traits & PACKET_MIGRATED,
                                              .av = *packet->av };
    struct hca_packet_record *fields = &made.packet;
    packet_sgid(actor, packet, fields->sgid);
    if (packet->kind >= HCA_PACKET_RNR_NAK)
        fields->syndrome = packet->syndrome;
    if (packet->kind == HCA_PACKET_ATOMIC_ACK)
        fields->compare_add = packet->compare_add;
    if (is_response(packet))
        return made;
    fields->is_retry = packet->is_retry;
    fields->imm_data = packet->imm_data;
    fields->qkey = packet->qkey;
    if (packet->kind != HCA_PACKET_SEND) {
        fields->remote_addr = packet->remote.addr;
        fields->remote_length = packet->remote.length;
        fields->rkey = packet->remote.lkey;
        fields->compare_add = packet->compare_add;
        fields->swap = packet->swap;
    }
    return made;
}

static void capture(struct hca_actor *actor, struct packet run)
{
    struct node *node = port_node(actor, run.source);
    struct qp *responder = is_response(&run) ? table_get(actor, &node->qps, run.src_qp) : NULL;
    for (bool is_last = false; !is_last; run = is_last ? run : packet_tail(&run, 1)) {
        struct hca_record captured = of_packet(actor, HCA_RECORD_CAPTURED, &run);
        is_last = !run.length || run.count == 1;
        captured.packet.last &= is_last;
        captured.packet.length = is_last ? run.length : run.mtu;
        captured.packet.msn = responder ? view_of(actor, responder).ctx->responder.msn : 0;
        record_with_payload(actor, &captured, &run.payload, captured.packet.length);
    }
}

struct packet trace_transmit(struct hca_actor *actor, const struct packet *packet)
{
    struct packet numbered = *packet;
    numbered.origin.number = ++trace_of(actor)->packets;
    struct hca_record sent = of_packet(actor, HCA_RECORD_SENT, &numbered);
    uint32_t mad_bytes = packet->dest_qp <= HCA_QPT_GSI && is_mad(packet) ? HCA_MAD_BYTES : 0;
    record_with_payload(actor, &sent, &packet->payload, mad_bytes);
    if (trace_of(actor)->options.captures)
        capture(actor, numbered);
    return numbered;
}

const uint8_t *hca_held_describe(struct hca_actor *actor, hca_ref held, struct hca_packet_record *headers)
{
    const struct packet *packet = inflight_unpack(actor, at(actor, held));
    *headers = of_packet(actor, HCA_RECORD_SENT, packet).packet;
    if (packet->av->network)
        headers->slid = headers->av.dlid = 0; /* They hold Ethernet ids, which no program sees. */
    return packet->payload.bytes;
}

void trace_arrival(struct hca_actor *actor, const struct packet *packet, const struct node *node, uint32_t qp)
{
    struct hca_record delivered = of_packet(actor, HCA_RECORD_DELIVERED, packet);
    delivered.node = node->config.id;
    delivered.qp = qp;
    record(actor, &delivered);
}

void trace_drop(struct hca_actor *actor, const struct packet *packet, const struct hca_cause *cause)
{
    /* These only give a requester a reason for its retries. */
    if (!packet->av || cause->code == HCA_WHY_HELD)
        return;
    struct hca_record dropped = of_packet(actor, HCA_RECORD_DROPPED, packet);
    dropped.node = cause->node;
    dropped.cause = *cause;
    record(actor, &dropped);
}

void trace_fault(struct hca_actor *actor, const struct packet *packet, uint32_t rule_id)
{
    struct hca_record fired = of_packet(actor, HCA_RECORD_FAULT, packet);
    fired.a = rule_id;
    record(actor, &fired);
}

static struct hca_record of_qp(const struct qp_view *view, enum hca_record_kind kind, uint64_t a, uint64_t b)
{
    uint32_t node = view->node->config.id;
    return (struct hca_record){ .kind = kind, .node = node, .qp = view->qp->init.number, .a = a, .b = b };
}

void trace_retry(const struct qp_view *view, enum hca_retry reason)
{
    const struct requester *requester = &view->ctx->requester;
    struct hca_record retry = of_qp(view, HCA_RECORD_RETRY, requester->acked & PSN_MASK, reason);
    if (requester->has_drop || reason == HCA_RETRY_RNR)
        retry.cause = requester->last_drop;
    retry.cause.attempts = reason == HCA_RETRY_RNR ? (uint32_t)requester->rnr_naks : requester->retries;
    record(view->actor, &retry);
}

void trace_qp_state(const struct qp_view *view, uint32_t from, uint32_t to)
{
    struct hca_record moved = of_qp(view, HCA_RECORD_QP_STATE, from, to);
    if (to >= HCA_QPS_SQE)
        moved.cause = view->ctx->first_error;
    if (from != to)
        record(view->actor, &moved);
}

void trace_port_state(struct hca_actor *actor, const struct port *port, enum hca_port_state state)
{
    record(actor, &(struct hca_record){ .kind = HCA_RECORD_PORT_STATE,
                                        .node = port_node(actor, port)->config.id,
                                        .qp = port->number,
                                        .a = state,
                                        .b = port->gids ? 0 : port->info.settings.lid });
}
