/*
 * Keeping a region's pages for the device, as pinning does, when the program gives them up.
 *
 * Each region is a list of extents, at first one. Those whose pages the program still has are also in a tree, by their
 * present addresses. Before a system call takes some away, their regions are frozen and the pages are moved, mapped
 * again or copied to a block of ours. After it the engine is told where they are. A block goes with its last region.
 *
 * The tree has a lock of its own, so that a call that concerns no region never waits for one that does. That one may
 * be waiting for it: under userfaultfd, munmap returns only once another thread has read of it.
 */
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/param.h>

#include "pinning.h"

#define SLAB_BYTES (64 << 10)
#define FIRST_HINT (UINT64_C(20) << 40) /* far from any address that the program may expect to be free */
#define HINT_SPAN (UINT64_C(8) << 40)

/* Overlapping regions share one, as they shared the pages. */
struct block {
    uintptr_t origin, address; /* the address is 0 if the pages could not be kept */
    size_t length;
    size_t users;
};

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

static struct {
    _Atomic uint32_t lock; /* guards all but the tree, and comes before its lock */
    _Atomic uint32_t tree_lock;
    struct interval *tree;
    LIST_HEAD(, pin) pins;
    struct hca_actor *live_actor;
    union slot *free_slots;
} state;

static uint64_t hint_offset;

/* The child of a fork has the state but none of the regions. This also holds where no fork handler runs. */
static _Atomic pid_t owner;

/* A fault's handler, or a library that we call, may unmap memory while this thread holds a lock. */
static _Thread_local bool holds_lock, holds_tree_lock;

/* Not a pthread mutex: libc calls us as a thread ends, when ThreadSanitizer's wrappers of those would crash. */
enum { UNLOCKED, LOCKED, CONTENDED };

static void take_lock(_Atomic uint32_t *lock)
{
    if (!atomic_compare_exchange_strong(lock, &(uint32_t){ UNLOCKED }, LOCKED))
        while (atomic_exchange(lock, CONTENDED) != UNLOCKED)
            KERNEL(futex, (long)lock, FUTEX_WAIT_PRIVATE, CONTENDED);
}

static void drop_lock(_Atomic uint32_t *lock)
{
    if (atomic_exchange(lock, UNLOCKED) == CONTENDED)
        KERNEL(futex, (long)lock, FUTEX_WAKE_PRIVATE, 1);
}

static void lock_pages(void)
{
    enter_critical();
    holds_lock = true;
    take_lock(&state.lock);
}

static void unlock_pages(void)
{
    drop_lock(&state.lock);
    holds_lock = false;
    leave_critical();
}

static void lock_tree(void)
{
    enter_critical();
    holds_tree_lock = true;
    take_lock(&state.tree_lock);
}

static void unlock_tree(void)
{
    drop_lock(&state.tree_lock);
    holds_tree_lock = false;
    leave_critical();
}

static void add_to_tree(struct extent *extent)
{
    lock_tree();
    interval_insert(&state.tree, &extent->range);
    unlock_tree();
}

static void remove_from_tree(struct extent *extent)
{
    lock_tree();
    interval_remove(&state.tree, &extent->range);
    unlock_tree();
}

static struct extent *first_extent(uintptr_t start, uintptr_t end)
{
    lock_tree();
    struct interval *found = start < end ? interval_find(state.tree, start, end) : NULL;
    unlock_tree();
    return (struct extent *)found;
}

bool has_pinned_pages(uintptr_t start, uintptr_t end)
{
    return owner && !holds_tree_lock && owner == getpid() && first_extent(start, end);
}

/* ---- Memory of our own ---- */

