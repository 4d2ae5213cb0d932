/*
 * Receiving on UD QPs, QP0 and QP1, and multicast. The payload goes after 40 bytes of room for a GRH. A datagram that
 * finds no receive is dropped (rxe: class D). One that is too long completes its receive with LOC_LEN_ERR and moves the
 * QP to ERR, where rxe leaves the QP as it is.
 *
 * Many senders deliver to such a QP at once, and one that stops or dies must neither block the others nor lose a
 * receive. An SRQ's receives complete in any order, so each sender claims one for itself. A QP's own must complete in
 * order, so senders take a revocable lock (revocable_lock.h). One that loses it while copying starts again with a later
 * receive. Once the datagram is in its buffer, the sender describes the CQE in its thread slot and commits the lock. If
 * it stops after that, the next sender queues the CQE for it, and the poller drops whichever copy comes second.
 */
#include "network/network.h"
#include "platform/revocable_lock.h"
#include <hca/trace.h>

#define TRANSPORT_BYTES 24 /* BTH, DETH and ICRC */

/* An untagged frame has no SL. ConnectX gives the kind of header in its place, and UCX relies on that. */
static const uint8_t packet_types[] = { [HCA_NETWORK_ROCE_V1] = 0, [HCA_NETWORK_IPV4] = 0xa, [HCA_NETWORK_IPV6] = 0x9 };

/* A QP's membership of a multicast group. */
struct attachment {
    _Atomic hca_ref next;
    _Atomic hca_ref qp; /* 0 once detached */
    uint8_t mgid[16];
};

static void write_grh(const struct hca_actor *actor, unsigned char *out, const struct packet *packet)
{
    uint8_t sgid[16];
    uint32_t bytes = TRANSPORT_BYTES + (packet->traits & PACKET_IMMEDIATE ? 4 : 0) + ((packet->length + 3) & ~3u);
    packet_sgid(actor, packet, sgid);
    hca_network_header(out, packet->av, sgid, bytes);
}

static void describe(struct receipt *receipt, const struct port *port, uint32_t pkey_index, const struct packet *packet)
{
    const struct hca_av *av = packet->av;
    *receipt = (struct receipt){
        .byte_len = HCA_GRH_SIZE + packet->length,
        .imm_data = packet->imm_data,
        .source.src_qp = packet->src_qp,
        .source.slid = av->network ? 0 : packet->slid,
        .source.pkey_index = (uint16_t)pkey_index,
        .source.sl = av->network ? packet_types[av->network] : av->sl & 0xf,
        .source.dlid_path_bits = (uint8_t)(av->dlid & port_path_bits(port)),
        .flags = (packet->traits & PACKET_IMMEDIATE ? HCA_WCF_WITH_IMM : 0) | (av->is_global ? HCA_WCF_GRH : 0),
        .is_solicited = packet->traits & PACKET_SOLICITED,
    };
}

/* Without a GRH, the room for one is left as it is. */
static enum copy_result copy_datagram(const struct qp_view *view, struct buffer *target, const struct packet *packet,
                                      struct hca_cause *why)
{
    uint32_t header = packet->av->is_global ? HCA_GRH_SIZE : 0;
    target->offset = HCA_GRH_SIZE - header;
    if (!buffer_check(view->actor, target, header + packet->length, why))
        return COPY_BAD_TARGET;
    if (header) {
        unsigned char grh[HCA_GRH_SIZE];
        write_grh(view->actor, grh, packet);
        enum copy_result result =
            dma_copy(view->actor, target, &(struct buffer){ .bytes = grh }, header, &view->ctx->state, why);
        if (result != COPIED)
            return result;
    }
    target->offset = HCA_GRH_SIZE;
    return dma_copy(view->actor, target, &packet->payload, packet->length, &view->ctx->state, why);
}

/* COPIED means that the receive was consumed. receipt->status says whether it succeeded. */
static enum copy_result fill_receive(const struct qp_view *view, const struct recv_wqe *wqe, uint32_t pd,
                                     const struct packet *packet, struct receipt *receipt, struct hca_cause *why)
{
    struct key_user receiver = key_user_of(view, pd);
    struct buffer target = receive_buffer(&receiver, wqe);
    receipt->status = HCA_WC_SUCCESS;
    if (unlikely(packet->traits & PACKET_FAILS_RECV)) {
        receipt->status = packet->syndrome;
        receipt->cause = *packet->why;
        return COPIED;
    }
    if (unlikely(receipt->byte_len > wqe->length)) {
        receipt->status = HCA_WC_LOC_LEN_ERR;
        receipt->cause = CAUSE_AT(view, RECEIVE_SHORT, packet->length, wqe->length, HCA_GRH_SIZE);
        return COPIED;
    }
    enum copy_result result = copy_datagram(view, &target, packet, &receipt->cause);
    if (unlikely(result == COPY_BAD_SOURCE))
        *why = receipt->cause;
    if (likely(result != COPY_BAD_TARGET))
        return result;
    if (!receives_in(load(&view->ctx->state))) /* The QP stopped meanwhile, and its MRs may be gone too. */
        return COPY_ABANDONED;
    receipt->status = HCA_WC_LOC_PROT_ERR;
    return COPIED;
}

