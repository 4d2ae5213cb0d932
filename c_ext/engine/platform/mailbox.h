/*
 * A queue that no producer can block.
 *
 * Each actor writes to a lane of its own, a ring of chunks that grows when the consumer lags. A letter is one cache
 * line and may have an attachment in the same chunk. It appears when its ticket is stored; tickets come from one
 * counter, and the consumer always takes the lowest that it can see. So letters come out in the order in which they
 * were sent, and an actor that stalls with a ticket in hand holds up nobody.
 */
#pragma once
#include "arena.h"

#define LETTER_BYTES 48
#define MAX_ATTACHMENT 4352
#define CHUNK_LINES (ARENA_ALIGNMENT / LINE)
#define CHUNK_LETTER_LINES 64 /* the first holds the link to the next chunk */

struct letter {
    _Atomic uint64_t ticket;
    hca_ref attachment;
    hca_ref next; /* where the following letter will be */
    _Alignas(8) unsigned char body[LETTER_BYTES];
};

struct lane {
    hca_ref next;
    uint32_t seat;

    /* The producer's. */
    OWN_LINE _Atomic hca_ref tail;
    _Atomic uint32_t sent;
    uint32_t tenancy;
    uint32_t attachment_lines;
    uint64_t last_ticket;
    uint64_t roomy_until; /* for a CQ: no ticket up to this can overrun a size of roomy_for */
    uint32_t roomy_for;

    /* The consumer's. */
    OWN_LINE _Atomic hca_ref head;
    _Atomic uint32_t received;
    _Atomic uint64_t seen;
};

struct draft {
    struct lane *lane;
    void *attachment;
    hca_ref next;
    uint32_t attachment_lines;
    uint64_t ticket;
};

/* Begin, fill the attachment, take a ticket, publish a body of LETTER_BYTES. A draft may be dropped at any point. */
bool mailbox_begin(struct hca_actor *actor, struct mailbox *mailbox, uint32_t attachment_bytes, struct draft *draft);
void mailbox_publish(struct hca_actor *actor, const struct draft *draft, const void *body);

static inline void mailbox_take_ticket(struct mailbox *mailbox, struct draft *draft)
{
    draft->ticket = ++mailbox->tickets;
}

static inline struct letter *lane_head(const struct hca_actor *actor, struct lane *lane)
{
    return at(actor, load(&lane->head));
}

/* What a chunk held on its last round has lower tickets than any seen since. */
static inline uint64_t lane_waiting_ticket(const struct hca_actor *actor, struct lane *lane)
{
    uint64_t seen = load(&lane->seen), ticket = load(&lane_head(actor, lane)->ticket);
    return ticket > seen ? ticket : 0;
}

/* Safe beside the consumer, where it may be wrong only about letters that the consumer is taking. */
static inline bool mailbox_is_empty(const struct hca_actor *actor, struct mailbox *mailbox)
{
    for (hca_ref ref = load(&mailbox->lanes); ref; ref = ((struct lane *)at(actor, ref))->next)
        if (lane_waiting_ticket(actor, at(actor, ref)))
            return false;
    return true;
}

/* The lane whose head is the oldest letter, or NULL. */
struct lane *mailbox_oldest(const struct hca_actor *actor, struct mailbox *mailbox);
void lane_pop(const struct hca_actor *actor, struct lane *lane);

/* Beside running actors it may be too low, never too high. */
uint32_t mailbox_count(const struct hca_actor *actor, struct mailbox *mailbox);

/* A whole message as the attachment of an empty letter. */
bool mailbox_send(struct hca_actor *actor, struct mailbox *mailbox, const void *message, uint32_t bytes);
bool mailbox_receive(struct hca_actor *actor, struct mailbox *mailbox, void *message, uint32_t bytes);

/* Driver only, once no actor can reach the mailbox or is inside it. */
void mailbox_free(struct hca_actor *actor, struct mailbox *mailbox);
