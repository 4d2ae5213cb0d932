/* Carrying a packet: the links and switches on its way, and the checks at the port where it ends. */
#include "audit/audit.h"
#include "audit/trace.h"
#include "counters.h"
#include "firmware/management.h"
#include "network.h"

struct qp *origin_qp(struct hca_actor *actor, const struct origin *origin)
{
    struct qp *qp = table_get(actor, &node_at(actor, origin->node)->qps, origin->qp_index);
    return qp && view_of(actor, qp).ctx->serial == origin->serial ? qp : NULL;
}

NOINLINE void packet_drop(struct hca_actor *actor, const struct packet *packet, struct hca_cause cause)
{
    TRACE(actor, drop, actor, packet, &cause);
    struct qp *qp = origin_qp(actor, &packet->origin);
    if (!qp)
        return;
    /* Keep the first loss of an attempt, which explains it. The packets after it are merely out of sequence. */
    struct qp_view sender = view_of(actor, qp);
    struct requester *requester = &sender.ctx->requester;
    audit_drop(&sender, packet, &cause);
    requester->drops += !is_response(packet) && !requester->is_early_retry;
    if (requester->has_drop || (cause.code == HCA_WHY_PSN_AHEAD && requester->last_drop.code))
        return;
    requester->has_drop = true;
    requester->last_drop = cause;
    requester->last_drop.on_response = is_response(packet);
}

/* A port in INIT passes subnet management only, and an armed one receives data but sends none. */
static bool is_blocked(struct hca_actor *actor, const struct port *port, const struct packet *packet, bool leaving)
{
    uint8_t state = port->info.state;
    if (likely(state >= (packet->transport == HCA_QPT_SMI ? HCA_PORT_INIT
                         : leaving                        ? HCA_PORT_ACTIVE
                                                          : HCA_PORT_ARMED)))
        return false;
    if (leaving)
        count_error(actor, port, HCA_COUNTER_XMIT_DISCARDS, packets_on_wire(packet));
    return DROP(port_node(actor, port), packet->src_qp, PORT_STATE, port->number, state, leaving);
}

static bool transports_match(uint32_t sender, uint32_t receiver)
{
    if (sender >= HCA_QPT_XRC_SEND)
        return receiver >= HCA_QPT_XRC_SEND && receiver != sender;
    return sender == receiver ||
           (sender != HCA_QPT_SMI && receiver != HCA_QPT_SMI && is_datagram(sender) && is_datagram(receiver));
}

/* QP1 is in every partition of its port, and QP0 is outside them. */
static bool find_pkey(const struct qp_view *view, const struct port *port, uint16_t pkey, uint32_t *index)
{
    *index = view->ctx->attr.pkey_index;
    if (view->qp->init.type == HCA_QPT_SMI || pkeys_match(pkey, port_pkey(view->actor, port, *index)))
        return true;
    return view->qp->init.type == HCA_QPT_GSI && port_find_pkey(view->actor, port, pkey, index);
}

COLD static void follow_migration(const struct qp_view *view, const struct port *port, const struct packet *packet)
{
    const struct hca_av *alternate = &view->ctx->attr.alt_av;
    if (port->number == alternate->port_num && packet->slid == alternate->dlid)
        qp_migrate(view);
    else
        qp_raise(view, HCA_EVENT_PATH_MIG_ERR, &CAUSE_AT(view, WRONG_SLID, packet->slid, alternate->dlid));
}

/* Only the QP's owner and the supervisor may run its completer, so a response that reaches another QP is lost. */
static void hand_to_completer(const struct qp_view *view, const struct packet *packet)
{
    struct hca_actor *actor = view->actor;
    if (likely(actor->locked_qp == view->qp)) {
        completer_receive(view, packet);
    } else if (!is_supervisor(actor) || actor->locked_qp || !qp_trylock(actor, view->qp)) {
        packet_drop(actor, packet, CAUSE_AT(view, RESPONDER_BUSY));
    } else {
        struct qp_view held = view_of(actor, view->qp);
        completer_receive(&held, packet);
        qp_progress(&held);
        qp_unlock(&held);
    }
}

