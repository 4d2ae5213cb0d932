/*
 * Receiving on UD QPs, QP0 and QP1, and multicast.
 *
 * Many senders deliver to such a QP at once, and one that stops or dies must neither hold up the others nor cost a
 * receive. An SRQ's receives complete in any order, so each sender claims one for itself. A QP's own must complete in
 * order, so senders take turns (turn.h). One that loses its turn while copying starts again with a later receive. Once
 * the datagram is in its buffer, the sender describes the completion in its seat and commits the turn. If it stops
 * after that, the next sender queues the completion for it, and the poller drops whichever copy comes second.
 */
#include "network/network.h"
#include "platform/turn.h"
#include <hca/trace.h>

#define TRANSPORT_BYTES 24 /* BTH, DETH and ICRC */

/* An untagged frame has no SL. ConnectX gives the kind of header in its place, and UCX relies on that. */
static const uint8_t packet_types[] = { [HCA_NETWORK_ROCE_V1] = 0, [HCA_NETWORK_IPV4] = 0xa, [HCA_NETWORK_IPV6] = 0x9 };

struct attachment {
    _Atomic hca_ref next;
    _Atomic hca_ref qp; /* 0 once detached */
    uint8_t mgid[16];
};

static void write_grh(const struct hca_actor *actor, unsigned char *place, const struct packet *packet)
{
    uint8_t sgid[16];
    uint32_t bytes = TRANSPORT_BYTES + (packet->traits & PACKET_IMMEDIATE ? 4 : 0) + ((packet->length + 3) & ~3u);
    packet_sgid(actor, packet, sgid);
    hca_network_header(place, packet->av, sgid, bytes);
}

static void describe(struct receipt *receipt, const struct port *port, uint32_t pkey_index, const struct packet *packet)
{
    const struct hca_av *av = packet->av;
    *receipt = (struct receipt){
        .byte_len = HCA_GRH_SIZE + packet->length,
        .imm_data = packet->imm_data,
        .src_qp = packet->src_qp,
        .slid = av->network ? 0 : packet->slid,
        .pkey_index = (uint16_t)pkey_index,
        .sl = av->network ? packet_types[av->network] : av->sl & 0xf,
        .dlid_path_bits = (uint8_t)(av->dlid & port_path_bits(port)),
        .flags = (packet->traits & PACKET_IMMEDIATE ? HCA_WCF_WITH_IMM : 0) | (av->is_global ? HCA_WCF_GRH : 0),
        .is_solicited = packet->traits & PACKET_SOLICITED,
    };
}

/* Without a GRH, the room for one is left as it is. */
static enum copy_result copy_datagram(const struct end *end, struct buffer *target, const struct packet *packet,
                                      struct hca_cause *why)
{
    uint32_t header = packet->av->is_global ? HCA_GRH_SIZE : 0;
    target->offset = HCA_GRH_SIZE - header;
    if (!buffer_check(end->actor, target, header + packet->length, why))
        return COPY_TARGET_FAULT;
    if (header) {
        unsigned char grh[HCA_GRH_SIZE];
        write_grh(end->actor, grh, packet);
        enum copy_result result =
            dma_copy(end->actor, target, &(struct buffer){ .bytes = grh }, header, &end->life->state, why);
        if (result != COPIED)
            return result;
    }
    target->offset = HCA_GRH_SIZE;
    return dma_copy(end->actor, target, &packet->payload, packet->length, &end->life->state, why);
}

/* COPIED if the receive is used up, whether or not it failed, which the receipt says. */
static enum copy_result fill(const struct end *end, const struct recv_wqe *wqe, uint32_t pd,
                             const struct packet *packet, struct receipt *receipt, struct hca_cause *why)
{
    struct key_user receiver = key_user_of(end, pd);
    struct buffer target = receive_buffer(&receiver, wqe);
    receipt->status = HCA_WC_SUCCESS;
    if (unlikely(packet->traits & PACKET_DOOMED)) {
        receipt->status = packet->syndrome;
        receipt->cause = *packet->why;
        return COPIED;
    }
    if (unlikely(receipt->byte_len > wqe->length)) {
        receipt->status = HCA_WC_LOC_LEN_ERR;
        receipt->cause = CAUSE_AT(end, RECEIVE_SHORT, packet->length, wqe->length, HCA_GRH_SIZE);
        return COPIED;
    }
    enum copy_result result = copy_datagram(end, &target, packet, &receipt->cause);
    if (unlikely(result == COPY_SOURCE_FAULT))
        *why = receipt->cause;
    if (likely(result != COPY_TARGET_FAULT))
        return result;
    if (!receives_in(load(&end->life->state))) /* The QP stopped under this sender, and its regions followed. */
        return COPY_ABANDONED;
    receipt->status = HCA_WC_LOC_PROT_ERR;
    return COPIED;
}

