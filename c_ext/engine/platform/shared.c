/* A fabric in a memfd: how processes join and leave it, and how their threads wake and wait for each other. */
#include "process.h"
#include "transport/qp.h"
#include <hca/proc.h>
#include <inttypes.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <unistd.h>

int fd_get(struct hca_process *process, enum hca_fd_kind kind, uint32_t id)
{
    struct known_fd *known = &process->fds[id % FD_TABLE_SIZE][kind];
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
        process->fd_entries_used = MAX(process->fd_entries_used, id % FD_TABLE_SIZE + 1);
        pthread_rwlock_unlock(&process->fds_lock);
    }
}

void fd_put(struct hca_process *process)
{
    pthread_rwlock_unlock(&process->fds_lock);
}

void hca_lend_fd(struct hca_actor *actor, enum hca_fd_kind kind, uint32_t id, int fd)
{
    process_of(actor)->fds[id % FD_TABLE_SIZE][kind] = (struct known_fd){ fd < 0 ? 0 : id + 1, fd };
}

/* A thread that was cancelled in a system call of ours would exit with a QP locked. A card leaves errno alone, too. */
#define UNCANCELLED(call)                                                                                              \
    ({                                                                                                                 \
        int cancel_state, saved_errno = errno;                                                                         \
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);                                                 \
        __auto_type result = (call);                                                                                   \
        errno = saved_errno;                                                                                           \
        pthread_setcancelstate(cancel_state, NULL);                                                                    \
        result;                                                                                                        \
    })

/* The call bypasses libc, where a sanitizer would take the cancelling of the value for a race. */
static bool write_signal(struct hca_actor *actor, uint32_t id)
{
    int fd = fd_get(process_of(actor), HCA_FD_CHANNEL, id);
    if (fd < 0)
        return true;
    long written = syscall(SYS_write, (long)fd, &actor->thread_slot->signal_value, sizeof(eventfd_t));
    fd_put(process_of(actor));
    return written > 0 || load(&actor->thread_slot->signal_value) != SIGNAL_CANCELLED;
}

static bool signal_channel(struct hca_actor *actor, uint32_t id)
{
    return UNCANCELLED(write_signal(actor, id));
}

static void wake_supervisor(struct hca_actor *actor)
{
    UNCANCELLED(eventfd_write(process_of(actor)->wakeup_fd, 1));
}

static enum copy_result copy(struct hca_actor *actor, const struct spans *to, const struct spans *from,
                             uint64_t *copied)
{
    return UNCANCELLED(copy_across(actor, to, from, copied));
}

/* The thread's state as /proc gives it, and how often it has slept. 'X' if it has gone, and 'R' if that is unknown. */
static char thread_state(const struct thread_slot *slot, uint64_t *sleeps)
{
    char line[64], state = 'X';
    snprintf(line, sizeof(line), "/proc/%d/task/%d/status", slot->pid, slot->tid);
    struct hca_proc_file status = { .fd = hca_proc_open(line) };
    if (status.fd < 0)
        return errno == ENOENT || errno == ESRCH ? 'X' : 'R';
    while (state != 'R' && hca_proc_next_line(&status, line, sizeof(line))) {
        sscanf(line, "State: %c", &state);
        sscanf(line, "voluntary_ctxt_switches: %" SCNu64, sleeps);
    }
    syscall(SYS_close, (long)status.fd);
    return state;
}

/* A thread inside a copy is runnable or in uninterruptible sleep; SIGSTOP takes effect only as the call returns. */
static bool may_be_copying(const struct thread_slot *slot)
{
    char state = thread_state(slot, &(uint64_t){ 0 });
    return state == 'R' || state == 'D';
}

static bool is_stopped_or_dead(struct hca_actor *actor, struct thread_slot *other)
{
    if (other == thread_slot_at(actor, SUPERVISOR_THREAD_SLOT))
        return poll(&(struct pollfd){ .fd = process_of(actor)->lifeline }, 1, 0) > 0;
    if (may_be_copying(other))
        return false;
    /* Look again after revoking: it may have had SIGCONT just before. */
    revoke_copy(other);
    return !may_be_copying(other);
}

static bool yield_to(struct hca_actor *actor, struct thread_slot *other)
{
    sched_yield();
    return UNCANCELLED(is_stopped_or_dead(actor, other));
}

static uint64_t count_sleeps(const struct thread_slot *slot)
{
    uint64_t sleeps = 0;
    return thread_state(slot, &sleeps) == 'R' ? 0 : sleeps;
}

static void close_fabric(struct hca_actor *actor)
{
    if (actor->fabric->supervisor_mutex)
        pthread_mutex_unlock(at(actor, actor->fabric->supervisor_mutex));
    close(process_of(actor)->arena_fd);
    hca_unmap_after_fork(process_of(actor));
    free(actor);
}

