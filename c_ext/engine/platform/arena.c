/*
 * Each power-of-two size has a stack of free blocks; new ones come off the top of the arena, where pages are still
 * zero. A stack's head carries a change count beside the reference, against the ABA problem.
 *
 * A retired block is freed once every actor that was inside the engine at the time has left. One that is stopped there
 * may never leave, but it can have seen only what lay below the top of the arena when it stopped. So it holds back just
 * those blocks, and all that are made and destroyed above them meanwhile are reused.
 */
#include "arena.h"

#define RECLAIM_INTERVAL 64 /* blocks retired, at the least, between two scans for stopped actors */

struct retired {
    hca_ref next;
    hca_ref block;
    hca_ref reached_from; /* the lowest block that leads to it, which may be itself */
    bool is_held;         /* during a scan: a stopped actor may be using it */
    uint64_t bytes;
    uint64_t epoch;
    finisher finish; /* an address in the supervisor, which alone reads it */
};

static unsigned size_class(uint64_t bytes)
{
    return bytes <= LINE ? 0 : 64 - (unsigned)__builtin_clzll((bytes - 1) / LINE);
}

static uint64_t next_head(uint64_t head, hca_ref block)
{
    return ((head >> 32) + 1) << 32 | block;
}

static hca_ref pop_free(struct hca_actor *actor, unsigned class)
{
    _Atomic uint64_t *stack = &actor->fabric->free_blocks[class];
    uint64_t head = load(stack);
    while ((hca_ref)head) {
        hca_ref below = load((_Atomic hca_ref *)at(actor, (hca_ref)head));
        if (atomic_compare_exchange_weak(stack, &head, next_head(head, below)))
            break;
    }
    return (hca_ref)head;
}

static hca_ref take_from_top(struct fabric *fabric, uint64_t lines)
{
    uint64_t alignment = lines >= ARENA_ALIGNMENT / LINE ? ARENA_ALIGNMENT / LINE : 1;
    uint64_t top = load(&fabric->top), start;
    do {
        start = (top + alignment - 1) & -alignment;
        if (start + lines > ARENA_BYTES / LINE)
            return 0;
    } while (!atomic_compare_exchange_weak(&fabric->top, &top, start + lines));
    return (hca_ref)start;
}

static uint64_t oldest_entry(struct hca_actor *actor)
{
    uint64_t oldest = UINT64_MAX;
    for (uint32_t number = load(&actor->fabric->last_thread_slot); number; number--) {
        uint64_t entered = load(&thread_slot_at(actor, number)->entered);
        if (entered)
            oldest = MIN(oldest, entered);
    }
    return oldest;
}

hca_ref arena_alloc_raw(struct hca_actor *actor, uint64_t bytes, uint64_t zeroed)
{
    unsigned class = size_class(bytes);
    if (class >= SIZE_CLASSES)
        return 0;
    hca_ref block = pop_free(actor, class);
    if (!block)
        return take_from_top(actor->fabric, UINT64_C(1) << class);
#ifdef __SANITIZE_THREAD__
    oldest_entry(actor); /* Repeat the loads that made it safe to free, which TSan missed in the other process. */
#endif
    memset(at(actor, block), 0, zeroed);
    return block;
}

void arena_free(struct hca_actor *actor, hca_ref block, uint64_t bytes)
{
    if (!block)
        return;
    _Atomic uint64_t *stack = &actor->fabric->free_blocks[size_class(bytes)];
    uint64_t head = load(stack);
    do
        store((_Atomic hca_ref *)at(actor, block), (hca_ref)head);
    while (!atomic_compare_exchange_weak(stack, &head, next_head(head, block)));
}

static void dispose(struct hca_actor *actor, const struct retired *retired)
{
    if (retired->finish)
        retired->finish(actor, at(actor, retired->block));
    arena_free(actor, retired->block, retired->bytes);
}

/* Dispose of the retired block at *link, and take it out of the list. */
static void reclaim_at(struct hca_actor *actor, hca_ref *link)
{
    hca_ref record = *link;
    struct retired retired = *(struct retired *)at(actor, record);
    *link = retired.next;
    actor->fabric->retired_count--;
    dispose(actor, &retired);
    arena_free(actor, record, sizeof(retired));
}

