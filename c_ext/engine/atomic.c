/*
 * Atomics. One in another process's memory is a read and a write, so a device does one at a time: they are atomic among
 * themselves, though not against the CPU. The turn can be taken from a holder that has stopped, whose write then fails.
 */
#include "qp.h"

static void take_turn(struct hca_actor *actor, _Atomic uint32_t *turn)
{
    for (uint32_t turns = 0; !try_lock(actor, turn);) {
        uint32_t holder = load(turn);
        if (holder && wait_for(actor, holder, &turns) && atomic_compare_exchange_strong(turn, &holder, actor->number))
            break;
    }
    actor->atomic_turn = turn;
}

/* False if the turn had been taken away. */
static bool end_turn(struct hca_actor *actor)
{
    uint32_t holder = actor->number;
    bool was_ours = atomic_compare_exchange_strong(actor->atomic_turn, &holder, 0);
    actor->atomic_turn = NULL;
    return was_ours;
}

static enum copy_result read_and_write(const struct end *end, const struct packet *packet, const struct buffer *target,
                                       uint64_t *old, struct hca_cause *why)
{
    uint64_t value = packet->compare_add;
    if (packet->kind != HCA_PACKET_ATOMIC_WRITE) {
        struct buffer fetched = { .bytes = (unsigned char *)old };
        enum copy_result result = dma_copy(end->actor, &fetched, target, sizeof(value), &end->life->state, why);
        if (result != COPIED || (packet->kind == HCA_PACKET_COMPARE_SWAP && *old != packet->compare_add))
            return result;
        value = packet->kind == HCA_PACKET_COMPARE_SWAP ? packet->swap : *old + packet->compare_add;
    }
    struct buffer stored = { .bytes = (unsigned char *)&value };
    return dma_copy(end->actor, target, &stored, sizeof(value), &end->life->state, why);
}

enum copy_result atomic_execute(const struct end *end, const struct packet *packet, const struct buffer *target,
                                uint64_t *old, struct hca_cause *why)
{
    if (!end->actor->live)
        return read_and_write(end, packet, target, old, why);
    for (;;) {
        take_turn(end->actor, &end->node->atomic_turn);
        enum copy_result result = read_and_write(end, packet, target, old, why);
        if (end_turn(end->actor) || result != COPY_ABANDONED)
            return result;
    }
}
