/* A fabric in private memory, whose one actor is the supervisor. */
#include "actor.h"
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* C code that runs in this process may have unmapped what it registered, which must not crash Python. */
static enum copy_result copy_nofault(struct hca_actor *actor, const struct spans *to, const struct spans *from,
                                     uint64_t *copied)
{
    (void)actor;
    pid_t self = getpid();
    ssize_t moved = process_vm_readv(self, to->iovecs, to->count, from->iovecs, from->count, 0);
    if (moved > 0) {
        *copied = (uint64_t)moved;
        return COPIED;
    }
    if (errno == EFAULT) {
        char first;
        bool is_readable = process_vm_readv(self, &(struct iovec){ &first, 1 }, 1, from->iovecs, 1, 0) > 0;
        return is_readable ? COPY_BAD_TARGET : COPY_BAD_SOURCE;
    }
    copy_directly(to, from); /* a sandbox forbids the call */
    *copied = to->bytes;
    return COPIED;
}

static bool signal_channel(struct hca_actor *actor, uint32_t id)
{
    report_to_supervisor(actor, (struct hca_report){ .kind = HCA_REPORT_CHANNEL, .object = id });
    return true;
}

void hca_free_arena(struct hca_actor *actor)
{
    if (actor->on_arena_free)
        actor->on_arena_free(actor);
    munmap(actor->fabric, ARENA_BYTES);
    actor->fabric = NULL;
    actor->bound_thread = actor; /* which is no thread, so the binding refuses them all */
}

bool hca_is_arena_freed(const struct hca_actor *actor)
{
    return !actor->fabric;
}

static void close_fabric(struct hca_actor *actor)
{
    if (actor->fabric)
        hca_free_arena(actor);
    free(actor);
}

static const struct platform_ops private_ops = { .copy = copy_nofault,
                                                 .signal_channel = signal_channel,
                                                 .close = close_fabric };

struct hca_actor *open_private(const struct hca_fabric_attr *attr)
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
    fabric_format(actor, arena, &private_ops, attr);
    return actor;
}
