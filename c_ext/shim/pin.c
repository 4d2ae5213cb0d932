/*
 * What pinning is to the kernel. Copies from other processes ignore page protection, so it is checked here, once.
 * The pages are faulted in but not locked: a copy follows the mapping, wherever the pages are.
 */
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "shim.h"

#define WRITING_ACCESS                                                                                                 \
    (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_MW_BIND)

static int advise(uintptr_t start, size_t length, int advice)
{
    size_t offset = start & (getpagesize() - 1);
    return madvise((void *)(start - offset), length + offset, advice) ? errno : 0;
}

/* msync would do, but valgrind takes it for a read. */
static bool has_hole(uintptr_t start, size_t length)
{
    return advise(start, length, MADV_WILLNEED) == ENOMEM;
}

/* madvise carries on past a hole, so a wild length would fill every later mapping. */
static bool populate(uintptr_t start, size_t length, bool for_writing)
{
    return !has_hole(start, length) && !advise(start, length, for_writing ? MADV_POPULATE_WRITE : MADV_POPULATE_READ);
}

/* The first address from `start` on that lacks the access, and whether something is mapped there. */
static uintptr_t first_fault(uintptr_t start, bool for_writing, bool *mapped)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    uintptr_t from, to;
    char permissions[5];
    *mapped = false;
    if (!maps)
        return start;
    while (fscanf(maps, "%" SCNxPTR "-%" SCNxPTR " %4s%*[^\n]", &from, &to, permissions) == 3 && from <= start) {
        if (to <= start)
            continue;
        if ((*mapped = permissions[for_writing] == '-'))
            break;
        start = to;
    }
    fclose(maps);
    return start;
}

bool accessible(uintptr_t start, size_t length, bool for_writing)
{
    /* The list of mappings has the last word, because madvise always fails before Linux 5.14. */
    bool mapped;
    return populate(start, length, for_writing) || first_fault(start, for_writing, &mapped) - start >= length;
}

void pin_range(struct message *request, const void *addr, size_t length, unsigned access)
{
    uintptr_t start = (uintptr_t)addr;
    bool for_writing = access & WRITING_ACCESS;
    if (access & IBV_ACCESS_ON_DEMAND || start + length < start || accessible(start, length, for_writing))
        return;
    bool mapped;
    uintptr_t fault = first_fault(start, for_writing, &mapped);
    message_add(request, " fault.address=%" PRIuPTR " fault.mapped=%d fault.writing=%d", fault, mapped, for_writing);
}
