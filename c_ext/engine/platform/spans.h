/* One side of a DMA, once its keys have been translated to addresses. */
#pragma once
#include "base.h"
#include <sys/uio.h>

#define MAX_SPANS HCA_MAX_SGE
#define MAX_IOVECS (MAX_SPANS + 2) /* and one each for the guard page and the last bytes; see copy.c */

/* Address ranges in one space. A space is a process's address space, by number; 0 is the caller's arena and stack. */
struct spans {
    uint32_t space;
    bool may_segfault;       /* so they are copied by the kernel, which returns an error where we would crash */
    bool may_vanish;         /* may_segfault, because they can be unmapped without the shim's seeing it */
    bool ignores_protection; /* may_segfault, because the device has access to them and the program has not */
    bool by_call;            /* copy with a system call even within the process, so that the copy can be revoked */
    uint32_t count;
    uint64_t bytes;
    uint32_t frozen_by;       /* they stop short at a region that this thread slot is moving; see memory.h */
    uint32_t stale_key;       /* of the region that `stale` belongs to */
    struct relocation *stale; /* set if they include registered pages that the program has since unmapped */
    struct iovec iovecs[MAX_SPANS];
};

/* A copy is abandoned when its QP has stopped or the other process has gone. That is like a lost packet. */
enum copy_result { COPIED, COPY_BAD_SOURCE, COPY_BAD_TARGET, COPY_ABANDONED };

/*
 * Programs poll the last 1, 4 or 8 bytes of a message, but memmove and the kernel's copies store in any order. So the
 * tail of each copy, which is this many bytes, is stored last and all at once.
 */
static inline size_t tail_length(size_t length)
{
    return length >= 8 ? 8 : length >= 4 ? 4 : length >= 2 ? 2 : length;
}

/* Both are for spans of the calling process. The second reads through the kernel, so unmapped memory is no crash. */
void copy_directly(const struct spans *to, const struct spans *from);
bool read_via_kernel(const struct hca_actor *actor, unsigned char *bytes, const struct spans *from);
