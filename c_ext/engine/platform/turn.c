#include "turn.h"
#include <hca/live.h>

static_assert(HCA_MAX_ACTORS < TURN_REVOKED, "a seat's number must fit in a turn");

/* The holder may have been continued just before it was revoked, and be in one last copy. */
static void await_last_copy(struct hca_actor *actor, uint32_t holder)
{
    struct seat *seat = seat_at(actor, holder);
    uint32_t copies = atomic_load(&seat->copies), turns = 0;
    while (holder != actor->number && copies & 1 && load(&seat->copies) == copies && !wait_for(actor, holder, &turns))
        continue;
}

uint32_t turn_take(struct hca_actor *actor, _Atomic uint32_t *turn)
{
    for (uint32_t turns = 0; !try_lock(actor, turn);) {
        uint32_t word = load(turn), holder = turn_holder(word);
        if (word & TURN_REVOKED) {
            await_last_copy(actor, holder);
            atomic_compare_exchange_strong(turn, &word, 0);
        } else if (holder && wait_for(actor, holder, &turns)) {
            if (word & TURN_COMMITTED)
                return word;
            atomic_compare_exchange_strong(turn, &word, word | TURN_REVOKED);
        }
    }
    actor->turn = is_driver(actor) ? NULL : turn; /* Nobody goes on without the driver. */
    return 0;
}

static bool replace(struct hca_actor *actor, _Atomic uint32_t *turn, uint32_t word)
{
    uint32_t held = actor->number;
    actor->turn = NULL;
    return atomic_compare_exchange_strong(turn, &held, word);
}

bool turn_end(struct hca_actor *actor, _Atomic uint32_t *turn)
{
    return replace(actor, turn, 0);
}

uint32_t turn_commit(struct hca_actor *actor, _Atomic uint32_t *turn, uint32_t job)
{
    uint32_t word = actor->number | TURN_COMMITTED | job << TURN_JOB_SHIFT;
    return replace(actor, turn, word) ? word : 0;
}
