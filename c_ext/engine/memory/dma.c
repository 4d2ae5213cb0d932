/*
 * Copying between buffers that are named by lkeys and rkeys.
 *
 * A copy goes in batches. Each is announced in the actor's thread slot before its keys are checked, so whoever
 * invalidates a key and then looks at the thread slots either stops the batch from starting or sees it. hca_quiesce
 * waits for those that it sees, and revokes the ones whose actors are stopped.
 */
#include "memory.h"

#define MAX_BATCH_BYTES (4u << 20) /* bounds how long hca_quiesce waits */
#define ANY_SPACE UINT32_MAX

/* False if the spans are full. */
static bool append(struct spans *spans, uint64_t address, uint64_t length)
{
    struct iovec *next = &spans->iovecs[spans->count];
    if (spans->count && (uintptr_t)next[-1].iov_base + next[-1].iov_len == address) {
        next[-1].iov_len += length;
    } else if (spans->count < MAX_SPANS) {
        *next = (struct iovec){ (void *)(uintptr_t)address, length };
        spans->count++;
    } else {
        return false;
    }
    spans->bytes += length;
    return true;
}

static bool append_bus_range(const struct hca_actor *actor, struct node *node, struct spans *spans, uint64_t bus,
                             uint64_t length)
{
    while (length) {
        const uint64_t *entry = page_entry(actor, &node->iommu, bus >> PAGE_SHIFT);
        uint64_t within = bus % HCA_PAGE_SIZE, piece = MIN(length, HCA_PAGE_SIZE - within);
        if (!entry || within + piece > *entry >> IOMMU_LENGTH_SHIFT)
            return false;
        if (!append(spans, (*entry & ((UINT64_C(1) << IOMMU_LENGTH_SHIFT) - 1)) + within, piece))
            return false;
        bus += piece;
        length -= piece;
    }
    return true;
}

/* How many of these entries, from the first, name pages that follow one another. */
static uint64_t count_adjoining(const uint64_t *entries, uint64_t most, uint64_t page_size)
{
    uint64_t count = 1;
    for (uint64_t next = entries[0] + page_size; count < most && entries[count] == next; next += page_size)
        count++;
    return count;
}

static void append_pages(const struct hca_actor *actor, struct node *node, struct spans *spans,
                         const struct mpt *region, uint64_t offset, uint64_t length)
{
    unsigned shift = region->attr.page_shift;
    uint64_t page_size = UINT64_C(1) << shift, within = (region->attr.page_offset + offset) & (page_size - 1);
    uint64_t page = (region->attr.page_offset + offset) >> shift;
    bool is_pinned = region->attr.kind == HCA_MR_PINNED;
    while (length && (is_pinned || page < region->pages)) {
        uint64_t index = mtt_index(node, region, page), wanted = (within + length + page_size - 1) >> shift;
        const uint64_t *entry = page_entry(actor, &node->mtt, index);
        uint64_t most = is_pinned ? MIN(wanted, ENTRIES_PER_LEAF - index % ENTRIES_PER_LEAF) : 1;
        uint64_t pages = count_adjoining(entry, most, page_size), piece = MIN(length, (pages << shift) - within);
        if (is_pinned ? !append(spans, *entry + within, piece)
                      : !append_bus_range(actor, node, spans, *entry + within, piece))
            return;
        length -= piece;
        page += pages;
        within = 0;
    }
}

/* A pinned region that is frozen or has relocations. */
static COLD void append_relocated(const struct hca_actor *actor, struct node *node, struct spans *spans,
                                  const struct grant *grant, uint64_t length)
{
    const struct mpt *region = grant->region;
    if ((spans->frozen_by = load(&region->frozen_by)))
        return;
    for (uint64_t offset = grant->offset, piece; (piece = length); offset += piece, length -= piece) {
        uint64_t registered_at = region->attr.address + offset, before = spans->bytes;
        struct relocation *relocation = find_relocation(actor, region, registered_at, &piece);
        const struct hca_relocation *pages = relocation ? &relocation->pages : NULL;
        if (!pages) {
            append_pages(actor, node, spans, region, offset, piece);
        } else {
            spans->may_segfault = true;
            spans->may_vanish |= pages->state == HCA_PAGES_MAY_VANISH;
            spans->ignores_protection |= pages->state != HCA_PAGES_MAY_VANISH;
            if (pages->state == HCA_PAGES_GONE) {
                spans->stale = relocation;
                spans->stale_key = region->attr.lkey;
            }
            if (pages->address)
                append(spans, pages->address + (registered_at - pages->registered_at), piece);
        }
        if (spans->bytes - before < piece)
            return;
    }
}

