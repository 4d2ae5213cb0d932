/*
 * Protection and translation. A key leads to an entry of the memory protection table (MPT), which says who may do what
 * to which addresses. That leads to entries of the memory translation table (MTT), which say where each page is.
 */
#pragma once
#include "firmware/node.h"
#include <hca/pages.h>

#define PAGE_SHIFT 12
#define ENTRIES_PER_LEAF 512 /* of the MTT and the IOMMU */

/* An IOMMU entry keeps how many bytes of its page are mapped above the address, since buffers end anywhere. */
#define IOMMU_LENGTH_SHIFT 51

struct mpt {
    _Atomic uint32_t version; /* odd while the keys are valid; a translation holds while this is unchanged */
    struct hca_mr_attr attr;
    hca_ref node;
    _Atomic uint32_t windows; /* bound to this region */
    uint32_t pages;           /* FMR and FAST: the length of the page list */

    /* A pinned region's; see relocation.c. */
    _Atomic uint32_t frozen_by;  /* the thread slot of whoever is moving its pages; copies wait meanwhile */
    _Atomic hca_ref relocations; /* a list, newest first */

    /* A window's. */
    _Atomic hca_ref region;
    uint64_t region_offset;
    uint32_t bound_qp; /* type 2 */
};

/* Where some of a region's pages are, now that the program has unmapped, moved or protected them. */
struct relocation {
    struct hca_relocation pages;
    hca_ref older;
    _Atomic bool was_reported;
};

/* On whose behalf keys are used. */
struct key_user {
    struct node *node;
    uint32_t pd;
    uint32_t qp_number;
};

/* Where a copy reads or writes: plain bytes that the actor can address, or else a scatter list of keys. */
struct buffer {
    unsigned char *bytes;
    const struct hca_sge *sges;
    uint32_t num_sge;
    uint32_t access; /* needed; a remote flag means that the keys are rkeys */
    uint64_t offset;
    struct key_user user;
};

/* The result of key_check(): a range of a region that may be accessed. */
struct grant {
    struct mpt *key;    /* the region or window that was named */
    struct mpt *region; /* the region behind it */
    uint32_t version;
    uint64_t offset; /* in the region */
};

/* A posted window bind or fast registration. It keeps keys, as its window or region may be destroyed before it runs. */
struct binding {
    struct hca_binding given;
    uint32_t target_key;
    uint32_t region_key;
};

#define REMOTE_ACCESS (HCA_ACCESS_REMOTE_READ | HCA_ACCESS_REMOTE_WRITE | HCA_ACCESS_REMOTE_ATOMIC)

static inline uint32_t mpt_index(const struct node *node, uint32_t key)
{
    unsigned rotation = node->config.key_rotation;
    return (key >> rotation | key << (-rotation & 31)) & node->config.mpt_index_mask;
}

/* mtt.c */
bool mtt_init(struct hca_actor *actor, struct node *node);

static inline uint64_t *page_entry(const struct hca_actor *actor, struct table *table, uint64_t index)
{
    uint64_t *leaf = index >> 35 ? NULL : table_get(actor, table, (uint32_t)(index / ENTRIES_PER_LEAF));
    return leaf ? leaf + index % ENTRIES_PER_LEAF : NULL;
}

uint64_t *page_entry_ensure(struct hca_actor *actor, struct table *table, uint64_t index);

static inline uint64_t mtt_index(const struct node *node, const struct mpt *region, uint64_t page)
{
    return ((uint64_t)region->attr.mtt_segment << node->config.log_mtts_per_seg) + page;
}

/* mpt.c */
bool key_check(const struct hca_actor *actor, const struct key_user *user, const struct hca_sge *range, uint32_t access,
               struct grant *grant, struct hca_cause *why);
struct binding binding_from(const struct hca_actor *actor, const struct hca_binding *given);
bool key_bind(struct hca_actor *actor, const struct key_user *user, uint32_t opcode, const struct binding *binding,
              struct hca_cause *why);
bool key_invalidate(struct hca_actor *actor, const struct key_user *user, uint32_t key, bool remote,
                    struct hca_cause *why);

/* relocation.c */

/* The relocation of the page that was at `registered_at`, or NULL. *length is cut to where the answer changes. */
struct relocation *find_relocation(const struct hca_actor *actor, const struct mpt *region, uint64_t registered_at,
                                   uint64_t *length);
void free_relocations(struct hca_actor *actor, void *region);
COLD void report_stale_use(struct hca_actor *actor, const struct key_user *user, const struct spans *spans,
                           bool is_write);

/* dma.c */

/* Check the keys of `length` bytes of the buffer, which must be that long. */
bool buffer_check(struct hca_actor *actor, const struct buffer *buffer, uint64_t length, struct hca_cause *why);

/* Copy bytes to a buffer of the actor's own process, in any QP state. hca_quiesce waits for it. */
bool dma_scatter(struct hca_actor *actor, const struct buffer *to, unsigned char *bytes, uint64_t length,
                 struct hca_cause *why);

/* Copy the start of a buffer, which may be another process's, to bytes of the actor's own. */
bool dma_snapshot(struct hca_actor *actor, unsigned char *bytes, const struct buffer *from, uint64_t length,
                  struct hca_cause *why);

/* Likewise, but false for another process's memory or memory that has gone, and with no other effect. */
bool dma_peek(struct hca_actor *actor, unsigned char *bytes, const struct buffer *from, uint64_t length);

/*
 * Copy, checking and translating both sides. hca_quiesce waits for it. The copy is abandoned once *qp_state is
 * RESET or ERR. Only the owner of the memory, or the supervisor, may pass NULL for that.
 */
enum copy_result dma_copy(struct hca_actor *actor, const struct buffer *to, const struct buffer *from, uint64_t length,
                          _Atomic uint32_t *qp_state, struct hca_cause *why);
