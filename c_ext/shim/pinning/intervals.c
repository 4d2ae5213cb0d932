/* An interval tree: a treap in order of start, whose priorities are hashes of the nodes' addresses. */
#include "pinning.h"

static uint64_t priority_of(const struct interval *node)
{
    uint64_t hash = (uintptr_t)node * UINT64_C(0x9e3779b97f4a7c15);
    return (hash ^ hash >> 32) * UINT64_C(0x9e3779b97f4a7c15);
}

/* Under which child of `node` the interval belongs. */
static int side_of(const struct interval *node, const struct interval *interval)
{
    return interval->start != node->start ? interval->start > node->start : interval > node;
}

static void sum_up(struct interval *node)
{
    node->highest_end = node->end;
    for (int side = 0; side < 2; side++)
        if (node->children[side] && node->children[side]->highest_end > node->highest_end)
            node->highest_end = node->children[side]->highest_end;
}

static void raise_child(struct interval **root, int side)
{
    struct interval *parent = *root, *child = parent->children[side];
    parent->children[side] = child->children[!side];
    child->children[!side] = parent;
    sum_up(parent);
    *root = child;
}

void interval_insert(struct interval **root, struct interval *interval)
{
    if (*root) {
        int side = side_of(*root, interval);
        interval_insert(&(*root)->children[side], interval);
        if (priority_of((*root)->children[side]) > priority_of(*root))
            raise_child(root, side);
    } else {
        interval->children[0] = interval->children[1] = NULL;
        *root = interval;
    }
    sum_up(*root);
}

void interval_remove(struct interval **root, struct interval *interval)
{
    if (*root == interval) {
        struct interval *left = interval->children[0], *right = interval->children[1];
        if (!left || !right) {
            *root = left ?: right;
            return;
        }
        raise_child(root, priority_of(right) > priority_of(left));
    }
    interval_remove(&(*root)->children[side_of(*root, interval)], interval);
    sum_up(*root);
}

struct interval *interval_find(struct interval *node, uintptr_t start, uintptr_t end)
{
    while (node) {
        if (node->children[0] && node->children[0]->highest_end > start)
            node = node->children[0];
        else if (node->start >= end)
            return NULL;
        else if (node->end > start)
            return node;
        else
            node = node->children[1];
    }
    return NULL;
}