static bool is_in_place(const struct mpt *region)
{
    return !load(&region->frozen_by) && !load(&region->relocations);
}

/* Append as much of the range as is mapped and fits. */
static void translate(const struct hca_actor *actor, struct node *node, struct spans *spans, const struct grant *grant,
                      uint64_t length)
{
    const struct hca_mr_attr *attr = &grant->region->attr;
    uint32_t space = attr->kind == HCA_MR_DEVICE ? 0 : attr->space;
    if (spans->count && space != spans->space)
        return;
    spans->space = space;
    switch (attr->kind) {
    case HCA_MR_ON_DEMAND:
        spans->may_segfault |= is_shared(actor); /* In a private fabric, Python objects keep the buffers mapped. */
        append(spans, attr->address + grant->offset, length);
        break;
    case HCA_MR_DEVICE:
        append(spans, (uintptr_t)at(actor, attr->dm) + attr->address + grant->offset, length);
        break;
    case HCA_MR_BUS:
        append_bus_range(actor, node, spans, attr->iova + grant->offset, length);
        break;
    default:
        if (likely(is_in_place(grant->region)))
            append_pages(actor, node, spans, grant->region, grant->offset, length);
        else
            append_relocated(actor, node, spans, grant, length);
    }
}

/* The SGE in which the byte at *offset lies; *offset becomes relative to it. */
static const struct hca_sge *seek(const struct buffer *buffer, uint64_t *offset)
{
    const struct hca_sge *sge = buffer->sges, *last = sge + buffer->num_sge - 1;
    for (; sge < last && *offset >= sge->length; sge++)
        *offset -= sge->length;
    return sge;
}

static struct hca_sge part_of(const struct hca_sge *sge, uint64_t offset, uint64_t length)
{
    return (struct hca_sge){ sge->addr + offset, (uint32_t)MIN(length, sge->length - offset), sge->lkey };
}

static struct translation *tlb_slot(struct hca_actor *actor, uint32_t key, uint64_t address, uint32_t access)
{
    uint32_t hash = (key + (uint32_t)(address >> PAGE_SHIFT) * 64 + access) * 0x9e3779b1u;
    return &actor->translations[hash / (UINT32_MAX / TRANSLATIONS + 1)];
}

/* The cached translation of the buffer's first `length` bytes, if they lie in one. *address is where they are. */
static inline const struct translation *tlb_lookup(struct hca_actor *actor, const struct buffer *buffer,
                                                   uint64_t length, uint64_t *address)
{
    const struct hca_sge *sge = buffer->sges;
    if (!buffer->num_sge || buffer->offset + length > sge->length)
        return NULL;
    uint64_t iova = sge->addr + buffer->offset;
    const struct translation *known = tlb_slot(actor, sge->lkey, iova, buffer->access);
    uint64_t offset = iova - known->first;
    *address = known->address + offset;
    return known->node == buffer->user.node && known->key == sge->lkey && known->pd == buffer->user.pd &&
                   known->access == buffer->access && offset < known->length && length <= known->length - offset &&
                   known->invalidations == load(&buffer->user.node->invalidations)
               ? known
               : NULL;
}

/* Only pinned regions are cached, since their pages stay put until the node counts an invalidation. */
static void tlb_fill(struct hca_actor *actor, const struct buffer *buffer, const struct hca_sge *part,
                     const struct grant *grant, uint64_t invalidations)
{
    const struct hca_mr_attr *attr = &grant->key->attr;
    if (attr->kind != HCA_MR_PINNED || !is_in_place(grant->key))
        return;
    uint64_t position = attr->page_offset + grant->offset, within = position % HCA_PAGE_SIZE;
    uint64_t before = MIN(within, grant->offset), after = MIN(HCA_PAGE_SIZE - within, attr->length - grant->offset);
    struct node *node = buffer->user.node;
    *tlb_slot(actor, part->lkey, part->addr, buffer->access) = (struct translation){
        .node = node,
        .invalidations = invalidations,
        .key = part->lkey,
        .pd = buffer->user.pd,
        .access = buffer->access,
        .space = attr->space,
        .first = part->addr - before,
        .length = before + after,
        .address =
            *page_entry(actor, &node->mtt, mtt_index(node, grant->key, position >> PAGE_SHIFT)) + within - before,
    };
}

