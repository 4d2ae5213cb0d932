/* What an Ethernet port has that an InfiniBand one has not: a GID table, and a limit on the length of a frame. */
#include "counters.h"
#include "network.h"

static struct hca_gid_entry *gid_table(const struct hca_actor *actor, const struct port *port)
{
    return at(actor, port->gids);
}

bool hca_ethernet_attach(struct hca_actor *actor, hca_ref node, uint8_t number, uint16_t eth_id, uint64_t guid)
{
    struct port *port = port_at(actor, node, number);
    port->info.settings.lid = eth_id;
    port->info.guid = guid;
    port->info.capabilities = ETHERNET_CAPABILITIES;
    port->gids = arena_alloc(actor, port_node(actor, port)->config.gid_table_size * sizeof(struct hca_gid_entry));
    return port->gids;
}

void hca_ethernet_set_mtu(struct hca_actor *actor, hca_ref node, uint8_t number, uint8_t active_mtu,
                          uint16_t max_payload)
{
    struct port *port = port_at(actor, node, number);
    port->info.active_mtu = active_mtu;
    port->max_payload = max_payload;
    hca_invalidate_routes(actor);
}

void hca_ethernet_set_gid(struct hca_actor *actor, hca_ref node, uint8_t number, uint32_t index,
                          const struct hca_gid_entry *entry)
{
    struct port *port = port_at(actor, node, number);
    assert(index < port_node(actor, port)->config.gid_table_size);
    gid_table(actor, port)[index] = *entry;
    hca_invalidate_routes(actor);
}

const uint8_t *ethernet_sgid(const struct hca_actor *actor, const struct packet *packet)
{
    return gid_table(actor, packet->source)[packet->av->sgid_index].gid;
}

static bool has_gid(const struct hca_actor *actor, const struct port *port, const struct hca_av *av)
{
    const struct hca_gid_entry *entries = gid_table(actor, port);
    for (uint32_t index = 0; index < port_node(actor, port)->config.gid_table_size; index++)
        if (entries[index].is_present && entries[index].network == av->network &&
            !memcmp(entries[index].gid, av->dgid, sizeof(av->dgid)))
            return true;
    return false;
}

static bool fits(struct hca_actor *actor, const struct port *port, const struct packet *packet)
{
    if (is_response(packet) && packet->kind != HCA_PACKET_READ_RESPONSE)
        return true;
    if (packet->mtu <= port->max_payload)
        return true;
    if (actor->path_recording) /* A longer message would not get through, so make the path too long to cache. */
        actor->path_recording->hops += PATH_CACHE_HOPS + 1;
    if (packet->length <= port->max_payload)
        return true;
    count_error(actor, port, port == packet->source ? HCA_COUNTER_XMIT_DISCARDS : HCA_COUNTER_RCV_ERRORS,
                packets_on_wire(packet));
    return !DROP(port_node(actor, port), packet->dest_qp, FRAME_TOO_LONG, port->number,
                 MIN(packet->length, packet->mtu), mtu_bytes(port->info.active_mtu));
}

bool ethernet_receive(struct hca_actor *actor, struct port *port, const struct packet *packet, struct hca_cause *why)
{
    const struct hca_av *av = packet->av;
    if (port != packet->source && !(fits(actor, packet->source, packet) && fits(actor, port, packet)))
        return true;
    if (!is_multicast(av->dlid) && !has_gid(actor, port, av))
        return DROP(port_node(actor, port), packet->dest_qp, NO_SUCH_GID, gid_half(av->dgid, 0), gid_half(av->dgid, 1),
                    port->number);
    return deliver_to_port(actor, port, packet, why);
}

bool ethernet_is_peer(const struct qp_view *view, const struct packet *packet)
{
    struct hca_actor *actor = view->actor;
    const struct hca_av *own = &view->ctx->attr.av;
    const uint8_t *sgid = ethernet_sgid(actor, packet);
    uint32_t number = view->qp->init.number;
    if (memcmp(sgid, own->dgid, sizeof(own->dgid)))
        return !DROP(view->node, number, WRONG_SGID, gid_half(sgid, 0), gid_half(sgid, 1), gid_half(own->dgid, 0),
                     gid_half(own->dgid, 1));
    if (packet->av->network != own->network)
        return !DROP(view->node, number, WRONG_ROCE_VERSION, own->network == HCA_NETWORK_ROCE_V1);
    return true;
}
