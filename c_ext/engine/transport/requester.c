/*
 * The requester turns send WQEs into packets, like rxe_requester() in Linux's rxe_req.c.
 *
 * A WQE is started once: may_start() applies the ordering rules, check_wqe() finds local errors, and it gets its PSNs.
 * It may then be sent many times, from any of its packets on, because the completer rewinds next_psn after a loss (rxe:
 * req_retry). A response can arrive within the call that sends the request. So next_psn advances before a packet is
 * sent, and all state is read again afterwards.
 *
 * Unlike rxe, it sends a whole run of packets at once (wire.h), and each run is acknowledged. A UD message longer than
 * the MTU fails with LOC_LEN_ERR, where rxe cites C10-93.1.1 and reports success without sending it.
 */
#include "audit/audit.h"

#define HEADER_BYTES 26                 /* LRH, BTH and both CRCs */
#define ACK_TIMEOUT_UNIT_NS 4096        /* times 2 to the power of the QP's timeout */
#define MAX_UNACKED_PSNS (PSN_MASK / 2) /* any more, and a new packet could not be told from a duplicate */
#define QKEY_USE_OWN 0x80000000u        /* in a WQE's Q_Key: send the QP's own instead */

static uint32_t mtu_of(const struct qp_view *view)
{
    return mtu_bytes(is_datagram(view->qp->init.type) ? port_of(view)->info.active_mtu : view->ctx->attr.path_mtu);
}

struct buffer wqe_buffer(const struct qp_view *view, struct send_wqe *wqe)
{
    if (wqe->flags & HCA_SEND_INLINE)
        return (struct buffer){ .bytes = (unsigned char *)wqe->sges };
    return (struct buffer){ .sges = wqe->sges,
                            .num_sge = wqe->num_sge,
                            .access = opcodes[wqe->opcode].traits & OP_RD_ATOMIC ? HCA_ACCESS_LOCAL_WRITE : 0,
                            .user = key_user_of(view, view->qp->init.pd) };
}

static NOINLINE enum hca_wc_status execute_locally(const struct qp_view *view, struct send_wqe *wqe,
                                                   struct hca_cause *why)
{
    struct key_user user = key_user_of(view, view->qp->init.pd);
    bool done = wqe->opcode == HCA_WR_LOCAL_INV ? key_invalidate(view->actor, &user, wqe->imm_data, false, why)
                                                : key_bind(view->actor, &user, wqe->opcode, &wqe->binding, why);
    return done ? HCA_WC_SUCCESS : HCA_WC_MW_BIND_ERR;
}

static enum hca_wc_status check_wqe(const struct qp_view *view, struct send_wqe *wqe, struct hca_cause *why)
{
    uint32_t type = view->qp->init.type, traits = opcodes[wqe->opcode].traits;
    uint32_t limit = is_datagram(type) ? mtu_of(view) : view->node->config.max_msg_size;
    if (unlikely(!is_reliable(type) && !(traits & (is_datagram(type) ? OP_ON_UD : OP_ON_UC))))
        return REFUSE(HCA_WC_LOC_QP_OP_ERR, WRONG_TRANSPORT, wqe->opcode, type);
    if (unlikely(traits & OP_LOCAL))
        return execute_locally(view, wqe, why);
    if (unlikely(wqe->length > limit))
        return REFUSE(HCA_WC_LOC_LEN_ERR, MESSAGE_TOO_LONG, wqe->length, limit, is_datagram(type));
    if (unlikely(traits & OP_RD_ATOMIC && !read_depth(view, view->ctx->attr.max_rd_atomic)))
        return REFUSE(HCA_WC_LOC_QP_OP_ERR, NO_READ_DEPTH);
    if (unlikely(type == HCA_QPT_GSI && wqe->datagram.pkey_index >= view->node->config.pkey_table_size))
        return REFUSE(HCA_WC_LOC_QP_OP_ERR, BAD_VALUE, HCA_QP_PKEY_INDEX, wqe->datagram.pkey_index, 0,
                      view->node->config.pkey_table_size - 1u);
    /* The buffer of a READ or an atomic is checked only when the response comes, as in rxe's do_read(). */
    struct buffer source = wqe_buffer(view, wqe);
    if (!(traits & OP_RD_ATOMIC) && unlikely(!buffer_check(view->actor, &source, wqe->length, why)))
        return HCA_WC_LOC_PROT_ERR;
    return HCA_WC_SUCCESS;
}

static bool may_start(const struct qp_view *view, const struct send_wqe *wqe)
{
    const struct requester *requester = &view->ctx->requester;
    uint8_t traits = opcodes[wqe->opcode].traits;
    if (load(&view->ctx->state) != HCA_QPS_RTS)
        return false;
    if (likely(requester->completed == requester->started))
        return true;
    if (traits & OP_LOCAL && (wqe->flags & HCA_SEND_FENCE || wqe->opcode == HCA_WR_LOCAL_INV))
        return false; /* An earlier request may have to be retransmitted with this key. */
    if (requester->reads_open && wqe->flags & HCA_SEND_FENCE) /* A fence waits for READs and atomics only. */
        return false;
    if (traits & OP_RD_ATOMIC && requester->reads_open >= MAX(view->ctx->attr.max_rd_atomic, 1))
        return false; /* rxe: check_init_depth */
    return requester->free_psn - requester->acked + wqe->length / mtu_of(view) < MAX_UNACKED_PSNS;
}

