/* A thread slot, in the arena, says what a thread is doing, so others can wait for it, or clean up if it dies. */
#pragma once
#include "spans.h"

#define SUPERVISOR_THREAD_SLOT 1
#define SIGNAL_CANCELLED UINT64_MAX /* the one value that an eventfd refuses */
#define PORTS_PER_TRAFFIC_BLOCK 4096
#define TRAFFIC_BLOCKS (HCA_MAX_PORTS / PORTS_PER_TRAFFIC_BLOCK)

/* A receive WQE that a sender has taken for a message. */
struct claim {
    uint32_t srq_number;
    uint32_t srq_serial; /* 0 for the QP's own queue. An XRC SRQ can be destroyed under a claim. */
    uint32_t index;      /* its position in the QP's receive queue, or its WQE slot in the SRQ */
};

struct datagram_source {
    uint32_t src_qp;
    uint16_t slid, pkey_index;
    uint8_t sl, dlid_path_bits;
};

/* What a datagram's receive completion will say. */
struct receipt {
    uint32_t byte_len;
    uint32_t imm_data;
    struct datagram_source source;
    uint8_t flags;
    uint8_t status;
    bool is_solicited;
    struct hca_cause cause;
};

/* A datagram that is in its buffer, described so that another thread can complete it. See datagram.c. */
struct delivery {
    uint32_t position; /* of the receive, in its queue */
    hca_ref ring;      /* the sender's producer_ring of the CQ, which has the CQE once its count is past `sent` */
    uint32_t sent;
    struct receipt receipt;
};

struct thread_slot {
    OWN_LINE _Atomic uint32_t space; /* 0 while the thread slot is free */
    uint32_t slot_generation;        /* counts the threads that have had this thread slot */
    int32_t pid, tid;
    _Atomic uint64_t entered; /* fabric.epoch when the thread entered the engine; 0 while it is outside */
    hca_ref visiting_node;    /* the node and QP whose responder it is running */
    uint32_t visiting_qp;
    _Atomic uint32_t delivering_to; /* a space; see audit_delivering() */
    struct claim datagram_claim;    /* from an SRQ, until its CQE is queued */
    bool has_datagram_claim;
    struct delivery delivery;
    bool completing_solicited; /* whether the CQE for completing_cq is solicited */
    hca_ref completing_cq;     /* a CQ with a channel, from before its CQE is queued until any event is signalled */

    _Atomic hca_ref signalling;    /* the completion channel whose eventfd it is writing */
    _Atomic uint64_t signal_value; /* what it writes. Another thread cancels the write by storing SIGNAL_CANCELLED */

    _Atomic uint32_t copies;         /* a sequence count, which is odd during a copy */
    _Atomic uint32_t copy_spaces[2]; /* that copy's target and source */
    _Atomic bool copies_by_call;     /* it uses a system call, and not plain stores */
    _Atomic bool revoked;            /* another thread has cancelled it; see copy.c */
    struct iovec vector[MAX_IOVECS]; /* the call's argument, kept here so that another thread can make it invalid */

    _Atomic hca_ref traffic[TRAFFIC_BLOCKS]; /* this thread's share of the port counters; see counters.h */
    /* The supervisor's note of when it found the thread asleep in the engine, and of fabric.top then. See arena.c. */
    struct stall {
        uint64_t entered, sleeps, top;
    } stall;
};
