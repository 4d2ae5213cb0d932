/* A fabric in a memfd: who is in it, and how they wake and wait for each other. */
#include "process.h"
#include "transport/qp.h"
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int fd_get(struct hca_process *process, enum hca_fd_kind kind, uint32_t id)
{
    struct known_fd *known = &process->fds[id % FD_SLOTS][kind];
    for (;;) {
        pthread_rwlock_rdlock(&process->fds_lock);
        if (known->id_plus_one == id + 1)
            return known->fd;
        pthread_rwlock_unlock(&process->fds_lock);

        int fd = process->fetch ? process->fetch(kind, id) : -1;
        if (fd < 0)
            return -1;
        pthread_rwlock_wrlock(&process->fds_lock);
        if (known->id_plus_one)
            process->release(known->fd);
        *known = (struct known_fd){ id + 1, fd };
        process->fd_slots_used = MAX(process->fd_slots_used, id % FD_SLOTS + 1);
        pthread_rwlock_unlock(&process->fds_lock);
    }
}

void fd_put(struct hca_process *process)
{
    pthread_rwlock_unlock(&process->fds_lock);
}

void hca_live_set_fd(struct hca_actor *actor, enum hca_fd_kind kind, uint32_t id, int fd)
{
    process_of(actor)->fds[id % FD_SLOTS][kind] = (struct known_fd){ fd < 0 ? 0 : id + 1, fd };
}

/* A thread that is cancelled in a system call of ours would leave with a QP's lock. A card leaves errno alone. */
#define UNCANCELLED(statement)                                                                                         \
    do {                                                                                                               \
        int cancel_state, saved_errno = errno;                                                                         \
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);                                                 \
        statement;                                                                                                     \
        errno = saved_errno;                                                                                           \
        pthread_setcancelstate(cancel_state, NULL);                                                                    \
    } while (0)

/* The call bypasses libc, where a sanitizer would take the cancelling of the value for a race. */
static bool write_signal(struct hca_actor *actor, uint32_t id)
{
    int fd = fd_get(process_of(actor), HCA_FD_CHANNEL, id);
    if (fd < 0)
        return true;
    long written = syscall(SYS_write, (long)fd, &actor->slot->signal_value, sizeof(eventfd_t));
    fd_put(process_of(actor));
    return written > 0 || load(&actor->slot->signal_value) != SIGNAL_CANCELLED;
}

static bool signal_channel(struct hca_actor *actor, uint32_t id)
{
    bool result;
    UNCANCELLED(result = write_signal(actor, id));
    return result;
}

static void wake_supervisor(struct hca_actor *actor)
{
    UNCANCELLED(eventfd_write(process_of(actor)->wakeup_fd, 1));
}

static enum copy_result copy(struct hca_actor *actor, const struct spans *to, const struct spans *from,
                             uint64_t *copied)
{
    enum copy_result result;
    UNCANCELLED(result = copy_across(actor, to, from, copied));
    return result;
}

/* A thread inside a copy is runnable or in uninterruptible sleep; a stop takes hold only on the way out. */
static bool may_be_copying(const struct thread_slot *slot)
{
    char path[64], stat[128];
    snprintf(path, sizeof(path), "/proc/%d/task/%d/stat", slot->pid, slot->tid);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return errno != ENOENT && errno != ESRCH;
    ssize_t length = read(fd, stat, sizeof(stat));
    close(fd);
    const char *name_end = length > 0 ? memrchr(stat, ')', (size_t)length) : NULL;
    return name_end && (name_end[2] == 'R' || name_end[2] == 'D');
}

static bool is_out_of_action(struct hca_actor *actor, struct thread_slot *other)
{
    if (other == thread_slot_at(actor, SUPERVISOR_SLOT))
        return poll(&(struct pollfd){ .fd = process_of(actor)->lifeline }, 1, 0) > 0;
    if (may_be_copying(other))
        return false;
    /* Look again after revoking: it may have been continued just before. */
    revoke_copy(other);
    return !may_be_copying(other);
}

static bool give_way(struct hca_actor *actor, struct thread_slot *other)
{
    bool result;
    sched_yield();
    UNCANCELLED(result = is_out_of_action(actor, other));
    return result;
}

static uint64_t count_sleeps(const struct thread_slot *slot)
{
    char line[128], state = 'R';
    uint64_t sleeps = 0;
    snprintf(line, sizeof(line), "/proc/%d/task/%d/status", slot->pid, slot->tid);
    FILE *status = fopen(line, "re");
    if (!status)
        return 0;
    while (fgets(line, sizeof(line), status)) {
        sscanf(line, "State: %c", &state);
        sscanf(line, "voluntary_ctxt_switches: %" SCNu64, &sleeps);
    }
    fclose(status);
    return state == 'R' ? 0 : sleeps;
}

static void close_fd(int fd)
{
    close(fd);
}

static void close_fabric(struct hca_actor *actor)
{
    if (actor->fabric->presence)
        pthread_mutex_unlock(at(actor, actor->fabric->presence));
    close(process_of(actor)->arena_fd);
    hca_unmap_after_fork(process_of(actor));
    free(actor);
}

