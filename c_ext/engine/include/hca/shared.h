/* A shared fabric: the supervisor opens it, and programs join it. Every descriptor made here is close-on-exec. */
#pragma once
#include "supervisor.h"

#define HCA_MAX_SPACES 1024
#define HCA_MAX_ACTORS 4096

/* An eventfd cannot hang up. Adding this to a channel's says that its device or the supervisor is gone for good. */
#define HCA_CHANNEL_HANG_UP 0x10000000000

/* ---- The supervisor ---- */

/* From now on, programs can tell when the calling thread ends, even by a kill, or closes the fabric. */
void hca_supervise(struct hca_actor *actor);

/* What a program needs to join. */
int hca_arena_fd(struct hca_actor *actor);

/* An eventfd that turns readable when there are reports or an earlier deadline. The supervisor reads it empty. */
int hca_wakeup_fd(struct hca_actor *actor);

/*
 * Admit a process, and return its space, or 0 past HCA_MAX_SPACES. `guard` is from its hca_guard_page().
 * Destroy the space once the process has died, exec'd or left, after its objects: that frees whatever its threads held.
 */
uint32_t hca_space_create(struct hca_actor *actor, int32_t pid, uint64_t guard);
void hca_space_destroy(struct hca_actor *actor, uint32_t space);

enum hca_fd_kind {
    HCA_FD_MEMORY,  /* a space's /proc/self/mem, which that process opened for reading and writing */
    HCA_FD_CHANNEL, /* a channel's eventfd, by channel id, which the engine signals when it queues an event */
};

/* Lend the engine a descriptor, for the supervisor's own copies and wake-ups. Pass -1 before closing it. */
void hca_lend_fd(struct hca_actor *actor, enum hca_fd_kind kind, uint32_t id, int fd);

/*
 * A counter, above 0. Call hca_invalidate_routes to advance it after changing anything that decides where a packet goes
 * or who takes it, or that sysfs shows of a port. That empties every QP's path cache, and programs' caches of sysfs.
 */
uint64_t hca_route_generation(struct hca_actor *actor);
void hca_invalidate_routes(struct hca_actor *actor);

/* ---- Programs ---- */

/* The route generation, for a process that need not have joined. It stays mapped. NULL on failure. */
const uint64_t *hca_map_route_generation(int arena_fd);

struct hca_process;

/* Asks the supervisor for a descriptor, which the engine then owns. -1 if its object is gone. On the data path. */
typedef int (*hca_fetch_fd)(enum hca_fd_kind kind, uint32_t id);

/* Closes a descriptor that the engine owns. */
typedef int (*hca_release_fd)(int fd);

/* A new page at a random address. Copies touch it first, so they fail harmlessly after an exec or a reused pid. */
uint64_t hca_guard_page(void);

/* Takes over both descriptors. The socket `lifeline` hangs up when the supervisor dies. Fails with NULL and errno. */
struct hca_process *hca_join(int arena_fd, int wakeup_fd, int lifeline, uint32_t space, hca_fetch_fd fetch,
                             hca_release_fd release);

/* A word that has none of FUTEX_TID_MASK's bits once the supervisor has gone. */
const int *hca_supervisor_word(struct hca_process *process);

/* For the child of a fork: closes and unmaps what it inherited, and changes nothing that is shared. */
void hca_unmap_after_fork(struct hca_process *process);

/* The process is ending of its own accord. The supervisor may ask until it destroys the space. */
void hca_note_exit(struct hca_actor *actor);
bool hca_space_has_exited(struct hca_actor *actor, uint32_t space);

/* One for each thread. NULL past HCA_MAX_ACTORS. */
struct hca_actor *hca_actor_create(struct hca_process *process);
void hca_actor_destroy(struct hca_actor *actor);

/* For a signal handler on the actor's thread. True if that is inside the engine; it then calls back as it leaves. */
bool hca_call_on_leaving(struct hca_actor *actor, void (*callback)(void));
