/* Carrying a packet: the links and switches on its way, and the checks at the port where it ends. */
#include "qp.h"
#include <endian.h>

#define MAX_HOPS 64

struct qp *origin_qp(struct hca_actor *actor, const struct origin *origin)
{
    struct qp *qp = table_get(actor, &((struct node *)at(actor, origin->node))->qps, origin->qp_key);
    return qp && end_of(actor, qp).life->serial == origin->serial ? qp : NULL;
}

void packet_drop(struct hca_actor *actor, const struct packet *packet, struct hca_cause cause)
{
    struct qp *qp = origin_qp(actor, &packet->origin);
    if (!qp)
        return;
    /* The first loss of an attempt is the one that explains it; the packets behind it are merely out of sequence. */
    struct requester *requester = &end_of(actor, qp).life->requester;
    requester->drops += !is_answer(packet) && !requester->probing;
    if (requester->has_drop || (cause.code == HCA_WHY_PSN_AHEAD && requester->last_drop.code))
        return;
    requester->has_drop = true;
    requester->last_drop = cause;
    requester->last_drop.on_answer = is_answer(packet);
}

/* A port in INIT passes subnet management only, and an armed one receives data but sends none. */
static bool is_blocked(struct hca_actor *actor, const struct port *port, const struct packet *packet, bool leaving)
{
    uint8_t state = port->info.state;
    if (likely(state >= (packet->transport == HCA_QPT_SMI ? HCA_PORT_INIT
                         : leaving                        ? HCA_PORT_ACTIVE
                                                          : HCA_PORT_ARMED)))
        return false;
    return DROP(port_node(actor, port), packet->src_qp, PORT_STATE, port->number, state, leaving);
}

static bool can_talk(uint32_t sender, uint32_t receiver)
{
    if (sender >= HCA_QPT_XRC_SEND)
        return receiver >= HCA_QPT_XRC_SEND && receiver != sender;
    return sender == receiver ||
           (sender != HCA_QPT_SMI && receiver != HCA_QPT_SMI && is_datagram(sender) && is_datagram(receiver));
}

/* QP1 is in every partition of its port, and QP0 is outside them. */
static bool find_pkey(const struct end *end, const struct port *port, uint16_t pkey, uint32_t *index)
{
    *index = end->life->attr.pkey_index;
    if (end->qp->init.type == HCA_QPT_SMI || pkeys_match(pkey, port_pkey(end->actor, port, *index)))
        return true;
    for (uint32_t i = 0; end->qp->init.type == HCA_QPT_GSI && i < end->node->config.pkey_table_size; i++) {
        if (pkeys_match(pkey, port_pkey(end->actor, port, i))) {
            *index = i;
            return true;
        }
    }
    return false;
}

COLD static void follow_migration(const struct end *end, const struct port *port, const struct packet *packet)
{
    const struct hca_av *alternate = &end->life->attr.alt_av;
    if (port->number == alternate->port_num && packet->slid == alternate->dlid)
        qp_migrate(end);
    else
        qp_raise(end, HCA_EVENT_PATH_MIG_ERR, &CAUSE_AT(end, WRONG_SLID, packet->slid, alternate->dlid));
}

/* Only the QP's owner and the driver may run its completer, so an answer that strays into another QP is lost. */
static void hand_to_completer(const struct end *end, const struct packet *packet)
{
    struct hca_actor *actor = end->actor;
    if (likely(actor->holding == end->qp)) {
        completer_receive(end, packet);
    } else if (!is_driver(actor) || actor->holding || !try_lock(actor, &end->qp->lock)) {
        packet_drop(actor, packet, CAUSE_AT(end, RESPONDER_BUSY));
    } else {
        struct end held = end_of(actor, end->qp);
        actor->holding = end->qp;
        completer_receive(&held, packet);
        qp_serve(&held);
        actor->holding = NULL;
        unlock(&end->qp->lock);
    }
}

bool deliver_to_qp(const struct end *end, struct port *port, const struct packet *packet, struct hca_cause *why)
{
    struct hca_actor *actor = end->actor;
    const struct hca_qp_attr *attr = &end->life->attr;
    uint32_t type = end->qp->init.type, number = end->qp->init.number, state = load(&end->life->state), pkey_index;
    if (unlikely(!can_talk(packet->transport, type)))
        return DROP(end->node, number, QP_TYPE_MISMATCH, packet->transport, type);
    if (unlikely(!receives_in(state)))
        return DROP(end->node, number, QP_NOT_READY, state);
    if (unlikely(packet->traits & PACKET_MIGRATED) && attr->path_mig_state == HCA_MIG_ARMED)
        follow_migration(end, port, packet);
    if (unlikely(port->number != attr->port_num))
        return DROP(end->node, number, WRONG_PORT, port->number, attr->port_num);
    if (unlikely(!find_pkey(end, port, packet->pkey, &pkey_index))) {
        __atomic_fetch_add(&port->info.bad_pkey_count, 1, __ATOMIC_RELAXED);
        return DROP(end->node, number, PKEY_MISMATCH, packet->pkey, port_pkey(actor, port, pkey_index));
    }
    if (is_datagram(type))
        return datagram_receive(end, port, pkey_index, packet, why);
    if (unlikely(packet->slid != attr->av.dlid))
        return DROP(end->node, number, WRONG_SLID, packet->slid, attr->av.dlid);
    if (!is_answer(packet))
        return responder_receive(end, packet, why);
    hand_to_completer(end, packet);
    return true;
}

