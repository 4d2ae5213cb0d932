/*
 * The MTT and its buddy allocator, and the IOMMU.
 *
 * The allocator takes the smallest free block that fits, the lowest of those, and keeps the lower half when it splits.
 * It is a binary tree that exists only where blocks are split, so a large table costs nothing until it is used.
 */
#include "memory.h"

struct block {
    uint64_t free_orders; /* bit k: somewhere in this block, one of 2^k segments is free */
    hca_ref halves;       /* two blocks, while this one is split */
};

#define HALVES_BYTES (2 * sizeof(struct block))
#define ORDER_BIT(order) (UINT64_C(1) << (order))

bool mtt_init(struct hca_actor *actor, struct node *node)
{
    assert(node->config.log_num_mtt < 32 && node->config.log_num_mtt + node->config.log_mtts_per_seg <= 35);
    node->mtt_blocks = arena_alloc(actor, sizeof(struct block));
    if (node->mtt_blocks)
        ((struct block *)at(actor, node->mtt_blocks))->free_orders = ORDER_BIT(node->config.log_num_mtt);
    return node->mtt_blocks;
}

static unsigned order_for(const struct node *node, uint64_t pages)
{
    uint64_t extra_segments = pages ? (pages - 1) >> node->config.log_mtts_per_seg : 0;
    return extra_segments ? 64 - (unsigned)__builtin_clzll(extra_segments) : 0;
}

static void sum_up(struct hca_actor *actor, struct block *block, unsigned order)
{
    struct block *halves = at(actor, block->halves);
    if (halves[0].free_orders & halves[1].free_orders & ORDER_BIT(order - 1)) {
        arena_free(actor, block->halves, HALVES_BYTES);
        *block = (struct block){ .free_orders = ORDER_BIT(order) };
    } else {
        block->free_orders = halves[0].free_orders | halves[1].free_orders;
    }
}

/* Carve 2^wanted segments out of the lowest free block of order `source` within `block`. */
static int64_t take(struct hca_actor *actor, struct block *block, unsigned order, unsigned source, unsigned wanted)
{
    if (order == wanted) {
        block->free_orders = 0;
        return 0;
    }
    if (order == source) {
        if (!(block->halves = arena_alloc(actor, HALVES_BYTES)))
            return -1;
        struct block *halves = at(actor, block->halves);
        halves[0].free_orders = halves[1].free_orders = ORDER_BIT(--source);
    }
    struct block *halves = at(actor, block->halves);
    int64_t upper = !(halves[0].free_orders & ORDER_BIT(source));
    int64_t segment = take(actor, &halves[upper], order - 1, source, wanted);
    sum_up(actor, block, order);
    return segment < 0 ? -1 : upper << (order - 1) | segment;
}

static void give_back(struct hca_actor *actor, struct block *block, unsigned order, uint32_t segment, unsigned taken)
{
    if (order == taken) {
        assert(!block->free_orders && !block->halves);
        block->free_orders = ORDER_BIT(order);
        return;
    }
    assert(block->halves);
    give_back(actor, (struct block *)at(actor, block->halves) + (segment >> (order - 1) & 1), order - 1, segment,
              taken);
    sum_up(actor, block, order);
}

uint64_t hca_mtt_free_orders(struct hca_actor *actor, hca_ref node)
{
    return ((struct block *)at(actor, node_at(actor, node)->mtt_blocks))->free_orders;
}

int64_t hca_mtt_alloc(struct hca_actor *actor, hca_ref ref, uint64_t pages)
{
    struct node *node = at(actor, ref);
    unsigned wanted = order_for(node, pages);
    uint64_t fitting = wanted < 64 ? hca_mtt_free_orders(actor, ref) >> wanted << wanted : 0;
    if (!fitting)
        return -1;
    return take(actor, at(actor, node->mtt_blocks), node->config.log_num_mtt, (unsigned)__builtin_ctzll(fitting),
                wanted);
}

void hca_mtt_free(struct hca_actor *actor, hca_ref ref, uint32_t segment, uint64_t pages)
{
    struct node *node = at(actor, ref);
    give_back(actor, at(actor, node->mtt_blocks), node->config.log_num_mtt, segment, order_for(node, pages));
}

/* As page_entry, but it adds the leaf if there is none. NULL if the arena is full. */
uint64_t *page_entry_ensure(struct hca_actor *actor, struct table *table, uint64_t index)
{
    if (!page_entry(actor, table, index)) {
        hca_ref leaf = arena_alloc(actor, ENTRIES_PER_LEAF * sizeof(uint64_t));
        if (leaf && !table_set(actor, table, (uint32_t)(index / ENTRIES_PER_LEAF), leaf))
            arena_free(actor, leaf, ENTRIES_PER_LEAF * sizeof(uint64_t));
    }
    return page_entry(actor, table, index);
}

bool hca_iommu_map(struct hca_actor *actor, hca_ref ref, uint64_t bus, uint64_t address, uint64_t length)
{
    struct node *node = at(actor, ref);
    assert(bus % HCA_PAGE_SIZE == 0 && !((address + length) >> IOMMU_LENGTH_SHIFT));
    for (uint64_t done = 0; done < length; done += HCA_PAGE_SIZE) {
        uint64_t *entry = page_entry_ensure(actor, &node->iommu, (bus + done) >> PAGE_SHIFT);
        if (!entry) {
            hca_iommu_map(actor, ref, bus, 0, done);
            return false;
        }
        *entry = address ? MIN(length - done, HCA_PAGE_SIZE) << IOMMU_LENGTH_SHIFT | (address + done) : 0;
    }
    return true;
}
