/*
 * Emulating page pinning. A real device keeps using a region's physical pages after the program has unmapped them. The
 * engine copies by virtual address, so the shim must notice the unmapping and save the pages elsewhere.
 *
 * Most of this runs inside free, and so never calls malloc.
 */
#pragma once
#include <hca/pages.h>
#include <hca/proc.h>

#include "shim.h"

extern void *__curbrk; /* where libc believes that the heap ends */

#pragma GCC visibility push(hidden)

static inline uintptr_t page_floor(uintptr_t address)
{
    return address & -(uintptr_t)getpagesize();
}

static inline uintptr_t page_ceiling(uintptr_t address)
{
    return page_floor(address + getpagesize() - 1);
}

/* ---- libc/hot_patch.c ---- */

/* A raw system call, which nothing can intercept. It returns -errno on failure, and leaves errno alone. */
long kernel_call(long number, const long arguments[6]);
#define KERNEL(name, ...) kernel_call(SYS_##name, (const long[6]){ __VA_ARGS__ })

static inline bool is_error(long result)
{
    return (unsigned long)result > -4096ul;
}

/* From the kernel's convention to libc's. */
static inline long with_errno(long result)
{
    return is_error(result) ? fail_posix((int)-result) : result;
}

struct patch {
    const char *name;
    void *replacement;
};

/* Have these functions of libc jump to their replacements, even when libc itself calls them. False if we may not. */
bool patch_libc(const struct patch *patches, size_t count);
bool jumps_to(const void *function, void *replacement);

/* ---- libc/mman.c, libc/allocators.c ---- */

extern bool is_libc_patched; /* or else pages may go at any time without our knowing */

bool is_brk_ours(void);

/* If `address` is in the brk heap and UCX has replaced brk, have UCX say when it shrinks. It may call malloc. */
void hook_ucx_brk(uintptr_t address);

/* ---- mappings.c ---- */

#define FOR_EACH_MAPPING(name) FOR_EACH_MAPPING_IN ("/proc/thread-self/maps", name)

/* Whether any of these pages, which have been faulted in, would go if a file were truncated. */
bool has_truncatable_pages(uintptr_t start, uintptr_t end);

/* ---- intervals.c ---- */

/* A node of a tree of ranges, which may overlap. */
struct interval {
    uintptr_t start, end;
    uintptr_t highest_end; /* in its subtree */
    struct interval *children[2];
};

void interval_insert(struct interval **root, struct interval *interval);
void interval_remove(struct interval **root, struct interval *interval);

/* Of those that overlap the range, the one that starts lowest. */
struct interval *interval_find(struct interval *root, uintptr_t start, uintptr_t end);

/* ---- blocks.c ---- */

/* What a system call is about to do to a range. */
enum page_effect {
    PAGES_UNMAPPED,  /* by a call that cannot fail, so they may be taken away beforehand */
    PAGES_REPLACED,  /* this process loses them */
    PAGES_DISCARDED, /* likewise, unless they are shared */
    PAGES_ERASED,    /* every process loses them */
    PAGES_MOVED,
    PAGES_PROTECTED,
};

/* Saved pages, and the address that they came from. Overlapping regions share a block, as they shared the pages. */
struct block {
    uintptr_t registered_at, address; /* the address is 0 if the pages could not be kept */
    size_t length;
    size_t users;
};

/* Anonymous memory, far from any address that the program may expect to be free. 0 on failure. */
uintptr_t map_scratch(size_t length);

/* Save the pages at the block's registered_at, before `effect` takes them away. */
void fill_block(struct block *block, enum page_effect effect, bool is_shared);
void unmap_block(struct block *block);

/* ---- pages.c ---- */

/* The state of one system call that changes pages. It begins zeroed. */
struct page_change {
    struct extent *extents;
    bool is_locked;
};

bool has_pinned_pages(uintptr_t start, uintptr_t end);

/*
 * Call the first for each range before the system call, and the second after it if `is_locked` is set. `distance` is
 * how far mremap moved the pages.
 */
void prepare_page_change(struct page_change *change, uintptr_t start, uintptr_t end, enum page_effect effect);
void finish_page_change(struct page_change *change, bool has_happened, intptr_t distance);

#pragma GCC visibility pop