static uint64_t gid_half(const uint8_t *gid, int half)
{
    uint64_t value;
    memcpy(&value, gid + half * sizeof(value), sizeof(value));
    return be64toh(value);
}

static bool is_multicast(uint16_t lid)
{
    return lid >= HCA_FIRST_MULTICAST_LID && lid != HCA_PERMISSIVE_LID;
}

static bool arrive(struct hca_actor *actor, struct port *port, const struct packet *packet, struct hca_cause *why)
{
    struct node *node = port_node(actor, port);
    const struct hca_av *av = packet->av;
    if (unlikely(is_multicast(av->dlid)))
        return packet->dest_qp == HCA_MULTICAST_QPN
                   ? multicast_receive(actor, port, packet, why)
                   : DROP(node, packet->dest_qp, WRONG_DLID, av->dlid, port->info.settings.lid);
    if (unlikely(!port_owns_lid(port, av->dlid)) &&
        (av->dlid != HCA_PERMISSIVE_LID || packet->transport != HCA_QPT_SMI))
        return DROP(node, packet->dest_qp, WRONG_DLID, av->dlid, port->info.settings.lid);
    if (av->is_global) {
        uint64_t prefix = gid_half(av->dgid, 0), guid = gid_half(av->dgid, 1);
        if (guid != port->info.guid || (prefix != port->info.settings.gid_prefix && prefix != DEFAULT_GID_PREFIX))
            return DROP(node, packet->dest_qp, WRONG_DGID, guid, port->info.guid);
    }
    uint32_t key = packet->dest_qp <= HCA_QPT_GSI ? special_qp_key(port->number, packet->dest_qp) : packet->dest_qp;
    struct qp *qp = table_get(actor, &node->qps, key);
    if (unlikely(is_answer(packet) && (port->node != packet->origin.node || key != packet->origin.qp_key)))
        packet_drop(
            actor, packet,
            CAUSE(port_node(actor, packet->source)->config.id, packet->src_qp, MISDIRECTED, packet->dest_qp, av->dlid));
    if (unlikely(!qp))
        return DROP(node, packet->dest_qp, NO_SUCH_QP);
    struct end end = end_of(actor, qp);
    return deliver_to_qp(&end, port, packet, why);
}

static bool leave_by(struct hca_actor *actor, struct port *port, const struct packet *packet, unsigned hops,
                     struct hca_cause *why);

static bool replicate(struct hca_actor *actor, struct port *entry, const struct packet *packet, unsigned hops,
                      struct hca_cause *why)
{
    struct node *node = port_node(actor, entry);
    const struct port_set *members = table_get(actor, &node->multicast_routes, packet->av->dlid);
    if (!members)
        return DROP(node, 0, NO_ROUTE, packet->av->dlid);
    for (unsigned number = 1; number <= node->config.num_ports; number++)
        if (number != entry->number && members->words[number / 64] >> number % 64 & 1 &&
            !leave_by(actor, &node->ports[number], packet, hops + 1, why))
            return false;
    return true;
}

static bool leave_by(struct hca_actor *actor, struct port *port, const struct packet *packet, unsigned hops,
                     struct hca_cause *why)
{
    for (uint16_t dlid = packet->av->dlid;; hops++) {
        if (is_blocked(actor, port, packet, true) || is_blocked(actor, port = at(actor, port->peer), packet, false))
            return true;
        struct node *node = port_node(actor, port);
        if (!node->config.is_switch)
            return arrive(actor, port, packet, why);
        if (unlikely(is_multicast(dlid)) && hops < MAX_HOPS)
            return replicate(actor, port, packet, hops, why);
        uint8_t exit = switch_route(actor, node, dlid);
        if (unlikely(exit > node->config.num_ports || hops >= MAX_HOPS))
            return DROP(node, 0, NO_ROUTE, dlid);
        port = &node->ports[exit];
        if (unlikely(!port->peer) && !exit)
            return DROP(node, packet->dest_qp, NO_SUCH_QP);
    }
}

bool wire_deliver(struct hca_actor *actor, const struct packet *packet, struct hca_cause *why)
{
    struct port *port = packet->source;
    uint16_t dlid = packet->av->dlid;
    if (likely(!port_owns_lid(port, dlid) && !is_multicast(dlid)))
        return leave_by(actor, port, packet, 0, why);
    if (is_blocked(actor, port, packet, true))
        return true;
    return arrive(actor, port, packet, why) && (!is_multicast(dlid) || leave_by(actor, port, packet, 0, why));
}
