/*
 * A turn is a lock for writing to a program's memory that can be taken from a holder that has stopped. Its holder
 * writes only with guarded copies, which check the turn and go through a system call that can be revoked.
 *
 * A holder that cannot simply start again commits the turn. It is then no longer taken away: whoever finds the holder
 * stopped finishes the job for it.
 */
#pragma once
#include "fabric.h"

/* A turn is 0 while free, or else its holder's thread slot with these. */
#define LOCK_REVOKED (1u << 13)
#define LOCK_COMMITTED (1u << 14)
#define LOCK_JOB_SHIFT 15 /* tells one commitment from the holder's next */

static inline uint32_t revocable_holder(uint32_t word)
{
    return word % LOCK_REVOKED;
}

/* Returns 0 with the turn taken, or else the word of a committed turn whose holder has stopped. */
uint32_t revocable_lock(struct hca_actor *actor, _Atomic uint32_t *write_lock);

/* Each ends the holder's writing, and is false or 0 if the turn was taken away. revocable_commit returns the new word.
 */
bool revocable_unlock(struct hca_actor *actor, _Atomic uint32_t *write_lock);
uint32_t revocable_commit(struct hca_actor *actor, _Atomic uint32_t *write_lock, uint32_t job);
