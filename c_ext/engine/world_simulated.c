/* A fabric in private memory and virtual time, whose one actor is the driver. */
#include "fabric.h"
#include <stdlib.h>
#include <sys/mman.h>

static void ring_channel(struct hca_actor *actor, uint32_t id)
{
    notify_driver(actor, (struct hca_notice){ .kind = HCA_NOTICE_CHANNEL, .object = id });
}

static void close_fabric(struct hca_actor *actor)
{
    munmap(actor->fabric, ARENA_BYTES);
    free(actor);
}

static const struct world simulated = { .ring_channel = ring_channel, .close = close_fabric };

struct hca_actor *hca_open_simulated(uint64_t seed, int64_t latency_ns)
{
    struct hca_actor *actor = malloc(sizeof(*actor));
    if (!actor)
        return NULL;
    void *arena = mmap(NULL, ARENA_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (arena == MAP_FAILED) {
        free(actor);
        return NULL;
    }
    madvise(arena, ARENA_BYTES, MADV_NOHUGEPAGE); /* The arena is sparse, and a fabric is often tiny. */
    fabric_format(actor, arena, &simulated, 1, seed);
    actor->fabric->latency_ns = latency_ns;
    return actor;
}
