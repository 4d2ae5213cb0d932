/* The MPT: regions, windows, and what their keys allow. */
#include "memory.h"

#define REFUSE(code, ...) (*why = CAUSE(user->node->config.id, user->qp_number, code, __VA_ARGS__), false)
#define KEY_VARIANT 0xffu /* the part of a key that its user may change */

static struct mpt *mpt_find(const struct hca_actor *actor, struct node *node, uint32_t key)
{
    return table_get(actor, &node->mpt, mpt_index(node, key));
}

static bool is_window(const struct mpt *mpt)
{
    return mpt->attr.kind == HCA_MR_WINDOW_1 || mpt->attr.kind == HCA_MR_WINDOW_2;
}

static bool is_valid(uint32_t version)
{
    return version & 1;
}

static void make_valid(struct mpt *mpt)
{
    mpt->version |= 1;
}

static void make_invalid(struct hca_actor *actor, struct mpt *mpt)
{
    uint32_t version = load(&mpt->version);
    if (is_valid(version) && atomic_compare_exchange_strong(&mpt->version, &version, version + 1))
        node_at(actor, mpt->node)->invalidations++;
    hca_ref region = atomic_exchange(&mpt->region, 0);
    if (region)
        ((struct mpt *)at(actor, region))->windows--;
}

static bool fill_mtt(struct hca_actor *actor, struct node *node, const struct mpt *region)
{
    const struct hca_mr_attr *attr = &region->attr;
    uint64_t pages = (attr->page_offset + attr->length + HCA_PAGE_SIZE - 1) >> PAGE_SHIFT;
    uint64_t *entry = NULL;
    for (uint64_t page = 0; page < pages; page++) {
        uint64_t index = mtt_index(node, region, page);
        if ((!page || index % ENTRIES_PER_LEAF == 0) && !(entry = page_entry_ensure(actor, &node->mtt, index)))
            return false;
        *entry++ = attr->address - attr->page_offset + (page << PAGE_SHIFT);
    }
    return true;
}

hca_ref hca_mr_create(struct hca_actor *actor, hca_ref node_ref, const struct hca_mr_attr *attr)
{
    struct node *node = at(actor, node_ref);
    assert(mpt_index(node, attr->lkey) == mpt_index(node, attr->rkey) && !mpt_find(actor, node, attr->rkey));
    hca_ref ref = arena_alloc(actor, sizeof(struct mpt));
    if (!ref)
        return 0;
    struct mpt *mpt = at(actor, ref);
    mpt->attr = *attr;
    mpt->node = node_ref;
    if (attr->kind == HCA_MR_PINNED)
        mpt->attr.page_shift = PAGE_SHIFT;
    if (attr->kind <= HCA_MR_BUS)
        make_valid(mpt);
    if ((attr->kind != HCA_MR_PINNED || fill_mtt(actor, node, mpt)) &&
        table_set(actor, &node->mpt, mpt_index(node, attr->rkey), ref))
        return ref;
    arena_free(actor, ref, sizeof(*mpt));
    return 0;
}

int hca_mr_destroy(struct hca_actor *actor, hca_ref ref, struct hca_cause *why)
{
    struct mpt *mpt = at(actor, ref);
    struct node *node = at(actor, mpt->node);
    if (load(&mpt->windows)) {
        *why = CAUSE(node->config.id, 0, WINDOWS_BOUND, load(&mpt->windows));
        return EBUSY;
    }
    table_set(actor, &node->mpt, mpt_index(node, mpt->attr.rkey), 0);
    make_invalid(actor, mpt);
    arena_retire_with(actor, ref, sizeof(*mpt), free_relocations);
    return 0;
}

uint32_t hca_mr_windows(struct hca_actor *actor, hca_ref mr)
{
    return load(&((struct mpt *)at(actor, mr))->windows);
}

struct hca_walk hca_mr_walk(struct hca_actor *actor, hca_ref mr, uint64_t offset)
{
    struct mpt *region = at(actor, mr);
    struct node *node = at(actor, region->node);
    assert(region->attr.kind == HCA_MR_PINNED && offset < region->attr.length);
    uint64_t position = region->attr.page_offset + offset;
    struct hca_walk walk = { .mpt_index = mpt_index(node, region->attr.lkey),
                             .page_offset = position % HCA_PAGE_SIZE,
                             .page = position >> PAGE_SHIFT,
                             .mtt_index = mtt_index(node, region, position >> PAGE_SHIFT) };
    walk.address = *page_entry(actor, &node->mtt, walk.mtt_index) + walk.page_offset;
    return walk;
}

