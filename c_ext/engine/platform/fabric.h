/*
 * The fabric, and the threads that act on it.
 *
 * All state lives in one arena and is named by hca_ref, so each process may map it anywhere. The engine has no thread:
 * whoever posts a request carries it to the responder and back. Any of these actors but the supervisor may be stopped
 * or killed at any instruction, so none ever waits on another process without a way to go on without it.
 */
#pragma once
#include <assert.h>
#include <errno.h>
#include <hca/faults.h>
#include <stdatomic.h>
#include <stddef.h>
#include <string.h>
#include <sys/uio.h>

#define LINE 64 /* bytes in a cache line, and the unit of an hca_ref */
#define OWN_LINE _Alignas(LINE)
#define ARENA_BYTES ((uint64_t)HCA_ARENA_GIB << 30)
#define SIZE_CLASSES 29
#define MAX_SPANS HCA_MAX_SGE
#define MAX_IOVECS (MAX_SPANS + 2) /* with a guard byte and a tail; see copy.c */
#define MAX_QPS (1u << 21)
#define MAX_INFLIGHT_PACKETS (1u << 21)
#define TRAFFIC_BLOCKS (HCA_MAX_PORTS / PORTS_PER_TRAFFIC_BLOCK)
#define PORTS_PER_TRAFFIC_BLOCK 4096
#define CALLSITE_BUCKETS 256
#define ARRIVAL_COUNTS 1024
#define SUPERVISOR_SLOT 1
#define SIGNAL_CANCELLED UINT64_MAX /* the one value that an eventfd refuses */

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define likely(x) __builtin_expect(!!(x), 1)
#define unlikely(x) __builtin_expect(!!(x), 0)
#define NOINLINE __attribute__((noinline))
#ifdef __SANITIZE_ADDRESS__
#define FLATTEN /* which would take minutes to compile */
#else
#define FLATTEN __attribute__((flatten))
#endif
#define COLD __attribute__((cold, noinline))

#define load(p) atomic_load_explicit(p, memory_order_acquire)
#define store(p, value) atomic_store_explicit(p, value, memory_order_release)
#define fence() atomic_thread_fence(memory_order_seq_cst)

/* A queue with many producers and one consumer; see mpsc_queue.h. */
struct mpsc_queue {
    _Atomic hca_ref rings;
    OWN_LINE _Atomic uint64_t last_seq;
};

struct fabric {
    bool impaired;
    uint32_t run_cutters; /* enum run_cutter: while this is not 0, packets are sent one by one */
    bool data_calls_watched[HCA_DATA_CALLS];
    bool is_traced;
    bool audits_everything;
    _Atomic hca_ref rules;
    bool is_uneven;     /* links differ in rate or have latencies, so a packet's time depends on its path */
    uint32_t rate_mbps; /* of every link, if not */
    uint32_t ports;
    int64_t latency_ns;
    struct hca_impairment impairment;
    hca_ref thread_slots;
    hca_ref trace;
    hca_ref spaces;   /* live only */
    hca_ref presence; /* live only; see hca_live_supervise() */
    bool process_vm_kills;
    bool virtual_time;
    _Atomic uint32_t last_thread_slot;
    _Atomic uint64_t epoch;
    _Atomic uint64_t route_generation; /* see invalidate_routes() */

    OWN_LINE _Atomic uint64_t random;
    _Atomic uint32_t serials;
    _Atomic uint32_t inflight_packets;
    _Atomic uint64_t top;
    _Atomic uint64_t free_blocks[SIZE_CLASSES];

    _Atomic uint32_t callsite_count;
    _Atomic hca_ref callsites[CALLSITE_BUCKETS];

    OWN_LINE _Atomic uint32_t arrivals[ARRIVAL_COUNTS]; /* by space; see audit_sends.c */

    struct mpsc_queue reports;
    struct mpsc_queue alarms; /* timers that programs ask the supervisor to set */

    /* The supervisor's alone. */
    OWN_LINE int64_t now_ns;
    hca_ref timers;
    uint32_t timer_count;
    uint64_t timers_set;
    uint32_t qps;
    hca_ref oldest_retired, newest_retired;
    uint32_t retired_count, held_at_last_scan;
};

/* A receive that a sender has taken for a message. */
struct claim {
    uint32_t srq_number;
    uint32_t srq_serial; /* 0 for the QP's own queue. An XRC SRQ can be destroyed under a claim. */
    uint32_t index;
};

/* The supervisor's note of an actor that it found asleep inside the engine, and of the arena's top then. See arena.c.
 */
struct stall {
    uint64_t entered, sleeps, top;
};

struct datagram_source {
    uint32_t src_qp;
    uint16_t slid, pkey_index;
    uint8_t sl, dlid_path_bits;
};

/* What a datagram's completion will say. */
struct receipt {
    uint32_t byte_len;
    uint32_t imm_data;
    struct datagram_source source;
    uint8_t flags;
    uint8_t status;
    bool is_solicited;
    struct hca_cause cause;
};

