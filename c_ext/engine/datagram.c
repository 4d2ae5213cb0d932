/*
 * Receiving on UD QPs, QP0 and QP1, and multicast.
 *
 * Many senders deliver to such a QP at once and none may hold up another, so they share no lock. Each only checks that
 * a receive is left, and puts the whole datagram in its CQE. The poller matches it with the next receive.
 */
#include "network.h"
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

static bool has_receive(const struct end *end, struct srq *srq)
{
    struct seat *seat = end->actor->seat;
    if (srq) {
        seat->visiting_node = end->qp->node;
        seat->visiting_qp = end->qp->key;
        return srq_claim(end, srq, &seat->datagram_claim, &seat->has_datagram_claim);
    }
    uint32_t taken = load(&end->life->responder.taken);
    return (int32_t)(load(&end->life->receives_posted) - taken) > 0;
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

    bool is_global = packet->av->is_global;
    struct completion completion;
    completion.cqe = (struct cqe){
        .opcode = HCA_OP_RECV,
        .byte_len = HCA_GRH_SIZE + packet->length,
        .imm_data = packet->imm_data,
        .flags = (packet->traits & PACKET_IMMEDIATE ? HCA_WCF_WITH_IMM : 0) | (is_global ? HCA_WCF_GRH : 0),
        .traits = CQE_HAS_DETAILS | CQE_STAGED | (is_global ? 0 : CQE_SKIPS_GRH) |
                  (packet->traits & PACKET_SOLICITED ? CQE_SOLICITED : 0),
    };
    if (!receive_begin(end, srq, 0, &completion))
        return true;
    if (is_global)
        write_grh(actor, completion.data, packet);
    struct buffer stage = { .bytes = completion.data, .offset = is_global ? HCA_GRH_SIZE : 0 };
    if (dma_copy(actor, &stage, &packet->payload, packet->length, NULL, why) != COPIED)
        return false;
    completion.details->src_qp = packet->src_qp;
    completion.details->slid = packet->av->network ? 0 : packet->slid;
    completion.details->pkey_index = (uint16_t)pkey_index;
    completion.details->sl = packet->av->network ? packet_types[packet->av->network] : packet->av->sl & 0xf;
    completion.details->dlid_path_bits = (uint8_t)(packet->av->dlid & port_path_bits(port));

    if (unlikely(packet->traits & PACKET_DOOMED)) {
        completion.cqe.status = packet->syndrome;
        completion.details->cause = *packet->why;
    }

    if (!has_receive(end, srq)) {
        packet_drop(actor, packet, CAUSE_AT(end, NO_RECEIVE, 0, !!srq));
        return true;
    }
    completion.cqe.index = srq ? actor->seat->datagram_claim.index : 0;
    /* Counted afterwards: a sender that dies in between then lets one datagram too many in, and loses no receive. */
    if (receive_push(end, &completion) && !srq)
        end->life->responder.taken++;
    actor->seat->has_datagram_claim = false;
    if (!actor->live)
        hca_cq_settle(actor, end->qp->init.recv_cq);
    return true;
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
