/* Fault rules: each matches packets as they leave their senders, and acts on them without the supervisor. */
#pragma once
#include "supervisor.h"

enum hca_packet_kind {
    HCA_PACKET_SEND,
    HCA_PACKET_WRITE,
    HCA_PACKET_READ,
    HCA_PACKET_COMPARE_SWAP,
    HCA_PACKET_FETCH_ADD,
    HCA_PACKET_ATOMIC_WRITE,
    HCA_PACKET_READ_RESPONSE, /* From here on, responses. */
    HCA_PACKET_ATOMIC_ACK,
    HCA_PACKET_ACK,
    HCA_PACKET_RNR_NAK,
    HCA_PACKET_SEQUENCE_NAK,
    HCA_PACKET_FATAL_NAK, /* any other NAK: the request fails, with no retry */
};

enum hca_action {
    HCA_ACTION_DROP,
    HCA_ACTION_DELAY,
    HCA_ACTION_DUPLICATE,
    HCA_ACTION_CORRUPT,   /* so that the receiver's CRC check drops it */
    HCA_ACTION_FLIP_BIT,  /* in a way that the CRC misses */
    HCA_ACTION_HOLD,      /* until the supervisor resumes or discards it: HCA_REPORT_HELD */
    HCA_ACTION_FAIL_SEND, /* its request completes with `status` */
    HCA_ACTION_FAIL_RECV, /* the receive that it takes completes with `status` */
    /*
     * A breakpoint: HCA_REPORT_TRIPPED. This packet and later matches go no further until the rule is removed, so
     * whatever the supervisor does before that happens at exactly this point.
     */
    HCA_ACTION_TRIP,
};

#define HCA_MAD_HEADER_SIZE 24

/* Zero matches anything. */
struct hca_match {
    hca_ref source; /* nodes */
    hca_ref destination;
    hca_ref either;      /* the source or the destination */
    uint32_t program;    /* hca_qp_init.program of the QP whose request this is, or responds to */
    uint32_t qp_number;  /* on `either` if that is given, and otherwise at either end */
    uint32_t kinds;      /* a bit for each enum hca_packet_kind */
    uint32_t transports; /* a bit for each enum hca_qp_type */
    bool is_mad;
    uint8_t mad_mask[HCA_MAD_HEADER_SIZE]; /* the bits of the header that must equal mad_bits */
    uint8_t mad_bits[HCA_MAD_HEADER_SIZE];
};

struct hca_rule {
    uint32_t id;     /* higher than any before it: rules apply in this order */
    uint32_t action; /* enum hca_action */
    struct hca_match match;
    bool asks;           /* hold each match and send HCA_REPORT_ASKED: it counts only if the supervisor agrees */
    hca_ref counts_with; /* an earlier rule whose counts it shares, and which is removed after it; or none */
    uint64_t skip;       /* matches to let pass first */
    uint64_t skip_bytes; /* likewise, of their payloads */
    uint64_t times;      /* the most that it fires */
    double chance;
    int64_t delay_ns;
    uint8_t status; /* enum hca_wc_status */
};

hca_ref hca_rule_add(struct hca_actor *actor, const struct hca_rule *rule);
void hca_rule_remove(struct hca_actor *actor, hca_ref rule);
uint64_t hca_rule_matched(struct hca_actor *actor, hca_ref rule);
uint64_t hca_rule_fired(struct hca_actor *actor, hca_ref rule);

/* What a program does without the supervisor. */
enum hca_data_call {
    HCA_CALL_POST_SEND,
    HCA_CALL_POST_RECV,
    HCA_CALL_POST_SRQ_RECV,
    HCA_CALL_POLL_CQ,
    HCA_CALL_COMPLETION, /* a poll has found something */
    HCA_CALL_REQ_NOTIFY_CQ,
    HCA_CALL_GET_CQ_EVENT,
    HCA_DATA_CALLS,
};

/* Have programs ask the supervisor before each of these calls. A bit for each enum hca_data_call. */
void hca_intercept_data_calls(struct hca_actor *actor, uint32_t calls);

/* Those bits, as an array of flags to read without a call. */
const bool *hca_data_calls_intercepted(struct hca_actor *actor);

/* A process counts its first few of each call, intercepted or not, so that the supervisor can wait for one. */
#define HCA_DATA_CALLS_COUNTED 1024

/* False once it has counted enough. */
bool hca_count_data_call(struct hca_actor *actor, enum hca_data_call call);
uint32_t hca_data_calls_counted(struct hca_actor *actor, uint32_t space, enum hca_data_call call);

/*
 * The packet of a HELD, ASKED or TRIPPED report must be resumed or discarded, once. Resuming sends it through the rules
 * after `rule_id`, and first through that one, as a match, if `agreed`.
 */
void hca_held_resume(struct hca_actor *actor, hca_ref held, uint32_t rule_id, bool agreed);
void hca_held_discard(struct hca_actor *actor, hca_ref held);
