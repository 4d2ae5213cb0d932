/* Management datagrams as the firmware sees them. Layouts are those of chapters 13, 14 and 16 of the specification. */
#pragma once
#include "transport/qp.h"

/* A field is its offset and width in bits, most significant first, as the specification lists them. */
typedef uint32_t field_t;
#define FIELD(offset, width) ((offset) << 8 | (width))

static inline uint64_t field_max(field_t field)
{
    return UINT64_MAX >> (64 - (field & 0xff));
}

/* No field straddles more than eight bytes. */
static inline uint64_t get(const uint8_t *data, field_t field)
{
    uint32_t offset = field >> 8, end = offset + (field & 0xff);
    uint64_t value = 0;
    for (uint32_t byte = offset / 8; byte * 8 < end; byte++)
        value = value << 8 | data[byte];
    return value >> -end % 8 & field_max(field);
}

static inline void put(uint8_t *data, field_t field, uint64_t value)
{
    uint32_t offset = field >> 8, end = offset + (field & 0xff);
    uint64_t mask = field_max(field) << -end % 8;
    value = value << -end % 8 & mask;
    for (uint32_t byte = (end - 1) / 8; mask; byte--, mask >>= 8, value >>= 8)
        data[byte] = (uint8_t)((data[byte] & ~mask) | value);
}

enum {
    MAD_BASE_VERSION = FIELD(0, 8),
    MAD_CLASS = FIELD(8, 8),
    MAD_CLASS_VERSION = FIELD(16, 8),
    MAD_METHOD = FIELD(24, 8),
    MAD_STATUS = FIELD(33, 15),
    MAD_TID = FIELD(64, 64),
    MAD_TID_HIGH = FIELD(64, 32),
    MAD_ATTRIBUTE = FIELD(128, 16),
    MAD_MODIFIER = FIELD(160, 32),
    SMP_IS_RETURNING = FIELD(32, 1),
    SMP_HOP_POINTER = FIELD(48, 8),
    SMP_HOP_COUNT = FIELD(56, 8),
    SMP_M_KEY = FIELD(192, 64),
    SMP_DR_SLID = FIELD(256, 16),
    SMP_DR_DLID = FIELD(272, 16),
};

/* Offsets in bytes. */
enum { MAD_DATA = 64, SMP_INITIAL_PATH = 128, SMP_RETURN_PATH = 192 };

enum { CLASS_SUBNET = 0x01, CLASS_PERFORMANCE = 0x04, CLASS_DIRECTED = 0x81 };
enum { METHOD_GET = 0x01, METHOD_SET = 0x02, METHOD_TRAP = 0x05, METHOD_REPRESS = 0x07, METHOD_GET_RESPONSE = 0x81 };
enum { ATTRIBUTE_SM_INFO = 0x20 }; /* the one that firmware leaves to software */

enum mad_status {
    STATUS_OK = 0,
    STATUS_BAD_VERSION = 0x04,
    STATUS_BAD_METHOD = 0x08,
    STATUS_BAD_ATTRIBUTE = 0x0c, /* or not with this method */
    STATUS_BAD_VALUE = 0x1c,
};

enum { WIDTH_1X = 1, WIDTH_4X = 2, WIDTH_8X = 4, WIDTH_12X = 8 };
enum { SPEED_QDR = 4, SPEED_FDR10 = 8 };
enum { NODE_CA = 1, NODE_SWITCH, NODE_ROUTER };

/* Traps, SL mapping, a system image GUID, extended speeds, a second mask, and a trap when this one changes. */
#define COMMON_CAPABILITIES 0x0040c848u
/* Path migration, a CM and client reregistration. */
#define HCA_CAPABILITIES 0x02010020u

/* A Get or Set, at the node that it has reached. The response overwrites `data`. */
struct query {
    struct hca_actor *actor;
    struct node *node;
    struct port *entry; /* the port that it came in by */
    bool is_set;
    bool hides_m_key; /* it lacked the M_Key, so PortInfo shows that as 0 */
    uint32_t modifier;
    uint8_t *data;
};

static inline bool is_mad(const struct packet *packet)
{
    return packet->length == HCA_MAD_BYTES && is_datagram(packet->transport);
}

static inline bool is_smp(const uint8_t *bytes)
{
    return get(bytes, MAD_CLASS) == CLASS_SUBNET || get(bytes, MAD_CLASS) == CLASS_DIRECTED;
}

static inline uint8_t node_type(const struct node *node)
{
    return node->config.is_switch ? NODE_SWITCH : node->config.is_router ? NODE_ROUTER : NODE_CA;
}

/* management.c: these two are false, with *why, if the MAD's bytes could not be read. */
bool smp_send(struct hca_actor *actor, const struct packet *packet, struct hca_cause *why);
bool management_receive(struct hca_actor *actor, struct port *entry, const struct packet *packet,
                        struct hca_cause *why);

/* A MAD with its own addresses and bytes. It points into itself, so it is never copied. */
struct mad_packet {
    struct packet packet;
    struct hca_av av;
    uint8_t bytes[HCA_MAD_BYTES];
};

/* Address the MAD in mad->bytes as coming from the port's firmware, to the QP that its class uses. */
void mad_address(struct hca_actor *actor, struct mad_packet *mad, struct port *from, const struct hca_av *av);
void firmware_send_later(struct hca_actor *actor, struct packet *packet, int64_t delay_ns);
void firmware_transmit(struct hca_actor *actor, struct packet *packet);

/* mad_gate.c: true if it is the answer that this actor is waiting for. */
bool catch_awaited_mad(struct hca_actor *actor, const struct port *port, const struct mad_packet *arrival);

/* trap.c */
void trap_link_change(struct hca_actor *actor, struct node *node);
void trap_transmit(struct hca_actor *actor, struct packet *trap);
void trap_repress(struct hca_actor *actor, struct port *port, uint64_t tid);

/* sma.c, port_info.c and pma.c */
enum mad_status sma_answer(struct query *query, uint16_t attribute);
enum mad_status pma_answer(struct query *query, uint16_t attribute);
enum mad_status port_info(struct query *query);

/* False if the request must go unanswered. */
bool m_key_admits(struct query *query, uint64_t m_key);

/* The port that a modifier names. An HCA takes 0 for the port of arrival. NULL if there is none. */
static inline struct port *named_port(const struct query *query, uint32_t number)
{
    if (number > query->node->config.num_ports)
        return NULL;
    return number || query->node->config.is_switch ? &query->node->ports[number] : query->entry;
}