bool hca_mr_set_pages(struct hca_actor *actor, hca_ref mr, const uint64_t *bus_addresses, uint32_t count)
{
    struct mpt *region = at(actor, mr);
    struct node *node = at(actor, region->node);
    for (uint32_t page = 0; page < count; page++) {
        uint64_t *entry = page_entry_ensure(actor, &node->mtt, mtt_index(node, region, page));
        if (!entry)
            return false;
        *entry = bus_addresses[page];
    }
    region->pages = count;
    return true;
}

void hca_mr_map(struct hca_actor *actor, hca_ref mr, uint32_t lkey, uint32_t rkey, uint64_t iova, uint64_t length)
{
    struct mpt *region = at(actor, mr);
    make_invalid(actor, region);
    region->attr.lkey = lkey;
    region->attr.rkey = rkey;
    region->attr.iova = iova;
    region->attr.length = length;
    region->attr.page_offset = (uint32_t)(iova & ((UINT64_C(1) << region->attr.page_shift) - 1));
    make_valid(region);
}

void hca_mr_unmap(struct hca_actor *actor, hca_ref mr)
{
    make_invalid(actor, at(actor, mr));
}

hca_ref hca_dm_create(struct hca_actor *actor, uint64_t length)
{
    return arena_alloc(actor, length);
}

void hca_dm_destroy(struct hca_actor *actor, hca_ref dm, uint64_t length)
{
    arena_retire(actor, dm, length);
}

void *hca_dm_address(struct hca_actor *actor, hca_ref dm)
{
    return at(actor, dm);
}

static bool is_inside(const struct mpt *mpt, uint64_t address, uint64_t length)
{
    uint64_t offset = address - mpt->attr.iova;
    return address >= mpt->attr.iova && offset <= mpt->attr.length && length <= mpt->attr.length - offset;
}

COLD static bool refuse_range(const struct key_user *user, const struct mpt *mpt, uint32_t key, uint64_t address,
                              uint64_t length, struct hca_cause *why)
{
    return REFUSE(KEY_RANGE, key, address, length, address - mpt->attr.iova, mpt->attr.length);
}

COLD static bool refuse_key(const struct key_user *user, const struct mpt *mpt, uint32_t key, bool remote,
                            struct hca_cause *why)
{
    if (!mpt || (!remote && is_window(mpt)))
        return REFUSE(KEY_UNKNOWN, key, remote);
    uint32_t needed = remote ? mpt->attr.rkey : mpt->attr.lkey;
    if (key == mpt->attr.rkey || key == mpt->attr.lkey)
        return REFUSE(KEY_WRONG_KIND, key, needed, remote);
    return REFUSE(KEY_STALE, key, needed);
}

static bool may_use(const struct key_user *user, const struct mpt *mpt, uint32_t key, struct hca_cause *why)
{
    if (unlikely(mpt->attr.pd != user->pd))
        return REFUSE(KEY_WRONG_PD, key, mpt->attr.pd, user->pd);
    if (unlikely(mpt->attr.kind == HCA_MR_WINDOW_2 && is_valid(load(&mpt->version)) &&
                 mpt->bound_qp != user->qp_number))
        return REFUSE(KEY_WRONG_QP, key, mpt->bound_qp);
    return true;
}

bool key_check(const struct hca_actor *actor, const struct key_user *user, const struct hca_sge *range, uint32_t access,
               struct grant *grant, struct hca_cause *why)
{
    uint32_t key = range->lkey;
    bool remote = access & REMOTE_ACCESS;
    struct mpt *mpt = mpt_find(actor, user->node, key);
    uint32_t version = mpt ? load(&mpt->version) : 0;
    if (unlikely(!mpt || key != (remote ? mpt->attr.rkey : mpt->attr.lkey) || (!remote && is_window(mpt))))
        return refuse_key(user, mpt, key, remote, why);
    hca_ref behind = load(&mpt->region);
    if (unlikely(!is_valid(version) || (is_window(mpt) && !behind)))
        return REFUSE(KEY_INVALIDATED, key);
    if (!may_use(user, mpt, key, why))
        return false;
    if (unlikely(access & ~mpt->attr.access))
        return REFUSE(KEY_FORBIDS, key, access, mpt->attr.access);
    if (unlikely(!is_inside(mpt, range->addr, range->length)))
        return refuse_range(user, mpt, key, range->addr, range->length, why);
    *grant = (struct grant){ .key = mpt,
                             .region = behind ? at(actor, behind) : mpt,
                             .version = version,
                             .offset = range->addr - mpt->attr.iova + mpt->region_offset };
    return true;
}

