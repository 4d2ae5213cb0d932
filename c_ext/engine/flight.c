/*
 * Packets that arrive later: every answer in virtual time, and whatever an impairment delays.
 *
 * A delayed packet carries its bytes, since its request may complete and its buffer be reused before it lands. An
 * answer on its plain way does not, so a READ takes its data as late as it may, and a missing fence shows.
 */
#include "qp.h"

struct flight {
    struct timer timer;
    uint32_t bytes; /* of this block */
    hca_ref source;
    hca_ref payload_node;
    bool has_why;
    struct packet packet; /* Its pointers were the sender's, and are set afresh on landing. */
    struct hca_av av;
    struct hca_cause why;
    struct hca_sge range;
    unsigned char payload[];
};

static void flight_free(struct hca_actor *actor, struct flight *flight)
{
    actor->fabric->flights--;
    arena_free(actor, ref_of(actor, flight), flight->bytes);
}

bool flight_launch(struct hca_actor *actor, const struct packet *packet, int64_t delay_ns, bool snapshot,
                   struct hca_cause *why)
{
    uint32_t bytes = (uint32_t)sizeof(struct flight) + (snapshot ? packet->length : 0);
    hca_ref ref = ++actor->fabric->flights <= MAX_FLIGHTS ? arena_alloc_raw(actor, bytes, 0) : 0;
    if (!ref) {
        actor->fabric->flights--;
        packet_drop(actor, packet, CAUSE(port_node(actor, packet->source)->config.id, packet->src_qp, ARENA_FULL));
        return true;
    }
    struct flight *flight = at(actor, ref);
    flight->timer = (struct timer){ .kind = TIMER_FLIGHT };
    flight->bytes = bytes;
    flight->source = ref_of(actor, packet->source);
    flight->payload_node = 0;
    flight->packet = *packet;
    flight->av = *packet->av;
    if ((flight->has_why = packet->why))
        flight->why = *packet->why;

    bool is_readable = true;
    if (packet->length && snapshot) {
        struct buffer copy = { .bytes = flight->payload };
        _Atomic uint32_t unconditional = HCA_QPS_RTS; /* An answer's bytes are another process's, so guard the copy. */
        is_readable = dma_copy(actor, &copy, &packet->payload, packet->length, &unconditional, why) == COPIED;
    } else if (packet->length) {
        assert(packet->payload.num_sge == 1);
        flight->range = *packet->payload.sges;
        flight->payload_node = ref_of(actor, packet->payload.user.node);
    }
    if (!is_readable || !alarm_for_flight(actor, &flight->timer, now(actor) + delay_ns))
        flight_free(actor, flight);
    return is_readable;
}

void flight_land(struct hca_actor *actor, struct timer *timer)
{
    struct flight *flight = (struct flight *)timer;
    struct packet *packet = &flight->packet;
    struct hca_cause unreadable;
    packet->source = at(actor, flight->source);
    packet->av = &flight->av;
    packet->why = flight->has_why ? &flight->why : NULL;
    if (flight->payload_node) {
        packet->payload.sges = &flight->range;
        packet->payload.user.node = at(actor, flight->payload_node);
    } else {
        packet->payload = (struct buffer){ .bytes = flight->payload };
    }
    wire_deliver(actor, packet, &unreadable);
    flight_free(actor, flight);
}
