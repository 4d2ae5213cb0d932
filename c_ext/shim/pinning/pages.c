/*
 * Which pages each region has pinned, and where they are now.
 *
 * A region is a list of extents, at first one. Those that the program still has mapped are also in an interval tree, by
 * their present addresses. Before a system call takes some away, their regions are frozen, so that the engine's copies
 * wait, and the pages are saved in a block. After the call the engine is told their new address. A block is unmapped
 * when its last region is deregistered.
 *
 * The tree has a lock of its own, so that a system call that concerns no region never waits for one that does. That
 * could deadlock: under userfaultfd, munmap returns only once another thread has read its event.
 */
#include <sys/param.h>

#include "pinning.h"

#define SLAB_BYTES (64 << 10)

struct extent {
    struct interval range;
    struct pin *pin;
    struct block *block; /* NULL while it is in the tree */
    struct hca_relocation pages;
    enum page_effect effect; /* of the change that is under way */
    struct extent *next_in_pin, *next_in_change;
};

struct pin {
    struct hca_actor *actor; /* NULL once released */
    struct hca_pinned_region region;
    const struct ibv_context *context;
    struct extent *extents;
    pid_t owner;
    LIST_ENTRY(pin) link;
};

union slot {
    struct extent extent;
    struct block block;
    union slot *next_free;
};

/* STATE_LOCK guards everything but the tree, and is taken first. */
enum lock { STATE_LOCK, TREE_LOCK, LOCKS };

static struct {
    _Atomic uint32_t locks[LOCKS];
    struct interval *tree;
    LIST_HEAD(, pin) pins;
    struct hca_actor *shared_actor;
    union slot *free_slots;
} state;

/* The process that `state` describes. A child inherits the state but not the regions, even if no fork handler runs. */
static _Atomic pid_t owner;

/* A SIGSEGV handler, or a library that we call, may unmap memory while this thread holds a lock. */
static _Thread_local bool is_held[LOCKS];

/* A futex, because libc calls us as a thread ends, when ThreadSanitizer's pthread_mutex_lock would crash. */
enum { UNLOCKED, LOCKED, CONTENDED };

static void lock(enum lock which)
{
    _Atomic uint32_t *word = &state.locks[which];
    enter_critical();
    is_held[which] = true;
    if (!atomic_compare_exchange_strong(word, &(uint32_t){ UNLOCKED }, LOCKED))
        while (atomic_exchange(word, CONTENDED) != UNLOCKED)
            KERNEL(futex, (long)word, FUTEX_WAIT_PRIVATE, CONTENDED);
}

static void unlock(enum lock which)
{
    if (atomic_exchange(&state.locks[which], UNLOCKED) == CONTENDED)
        KERNEL(futex, (long)&state.locks[which], FUTEX_WAKE_PRIVATE, 1);
    is_held[which] = false;
    leave_critical();
}

static void add_to_tree(struct extent *extent)
{
    lock(TREE_LOCK);
    interval_insert(&state.tree, &extent->range);
    unlock(TREE_LOCK);
}

static void remove_from_tree(struct extent *extent)
{
    lock(TREE_LOCK);
    interval_remove(&state.tree, &extent->range);
    unlock(TREE_LOCK);
}

static struct extent *first_extent(uintptr_t start, uintptr_t end)
{
    lock(TREE_LOCK);
    struct interval *found = start < end ? interval_find(state.tree, start, end) : NULL;
    unlock(TREE_LOCK);
    return (struct extent *)found;
}

bool has_pinned_pages(uintptr_t start, uintptr_t end)
{
    return owner && !is_held[TREE_LOCK] && owner == getpid() && first_extent(start, end);
}

/* ---- An allocator that is safe inside malloc ---- */

static void free_slot(void *memory)
{
    union slot *slot = memory;
    slot->next_free = state.free_slots;
    state.free_slots = slot;
}

/* Whether the next three calls of take_slot will succeed, which is enough to cut an extent twice and keep it. */
static bool reserve_slots(void)
{
    union slot *first = state.free_slots;
    if (first && first->next_free && first->next_free->next_free)
        return true;
    union slot *slab = (union slot *)map_scratch(SLAB_BYTES);
    for (size_t i = 0; slab && i < SLAB_BYTES / sizeof *slab; i++)
        free_slot(&slab[i]);
    return slab;
}

static void *take_slot(void)
{
    union slot *slot = state.free_slots;
    state.free_slots = slot->next_free;
    return slot;
}

static void leave_block(struct extent *extent)
{
    struct block *block = extent->block;
    extent->block = NULL;
    if (!--block->users) {
        unmap_block(block);
        free_slot(block);
    }
}