/* The lowest block that the thread in this slot cannot have seen, as it has been stopped since before that was made. */
static uint64_t horizon_of(struct hca_actor *actor, struct thread_slot *slot, uint64_t entered)
{
    uint64_t sleeps = slot == actor->thread_slot ? 0 : actor->platform->count_sleeps(slot);
    struct stall *stall = &slot->stall;
    if (!sleeps || sleeps != stall->sleeps || entered != stall->entered)
        *stall = (struct stall){ entered, sleeps, load(&actor->fabric->top) };
    return sleeps ? stall->top : UINT64_MAX;
}

/* Reclaim the blocks that are held back only by actors who were stopped before they were made. */
static void scan_retired(struct hca_actor *actor)
{
    struct fabric *fabric = actor->fabric;
    for (uint32_t number = load(&fabric->last_thread_slot); number; number--) {
        struct thread_slot *slot = thread_slot_at(actor, number);
        uint64_t entered = load(&slot->entered);
        if (!entered)
            continue;
        uint64_t horizon = horizon_of(actor, slot, entered);
        for (hca_ref next = fabric->oldest_retired; next;) {
            struct retired *retired = at(actor, next);
            retired->is_held |= retired->epoch >= entered && retired->reached_from < horizon;
            next = retired->next;
        }
    }
    for (hca_ref *link = &fabric->oldest_retired; *link;) {
        struct retired *retired = at(actor, *link);
        if (!retired->is_held) {
            reclaim_at(actor, link);
            continue;
        }
        retired->is_held = false;
        fabric->newest_retired = *link;
        link = &retired->next;
    }
    fabric->retired_after_scan = fabric->retired_count;
}

static void reclaim(struct hca_actor *actor)
{
    struct fabric *fabric = actor->fabric;
    uint64_t oldest = oldest_entry(actor);
    while (fabric->oldest_retired && ((struct retired *)at(actor, fabric->oldest_retired))->epoch < oldest)
        reclaim_at(actor, &fabric->oldest_retired);
    /* Scans grow rarer as more is held, so that their cost for each block stays the same. */
    uint32_t held = fabric->retired_after_scan = MIN(fabric->retired_after_scan, fabric->retired_count);
    if (fabric->retired_count - held >= RECLAIM_INTERVAL + held / 8)
        scan_retired(actor);
}

static void retire(struct hca_actor *actor, struct retired retired)
{
    struct fabric *fabric = actor->fabric;
    retired.epoch = fabric->epoch++;
    if (!is_shared(actor)) {
        dispose(actor, &retired);
        return;
    }
    hca_ref record = retired.block ? arena_alloc(actor, sizeof(struct retired)) : 0;
    if (!record)
        return; /* With the arena full, losing the block is the safe choice. */
    *(struct retired *)at(actor, record) = retired;
    if (fabric->oldest_retired)
        ((struct retired *)at(actor, fabric->newest_retired))->next = record;
    else
        fabric->oldest_retired = record;
    fabric->newest_retired = record;
    fabric->retired_count++;
    reclaim(actor);
}

void arena_retire(struct hca_actor *actor, hca_ref block, uint64_t bytes)
{
    arena_retire_with(actor, block, bytes, NULL);
}

void arena_retire_with(struct hca_actor *actor, hca_ref block, uint64_t bytes, finisher finish)
{
    retire(actor, (struct retired){ .block = block, .reached_from = block, .bytes = bytes, .finish = finish });
}

void arena_retire_behind(struct hca_actor *actor, hca_ref block, uint64_t bytes, hca_ref referrer)
{
    retire(actor, (struct retired){ .block = block, .reached_from = MIN(block, referrer), .bytes = bytes });
}

bool table_set(struct hca_actor *actor, struct table *table, uint32_t index, hca_ref value)
{
    assert(index >> 2 * TABLE_BITS < TABLE_ROOTS);
    _Atomic hca_ref *slot = &table->roots[index >> 2 * TABLE_BITS];
    for (int shift = TABLE_BITS; shift >= 0; shift -= TABLE_BITS) {
        if (!load(slot))
            store(slot, arena_alloc(actor, TABLE_FANOUT * sizeof(hca_ref)));
        if (!load(slot))
            return false;
        slot = (_Atomic hca_ref *)at(actor, load(slot)) + (index >> shift) % TABLE_FANOUT;
    }
    store(slot, value);
    return true;
}