bool deliver_to_qp(const struct qp_view *view, struct port *port, const struct packet *packet, struct hca_cause *why)
{
    struct hca_actor *actor = view->actor;
    const struct hca_qp_attr *attr = &view->ctx->attr;
    uint32_t type = view->qp->init.type, number = view->qp->init.number, state = load(&view->ctx->state), pkey_index;
    if (unlikely(!transports_match(packet->transport, type)))
        return DROP(view->node, number, QP_TYPE_MISMATCH, packet->transport, type);
    if (unlikely(!receives_in(state)))
        return DROP(view->node, number, QP_NOT_READY, state);
    if (unlikely(packet->traits & PACKET_MIGRATED) && attr->path_mig_state == HCA_MIG_ARMED)
        follow_migration(view, port, packet);
    if (unlikely(port->number != attr->port_num))
        return DROP(view->node, number, WRONG_PORT, port->number, attr->port_num);
    if (unlikely(!find_pkey(view, port, packet->pkey, &pkey_index))) {
        __atomic_fetch_add(&port->info.bad_pkey_count, 1, __ATOMIC_RELAXED);
        return DROP(view->node, number, PKEY_MISMATCH, packet->pkey, port_pkey(actor, port, pkey_index));
    }
    if (unlikely(attr->av.network) && !ethernet_is_peer(view, packet))
        return true;
    if (unlikely(packet->slid != attr->av.dlid) && !is_datagram(type))
        return DROP(view->node, number, WRONG_SLID, packet->slid, attr->av.dlid);
    TRACE(actor, arrival, actor, packet, view->node, number);
    if (is_response(packet)) {
        if (packet->kind == HCA_PACKET_READ_RESPONSE || packet->kind == HCA_PACKET_ATOMIC_ACK)
            audit_packet(view, packet);
        hand_to_completer(view, packet);
        return true;
    }
    if (actor->path_recording) {
        actor->path_recording->peer = ref_of(actor, view->qp);
        actor->path_recording->peer_ctx = ref_of(actor, view->ctx);
        actor->path_recording->hops_out = actor->path_recording->hops;
    }
    audit_delivering(view);
    bool is_readable = is_datagram(type) ? datagram_receive(view, port, pkey_index, packet, why)
                                         : responder_receive(view, packet, NULL, why);
    audit_delivered(view, packet);
    return is_readable;
}

bool deliver_to_port(struct hca_actor *actor, struct port *port, const struct packet *packet, struct hca_cause *why)
{
    if (unlikely(!port->number)) {
        if (!port->peer)
            return DROP(port_node(actor, port), packet->dest_qp, NO_SUCH_QP);
        port = at(actor, port->peer);
    }
    if (unlikely(is_multicast(packet->av->dlid)))
        return multicast_receive(actor, port, packet, why);
    struct node *node = port_node(actor, port);
    uint32_t index = packet->dest_qp <= HCA_QPT_GSI ? special_qp_index(port->number, packet->dest_qp) : packet->dest_qp;
    struct qp *qp = table_get(actor, &node->qps, index);
    if (unlikely(is_response(packet) && (port->node != packet->origin.node || index != packet->origin.qp_index)))
        packet_drop(actor, packet,
                    CAUSE(port_node(actor, packet->source)->config.id, packet->src_qp, MISDIRECTED, packet->dest_qp,
                          packet->av->dlid));
    if (unlikely(!qp))
        return DROP(node, packet->dest_qp, NO_SUCH_QP);
    struct qp_view view = view_of(actor, qp);
    return deliver_to_qp(&view, port, packet, why);
}

/* The packet has reached its last node, by the port `entry`. */
static bool arrive(struct hca_actor *actor, struct port *entry, const struct packet *packet, struct hca_cause *why)
{
    struct node *node = port_node(actor, entry);
    struct port *port = end_port(actor, entry);
    const struct hca_av *av = packet->av;
    if (unlikely(!port_owns_lid(port, av->dlid))) {
        if (is_multicast(av->dlid) && packet->dest_qp == HCA_MULTICAST_QPN)
            return (av->network ? ethernet_receive : deliver_to_port)(actor, port, packet, why);
        if (av->dlid != HCA_PERMISSIVE_LID || packet->transport != HCA_QPT_SMI)
            return DROP(node, packet->dest_qp, WRONG_DLID, av->dlid, port->info.settings.lid);
    }
    if (av->is_global) {
        if (av->network)
            return ethernet_receive(actor, port, packet, why);
        uint64_t prefix = gid_half(av->dgid, 0), guid = gid_half(av->dgid, 1);
        if (guid != port->info.guid || (prefix != port->info.settings.gid_prefix && prefix != DEFAULT_GID_PREFIX))
            return DROP(node, packet->dest_qp, WRONG_DGID, guid, port->info.guid);
    }
    if (unlikely(packet->dest_qp <= HCA_QPT_GSI) && is_mad(packet))
        return management_receive(actor, outer_port(actor, entry), packet, why);
    return deliver_to_port(actor, port, packet, why);
}

