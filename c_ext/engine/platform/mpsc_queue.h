/*
 * A multi-producer, single-consumer queue that no producer can block.
 *
 * Each actor writes to a producer_ring of its own, a circular list of chunks that grows when the consumer lags. An
 * entry is one cache line and may have a trailer, which is more bytes, in the same chunk. It appears when its
 * sequence number is stored; sequence numbers come from one counter, and the consumer always takes the lowest that it
 * can see. So entries come out in the order in which they were sent, and an actor that stalls with a sequence number in
 * hand holds up nobody.
 */
#pragma once
#include "arena.h"

#define ENTRY_BYTES 48
#define MAX_TRAILER_BYTES 4352
#define CHUNK_LINES (ARENA_ALIGNMENT / LINE)
#define CHUNK_ENTRY_LINES 64 /* the first holds the link to the next chunk */

struct mpsc_entry {
    _Atomic uint64_t seq;
    hca_ref trailer;
    hca_ref next; /* where the following entry will be */
    _Alignas(8) unsigned char body[ENTRY_BYTES];
};

struct producer_ring {
    hca_ref next;
    uint32_t thread_slot; /* the producer's, by number */

    /* The producer's. */
    OWN_LINE _Atomic hca_ref tail;
    _Atomic uint32_t sent;
    uint32_t slot_generation;
    uint32_t trailer_lines; /* used in the current chunk */
    uint64_t last_seq;
    uint64_t room_until_seq; /* for a CQ: no sequence number up to this can overrun it */
    uint32_t room_for_size;  /* as long as its size is this */

    /* The consumer's. */
    OWN_LINE _Atomic hca_ref head;
    _Atomic uint32_t received;
    _Atomic uint64_t seen; /* the sequence number of the last entry taken */
};

struct mpsc_reservation {
    struct producer_ring *ring;
    void *trailer;
    hca_ref next;
    uint32_t trailer_lines;
    uint64_t seq;
};

/* Reserve, fill the trailer, take a sequence number, publish ENTRY_BYTES. Stopping at any step is harmless. */
bool mpsc_reserve(struct hca_actor *actor, struct mpsc_queue *queue, uint32_t trailer_bytes,
                  struct mpsc_reservation *reservation);
void mpsc_publish(struct hca_actor *actor, const struct mpsc_reservation *reservation, const void *body);

static inline void mpsc_take_seq(struct mpsc_queue *queue, struct mpsc_reservation *reservation)
{
    reservation->seq = ++queue->last_seq;
}

static inline struct mpsc_entry *producer_head(const struct hca_actor *actor, struct producer_ring *ring)
{
    return at(actor, load(&ring->head));
}

/* The head's sequence number, or 0 if the ring is empty. Old entries in a reused chunk have lower numbers. */
static inline uint64_t producer_waiting_seq(const struct hca_actor *actor, struct producer_ring *ring)
{
    uint64_t seen = load(&ring->seen), seq = load(&producer_head(actor, ring)->seq);
    return seq > seen ? seq : 0;
}

/* Any thread may call this. It can be wrong only about entries that the consumer is taking. */
static inline bool mpsc_is_empty(const struct hca_actor *actor, struct mpsc_queue *queue)
{
    FOR_EACH_LINKED (struct producer_ring, ring, load(&queue->rings), next)
        if (producer_waiting_seq(actor, ring))
            return false;
    return true;
}

/* The ring whose head is the oldest entry, or NULL. */
struct producer_ring *mpsc_oldest(const struct hca_actor *actor, struct mpsc_queue *queue);
void producer_pop(const struct hca_actor *actor, struct producer_ring *ring);

/* While others use the queue, the count may be too low, but never too high. */
uint32_t mpsc_count(const struct hca_actor *actor, struct mpsc_queue *queue);

/* A whole message as the trailer of an empty entry. */
bool mpsc_send(struct hca_actor *actor, struct mpsc_queue *queue, const void *message, uint32_t bytes);
bool mpsc_receive(struct hca_actor *actor, struct mpsc_queue *queue, void *message, uint32_t bytes);

/* Supervisor only, once no actor can reach the queue or is inside it. */
void mpsc_free(struct hca_actor *actor, struct mpsc_queue *queue);