static NOINLINE bool check_each_key(struct hca_actor *actor, const struct buffer *buffer, uint64_t length,
                                    struct hca_cause *why)
{
    uint64_t invalidations = load(&buffer->user.node->invalidations), offset = buffer->offset;
    for (const struct hca_sge *sge = seek(buffer, &offset); length && sge < buffer->sges + buffer->num_sge; sge++) {
        struct hca_sge part = part_of(sge, offset, length);
        struct grant grant;
        if (part.length && !key_check(actor, &buffer->user, &part, buffer->access, &grant, why))
            return false;
        if (part.length && sge == buffer->sges)
            tlb_fill(actor, buffer, &part, &grant, invalidations);
        length -= part.length;
        offset = 0;
    }
    return true;
}

bool buffer_check(struct hca_actor *actor, const struct buffer *buffer, uint64_t length, struct hca_cause *why)
{
    uint64_t address;
    return buffer->bytes || !length || tlb_lookup(actor, buffer, length, &address) ||
           check_each_key(actor, buffer, length, why);
}

COLD static bool refuse_unmapped(const struct buffer *buffer, uint64_t done, struct hca_cause *why)
{
    *why = (struct hca_cause){ .code = HCA_WHY_NOT_MAPPED };
    if (buffer->bytes || !buffer->num_sge)
        return false;
    uint64_t offset = buffer->offset + done;
    const struct hca_sge *sge = seek(buffer, &offset);
    *why = CAUSE(buffer->user.node->config.id, buffer->user.qp_number, NOT_MAPPED, sge->lkey, sge->addr + offset);
    return false;
}

/* Find a leading part, never empty, of `length` bytes that begin `done` bytes into the buffer. */
static bool resolve(const struct hca_actor *actor, const struct buffer *buffer, uint64_t done, uint64_t length,
                    struct spans *spans, struct hca_cause *why)
{
    uint64_t offset = buffer->offset + done;
    spans->space = spans->count = 0;
    spans->bytes = 0;
    spans->may_segfault = spans->may_vanish = spans->ignores_protection = false;
    spans->frozen_by = 0;
    spans->stale = NULL;
    spans->by_call = actor->write_lock && buffer->access; /* A send buffer needs no access flags, and is only read. */
    if (buffer->bytes)
        return append(spans, (uintptr_t)buffer->bytes + offset, length);

    for (const struct hca_sge *sge = seek(buffer, &offset); length && sge < buffer->sges + buffer->num_sge; sge++) {
        struct hca_sge part = part_of(sge, offset, length);
        uint64_t before = spans->bytes;
        struct grant grant;
        offset = 0;
        if (!part.length)
            continue;
        if (!key_check(actor, &buffer->user, &part, buffer->access, &grant, why))
            return false;
        translate(actor, buffer->user.node, spans, &grant, part.length);
        /* The MTT entries may since have gone to another region. */
        atomic_thread_fence(memory_order_acquire);
        if (unlikely(load(&grant.key->version) != grant.version)) {
            *why = CAUSE(buffer->user.node->config.id, buffer->user.qp_number, KEY_INVALIDATED, part.lkey);
            return false;
        }
        if (spans->bytes - before < part.length)
            break;
        length -= part.length;
    }
    return spans->bytes || refuse_unmapped(buffer, done, why);
}

/* memmove, because a QP may send a buffer onto itself. With a constant `tail`, the last memcpy is a single store. */
static inline void move_with_tail(char *to, const char *from, size_t length, size_t tail)
{
    uint64_t last;
    size_t body = length - tail;
    memcpy(&last, from + body, tail);
    if (body)
        memmove(to, from, body);
    atomic_thread_fence(memory_order_release);
    memcpy(to + body, &last, tail);
}

static void move_tail_last(char *to, const char *from, size_t length)
{
    switch (tail_length(length)) {
    case 8:
        move_with_tail(to, from, length, 8);
        break;
    case 4:
        move_with_tail(to, from, length, 4);
        break;
    case 2:
        move_with_tail(to, from, length, 2);
        break;
    case 1:
        move_with_tail(to, from, length, 1);
    }
}