static bool begin_completion(const struct qp_view *view, const struct srq *srq, uint32_t index,
                             const struct receipt *receipt, struct completion *completion)
{
    completion->cqe = (struct cqe){ .opcode = HCA_OP_RECV,
                                    .status = receipt->status,
                                    .byte_len = receipt->byte_len,
                                    .imm_data = receipt->imm_data,
                                    .flags = receipt->flags,
                                    .traits = CQE_HAS_DETAILS | (receipt->is_solicited ? CQE_SOLICITED : 0) };
    if (!receive_begin(view, srq, index, completion))
        return false;
    completion->details->source = receipt->source;
    if (unlikely(receipt->status))
        completion->details->cause = receipt->cause;
    return true;
}

static void set_error_if_failed(const struct qp_view *view, const struct receipt *receipt)
{
    if (unlikely(receipt->status))
        qp_set_error(view, &receipt->cause, receipt->status);
}

/* Consume the receive and release a committed lock. Two actors may both do this, the second much later. */
static void release_committed(const struct qp_view *view, const struct delivery *delivery, uint32_t word)
{
    struct responder *responder = &view->ctx->responder;
    uint32_t position = delivery->position;
    atomic_compare_exchange_strong(&responder->taken, &position, position + 1);
    set_error_if_failed(view, &delivery->receipt);
    atomic_compare_exchange_strong(&responder->write_lock, &word, 0);
}

/* The holder may resume at any moment, so the copy of its thread slot is valid only if the lock is unchanged. */
COLD __attribute__((no_sanitize_thread)) static void complete_for_holder(const struct qp_view *view, uint32_t word)
{
    struct delivery delivery = thread_slot_at(view->actor, revocable_holder(word))->delivery;
    struct completion completion;
    fence();
    if (load(&view->ctx->responder.write_lock) != word)
        return;
    if (load(&((struct producer_ring *)at(view->actor, delivery.ring))->sent) == delivery.sent &&
        begin_completion(view, NULL, delivery.position, &delivery.receipt, &completion))
        receive_push(view, &completion);
    release_committed(view, &delivery, word);
}

/* False if the lock had been revoked. */
static bool complete_and_unlock(const struct qp_view *view, struct delivery *delivery)
{
    _Atomic uint32_t *write_lock = &view->ctx->responder.write_lock;
    struct completion completion;
    if (!begin_completion(view, NULL, delivery->position, &delivery->receipt, &completion))
        return revocable_unlock(view->actor, write_lock);
    delivery->ring = ref_of(view->actor, completion.reservation.ring);
    delivery->sent = load(&completion.reservation.ring->sent);
    uint32_t word = revocable_commit(view->actor, write_lock, delivery->position);
    if (!word)
        return false;
    receive_push(view, &completion);
    release_committed(view, delivery, word);
    return true;
}

/* This and deliver_to_srq are false if no receive is left. */
static bool deliver_to_rq(const struct qp_view *view, const struct packet *packet, enum copy_result *result,
                          struct hca_cause *why)
{
    struct responder *responder = &view->ctx->responder;
    struct delivery *delivery = &view->actor->thread_slot->delivery;
    for (;;) {
        for (uint32_t word; unlikely(word = revocable_lock(view->actor, &responder->write_lock));)
            complete_for_holder(view, word);
        delivery->position = load(&responder->taken);
        if (delivery->position == load(&view->ctx->receives_posted)) {
            revocable_unlock(view->actor, &responder->write_lock);
            return false;
        }
        const struct recv_wqe *wqe = ring_at(view->actor, &view->qp->rq, delivery->position);
        *result = fill_receive(view, wqe, view->qp->init.pd, packet, &delivery->receipt, why);
        if (*result == COPIED ? complete_and_unlock(view, delivery)
                              : revocable_unlock(view->actor, &responder->write_lock))
            return true;
    }
}

static bool deliver_to_srq(const struct qp_view *view, struct srq *srq, const struct packet *packet,
                           enum copy_result *result, struct hca_cause *why)
{
    struct thread_slot *slot = view->actor->thread_slot;
    struct receipt *receipt = &slot->delivery.receipt;
    struct completion completion;
    if (!srq_claim(view, srq, &slot->datagram_claim, &slot->has_datagram_claim))
        return false;
    *result =
        fill_receive(view, recv_wqe_at(view, srq, slot->datagram_claim.index), srq->attr.pd, packet, receipt, why);
    if (unlikely(*result != COPIED)) {
        receive_abandon_claim(view, view->actor->number);
    } else if (begin_completion(view, srq, slot->datagram_claim.index, receipt, &completion)) {
        receive_push(view, &completion);
        set_error_if_failed(view, receipt);
    }
    slot->has_datagram_claim = false;
    return true;
}

