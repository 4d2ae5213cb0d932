/*
 * The system calls that unmap, discard or protect pages. Each tells pinning/pages.c beforehand what it will do to which
 * range. They are patched inside libc, so free, realloc and thread exit need no hooks of their own, and a free that
 * makes no system call costs nothing.
 */
#include "libc.h"

#include <stdarg.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/shm.h>

#include "pinning/pinning.h"

/* Newer than the oldest headers that we build on. */
enum { ADVICE_DONTNEED_LOCKED = 24, ADVICE_GUARD_INSTALL = 102 };

#define LOWEST_ADDRESS_LIMIT (UINT64_C(1) << 47)

static void prepare(struct page_change *change, uintptr_t start, size_t length, enum page_effect effect)
{
    if (start == page_floor(start)) /* or else the call will fail */
        prepare_page_change(change, start, page_ceiling(start + length), effect);
}

static void prepare_remap(struct page_change *change, uintptr_t start, size_t length, size_t new_length, int flags,
                          uintptr_t target)
{
    size_t kept = page_ceiling(length < new_length ? length : new_length);
    if (flags & MREMAP_FIXED)
        prepare(change, target, new_length, PAGES_REPLACED);
    if (length > kept)
        prepare(change, start + kept, length - kept, PAGES_REPLACED);
    if (flags & MREMAP_MAYMOVE)
        prepare(change, start, kept, PAGES_MOVED);
}

static void prepare_attach(struct page_change *change, int id, uintptr_t address)
{
    struct shmid_ds segment;
    if (!KERNEL(shmctl, id, IPC_STAT, (long)&segment))
        prepare(change, page_floor(address), segment.shm_segsz, PAGES_REPLACED);
}

/* A segment may have been split into several mappings. */
static NOINLINE void prepare_detach(struct page_change *change, uintptr_t address)
{
    FOR_EACH_MAPPING (mapping)
        if (mapping.is_shared && mapping.start - mapping.offset == address)
            prepare_page_change(change, mapping.start, mapping.end, PAGES_REPLACED);
}

/* The pages between two offsets are about to be removed from the file that `path` names, or `fd` if that is empty. */
static NOINLINE void prepare_cut(struct page_change *change, int fd, const char *path, uint64_t from, uint64_t to)
{
    struct stat file;
    if (!has_pinned_pages(0, UINTPTR_MAX) || KERNEL(newfstatat, fd, (long)path, (long)&file, AT_EMPTY_PATH) ||
        from >= (uint64_t)file.st_size)
        return;
    FOR_EACH_MAPPING (mapping) {
        uint64_t first = MAX(page_ceiling(from), mapping.offset);
        uint64_t last = MIN(page_floor(to), mapping.offset + (mapping.end - mapping.start));
        uintptr_t base = mapping.start - mapping.offset;
        if (mapping.inode == file.st_ino && mapping.device == file.st_dev && first < last)
            prepare_page_change(change, base + first, base + last, PAGES_ERASED);
    }
}

