/*
 * The way of a MAD: along a directed route, to the firmware's agents, and up to QP0 or QP1 if it is not for them.
 *
 * Switches forward directed-route SMPs in firmware, and here the end nodes do their part of that too. So software
 * sends a request with a hop pointer of 0, and sees the pointers that Linux shows to its agents: one past the hop
 * count in a request, and 0 in a response.
 */
#include "management.h"
#include "audit/trace.h"

#define GSI_QKEY 0x80010000u
#define NO_QP UINT32_MAX

void mad_address(struct hca_actor *actor, struct mad_packet *mad, struct port *from, const struct hca_av *av)
{
    uint32_t qp = is_smp(mad->bytes) ? HCA_QPT_SMI : HCA_QPT_GSI;
    mad->av = *av;
    mad->packet = (struct packet){
        .kind = HCA_PACKET_SEND,
        .traits = PACKET_FIRST | PACKET_LAST,
        .transport = (uint8_t)qp,
        .slid = from->info.settings.lid | (av->src_path_bits & port_path_bits(from)),
        .pkey = port_pkey(actor, from, 0),
        .mtu = HCA_MAD_BYTES,
        .dest_qp = qp,
        .src_qp = qp,
        .count = 1,
        .length = HCA_MAD_BYTES,
        .qkey = qp ? GSI_QKEY : 0,
        .origin = { .node = from->node, .qp_index = NO_QP },
        .source = from,
        .av = &mad->av,
        .payload.bytes = mad->bytes,
    };
}

static bool mad_read(struct hca_actor *actor, struct mad_packet *mad, const struct packet *packet,
                     struct hca_cause *why)
{
    mad->av = *packet->av;
    mad->packet = *packet;
    mad->packet.av = &mad->av;
    mad->packet.payload = (struct buffer){ .bytes = mad->bytes };
    return dma_copy(actor, &mad->packet.payload, &packet->payload, HCA_MAD_BYTES, NULL, why) == COPIED;
}

void firmware_send_later(struct hca_actor *actor, struct packet *packet, int64_t delay_ns)
{
    packet->traits |= PACKET_UNSENT;
    inflight_schedule(actor, packet, delay_ns, true, IGNORED_CAUSE);
}

void firmware_transmit(struct hca_actor *actor, struct packet *packet)
{
    packet->traits &= (uint8_t)~PACKET_UNSENT;
    if (get(packet->payload.bytes, MAD_METHOD) == METHOD_TRAP)
        trap_transmit(actor, packet);
    else
        wire_send(actor, packet, IGNORED_CAUSE);
}

/* `directed_ns` is the latency of the directed part of the request's way, which is charged here for both directions. */
static void respond(struct hca_actor *actor, struct port *port, struct mad_packet *mad, int64_t directed_ns)
{
    struct packet request = mad->packet;
    struct hca_av back = { .dlid = request.slid, .sl = mad->av.sl, .src_path_bits = (uint8_t)mad->av.dlid };
    if (mad->av.is_global) {
        back.is_global = true;
        back.hop_limit = UINT8_MAX;
        put(back.dgid, FIELD(0, 64), request.source->info.settings.gid_prefix);
        put(back.dgid, FIELD(64, 64), request.source->info.guid);
    }
    put(mad->bytes, MAD_METHOD, METHOD_GET_RESPONSE);
    put(mad->bytes, SMP_IS_RETURNING, get(mad->bytes, MAD_CLASS) == CLASS_DIRECTED);
    mad_address(actor, mad, port, &back);
    mad->packet.dest_qp = request.src_qp;
    mad->packet.pkey = request.pkey | 0x8000;
    if (in_virtual_time(actor))
        firmware_send_later(actor, &mad->packet, path_timing(actor, port, back.dlid).latency_ns + 2 * directed_ns);
    else
        firmware_transmit(actor, &mad->packet);
}

/* A performance MAD with a wrong key is left to QP1, which counts the violation. */
static bool is_for_firmware(const struct hca_actor *actor, const struct port *port, const struct mad_packet *mad)
{
    const struct packet *packet = &mad->packet;
    uint64_t method = get(mad->bytes, MAD_METHOD);
    if (get(mad->bytes, MAD_BASE_VERSION) != 1 || method & 0x80 || method == METHOD_TRAP ||
        (packet->transport == HCA_QPT_SMI) != (packet->dest_qp == HCA_QPT_SMI))
        return false;
    if (packet->dest_qp == HCA_QPT_SMI)
        return is_smp(mad->bytes) && get(mad->bytes, MAD_ATTRIBUTE) != ATTRIBUTE_SM_INFO;
    return get(mad->bytes, MAD_CLASS) == CLASS_PERFORMANCE && packet->qkey == GSI_QKEY &&
           port_find_pkey(actor, port, packet->pkey, &(uint32_t){ 0 });
}