/* The state of forwarding one packet through the switches. */
struct trip {
    struct hca_actor *actor;
    const struct packet *packet;
    struct hca_cause *why;
    struct traffic run;
    uint32_t copies; /* made of a multicast. A tree uses each port once, so any more means that the tables loop */
};

static inline struct port *cross(struct hca_actor *actor, struct port *exit, const struct packet *packet,
                                 const struct traffic *run)
{
    if (is_blocked(actor, exit, packet, true))
        return NULL;
    count_traffic(actor, exit->index, run);
    if (actor->path_recording)
        actor->path_recording->exits[actor->path_recording->hops++ % PATH_CACHE_HOPS] = exit->index;
    struct port *entry = at(actor, exit->peer);
    return is_blocked(actor, entry, packet, false) ? NULL : entry;
}

struct port *wire_cross(struct hca_actor *actor, struct port *exit, const struct packet *packet)
{
    struct traffic run = traffic_of(packet);
    return cross(actor, exit, packet, &run);
}

COLD static bool drop_unroutable(struct hca_actor *actor, const struct port *entry, const struct packet *packet)
{
    count_error(actor, entry, HCA_COUNTER_RCV_SWITCH_RELAY_ERRORS, packets_on_wire(packet));
    return DROP(port_node(actor, entry), 0, NO_ROUTE, packet->av->dlid);
}

static bool relay(struct trip *trip, struct port *entry, unsigned hops);

static bool replicate(struct trip *trip, struct port *entry, unsigned hops)
{
    struct hca_actor *actor = trip->actor;
    struct node *node = port_node(actor, entry);
    const struct port_set *members = multicast_route(actor, node, trip->packet->av->dlid);
    bool is_routed = false;
    for (unsigned number = 0; number <= node->config.num_ports; number++) {
        if (!(members->masks[number / PORTS_PER_MASK] >> number % PORTS_PER_MASK & 1))
            continue;
        is_routed = true;
        if (number == entry->number)
            continue;
        if (hops >= MAX_HOPS || ++trip->copies > actor->fabric->ports)
            return drop_unroutable(actor, entry, trip->packet);
        if (!(number ? relay(trip, cross(actor, &node->ports[number], trip->packet, &trip->run), hops + 1)
                     : arrive(actor, entry, trip->packet, trip->why)))
            return false;
    }
    return is_routed || drop_unroutable(actor, entry, trip->packet);
}

/* Carry on from `entry`, which is NULL if the packet was lost on its way there. */
static bool relay(struct trip *trip, struct port *entry, unsigned hops)
{
    struct hca_actor *actor = trip->actor;
    const struct packet *packet = trip->packet;
    for (uint16_t dlid = packet->av->dlid; entry; hops++) {
        struct node *node = port_node(actor, entry);
        uint8_t exit = node->config.is_switch ? switch_route(actor, node, dlid) : 0;
        if (!exit)
            return arrive(actor, entry, packet, trip->why);
        if (unlikely(exit > node->config.num_ports || hops >= MAX_HOPS))
            return is_multicast(dlid) ? replicate(trip, entry, hops) : drop_unroutable(actor, entry, packet);
        entry = cross(actor, &node->ports[exit], packet, &trip->run);
    }
    return true;
}

bool wire_route(struct hca_actor *actor, struct port *port, const struct packet *packet, struct hca_cause *why)
{
    uint16_t dlid = packet->av->dlid;
    if (unlikely(port_owns_lid(port, dlid) || is_multicast(dlid))) {
        if (is_blocked(actor, port, packet, true))
            return true;
        bool is_readable = arrive(actor, port, packet, why);
        if (!is_readable || !is_multicast(dlid))
            return is_readable;
    }
    struct trip trip = { actor, packet, why, traffic_of(packet), 0 };
    return relay(&trip, likely(port->number) ? cross(actor, port, packet, &trip.run) : port, 0);
}

bool wire_deliver(struct hca_actor *actor, const struct packet *packet, struct hca_cause *why)
{
    if (unlikely(packet->transport == HCA_QPT_SMI) && is_mad(packet))
        return smp_send(actor, packet, why);
    return wire_route(actor, packet->source, packet, why);
}
