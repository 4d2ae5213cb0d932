/*
 * The call sites that programs post and register from. They last as long as the fabric, so each text is stored once,
 * however many processes have it, and their number is limited.
 */
#include "audit.h"
#include "platform/arena.h"

#define MAX_CALLSITES 65536

struct callsite {
    hca_ref next;
    char text[];
};

uint32_t hca_callsite_find(struct hca_actor *actor, uint64_t local_id)
{
    uint64_t hash = mix(local_id), entry = load(&actor->callsite_cache[hash % CACHED_CALLSITES]);
    return entry >> 32 == hash >> 32 ? (uint32_t)entry : 0;
}

static hca_ref intern(struct hca_actor *actor, const char *text, uint32_t length)
{
    uint64_t hash = 0;
    for (uint32_t i = 0; i < length; i++)
        hash = mix(hash + (unsigned char)text[i]);
    _Atomic hca_ref *bucket = &actor->fabric->callsites[hash % CALLSITE_BUCKETS];
    FOR_EACH_LINKED (struct callsite, known, load(bucket), next)
        if (strlen(known->text) == length && !memcmp(known->text, text, length))
            return ref_of(actor, known);

    bool has_room = load(&actor->fabric->callsite_count) < MAX_CALLSITES;
    hca_ref ref = has_room ? arena_alloc(actor, sizeof(struct callsite) + length + 1) : 0;
    if (!ref)
        return 0;
    actor->fabric->callsite_count++;
    struct callsite *callsite = at(actor, ref);
    callsite->next = load(bucket);
    memcpy(callsite->text, text, length);
    while (!atomic_compare_exchange_weak(bucket, &callsite->next, ref))
        continue;
    return ref;
}

uint32_t hca_callsite_add(struct hca_actor *actor, uint64_t local_id, const char *text, uint32_t length)
{
    uint64_t hash = mix(local_id);
    TELL_SANITIZER(AnnotateIgnoreWritesBegin);
    hca_ref ref = intern(actor, text, length);
    TELL_SANITIZER(AnnotateIgnoreWritesEnd);
    store(&actor->callsite_cache[hash % CACHED_CALLSITES], hash >> 32 << 32 | ref);
    return ref;
}

const char *hca_callsite_text(struct hca_actor *actor, uint32_t callsite)
{
    return ((const struct callsite *)at(actor, callsite))->text;
}
