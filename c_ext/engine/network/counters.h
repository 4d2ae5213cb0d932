/*
 * Port counters.
 *
 * Each actor keeps its own tally of what it has sent out of each port, so counting shares no cache line and needs no
 * atomic add. A reader sums the tallies. What a port received is what its peer sent. Errors are rare, and are shared.
 */
#pragma once
#include "transport/qp.h"

struct traffic {
    _Alignas(32) uint64_t words; /* of four bytes */
    uint64_t packets;
    uint64_t multicasts;
};

/* A READ request takes a PSN for each packet of its response. */
static inline uint32_t packets_on_wire(const struct packet *packet)
{
    return packet->kind == HCA_PACKET_READ ? 1 : packet->count;
}

struct traffic traffic_of(const struct packet *packet);
hca_ref traffic_block_create(struct hca_actor *actor, uint32_t port_index);

static inline void tally(uint64_t *total, uint64_t amount)
{
    __atomic_store_n(total, *total + amount, __ATOMIC_RELAXED);
}

static inline void count_traffic(struct hca_actor *actor, uint32_t port_index, const struct traffic *run)
{
    hca_ref block = load(&actor->thread_slot->traffic[port_index / PORTS_PER_TRAFFIC_BLOCK]);
    if (unlikely(!block) && !(block = traffic_block_create(actor, port_index)))
        return;
    struct traffic *total = (struct traffic *)at(actor, block) + port_index % PORTS_PER_TRAFFIC_BLOCK;
    tally(&total->words, run->words);
    tally(&total->packets, run->packets);
    if (run->multicasts)
        tally(&total->multicasts, run->multicasts);
}

void count_error(struct hca_actor *actor, const struct port *port, enum hca_counter counter, uint32_t amount);
