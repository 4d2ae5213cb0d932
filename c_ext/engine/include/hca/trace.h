/* The trace: records of what the engine does, in one order for all actors, kept until the supervisor reads them. */
#pragma once
#include "faults.h"

#define HCA_TRACE_PAYLOAD 4096

enum hca_record_kind {
    HCA_RECORD_SUPERVISOR, /* marks where one of Python's events falls in the order. a: its number */
    HCA_RECORD_LOST,       /* a: how many records are missing; b: 1 if `keep` dropped them, 0 if there was no room */
    HCA_RECORD_POSTED,     /* request */
    HCA_RECORD_REFUSED,    /* a: errno; request.queue; cause */
    HCA_RECORD_QUEUED,     /* completion; cause */
    HCA_RECORD_POLLED,     /* completion; cause */
    HCA_RECORD_ARMED,      /* completion.cq; a: whether for solicited completions only */
    HCA_RECORD_NOTIFIED,   /* completion.cq */
    HCA_RECORD_SENT,       /* packet, and the payload of a MAD */
    HCA_RECORD_CAPTURED,   /* one packet of the run that was just sent, and its payload */
    HCA_RECORD_DELIVERED,  /* packet */
    HCA_RECORD_DROPPED,    /* packet; cause */
    HCA_RECORD_RETRY,      /* a: PSN; b: enum hca_retry; cause, with the retries so far in `attempts` */
    HCA_RECORD_QP_STATE,   /* a: from; b: to; cause */
    HCA_RECORD_PORT_STATE, /* qp: the port; a: its state; b: its LID */
    HCA_RECORD_FAULT,      /* a: the rule's id; packet */
};

enum hca_retry { HCA_RETRY_TIMEOUT, HCA_RETRY_SEQUENCE, HCA_RETRY_RNR };
enum hca_queue { HCA_QUEUE_SEND, HCA_QUEUE_RECEIVE, HCA_QUEUE_SHARED };

struct hca_request_record {
    uint64_t wr_id;
    uint64_t length;
    int64_t offset; /* of the first SGE in its region; -1 if it is in none */
    uint32_t lkey;
    uint32_t rkey;
    uint8_t queue; /* enum hca_queue */
    uint8_t opcode;
    uint8_t flags;
};

struct hca_completion_record {
    uint64_t wr_id;
    uint32_t cq;
    uint32_t byte_len;
    bool is_send;
    uint8_t status;
    uint8_t opcode;
};

struct hca_packet_record {
    uint64_t remote_addr;
    uint64_t compare_add; /* ATOMIC_ACK: the old value */
    uint64_t swap;
    uint8_t sgid[16];
    uint32_t number; /* the same in every record of one run; 0 if it was sent before the trace began */
    uint32_t source; /* node */
    uint32_t src_qp;
    uint32_t dest_qp;
    uint32_t psn;
    uint32_t count;
    uint32_t length;
    uint32_t imm_data;
    uint32_t qkey; /* XRC: the SRQ's number */
    uint32_t rkey;
    uint32_t remote_length;
    uint32_t msn;
    uint16_t slid;
    uint16_t pkey;
    uint8_t kind;      /* enum hca_packet_kind */
    uint8_t transport; /* enum hca_qp_type */
    uint8_t syndrome;
    bool first, last, solicited, immediate, invalidate, migrated;
    bool is_retry;
    struct hca_av av;
};

/* The headers of a packet that a fault rule holds. Returns its payload, valid until it is resumed or discarded. */
const uint8_t *hca_held_describe(struct hca_actor *actor, hca_ref held, struct hca_packet_record *headers);

struct hca_record {
    int64_t time_ns;
    uint64_t a, b;
    uint32_t callsite; /* hca_caller.callsite */
    uint32_t node;     /* where it happened */
    uint32_t qp;       /* or the SRQ */
    uint16_t kind;     /* enum hca_record_kind */
    uint16_t payload_bytes;
    struct hca_cause cause;
    union {
        struct hca_request_record request;
        struct hca_completion_record completion;
        struct hca_packet_record packet;
    };
};

struct hca_trace_options {
    bool on;
    bool captures;
    /* Forget the oldest records beyond this many. With 0 none is forgotten, and the supervisor must read them all. */
    uint32_t keep;
    /* Called within the supervisor's own calls when it should read. It must not call anything but hca_trace_next. */
    void (*spill)(void);
};
void hca_trace_configure(struct hca_actor *actor, const struct hca_trace_options *options);
void hca_trace_mark(struct hca_actor *actor, uint64_t number);

/* `payload` has room for HCA_TRACE_PAYLOAD bytes. After false, a program's next record sends HCA_REPORT_TRACE. */
bool hca_trace_next(struct hca_actor *actor, struct hca_record *record, uint8_t *payload);

/* Handle that report by dropping the records beyond `keep`, without reading. */
void hca_trace_trim(struct hca_actor *actor);

/* Write the HCA_GRH_SIZE bytes that a UD receive begins with. `transport_bytes` counts from the BTH to the ICRC. */
void hca_network_header(uint8_t *header, const struct hca_av *av, const uint8_t *sgid, uint32_t transport_bytes);

/* The variant CRC of a packet, whose low byte goes first on the wire. */
uint16_t hca_vcrc(const uint8_t *bytes, uint32_t length);
