/* A request that a connected QP's responder has in hand, and what became of it. */
#pragma once
#include "qp.h"

enum verdict {
    EXECUTED,
    DUPLICATE,
    AHEAD,
    NOT_READY,
    INVALID_REQUEST,
    ACCESS_DENIED,
    RECEIVE_TOO_SHORT,
    RECEIVE_UNUSABLE,
    RECEIVE_DOOMED,
    UNREADABLE, /* the sender's own buffer */
    IGNORED,
};

struct request {
    const struct qp_view *view;
    const struct packet *packet;
    struct responder *responder;
    struct srq *srq;
    uint32_t pd;
    uint64_t old_value;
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

void answer_request(struct request *request, enum verdict verdict, uint32_t expected_psn);
