/*
 * Call sites: where in the program a verb was called, so that a finding can name the file and line. A stack is
 * described once, and the engine then knows it by a small id, under a hash of its return addresses.
 */
#include <execinfo.h>

#include "shim.h"
#include "stack.h"

#define CALLSITE_BYTES 2048

/* How many frames are hashed. Ours, a sanitizer's, and a verb that was not inlined come before the caller's. */
#define POST_FRAMES 6
#define MOST_FRAMES 16

static inline __attribute__((always_inline)) uint64_t stack_key(int depth)
{
    void *frames[MOST_FRAMES];
    uint64_t key = 0;
    for (int count = backtrace(frames, depth); count--;)
        key = (key ^ (uintptr_t)frames[count]) * UINT64_C(0x100000001b3);
    return key;
}

static uint32_t find_callsite(struct hca_actor *actor, int depth)
{
    uint64_t key = python_line_key() ?: stack_key(depth);
    uint32_t callsite = hca_callsite_find(actor, key);
    if (callsite)
        return callsite;
    char text[CALLSITE_BYTES];
    return hca_callsite_add(actor, key, text, describe_stack(text, sizeof text, false));
}

NOINLINE void record_callsite(struct hca_actor *actor)
{
    ((struct hca_caller *)actor)->callsite = find_callsite(actor, POST_FRAMES);
}

uint32_t registration_callsite(struct hca_actor *actor)
{
    return find_callsite(actor, POST_FRAMES + 3);
}

/* The first backtrace would call malloc, but a registration has made one by now. */
uint32_t callsite_in_libc(struct hca_actor *actor)
{
    char text[CALLSITE_BYTES / 2];
    uint64_t key = stack_key(MOST_FRAMES);
    return hca_callsite_find(actor, key)
               ?: hca_callsite_add(actor, key, text, describe_machine_stack(text, sizeof text));
}
