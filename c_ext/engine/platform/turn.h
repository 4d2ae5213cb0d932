/*
 * A turn is a lock for writing to a program's memory that can be taken from a holder that has stopped. Its holder
 * writes only with guarded copies, which check the turn and go through a system call that can be revoked.
 *
 * A holder that cannot simply start again commits the turn. It is then no longer taken away: whoever finds the holder
 * stopped finishes the job for it.
 */
#pragma once
#include "fabric.h"

/* A turn is 0 while free, or else its holder's seat with these. */
#define TURN_REVOKED (1u << 13)
#define TURN_COMMITTED (1u << 14)
#define TURN_JOB_SHIFT 15 /* tells one commitment from the holder's next */

static inline uint32_t turn_holder(uint32_t word)
{
    return word % TURN_REVOKED;
}

/* Returns 0 with the turn taken, or else the word of a committed turn whose holder has stopped. */
uint32_t turn_take(struct hca_actor *actor, _Atomic uint32_t *turn);

/* Each ends the holder's writing, and is false or 0 if the turn was taken away. turn_commit returns the new word. */
bool turn_end(struct hca_actor *actor, _Atomic uint32_t *turn);
uint32_t turn_commit(struct hca_actor *actor, _Atomic uint32_t *turn, uint32_t job);