static void start_wqe(const struct qp_view *view, struct send_wqe *wqe)
{
    struct requester *requester = &view->ctx->requester;
    uint8_t traits = opcodes[wqe->opcode].traits;
    if (unlikely(wqe->flags & WQE_DIGESTED) && in_virtual_time(view->actor))
        audit_buffer_read(view, wqe);
    wqe->status = check_wqe(view, wqe, &requester->local_error);
    wqe->first_psn = requester->free_psn;
    wqe->packets = wqe->status || traits & OP_LOCAL ? 0 : packets_in(wqe->length, mtu_of(view));
    requester->free_psn += wqe->packets;
    requester->reads_open += !!(traits & OP_RD_ATOMIC);
    requester->started++;
}

void packet_set_address(struct packet *packet, const struct qp_view *view, const struct hca_av *av, uint32_t pkey_index)
{
    struct port *port = port_of(view);
    packet->transport = (uint8_t)view->qp->init.type;
    packet->source = port;
    packet->av = av;
    packet->slid = port->info.settings.lid | (av->src_path_bits & port_path_bits(port));
    packet->pkey = port_pkey(view->actor, port, pkey_index);
    packet->src_qp = view->qp->init.number;
    packet->dest_qp = view->ctx->attr.dest_qp_num;
    packet->traits |= view->ctx->has_migrated ? PACKET_MIGRATED : 0;
}

static uint64_t bytes_sent(const struct qp_view *view, const struct send_wqe *wqe)
{
    return (view->ctx->requester.next_psn - wqe->first_psn) * mtu_of(view);
}

/* A READ is one request packet for all that is left, and takes a PSN for each response (rxe: update_wqe_psn). */
static uint32_t next_run_bytes(const struct qp_view *view, const struct send_wqe *wqe, uint64_t offset)
{
    uint64_t left = wqe->length - offset;
    return (uint32_t)(wqe->opcode == HCA_WR_RDMA_READ ? left : MIN(left, run_limit(view->actor, mtu_of(view))));
}

static void build_packet(const struct qp_view *view, struct send_wqe *wqe, struct packet *packet)
{
    const struct requester *requester = &view->ctx->requester;
    const struct hca_qp_attr *attr = &view->ctx->attr;
    const struct opcode *opcode = &opcodes[wqe->opcode];
    uint64_t offset = bytes_sent(view, wqe);
    uint32_t bytes = next_run_bytes(view, wqe, offset), mtu = mtu_of(view);
    bool is_read = wqe->opcode == HCA_WR_RDMA_READ;

    packet->kind = opcode->packet_kind;
    packet->traits = !offset || is_read ? PACKET_FIRST : 0;
    if (offset + bytes == wqe->length)
        packet->traits |=
            PACKET_LAST | opcode->last_packet_traits | (wqe->flags & HCA_SEND_SOLICITED ? PACKET_SOLICITED : 0);
    packet->mtu = (uint16_t)mtu;
    packet->reads_open = (uint16_t)requester->reads_open;
    packet->psn = requester->next_psn & PSN_MASK;
    packet->count = packets_in(bytes, mtu);
    packet->length = is_read || opcode->traits & OP_ATOMIC ? 0 : bytes;
    packet->imm_data = wqe->imm_data;
    packet->origin = (struct origin){ view->qp->node, view->qp->index, view->ctx->serial, 0 };
    packet->why = NULL;
    packet->payload = wqe_buffer(view, wqe);
    packet->payload.offset = offset;

    if (is_datagram(view->qp->init.type)) {
        bool is_gsi = view->qp->init.type == HCA_QPT_GSI;
        packet_set_address(packet, view, &wqe->datagram.av, is_gsi ? wqe->datagram.pkey_index : attr->pkey_index);
        packet->dest_qp = wqe->remote_number;
        packet->qkey = wqe->datagram.qkey & QKEY_USE_OWN ? attr->qkey : wqe->datagram.qkey;
        return;
    }
    packet_set_address(packet, view, &attr->av, attr->pkey_index);
    packet->srq_number = wqe->remote_number;
    packet->remote = is_read ? (struct hca_sge){ wqe->remote.addr + offset, bytes, wqe->remote.rkey }
                             : (struct hca_sge){ wqe->remote.addr, (uint32_t)wqe->length, wqe->remote.rkey };
    packet->compare_add = wqe->remote.compare_add;
    packet->swap = wqe->remote.swap;
}

