#include "mpsc_queue.h"

#define PREFETCH_ENTRIES 2

static_assert(sizeof(struct mpsc_entry) == LINE, "an entry must cross between cores in one piece");

static hca_ref chunk_of(hca_ref line)
{
    return line & ~(hca_ref)(CHUNK_LINES - 1);
}

static hca_ref *link_of(const struct hca_actor *actor, hca_ref chunk)
{
    return at(actor, chunk);
}

static hca_ref chunk_alloc(struct hca_actor *actor)
{
    return arena_alloc_raw(actor, CHUNK_LINES * LINE, CHUNK_ENTRY_LINES * LINE);
}

COLD static struct producer_ring *producer_create(struct hca_actor *actor, struct mpsc_queue *queue)
{
    hca_ref ref = arena_alloc(actor, sizeof(struct producer_ring));
    hca_ref chunk = ref ? chunk_alloc(actor) : 0;
    if (!chunk) {
        arena_free(actor, ref, sizeof(struct producer_ring));
        return NULL;
    }
    *link_of(actor, chunk) = chunk;
    struct producer_ring *ring = at(actor, ref);
    *ring = (struct producer_ring){
        .thread_slot = actor->number, .slot_generation = actor->slot_generation, .tail = chunk + 1, .head = chunk + 1
    };
    ring->next = load(&queue->rings);
    while (!atomic_compare_exchange_weak(&queue->rings, &ring->next, ref))
        continue;
    return ring;
}

static void producer_advance(struct producer_ring *ring, hca_ref next)
{
    store(&ring->tail, next);
    store(&ring->sent, load(&ring->sent) + 1);
}

/* The last actor in this thread slot may have died between publishing an entry and moving past it. */
COLD static void producer_inherit(struct hca_actor *actor, struct producer_ring *ring)
{
    struct mpsc_entry *entry = at(actor, load(&ring->tail));
    if (ring->last_seq && load(&entry->seq) == ring->last_seq)
        producer_advance(ring, entry->next);
    ring->slot_generation = actor->slot_generation;
}

static struct producer_ring *own_ring(struct hca_actor *actor, struct mpsc_queue *queue)
{
    FOR_EACH_LINKED (struct producer_ring, ring, load(&queue->rings), next) {
        if (ring->thread_slot == actor->number) {
            if (unlikely(ring->slot_generation != actor->slot_generation))
                producer_inherit(actor, ring);
            return ring;
        }
    }
    return producer_create(actor, queue);
}

/* The next chunk of the ring if the consumer has left it, or else a new one put before it. */
static NOINLINE hca_ref following_chunk(struct hca_actor *actor, struct producer_ring *ring, hca_ref chunk)
{
    hca_ref next = *link_of(actor, chunk);
    if (next != chunk_of(load(&ring->head)))
        return next;
    hca_ref added = chunk_alloc(actor);
    if (added) {
        *link_of(actor, added) = next;
        *link_of(actor, chunk) = added;
    }
    return added;
}

bool mpsc_reserve(struct hca_actor *actor, struct mpsc_queue *queue, uint32_t trailer_bytes,
                  struct mpsc_reservation *reservation)
{
    assert(trailer_bytes <= MAX_TRAILER_BYTES);
    struct producer_ring *ring = own_ring(actor, queue);
    if (unlikely(!ring))
        return false;

    hca_ref tail = load(&ring->tail), chunk = chunk_of(tail), next = tail + 1;
    uint32_t used = tail == chunk + 1 ? 0 : ring->trailer_lines;
    hca_ref trailer = chunk + CHUNK_ENTRY_LINES + used;
    used += (trailer_bytes + LINE - 1) / LINE;
    if (unlikely(next == chunk + CHUNK_ENTRY_LINES ||
                 CHUNK_ENTRY_LINES + used + MAX_TRAILER_BYTES / LINE > CHUNK_LINES)) {
        hca_ref following = following_chunk(actor, ring, chunk);
        if (!following)
            return false;
        next = following + 1;
    }
    *reservation =
        (struct mpsc_reservation){ .ring = ring, .trailer = at(actor, trailer), .next = next, .trailer_lines = used };
    return true;
}