bool datagram_receive(const struct qp_view *view, struct port *port, uint32_t pkey_index, const struct packet *packet,
                      struct hca_cause *why)
{
    struct hca_actor *actor = view->actor;
    struct srq *srq = view->qp->init.srq ? at(actor, view->qp->init.srq) : NULL;
    if (view->qp->init.type != HCA_QPT_SMI && packet->qkey != view->ctx->attr.qkey) {
        __atomic_fetch_add(&port->info.qkey_violation_count, 1, __ATOMIC_RELAXED);
        return DROP(view->node, view->qp->init.number, QKEY_MISMATCH, packet->qkey, view->ctx->attr.qkey);
    }

    enum copy_result result = COPIED;
    actor->thread_slot->visiting_node = view->qp->node;
    actor->thread_slot->visiting_qp = view->qp->index;
    describe(&actor->thread_slot->delivery.receipt, port, pkey_index, packet);
    if (!(srq ? deliver_to_srq(view, srq, packet, &result, why) : deliver_to_rq(view, packet, &result, why)))
        packet_drop(actor, packet, CAUSE_AT(view, NO_RECEIVE, 0, !!srq));
    else if (unlikely(result == COPY_ABANDONED))
        packet_drop(actor, packet,
                    receives_in(load(&view->ctx->state)) ? CAUSE_AT(view, PROCESS_GONE)
                                                         : CAUSE_AT(view, QP_NOT_READY, HCA_QPS_ERR));
    return result != COPY_BAD_SOURCE;
}

void datagram_recover(const struct qp_view *view, uint32_t dead_thread_slot)
{
    _Atomic uint32_t *write_lock = &view->ctx->responder.write_lock;
    uint32_t word = load(write_lock);
    if (revocable_holder(word) == dead_thread_slot && word & LOCK_COMMITTED)
        complete_for_holder(view, word);
    else if (revocable_holder(word) == dead_thread_slot)
        atomic_compare_exchange_strong(write_lock, &word, 0);
    receive_abandon_claim(view, dead_thread_slot);
}

bool multicast_receive(struct hca_actor *actor, struct port *port, const struct packet *packet, struct hca_cause *why)
{
    struct node *node = port_node(actor, port);
    bool is_member = false;
    FOR_EACH_LINKED (struct attachment, attachment, load(&node->attachments), next) {
        hca_ref qp = load(&attachment->qp);
        if (!qp || !packet->av->is_global || memcmp(attachment->mgid, packet->av->dgid, sizeof(attachment->mgid)))
            continue;
        struct qp_view view = view_of(actor, at(actor, qp));
        bool is_own = view.ctx->serial == packet->origin.serial;
        if (view.ctx->attr.port_num != port->number || (is_own && view.qp->init.blocks_own_multicast))
            continue;
        is_member = true;
        if (!deliver_to_qp(&view, port, packet, why))
            return false;
    }
    /* An Ethernet port that wants one group is sent them all. */
    if (!is_member && port != packet->source && !packet->av->network)
        packet_drop(actor, packet, CAUSE(node->config.id, HCA_MULTICAST_QPN, NO_SUCH_QP));
    return true;
}

static _Atomic hca_ref *find_attachment(struct hca_actor *actor, hca_ref qp, const uint8_t *mgid)
{
    _Atomic hca_ref *link = &view_of(actor, at(actor, qp)).node->attachments;
    for (struct attachment *attachment; load(link); link = &attachment->next) {
        attachment = at(actor, load(link));
        if (attachment->qp == qp && !memcmp(attachment->mgid, mgid, sizeof(attachment->mgid)))
            break;
    }
    return link;
}

bool hca_attach_mcast(struct hca_actor *actor, hca_ref qp, const uint8_t *mgid)
{
    _Atomic hca_ref *link = find_attachment(actor, qp, mgid);
    assert(!load(link));
    hca_ref ref = arena_alloc(actor, sizeof(struct attachment));
    if (!ref)
        return false;
    struct attachment *attachment = at(actor, ref);
    attachment->qp = qp;
    memcpy(attachment->mgid, mgid, sizeof(attachment->mgid));
    store(link, ref);
    return true;
}

void hca_detach_mcast(struct hca_actor *actor, hca_ref qp, const uint8_t *mgid)
{
    _Atomic hca_ref *link = find_attachment(actor, qp, mgid);
    hca_ref ref = load(link);
    assert(ref);
    struct attachment *attachment = at(actor, ref);
    store(link, load(&attachment->next));
    store(&attachment->qp, 0);
    arena_retire_behind(actor, ref, sizeof(*attachment), ANY_REFERRER);
}
