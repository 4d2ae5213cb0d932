/*
 * A cause says why a call was refused, a packet was dropped or a request failed. Python turns it into a message. Each
 * code lists what a, b, c and d hold.
 */
#pragma once
#include <stdint.h>

enum hca_cause_code {
    HCA_WHY_NOTHING,
    HCA_WHY_ARENA_FULL, /* - */

    /* Refused modify. */
    HCA_WHY_ILLEGAL_MOVE,     /* from, to */
    HCA_WHY_WRONG_ATTRIBUTES, /* from, to, missing mask, forbidden mask */
    HCA_WHY_BAD_VALUE,        /* mask bit, value, lowest allowed, highest allowed */
    HCA_WHY_BAD_AV_PORT,      /* mask bit, port, number of ports */
    HCA_WHY_BAD_GID_INDEX,    /* mask bit, index, table size */
    HCA_WHY_WRONG_CUR_STATE,  /* given state, true state */
    HCA_WHY_NO_SQD,           /* - */
    HCA_WHY_STILL_DRAINING,   /* requests in flight */
    HCA_WHY_NO_ALT_PATH,      /* - */

    /* Refused post. */
    HCA_WHY_POST_IN_STATE,   /* state */
    HCA_WHY_SQ_FULL,         /* capacity, unfinished, finished and signalled but not polled, finished unsignalled */
    HCA_WHY_RQ_FULL,         /* capacity */
    HCA_WHY_TOO_MANY_SGES,   /* given, capacity */
    HCA_WHY_INLINE_TOO_LONG, /* bytes, capacity */
    HCA_WHY_UNKNOWN_OPCODE,  /* opcode */
    HCA_WHY_NO_SUCH_QUEUE,   /* QP type, whether it uses an SRQ */
    HCA_WHY_NO_ADDRESS,      /* - */
    HCA_WHY_ATOMIC_LENGTH,   /* bytes */

    /* Other refusals. */
    HCA_WHY_CQ_TOO_SMALL,  /* size asked, completions held */
    HCA_WHY_WINDOWS_BOUND, /* windows */

    /* A key did not allow an access. a is always the key. */
    HCA_WHY_KEY_UNKNOWN,     /* key, whether it was used as an rkey */
    HCA_WHY_KEY_STALE,       /* key, the key that its table entry has now */
    HCA_WHY_KEY_WRONG_KIND,  /* key, the key that was needed, whether that is an rkey */
    HCA_WHY_KEY_INVALIDATED, /* key */
    HCA_WHY_KEY_WRONG_PD,    /* key, its PD, the QP's PD */
    HCA_WHY_KEY_WRONG_QP,    /* key, the QP that the window is bound to */
    HCA_WHY_KEY_FORBIDS,     /* key, access needed, access granted */
    HCA_WHY_KEY_RANGE,       /* key, address, length, signed offset of the address in the region */
    HCA_WHY_NOT_MAPPED,      /* key, address */
    HCA_WHY_NOT_INVALIDABLE, /* key, enum hca_mr_kind */
    HCA_WHY_KEY_STILL_VALID, /* key */
    HCA_WHY_BAD_BINDING,     /* key, enum hca_mr_kind of the target */

    /* The requester failed a request. */
    HCA_WHY_WRONG_TRANSPORT,  /* opcode, QP type */
    HCA_WHY_MESSAGE_TOO_LONG, /* bytes, limit, whether the limit is the MTU */
    HCA_WHY_NO_READ_DEPTH,    /* - */
    HCA_WHY_BAD_RESPONSE,     /* PSN, bytes received, bytes expected */

    /* The responder refused a request. */
    HCA_WHY_NO_RECEIVE,      /* min_rnr_timer code, whether it uses an SRQ */
    HCA_WHY_RECEIVE_SHORT,   /* message bytes, receive bytes, bytes of GRH room needed on top */
    HCA_WHY_QP_FORBIDS,      /* access needed, the QP's access flags */
    HCA_WHY_MISALIGNED,      /* address */
    HCA_WHY_TOO_MANY_READS,  /* in flight, max_dest_rd_atomic */
    HCA_WHY_MTU_MISMATCH,    /* sender's MTU in bytes, receiver's */
    HCA_WHY_OUT_OF_SEQUENCE, /* PSN: a message began inside another, or went on without having begun */
    HCA_WHY_NO_SUCH_SRQ,     /* SRQ number */

    /* A packet was dropped. node is where. */
    HCA_WHY_PORT_STATE,       /* port, its logical state, whether the packet was leaving */
    HCA_WHY_NO_ROUTE,         /* DLID */
    HCA_WHY_WRONG_DLID,       /* DLID, the port's LID */
    HCA_WHY_WRONG_DGID,       /* the low 64 bits of the DGID, the port's GUID */
    HCA_WHY_WRONG_SLID,       /* SLID, the LID that the QP is connected to */
    HCA_WHY_WRONG_PORT,       /* port of arrival, the QP's port */
    HCA_WHY_NO_SUCH_QP,       /* - */
    HCA_WHY_QP_NOT_READY,     /* state */
    HCA_WHY_QP_TYPE_MISMATCH, /* sender's type, receiver's type */
    HCA_WHY_PKEY_MISMATCH,    /* the packet's P_Key, the QP's */
    HCA_WHY_QKEY_MISMATCH,    /* the packet's Q_Key, the QP's */
    HCA_WHY_PSN_AHEAD,        /* PSN, expected PSN */
    HCA_WHY_PSN_BEHIND,       /* PSN, expected PSN */
    HCA_WHY_MISDIRECTED,      /* the QP number that the responder responds to, the LID that it responds to */
    HCA_WHY_RESPONDER_BUSY,   /* - */
    HCA_WHY_PROCESS_GONE,     /* - */
    HCA_WHY_LINK_LOSS,        /* PSN */

    /* Likewise, on Ethernet only. There the LIDs above are Ethernet ids. A GID takes two fields. */
    HCA_WHY_FRAME_TOO_LONG,     /* port, payload bytes, its active MTU in bytes */
    HCA_WHY_NO_SUCH_GID,        /* DGID, port */
    HCA_WHY_WRONG_SGID,         /* SGID, the GID that the QP is connected to */
    HCA_WHY_WRONG_ROCE_VERSION, /* whether it is the QP that uses v1 */

    /* A fault rule acted. a is its id. */
    HCA_WHY_DROPPED_BY_RULE,
    HCA_WHY_BAD_CRC,
    HCA_WHY_HELD,
    HCA_WHY_FAILED_BY_RULE,

    /* A QP entered ERR without a failed request of its own. */
    HCA_WHY_MOVED_TO_ERR,  /* the state that it left */
    HCA_WHY_CQ_OVERRUN,    /* CQ size, CQ number */
    HCA_WHY_DEVICE_FAILED, /* - */
    HCA_WHY_SRQ_FAILED,    /* SRQ number */
};

struct hca_cause {
    uint16_t code;       /* enum hca_cause_code */
    uint8_t status;      /* in a flush: how the request that caused ERR ended, or SUCCESS if none did */
    uint8_t on_response; /* what was dropped is the response to the request, not the request */
    uint32_t attempts;   /* how often the request was sent, when retries ran out */
    uint32_t node;       /* hca_node_config.id of where it happened */
    uint32_t qpn;        /* the QP there */
    uint64_t a, b, c, d;
    uint64_t region_length; /* KEY_RANGE only */
};
