/*
 * A lock for writing to a program's memory, which can be taken away from a holder that has stopped. The holder writes
 * only with dma_copy, which checks that the lock is still held and goes through a system call that can be revoked.
 *
 * A holder that could not simply start again commits the lock. It is then no longer taken away: whoever finds the
 * holder stopped finishes its work for it.
 */
#pragma once
#include "actor.h"

/* The lock word is 0 while free, or else its holder's thread slot number with these bits. */
#define LOCK_REVOKED (1u << 13)
#define LOCK_COMMITTED (1u << 14)
#define LOCK_COMMIT_ID_SHIFT 15 /* a number from here up tells one commit from the holder's next */

static inline uint32_t revocable_holder(uint32_t word)
{
    return word % LOCK_REVOKED;
}

/* Returns 0 with the lock taken, or else the word of a committed lock whose holder has stopped. */
uint32_t revocable_lock(struct hca_actor *actor, _Atomic uint32_t *write_lock);

/* Each ends the holder's writing, and gives false or 0 if the lock was revoked. A commit gives the new word. */
bool revocable_unlock(struct hca_actor *actor, _Atomic uint32_t *write_lock);
uint32_t revocable_commit(struct hca_actor *actor, _Atomic uint32_t *write_lock, uint32_t commit_id);
