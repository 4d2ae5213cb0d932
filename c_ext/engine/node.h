/* HCAs and switches, and their ports. */
#pragma once
#include "arena.h"

#define DEFAULT_GID_PREFIX UINT64_C(0xfe80000000000000)
#define NO_EXIT 255

struct port {
    OWN_LINE struct hca_port_info info;
    hca_ref node;
    hca_ref peer; /* the port at the other end of the cable */
    hca_ref pkeys;
    uint8_t number;
};

struct port_set {
    uint64_t words[4];
};

struct node {
    struct hca_node_config config;

    /* An HCA's. */
    struct table qps;
    struct table srqs;
    struct table mpt;
    struct table mtt;
    struct table iommu;
    hca_ref mtt_blocks; /* the root of the buddy tree */
    _Atomic hca_ref attachments;
    _Atomic uint64_t invalidations; /* of keys: each empties every actor's cache of this device's translations */

    /* A switch's. */
    hca_ref routes; /* a port for each unicast LID, stored inverted so that zeroed memory routes nowhere */
    struct table multicast_routes;

    OWN_LINE _Atomic uint32_t atomic_turn; /* makes the device's atomics atomic among themselves */
    struct port ports[];
};

static inline uint32_t mtu_bytes(uint32_t code)
{
    return 128u << code;
}

static inline struct node *port_node(const struct hca_actor *actor, const struct port *port)
{
    return at(actor, port->node);
}

static inline uint16_t port_pkey(const struct hca_actor *actor, const struct port *port, uint32_t index)
{
    return ((const uint16_t *)at(actor, port->pkeys))[index];
}

static inline uint16_t port_path_bits(const struct port *port)
{
    return (uint16_t)((1u << port->info.settings.lmc) - 1);
}

static inline bool port_owns_lid(const struct port *port, uint16_t lid)
{
    return lid && (lid & ~port_path_bits(port)) == port->info.settings.lid;
}

/* Two keys match if they name one valid partition and at least one of them is a full member. */
static inline bool pkeys_match(uint16_t a, uint16_t b)
{
    return a & 0x7fff && !((a ^ b) & 0x7fff) && (a | b) & 0x8000;
}

static inline uint8_t switch_route(const struct hca_actor *actor, const struct node *node, uint16_t lid)
{
    return node->routes && lid < HCA_FIRST_MULTICAST_LID ? (uint8_t)~((uint8_t *)at(actor, node->routes))[lid]
                                                         : NO_EXIT;
}

void raise_event(struct hca_actor *actor, const struct node *node, enum hca_event event, uint32_t object,
                 uint64_t cookie, const struct hca_cause *cause);
