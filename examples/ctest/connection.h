/* One end of an RC connection. Functions that can fail say why, undo what they did, and return -1. */
#pragma once
#include <rdma/rdma_cma.h>

#define PORT 7471

struct connection {
    struct rdma_cm_id *id;
    struct ibv_pd *pd;
    struct ibv_cq *cq;
    struct ibv_mr *mr;
    struct {
        char in[64];
        char out[64];
    } buffers;
};

int failed(const char *what);

/* Take the next event, which must be of this type. `id`, if given, is set to the event's. */
int expect(struct rdma_event_channel *channel, enum rdma_cm_event_type type, struct rdma_cm_id **id);

/* Give `connection->id` a QP, with a receive posted. */
int connection_open(struct connection *connection);
void connection_close(struct connection *connection);

int send_out(struct connection *connection);

/* Wait for the receive, unless the peer goes first. */
int receive_in(struct connection *connection);
