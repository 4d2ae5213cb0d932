/* The layer between the link and the transport: GIDs, and the GRH or IP header that carries them. */
#pragma once
#include "transport/qp.h"
#include <endian.h>
#include <hca/ethernet.h>

#define ETHERNET_CAPABILITIES 0x04010000 /* a CM, and GIDs that are IP addresses */

static inline uint64_t gid_half(const uint8_t *gid, int half)
{
    uint64_t value;
    memcpy(&value, gid + half * sizeof(value), sizeof(value));
    return be64toh(value);
}

void packet_sgid(const struct hca_actor *actor, const struct packet *packet, uint8_t *sgid);

/* ethernet.c. The port's checks on a frame for its MAC address, and then deliver_to_port. */
bool ethernet_receive(struct hca_actor *actor, struct port *port, const struct packet *packet, struct hca_cause *why);
const uint8_t *ethernet_sgid(const struct hca_actor *actor, const struct packet *packet);

/* Whether the packet is from the address that the QP is connected to. If not, it has been dropped. */
bool ethernet_is_peer(const struct qp_view *view, const struct packet *packet);
