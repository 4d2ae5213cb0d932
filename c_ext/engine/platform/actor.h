/*
 * An actor is one thread's handle on the engine. The engine has no thread of its own: it runs in its callers'.
 *
 * The supervisor is the actor that opened the fabric; it alone creates and destroys objects and runs timers. The others
 * are threads of programs. They may be stopped or killed at any instruction, so no actor ever waits for another
 * process without a way to go on without it.
 */
#pragma once
#include "fabric.h"
#include "thread_slot.h"
#include <hca/shared.h>

/* What differs between private.c and shared.c. A private fabric needs only copy, signal_channel and close. */
struct platform_ops {
    /* Copy a leading part of to->bytes, which is empty if the copy was revoked. */
    enum copy_result (*copy)(struct hca_actor *, const struct spans *to, const struct spans *from, uint64_t *copied);
    bool (*signal_channel)(struct hca_actor *, uint32_t id); /* false if it was cancelled */
    void (*wake_supervisor)(struct hca_actor *);
    /* Let another actor run. True if it is stopped or dead; then any copy that it had prepared will fail. */
    bool (*yield_to)(struct hca_actor *, struct thread_slot *other);
    /* How often the actor's thread has stopped or slept, this time included. 0 if it is running, or not known. */
    uint64_t (*count_sleeps)(const struct thread_slot *);
    void (*close)(struct hca_actor *);
};

/* An entry of an actor's TLB: what a key was last found to allow within one page, and where that is. */
struct translation {
    const struct node *node;
    uint64_t invalidations; /* the entry is valid while node->invalidations equals this */
    uint32_t key;
    uint32_t pd;
    uint32_t access;
    uint32_t space;
    uint64_t first, length; /* iovas */
    uint64_t address;
};

#define TRANSLATIONS 64
#define CACHED_CALLSITES 256

struct hca_actor {
    struct hca_caller caller;
    struct fabric *fabric; /* the start of the arena */
    const struct platform_ops *platform;
    struct thread_slot *thread_slot;
    uint32_t number; /* of its thread slot, from 1 */
    uint32_t space;  /* of its process */
    uint32_t slot_generation;
    uint32_t depth;                    /* of nested calls of enter() */
    void (*volatile on_leaving)(void); /* set by a signal handler that interrupted the engine */
    bool shared, virtual_time;
    const void *bound_thread;                  /* the thread that last called hca_bind_thread */
    struct qp *locked_qp;                      /* the QP that it has locked, to run its requester */
    _Atomic uint32_t *write_lock;              /* one that it believes it holds; see revocable_lock.h */
    struct awaited_mad *awaited;               /* during hca_mad_send */
    struct path_cache *path_recording;         /* being filled with the route of a packet and its ACK */
    void (*on_arena_free)(struct hca_actor *); /* see hca_pages_actor */
    struct hca_cause last_refusal;             /* why its last post failed; see hca_last_refusal */
    struct translation translations[TRANSLATIONS];
    /* For hca_callsite_find: half of the hash of the program's id for a call site, above that site's number. */
    _Atomic uint64_t callsite_cache[CACHED_CALLSITES];
};

/* Whether other threads and processes may act on the fabric. This and the next are independent; see hca_open(). */
static inline bool is_shared(const struct hca_actor *actor)
{
    return actor->shared;
}

/* Whether the supervisor moves the clock, and packets take time. In real time they arrive as they are sent. */
static inline bool in_virtual_time(const struct hca_actor *actor)
{
    return actor->virtual_time;
}

int64_t monotonic_ns(void);

static inline int64_t now(const struct hca_actor *actor)
{
    return in_virtual_time(actor) ? actor->fabric->now_ns : monotonic_ns();
}

static inline void *at(const struct hca_actor *actor, hca_ref ref)
{
    return (char *)actor->fabric + (uint64_t)ref * LINE;
}

static inline hca_ref ref_of(const struct hca_actor *actor, const void *object)
{
    return (hca_ref)((size_t)((const char *)object - (const char *)actor->fabric) / LINE);
}