/* ---- Changes ---- */

static void report_relocation(struct extent *extent)
{
    const struct block *block = extent->block;
    extent->pages.length = extent->range.end - extent->range.start;
    extent->pages.address = extent->range.start;
    if (block)
        extent->pages.address = block->address ? block->address + (extent->range.start - block->registered_at) : 0;
    hca_mr_relocate(extent->pin->actor, &extent->pin->region, &extent->pages);
}

/* Returns the upper part. Neither is in the tree. */
static struct extent *split(struct extent *lower, uintptr_t address)
{
    struct extent *upper = take_slot();
    *upper = *lower;
    upper->range.start = lower->range.end = address;
    upper->pages.registered_at += address - lower->range.start;
    return lower->next_in_pin = upper;
}

/* Move the lowest extent within the range from the tree to the change, and freeze its region. */
static struct extent *take_extent(struct page_change *change, uintptr_t start, uintptr_t end)
{
    struct extent *extent = first_extent(start, end);
    if (!extent || !reserve_slots())
        return NULL;
    /* Other threads must find the parts that stay, all along. */
    lock(TREE_LOCK);
    interval_remove(&state.tree, &extent->range);
    if (extent->range.start < start) {
        struct extent *lower = extent;
        extent = split(lower, start);
        interval_insert(&state.tree, &lower->range);
    }
    if (extent->range.end > end)
        interval_insert(&state.tree, &split(extent, end)->range);
    unlock(TREE_LOCK);
    extent->next_in_change = change->extents;
    change->extents = extent;
    hca_mr_freeze(extent->pin->actor, &extent->pin->region, gettid());
    return extent;
}

/* The range lies in one mapping. Each run of extents that overlap each other gets one block. */
static void prepare_mapping(struct page_change *change, uintptr_t start, uintptr_t end, enum page_effect effect,
                            bool is_shared)
{
    if (effect == PAGES_DISCARDED && is_shared)
        return;
    /* The kernel can be made to write to read-only pages only if they are private. */
    bool needs_block = effect == PAGES_PROTECTED ? is_shared : effect != PAGES_MOVED;
    struct block *block = NULL;
    for (struct extent *extent; (extent = take_extent(change, start, end));) {
        extent->effect = effect;
        if (needs_block) {
            if (!block)
                *(block = take_slot()) = (struct block){ .registered_at = extent->range.start };
            block->length = MAX(block->length, extent->range.end - block->registered_at);
            block->users++;
            extent->block = block;
            if (first_extent(start, block->registered_at + block->length))
                continue;
        }
        if (!embedder)
            hca_quiesce(extent->pin->actor);
        if (block)
            fill_block(block, effect, is_shared);
        block = NULL;
    }
}

static NOINLINE void prepare_range(struct page_change *change, uintptr_t start, uintptr_t end, enum page_effect effect)
{
    bool is_listed = false;
    if (effect != PAGES_MOVED)
        FOR_EACH_MAPPING (mapping) {
            if (mapping.start >= end)
                return;
            prepare_mapping(change, MAX(start, mapping.start), MIN(end, mapping.end), effect, mapping.is_shared);
            is_listed = true;
        }
    if (!is_listed)
        prepare_mapping(change, start, end, effect, false);
}

void prepare_page_change(struct page_change *change, uintptr_t start, uintptr_t end, enum page_effect effect)
{
    if ((is_held[STATE_LOCK] && !change->is_locked) || !has_pinned_pages(start, end))
        return;
    PRESERVE_ERRNO;
    if (!change->is_locked)
        lock(STATE_LOCK);
    change->is_locked = true;
    prepare_range(change, start, end, effect);
}

static void commit(struct extent *extent, intptr_t distance, uint32_t callsite)
{
    struct hca_relocation *pages = &extent->pages;
    if (extent->effect == PAGES_MOVED) {
        if (!distance)
            return;
        extent->range.start += distance;
        extent->range.end += distance;
    }
    if (extent->effect == PAGES_PROTECTED) {
        if (extent->block && !extent->block->address)
            leave_block(extent);
        if (pages->state >= HCA_PAGES_PROTECTED && !extent->block)
            return;
        pages->state = MAX(pages->state, HCA_PAGES_PROTECTED);
    } else if (pages->state != HCA_PAGES_GONE) {
        pages->state = HCA_PAGES_GONE;
        pages->unmapped_callsite = callsite;
    }
    report_relocation(extent);
}

