/*
 * Pinned pages that have moved. A card holds physical pages, but the MTT here holds addresses, so a program's shim
 * says where it has put the pages of a region that the program unmaps. These relocations hang off the region and
 * leave the MTT alone, because the supervisor may be giving its entries to another region at that very moment.
 */
#include "audit/audit.h"
#include "platform/process.h"

struct hca_actor *hca_pages_actor(struct hca_actor *actor, void (*on_arena_free)(struct hca_actor *))
{
    if (is_shared(actor))
        return hca_actor_create(process_of(actor));
    actor->on_arena_free = on_arena_free;
    return actor;
}

/* NULL if it has been destroyed. Either way, call leave() afterwards. */
static struct mpt *enter_region(struct hca_actor *actor, const struct hca_pinned_region *region)
{
    struct mpt *mpt = at(actor, region->ref);
    enter(actor);
    fence();
    bool is_same = load(&mpt->version) == 1 && mpt->attr.kind == HCA_MR_PINNED && mpt->attr.lkey == region->lkey &&
                   mpt->attr.address == region->address && !is_foreign(actor, mpt->attr.space);
    return is_same ? mpt : NULL;
}

static void set_frozen_by(struct hca_actor *actor, const struct hca_pinned_region *region, uint32_t slot)
{
    struct mpt *mpt = enter_region(actor, region);
    if (mpt) {
        store(&mpt->frozen_by, slot);
        node_at(actor, mpt->node)->invalidations++;
    }
    leave(actor);
}

void hca_mr_freeze(struct hca_actor *actor, const struct hca_pinned_region *region, int32_t tid)
{
    if (!is_shared(actor))
        return;
    actor->thread_slot->tid = tid;
    set_frozen_by(actor, region, actor->number);
}

void hca_mr_thaw(struct hca_actor *actor, const struct hca_pinned_region *region)
{
    set_frozen_by(actor, region, 0);
}

void hca_mr_relocate(struct hca_actor *actor, const struct hca_pinned_region *region,
                     const struct hca_relocation *relocation)
{
    struct mpt *mpt = enter_region(actor, region);
    hca_ref ref = mpt ? arena_alloc(actor, sizeof(struct relocation)) : 0;
    if (ref) {
        *(struct relocation *)at(actor, ref) = (struct relocation){ *relocation, load(&mpt->relocations), false };
        store(&mpt->relocations, ref);
    }
    leave(actor);
}

void free_relocations(struct hca_actor *actor, void *region)
{
    for (hca_ref ref = load(&((struct mpt *)region)->relocations), older; ref; ref = older) {
        older = ((struct relocation *)at(actor, ref))->older;
        arena_free(actor, ref, sizeof(struct relocation));
    }
}

struct relocation *find_relocation(const struct hca_actor *actor, const struct mpt *region, uint64_t registered_at,
                                   uint64_t *length)
{
    FOR_EACH_LINKED (struct relocation, relocation, load(&region->relocations), older) {
        const struct hca_relocation *pages = &relocation->pages;
        if (registered_at - pages->registered_at < pages->length) {
            *length = MIN(*length, pages->registered_at + pages->length - registered_at);
            return relocation;
        }
        if (pages->registered_at > registered_at)
            *length = MIN(*length, pages->registered_at - registered_at);
    }
    return NULL;
}

/* Where the request that this actor is carrying was posted, if that is known. */
static uint32_t callsite_of_request(struct hca_actor *actor)
{
    if (!actor->locked_qp)
        return 0;
    struct qp_view view = view_of(actor, actor->locked_qp);
    const struct requester *requester = &view.ctx->requester;
    const struct send_wqe *wqe = send_wqe_at(&view, requester->sending - (requester->sending == requester->posted));
    return wqe->flags & WQE_AUDITED ? wqe->callsite : 0;
}

void report_stale_use(struct hca_actor *actor, const struct key_user *user, const struct spans *spans, bool is_write)
{
    const struct qp *qp = table_get(actor, &user->node->qps, user->qp_number);
    const struct hca_relocation *pages = &spans->stale->pages;
    if (qp && !atomic_exchange(&spans->stale->was_reported, true))
        report_finding(
            actor, HCA_FINDING_STALE_REGION, qp->init.cookie, callsite_of_request(actor), 0,
            &(struct hca_cause){
                .a = spans->stale_key, .b = pages->registered_callsite, .c = pages->unmapped_callsite, .d = is_write });
}
