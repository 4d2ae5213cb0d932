/* One process's side of a shared fabric. */
#pragma once
#include "actor.h"
#include <pthread.h>

#define BOUNCE_BYTES (256u << 10)
#define FD_KINDS 2
#define FD_TABLE_SIZE 65536

/* A process that has joined. The low 16 bits of its id index fabric.spaces, and the rest count that entry's uses. */
struct space {
    _Atomic uint32_t id; /* 0 while the entry is free */
    uint32_t uses;
    int32_t pid;
    uint64_t guard; /* the address of its guard page; see copy.c */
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
    int lifeline; /* a socket that hangs up when the supervisor dies */
    uint32_t space;
    hca_fetch_fd fetch; /* NULL in the supervisor, which is given each descriptor beforehand */
    hca_release_fd release;
    _Atomic bool lacks_process_vm;

    /* Other processes' descriptors. Read-locked while one is in use, so that its number cannot be reused meanwhile. */
    pthread_rwlock_t fds_lock;
    uint32_t fd_entries_used;
    struct known_fd fds[FD_TABLE_SIZE][FD_KINDS];
};

struct shared_actor {
    struct hca_actor actor;
    struct hca_process *process;
    unsigned char guard_byte;           /* the local end of the byte that is copied to or from a guard page */
    unsigned char bounce[BOUNCE_BYTES]; /* for a copy between two other processes */
};

static inline struct hca_process *process_of(struct hca_actor *actor)
{
    return ((struct shared_actor *)actor)->process;
}

static inline struct space *space_entry(const struct hca_actor *actor, uint32_t id)
{
    return (struct space *)at(actor, actor->fabric->spaces) + id % FD_TABLE_SIZE;
}

/* The descriptor of a space or a channel, or -1 if that is gone. Otherwise call fd_put when done. */
int fd_get(struct hca_process *process, enum hca_fd_kind kind, uint32_t id);
void fd_put(struct hca_process *process);

/* copy.c */
enum copy_result copy_across(struct hca_actor *actor, const struct spans *to, const struct spans *from,
                             uint64_t *copied);
void revoke_copy(struct thread_slot *slot);

/* Some sandboxes answer a forbidden call with SIGSYS, so under any filter a child tries first. */
bool process_vm_kills(void);
