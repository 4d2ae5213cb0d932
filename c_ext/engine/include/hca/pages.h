/* How a program tells the device that the pages of a pinned region are no longer where, or as, they were registered. */
#pragma once
#include "supervisor.h"

enum hca_pages_state {
    HCA_PAGES_IN_PLACE,
    HCA_PAGES_MAY_VANISH, /* they may vanish without notice, as when another process truncates their file */
    HCA_PAGES_PROTECTED,  /* the program may not be allowed to touch them, but the device is */
    HCA_PAGES_GONE,       /* from their registered addresses, so using them is a finding */
};

/* The supervisor may destroy a region at any time, so `ref` is used only while the other fields match. */
struct hca_pinned_region {
    hca_ref ref;
    uint32_t lkey;
    uint64_t address;
};

struct hca_relocation {
    uint64_t registered_at; /* the address that the program registered */
    uint64_t length;
    uint64_t address; /* where they are now; 0 if they could not be kept */
    uint32_t state;   /* enum hca_pages_state */
    uint32_t registered_callsite, unmapped_callsite;
};

/*
 * The actor for the calls below, which any one thread at a time may make, even from inside malloc. A shared fabric
 * makes a new one, or gives NULL. A private one lends its only actor, and calls `on_arena_free` before that becomes
 * invalid.
 */
struct hca_actor *hca_pages_actor(struct hca_actor *actor, void (*on_arena_free)(struct hca_actor *));

/* Copies wait while a region is frozen by thread `tid`. hca_quiesce waits out those that have begun. */
void hca_mr_freeze(struct hca_actor *actor, const struct hca_pinned_region *region, int32_t tid);
void hca_mr_thaw(struct hca_actor *actor, const struct hca_pinned_region *region);

/* It overrides the MTT and earlier relocations. */
void hca_mr_relocate(struct hca_actor *actor, const struct hca_pinned_region *region,
                     const struct hca_relocation *relocation);
