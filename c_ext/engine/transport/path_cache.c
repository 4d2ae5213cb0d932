/*
 * The path cache: in real time, a reliable QP remembers the route to its peer and back, for SENDs and WRITEs.
 *
 * Where a packet goes, and whether the ports at both ends take it, depends only on what the supervisor and the subnet
 * manager have set. So once a request and its ACK have made the whole trip, later ones skip the lookups until
 * route_generation changes. The responder and the completer are the same either way, and so are the counters.
 */
#include "audit/audit.h"
#include "network/counters.h"

static bool is_undisturbed(const struct fabric *fabric)
{
    return !(fabric->impaired | fabric->is_traced) && !load(&fabric->rules);
}

static void count_along(struct hca_actor *actor, const uint32_t *exits, uint32_t hops, struct traffic run)
{
    run.multicasts = 0; /* It is 0 already. This lets the compiler drop the test. */
    for (uint32_t hop = 0; hop < hops; hop++)
        count_traffic(actor, exits[hop], &run);
}

/* Send hop by hop, and cache the path if an ACK comes back at once. */
static NOINLINE bool send_and_record_path(const struct qp_view *view, const struct packet *packet,
                                          struct hca_cause *why)
{
    struct hca_actor *actor = view->actor;
    struct requester *requester = &view->ctx->requester;
    struct path_cache found = { .route_generation = load(&actor->fabric->route_generation) };
    uint64_t acked = requester->acked;
    actor->path_recording = &found;
    bool is_readable = wire_send(actor, packet, why);
    actor->path_recording = NULL;
    if (acked < requester->acked && requester->acked == requester->next_psn && found.hops <= PATH_CACHE_HOPS &&
        found.peer)
        requester->path_cache = found;
    return is_readable;
}

bool path_cache_send(const struct qp_view *view, const struct packet *packet, struct hca_cause *why)
{
    struct hca_actor *actor = view->actor;
    const struct path_cache *path_cache = &view->ctx->requester.path_cache;
    if (in_virtual_time(actor) || packet->kind > HCA_PACKET_WRITE || !is_reliable(packet->transport) ||
        unlikely(!is_undisturbed(actor->fabric)))
        return wire_send(actor, packet, why);
    if (unlikely(path_cache->route_generation != load(&actor->fabric->route_generation)))
        return send_and_record_path(view, packet, why);

    struct qp *qp = at(actor, path_cache->peer);
    struct qp_view peer = { actor, at(actor, qp->node), qp, at(actor, path_cache->peer_ctx) };
    if (unlikely(!receives_in(load(&peer.ctx->state))))
        return wire_send(actor, packet, why);
    count_along(actor, path_cache->exits, path_cache->hops_out, traffic_of(packet));
    audit_delivering(&peer);
    bool is_readable = responder_receive(&peer, packet, view, why);
    audit_delivered(&peer, packet);
    return is_readable;
}

void path_cache_acknowledge(const struct qp_view *view, const struct qp_view *peer, uint32_t psn)
{
    const struct path_cache *path_cache = &view->ctx->requester.path_cache;
    struct packet ack;
    ack.kind = HCA_PACKET_ACK;
    ack.transport = (uint8_t)peer->qp->init.type;
    ack.av = &peer->ctx->attr.av;
    ack.traits = 0;
    ack.psn = psn & PSN_MASK;
    ack.count = 1;
    ack.length = 0;
    ack.why = NULL;
    count_along(view->actor, path_cache->exits + path_cache->hops_out, path_cache->hops - path_cache->hops_out,
                traffic_of(&ack));
    completer_receive(view, &ack);
}
