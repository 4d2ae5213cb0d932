/* What only the program's own process can tell the findings: where it is, what it unmaps, and how it ends. */
#include "libc/libc.h"

#include <execinfo.h>
#include <search.h>
#include <sys/mman.h>

#include "stack.h"

#define PLACE_BYTES 2048
#define KEY_FRAMES 5 /* ours, a sanitizer's, and a verb of verbs.h that was not inlined come before the caller */

static pthread_mutex_t regions_lock = PTHREAD_MUTEX_INITIALIZER;
static void *_Atomic regions; /* a tsearch tree of struct mr, by address */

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

static int compare_regions(const void *left, const void *right)
{
    const struct mr *a = left, *b = right;
    if (a->verbs.addr != b->verbs.addr)
        return a->verbs.addr > b->verbs.addr ? 1 : -1;
    return (a > b) - (a < b);
}

/* Where regions overlap each other, this may miss one. Its deregistration has another look. */
static int compare_overlap(const void *key, const void *member)
{
    const struct iovec *range = key;
    const struct ibv_mr *mr = member;
    uintptr_t start = (uintptr_t)range->iov_base, first = (uintptr_t)mr->addr;
    return start + range->iov_len <= first ? -1 : start >= first + mr->length;
}

static void forget_regions_in_child(void)
{
    regions = NULL;
    pthread_mutex_init(&regions_lock, NULL);
}

static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_regions_in_child);
}

static bool is_pinned(const struct mr *mr)
{
    return !mr->in_device_memory && mr->verbs.addr && !(mr->access & IBV_ACCESS_ON_DEMAND);
}

void watch_region(struct mr *mr, bool watched)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!is_pinned(mr))
        return;
    pthread_once(&once, watch_forks);
    pthread_mutex_lock(&regions_lock);
    if (watched)
        tsearch(mr, (void **)&regions, compare_regions);
    else
        tdelete(mr, (void **)&regions, compare_regions);
    pthread_mutex_unlock(&regions_lock);
}

static void report_unmapped(object_id id, bool is_now)
{
    struct message reply;
    int error = errno;
    ask(&reply, "region_unmapped number=" ID " is_now=%d", id, is_now);
    errno = error;
}

/* This catches free, whose munmap stays inside libc. */
void check_still_mapped(struct mr *mr)
{
    if (is_pinned(mr) && !mr->was_unmapped && !inherited(mr->id) &&
        has_hole((uintptr_t)mr->verbs.addr, mr->verbs.length))
        report_unmapped(mr->id, false);
}

/* An allocator may call this from inside tsearch, so the lock is only tried. */
int munmap(void *address, size_t length)
{
    object_id id = 0;
    if (regions && length && !embedder && !pthread_mutex_trylock(&regions_lock)) {
        struct mr **found = tfind(&(struct iovec){ address, length }, (void **)&regions, compare_overlap);
        if (found && !(*found)->was_unmapped) {
            (*found)->was_unmapped = true;
            id = (*found)->id;
        }
        pthread_mutex_unlock(&regions_lock);
    }
    if (id)
        report_unmapped(id, true);
    return NEXT(munmap)(address, length);
}

/* A process that is killed never had its chance to acknowledge events. */
__attribute__((destructor)) static void note_exit(void)
{
    if (thread_actor && !embedder)
        hca_note_exit(thread_actor);
}
