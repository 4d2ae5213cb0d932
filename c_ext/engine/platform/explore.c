/* For the explorer: what a busy HCA or a congested link may do to a packet, which is to read or deliver it later. */
#include "transport/qp.h"
#include <hca/explore.h>

static void describe_request(const struct qp_view *view, struct hca_work *work)
{
    const struct requester *requester = &view->ctx->requester;
    if (requester->send_deadline != work->time_ns || requester->sending == requester->posted)
        return;
    work->slack_ns = HCA_NEVER;
    work->node = view->node->config.id;
    work->qp_number = view->qp->init.number;
    work->kind = opcodes[send_wqe_at(view, requester->sending)->opcode].packet_kind;
}

static void describe_inflight(struct hca_actor *actor, const struct packet *packet, struct hca_work *work)
{
    struct qp *asker = is_response(packet) ? origin_qp(actor, &packet->origin) : NULL;
    int64_t timeout_ns = asker ? view_of(actor, asker).ctx->requester.ack_deadline : HCA_NEVER;
    work->slack_ns = MAX(timeout_ns - work->time_ns, 0) / 2;
    work->node = port_node(actor, packet->source)->config.id;
    work->qp_number = packet->src_qp;
    work->kind = packet->kind;
    work->is_sent = true;
}

void hca_next_work(struct hca_actor *actor, struct hca_work *work)
{
    *work = (struct hca_work){ .time_ns = hca_next_deadline(actor) };
    struct timer *timer = timer_first(actor, &work->following_ns);
    if (timer->kind == TIMER_QP) {
        struct qp_view view = view_of(actor, (struct qp *)timer);
        describe_request(&view, work);
    } else {
        describe_inflight(actor, inflight_unpack(actor, timer), work);
    }
}

void hca_postpone_work(struct hca_actor *actor, int64_t delay_ns)
{
    int64_t following_ns;
    struct timer *timer = timer_first(actor, &following_ns);
    if (timer->kind != TIMER_QP) {
        timer_set(actor, timer, hca_next_deadline(actor) + delay_ns);
        return;
    }
    struct qp_view view = view_of(actor, (struct qp *)timer);
    struct requester *requester = &view.ctx->requester;
    int64_t arrival_ns = requester->send_deadline + delay_ns;
    requester->wire_free_ns = arrival_ns;
    qp_progress(&view);
    /* That has added the request's time on the wire, which `arrival_ns` holds already. */
    requester->wire_free_ns -= requester->send_deadline - arrival_ns;
    qp_progress(&view);
}
