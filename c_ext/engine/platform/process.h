/* One process's side of a live fabric. With the files named world_*, this is all that makes system calls. */
#pragma once
#include "fabric.h"
#include <hca/live.h>
#include <pthread.h>

#define BOUNCE_BYTES (256u << 10)
#define FD_KINDS 2
#define FD_SLOTS 65536

/* In the arena, at the low 16 bits of its id; the rest of the id counts the slot's uses. */
struct space {
    _Atomic uint32_t id; /* 0 while vacant */
    uint32_t uses;
    int32_t pid;
    uint64_t guard;
    _Atomic bool has_exited;
    _Atomic uint32_t data_calls[HCA_DATA_CALLS];
};

struct known_fd {
    uint32_t id_plus_one;
    int fd;
};

struct hca_process {
    void *arena;
    int arena_fd; /* the supervisor's */
    int wakeup_fd;
    int lifeline;
    uint32_t space;
    hca_fetch_fd fetch; /* none in the supervisor, whose descriptors are lent */
    hca_release_fd release;
    _Atomic bool lacks_process_vm;

    /* Read-locked while a descriptor is in use, so that its number cannot come to mean another process meanwhile. */
    pthread_rwlock_t fds_lock;
    uint32_t fd_slots_used;
    struct known_fd fds[FD_SLOTS][FD_KINDS];
};

struct live_actor {
    struct hca_actor actor;
    struct hca_process *process;
    unsigned char guard_byte;
    unsigned char bounce[BOUNCE_BYTES]; /* for a copy between two other processes */
};

static inline struct hca_process *process_of(struct hca_actor *actor)
{
    return ((struct live_actor *)actor)->process;
}

static inline struct space *space_slot(const struct hca_actor *actor, uint32_t id)
{
    return (struct space *)at(actor, actor->fabric->spaces) + id % FD_SLOTS;
}

/* -1 if its object is gone. Otherwise call fd_put when done. */
int fd_get(struct hca_process *process, enum hca_fd_kind kind, uint32_t id);
void fd_put(struct hca_process *process);

/* copy.c */
enum copy_result copy_across(struct hca_actor *actor, const struct spans *to, const struct spans *from,
                             uint64_t *copied);
void revoke_copy(struct thread_slot *slot);

/* Some sandboxes answer a forbidden call with SIGSYS, so under any filter a child tries first. */
bool process_vm_kills(void);

/* protection.c: how many of `length` bytes at `address` precede a page that forbids the access. All, if /proc is
 * silent. */
uint64_t permitted_bytes(int pid, uint64_t address, uint64_t length, bool is_write);
