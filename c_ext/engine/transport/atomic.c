/*
 * Atomics. One in another process's memory takes a read and a write, so a device does one at a time, under a revocable
 * lock. As with rxe's atomic_ops_lock, they are atomic among themselves, but not against the CPU.
 */
#include "platform/revocable_lock.h"
#include "qp.h"

static enum copy_result read_and_write(const struct qp_view *view, const struct packet *packet,
                                       const struct buffer *target, uint64_t *old, struct hca_cause *why)
{
    uint64_t value = packet->compare_add;
    if (packet->kind != HCA_PACKET_ATOMIC_WRITE) {
        struct buffer fetched = { .bytes = (unsigned char *)old };
        enum copy_result result = dma_copy(view->actor, &fetched, target, sizeof(value), &view->ctx->state, why);
        if (result != COPIED || (packet->kind == HCA_PACKET_COMPARE_SWAP && *old != packet->compare_add))
            return result;
        value = packet->kind == HCA_PACKET_COMPARE_SWAP ? packet->swap : *old + packet->compare_add;
    }
    struct buffer stored = { .bytes = (unsigned char *)&value };
    return dma_copy(view->actor, target, &stored, sizeof(value), &view->ctx->state, why);
}

enum copy_result atomic_execute(const struct qp_view *view, const struct packet *packet, const struct buffer *target,
                                uint64_t *old, struct hca_cause *why)
{
    if (!is_shared(view->actor))
        return read_and_write(view, packet, target, old, why);
    for (;;) {
        revocable_lock(view->actor, &view->node->atomic_lock);
        enum copy_result result = read_and_write(view, packet, target, old, why);
        if (revocable_unlock(view->actor, &view->node->atomic_lock) || result != COPY_ABANDONED)
            return result; /* Otherwise the lock was revoked before the write, so start again. */
    }
}