/* A datagram that is in its buffer, described so that another actor can complete it. See datagram.c. */
struct delivery {
    uint32_t position;
    hca_ref ring; /* which has the CQE once its count has moved from `sent` */
    uint32_t sent;
    struct receipt receipt;
};

/* What other actors can see of an actor. */
struct thread_slot {
    OWN_LINE _Atomic uint32_t space; /* 0 while vacant */
    uint32_t slot_generation;        /* tells it from earlier actors in this thread slot */
    int32_t pid, tid;
    _Atomic uint64_t entered; /* the epoch at which it entered the engine; 0 while outside */
    hca_ref visiting_node;    /* whose responder it is running, for cleaning up if it dies there */
    uint32_t visiting_qp;
    _Atomic uint32_t delivering_to; /* a space; see audit_delivering() */
    struct claim datagram_claim;    /* from an SRQ, until its CQE is in */
    bool has_datagram_claim;
    struct delivery delivery;
    bool completing_solicited;
    hca_ref completing_cq; /* a CQ with a channel, from before its entry is in until any event is signalled */

    _Atomic hca_ref signalling;    /* a channel */
    _Atomic uint64_t signal_value; /* what it writes to that channel's eventfd; shared, so that it can be cancelled */

    _Atomic uint32_t copies; /* odd during a copy */
    _Atomic uint32_t copy_spaces[2];
    _Atomic bool copies_by_call; /* and not with plain stores */
    _Atomic bool revoked;
    struct iovec vector[MAX_IOVECS]; /* shared, so that a copy can be spoilt before the kernel reads it */

    _Atomic hca_ref traffic[TRAFFIC_BLOCKS]; /* see counters.h */
    struct stall stall;
};

/* Pieces of one address space. Space 0 is the arena and the stack, as the actor sees them. */
struct spans {
    uint32_t space;
    bool may_fault;
    bool is_unwatched;       /* they may fault because they can go unseen */
    bool ignores_protection; /* they may fault because the program may have no access */
    bool by_call;            /* copy with a system call even within the process, so that the copy can be revoked */
    uint32_t count;
    uint64_t bytes;
    uint32_t frozen_by;       /* they end at a region that this thread slot has frozen */
    uint32_t stale_key;       /* of the region that `stale` belongs to */
    struct relocation *stale; /* some are pages that the program has given up */
    struct iovec pieces[MAX_SPANS];
};

enum copy_result { COPIED, COPY_SOURCE_FAULT, COPY_TARGET_FAULT, COPY_ABANDONED };

/* The engine's seams. A simulation has one actor, and needs only copy, signal_channel and close. */
struct platform_ops {
    /* Copy a leading part of to->bytes, which is empty if the copy was revoked. */
    enum copy_result (*copy)(struct hca_actor *, const struct spans *to, const struct spans *from, uint64_t *copied);
    bool (*signal_channel)(struct hca_actor *, uint32_t id); /* false if it was cancelled */
    void (*wake_supervisor)(struct hca_actor *);
    /* Let another actor run. True if it is stopped or dead; then any copy that it had prepared will fail. */
    bool (*give_way)(struct hca_actor *, struct thread_slot *other);
    /* How often the actor's thread has stopped or slept, this time included. 0 if it is running, or not known. */
    uint64_t (*count_sleeps)(const struct thread_slot *);
    void (*close)(struct hca_actor *);
};

/* What a key was last found to allow within one page, and where that is. A card caches its tables too. */
struct translation {
    const struct node *node;
    uint64_t invalidations;
    uint32_t key;
    uint32_t pd;
    uint32_t access;
    uint32_t space;
    uint64_t first, length; /* iovas */
    uint64_t address;
};

#define TRANSLATIONS 64

struct hca_actor {
    struct hca_caller caller;
    struct fabric *fabric; /* the start of the arena */
    const struct platform_ops *platform;
    struct thread_slot *slot;
    uint32_t number; /* of its thread slot, from 1 */
    uint32_t space;
    uint32_t slot_generation;
    uint32_t depth;
    void (*volatile on_leaving)(void); /* set by a signal handler */
    bool shared;
    bool virtual_time;
    const void *claimant;                /* the thread that last called hca_claim */
    struct qp *holding;                  /* the QP whose requester it is running */
    _Atomic uint32_t *write_lock;        /* one that it believes it holds; see revocable_lock.h */
    struct awaited_mad *awaited;         /* during hca_mad_send */
    struct path_cache *path_recording;   /* takes note of the way that a packet and its answer go */
    void (*on_shut)(struct hca_actor *); /* see hca_pages_actor */
    struct hca_cause last_refusal;
    struct translation translations[TRANSLATIONS];
};

static inline void *at(const struct hca_actor *actor, hca_ref ref)
{
    return (char *)actor->fabric + (uint64_t)ref * LINE;
}

static inline hca_ref ref_of(const struct hca_actor *actor, const void *object)
{
    return (hca_ref)((size_t)((const char *)object - (const char *)actor->fabric) / LINE);
}

static inline struct thread_slot *thread_slot_at(const struct hca_actor *actor, uint32_t number)
{
    return (struct thread_slot *)at(actor, actor->fabric->thread_slots) + (number - 1);
}