static uintptr_t map_scratch(size_t length)
{
    long address = KERNEL(mmap, FIRST_HINT + hint_offset, length, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    hint_offset = (hint_offset + length) % HINT_SPAN;
    return is_error(address) ? 0 : address;
}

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

/* ---- Blocks ---- */

/* Through the kernel, which reads whatever the protection, and stops without a signal at the end of a file. */
static bool copy_pages(const struct block *block)
{
    long fd = KERNEL(openat, AT_FDCWD, (long)"/proc/thread-self/mem", O_CLOEXEC);
    if (is_error(fd))
        return false;
    for (long done = 0, count = 1; count > 0 && (size_t)done < block->length; done += count)
        count = KERNEL(pread64, fd, block->address + done, block->length - done, block->origin + done);
    KERNEL(close, fd);
    return true;
}

/* The old range stays mapped either way, or another thread could be given it just before the call unmaps it. */
static bool remap_pages(const struct block *block, bool is_shared)
{
    int flags = MREMAP_MAYMOVE | MREMAP_FIXED | (is_shared ? 0 : MREMAP_DONTUNMAP);
    if (is_error(KERNEL(mremap, block->origin, is_shared ? 0 : block->length, block->length, flags, block->address))) {
        /* The kernel may have unmapped the target before it failed. */
        KERNEL(mmap, block->address, block->length, PROT_READ | PROT_WRITE,
               MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
        return false;
    }
    if (KERNEL(mprotect, block->address, block->length, PROT_READ | PROT_WRITE))
        KERNEL(mprotect, block->address, block->length, PROT_READ);
    return true;
}

static void unmap_block(struct block *block)
{
    if (block->address)
        KERNEL(munmap, block->address, block->length);
    block->address = 0;
}

static void fill_block(struct block *block, enum page_effect effect, bool is_shared)
{
    bool may_remap = is_shared ? effect != PAGES_ERASED : effect == PAGES_UNMAPPED;
    if (!(block->address = map_scratch(block->length)))
        return;
    if ((may_remap && remap_pages(block, is_shared)) || (effect != PAGES_PROTECTED && copy_pages(block)))
        KERNEL(madvise, block->address, block->length, MADV_DONTFORK);
    else
        unmap_block(block);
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
        extent->pages.address = block->address ? block->address + (extent->range.start - block->origin) : 0;
    hca_mr_relocate(extent->pin->actor, &extent->pin->region, &extent->pages);
}

/* Returns the upper part. Neither is in the tree. */
static struct extent *split(struct extent *lower, uintptr_t address)
{
    struct extent *upper = take_slot();
    *upper = *lower;
    upper->range.start = lower->range.end = address;
    upper->pages.origin += address - lower->range.start;
    return lower->next_in_pin = upper;
}

/* Move the lowest extent within the range from the tree to the change, and freeze its region. */
static struct extent *take_extent(struct page_change *change, uintptr_t start, uintptr_t end)
{
    struct extent *extent = first_extent(start, end);
    if (!extent || !reserve_slots())
        return NULL;
    /* Other threads must find the parts that stay, all along. */
    lock_tree();
    interval_remove(&state.tree, &extent->range);
    if (extent->range.start < start) {
        struct extent *lower = extent;
        extent = split(lower, start);
        interval_insert(&state.tree, &lower->range);
    }
    if (extent->range.end > end)
        interval_insert(&state.tree, &split(extent, end)->range);
    unlock_tree();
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
                *(block = take_slot()) = (struct block){ .origin = extent->range.start };
            block->length = MAX(block->length, extent->range.end - block->origin);
            block->users++;
            extent->block = block;
            if (first_extent(start, block->origin + block->length))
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
    struct mappings mappings;
    struct mapping mapping;
    if (effect == PAGES_MOVED || !mappings_open(&mappings)) {
        prepare_mapping(change, start, end, effect, false);
        return;
    }
    while (mappings_next(&mappings, &mapping) && mapping.start < end)
        prepare_mapping(change, MAX(start, mapping.start), MIN(end, mapping.end), effect, mapping.is_shared);
    mappings_close(&mappings);
}

void prepare_page_change(struct page_change *change, uintptr_t start, uintptr_t end, enum page_effect effect)
{
    if ((holds_lock && !change->is_locked) || !has_pinned_pages(start, end))
        return;
    int error = errno;
    if (!change->is_locked)
        lock_pages();
    change->is_locked = true;
    prepare_range(change, start, end, effect);
    errno = error;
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
    int error = errno;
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
    unlock_pages();
    errno = error;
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
    lock_pages();
    for (struct pin *pin = LIST_FIRST(&state.pins), *next; pin; pin = next) {
        next = LIST_NEXT(pin, link);
        if (pin->actor == actor || pin->context == context)
            release(pin);
    }
    unlock_pages();
}

static void release_fabric(struct hca_actor *actor)
{
    release_matching(actor, NULL);
}

void unpin_context(const struct ibv_context *context)
{
    release_matching(NULL, context);
}

/* Makes the state this process's, if it is still blank or a parent's. */
static struct hca_actor *pages_actor(struct hca_actor *caller)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    if (owner != getpid()) {
        lock_critical(&lock);
        if (owner != getpid()) {
            state = (__typeof__(state)){ 0 };
            state.live_actor = embedder ? NULL : hca_pages_actor(caller, NULL);
            owner = embedder || state.live_actor ? getpid() : 0;
        }
        unlock_critical(&lock);
    }
    return embedder ? hca_pages_actor(caller, release_fabric) : state.live_actor;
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
    struct hca_relocation pages = { .origin = start,
                                    .state = may_vanish ? HCA_PAGES_UNWATCHED : HCA_PAGES_IN_PLACE,
                                    .registered_callsite = registration_callsite(caller) };
    *pin = (struct pin){ .actor = actor, .region = region_of(mr), .context = mr->verbs.context, .owner = owner };

    lock_pages();
    if (reserve_slots()) {
        *(pin->extents = take_slot()) = (struct extent){ .range = { start, end }, .pin = pin, .pages = pages };
        add_to_tree(pin->extents);
        if (pages.state != HCA_PAGES_IN_PLACE)
            report_relocation(pin->extents);
        LIST_INSERT_HEAD(&state.pins, pin, link);
        mr->pin = pin;
    }
    unlock_pages();
    if (!mr->pin)
        free(pin);
    return mr->pin;
}

void repin_region(struct mr *mr)
{
    lock_pages();
    mr->pin->region = region_of(mr);
    for (struct extent *extent = mr->pin->extents; extent; extent = extent->next_in_pin)
        if (extent->pages.state != HCA_PAGES_IN_PLACE)
            report_relocation(extent);
    unlock_pages();
}

void unpin_region(struct mr *mr)
{
    if (mr->pin && mr->pin->owner == getpid()) {
        lock_pages();
        if (mr->pin->actor)
            release(mr->pin);
        unlock_pages();
    }
    free(mr->pin);
    mr->pin = NULL;
}