void copy_directly(const struct spans *to, const struct spans *from)
{
    const struct iovec *source = from->iovecs;
    size_t taken = 0;
    for (const struct iovec *target = to->iovecs; target < to->iovecs + to->count; target++) {
        for (size_t filled = 0; filled < target->iov_len;) {
            if (taken == source->iov_len) {
                source++;
                taken = 0;
            }
            size_t piece = MIN(target->iov_len - filled, source->iov_len - taken);
            move_tail_last((char *)target->iov_base + filled, (const char *)source->iov_base + taken, piece);
            filled += piece;
            taken += piece;
        }
    }
}

/* Resolve one side of a copy. */
static inline bool prepare(struct hca_actor *actor, const struct buffer *buffer, uint64_t done, uint64_t length,
                           bool is_write, struct spans *spans, struct hca_cause *why)
{
    bool is_resolved = resolve(actor, buffer, done, length, spans, why);
    if (unlikely(spans->stale))
        report_stale_use(actor, &buffer->user, spans, is_write);
    return is_resolved;
}

/* If *frozen_by is set, the fault is only that a region is frozen. */
static enum copy_result copy_batch(struct hca_actor *actor, const struct buffer *to, const struct buffer *from,
                                   uint64_t *done, uint64_t length, uint32_t *frozen_by, struct hca_cause *why)
{
    struct spans target, source;
    if (!prepare(actor, from, *done, MIN(length - *done, MAX_BATCH_BYTES), false, &source, why)) {
        *frozen_by = source.frozen_by;
        return COPY_BAD_SOURCE;
    }
    if (!prepare(actor, to, *done, source.bytes, true, &target, why)) {
        *frozen_by = target.frozen_by;
        return COPY_BAD_TARGET;
    }
    store(&actor->thread_slot->copy_spaces[1], source.space);
    store(&actor->thread_slot->copy_spaces[0], target.space); /* last, since until now it said ANY_SPACE */
    if (is_direct(actor, &target) && is_direct(actor, &source)) {
        copy_directly(&target, &source);
        *done += target.bytes;
        return COPIED;
    }
    uint64_t copied = 0;
    store(&actor->thread_slot->copies_by_call, true);
    enum copy_result result = actor->platform->copy(actor, &target, &source, &copied);
    store(&actor->thread_slot->copies_by_call, false);
    *done += copied;
    if (result == COPY_BAD_SOURCE || result == COPY_BAD_TARGET)
        refuse_unmapped(result == COPY_BAD_SOURCE ? from : to, *done, why);
    return result;
}

static bool may_continue(const struct hca_actor *actor, _Atomic uint32_t *qp_state)
{
    uint32_t state = load(qp_state);
    return state != HCA_QPS_RESET && state != HCA_QPS_ERR &&
           (!actor->write_lock || load(actor->write_lock) == actor->number);
}

/*
 * One round of waiting for a frozen region. If its process has stopped, the packet is dropped. The supervisor never
 * waits: the region stays frozen until copies end, and one of those may be asking the supervisor for a descriptor.
 */
static COLD enum copy_result await_thaw(struct hca_actor *actor, uint32_t frozen_by, uint32_t *spins,
                                        struct hca_cause *why)
{
    *why = (struct hca_cause){ 0 };
    bool is_stuck = wait_for(actor, frozen_by, spins) && load(&thread_slot_at(actor, frozen_by)->space) != actor->space;
    return is_stuck || is_supervisor(actor) ? COPY_ABANDONED : COPIED;
}

static NOINLINE enum copy_result copy_in_batches(struct hca_actor *actor, const struct buffer *to,
                                                 const struct buffer *from, uint64_t length, _Atomic uint32_t *qp_state,
                                                 struct hca_cause *why)
{
    struct thread_slot *slot = actor->thread_slot;
    enum copy_result result = COPIED;
    uint32_t spins = 0;
    for (uint64_t done = 0; done < length && result == COPIED;) {
        uint32_t frozen_by = 0;
        store(&slot->revoked, false);
        if (!is_shared(actor)) {
            result = copy_batch(actor, to, from, &done, length, &frozen_by, why);
            continue;
        }
        store(&slot->copy_spaces[0], ANY_SPACE);
        uint32_t copies = ++slot->copies;
        result = !qp_state || may_continue(actor, qp_state)
                     ? copy_batch(actor, to, from, &done, length, &frozen_by, why)
                     : COPY_ABANDONED;
        store(&slot->copies, copies + 1);
        if (unlikely(frozen_by))
            result = await_thaw(actor, frozen_by, &spins, why);
    }
    return result;
}