static inline bool is_supervisor(const struct hca_actor *actor)
{
    return actor->number == SUPERVISOR_SLOT;
}

static inline bool is_shared(const struct hca_actor *actor)
{
    return actor->shared;
}

static inline bool in_virtual_time(const struct hca_actor *actor)
{
    return actor->virtual_time;
}

/* Whether another process has the space. In a simulation there is no other. */
static inline bool is_foreign(const struct hca_actor *actor, uint32_t space)
{
    return space != actor->space && is_shared(actor);
}

static inline bool is_direct(const struct hca_actor *actor, const struct spans *spans)
{
    return !spans->space || (spans->space == actor->space && !spans->may_fault && !spans->by_call);
}

int64_t monotonic_ns(void);

static inline int64_t now(const struct hca_actor *actor)
{
    return in_virtual_time(actor) ? actor->fabric->now_ns : monotonic_ns();
}

/*
 * These exist in a program built with ThreadSanitizer. It would see the engine's calls of libc, but not the atomics
 * that order them, and report races. So it is told to look away, as it does not see a card's DMA either.
 */
__attribute__((weak)) void AnnotateIgnoreWritesBegin(const char *file, int line);
__attribute__((weak)) void AnnotateIgnoreWritesEnd(const char *file, int line);
#ifdef __SANITIZE_THREAD__
#define TELL_SANITIZER(annotation) ((void)0)
#else
#define TELL_SANITIZER(annotation) (unlikely(annotation) ? annotation("", 0) : (void)0)
#endif

/* Blocks that the supervisor retires stay untouched until every actor that was inside has left. Take a lock next. */
static inline void enter(struct hca_actor *actor)
{
    TELL_SANITIZER(AnnotateIgnoreWritesBegin);
    if (!actor->depth++)
        store(&actor->slot->entered, load(&actor->fabric->epoch));
    atomic_signal_fence(memory_order_seq_cst);
}

static inline void leave(struct hca_actor *actor)
{
    atomic_signal_fence(memory_order_seq_cst);
    if (!--actor->depth)
        store(&actor->slot->entered, 0);
    TELL_SANITIZER(AnnotateIgnoreWritesEnd);
    atomic_signal_fence(memory_order_seq_cst);
    void (*callback)(void) = actor->on_leaving;
    if (unlikely(callback) && !actor->depth) {
        actor->on_leaving = NULL;
        callback();
    }
}

/*
 * Call this after changing anything that decides where a packet goes or who takes it, or that sysfs shows of a port.
 * It ends every circuit, and what programs remember of sysfs.
 */
static inline void invalidate_routes(struct hca_actor *actor)
{
    actor->fabric->route_generation++;
}

/* A lock holds its holder's thread slot number. */
static inline bool try_lock(const struct hca_actor *actor, _Atomic uint32_t *lock)
{
    uint32_t vacant = 0;
    return atomic_compare_exchange_strong(lock, &vacant, actor->number);
}

/* Read spans of this process through the kernel, so that unmapped memory is no crash. */
bool read_nofault(const struct hca_actor *actor, unsigned char *bytes, const struct spans *from);

void lock_slowly(struct hca_actor *actor, _Atomic uint32_t *lock);

/* For locks that only this process's threads and the supervisor take. */
static inline void lock(struct hca_actor *actor, _Atomic uint32_t *word)
{
    if (unlikely(!try_lock(actor, word)))
        lock_slowly(actor, word);
}

static inline void unlock(_Atomic uint32_t *lock)
{
    store(lock, 0);
}

/* One turn of waiting for the actor in thread slot `number`. True if it cannot be expected to move. */
bool wait_for(struct hca_actor *actor, uint32_t number, uint32_t *spins);

/*
 * Programs poll the last 1, 4 or 8 bytes of a message, but memmove and the kernel's copies store in any order. So the
 * tail of each copy, which is this many bytes, is stored last and in one piece.
 */
static inline size_t tail_length(size_t length)
{
    return length >= 8 ? 8 : length >= 4 ? 4 : length >= 2 ? 2 : length;
}

/* Copy to->bytes between spans of the actor's own process. */
void copy_directly(const struct spans *to, const struct spans *from);

/* Make `actor` the supervisor of a new fabric in a zeroed arena. */
void fabric_format(struct hca_actor *actor, void *arena, const struct platform_ops *platform,
                   const struct hca_fabric_attr *attr);
struct hca_actor *open_private(const struct hca_fabric_attr *attr);
struct hca_actor *open_shared(const struct hca_fabric_attr *attr);
void actor_take_slot(struct hca_actor *actor, uint32_t number, uint32_t space);
uint32_t new_serial(struct hca_actor *actor);
double random_fraction(struct hca_actor *actor);

void report_to_supervisor(struct hca_actor *actor, struct hca_report report);

/* The values after the code fill a, b, c and d. */
#define CAUSE(node_id, qp_number, code_, ...)                                                                          \
    ((struct hca_cause){ .code = HCA_WHY_##code_, .node = (node_id), .qpn = (qp_number), __VA_ARGS__ })