static const struct platform_ops shared_ops = { copy,     signal_channel, wake_supervisor,
                                                yield_to, count_sleeps,   close_fabric };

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
    struct shared_actor *supervisor = calloc(1, sizeof(*supervisor));
    int arena_fd = memfd_create("hca-emu", MFD_CLOEXEC), wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (!supervisor || arena_fd < 0 || wakeup_fd < 0 || ftruncate(arena_fd, ARENA_BYTES) ||
        !(supervisor->process = process_create(arena_fd, wakeup_fd, close))) {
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
void hca_supervise(struct hca_actor *actor)
{
    actor->fabric->supervisor_mutex = arena_alloc(actor, sizeof(pthread_mutex_t));
    pthread_mutex_t *supervisor_mutex = at(actor, actor->fabric->supervisor_mutex);
    pthread_mutexattr_t robust;
    pthread_mutexattr_init(&robust);
    pthread_mutexattr_setrobust(&robust, PTHREAD_MUTEX_ROBUST);
    pthread_mutexattr_setpshared(&robust, PTHREAD_PROCESS_SHARED);
    pthread_mutex_init(supervisor_mutex, &robust);
    pthread_mutex_lock(supervisor_mutex);
}

const int *hca_supervisor_word(struct hca_process *process)
{
    struct hca_actor reader = { .fabric = process->arena };
    return &((pthread_mutex_t *)at(&reader, reader.fabric->supervisor_mutex))->__data.__lock;
}

int hca_arena_fd(struct hca_actor *actor)
{
    return process_of(actor)->arena_fd;
}

int hca_wakeup_fd(struct hca_actor *actor)
{
    return process_of(actor)->wakeup_fd;
}

uint64_t hca_route_generation(struct hca_actor *actor)
{
    return load(&actor->fabric->route_generation);
}

void hca_invalidate_routes(struct hca_actor *actor)
{
    actor->fabric->route_generation++;
}

const uint64_t *hca_map_route_generation(int arena_fd)
{
    const struct fabric *fabric = mmap(NULL, sizeof(*fabric), PROT_READ, MAP_SHARED, arena_fd, 0);
    return fabric == MAP_FAILED ? NULL : (const uint64_t *)&fabric->route_generation;
}

uint32_t hca_space_create(struct hca_actor *actor, int32_t pid, uint64_t guard)
{
    for (uint32_t index = HCA_SUPERVISOR_SPACE + 1; index <= HCA_SUPERVISOR_SPACE + HCA_MAX_SPACES; index++) {
        struct space *slot = space_entry(actor, index);
        if (load(&slot->id))
            continue;
        slot->pid = pid;
        slot->guard = guard;
        slot->has_exited = false;
        for (unsigned call = 0; call < HCA_DATA_CALLS; call++)
            store(&slot->data_calls[call], 0);
        store(&slot->id, slot->uses++ * FD_TABLE_SIZE + index);
        return load(&slot->id);
    }
    return 0;
}

void hca_note_exit(struct hca_actor *actor)
{
    space_entry(actor, actor->space)->has_exited = true;
}

bool hca_space_has_exited(struct hca_actor *actor, uint32_t space)
{
    return space_entry(actor, space)->has_exited;
}

bool hca_count_data_call(struct hca_actor *actor, enum hca_data_call call)
{
    return is_shared(actor) && ++space_entry(actor, actor->space)->data_calls[call] < HCA_DATA_CALLS_COUNTED;
}

uint32_t hca_data_calls_counted(struct hca_actor *actor, uint32_t space, enum hca_data_call call)
{
    return load(&space_entry(actor, space)->data_calls[call]);
}

static void release_if_held(_Atomic uint32_t *lock, uint32_t holder)
{
    atomic_compare_exchange_strong(lock, &holder, 0);
}

/* The thread may have died inside another QP's responder, even between moving that QP to ERR and reporting it. */
static void release_dead_slot(struct hca_actor *actor, uint32_t number)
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
    store(&slot->delivering_to, 0);
    store(&slot->copies_by_call, false);
    store(&slot->copies, (load(&slot->copies) + 1) & ~1u);
    store(&slot->entered, 0);
    store(&slot->space, 0);
}

void hca_space_destroy(struct hca_actor *actor, uint32_t space)
{
    store(&space_entry(actor, space)->id, 0);
    for (uint32_t number = load(&actor->fabric->last_thread_slot); number; number--)
        if (load(&thread_slot_at(actor, number)->space) == space)
            release_dead_slot(actor, number);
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
    for (uint32_t slot = 0; slot < process->fd_entries_used; slot++)
        for (int kind = 0; kind < FD_KINDS; kind++)
            if (process->fds[slot][kind].id_plus_one)
                process->release(process->fds[slot][kind].fd);
    process->release(process->wakeup_fd);
    munmap(process->arena, ARENA_BYTES);
    free(process);
}

struct hca_actor *hca_actor_create(struct hca_process *process)
{
    struct shared_actor *made = malloc(sizeof(*made));
    if (!made)
        return NULL;
    struct hca_actor *actor = &made->actor;
    *actor = (struct hca_actor){ .fabric = process->arena, .platform = &shared_ops, .shared = true };
    actor->virtual_time = actor->fabric->virtual_time;
    made->process = process;
    made->guard_byte = 0;
    for (uint32_t number = SUPERVISOR_THREAD_SLOT + 1; number <= HCA_MAX_ACTORS; number++) {
        uint32_t vacant = 0, last = load(&actor->fabric->last_thread_slot);
        while (last < number && !atomic_compare_exchange_weak(&actor->fabric->last_thread_slot, &last, number))
            continue;
        if (!atomic_compare_exchange_strong(&thread_slot_at(actor, number)->space, &vacant, process->space))
            continue;
        actor_take_thread_slot(actor, number, process->space);
        actor->thread_slot->pid = space_entry(actor, process->space)->pid;
        actor->thread_slot->tid = gettid();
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
    store(&actor->thread_slot->space, 0);
    free(actor);
}
