/*
 * Checking a range at registration, as get_user_pages would. Copies from other processes ignore page protection, so it
 * is checked here, once. The pages are faulted in but not locked: pages.c keeps them if the program unmaps them.
 */
#include <sys/mman.h>

#include "pinning.h"

static int advise(uintptr_t start, size_t length, int advice)
{
    return -KERNEL(madvise, page_floor(start), start - page_floor(start) + length, advice);
}

/* The kernel does this with get_user_pages, as it does pinning, and so refuses the same pages. Returns an errno. */
static int populate(uintptr_t start, size_t length, bool for_writing)
{
    /* madvise carries on past a hole, so a wild length would fill every later mapping. */
    if (advise(start, length, MADV_WILLNEED) == ENOMEM)
        return ENOMEM;
    return advise(start, length, for_writing ? MADV_POPULATE_WRITE : MADV_POPULATE_READ);
}

/* The first obstacle that /proc/self/maps shows. *address advances to it. */
static enum hca_pin_error check_mappings(uintptr_t *address, uintptr_t end, bool for_writing)
{
    FOR_EACH_MAPPING (mapping) {
        if (mapping.start > *address)
            break;
        if (mapping.end <= *address)
            continue;
        if (for_writing ? !mapping.is_writable : !mapping.is_readable)
            return mapping.is_readable ? HCA_PIN_NOT_WRITABLE : HCA_PIN_NOT_READABLE;
        if ((*address = mapping.end) >= end)
            return HCA_PIN_OK;
    }
    return HCA_PIN_NOT_MAPPED;
}

/* Bisect a range in which some page cannot be faulted in. */
static uintptr_t first_refused_page(uintptr_t start, uintptr_t end, bool for_writing)
{
    start = page_floor(start);
    for (uintptr_t half; (half = page_floor((page_ceiling(end) - start) / 2));)
        if (populate(start, half, for_writing))
            end = start + half;
        else
            start += half;
    return start;
}

static enum hca_pin_error find_obstacle(uintptr_t start, size_t length, bool for_writing, uintptr_t *address)
{
    int error = length ? populate(start, length, for_writing) : 0;
    if (!error)
        return HCA_PIN_OK;
    *address = start;
    enum hca_pin_error obstacle = check_mappings(address, start + length, for_writing);
    /* Before Linux 5.14 MADV_POPULATE_* fails even on this stack, and then only the mappings can tell. */
    if (obstacle || populate((uintptr_t)__builtin_frame_address(0), 1, false))
        return obstacle;
    *address = first_refused_page(start, start + length, for_writing);
    return error == ENOMEM   ? HCA_PIN_OUT_OF_MEMORY
           : error == EINVAL ? HCA_PIN_DEVICE_MAPPING
                             : HCA_PIN_PAST_END_OF_FILE;
}

bool accessible(uintptr_t start, size_t length, bool for_writing)
{
    uintptr_t address;
    return !find_obstacle(start, length, for_writing, &address);
}

bool is_writable_access(unsigned access)
{
    return access & (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_MW_BIND);
}

enum hca_pin_error pin_range(const void *addr, size_t length, unsigned access, uintptr_t *bad_address)
{
    uintptr_t start = (uintptr_t)addr;
    if (access & IBV_ACCESS_ON_DEMAND || start + length < start)
        return HCA_PIN_OK;
    return find_obstacle(start, length, is_writable_access(access), bad_address);
}
