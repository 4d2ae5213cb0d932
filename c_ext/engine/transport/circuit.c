/*
 * A live QP's memory of the way to its peer and back.
 *
 * Where a packet goes, and whether the ports at both ends take it, depends only on what the driver and the subnet
 * manager have set. So once a request and its ACK have made the whole trip, later ones skip the lookups until anything
 * of that kind changes anywhere. The responder and the completer are the same either way, and so are the counters.
 */
#include "audit/audit.h"
#include "network/counters.h"

static bool is_undisturbed(const struct fabric *fabric)
{
    return !(fabric->impaired | fabric->is_traced) && !load(&fabric->rules);
}

static void count_along(struct hca_actor *actor, const uint32_t *exits, uint32_t hops, struct traffic run)
{
    run.multicasts = 0; /* which it is, but now the compiler knows */
    for (uint32_t hop = 0; hop < hops; hop++)
        count_traffic(actor, exits[hop], &run);
}

/* Send the long way, and note the way if an ACK comes back by it. */
static NOINLINE bool survey(const struct end *end, const struct packet *packet, struct hca_cause *why)
{
    struct hca_actor *actor = end->actor;
    struct requester *requester = &end->life->requester;
    struct circuit found = { .wiring = load(&actor->fabric->wiring) };
    uint64_t acked = requester->acked;
    actor->survey = &found;
    bool is_readable = wire_send(actor, packet, why);
    actor->survey = NULL;
    if (acked < requester->acked && requester->acked == requester->next_psn && found.hops <= CIRCUIT_HOPS && found.peer)
        requester->circuit = found;
    return is_readable;
}

bool circuit_send(const struct end *end, const struct packet *packet, struct hca_cause *why)
{
    struct hca_actor *actor = end->actor;
    const struct circuit *circuit = &end->life->requester.circuit;
    if (!actor->live || packet->kind > HCA_PACKET_WRITE || !is_reliable(packet->transport) ||
        unlikely(!is_undisturbed(actor->fabric)))
        return wire_send(actor, packet, why);
    if (unlikely(circuit->wiring != load(&actor->fabric->wiring)))
        return survey(end, packet, why);

    struct qp *qp = at(actor, circuit->peer);
    struct end peer = { actor, at(actor, qp->node), qp, at(actor, circuit->peer_life) };
    if (unlikely(!receives_in(load(&peer.life->state))))
        return wire_send(actor, packet, why);
    count_along(actor, circuit->exits, circuit->hops_out, traffic_of(packet));
    audit_delivering(&peer);
    bool is_readable = responder_receive(&peer, packet, end, why);
    audit_delivered(&peer, packet);
    return is_readable;
}

void circuit_acknowledge(const struct end *end, const struct end *peer, uint32_t psn)
{
    const struct circuit *circuit = &end->life->requester.circuit;
    struct packet ack;
    ack.kind = HCA_PACKET_ACK;
    ack.transport = (uint8_t)peer->qp->init.type;
    ack.av = &peer->life->attr.av;
    ack.traits = 0;
    ack.psn = psn & PSN_MASK;
    ack.count = 1;
    ack.length = 0;
    ack.why = NULL;
    count_along(end->actor, circuit->exits + circuit->hops_out, circuit->hops - circuit->hops_out, traffic_of(&ack));
    completer_receive(end, &ack);
}
