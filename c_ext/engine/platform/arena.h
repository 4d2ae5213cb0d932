/* Allocation of blocks in the arena, which any actor may do without a lock, and sparse tables built on it. */
#pragma once
#include "actor.h"

/* Blocks are a power of two in size, and aligned to it up to this. */
#define ARENA_ALIGNMENT 32768

/* These return 0 when the arena is full. Only the first `zeroed` bytes are cleared; untouched pages cost nothing. */
hca_ref arena_alloc_raw(struct hca_actor *actor, uint64_t bytes, uint64_t zeroed);

static inline hca_ref arena_alloc(struct hca_actor *actor, uint64_t bytes)
{
    return arena_alloc_raw(actor, bytes, bytes);
}

/* For a block that no other actor can be looking at. */
void arena_free(struct hca_actor *actor, hca_ref block, uint64_t bytes);

/*
 * Supervisor only, like kfree_rcu: free a block, already unreachable, once every actor that may have reached it has
 * called leave(). Other retired blocks may go on referring to it only if they were allocated no earlier.
 */
void arena_retire(struct hca_actor *actor, hca_ref block, uint64_t bytes);

/* Likewise, calling `finish` on the block first, for one that owns blocks which those actors may still add to. */
typedef void (*finisher)(struct hca_actor *actor, void *block);
void arena_retire_with(struct hca_actor *actor, hca_ref block, uint64_t bytes, finisher finish);

/* Likewise, for a block that is still referred to by an older one, `referrer`, which is also being retired. */
#define ANY_REFERRER 0 /* for when any block may refer to it, as in a list that grows at its end */
void arena_retire_behind(struct hca_actor *actor, hca_ref block, uint64_t bytes, hca_ref referrer);

#define TABLE_BITS 10
#define TABLE_FANOUT (1u << TABLE_BITS)
#define TABLE_ROOTS 64

/* A radix tree from 26-bit indexes to references. The supervisor writes it while others read. It never shrinks. */
struct table {
    _Atomic hca_ref roots[TABLE_ROOTS];
};

static inline void *table_get(const struct hca_actor *actor, struct table *table, uint32_t index)
{
    hca_ref ref = index >> 2 * TABLE_BITS < TABLE_ROOTS ? load(&table->roots[index >> 2 * TABLE_BITS]) : 0;
    if (ref)
        ref = load((_Atomic hca_ref *)at(actor, ref) + (index >> TABLE_BITS) % TABLE_FANOUT);
    if (ref)
        ref = load((_Atomic hca_ref *)at(actor, ref) + index % TABLE_FANOUT);
    return ref ? at(actor, ref) : NULL;
}

bool table_set(struct hca_actor *actor, struct table *table, uint32_t index, hca_ref value);