/* The consumer may be spinning on the entry's line, so it is written in one burst. */
void mpsc_publish(struct hca_actor *actor, const struct mpsc_reservation *reservation, const void *body)
{
    struct producer_ring *ring = reservation->ring;
    struct mpsc_entry *entry = at(actor, load(&ring->tail));
    ring->trailer_lines = reservation->trailer_lines;
    ring->last_seq = reservation->seq;
    memcpy(entry->body, body, ENTRY_BYTES);
    entry->trailer = ref_of(actor, reservation->trailer);
    entry->next = reservation->next;
    store(&entry->seq, reservation->seq);
    producer_advance(ring, reservation->next);
    __builtin_prefetch(at(actor, reservation->next + PREFETCH_ENTRIES), 1);
}

struct producer_ring *mpsc_oldest(const struct hca_actor *actor, struct mpsc_queue *queue)
{
    /* An entry sent before the one found may have appeared behind the search, so search until nothing changes. */
    struct producer_ring *oldest = NULL, *before;
    uint64_t lowest = UINT64_MAX;
    do {
        before = oldest;
        FOR_EACH_LINKED (struct producer_ring, ring, load(&queue->rings), next) {
            uint64_t seq = ring == before ? 0 : producer_waiting_seq(actor, ring);
            if (seq && seq < lowest) {
                lowest = seq;
                oldest = ring;
            }
        }
    } while (oldest != before);
    return oldest;
}

void producer_pop(const struct hca_actor *actor, struct producer_ring *ring)
{
    struct mpsc_entry *entry = producer_head(actor, ring);
    hca_ref next = entry->next;
    store(&ring->seen, load(&entry->seq));
    store(&ring->received, load(&ring->received) + 1);
    store(&ring->head, next);
}

uint32_t mpsc_count(const struct hca_actor *actor, struct mpsc_queue *queue)
{
    uint32_t count = 0;
    FOR_EACH_LINKED (struct producer_ring, ring, load(&queue->rings), next) {
        uint32_t sent = load(&ring->sent);
        int32_t waiting = (int32_t)(sent - load(&ring->received));
        count += (uint32_t)MAX(waiting, 0);
    }
    return count;
}

bool mpsc_send(struct hca_actor *actor, struct mpsc_queue *queue, const void *message, uint32_t bytes)
{
    struct mpsc_reservation reservation;
    if (!mpsc_reserve(actor, queue, bytes, &reservation))
        return false;
    memcpy(reservation.trailer, message, bytes);
    mpsc_take_seq(queue, &reservation);
    mpsc_publish(actor, &reservation, (unsigned char[ENTRY_BYTES]){ 0 });
    return true;
}

bool mpsc_receive(struct hca_actor *actor, struct mpsc_queue *queue, void *message, uint32_t bytes)
{
    struct producer_ring *ring = mpsc_oldest(actor, queue);
    if (!ring)
        return false;
    memcpy(message, at(actor, producer_head(actor, ring)->trailer), bytes);
    producer_pop(actor, ring);
    return true;
}

void mpsc_free(struct hca_actor *actor, struct mpsc_queue *queue)
{
    for (hca_ref ref = load(&queue->rings); ref;) {
        struct producer_ring *ring = at(actor, ref);
        hca_ref next_ring = ring->next, first = chunk_of(load(&ring->head)), chunk = first;
        do {
            hca_ref next = *link_of(actor, chunk);
            arena_free(actor, chunk, CHUNK_LINES * LINE);
            chunk = next;
        } while (chunk != first);
        arena_free(actor, ref, sizeof(*ring));
        ref = next_ring;
    }
}
