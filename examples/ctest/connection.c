#include "connection.h"

#include <errno.h>
#include <poll.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>

int failed(const char *what)
{
    perror(what);
    return -1;
}

int expect(struct rdma_event_channel *channel, enum rdma_cm_event_type type, struct rdma_cm_id **id)
{
    struct rdma_cm_event *event;
    if (rdma_get_cm_event(channel, &event))
        return failed("rdma_get_cm_event");
    enum rdma_cm_event_type found = event->event;
    if (id)
        *id = event->id;
    rdma_ack_cm_event(event);
    if (found != type)
        fprintf(stderr, "expected %s, and got %s\n", rdma_event_str(type), rdma_event_str(found));
    return found == type ? 0 : -1;
}

int connection_open(struct connection *c)
{
    if (!(c->pd = ibv_alloc_pd(c->id->verbs)))
        goto fail;
    if (!(c->cq = ibv_create_cq(c->id->verbs, 2, NULL, NULL, 0)))
        goto dealloc_pd;
    if (!(c->mr = ibv_reg_mr(c->pd, &c->buffers, sizeof c->buffers, IBV_ACCESS_LOCAL_WRITE))) {
        if (LEAKY)
            goto dealloc_pd;
        goto destroy_cq;
    }
    struct ibv_qp_init_attr attr = { .qp_type = IBV_QPT_RC, .send_cq = c->cq, .recv_cq = c->cq, .cap = { 1, 1, 1, 1 } };
    if (rdma_create_qp(c->id, c->pd, &attr))
        goto dereg_mr;
    if (rdma_post_recv(c->id, NULL, c->buffers.in, sizeof c->buffers.in, c->mr))
        goto destroy_qp;
    return 0;

destroy_qp:
    rdma_destroy_qp(c->id);
dereg_mr:
    ibv_dereg_mr(c->mr);
destroy_cq:
    ibv_destroy_cq(c->cq);
dealloc_pd:
    ibv_dealloc_pd(c->pd);
fail:
    return failed("cannot make a QP");
}

void connection_close(struct connection *c)
{
    rdma_destroy_qp(c->id);
    ibv_dereg_mr(c->mr);
    ibv_destroy_cq(c->cq);
    ibv_dealloc_pd(c->pd);
}

int send_out(struct connection *c)
{
    return rdma_post_send(c->id, NULL, c->buffers.out, sizeof c->buffers.out, c->mr, 0) ? failed("rdma_post_send") : 0;
}

int receive_in(struct connection *c)
{
    struct pollfd events = { .fd = c->id->channel->fd, .events = POLLIN };
    struct ibv_wc wc;
    int found, peer_left = 0;
    while (!(found = ibv_poll_cq(c->cq, 1, &wc)) && !peer_left)
        peer_left = poll(&events, 1, 1);
    errno = ECONNRESET;
    return found == 1 && wc.status == IBV_WC_SUCCESS ? 0 : failed("cannot receive");
}