/* NULL unless the bytes are in one known piece of the actor's own memory. */
static inline void *local_address(struct hca_actor *actor, const struct buffer *buffer, uint64_t length)
{
    uint64_t address;
    if (buffer->bytes)
        return buffer->bytes + buffer->offset;
    const struct translation *known = tlb_lookup(actor, buffer, length, &address);
    return known && known->space == actor->space ? (void *)(uintptr_t)address : NULL;
}

static inline bool copy_local(struct hca_actor *actor, const struct buffer *to, const struct buffer *from,
                              uint64_t length)
{
    void *target = local_address(actor, to, length), *source = target ? local_address(actor, from, length) : NULL;
    if (source)
        move_tail_last(target, source, length);
    return source;
}

/* Like a batch, it is announced before its translations are looked up. */
static inline bool copy_local_announced(struct hca_actor *actor, const struct buffer *to, const struct buffer *from,
                                        uint64_t length)
{
    struct thread_slot *slot = actor->thread_slot;
    store(&slot->copy_spaces[0], actor->space);
    uint32_t copies = ++slot->copies;
    bool is_copied = copy_local(actor, to, from, length);
    store(&slot->copies, copies + 1);
    return is_copied;
}

enum copy_result dma_copy(struct hca_actor *actor, const struct buffer *to, const struct buffer *from, uint64_t length,
                          _Atomic uint32_t *qp_state, struct hca_cause *why)
{
    if (is_shared(actor) ? !qp_state && copy_local_announced(actor, to, from, length)
                         : copy_local(actor, to, from, length))
        return COPIED;
    return copy_in_batches(actor, to, from, length, qp_state, why);
}

bool dma_scatter(struct hca_actor *actor, const struct buffer *to, unsigned char *bytes, uint64_t length,
                 struct hca_cause *why)
{
    return buffer_check(actor, to, length, why) &&
           dma_copy(actor, to, &(struct buffer){ .bytes = bytes }, length, NULL, why) == COPIED;
}

bool dma_snapshot(struct hca_actor *actor, unsigned char *bytes, const struct buffer *from, uint64_t length,
                  struct hca_cause *why)
{
    _Atomic uint32_t unconditional = HCA_QPS_RTS;
    enum copy_result result = dma_copy(actor, &(struct buffer){ .bytes = bytes }, from, length, &unconditional, why);
    if (result == COPY_ABANDONED)
        *why = CAUSE(from->user.node->config.id, from->user.qp_number, PROCESS_GONE);
    return result == COPIED;
}

bool dma_peek(struct hca_actor *actor, unsigned char *bytes, const struct buffer *from, uint64_t length)
{
    struct spans source, target;
    struct hca_cause why;
    for (uint64_t done = 0; done < length; done += source.bytes) {
        if (!resolve(actor, from, done, length - done, &source, &why))
            return false;
        if (source.space <= HCA_SUPERVISOR_SPACE && is_direct(actor, &source)) {
            target.count = 1;
            target.iovecs[0] = (struct iovec){ bytes + done, source.bytes };
            copy_directly(&target, &source);
        } else if (is_foreign(actor, source.space) || !read_via_kernel(actor, bytes + done, &source)) {
            return false;
        }
    }
    return true;
}

static bool may_touch(struct thread_slot *slot, uint32_t space)
{
    uint32_t target = load(&slot->copy_spaces[0]);
    return target == space || target == ANY_SPACE || load(&slot->copy_spaces[1]) == space;
}

void hca_quiesce(struct hca_actor *actor)
{
    TELL_SANITIZER(AnnotateIgnoreWritesBegin);
    fence();
    for (uint32_t number = load(&actor->fabric->last_thread_slot); number; number--) {
        struct thread_slot *slot = thread_slot_at(actor, number);
        uint32_t copies = load(&slot->copies), spins = 0;
        /* A thread of this process may copy with plain stores, which cannot be revoked. */
        while (copies & 1 && load(&slot->copies) == copies && may_touch(slot, actor->space))
            if (wait_for(actor, number, &spins) && (load(&slot->space) != actor->space || load(&slot->copies_by_call)))
                break;
    }
    TELL_SANITIZER(AnnotateIgnoreWritesEnd);
}