/* Loops over a list of `type` that begins at the reference `first` and goes on through each one's member `link`. */
#define FOR_EACH_LINKED(type, each, first, link)                                                                       \
    for (type *each = at(actor, first); each != at(actor, 0); each = at(actor, each->link))

static inline struct thread_slot *thread_slot_at(const struct hca_actor *actor, uint32_t number)
{
    return (struct thread_slot *)at(actor, actor->fabric->thread_slots) + (number - 1);
}

static inline bool is_supervisor(const struct hca_actor *actor)
{
    return actor->number == SUPERVISOR_THREAD_SLOT;
}

/* Whether the space is another process's. All the spaces of a private fabric are in one process. */
static inline bool is_foreign(const struct hca_actor *actor, uint32_t space)
{
    return space != actor->space && is_shared(actor);
}

/* Whether plain loads and stores may be used on the spans. */
static inline bool is_direct(const struct hca_actor *actor, const struct spans *spans)
{
    return !spans->space || (spans->space == actor->space && !spans->may_segfault && !spans->by_call);
}

/*
 * These exist in a program built with ThreadSanitizer. It would see the engine's calls of libc, but not the atomics
 * that order them, and report races. So it is told to ignore the engine, as it does not see a card's DMA either.
 */
__attribute__((weak)) void AnnotateIgnoreWritesBegin(const char *file, int line);
__attribute__((weak)) void AnnotateIgnoreWritesEnd(const char *file, int line);
#ifdef __SANITIZE_THREAD__
#define TELL_SANITIZER(annotation) ((void)0)
#else
#define TELL_SANITIZER(annotation) (unlikely(annotation) ? annotation("", 0) : (void)0)
#endif

/* Like rcu_read_lock: no object is freed until leave(). Take a lock or call fence() next, so that others see it. */
static inline void enter(struct hca_actor *actor)
{
    TELL_SANITIZER(AnnotateIgnoreWritesBegin);
    if (!actor->depth++)
        store(&actor->thread_slot->entered, load(&actor->fabric->epoch));
    atomic_signal_fence(memory_order_seq_cst);
}

static inline void leave(struct hca_actor *actor)
{
    atomic_signal_fence(memory_order_seq_cst);
    if (!--actor->depth)
        store(&actor->thread_slot->entered, 0);
    TELL_SANITIZER(AnnotateIgnoreWritesEnd);
    atomic_signal_fence(memory_order_seq_cst);
    void (*callback)(void) = actor->on_leaving;
    if (unlikely(callback) && !actor->depth) {
        actor->on_leaving = NULL;
        callback();
    }
}

/* A spinlock is a word that holds its holder's thread slot number, or 0. */
static inline bool try_lock(const struct hca_actor *actor, _Atomic uint32_t *lock)
{
    uint32_t vacant = 0;
    return atomic_compare_exchange_strong(lock, &vacant, actor->number);
}

void lock_slowly(struct hca_actor *actor, _Atomic uint32_t *lock);

/* It waits even for a stopped holder, so it is for locks that only this process's threads and the supervisor take. */
static inline void lock(struct hca_actor *actor, _Atomic uint32_t *word)
{
    if (unlikely(!try_lock(actor, word)))
        lock_slowly(actor, word);
}

static inline void unlock(_Atomic uint32_t *lock)
{
    store(lock, 0);
}

/* One round of a loop that waits for the actor in thread slot `number`. True if that is stopped or dead. */
bool wait_for(struct hca_actor *actor, uint32_t number, uint32_t *spins);

struct hca_actor *open_private(const struct hca_fabric_attr *attr);
struct hca_actor *open_shared(const struct hca_fabric_attr *attr);
/* Make `actor` the supervisor of a new fabric in a zeroed arena. */
void fabric_format(struct hca_actor *actor, void *arena, const struct platform_ops *platform,
                   const struct hca_fabric_attr *attr);
void actor_take_thread_slot(struct hca_actor *actor, uint32_t number, uint32_t space);

uint32_t new_serial(struct hca_actor *actor); /* a number, never 0, that tells an object from earlier ones */
double random_fraction(struct hca_actor *actor);
void report_to_supervisor(struct hca_actor *actor, struct hca_report report);
