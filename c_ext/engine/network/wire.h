/*
 * Packets and their way across the fabric.
 *
 * A struct packet is a "run": consecutive packets of one message, which both ends handle in one step. It does not
 * contain the payload. It points to the sender's buffer, and the receiver copies straight from there.
 */
#pragma once
#include "memory/memory.h"
#include "platform/timer.h"

#define PSN_MASK 0xffffffu
#define MAX_RUN_BYTES (4u << 20)

enum packet_trait {
    PACKET_FIRST = 1 << 0,
    PACKET_LAST = 1 << 1,
    PACKET_SOLICITED = 1 << 2,
    PACKET_IMMEDIATE = 1 << 3,
    PACKET_INVALIDATE = 1 << 4,
    PACKET_MIGRATED = 1 << 5,   /* the BTH's MigReq bit */
    PACKET_FAILS_RECV = 1 << 6, /* not on the wire: its receive is to fail, with `syndrome` and `why` */
    PACKET_UNSENT = 1 << 7,     /* not on the wire: an in-flight MAD that the firmware has yet to send */
};

/* Not on the wire: the requester that a packet is from or for, so that it can be told why the packet was lost. */
struct origin {
    hca_ref node;
    uint32_t qp_index;
    uint32_t serial;
    uint32_t number; /* of the packet, in the trace */
};

struct packet {
    uint8_t kind;      /* enum hca_packet_kind */
    uint8_t traits;    /* enum packet_trait */
    uint8_t transport; /* the type of the sending QP */
    uint8_t syndrome;  /* RNR_NAK: the timer code; FATAL_NAK: the status that the request ends with */
    bool is_retry;     /* not on the wire */
    uint16_t slid;
    uint16_t pkey;
    uint16_t mtu;
    uint16_t reads_open; /* not on the wire: READs and atomics that the requester has in flight */
    uint32_t dest_qp;
    uint32_t src_qp;
    uint32_t psn;
    uint32_t count;  /* of PSNs that it takes */
    uint32_t length; /* of the payload */
    uint32_t imm_data;
    union {
        uint32_t qkey;
        uint32_t srq_number;
    };
    struct hca_sge remote; /* the whole range that an RDMA or atomic names; for a SEND only its length */
    uint64_t compare_add;  /* ATOMIC_ACK: the old value */
    uint64_t swap;
    struct origin origin;
    struct port *source;
    const struct hca_av *av;
    const struct hca_cause *why; /* not on the wire: the reason for a NAK, or for acknowledging a duplicate */
    struct buffer payload;
};

static inline bool is_response(const struct packet *packet)
{
    return packet->kind >= HCA_PACKET_READ_RESPONSE;
}

/* How far `psn` is ahead of `reference`, in a space that wraps. */
static inline int32_t psn_distance(uint32_t psn, uint32_t reference)
{
    return (int32_t)((psn - reference) << 8) >> 8;
}

static inline uint32_t packets_in(uint64_t bytes, uint32_t mtu)
{
    return bytes <= mtu ? 1 : (uint32_t)((bytes + mtu - 1) / mtu);
}

/* What must see each packet by itself. The first two are flags, and each fault rule adds SPLIT_FOR_RULE. */
enum split_reason { SPLIT_FOR_STEPPING = 1, SPLIT_FOR_IMPAIRMENT = 2, SPLIT_FOR_RULE = 4 };

static inline uint32_t run_limit(const struct hca_actor *actor, uint32_t mtu)
{
    return actor->fabric->split_reasons ? mtu : MAX_RUN_BYTES;
}

/* The run without its first `count` packets, which must not be all of them. */
static inline struct packet packet_tail(const struct packet *packet, uint32_t count)
{
    struct packet tail = *packet;
    tail.traits &= (uint8_t)~PACKET_FIRST;
    tail.psn = (tail.psn + count) & PSN_MASK;
    tail.count -= count;
    tail.length -= count * tail.mtu;
    tail.payload.offset += count * tail.mtu;
    return tail;
}

/*
 * False, with *why, if the payload could not be read, or if a rule fails the request with why->status. The receiver is
 * then as if nothing had come.
 */
bool wire_send(struct hca_actor *actor, const struct packet *packet, struct hca_cause *why);

/* The stages of wire_send: fault rules from `first_id` on (see hca_held_resume), impairment, and wire_deliver. */
bool rules_apply(struct hca_actor *actor, const struct packet *packet, uint32_t first_id, bool agreed,
                 struct hca_cause *why);
bool wire_impair(struct hca_actor *actor, const struct packet *packet, struct hca_cause *why);
int64_t response_latency(struct hca_actor *actor, const struct packet *packet);

/* NULL if the QP has been reset or destroyed since. packet_drop records a loss there, to explain its retries. */
struct qp *origin_qp(struct hca_actor *actor, const struct origin *origin);
void packet_drop(struct hca_actor *actor, const struct packet *packet, struct hca_cause cause);
#define DROP(node, qpn, code, ...) (packet_drop(actor, packet, CAUSE((node)->config.id, qpn, code, __VA_ARGS__)), true)

bool wire_deliver(struct hca_actor *actor, const struct packet *packet, struct hca_cause *why);

/* Parts of wire_deliver, for management packets. wire_cross gives the port at the far end, or NULL for a loss. */
bool wire_route(struct hca_actor *actor, struct port *from, const struct packet *packet, struct hca_cause *why);
struct port *wire_cross(struct hca_actor *actor, struct port *exit, const struct packet *packet);
bool deliver_to_port(struct hca_actor *actor, struct port *port, const struct packet *packet, struct hca_cause *why);

/* link.c */
struct hca_path path_follow(const struct hca_actor *actor, struct port *from, uint16_t dlid);

/* Only the rate and latency, and the latency includes the fabric's own. */
static inline struct hca_path path_timing(const struct hca_actor *actor, struct port *from, uint16_t dlid)
{
    struct hca_path path = { .rate_mbps = from->info.rate_mbps };
    if (unlikely(actor->fabric->timing_depends_on_path) && in_virtual_time(actor))
        path = path_follow(actor, from, dlid);
    path.latency_ns += actor->fabric->latency_ns;
    return path;
}

/* inflight.c: keep a packet to deliver later, with a copy of its payload if `snapshot`. */
bool inflight_schedule(struct hca_actor *actor, const struct packet *packet, int64_t delay_ns, bool snapshot,
                       struct hca_cause *why);
bool inflight_create(struct hca_actor *actor, const struct packet *packet, bool snapshot, hca_ref *made,
                     struct hca_cause *why);
struct packet *inflight_unpack(struct hca_actor *actor, struct timer *timer);
void inflight_deliver(struct hca_actor *actor, struct timer *timer);
