/* What only the program's own process can tell the findings: where it is, and how it ends. */
#include <execinfo.h>

#include "shim.h"
#include "stack.h"

#define PLACE_BYTES 2048
#define KEY_FRAMES 5 /* ours, a sanitizer's, and a verb of verbs.h that was not inlined come before the caller */

void note_place(struct hca_actor *actor)
{
    void *frames[KEY_FRAMES];
    uint64_t key = python_line_key();
    for (int count = key ? 0 : backtrace(frames, KEY_FRAMES); count--;)
        key = (key ^ (uintptr_t)frames[count]) * UINT64_C(0x100000001b3);
    uint32_t place = hca_place_find(actor, key);
    if (!place) {
        char text[PLACE_BYTES];
        place = hca_place_add(actor, key, text, describe_stack(text, sizeof text, false));
    }
    ((struct hca_caller *)actor)->place = place;
}

/* A process that is killed never had its chance to acknowledge events. */
__attribute__((destructor)) static void note_exit(void)
{
    if (thread_actor && !embedder)
        hca_note_exit(thread_actor);
}
