/*
 * Copies between processes.
 *
 * Short ones go through the other process's /proc/self/mem descriptor, which is the quicker way and is tied to that
 * address space, so it cannot reach a process that has exec'd or one that inherited the pid. Long ones use
 * process_vm_*, which goes by pid; there the first piece is a byte of the process's guard page, which is mapped at a
 * random address, so with any other process the call faults before any payload. If that byte is not copied, the
 * descriptor is tried, and its result stands. A process that was not allowed to open its descriptor is reached by pid
 * alone.
 *
 * `near` is the calling process's side of a copy, and `far` the other's. The near iovecs are in the actor's thread
 * slot. The kernel refuses a vector with a negative length, so one store revokes a copy whose actor was stopped on its
 * way into the call. The calls bypass libc, where a sanitizer would read the vector again afterwards and take a revoked
 * one for an overflow.
 */
#include "process.h"
#include <hca/proc.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define SHORT_COPY_BYTES 16384

enum transfer { MOVED, FAULTED, GONE, REFUSED };

bool process_vm_kills(void)
{
    if (prctl(PR_GET_SECCOMP, 0, 0, 0, 0) <= 0)
        return false;
    pid_t child = fork();
    if (!child) {
        prctl(PR_SET_DUMPABLE, 0, 0, 0, 0);
        process_vm_readv(getpid(), NULL, 0, NULL, 0, 0);
        process_vm_writev(getpid(), NULL, 0, NULL, 0, 0);
        _exit(0);
    }
    int status = 0;
    if (child > 0)
        TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
    return WIFSIGNALED(status);
}

bool read_via_kernel(const struct hca_actor *actor, unsigned char *bytes, const struct spans *from)
{
    struct iovec to = { bytes, from->bytes };
    return !actor->fabric->process_vm_kills &&
           process_vm_readv(gettid(), &to, 1, from->iovecs, from->count, 0) == (ssize_t)from->bytes;
}

/* It races with the filling of the vector by design; see is_revoked. */
__attribute__((no_sanitize_thread)) void revoke_copy(struct thread_slot *slot)
{
    atomic_store(&slot->revoked, true);
    __atomic_store_n(&slot->vector[0].iov_len, SIZE_MAX, __ATOMIC_SEQ_CST);
}

/* Fill iovecs for `bytes`, and return how many. */
static int take_iovecs(struct iovec *vector, const struct spans *spans, uint64_t bytes)
{
    int count = 0;
    for (; bytes; count++) {
        vector[count] = (struct iovec){ spans->iovecs[count].iov_base, MIN(spans->iovecs[count].iov_len, bytes) };
        bytes -= vector[count].iov_len;
    }
    return count;
}

/* The kernel copies iovecs in turn, so the tail gets its own. On the far side that would cost pinning a page twice. */
static int take_near_iovecs(struct iovec *vector, const struct spans *near, uint64_t bytes)
{
    int count = take_iovecs(vector, near, bytes);
    struct iovec *last = &vector[count - 1];
    size_t tail = tail_length(last->iov_len);
    if (last->iov_len > tail) {
        last->iov_len -= tail;
        vector[count++] = (struct iovec){ (char *)last->iov_base + last->iov_len, tail };
    }
    return count;
}

/* Call after filling the vector: a later revocation makes it invalid, and an earlier one is seen here. */
static bool is_revoked(struct thread_slot *slot)
{
    fence();
    return load(&slot->revoked);
}

/* The descriptor ignores page protection, which was checked at registration for all but on-demand regions. */
static bool needs_protection(const struct spans *far)
{
    return far->may_segfault && !far->may_vanish && !far->ignores_protection;
}

/* How many of `length` bytes at `address` precede a page that forbids the access. All, if /proc does not say. */
static COLD uint64_t permitted_bytes(int pid, uint64_t address, uint64_t length, bool is_write)
{
    char path[32];
    snprintf(path, sizeof(path), "/proc/%d/maps", pid);
    FOR_EACH_MAPPING_IN (path, each) {
        if (each.start >= address + length)
            break;
        if (each.end > address && !(is_write ? each.is_writable : each.is_readable))
            return MAX(each.start, address) - address;
    }
    return length;
}

