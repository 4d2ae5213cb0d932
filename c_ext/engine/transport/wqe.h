/* Work queue entries (WQEs), and the rings and shared receive queues that hold them. */
#pragma once
#include "memory/memory.h"

/* An array in the arena, addressed by a position that only grows. A WQE slot is an index into a ring of WQEs. */
struct ring {
    hca_ref entries;
    uint32_t stride;
    uint32_t mask;
};

struct send_wqe {
    uint64_t wr_id;
    uint64_t first_psn; /* The requester counts PSNs in 64 bits, and wraps them only on the wire. */
    int64_t posted_ns;  /* in virtual time */
    uint64_t length;
    uint32_t packets; /* PSNs that it takes */
    uint32_t imm_data;
    uint32_t remote_number; /* UD: the QP; XRC: the SRQ */
    uint8_t opcode;
    uint8_t flags;
    uint8_t num_sge;
    uint8_t status;    /* a local error, reported once the WQEs before it have completed */
    uint32_t callsite; /* These four are set only if it is audited; see audit_sends.c. */
    uint32_t arrivals; /* its process's count of arrivals when it was posted */
    uint32_t digest;   /* a hash of its buffer then */
    bool is_sampled;   /* the hash covers only HCA_AUDITED_BYTES at each end */
    union {
        struct {
            uint64_t addr;
            uint32_t rkey;
            uint64_t compare_add;
            uint64_t swap;
        } remote;
        struct {
            struct hca_av av;
            uint32_t qkey;
            uint16_t pkey_index;
        } datagram;
        struct binding binding;
    };
    struct hca_sge sges[]; /* or the inline data */
};

struct recv_wqe {
    uint64_t wr_id;
    _Atomic uint64_t claim; /* in an SRQ: SRQ_WQE_POSTED with its position, or a claim_mark() */
    uint64_t length;
    uint32_t num_sge;
    uint32_t next_free; /* in an SRQ */
    struct hca_sge sges[];
};

#define SRQ_WQE_POSTED (UINT64_C(1) << 32)
#define CLAIMER_SHIFT 33

/* A sender claims a receive WQE before filling it. The mark names the receiving QP context and the sender. */
static inline uint64_t claim_mark(uint32_t serial, uint32_t thread_slot, uint32_t slot_generation)
{
    return serial | ((uint64_t)slot_generation << 16 | thread_slot) << CLAIMER_SHIFT;
}

static inline bool is_claimed_by(const struct recv_wqe *wqe, uint32_t serial)
{
    return load(&wqe->claim) % (UINT64_C(1) << CLAIMER_SHIFT) == serial;
}

struct srq {
    struct hca_srq_attr attr;
    hca_ref node;
    uint32_t serial; /* unique in the fabric, unlike its number */
    struct ring wqes;
    struct ring posted_wqe_slots; /* in the order of posting */
    _Atomic uint32_t limit;       /* as in ibv_srq_attr; 0 while not armed */

    OWN_LINE _Atomic uint32_t posted;
    OWN_LINE _Atomic uint32_t next_unclaimed; /* a hint, which any sender moves past a claimed WQE */

    /* Written only by the process that owns the SRQ. */
    OWN_LINE _Atomic uint32_t lock;
    uint32_t in_use;
    uint32_t wqe_slots_touched; /* those from here on have never been used */
    uint32_t first_free;        /* the head of the free list, plus one */
    uint16_t last_refusal_code; /* enum hca_cause_code of the last refused post */
};

static inline void *ring_at(const struct hca_actor *actor, const struct ring *ring, uint32_t position)
{
    return (char *)at(actor, ring->entries) + (uint64_t)(position & ring->mask) * ring->stride;
}

static inline uint64_t total_length(const struct hca_sge *sges, uint32_t count)
{
    uint64_t length = 0;
    for (uint32_t i = 0; i < count; i++)
        length += sges[i].length;
    return length;
}

static inline uint32_t whole_lines(size_t bytes)
{
    return (uint32_t)((bytes + LINE - 1) / LINE * LINE);
}

static inline uint32_t recv_stride(uint32_t max_sge)
{
    return whole_lines(sizeof(struct recv_wqe) + max_sge * sizeof(struct hca_sge));
}

static inline struct buffer receive_buffer(const struct key_user *user, const struct recv_wqe *wqe)
{
    return (
        struct buffer){ .sges = wqe->sges, .num_sge = wqe->num_sge, .access = HCA_ACCESS_LOCAL_WRITE, .user = *user };
}

bool ring_create(struct hca_actor *actor, struct ring *ring, uint32_t count, uint32_t stride);
void ring_retire(struct hca_actor *actor, const struct ring *ring);

/* What a send opcode is like. The table is in opcodes.c. */
enum opcode_trait {
    OP_KNOWN = 1 << 0, /* so that no row in use is 0 */
    OP_ON_UC = 1 << 1, /* UC allows it. RC and XRC allow all */
    OP_ON_UD = 1 << 2,
    OP_RD_ATOMIC = 1 << 3, /* READ or atomic: needs its own response, and counts against max_rd_atomic */
    OP_ATOMIC = 1 << 4,
    OP_LOCAL = 1 << 5, /* sends nothing */
};

struct opcode {
    uint8_t traits;
    uint8_t packet_kind;
    uint8_t last_packet_traits; /* enum packet_trait */
    uint8_t wc_opcode;
};

extern const struct opcode opcodes[HCA_WR_REG_MR + 1];
