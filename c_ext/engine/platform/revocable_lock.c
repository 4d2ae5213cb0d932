#include "revocable_lock.h"

static_assert(HCA_MAX_ACTORS < LOCK_REVOKED, "a slot number must fit below the flags");

/* The holder may have had SIGCONT just before it was revoked, and be in one last copy. */
static void await_last_copy(struct hca_actor *actor, uint32_t holder)
{
    struct thread_slot *slot = thread_slot_at(actor, holder);
    uint32_t copies = atomic_load(&slot->copies), spins = 0;
    while (holder != actor->number && copies & 1 && load(&slot->copies) == copies && !wait_for(actor, holder, &spins))
        continue;
}

uint32_t revocable_lock(struct hca_actor *actor, _Atomic uint32_t *write_lock)
{
    for (uint32_t spins = 0; !try_lock(actor, write_lock);) {
        uint32_t word = load(write_lock), holder = revocable_holder(word);
        if (word & LOCK_REVOKED) {
            await_last_copy(actor, holder);
            atomic_compare_exchange_strong(write_lock, &word, 0);
        } else if (holder && wait_for(actor, holder, &spins)) {
            if (word & LOCK_COMMITTED)
                return word;
            atomic_compare_exchange_strong(write_lock, &word, word | LOCK_REVOKED);
        }
    }
    actor->write_lock = is_supervisor(actor) ? NULL : write_lock; /* The supervisor is never revoked. */
    return 0;
}

static bool replace(struct hca_actor *actor, _Atomic uint32_t *write_lock, uint32_t word)
{
    uint32_t held = actor->number;
    actor->write_lock = NULL;
    return atomic_compare_exchange_strong(write_lock, &held, word);
}

bool revocable_unlock(struct hca_actor *actor, _Atomic uint32_t *write_lock)
{
    return replace(actor, write_lock, 0);
}

uint32_t revocable_commit(struct hca_actor *actor, _Atomic uint32_t *write_lock, uint32_t commit_id)
{
    uint32_t word = actor->number | LOCK_COMMITTED | commit_id << LOCK_COMMIT_ID_SHIFT;
    return replace(actor, write_lock, word) ? word : 0;
}