static long intercept(long number, const long arguments[6])
{
    struct page_change change = { 0 };
    uintptr_t start = arguments[0];
    size_t length = arguments[1];
    int advice = arguments[2];
    switch (number) {
    case SYS_munmap:
        prepare(&change, start, length, start + length < LOWEST_ADDRESS_LIMIT ? PAGES_UNMAPPED : PAGES_REPLACED);
        break;
    case SYS_mmap:
        if (arguments[3] & MAP_FIXED)
            prepare(&change, start, length, PAGES_REPLACED);
        break;
    case SYS_mremap:
        prepare_remap(&change, start, length, arguments[2], arguments[3], arguments[4]);
        break;
    case SYS_madvise:
        /* Linux never reclaims a pinned page, and this advice only allows it to. */
        if (advice == MADV_FREE && has_pinned_pages(start, start + length))
            return 0;
        if (advice == MADV_DONTNEED || advice == ADVICE_DONTNEED_LOCKED || advice == ADVICE_GUARD_INSTALL)
            prepare(&change, start, length, PAGES_DISCARDED);
        else if (advice == MADV_REMOVE)
            prepare(&change, start, length, PAGES_ERASED);
        break;
    case SYS_mprotect:
        if (~arguments[2] & (PROT_READ | PROT_WRITE))
            prepare(&change, start, length, PAGES_PROTECTED);
        break;
    case SYS_brk:
        if (start && has_pinned_pages(start, UINTPTR_MAX))
            prepare_page_change(&change, page_ceiling(start), page_ceiling(KERNEL(brk, 0)), PAGES_REPLACED);
        break;
    case SYS_shmat:
        if (arguments[2] & SHM_REMAP)
            prepare_attach(&change, arguments[0], arguments[1]);
        break;
    case SYS_shmdt:
        if (has_pinned_pages(start, UINTPTR_MAX))
            prepare_detach(&change, start);
        break;
    case SYS_truncate:
        prepare_cut(&change, AT_FDCWD, (const char *)start, length, UINT64_MAX);
        break;
    case SYS_ftruncate:
        prepare_cut(&change, arguments[0], "", length, UINT64_MAX);
        break;
    case SYS_fallocate:
        if (arguments[1] & FALLOC_FL_PUNCH_HOLE)
            prepare_cut(&change, arguments[0], "", arguments[2], (uint64_t)arguments[2] + arguments[3]);
        break;
    }
    long result = kernel_call(number, arguments);
    if (change.is_locked) {
        /* brk fails by returning the old end. The other two fail at a hole, but do some of their work. */
        bool has_happened =
            number == SYS_brk
                ? (uintptr_t)result == start
                : !is_error(result) || (result == -ENOMEM && (number == SYS_madvise || number == SYS_mprotect));
        finish_page_change(&change, has_happened, number == SYS_mremap ? (intptr_t)(result - start) : 0);
    }
    return result;
}

/* Like libc's, it passes on six arguments however many there are. */
__attribute__((no_sanitize_address)) long syscall(long number, ...)
{
    long arguments[6];
    va_list list;
    va_start(list, number);
    for (size_t i = 0; i < COUNT_OF(arguments); i++)
        arguments[i] = va_arg(list, long);
    va_end(list);
    return with_errno(intercept(number, arguments));
}

/* libc calls madvise after ThreadSanitizer has freed an ending thread's state, when instrumented code would crash. */
#ifdef __SANITIZE_THREAD__
#define MADVISE(X)
#else
#define MADVISE(X) X(madvise)
#endif
#define PLAIN_CALLS(X) X(munmap) X(mmap) MADVISE(X) X(mprotect) X(shmat) X(shmdt) X(truncate) X(ftruncate) X(fallocate)

/* Six arguments suit them all, since a system call ignores the registers that it does not use. */
#define REPLACEMENT(name)                                                                                              \
    static long replace_##name(long a, long b, long c, long d, long e, long f)                                         \
    {                                                                                                                  \
        return with_errno(intercept(SYS_##name, (const long[6]){ a, b, c, d, e, f }));                                 \
    }
PLAIN_CALLS(REPLACEMENT)

static long replace_mremap(long start, long length, long new_length, int flags, long target)
{
    bool has_target = flags & ~MREMAP_MAYMOVE;
    return with_errno(
        intercept(SYS_mremap, (const long[6]){ start, length, new_length, flags, has_target ? target : 0 }));
}

static int replace_brk(void *end)
{
    __curbrk = (void *)intercept(SYS_brk, (const long[6]){ (long)end });
    return with_errno(__curbrk < end ? -ENOMEM : 0);
}

bool is_brk_ours(void)
{
    return jumps_to(brk, replace_brk);
}

bool is_libc_patched;

/* This runs at load time, because later another thread could be executing the instructions that are overwritten. */
static __attribute__((constructor)) void patch_memory_calls(void)
{
#define PATCH(name) { #name, replace_##name },
    static const struct patch patches[] = { PLAIN_CALLS(PATCH) PATCH(mremap) PATCH(brk) };
    is_libc_patched = patch_libc(patches, COUNT_OF(patches));
}
