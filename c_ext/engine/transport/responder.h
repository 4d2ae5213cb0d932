/* A request packet inside a connected QP's responder, and the verdict on it. Shared with response.c. */
#pragma once
#include "qp.h"

/* The order matters. The error classes are the specification's for RC, as rxe_responder() gives them. */
enum verdict {
    EXECUTED,
    DUPLICATE,              /* respond again, without executing */
    SEQUENCE_ERROR,         /* class B: NAK, and the QP goes on */
    RECEIVER_NOT_READY,     /* class B: RNR NAK */
    INVALID_REQUEST,        /* class C: NAK, and the QP enters ERR */
    ACCESS_DENIED,          /* class C */
    RECEIVE_TOO_SHORT,      /* class C. This and the next two also complete the receive in error */
    RECEIVE_UNUSABLE,       /* class A: its lkey does not allow the write */
    RECEIVE_FAILED_BY_RULE, /* see faults.h */
    SOURCE_UNREADABLE,      /* the sender's own buffer: the requester fails, and the responder is unchanged */
    DROPPED,                /* with no response */
};

struct request {
    const struct qp_view *view;
    const struct packet *packet;
    struct responder *responder;
    struct srq *srq;
    uint32_t pd;
    uint64_t old_value; /* of an atomic's target */
    struct hca_cause why;
};

static inline bool is_atomic(const struct packet *packet)
{
    return packet->kind == HCA_PACKET_COMPARE_SWAP || packet->kind == HCA_PACKET_FETCH_ADD;
}

static inline uint32_t path_mtu(const struct qp_view *view)
{
    return mtu_bytes(view->ctx->attr.path_mtu);
}

static inline struct buffer remote_buffer(const struct request *request, const struct hca_sge *range, uint32_t access)
{
    return (struct buffer){
        .sges = range, .num_sge = 1, .access = access, .user = key_user_of(request->view, request->pd)
    };
}

void respond_to_request(struct request *request, enum verdict verdict, uint32_t expected_psn);