static const struct platform_ops shared_ops = { copy,     signal_channel, wake_supervisor,
                                                give_way, count_sleeps,   close_fabric };

/*
 * Valgrind's leak check reads each readable mapping to its end, and reading a memfd allocates it. It skips one that is
 * only writable, which the hardware lets us read all the same.
 */
static int arena_protection(void)
{
    const char *preloads = getenv("LD_PRELOAD");
    return preloads && strstr(preloads, "/vgpreload_") ? PROT_WRITE : PROT_READ | PROT_WRITE;
}

/* After mlockall(MCL_FUTURE) a new mapping is locked and filled, but one that is unlocked stays so as it grows. */
static void *map_arena(int fd)
{
    size_t page = (size_t)getpagesize();
    void *start = mmap(NULL, page, arena_protection(), MAP_SHARED | MAP_NORESERVE, fd, 0);
    if (start == MAP_FAILED)
        return start;
    munlock(start, page);
    void *arena = mremap(start, page, ARENA_BYTES, MREMAP_MAYMOVE);
    if (arena == MAP_FAILED)
        munmap(start, page);
    return arena;
}

static struct hca_process *process_create(int arena_fd, int wakeup_fd, hca_release_fd release)
{
    struct hca_process *process = calloc(1, sizeof(*process));
    if (!process)
        return NULL;
    process->arena = map_arena(arena_fd);
    if (process->arena == MAP_FAILED) {
        free(process);
        return NULL;
    }
    madvise(process->arena, ARENA_BYTES, MADV_DONTDUMP);
    process->wakeup_fd = wakeup_fd;
    process->lifeline = -1;
    process->release = release;
    pthread_rwlock_init(&process->fds_lock, NULL);
    return process;
}

struct hca_actor *open_shared(const struct hca_fabric_attr *attr)
{
    struct live_actor *supervisor = calloc(1, sizeof(*supervisor));
    int arena_fd = memfd_create("hca-emu", MFD_CLOEXEC), wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (!supervisor || arena_fd < 0 || wakeup_fd < 0 || ftruncate(arena_fd, ARENA_BYTES) ||
        !(supervisor->process = process_create(arena_fd, wakeup_fd, close_fd))) {
        int error = errno;
        close(wakeup_fd);
        close(arena_fd);
        free(supervisor);
        errno = error;
        return NULL;
    }
    struct hca_actor *actor = &supervisor->actor;
    supervisor->process->arena_fd = arena_fd;
    fabric_format(actor, supervisor->process->arena, &shared_ops, attr);
    actor->fabric->process_vm_kills = process_vm_kills();
    actor->fabric->spaces = arena_alloc(actor, (HCA_SUPERVISOR_SPACE + 1 + HCA_MAX_SPACES) * sizeof(struct space));
    return actor;
}

/* The kernel clears the owner of a robust mutex when it dies, so a polling loop need make no call to find out. */
void hca_live_supervise(struct hca_actor *actor)
{
    actor->fabric->presence = arena_alloc(actor, sizeof(pthread_mutex_t));
    pthread_mutex_t *presence = at(actor, actor->fabric->presence);
    pthread_mutexattr_t robust;
    pthread_mutexattr_init(&robust);
    pthread_mutexattr_setrobust(&robust, PTHREAD_MUTEX_ROBUST);
    pthread_mutexattr_setpshared(&robust, PTHREAD_PROCESS_SHARED);
    pthread_mutex_init(presence, &robust);
    pthread_mutex_lock(presence);
}

const int *hca_supervisor_word(struct hca_process *process)
{
    struct hca_actor reader = { .fabric = process->arena };
    return &((pthread_mutex_t *)at(&reader, reader.fabric->presence))->__data.__lock;
}

int hca_live_arena_fd(struct hca_actor *actor)
{
    return process_of(actor)->arena_fd;
}

int hca_live_wakeup_fd(struct hca_actor *actor)
{
    return process_of(actor)->wakeup_fd;
}

uint64_t hca_route_generation(struct hca_actor *actor)
{
    return load(&actor->fabric->route_generation);
}

void hca_invalidate_routes(struct hca_actor *actor)
{
    invalidate_routes(actor);
}

const uint64_t *hca_map_route_generation(int arena_fd)
{
    const struct fabric *fabric = mmap(NULL, sizeof(*fabric), PROT_READ, MAP_SHARED, arena_fd, 0);
    return fabric == MAP_FAILED ? NULL : (const uint64_t *)&fabric->route_generation;
}

uint32_t hca_space_create(struct hca_actor *actor, int32_t pid, uint64_t guard)
{
    for (uint32_t index = HCA_SUPERVISOR_SPACE + 1; index <= HCA_SUPERVISOR_SPACE + HCA_MAX_SPACES; index++) {
        struct space *slot = space_slot(actor, index);
        if (load(&slot->id))
            continue;
        slot->pid = pid;
        slot->guard = guard;
        slot->has_exited = false;
        for (unsigned call = 0; call < HCA_DATA_CALLS; call++)
            store(&slot->data_calls[call], 0);
        store(&slot->id, slot->uses++ * FD_SLOTS + index);
        return load(&slot->id);
    }
    return 0;
}

