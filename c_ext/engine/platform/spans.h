/* One side of a DMA, once its keys have been translated to addresses. */
#pragma once
#include "base.h"
#include <sys/uio.h>

#define MAX_SPANS HCA_MAX_SGE
#define MAX_IOVECS (MAX_SPANS + 2) /* with a guard byte and a tail; see copy.c */

/* Address ranges in one space. A space is a process's address space, by number; 0 is the caller's arena and stack. */
struct spans {
    uint32_t space;
    bool may_fault;          /* so they are copied by the kernel, which returns an error where we would crash */
    bool is_unwatched;       /* they may fault because they can be unmapped without the shim's seeing it */
    bool ignores_protection; /* they may fault because the program has no access to them, though the device has */
    bool by_call;            /* copy with a system call even within the process, so that the copy can be revoked */
    uint32_t count;
    uint64_t bytes;
    uint32_t frozen_by;       /* they stop short at a region that the thread in this slot is moving; see memory.h */
    uint32_t stale_key;       /* of the region that `stale` belongs to */
    struct relocation *stale; /* set if they include registered pages that the program has since unmapped */
    struct iovec pieces[MAX_SPANS];
};

/* A copy is abandoned when its QP has stopped or the other process has gone. That is like a lost packet. */
enum copy_result { COPIED, COPY_SOURCE_FAULT, COPY_TARGET_FAULT, COPY_ABANDONED };

/*
 * Programs poll the last 1, 4 or 8 bytes of a message, but memmove and the kernel's copies store in any order. So the
 * tail of each copy, which is this many bytes, is stored last and in one piece.
 */
static inline size_t tail_length(size_t length)
{
    return length >= 8 ? 8 : length >= 4 ? 4 : length >= 2 ? 2 : length;
}

/* Both are for spans of the calling process. The second reads through the kernel, so unmapped memory is no crash. */
void copy_directly(const struct spans *to, const struct spans *from);
bool read_nofault(const struct hca_actor *actor, unsigned char *bytes, const struct spans *from);
