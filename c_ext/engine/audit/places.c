/* The places in programs that requests come from. They last as long as the fabric, so their number is limited. */
#include "platform/arena.h"
#include <hca/audit.h>

#define MAX_PLACES 65536

struct place {
    uint64_t key;
    uint32_t space;
    hca_ref next;
    char text[];
};

static _Atomic hca_ref *bucket_of(struct hca_actor *actor, uint64_t key)
{
    return &actor->fabric->places[((key + actor->space) * UINT64_C(0x9e3779b97f4a7c15) >> 32) % PLACE_BUCKETS];
}

uint32_t hca_place_find(struct hca_actor *actor, uint64_t key)
{
    hca_ref ref = load(bucket_of(actor, key));
    for (const struct place *place; ref; ref = place->next)
        if ((place = at(actor, ref))->key == key && place->space == actor->space)
            break;
    return ref;
}

uint32_t hca_place_add(struct hca_actor *actor, uint64_t key, const char *text, uint32_t length)
{
    bool has_room = load(&actor->fabric->place_count) < MAX_PLACES;
    hca_ref ref = has_room ? arena_alloc(actor, sizeof(struct place) + length + 1) : 0;
    if (!ref)
        return 0;
    actor->fabric->place_count++;
    struct place *place = at(actor, ref);
    _Atomic hca_ref *bucket = bucket_of(actor, key);
    *place = (struct place){ key, actor->space, load(bucket) };
    memcpy(place->text, text, length);
    while (!atomic_compare_exchange_weak(bucket, &place->next, ref))
        continue;
    return ref;
}

const char *hca_place_text(struct hca_actor *actor, uint32_t place)
{
    return ((const struct place *)at(actor, place))->text;
}