static void transmit(const struct qp_view *view, struct send_wqe *wqe)
{
    struct requester *requester = &view->ctx->requester;
    uint64_t psn = requester->next_psn;
    struct packet packet;
    build_packet(view, wqe, &packet);
    packet.is_retry = psn < requester->high_psn;
    requester->retransmissions += packet.is_retry && !requester->is_early_retry;
    requester->next_psn += packet.count;
    requester->high_psn = MAX(requester->high_psn, requester->next_psn);

    struct hca_cause why;
    if (unlikely(!path_cache_send(view, &packet, &why))) {
        wqe->status = why.status ?: HCA_WC_LOC_PROT_ERR;
        requester->local_error = why;
        requester->next_psn = psn;
    } else if (!is_reliable(view->qp->init.type)) {
        requester->acked = requester->next_psn;
        requester->has_drop = false;
    }
}

/*
 * In virtual time a run is read from its buffer and delivered at the moment when its last byte would arrive. Until then
 * this sets send_deadline and is false. The wire time of a READ's response is counted here too.
 */
static NOINLINE bool has_crossed_wire(const struct qp_view *view, const struct send_wqe *wqe, bool is_started)
{
    struct requester *requester = &view->ctx->requester;
    int64_t time = now(view->actor);
    const struct hca_av *av = is_datagram(view->qp->init.type) ? &wqe->datagram.av : &view->ctx->attr.av;
    struct hca_path path = path_timing(view->actor, port_of(view), av->dlid);
    if (requester->was_blocked)
        requester->wire_free_ns = MAX(requester->wire_free_ns, time + path.latency_ns);
    requester->was_blocked = false;

    uint64_t bytes = HEADER_BYTES + next_run_bytes(view, wqe, is_started ? bytes_sent(view, wqe) : 0);
    int64_t arrival =
        MAX(wqe->posted_ns + path.latency_ns, requester->wire_free_ns) + (int64_t)(bytes * 8000 / path.rate_mbps);
    if (arrival > time) {
        requester->send_deadline = arrival;
        return false;
    }
    requester->wire_free_ns = time;
    return true;
}

/* Send one run, or move past one request. False when nothing can be done for now. */
static bool step(const struct qp_view *view)
{
    struct requester *requester = &view->ctx->requester;
    if (requester->sending == requester->posted)
        return false;
    struct send_wqe *wqe = send_wqe_at(view, requester->sending);
    bool is_started = requester->sending != requester->started;
    if (is_started && !wqe->status && requester->next_psn >= wqe->first_psn + wqe->packets) {
        requester->sending++;
        return true;
    }
    bool is_waiting = requester->rnr_deadline != HCA_NEVER && !requester->is_early_retry;
    if (!sends_in(load(&view->ctx->state)) || is_waiting ||
        (is_started ? wqe->status != HCA_WC_SUCCESS : !may_start(view, wqe))) {
        requester->was_blocked = true;
        return false;
    }
    if (in_virtual_time(view->actor) && !has_crossed_wire(view, wqe, is_started))
        return false;
    if (!is_started)
        start_wqe(view, wqe);
    if (wqe->packets)
        transmit(view, wqe);
    completer_complete_wqes(view);
    return true;
}

void requester_run(const struct qp_view *view)
{
    struct requester *requester = &view->ctx->requester;
    const struct hca_qp_attr *attr = &view->ctx->attr;
    requester->send_deadline = HCA_NEVER;
    while (step(view))
        continue;
    requester->is_early_retry = false;

    bool awaits_ack = requester->acked < requester->next_psn && requester->rnr_deadline == HCA_NEVER;
    if (!awaits_ack || !attr->timeout)
        requester->ack_deadline = HCA_NEVER;
    else if (requester->ack_deadline == HCA_NEVER)
        requester->ack_deadline = now(view->actor) + ((int64_t)ACK_TIMEOUT_UNIT_NS << attr->timeout);

    if (unlikely(requester->draining) && requester->completed == requester->started) {
        requester->draining = false;
        if (attr->en_sqd_async_notify && load(&view->ctx->state) == HCA_QPS_SQD)
            qp_raise(view, HCA_EVENT_SQ_DRAINED, NULL);
    }
}

/* The receive is often posted just after an RNR NAK. So a poll of an empty CQ retries without waiting for the timer. */
void requester_retry_early(struct hca_actor *actor, struct cq *cq)
{
    struct node *node = at(actor, cq->node);
    enter(actor);
    atomic_exchange(&cq->has_rnr_waiters, false);
    for (int slot = 0; slot < CQ_RNR_WAITERS; slot++) {
        uint32_t key = load(&cq->rnr_waiters[slot]);
        struct qp *qp = key ? table_get(actor, &node->qps, key) : NULL;
        if (!qp || qp->init.send_cq != ref_of(actor, cq))
            continue;
        if (!qp_trylock(actor, qp)) {
            store(&cq->has_rnr_waiters, true);
            continue;
        }
        struct qp_view view = view_of(actor, qp);
        store(&cq->rnr_waiters[slot], 0);
        if ((view.ctx->requester.is_early_retry = view.ctx->requester.rnr_deadline != HCA_NEVER))
            qp_progress(&view);
        qp_unlock(&view);
    }
    leave(actor);
}
