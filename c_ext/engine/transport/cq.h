/*
 * Completion queues. A CQ is an MPSC queue of CQEs: cq.c puts them in and raises events, and poll.c takes them out.
 *
 * A CQE only names a WQE. The poller, in the owner's process, looks up the rest. So a flush need not wait for a stopped
 * sender that is half way through a delivery: the poller drops that sender's CQE if it ever comes.
 */
#pragma once
#include "firmware/node.h"
#include "platform/mpsc_queue.h"

#define CQE_DATA_BYTES 20
#define CQ_RNR_WAITERS 8

enum cqe_kind {
    CQE_SEND,
    CQE_RECV, /* index: the position in the QP's receive queue */
    CQE_SRQ,  /* index: the WQE slot */
};

enum cqe_trait {
    CQE_HAS_DETAILS = 1 << 0, /* the queue entry's trailer begins with a struct cqe_details */
    CQE_STAGED = 1 << 1,      /* scatter to CQE: the message is in `data` if it fits there, or else in the trailer */
    CQE_QUIESCES = 1 << 2,    /* the poller must call hca_quiesce: it frees memory that a copy may still touch */
    CQE_SOLICITED = 1 << 3,
    CQE_XRC = 1 << 4,    /* outlives its QP, which may be another process's */
    CQE_REPOST = 1 << 5, /* not a completion: `data` has the claim_mark() of an SRQ WQE to repost */
};

struct cqe {
    uint32_t qp_index;
    uint32_t serial; /* of the QP context */
    uint32_t index;
    uint32_t byte_len;
    uint32_t imm_data;
    uint32_t srq_number : 24;
    uint32_t traits : 8;
    uint8_t kind;
    uint8_t status;
    uint8_t opcode;
    uint8_t flags;
    unsigned char data[CQE_DATA_BYTES];
};

/* The fields that most CQEs do not need. */
struct cqe_details {
    OWN_LINE int64_t timestamp_ns;
    struct datagram_source source;
    struct hca_cause cause;
};

struct channel { /* a completion channel */
    _Atomic hca_ref cqs;
    uint32_t id;
    _Atomic uint64_t events;  /* counts them, to order the events of its CQs */
    _Atomic uint64_t signals; /* attempts to signal its descriptor */
};

/* See audit_cq.c. */
struct cq_audit {
    _Atomic int64_t headroom;  /* requests that may be posted before they are counted again */
    _Atomic uint64_t sleeper;  /* a thread that slept while the CQ held completions, until the next poll */
    _Atomic hca_ref queues[2]; /* lists of the QPs that send, and that receive, on it */
    uint64_t wqe_capacity;     /* the WQEs that those queues can hold */
    uint64_t work;             /* spent on counting, which has a budget */
    uint32_t sent_when_armed;  /* CQEs queued before it was last armed */
    uint32_t sleeper_callsite;
    uint32_t slept_on;     /* completions that it held then */
    bool is_sleep_checked; /* only the first sleep is */
    bool has_ack;          /* the program has acknowledged an event */
};

struct cq {
    struct mpsc_queue queue;

    OWN_LINE struct hca_cq_attr attr;
    hca_ref node;
    _Atomic hca_ref next_on_channel;
    _Atomic bool overrun;
    _Atomic bool watched;   /* see hca_cq_watch */
    bool was_watched;       /* ever */
    _Atomic bool has_stale; /* a QP was reset or destroyed since the last hca_cq_clean */

    OWN_LINE _Atomic uint64_t notification; /* see cq.c */
    _Atomic uint64_t oldest_event;          /* channel.events at the time of its oldest unread event */
    _Atomic uint32_t events_taken;

    /* Written only by the process that owns the CQ. */
    OWN_LINE _Atomic uint32_t lock;
    _Atomic uint32_t backlog_count;
    hca_ref backlog_head, backlog_tail; /* completions that hca_cq_clean took off the queue; see poll.c */
    _Atomic bool has_rnr_waiters;
    _Atomic uint32_t rnr_waiters[CQ_RNR_WAITERS]; /* indexes of QPs that a poll may retry ahead of the RNR timer */
    struct cq_audit audit;
};

/* A CQE in the making. Begin it, fill `cqe` and as much of `details` and `data` as was asked for, and push it. */
struct completion {
    struct cqe cqe;
    struct cqe_details *details;
    unsigned char *data;
    struct cq *cq;
    struct mpsc_reservation reservation;
};

/* Both are false if the CQ has overrun. cq_begin reads the traits and byte_len. */
bool cq_begin(struct hca_actor *actor, struct cq *cq, struct completion *completion);
bool cq_push(struct hca_actor *actor, struct completion *completion);

static inline uint32_t cqe_staged_bytes(const struct cqe *cqe)
{
    return cqe->traits & CQE_STAGED ? cqe->byte_len : 0;
}

static inline unsigned char *cqe_staged_data(struct cqe *cqe, void *trailer)
{
    if (cqe_staged_bytes(cqe) <= CQE_DATA_BYTES)
        return cqe->data;
    return (unsigned char *)trailer + (cqe->traits & CQE_HAS_DETAILS ? sizeof(struct cqe_details) : 0);
}

/* Raise and signal the event for a completion whose sender died before it could. */
void cq_notify_for_dead(struct hca_actor *actor, struct thread_slot *dead);

uint32_t cq_events_unread(struct cq *cq);
bool cq_is_armed(struct cq *cq);                         /* for any completion */
void cq_free_entries(struct hca_actor *actor, void *cq); /* the finisher of a destroyed CQ */
