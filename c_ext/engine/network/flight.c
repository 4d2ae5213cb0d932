/*
 * Packets that arrive later: every answer in virtual time, and whatever an impairment delays.
 *
 * A delayed packet carries its bytes, since its request may complete and its buffer be reused before it lands. An
 * answer on its plain way does not, so a READ takes its data as late as it may, and a missing fence shows.
 */
#include "firmware/management.h"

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

/* *made is 0 if the packet was dropped, or its payload could not be read. */
static bool flight_create(struct hca_actor *actor, const struct packet *packet, bool snapshot, hca_ref *made,
                          struct hca_cause *why)
{
    *made = 0;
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

    if (packet->length && !snapshot) {
        assert(packet->payload.num_sge == 1);
        flight->range = *packet->payload.sges;
        flight->payload_node = ref_of(actor, packet->payload.user.node);
    } else if (packet->length && !dma_snapshot(actor, flight->payload, &packet->payload, packet->length, why)) {
        flight_free(actor, flight);
        return false;
    }
    *made = ref;
    return true;
}

bool flight_hold(struct hca_actor *actor, const struct packet *packet, hca_ref *held, struct hca_cause *why)
{
    return flight_create(actor, packet, true, held, why);
}

bool flight_launch(struct hca_actor *actor, const struct packet *packet, int64_t delay_ns, bool snapshot,
                   struct hca_cause *why)
{
    hca_ref ref;
    bool is_readable = flight_create(actor, packet, snapshot, &ref, why);
    if (ref && !alarm_for_flight(actor, at(actor, ref), now(actor) + delay_ns))
        flight_free(actor, at(actor, ref));
    return is_readable;
}

static struct packet *unpack(struct hca_actor *actor, struct flight *flight)
{
    struct packet *packet = &flight->packet;
    packet->source = at(actor, flight->source);
    packet->av = &flight->av;
    packet->why = flight->has_why ? &flight->why : NULL;
    if (flight->payload_node) {
        packet->payload.sges = &flight->range;
        packet->payload.user.node = at(actor, flight->payload_node);
    } else {
        packet->payload = (struct buffer){ .bytes = flight->payload };
    }
    return packet;
}

const struct packet *flight_packet(struct hca_actor *actor, struct timer *timer)
{
    return unpack(actor, (struct flight *)timer);
}

void flight_land(struct hca_actor *actor, struct timer *timer)
{
    struct hca_cause unreadable;
    struct packet *packet = unpack(actor, (struct flight *)timer);
    if (unlikely(packet->traits & PACKET_UNSENT))
        firmware_transmit(actor, packet);
    else
        wire_deliver(actor, packet, &unreadable);
    flight_free(actor, (struct flight *)timer);
}

void hca_held_describe(struct hca_actor *actor, hca_ref held, struct hca_packet_info *info)
{
    const struct packet *packet = unpack(actor, at(actor, held));
    *info = (struct hca_packet_info){ .kind = packet->kind,
                                      .transport = packet->transport,
                                      .node = port_node(actor, packet->source)->config.id,
                                      .slid = packet->av->network ? 0 : packet->slid,
                                      .dlid = packet->av->network ? 0 : packet->av->dlid,
                                      .src_qp = packet->src_qp,
                                      .dest_qp = packet->dest_qp,
                                      .psn = packet->psn,
                                      .first = packet->traits & PACKET_FIRST,
                                      .last = packet->traits & PACKET_LAST,
                                      .length = packet->length,
                                      .payload = packet->payload.bytes };
}

void hca_held_resume(struct hca_actor *actor, hca_ref held, uint32_t rule_id, bool agreed)
{
    const struct packet *packet = unpack(actor, at(actor, held));
    struct hca_cause why;
    struct qp *qp;
    /* A rule may now fail a request that its requester has already sent. */
    if (!rules_apply(actor, packet, rule_id + !agreed, agreed, &why) && (qp = origin_qp(actor, &packet->origin)))
        completer_fail_sent(actor, qp, packet->psn, &why);
    hca_held_discard(actor, held);
}

void hca_held_discard(struct hca_actor *actor, hca_ref held)
{
    flight_free(actor, at(actor, held));
}
