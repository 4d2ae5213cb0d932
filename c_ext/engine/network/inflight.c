/*
 * In-flight packets, which arrive later: every response in virtual time, and whatever a fault delays or holds.
 *
 * A delayed packet has a copy of its payload, since its request may complete and the buffer be reused meanwhile. An
 * undelayed READ response has none. It reads its data on arrival, as late as is allowed, so that a missing fence shows.
 */
#include "firmware/management.h"

struct inflight_packet {
    struct timer timer;
    uint32_t bytes; /* of this block */
    hca_ref source;
    hca_ref payload_node;
    bool has_why;
    struct packet packet; /* Its pointers were the sender's. inflight_unpack sets them again. */
    struct hca_av av;
    struct hca_cause why;
    struct hca_sge range;
    unsigned char payload[];
};

static void inflight_free(struct hca_actor *actor, struct inflight_packet *inflight)
{
    actor->fabric->inflight_packets--;
    arena_free(actor, ref_of(actor, inflight), inflight->bytes);
}

/* *made is 0 if the packet was dropped, or its payload could not be read. */
bool inflight_create(struct hca_actor *actor, const struct packet *packet, bool snapshot, hca_ref *made,
                     struct hca_cause *why)
{
    *made = 0;
    uint32_t bytes = (uint32_t)sizeof(struct inflight_packet) + (snapshot ? packet->length : 0);
    hca_ref ref = ++actor->fabric->inflight_packets <= MAX_INFLIGHT_PACKETS ? arena_alloc_raw(actor, bytes, 0) : 0;
    if (!ref) {
        actor->fabric->inflight_packets--;
        return DROP(port_node(actor, packet->source), packet->src_qp, ARENA_FULL);
    }
    struct inflight_packet *inflight = at(actor, ref);
    inflight->timer = (struct timer){ .kind = TIMER_INFLIGHT };
    inflight->bytes = bytes;
    inflight->source = ref_of(actor, packet->source);
    inflight->payload_node = 0;
    inflight->packet = *packet;
    inflight->av = *packet->av;
    if ((inflight->has_why = packet->why))
        inflight->why = *packet->why;

    if (packet->length && !snapshot) {
        assert(packet->payload.num_sge == 1);
        inflight->range = *packet->payload.sges;
        inflight->payload_node = ref_of(actor, packet->payload.user.node);
    } else if (packet->length && !dma_snapshot(actor, inflight->payload, &packet->payload, packet->length, why)) {
        inflight_free(actor, inflight);
        return false;
    }
    *made = ref;
    return true;
}

bool inflight_schedule(struct hca_actor *actor, const struct packet *packet, int64_t delay_ns, bool snapshot,
                       struct hca_cause *why)
{
    hca_ref ref;
    bool is_readable = inflight_create(actor, packet, snapshot, &ref, why);
    if (ref && !alarm_for_inflight(actor, at(actor, ref), now(actor) + delay_ns))
        inflight_free(actor, at(actor, ref));
    return is_readable;
}

struct packet *inflight_unpack(struct hca_actor *actor, struct timer *timer)
{
    struct inflight_packet *inflight = (struct inflight_packet *)timer;
    struct packet *packet = &inflight->packet;
    packet->source = at(actor, inflight->source);
    packet->av = &inflight->av;
    packet->why = inflight->has_why ? &inflight->why : NULL;
    if (inflight->payload_node) {
        packet->payload.sges = &inflight->range;
        packet->payload.user.node = at(actor, inflight->payload_node);
    } else {
        packet->payload = (struct buffer){ .bytes = inflight->payload };
    }
    return packet;
}

void inflight_deliver(struct hca_actor *actor, struct timer *timer)
{
    struct hca_cause unreadable;
    struct packet *packet = inflight_unpack(actor, timer);
    if (unlikely(packet->traits & PACKET_UNSENT))
        firmware_transmit(actor, packet);
    else
        wire_deliver(actor, packet, &unreadable);
    inflight_free(actor, (struct inflight_packet *)timer);
}

void hca_held_resume(struct hca_actor *actor, hca_ref held, uint32_t rule_id, bool agreed)
{
    const struct packet *packet = inflight_unpack(actor, at(actor, held));
    struct hca_cause why;
    struct qp *qp;
    /* A rule may now fail a request that its requester has already sent. */
    if (!rules_apply(actor, packet, rule_id + !agreed, agreed, &why) && (qp = origin_qp(actor, &packet->origin)))
        completer_fail_sent(actor, qp, packet->psn, &why);
    hca_held_discard(actor, held);
}

void hca_held_discard(struct hca_actor *actor, hca_ref held)
{
    inflight_free(actor, at(actor, held));
}
