/* Whether pages belong to a file, according to /proc. */
#include "pinning.h"

#define PAGEMAP_ENTRIES 128
#define PAGEMAP_FILE_OR_SHARED (UINT64_C(1) << 61)

/* For a short range this is much quicker than the list of mappings. False if unsure. */
static bool is_anonymous(uintptr_t start, uintptr_t end)
{
    uint64_t entries[PAGEMAP_ENTRIES] = { 0 }, flags = 0;
    size_t count = (end - start) / getpagesize();
    if (count > PAGEMAP_ENTRIES)
        return false;
    long fd = KERNEL(openat, AT_FDCWD, (long)"/proc/thread-self/pagemap", O_CLOEXEC);
    if (is_error(fd))
        return false;
    long length = KERNEL(pread64, fd, (long)entries, count * sizeof *entries, start / getpagesize() * sizeof *entries);
    KERNEL(close, fd);
    for (size_t i = 0; i < count; i++)
        flags |= entries[i];
    return length > 0 && !(flags & PAGEMAP_FILE_OR_SHARED);
}

bool has_truncatable_pages(uintptr_t start, uintptr_t end)
{
    if (is_anonymous(start, end))
        return false;
    FOR_EACH_MAPPING (mapping) {
        if (mapping.start >= end)
            break;
        if (mapping.end > start && mapping.is_truncatable)
            return true;
    }
    return false;
}
