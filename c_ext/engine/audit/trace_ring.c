/*
 * Keeping records until the supervisor reads them. They are entries in an MPSC queue, so a dead writer holds up nobody.
 *
 * Their number is bounded. The supervisor makes room for its own records by reading or forgetting old ones. A program
 * waits for it to do that, but only while it makes progress; otherwise the record is lost, and the reader is told.
 */
#include "trace.h"

#define SPILL_RECORDS 1024
#define BACKLOG_RECORDS 4096
#define PATIENCE_NS 2000000000 /* of real time, since the virtual clock stands still while a program waits */

static_assert(sizeof(struct hca_record) + HCA_TRACE_PAYLOAD <= MAX_TRAILER_BYTES, "a whole packet must fit");

void hca_trace_configure(struct hca_actor *actor, const struct hca_trace_options *options)
{
    struct fabric *fabric = actor->fabric;
    if (!fabric->trace)
        fabric->trace = arena_alloc(actor, sizeof(struct trace));
    if (fabric->trace)
        trace_of(actor)->options = *options;
    fence();
    fabric->is_traced = fabric->trace && options->on;
}

static uint64_t waiting(struct trace *trace)
{
    uint64_t taken = load(&trace->taken);
    return load(&trace->records.last_seq) - taken;
}

static void pop(struct hca_actor *actor, struct trace *trace, struct producer_ring *ring)
{
    producer_pop(actor, ring);
    store(&trace->taken, load(&trace->taken) + 1);
}

static void forget_oldest(struct hca_actor *actor, struct trace *trace)
{
    for (struct producer_ring *ring;
         waiting(trace) > trace->options.keep && (ring = mpsc_oldest(actor, &trace->records));) {
        pop(actor, trace, ring);
        trace->forgotten++;
    }
}

void hca_trace_trim(struct hca_actor *actor)
{
    atomic_exchange(&trace_of(actor)->is_reported, false);
    forget_oldest(actor, trace_of(actor));
}

static bool await_room(struct hca_actor *actor, struct trace *trace)
{
    int64_t deadline = HCA_NEVER;
    for (uint32_t spins = 0; waiting(trace) >= trace->options.keep + (uint64_t)BACKLOG_RECORDS;) {
        uint64_t progress = load(&trace->taken) + 1;
        if (load(&trace->stuck_at) == progress)
            return false;
        deadline = MIN(deadline, monotonic_ns() + PATIENCE_NS);
        if (wait_for(actor, SUPERVISOR_THREAD_SLOT, &spins) || monotonic_ns() > deadline)
            store(&trace->stuck_at, progress);
    }
    return true;
}

/* A payload that cannot be read is left out. Its request is about to fail. */
void record_with_payload(struct hca_actor *actor, const struct hca_record *content, const struct buffer *payload,
                         uint32_t bytes)
{
    struct trace *trace = trace_of(actor);
    struct mpsc_reservation reservation;
    assert(bytes <= HCA_TRACE_PAYLOAD);
    if (!(is_supervisor(actor) || await_room(actor, trace)) ||
        !mpsc_reserve(actor, &trace->records, (uint32_t)sizeof(*content) + bytes, &reservation)) {
        trace->lost++;
        return;
    }
    struct hca_record *stored = reservation.trailer;
    *stored = *content;
    if (bytes && dma_snapshot(actor, (unsigned char *)(stored + 1), payload, bytes, IGNORED_CAUSE))
        stored->payload_bytes = (uint16_t)bytes;
    stored->time_ns = now(actor);
    mpsc_take_seq(&trace->records, &reservation);
    mpsc_publish(actor, &reservation, (unsigned char[ENTRY_BYTES]){ 0 });
    if (is_shared(actor) && !atomic_exchange(&trace->is_reported, true))
        report_to_supervisor(actor, (struct hca_report){ .kind = HCA_REPORT_TRACE });
    if (is_supervisor(actor) && trace->options.keep)
        forget_oldest(actor, trace);
    else if (is_supervisor(actor) && waiting(trace) >= SPILL_RECORDS)
        trace->options.spill();
}

void hca_trace_mark(struct hca_actor *actor, uint64_t number)
{
    record_with_payload(actor, &(struct hca_record){ .kind = HCA_RECORD_SUPERVISOR, .a = number }, NULL, 0);
}

bool hca_trace_next(struct hca_actor *actor, struct hca_record *record, uint8_t *payload)
{
    struct trace *trace = trace_of(actor);
    struct producer_ring *ring = mpsc_oldest(actor, &trace->records);
    if (!ring) {
        atomic_exchange(&trace->is_reported, false);
        ring = mpsc_oldest(actor, &trace->records);
    }
    const struct hca_record *oldest = ring ? at(actor, producer_head(actor, ring)->trailer) : NULL;
    /* What was forgotten came before all that is waiting, and what was lost came after it. */
    uint64_t missing = trace->forgotten ?: oldest ? 0 : atomic_exchange(&trace->lost, 0);
    if (missing) {
        *record = (struct hca_record){ .kind = HCA_RECORD_LOST, .a = missing, .b = !!trace->forgotten };
        record->time_ns = oldest ? oldest->time_ns : now(actor);
        trace->forgotten = 0;
    } else if (oldest) {
        *record = *oldest;
        memcpy(payload, oldest + 1, MIN(record->payload_bytes, HCA_TRACE_PAYLOAD));
        pop(actor, trace, ring);
    }
    return missing || oldest;
}