static enum transfer by_descriptor(struct hca_actor *actor, const struct spans *near, const struct spans *far,
                                   uint64_t bytes, bool is_write, uint64_t *moved)
{
    int fd = fd_get(process_of(actor), HCA_FD_MEMORY, far->space);
    if (fd < 0)
        return REFUSED;
    off_t address = (off_t)(uintptr_t)far->iovecs[0].iov_base;
    bytes = MIN(bytes, far->iovecs[0].iov_len);
    if (needs_protection(far) &&
        !(bytes = permitted_bytes(space_entry(actor, far->space)->pid, (uint64_t)address, bytes, is_write))) {
        fd_put(process_of(actor));
        return load(&space_entry(actor, far->space)->id) == far->space ? FAULTED : GONE;
    }
    struct iovec *vector = actor->thread_slot->vector;
    int count = take_near_iovecs(vector, near, bytes);
    long call = is_write ? SYS_pwritev : SYS_preadv;
    ssize_t result = is_revoked(actor->thread_slot) ? -1 : syscall(call, (long)fd, vector, (long)count, address, 0L);
    int error = errno;
    fd_put(process_of(actor));
    if (result <= 0)
        return !result ? GONE : load(&actor->thread_slot->revoked) || error == EINTR ? MOVED : FAULTED;
    *moved = (uint64_t)result;
    return MOVED;
}

static enum transfer by_pid(struct hca_actor *actor, const struct spans *near, const struct spans *far, uint64_t bytes,
                            bool is_write, uint64_t *moved)
{
    struct space *slot = space_entry(actor, far->space);
    struct iovec *local = actor->thread_slot->vector, remote[MAX_IOVECS];
    pid_t pid = slot->pid;
    local[0] = (struct iovec){ &((struct shared_actor *)actor)->guard_byte, 1 };
    remote[0] = (struct iovec){ (void *)(uintptr_t)slot->guard, 1 };
    unsigned long local_count = 1ul + take_near_iovecs(local + 1, near, bytes);
    unsigned long remote_count = 1ul + take_iovecs(remote + 1, far, bytes);
    if (is_revoked(actor->thread_slot))
        return MOVED;
    if (load(&slot->id) != far->space)
        return GONE;
    long call = is_write ? SYS_process_vm_writev : SYS_process_vm_readv;
    ssize_t result = syscall(call, (long)pid, local, local_count, remote, remote_count, 0L);
    if (result < 0 && (errno == EPERM || errno == ENOSYS))
        store(&process_of(actor)->lacks_process_vm, true);
    if (result < 1)
        return load(&actor->thread_slot->revoked) ? MOVED : REFUSED;
    *moved = (uint64_t)result - 1;
    return *moved ? MOVED : FAULTED;
}

static bool may_go_by_pid(struct hca_actor *actor, const struct spans *far)
{
    return far->space != HCA_SUPERVISOR_SPACE && !actor->fabric->process_vm_kills &&
           !load(&process_of(actor)->lacks_process_vm);
}

static bool is_mapped(const struct spans *near)
{
    uintptr_t page = (uintptr_t)near->iovecs[0].iov_base & -(uintptr_t)getpagesize();
    /* madvise fails past the end of a file. */
    return !msync((void *)page, 1, MS_ASYNC) && (!madvise((void *)page, 1, MADV_POPULATE_READ) || errno != EFAULT);
}

static enum copy_result transfer(struct hca_actor *actor, const struct spans *near, const struct spans *far,
                                 uint64_t bytes, bool is_write, uint64_t *moved)
{
    bool prefers_pid =
        !far->ignores_protection && (bytes > SHORT_COPY_BYTES || far->count > 2 || needs_protection(far));
    enum transfer result = REFUSED;
    *moved = 0;
    if (prefers_pid && may_go_by_pid(actor, far))
        result = by_pid(actor, near, far, bytes, is_write, moved);
    if (result == REFUSED)
        result = by_descriptor(actor, near, far, bytes, is_write, moved);
    if (result == REFUSED && !prefers_pid && may_go_by_pid(actor, far))
        result = by_pid(actor, near, far, bytes, is_write, moved);
    if (result == FAULTED)
        return is_write == is_mapped(near) ? COPY_BAD_TARGET : COPY_BAD_SOURCE;
    return result == MOVED ? COPIED : COPY_ABANDONED;
}

/* Whether the spans can be the local side of a call. The kernel turns the end of a file into an error there. */
static bool is_local(const struct hca_actor *actor, const struct spans *spans)
{
    return is_direct(actor, spans) ||
           (spans->space == actor->space && spans->may_vanish && !spans->ignores_protection && !spans->by_call);
}

enum copy_result copy_across(struct hca_actor *actor, const struct spans *to, const struct spans *from,
                             uint64_t *copied)
{
    if (is_local(actor, from) && !is_direct(actor, to))
        return transfer(actor, from, to, to->bytes, true, copied);
    if (is_local(actor, to))
        return transfer(actor, to, from, to->bytes, false, copied);

    struct spans bounce;
    uint64_t fetched;
    bounce.iovecs[0] = (struct iovec){ ((struct shared_actor *)actor)->bounce, BOUNCE_BYTES };
    enum copy_result result = transfer(actor, &bounce, from, MIN(to->bytes, BOUNCE_BYTES), false, &fetched);
    return result == COPIED && fetched ? transfer(actor, &bounce, to, fetched, true, copied) : result;
}