void hca_note_exit(struct hca_actor *actor)
{
    space_slot(actor, actor->space)->has_exited = true;
}

bool hca_space_has_exited(struct hca_actor *actor, uint32_t space)
{
    return space_slot(actor, space)->has_exited;
}

bool hca_count_data_call(struct hca_actor *actor, enum hca_data_call call)
{
    return is_shared(actor) && ++space_slot(actor, actor->space)->data_calls[call] < HCA_DATA_CALLS_COUNTED;
}

uint32_t hca_data_calls_counted(struct hca_actor *actor, uint32_t space, enum hca_data_call call)
{
    return load(&space_slot(actor, space)->data_calls[call]);
}

static void release_if_held(_Atomic uint32_t *lock, uint32_t holder)
{
    atomic_compare_exchange_strong(lock, &holder, 0);
}

/* Its thread died, maybe inside another QP's responder, and maybe between breaking that QP and saying so. */
static void vacate(struct hca_actor *actor, uint32_t number)
{
    struct thread_slot *slot = thread_slot_at(actor, number);
    struct node *node = slot->visiting_node ? at(actor, slot->visiting_node) : NULL;
    struct qp *qp = node ? table_get(actor, &node->qps, slot->visiting_qp) : NULL;
    if (node)
        release_if_held(&node->atomic_lock, number);
    if (qp) {
        struct qp_view view = view_of(actor, qp);
        release_if_held(&view.ctx->responder.lock, number);
        datagram_recover(&view, number);
        alarm_for_qp(actor, qp, now(actor));
    }
    cq_notify_for_dead(actor, slot);
    slot->visiting_node = 0;
    slot->has_datagram_claim = false;
    store(&slot->copies_by_call, false);
    store(&slot->copies, (load(&slot->copies) + 1) & ~1u);
    store(&slot->entered, 0);
    store(&slot->space, 0);
}

void hca_space_destroy(struct hca_actor *actor, uint32_t space)
{
    store(&space_slot(actor, space)->id, 0);
    for (uint32_t number = load(&actor->fabric->last_thread_slot); number; number--)
        if (load(&thread_slot_at(actor, number)->space) == space)
            vacate(actor, number);
}

uint64_t hca_guard_page(void)
{
    /* Between 1 and 17 TiB nothing else is put, and under a sanitizer or a small address space the kernel picks. */
    uint64_t bits = 0;
    getentropy(&bits, sizeof(bits));
    void *hint = (void *)(uintptr_t)((UINT64_C(1) << 40) + (bits >> 36 << 16));
    void *page = mmap(hint, HCA_PAGE_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return page == MAP_FAILED ? 0 : (uintptr_t)page;
}

struct hca_process *hca_join(int arena_fd, int wakeup_fd, int lifeline, uint32_t space, hca_fetch_fd fetch,
                             hca_release_fd release)
{
    struct hca_process *process = process_create(arena_fd, wakeup_fd, release);
    int error = errno;
    close(arena_fd);
    if (!process) {
        release(wakeup_fd);
        errno = error;
        return NULL;
    }
    process->lifeline = lifeline;
    process->space = space;
    process->fetch = fetch;
    return process;
}

void hca_unmap_after_fork(struct hca_process *process)
{
    for (uint32_t slot = 0; slot < process->fd_slots_used; slot++)
        for (int kind = 0; kind < FD_KINDS; kind++)
            if (process->fds[slot][kind].id_plus_one)
                process->release(process->fds[slot][kind].fd);
    process->release(process->wakeup_fd);
    munmap(process->arena, ARENA_BYTES);
    free(process);
}

struct hca_actor *hca_actor_create(struct hca_process *process)
{
    struct live_actor *made = malloc(sizeof(*made));
    if (!made)
        return NULL;
    struct hca_actor *actor = &made->actor;
    *actor = (struct hca_actor){ .fabric = process->arena, .platform = &shared_ops, .shared = true };
    actor->virtual_time = actor->fabric->virtual_time;
    made->process = process;
    made->guard_byte = 0;
    for (uint32_t number = SUPERVISOR_SLOT + 1; number <= HCA_MAX_ACTORS; number++) {
        uint32_t vacant = 0, last = load(&actor->fabric->last_thread_slot);
        while (last < number && !atomic_compare_exchange_weak(&actor->fabric->last_thread_slot, &last, number))
            continue;
        if (!atomic_compare_exchange_strong(&thread_slot_at(actor, number)->space, &vacant, process->space))
            continue;
        actor_take_slot(actor, number, process->space);
        actor->slot->pid = space_slot(actor, process->space)->pid;
        actor->slot->tid = gettid();
        return actor;
    }
    free(made);
    return NULL;
}

bool hca_call_on_leaving(struct hca_actor *actor, void (*callback)(void))
{
    if (actor->depth)
        actor->on_leaving = callback;
    return actor->depth;
}

void hca_actor_destroy(struct hca_actor *actor)
{
    store(&actor->slot->space, 0);
    free(actor);
}