void finish_page_change(struct page_change *change, bool has_happened, intptr_t distance)
{
    PRESERVE_ERRNO;
    struct hca_actor *actor = NULL;
    uint32_t callsite = 0;
    for (struct extent *extent = change->extents; extent; extent = extent->next_in_change) {
        if (extent->pin->actor != actor)
            callsite = callsite_in_libc(actor = extent->pin->actor);
        if (has_happened)
            commit(extent, distance, callsite);
        else if (extent->block)
            leave_block(extent);
        if (!extent->block)
            add_to_tree(extent);
    }
    for (struct extent *extent = change->extents; extent; extent = extent->next_in_change)
        hca_mr_thaw(extent->pin->actor, &extent->pin->region);
    unlock(STATE_LOCK);
}

/* ---- Regions ---- */

static void release(struct pin *pin)
{
    for (struct extent *extent = pin->extents, *next; extent; extent = next) {
        next = extent->next_in_pin;
        if (extent->block)
            leave_block(extent);
        else
            remove_from_tree(extent);
        free_slot(extent);
    }
    LIST_REMOVE(pin, link);
    pin->extents = NULL;
    pin->actor = NULL;
}

static void release_matching(const struct hca_actor *actor, const struct ibv_context *context)
{
    if (owner != getpid())
        return;
    lock(STATE_LOCK);
    for (struct pin *pin = LIST_FIRST(&state.pins), *next; pin; pin = next) {
        next = LIST_NEXT(pin, link);
        if (pin->actor == actor || pin->context == context)
            release(pin);
    }
    unlock(STATE_LOCK);
}

static void release_fabric(struct hca_actor *actor)
{
    release_matching(actor, NULL);
}

void unpin_context(const struct ibv_context *context)
{
    release_matching(NULL, context);
}

/* The actor through which all threads report page changes. The first call in a process resets `state`. */
static struct hca_actor *pages_actor(struct hca_actor *caller)
{
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    if (owner != getpid()) {
        lock_critical(&mutex);
        if (owner != getpid()) {
            state = (__typeof__(state)){ 0 };
            state.shared_actor = embedder ? NULL : hca_pages_actor(caller, NULL);
            owner = embedder || state.shared_actor ? getpid() : 0;
        }
        unlock_critical(&mutex);
    }
    return embedder ? hca_pages_actor(caller, release_fabric) : state.shared_actor;
}

static struct hca_pinned_region region_of(const struct mr *mr)
{
    return (struct hca_pinned_region){ mr->ref, mr->verbs.lkey, (uintptr_t)mr->verbs.addr };
}

bool pin_region(struct mr *mr)
{
    if (mr->access & IBV_ACCESS_ON_DEMAND)
        return true;
    struct hca_actor *caller = actor_for(mr->id), *actor = caller ? pages_actor(caller) : NULL;
    struct pin *pin = actor ? malloc(sizeof *pin) : NULL;
    if (!pin)
        return false;
    uintptr_t start = page_floor((uintptr_t)mr->verbs.addr);
    uintptr_t end = page_ceiling((uintptr_t)mr->verbs.addr + mr->verbs.length);
    hook_ucx_brk(start);
    bool may_vanish = !is_libc_patched || has_truncatable_pages(start, end);
    struct hca_relocation pages = { .registered_at = start,
                                    .state = may_vanish ? HCA_PAGES_MAY_VANISH : HCA_PAGES_IN_PLACE,
                                    .registered_callsite = registration_callsite(caller) };
    *pin = (struct pin){ .actor = actor, .region = region_of(mr), .context = mr->verbs.context, .owner = owner };

    lock(STATE_LOCK);
    if (reserve_slots()) {
        *(pin->extents = take_slot()) =
            (struct extent){ .range = { .start = start, .end = end }, .pin = pin, .pages = pages };
        add_to_tree(pin->extents);
        if (pages.state != HCA_PAGES_IN_PLACE)
            report_relocation(pin->extents);
        LIST_INSERT_HEAD(&state.pins, pin, link);
        mr->pin = pin;
    }
    unlock(STATE_LOCK);
    if (!mr->pin)
        free(pin);
    return mr->pin;
}

void repin_region(struct mr *mr)
{
    lock(STATE_LOCK);
    mr->pin->region = region_of(mr);
    for (struct extent *extent = mr->pin->extents; extent; extent = extent->next_in_pin)
        if (extent->pages.state != HCA_PAGES_IN_PLACE)
            report_relocation(extent);
    unlock(STATE_LOCK);
}

void unpin_region(struct mr *mr)
{
    if (mr->pin && mr->pin->owner == getpid()) {
        lock(STATE_LOCK);
        if (mr->pin->actor)
            release(mr->pin);
        unlock(STATE_LOCK);
    }
    free(mr->pin);
    mr->pin = NULL;
}
