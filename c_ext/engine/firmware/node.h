/* HCAs and switches, and their ports. */
#pragma once
#include "platform/arena.h"
#include <hca/firmware.h>

#define DEFAULT_GID_PREFIX UINT64_C(0xfe80000000000000)
#define NO_EXIT 255 /* in a forwarding table: no port */
#define MAX_HOPS 64
#define MULTICAST_LIDS (HCA_PERMISSIVE_LID - HCA_FIRST_MULTICAST_LID)
#define PORTS_PER_MASK 16

/* Width and speed codes are single bits, so these are sets of them. */
struct link_modes {
    uint8_t widths;
    uint16_t speeds;
};

struct port {
    OWN_LINE struct hca_port_info info;
    hca_ref node;
    hca_ref peer; /* the port at the other end of the cable */
    hca_ref pkeys;
    uint32_t index; /* among all the fabric's ports */
    uint8_t number;
    bool is_embedded;         /* it belongs to the HCA inside a switch, and its peer is that switch's port 0 */
    uint8_t next_switch_link; /* see node.first_switch_link */
    _Atomic bool is_plugged;
    _Atomic bool is_disabled;
    struct link_modes supported, enabled;
    int64_t latency_ns;

    /* A RoCE port's. */
    hca_ref gids;
    uint16_t max_payload;
};

/* What only management looks at. It is all zeroes to begin with, and so costs no memory until then. */
struct port_records {
    _Atomic uint64_t errors[HCA_COUNTERS];
    uint64_t cleared_at[HCA_COUNTERS];
    uint8_t port_info[HCA_SMP_DATA_BYTES]; /* the fields that are kept just as an SM set them */
    uint8_t vl_arbitration[2][16];
    _Atomic uint64_t trap; /* the TID of the trap that awaits its TrapRepress */
    uint8_t sl_to_vl[][8]; /* by input port */
};

struct port_set {
    uint16_t masks[256 / PORTS_PER_MASK];
};

struct node {
    struct hca_node_config config;
    hca_ref records; /* a port_records for each port */

    /* An HCA's. */
    struct table qps;
    struct table srqs;
    struct table mpt;
    struct table mtt;
    struct table iommu;
    hca_ref mtt_blocks;             /* the root of the buddy tree */
    _Atomic hca_ref attachments;    /* of QPs to multicast groups */
    _Atomic uint64_t invalidations; /* of keys: each empties every actor's cache of this device's translations */

    /* A switch's. */
    hca_ref routes;            /* a port for each unicast LID, stored inverted so that zeroed memory routes nowhere */
    hca_ref multicast_routes;  /* a port_set for each multicast LID */
    uint16_t top_lid;          /* LinearFDBTop */
    uint8_t first_switch_link; /* begins a list of the ports that lead to other switches */
    uint32_t routing_index;    /* scratch space for hca_route() */
    _Atomic bool port_state_changed;
    uint8_t switch_info[HCA_SMP_DATA_BYTES]; /* the fields that are kept just as an SM set them */

    OWN_LINE _Atomic uint32_t atomic_lock; /* makes the device's atomics atomic among themselves */
    struct port ports[];
};

static inline uint32_t mtu_bytes(uint32_t code)
{
    return 128u << code;
}

static inline struct node *node_at(const struct hca_actor *actor, hca_ref ref)
{
    return at(actor, ref);
}

static inline struct node *port_node(const struct hca_actor *actor, const struct port *port)
{
    return at(actor, port->node);
}

static inline struct port *port_at(const struct hca_actor *actor, hca_ref ref, uint8_t number)
{
    struct node *node = at(actor, ref);
    assert(number <= node->config.num_ports);
    return &node->ports[number];
}

/* The port that has the addresses: a switch has one for all its ports. */
static inline struct port *end_port(const struct hca_actor *actor, struct port *port)
{
    struct node *node = port_node(actor, port);
    return node->config.is_switch ? node->ports : port;
}

/* The port as the fabric sees it: the HCA inside a switch appears as that switch's port 0. */
static inline struct port *outer_port(const struct hca_actor *actor, struct port *port)
{
    return port->is_embedded ? at(actor, port->peer) : port;
}

static inline bool is_multicast(uint16_t lid)
{
    return lid >= HCA_FIRST_MULTICAST_LID && lid != HCA_PERMISSIVE_LID;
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

/* Two P_Keys match if they name one valid partition and at least one of them is a full member. */
static inline bool pkeys_match(uint16_t a, uint16_t b)
{
    return a & 0x7fff && !((a ^ b) & 0x7fff) && (a | b) & 0x8000;
}

/* The first entry of the port's table that matches. *index is left alone if there is none. */
static inline bool port_find_pkey(const struct hca_actor *actor, const struct port *port, uint16_t pkey,
                                  uint32_t *index)
{
    for (uint32_t i = 0; i < port_node(actor, port)->config.pkey_table_size; i++)
        if (pkeys_match(pkey, port_pkey(actor, port, i)))
            return *index = i, true;
    return false;
}

static inline uint8_t stored_route(const struct hca_actor *actor, const struct node *node, uint32_t lid)
{
    return (uint8_t)~((uint8_t *)at(actor, node->routes))[lid];
}

static inline uint8_t switch_route(const struct hca_actor *actor, const struct node *node, uint16_t lid)
{
    if (likely(lid <= node->top_lid))
        return stored_route(actor, node, lid);
    return lid == HCA_PERMISSIVE_LID ? 0 : NO_EXIT;
}

static inline struct port_set *multicast_route(const struct hca_actor *actor, const struct node *node, uint16_t mlid)
{
    return (struct port_set *)at(actor, node->multicast_routes) + (mlid - HCA_FIRST_MULTICAST_LID);
}

struct port_records *port_records(const struct hca_actor *actor, const struct port *port);
void port_announce(struct hca_actor *actor, struct port *port, enum hca_port_state state); /* trace and raise events */

/* link.c. port_set_supported sets the widths and speeds that a port supports. */
void port_set_supported(struct port *port, uint8_t width, uint16_t speed);

/* Bring the link into line with its cable and both its ports. `retrain` takes it down first. */
void link_train(struct hca_actor *actor, struct port *port, bool retrain);

void raise_event(struct hca_actor *actor, const struct node *node, enum hca_event event, uint32_t object,
                 uint64_t cookie, const struct hca_cause *cause);