static bool begin_completion(const struct end *end, const struct srq *srq, uint32_t index,
                             const struct receipt *receipt, struct completion *completion)
{
    completion->cqe = (struct cqe){ .opcode = HCA_OP_RECV,
                                    .status = receipt->status,
                                    .byte_len = receipt->byte_len,
                                    .imm_data = receipt->imm_data,
                                    .flags = receipt->flags,
                                    .traits = CQE_HAS_DETAILS | (receipt->is_solicited ? CQE_SOLICITED : 0) };
    if (!receive_begin(end, srq, index, completion))
        return false;
    struct cqe_details *details = completion->details;
    details->src_qp = receipt->src_qp;
    details->slid = receipt->slid;
    details->pkey_index = receipt->pkey_index;
    details->sl = receipt->sl;
    details->dlid_path_bits = receipt->dlid_path_bits;
    if (unlikely(receipt->status))
        details->cause = receipt->cause;
    return true;
}

static void break_if_failed(const struct end *end, const struct receipt *receipt)
{
    if (unlikely(receipt->status))
        qp_break(end, &receipt->cause, receipt->status);
}

/* What follows the CQE of a committed turn. It may be done twice, and the second time very late. */
static void conclude(const struct end *end, const struct delivery *delivery, uint32_t word)
{
    struct responder *responder = &end->life->responder;
    uint32_t position = delivery->position;
    atomic_compare_exchange_strong(&responder->taken, &position, position + 1);
    break_if_failed(end, &delivery->receipt);
    atomic_compare_exchange_strong(&responder->turn, &word, 0);
}

/* The holder may go on at any moment, so what was read from its seat counts only if the turn is still as it was. */
COLD __attribute__((no_sanitize_thread)) static void complete_for_holder(const struct end *end, uint32_t word)
{
    struct delivery delivery = seat_at(end->actor, turn_holder(word))->delivery;
    struct completion completion;
    fence();
    if (load(&end->life->responder.turn) != word)
        return;
    if (load(&((struct lane *)at(end->actor, delivery.lane))->sent) == delivery.sent &&
        begin_completion(end, NULL, delivery.position, &delivery.receipt, &completion))
        receive_push(end, &completion);
    conclude(end, &delivery, word);
}

/* Ends the turn. False if it had been taken away. */
static bool complete_in_turn(const struct end *end, struct delivery *delivery)
{
    _Atomic uint32_t *turn = &end->life->responder.turn;
    struct completion completion;
    if (!begin_completion(end, NULL, delivery->position, &delivery->receipt, &completion))
        return turn_end(end->actor, turn);
    delivery->lane = ref_of(end->actor, completion.draft.lane);
    delivery->sent = load(&completion.draft.lane->sent);
    uint32_t word = turn_commit(end->actor, turn, delivery->position);
    if (!word)
        return false;
    receive_push(end, &completion);
    conclude(end, delivery, word);
    return true;
}

/* This and deliver_to_srq are false if no receive is left. */
static bool deliver_to_rq(const struct end *end, const struct packet *packet, enum copy_result *result,
                          struct hca_cause *why)
{
    struct responder *responder = &end->life->responder;
    struct delivery *delivery = &end->actor->seat->delivery;
    for (;;) {
        for (uint32_t word; unlikely(word = turn_take(end->actor, &responder->turn));)
            complete_for_holder(end, word);
        delivery->position = load(&responder->taken);
        if (delivery->position == load(&end->life->receives_posted)) {
            turn_end(end->actor, &responder->turn);
            return false;
        }
        const struct recv_wqe *wqe = ring_at(end->actor, &end->qp->rq, delivery->position);
        *result = fill(end, wqe, end->qp->init.pd, packet, &delivery->receipt, why);
        if (*result == COPIED ? complete_in_turn(end, delivery) : turn_end(end->actor, &responder->turn))
            return true;
    }
}

