#include "mailbox.h"

#define PREFETCH_LETTERS 2

static_assert(sizeof(struct letter) == LINE, "a letter must cross between cores in one piece");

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
    return arena_alloc_raw(actor, CHUNK_LINES * LINE, CHUNK_LETTER_LINES * LINE);
}

COLD static struct lane *lane_create(struct hca_actor *actor, struct mailbox *mailbox)
{
    hca_ref ref = arena_alloc(actor, sizeof(struct lane));
    hca_ref chunk = ref ? chunk_alloc(actor) : 0;
    if (!chunk) {
        arena_free(actor, ref, sizeof(struct lane));
        return NULL;
    }
    *link_of(actor, chunk) = chunk;
    struct lane *lane = at(actor, ref);
    *lane = (struct lane){ .seat = actor->number, .tenancy = actor->tenancy, .tail = chunk + 1, .head = chunk + 1 };
    lane->next = load(&mailbox->lanes);
    while (!atomic_compare_exchange_weak(&mailbox->lanes, &lane->next, ref))
        continue;
    return lane;
}

static void lane_advance(struct lane *lane, hca_ref next)
{
    store(&lane->tail, next);
    store(&lane->sent, load(&lane->sent) + 1);
}

/* The last actor in this seat may have died between publishing a letter and moving past it. */
COLD static void lane_inherit(struct hca_actor *actor, struct lane *lane)
{
    struct letter *letter = at(actor, load(&lane->tail));
    if (lane->last_ticket && load(&letter->ticket) == lane->last_ticket)
        lane_advance(lane, letter->next);
    lane->tenancy = actor->tenancy;
}

static struct lane *own_lane(struct hca_actor *actor, struct mailbox *mailbox)
{
    for (hca_ref ref = load(&mailbox->lanes); ref;) {
        struct lane *lane = at(actor, ref);
        if (lane->seat == actor->number) {
            if (unlikely(lane->tenancy != actor->tenancy))
                lane_inherit(actor, lane);
            return lane;
        }
        ref = lane->next;
    }
    return lane_create(actor, mailbox);
}

/* The next chunk of the ring if the consumer has left it, or else a new one put before it. */
static NOINLINE hca_ref following_chunk(struct hca_actor *actor, struct lane *lane, hca_ref chunk)
{
    hca_ref next = *link_of(actor, chunk);
    if (next != chunk_of(load(&lane->head)))
        return next;
    hca_ref added = chunk_alloc(actor);
    if (added) {
        *link_of(actor, added) = next;
        *link_of(actor, chunk) = added;
    }
    return added;
}

bool mailbox_begin(struct hca_actor *actor, struct mailbox *mailbox, uint32_t attachment_bytes, struct draft *draft)
{
    assert(attachment_bytes <= MAX_ATTACHMENT);
    struct lane *lane = own_lane(actor, mailbox);
    if (unlikely(!lane))
        return false;

    hca_ref tail = load(&lane->tail), chunk = chunk_of(tail), next = tail + 1;
    uint32_t used = tail == chunk + 1 ? 0 : lane->attachment_lines;
    hca_ref attachment = chunk + CHUNK_LETTER_LINES + used;
    used += (attachment_bytes + LINE - 1) / LINE;
    if (unlikely(next == chunk + CHUNK_LETTER_LINES ||
                 CHUNK_LETTER_LINES + used + MAX_ATTACHMENT / LINE > CHUNK_LINES)) {
        hca_ref following = following_chunk(actor, lane, chunk);
        if (!following)
            return false;
        next = following + 1;
    }
    *draft =
        (struct draft){ .lane = lane, .attachment = at(actor, attachment), .next = next, .attachment_lines = used };
    return true;
}

/* The consumer may be spinning on the letter's line, so it is written in one burst. */
void mailbox_publish(struct hca_actor *actor, const struct draft *draft, const void *body)
{
    struct lane *lane = draft->lane;
    struct letter *letter = at(actor, load(&lane->tail));
    lane->attachment_lines = draft->attachment_lines;
    lane->last_ticket = draft->ticket;
    memcpy(letter->body, body, LETTER_BYTES);
    letter->attachment = ref_of(actor, draft->attachment);
    letter->next = draft->next;
    store(&letter->ticket, draft->ticket);
    lane_advance(lane, draft->next);
    __builtin_prefetch(at(actor, draft->next + PREFETCH_LETTERS), 1);
}

struct lane *mailbox_oldest(const struct hca_actor *actor, struct mailbox *mailbox)
{
    /* A letter sent before the one found may have appeared behind the search, so search until nothing changes. */
    struct lane *oldest = NULL, *before;
    uint64_t lowest = UINT64_MAX;
    do {
        before = oldest;
        for (hca_ref ref = load(&mailbox->lanes); ref;) {
            struct lane *lane = at(actor, ref);
            uint64_t ticket = lane == before ? 0 : lane_waiting_ticket(actor, lane);
            if (ticket && ticket < lowest) {
                lowest = ticket;
                oldest = lane;
            }
            ref = lane->next;
        }
    } while (oldest != before);
    return oldest;
}

void lane_pop(const struct hca_actor *actor, struct lane *lane)
{
    struct letter *letter = lane_head(actor, lane);
    hca_ref next = letter->next;
    store(&lane->seen, load(&letter->ticket));
    store(&lane->received, load(&lane->received) + 1);
    store(&lane->head, next);
}

uint32_t mailbox_count(const struct hca_actor *actor, struct mailbox *mailbox)
{
    uint32_t count = 0;
    for (hca_ref ref = load(&mailbox->lanes); ref;) {
        struct lane *lane = at(actor, ref);
        uint32_t sent = load(&lane->sent);
        int32_t waiting = (int32_t)(sent - load(&lane->received));
        count += (uint32_t)MAX(waiting, 0);
        ref = lane->next;
    }
    return count;
}

bool mailbox_send(struct hca_actor *actor, struct mailbox *mailbox, const void *message, uint32_t bytes)
{
    struct draft draft;
    if (!mailbox_begin(actor, mailbox, bytes, &draft))
        return false;
    memcpy(draft.attachment, message, bytes);
    mailbox_take_ticket(mailbox, &draft);
    mailbox_publish(actor, &draft, (unsigned char[LETTER_BYTES]){ 0 });
    return true;
}

bool mailbox_receive(struct hca_actor *actor, struct mailbox *mailbox, void *message, uint32_t bytes)
{
    struct lane *lane = mailbox_oldest(actor, mailbox);
    if (!lane)
        return false;
    memcpy(message, at(actor, lane_head(actor, lane)->attachment), bytes);
    lane_pop(actor, lane);
    return true;
}

void mailbox_free(struct hca_actor *actor, struct mailbox *mailbox)
{
    for (hca_ref ref = load(&mailbox->lanes); ref;) {
        struct lane *lane = at(actor, ref);
        hca_ref next_lane = lane->next, first = chunk_of(load(&lane->head)), chunk = first;
        do {
            hca_ref next = *link_of(actor, chunk);
            arena_free(actor, chunk, CHUNK_LINES * LINE);
            chunk = next;
        } while (chunk != first);
        arena_free(actor, ref, sizeof(*lane));
        ref = next_lane;
    }
}
