/* The call sites that programs post from. They last as long as the fabric, so their number is limited. */
#include "platform/arena.h"
#include <hca/audit.h>

#define MAX_CALLSITES 65536

struct callsite {
    uint64_t local_id;
    uint32_t space;
    hca_ref next;
    char text[];
};

static _Atomic hca_ref *bucket_of(struct hca_actor *actor, uint64_t local_id)
{
    return &actor->fabric
                ->callsites[((local_id + actor->space) * UINT64_C(0x9e3779b97f4a7c15) >> 32) % CALLSITE_BUCKETS];
}

uint32_t hca_callsite_find(struct hca_actor *actor, uint64_t local_id)
{
    FOR_EACH_LINKED (struct callsite, callsite, load(bucket_of(actor, local_id)), next)
        if (callsite->local_id == local_id && callsite->space == actor->space)
            return ref_of(actor, callsite);
    return 0;
}

uint32_t hca_callsite_add(struct hca_actor *actor, uint64_t local_id, const char *text, uint32_t length)
{
    bool has_room = load(&actor->fabric->callsite_count) < MAX_CALLSITES;
    hca_ref ref = has_room ? arena_alloc(actor, sizeof(struct callsite) + length + 1) : 0;
    if (!ref)
        return 0;
    actor->fabric->callsite_count++;
    struct callsite *callsite = at(actor, ref);
    _Atomic hca_ref *bucket = bucket_of(actor, local_id);
    *callsite = (struct callsite){ local_id, actor->space, load(bucket) };
    memcpy(callsite->text, text, length);
    while (!atomic_compare_exchange_weak(bucket, &callsite->next, ref))
        continue;
    return ref;
}

const char *hca_callsite_text(struct hca_actor *actor, uint32_t callsite)
{
    return ((const struct callsite *)at(actor, callsite))->text;
}