static bool deliver_to_srq(const struct end *end, struct srq *srq, const struct packet *packet,
                           enum copy_result *result, struct hca_cause *why)
{
    struct seat *seat = end->actor->seat;
    struct receipt *receipt = &seat->delivery.receipt;
    struct completion completion;
    if (!srq_claim(end, srq, &seat->datagram_claim, &seat->has_datagram_claim))
        return false;
    *result = fill(end, claim_wqe(end, srq, &seat->datagram_claim), srq->attr.pd, packet, receipt, why);
    if (unlikely(*result != COPIED)) {
        receive_abandon_claim(end, end->actor->number);
    } else if (begin_completion(end, srq, seat->datagram_claim.index, receipt, &completion)) {
        receive_push(end, &completion);
        break_if_failed(end, receipt);
    }
    seat->has_datagram_claim = false;
    return true;
}

bool datagram_receive(const struct end *end, struct port *port, uint32_t pkey_index, const struct packet *packet,
                      struct hca_cause *why)
{
    struct hca_actor *actor = end->actor;
    struct srq *srq = end->qp->init.srq ? at(actor, end->qp->init.srq) : NULL;
    if (end->qp->init.type != HCA_QPT_SMI && packet->qkey != end->life->attr.qkey) {
        __atomic_fetch_add(&port->info.qkey_violation_count, 1, __ATOMIC_RELAXED);
        packet_drop(actor, packet, CAUSE_AT(end, QKEY_MISMATCH, packet->qkey, end->life->attr.qkey));
        return true;
    }

    enum copy_result result = COPIED;
    actor->seat->visiting_node = end->qp->node;
    actor->seat->visiting_qp = end->qp->key;
    describe(&actor->seat->delivery.receipt, port, pkey_index, packet);
    if (!(srq ? deliver_to_srq(end, srq, packet, &result, why) : deliver_to_rq(end, packet, &result, why)))
        packet_drop(actor, packet, CAUSE_AT(end, NO_RECEIVE, 0, !!srq));
    else if (unlikely(result == COPY_ABANDONED))
        packet_drop(actor, packet,
                    receives_in(load(&end->life->state)) ? CAUSE_AT(end, PROCESS_GONE)
                                                         : CAUSE_AT(end, QP_NOT_READY, HCA_QPS_ERR));
    return result != COPY_SOURCE_FAULT;
}

void datagram_recover(const struct end *end, uint32_t dead_seat)
{
    _Atomic uint32_t *turn = &end->life->responder.turn;
    uint32_t word = load(turn);
    if (turn_holder(word) == dead_seat && word & TURN_COMMITTED)
        complete_for_holder(end, word);
    else if (turn_holder(word) == dead_seat)
        atomic_compare_exchange_strong(turn, &word, 0);
    receive_abandon_claim(end, dead_seat);
}

bool multicast_receive(struct hca_actor *actor, struct port *port, const struct packet *packet, struct hca_cause *why)
{
    struct node *node = port_node(actor, port);
    bool is_member = false;
    for (hca_ref ref = load(&node->attachments); ref && packet->av->is_global;) {
        struct attachment *attachment = at(actor, ref);
        ref = load(&attachment->next);
        hca_ref qp = load(&attachment->qp);
        if (!qp || memcmp(attachment->mgid, packet->av->dgid, sizeof(attachment->mgid)))
            continue;
        struct end end = end_of(actor, at(actor, qp));
        bool is_own = end.life->serial == packet->origin.serial;
        if (end.life->attr.port_num != port->number || (is_own && end.qp->init.blocks_own_multicast))
            continue;
        is_member = true;
        if (!deliver_to_qp(&end, port, packet, why))
            return false;
    }
    /* An Ethernet port that wants one group is sent them all. */
    if (!is_member && port != packet->source && !packet->av->network)
        packet_drop(actor, packet, CAUSE(node->config.id, HCA_MULTICAST_QPN, NO_SUCH_QP));
    return true;
}

static _Atomic hca_ref *find_attachment(struct hca_actor *actor, hca_ref qp, const uint8_t *mgid)
{
    _Atomic hca_ref *link = &end_of(actor, at(actor, qp)).node->attachments;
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
    arena_retire_behind(actor, ref, sizeof(*attachment), ANY_HOLDER);
}