static bool region_allows_window(const struct key_user *user, struct mpt *region, const struct binding *binding,
                                 struct hca_cause *why)
{
    uint32_t key = binding->region_key, needed = HCA_ACCESS_MW_BIND;
    if (binding->given.access & (HCA_ACCESS_REMOTE_WRITE | HCA_ACCESS_REMOTE_ATOMIC))
        needed |= HCA_ACCESS_LOCAL_WRITE;
    if (!region || region->attr.lkey != key || is_window(region))
        return refuse_key(user, region, key, false, why);
    if (!is_valid(load(&region->version)))
        return REFUSE(KEY_INVALIDATED, key);
    if (needed & ~region->attr.access)
        return REFUSE(KEY_FORBIDS, key, needed, region->attr.access);
    if (!is_inside(region, binding->given.iova, binding->given.length))
        return refuse_range(user, region, key, binding->given.iova, binding->given.length, why);
    return may_use(user, region, key, why);
}

static bool bind_window(struct hca_actor *actor, const struct key_user *user, struct mpt *window,
                        const struct binding *binding, struct hca_cause *why)
{
    const struct hca_binding *given = &binding->given;
    bool is_type_1 = window->attr.kind == HCA_MR_WINDOW_1, zero_based = given->access & HCA_ACCESS_ZERO_BASED;
    if (is_type_1 ? zero_based : !given->length)
        return REFUSE(BAD_BINDING, given->key, window->attr.kind);
    struct mpt *region = given->length ? mpt_find(actor, user->node, binding->region_key) : NULL;
    if (given->length && !region_allows_window(user, region, binding, why))
        return false;

    make_invalid(actor, window);
    window->attr.rkey = (window->attr.rkey & ~KEY_VARIANT) | (given->key & KEY_VARIANT);
    if (!region)
        return true;
    window->attr.access = given->access;
    window->attr.iova = zero_based ? 0 : given->iova;
    window->attr.length = given->length;
    window->region_offset = given->iova - region->attr.iova;
    window->bound_qp = user->qp_number;
    region->windows++;
    store(&window->region, ref_of(actor, region));
    make_valid(window);
    return true;
}

struct binding binding_from(const struct hca_actor *actor, const struct hca_binding *given)
{
    const struct mpt *target = at(actor, given->target), *region = at(actor, given->region);
    return (struct binding){ .given = *given,
                             .target_key = given->target ? target->attr.rkey : 0,
                             .region_key = given->region ? region->attr.lkey : 0 };
}

bool key_bind(struct hca_actor *actor, const struct key_user *user, uint32_t opcode, const struct binding *binding,
              struct hca_cause *why)
{
    const struct hca_binding *given = &binding->given;
    struct mpt *target = mpt_find(actor, user->node, binding->target_key);
    if (!target || ref_of(actor, target) != given->target)
        return REFUSE(KEY_UNKNOWN, binding->target_key, true);
    if (opcode == HCA_WR_BIND_MW ? !is_window(target) : target->attr.kind != HCA_MR_FAST)
        return REFUSE(BAD_BINDING, given->key, target->attr.kind);
    if (target->attr.kind != HCA_MR_WINDOW_1 && is_valid(load(&target->version)))
        return REFUSE(KEY_STILL_VALID, target->attr.rkey);
    if (!may_use(user, target, given->key, why))
        return false;
    if (is_window(target))
        return bind_window(actor, user, target, binding, why);

    uint32_t variant = given->key & KEY_VARIANT;
    target->attr.access = given->access;
    hca_mr_map(actor, given->target, (target->attr.lkey & ~KEY_VARIANT) | variant,
               (target->attr.rkey & ~KEY_VARIANT) | variant, given->iova, given->length);
    return true;
}

NOINLINE bool key_invalidate(struct hca_actor *actor, const struct key_user *user, uint32_t key, bool remote,
                             struct hca_cause *why)
{
    struct mpt *mpt = mpt_find(actor, user->node, key);
    if (!mpt || (key != mpt->attr.rkey && (remote || is_window(mpt) || key != mpt->attr.lkey)))
        return refuse_key(user, mpt, key, true, why);
    if (mpt->attr.kind != HCA_MR_FAST && mpt->attr.kind != HCA_MR_WINDOW_2)
        return REFUSE(NOT_INVALIDABLE, key, mpt->attr.kind);
    if (load(&mpt->windows))
        return REFUSE(WINDOWS_BOUND, load(&mpt->windows));
    if (!may_use(user, mpt, key, why))
        return false;
    make_invalid(actor, mpt);
    return true;
}
