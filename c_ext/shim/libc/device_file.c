/*
 * The files in /dev/infiniband. An open one is a socket that holds a byte while the file is readable, so poll, dup
 * and fork need no help, and its last close is a hang-up. read, write and ioctl are requests that carry the socket, and
 * the supervisor reaches into the caller's memory, as a driver does.
 */
#include "libc.h"

#include <sys/socket.h>

static _Atomic pid_t opener_pid; /* not a child, which may share our memory and close all that it inherited */

NOINLINE int open_device_file(const struct resolved_path *resolved, int flags)
{
    struct opened_reply reply;
    if (ASK(open_file, &reply, .flags = flags, .host = own_host(), .body = shown_path(resolved->path)))
        return -1;
    int fd = reply.fds[0];
    opener_pid = getpid();
    if (!track_fd(fd, DEVICE, resolved->rdev)) {
        close(fd);
        return fail_posix(EMFILE);
    }
    if (reply.must_wait && call_device_file(fd, HCA_FILE_FINISH_OPENING, NULL, 0)) {
        PRESERVE_ERRNO;
        close(fd);
        return -1;
    }
    fcntl(fd, F_SETFL, flags & O_NONBLOCK);
    fcntl(fd, F_SETFD, flags & O_CLOEXEC ? FD_CLOEXEC : 0);
    return fd;
}

/*
 * fd_table is lost at exec, so inherited device files must identify themselves. The supervisor stores a tag and
 * the device number in the socket's send timeout, which is then millions of years. Binding a name would work too, but
 * anyone on the machine could see it. Most runs never use the tree, and their processes skip the search.
 */
static __attribute__((constructor)) void track_inherited_files(void)
{
    PRESERVE_ERRNO;
    DIR *descriptors = under_supervisor() && mirror_may_exist() ? NEXT(opendir)("/proc/self/fd") : NULL;
    for (struct dirent *entry; descriptors && (entry = NEXT(readdir)(descriptors));) {
        struct timeval tag;
        socklen_t size = sizeof tag;
        int fd = atoi(entry->d_name);
        if (*entry->d_name != '.' && !getsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &tag, &size) &&
            tag.tv_sec >> 32 == HCA_DEVICE_FILE_TAG)
            track_fd(fd, DEVICE, (uint32_t)tag.tv_sec);
    }
    if (descriptors)
        closedir(descriptors);
}

/*
 * MSG_PEEK blocks, restarts and is cancelled just as a wait in a kernel driver is. A non-blocking call does not check
 * again: it has slept for its reply, and could return an event from long after the caller last polled its CQs.
 */
static bool await_readable(int fd)
{
    char token;
    int flags = fcntl(fd, F_GETFL);
    if (flags >= 0 && flags & O_NONBLOCK)
        return !fail(EAGAIN);
    ssize_t peeked = recv(fd, &token, 1, MSG_PEEK);
    if (!peeked || (peeked < 0 && errno == ECONNRESET))
        errno = EIO;
    return peeked > 0;
}

static long call_until_done(int fd, enum hca_file_op operation, const void *address, size_t size)
{
    struct file_reply reply;
    do {
        if (ASK(use_file, &reply, .fd = fd, .operation = operation, .address = (uintptr_t)address, .size = size))
            return -1;
        if (!reply.must_wait) {
            if (reply.other_fd >= 0)
                ASK(use_file, NULL, .fd = reply.other_fd, .operation = HCA_FILE_SYNC, .address = 0, .size = 0);
            return reply.result >= 0 ? reply.result : fail_posix((int)-reply.result);
        }
    } while (await_readable(fd));
    return -1;
}

static void close_duplicate(void *held)
{
    PRESERVE_ERRNO;
    syscall(SYS_close, *(int *)held);
}

/* As in the kernel, a call that has begun keeps its file, even if another thread closes the descriptor. */
long call_device_file(int fd, enum hca_file_op operation, const void *address, size_t size)
{
    if (join_fabric())
        return -1;
    int held = (int)syscall(SYS_fcntl, fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    if (held < 0) /* no descriptor to spare */
        return call_until_done(fd, operation, address, size);
    long result;
    pthread_cleanup_push(close_duplicate, &held);
    result = call_until_done(held, operation, address, size);
    pthread_cleanup_pop(true);
    return result;
}

static NOINLINE void flush(int fd)
{
    PRESERVE_ERRNO;
    if (is_umad(fd))
        close_fast_path(fd);
    ASK(use_file, NULL, .fd = fd, .operation = HCA_FILE_FLUSH, .address = 0, .size = 0);
}

/* The supervisor is told of a close, since a hang-up alone does not distinguish it from the process's exit. */
int close(int fd)
{
    if (is_private(fd))
        return fail_posix(EBADF);
    if (kind_of(fd) == DEVICE && opener_pid == getpid())
        flush(fd);
    return NEXT(close)(fd);
}
