/* Putting a packet on the wire, where it may be lost, doubled or delayed. */
#include "audit/trace.h"

void hca_send_singly(struct hca_actor *actor, bool singly)
{
    actor->fabric->split_reasons =
        (actor->fabric->split_reasons & ~SPLIT_FOR_STEPPING) | (singly ? SPLIT_FOR_STEPPING : 0);
}

void hca_impair(struct hca_actor *actor, const struct hca_impairment *impairment)
{
    struct fabric *fabric = actor->fabric;
    fabric->impairment = *impairment;
    fabric->impaired = impairment->loss > 0 || impairment->duplication > 0 || impairment->delay > 0;
    fabric->split_reasons =
        (fabric->split_reasons & ~SPLIT_FOR_IMPAIRMENT) | (fabric->impaired ? SPLIT_FOR_IMPAIRMENT : 0);
}

static bool happens(struct hca_actor *actor, double chance)
{
    return chance > 0 && random_fraction(actor) < chance;
}

static int64_t random_delay(struct hca_actor *actor)
{
    return (int64_t)(random_fraction(actor) * (double)actor->fabric->impairment.max_delay_ns);
}

/* 0 for a request, which has waited out its latency in the requester. */
int64_t response_latency(struct hca_actor *actor, const struct packet *packet)
{
    return is_response(packet) ? path_timing(actor, packet->source, packet->av->dlid).latency_ns : 0;
}

COLD static bool send_traced(struct hca_actor *actor, const struct packet *packet, struct hca_cause *why)
{
    struct packet numbered = trace_transmit(actor, packet);
    return rules_apply(actor, &numbered, 0, false, why);
}

NOINLINE bool wire_send(struct hca_actor *actor, const struct packet *packet, struct hca_cause *why)
{
    if (unlikely(actor->fabric->is_traced))
        return send_traced(actor, packet, why);
    return unlikely(load(&actor->fabric->rules)) ? rules_apply(actor, packet, 0, false, why)
                                                 : wire_impair(actor, packet, why);
}

bool wire_impair(struct hca_actor *actor, const struct packet *packet, struct hca_cause *why)
{
    const struct hca_impairment *impairment = &actor->fabric->impairment;
    int64_t latency_ns = response_latency(actor, packet);
    if (unlikely(actor->fabric->impaired)) {
        if (happens(actor, impairment->loss))
            return DROP(port_node(actor, packet->source), packet->src_qp, LINK_LOSS, packet->psn);
        if (happens(actor, impairment->duplication) &&
            !inflight_schedule(actor, packet, latency_ns + random_delay(actor), true, why))
            return false;
        if (happens(actor, impairment->delay))
            return inflight_schedule(actor, packet, latency_ns + random_delay(actor), true, why);
    }
    if (is_response(packet) && in_virtual_time(actor))
        return inflight_schedule(actor, packet, latency_ns, packet->length && packet->payload.bytes, why);
    return wire_deliver(actor, packet, why);
}
