/*
 * Saving pages that the program is about to give up, in a block at another address. They are moved or mapped a second
 * time where the kernel allows it, and copied otherwise. The caller holds pages.c's STATE_LOCK.
 */
#include <sys/mman.h>

#include "pinning.h"

#define FIRST_HINT (UINT64_C(20) << 40)
#define HINT_SPAN (UINT64_C(8) << 40)

uintptr_t map_scratch(size_t length)
{
    static uint64_t hint_offset;
    long address = KERNEL(mmap, FIRST_HINT + hint_offset, length, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    hint_offset = (hint_offset + length) % HINT_SPAN;
    return is_error(address) ? 0 : address;
}

/* Through the kernel, which reads whatever the protection, and stops without a signal at the end of a file. */
static bool copy_pages(const struct block *block)
{
    long fd = KERNEL(openat, AT_FDCWD, (long)"/proc/thread-self/mem", O_CLOEXEC);
    if (is_error(fd))
        return false;
    for (long done = 0, count = 1; count > 0 && (size_t)done < block->length; done += count)
        count = KERNEL(pread64, fd, block->address + done, block->length - done, block->registered_at + done);
    KERNEL(close, fd);
    return true;
}

/* The old range stays mapped either way, or another thread could be given it just before the call unmaps it. */
static bool remap_pages(const struct block *block, bool is_shared)
{
    int flags = MREMAP_MAYMOVE | MREMAP_FIXED | (is_shared ? 0 : MREMAP_DONTUNMAP);
    if (is_error(KERNEL(mremap, block->registered_at, is_shared ? 0 : block->length, block->length, flags,
                        block->address))) {
        /* The kernel may have unmapped the target before it failed. */
        KERNEL(mmap, block->address, block->length, PROT_READ | PROT_WRITE,
               MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
        return false;
    }
    if (KERNEL(mprotect, block->address, block->length, PROT_READ | PROT_WRITE))
        KERNEL(mprotect, block->address, block->length, PROT_READ);
    return true;
}

void unmap_block(struct block *block)
{
    if (block->address)
        KERNEL(munmap, block->address, block->length);
    block->address = 0;
}

void fill_block(struct block *block, enum page_effect effect, bool is_shared)
{
    bool may_remap = is_shared ? effect != PAGES_ERASED : effect == PAGES_UNMAPPED;
    if (!(block->address = map_scratch(block->length)))
        return;
    if ((may_remap && remap_pages(block, is_shared)) || (effect != PAGES_PROTECTED && copy_pages(block)))
        KERNEL(madvise, block->address, block->length, MADV_DONTFORK);
    else
        unmap_block(block);
}
