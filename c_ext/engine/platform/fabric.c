/* Setting up a fabric, and what all its actors share: the clock, locks, random numbers and reports. */
#include "arena.h"
#include "mpsc_queue.h"
#include "timer.h"
#include <pthread.h>
#include <time.h>

#define SPINS_BEFORE_YIELDING 256

struct hca_actor *hca_open(const struct hca_fabric_attr *attr)
{
    return attr->shared ? open_shared(attr) : open_private(attr);
}

void fabric_format(struct hca_actor *actor, void *arena, const struct platform_ops *platform,
                   const struct hca_fabric_attr *attr)
{
    struct fabric *fabric = arena;
    *actor = (struct hca_actor){
        .fabric = fabric, .platform = platform, .shared = attr->shared, .virtual_time = attr->virtual_time
    };
    fabric->virtual_time = attr->virtual_time;
    fabric->latency_ns = attr->latency_ns;
    fabric->top = sizeof(*fabric) / LINE;
    fabric->epoch = 1;
    fabric->random = attr->seed;
    fabric->last_thread_slot = SUPERVISOR_THREAD_SLOT;
    fabric->thread_slots = arena_alloc(actor, (attr->shared ? HCA_MAX_ACTORS : 1) * sizeof(struct thread_slot));
    timers_init(actor);
    thread_slot_at(actor, SUPERVISOR_THREAD_SLOT)->space = HCA_SUPERVISOR_SPACE;
    actor_take_thread_slot(actor, SUPERVISOR_THREAD_SLOT, HCA_SUPERVISOR_SPACE);
}

void actor_take_thread_slot(struct hca_actor *actor, uint32_t number, uint32_t space)
{
    actor->number = number;
    actor->space = space;
    actor->thread_slot = thread_slot_at(actor, number);
    actor->slot_generation = ++actor->thread_slot->slot_generation;
}

void hca_close(struct hca_actor *actor)
{
    actor->platform->close(actor);
}

void hca_bind_thread(struct hca_actor *actor)
{
    if (actor->fabric)
        actor->bound_thread = (const void *)pthread_self();
}

bool hca_is_bound_elsewhere(const struct hca_actor *actor)
{
    return actor->bound_thread && actor->bound_thread != (const void *)pthread_self();
}

NOINLINE int64_t monotonic_ns(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

int64_t hca_now(struct hca_actor *actor)
{
    return now(actor);
}

uint32_t new_serial(struct hca_actor *actor)
{
    uint32_t serial;
    do
        serial = ++actor->fabric->serials;
    while (!serial);
    return serial;
}

/* SplitMix64, whose only state is a counter, so that actors can share it. */
double random_fraction(struct hca_actor *actor)
{
    const uint64_t step = UINT64_C(0x9e3779b97f4a7c15);
    uint64_t bits = atomic_fetch_add(&actor->fabric->random, step) + step;
    bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
    return (double)((bits ^ bits >> 31) >> 11) * 0x1p-53;
}

bool wait_for(struct hca_actor *actor, uint32_t number, uint32_t *spins)
{
    assert(is_shared(actor) && number != actor->number);
    if (++*spins > SPINS_BEFORE_YIELDING)
        return actor->platform->yield_to(actor, thread_slot_at(actor, number));
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
    return false;
}

NOINLINE void lock_slowly(struct hca_actor *actor, _Atomic uint32_t *lock)
{
    for (uint32_t spins = 0; !try_lock(actor, lock);) {
        uint32_t holder = load(lock);
        /* A stopped thread of this process will go on and unlock. A dead supervisor will not. */
        if (holder && wait_for(actor, holder, &spins) && holder == SUPERVISOR_THREAD_SLOT)
            atomic_compare_exchange_strong(lock, &holder, 0);
    }
}

NOINLINE void report_to_supervisor(struct hca_actor *actor, struct hca_report report)
{
    report.time_ns = now(actor);
    if (mpsc_send(actor, &actor->fabric->reports, &report, sizeof(report)) && is_shared(actor))
        actor->platform->wake_supervisor(actor);
}

bool hca_next_report(struct hca_actor *actor, struct hca_report *report)
{
    return mpsc_receive(actor, &actor->fabric->reports, report, sizeof(*report));
}