static void consume(struct hca_actor *actor, struct port *entry, struct mad_packet *mad, int64_t directed_ns)
{
    struct port *port = end_port(actor, entry);
    if (!is_for_firmware(actor, port, mad)) {
        if (!actor->awaited || !catch_awaited_mad(actor, port, mad))
            deliver_to_port(actor, port, &mad->packet, IGNORED_CAUSE);
        return;
    }
    TRACE(actor, arrival, actor, &mad->packet, port_node(actor, entry), mad->packet.dest_qp);
    uint64_t method = get(mad->bytes, MAD_METHOD);
    struct query query = { .actor = actor,
                           .node = port_node(actor, entry),
                           .entry = entry,
                           .is_set = method != METHOD_GET,
                           .modifier = (uint32_t)get(mad->bytes, MAD_MODIFIER),
                           .data = mad->bytes + MAD_DATA };
    if (is_smp(mad->bytes) && !m_key_admits(&query, get(mad->bytes, SMP_M_KEY)))
        return;
    if (method == METHOD_REPRESS) {
        trap_repress(actor, port, get(mad->bytes, MAD_TID));
        return;
    }
    uint16_t attribute = (uint16_t)get(mad->bytes, MAD_ATTRIBUTE);
    put(mad->bytes, MAD_STATUS,
        get(mad->bytes, MAD_CLASS_VERSION) != 1        ? STATUS_BAD_VERSION
        : method != METHOD_GET && method != METHOD_SET ? STATUS_BAD_METHOD
        : is_smp(mad->bytes)                           ? sma_answer(&query, attribute)
                                                       : pma_answer(&query, attribute));
    respond(actor, port, mad, directed_ns);
}

/* Whether a directed-route SMP has its directed part before it. */
static bool is_at_start(const uint8_t *smp)
{
    return get(smp, SMP_HOP_POINTER) == (get(smp, SMP_IS_RETURNING) ? get(smp, SMP_HOP_COUNT) + 1 : 0);
}

/* Take the directed part of the route, from `port`, and then the LID-routed part after it if there is one. */
static void follow_route(struct hca_actor *actor, struct port *port, struct mad_packet *mad)
{
    uint8_t *smp = mad->bytes;
    uint32_t hops = (uint32_t)get(smp, SMP_HOP_COUNT);
    bool is_returning = get(smp, SMP_IS_RETURNING);
    int64_t latency_ns = 0;
    if (hops >= MAX_HOPS || !is_at_start(smp))
        return;
    mad->packet.slid = mad->av.dlid = HCA_PERMISSIVE_LID;
    mad->av.is_global = false;
    for (uint32_t hop = 1; hop <= hops; hop++) {
        struct node *node = port_node(actor, port);
        uint8_t exit = is_returning ? smp[SMP_RETURN_PATH + hops + 1 - hop] : smp[SMP_INITIAL_PATH + hop];
        bool may_leave =
            node->config.is_switch ? exit && exit <= node->config.num_ports : hop == 1 && exit == port->number;
        if (!may_leave || !(port = wire_cross(actor, &node->ports[exit], &mad->packet)))
            return;
        if (!is_returning)
            smp[SMP_RETURN_PATH + hop] = port->number;
        latency_ns += port->latency_ns;
    }
    put(smp, SMP_HOP_POINTER, is_returning ? 0 : hops + 1);

    mad->av.dlid = (uint16_t)get(smp, is_returning ? SMP_DR_SLID : SMP_DR_DLID);
    if (mad->av.dlid == HCA_PERMISSIVE_LID) {
        consume(actor, port, mad, latency_ns);
    } else if (port_node(actor, port)->config.is_switch || !hops) {
        mad->packet.slid = end_port(actor, port)->info.settings.lid;
        wire_route(actor, end_port(actor, port), &mad->packet, IGNORED_CAUSE);
    }
}

bool smp_send(struct hca_actor *actor, const struct packet *packet, struct hca_cause *why)
{
    struct mad_packet mad;
    if (!mad_read(actor, &mad, packet, why))
        return false;
    field_t first_lid = get(mad.bytes, SMP_IS_RETURNING) ? SMP_DR_DLID : SMP_DR_SLID;
    if (get(mad.bytes, MAD_CLASS) != CLASS_DIRECTED || get(mad.bytes, first_lid) != HCA_PERMISSIVE_LID)
        return wire_route(actor, packet->source, &mad.packet, why);
    follow_route(actor, outer_port(actor, packet->source), &mad);
    return true;
}

bool management_receive(struct hca_actor *actor, struct port *entry, const struct packet *packet, struct hca_cause *why)
{
    struct mad_packet mad;
    if (!mad_read(actor, &mad, packet, why))
        return false;
    if (packet->transport == HCA_QPT_SMI && get(mad.bytes, MAD_CLASS) == CLASS_DIRECTED && is_at_start(mad.bytes))
        follow_route(actor, entry, &mad);
    else
        consume(actor, entry, &mad, 0);
    return true;
}
