/* Setting up a fabric, and what all its actors share: locks, chance and the driver's notices. */
#include "arena.h"
#include "mailbox.h"
#include "timer.h"
#include <pthread.h>

#define SPINS_BEFORE_GIVING_WAY 256

void fabric_format(struct hca_actor *actor, void *arena, const struct world *world, uint32_t seats, uint64_t seed)
{
    struct fabric *fabric = arena;
    *actor = (struct hca_actor){ .fabric = fabric, .world = world, .live = world->now != NULL };
    fabric->top = sizeof(*fabric) / LINE;
    fabric->epoch = 1;
    fabric->random = seed;
    fabric->last_seat = DRIVER_SEAT;
    fabric->seats = arena_alloc(actor, seats * sizeof(struct seat));
    timers_init(actor);
    seat_at(actor, DRIVER_SEAT)->space = HCA_DRIVER_SPACE;
    actor_seat(actor, DRIVER_SEAT, HCA_DRIVER_SPACE);
}

void actor_seat(struct hca_actor *actor, uint32_t number, uint32_t space)
{
    actor->number = number;
    actor->space = space;
    actor->seat = seat_at(actor, number);
    actor->tenancy = ++actor->seat->tenancy;
}

void hca_close(struct hca_actor *actor)
{
    actor->world->close(actor);
}

void hca_claim(struct hca_actor *actor)
{
    if (actor->fabric)
        actor->claimant = (const void *)pthread_self();
}

bool hca_is_claimed_elsewhere(const struct hca_actor *actor)
{
    return actor->claimant && actor->claimant != (const void *)pthread_self();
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
    uint64_t bits = actor->fabric->random += UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
    return (double)((bits ^ bits >> 31) >> 11) * 0x1p-53;
}

bool wait_for(struct hca_actor *actor, uint32_t number, uint32_t *turns)
{
    assert(actor->live && number != actor->number);
    if (++*turns > SPINS_BEFORE_GIVING_WAY)
        return actor->world->give_way(actor, seat_at(actor, number));
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
    return false;
}

NOINLINE void lock_slowly(struct hca_actor *actor, _Atomic uint32_t *lock)
{
    for (uint32_t turns = 0; !try_lock(actor, lock);) {
        uint32_t holder = load(lock);
        /* A stopped thread of our own will come back to its lock. A dead driver will not. */
        if (holder && wait_for(actor, holder, &turns) && holder == DRIVER_SEAT)
            atomic_compare_exchange_strong(lock, &holder, 0);
    }
}

NOINLINE void notify_driver(struct hca_actor *actor, struct hca_notice notice)
{
    notice.time_ns = now(actor);
    if (mailbox_send(actor, &actor->fabric->notices, &notice, sizeof(notice)) && actor->live)
        actor->world->ring_driver(actor);
}

bool hca_next_notice(struct hca_actor *actor, struct hca_notice *notice)
{
    return mailbox_receive(actor, &actor->fabric->notices, notice, sizeof(*notice));
}
