#include "counters.h"

/* Sizes in words. */
enum {
    LRH = 2,
    GRH = 10,
    BTH = 3,
    DETH = 2,
    XRCETH = 1,
    RETH = 4,
    AETH = 1,
    ATOMIC_ETH = 7,
    ATOMIC_ACK_ETH = 2,
    ICRC = 1
};

/* The headers that a run has once, not in every packet. */
static uint32_t extension_words(const struct packet *packet)
{
    uint32_t last = !!(packet->traits & (PACKET_IMMEDIATE | PACKET_INVALIDATE));
    switch (packet->kind) {
    case HCA_PACKET_SEND:
        return last + (is_datagram(packet->transport) ? DETH : 0);
    case HCA_PACKET_WRITE:
        return last + (packet->traits & PACKET_FIRST ? RETH : 0);
    case HCA_PACKET_READ:
    case HCA_PACKET_ATOMIC_WRITE:
        return RETH;
    case HCA_PACKET_COMPARE_SWAP:
    case HCA_PACKET_FETCH_ADD:
        return ATOMIC_ETH;
    case HCA_PACKET_READ_RESPONSE:
        return AETH * MIN(packet->count, 2);
    case HCA_PACKET_ATOMIC_ACK:
        return AETH + ATOMIC_ACK_ETH;
    default:
        return AETH;
    }
}

struct traffic traffic_of(const struct packet *packet)
{
    uint64_t packets = packets_on_wire(packet);
    uint32_t each =
        LRH + BTH + ICRC + (packet->av->is_global ? GRH : 0) + (packet->transport == HCA_QPT_XRC_SEND ? XRCETH : 0);
    return (struct traffic){ .words = packets * each + extension_words(packet) + (packet->length + 3) / 4,
                             .packets = packets,
                             .multicasts = is_multicast(packet->av->dlid) };
}

/* The block stays with the thread slot, and the next actor in that slot adds to it. */
COLD hca_ref traffic_block_create(struct hca_actor *actor, uint32_t port_index)
{
    hca_ref block = arena_alloc(actor, PORTS_PER_TRAFFIC_BLOCK * sizeof(struct traffic));
    store(&actor->thread_slot->traffic[port_index / PORTS_PER_TRAFFIC_BLOCK], block);
    return block;
}

COLD void count_error(struct hca_actor *actor, const struct port *port, enum hca_counter counter, uint32_t amount)
{
    port_records(actor, port)->errors[counter] += amount;
}

static struct traffic sent_from(const struct hca_actor *actor, const struct port *port)
{
    struct traffic sum = { 0 };
    for (uint32_t number = load(&actor->fabric->last_thread_slot); number; number--) {
        hca_ref block = load(&thread_slot_at(actor, number)->traffic[port->index / PORTS_PER_TRAFFIC_BLOCK]);
        if (!block)
            continue;
        struct traffic *total = (struct traffic *)at(actor, block) + port->index % PORTS_PER_TRAFFIC_BLOCK;
        sum.multicasts += __atomic_load_n(&total->multicasts, __ATOMIC_ACQUIRE);
        sum.packets += __atomic_load_n(&total->packets, __ATOMIC_RELAXED);
        sum.words += __atomic_load_n(&total->words, __ATOMIC_RELAXED);
    }
    return sum;
}

static void read_totals(const struct hca_actor *actor, const struct port *port, uint64_t *totals)
{
    struct traffic sent = sent_from(actor, port);
    struct traffic received = port->peer ? sent_from(actor, at(actor, port->peer)) : (struct traffic){ 0 };
    for (int counter = 0; counter < HCA_COUNTERS; counter++)
        totals[counter] = port_records(actor, port)->errors[counter];
    totals[HCA_COUNTER_XMIT_DATA] = sent.words;
    totals[HCA_COUNTER_RCV_DATA] = received.words;
    totals[HCA_COUNTER_XMIT_PACKETS] = sent.packets;
    totals[HCA_COUNTER_RCV_PACKETS] = received.packets;
    totals[HCA_COUNTER_UNICAST_XMIT_PACKETS] = sent.packets - sent.multicasts;
    totals[HCA_COUNTER_UNICAST_RCV_PACKETS] = received.packets - received.multicasts;
    totals[HCA_COUNTER_MULTICAST_XMIT_PACKETS] = sent.multicasts;
    totals[HCA_COUNTER_MULTICAST_RCV_PACKETS] = received.multicasts;
}

void hca_port_counters(struct hca_actor *actor, hca_ref node, uint8_t number, uint64_t *values)
{
    const struct port *port = port_at(actor, node, number);
    read_totals(actor, port, values);
    for (int counter = 0; counter < HCA_COUNTERS; counter++) {
        uint64_t cleared_at = port_records(actor, port)->cleared_at[counter];
        values[counter] -= MIN(cleared_at, values[counter]); /* Another actor may have cleared it meanwhile. */
    }
}

void hca_port_clear_counters(struct hca_actor *actor, hca_ref node, uint8_t number, uint32_t counters)
{
    const struct port *port = port_at(actor, node, number);
    uint64_t totals[HCA_COUNTERS];
    read_totals(actor, port, totals);
    for (int counter = 0; counter < HCA_COUNTERS; counter++)
        if (counters >> counter & 1)
            port_records(actor, port)->cleared_at[counter] = totals[counter];
}
