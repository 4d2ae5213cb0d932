/*
 * The descriptors that we keep for ourselves. libibverbs has none, so a program may close every descriptor that it does
 * not know, or pick a number for dup2. Ours are numbered out of its way, and it cannot close them.
 */
#include "libc.h"

#include <limits.h>
#include <sys/resource.h>

#define LOWEST_PRIVATE_FD 512 /* past those that shells and daemons pick; higher ones make every fork slower */
#define ONLY_SET_CLOEXEC 4    /* CLOSE_RANGE_CLOEXEC */

#ifndef SYS_close_range
#define SYS_close_range 436 /* on every architecture, from Linux 5.9 */
#endif

int close_range(unsigned first, unsigned last, int flags);
void closefrom(int first);

static _Atomic pid_t owner_pid; /* not a child, which may share our memory and close all that it inherited */
static _Atomic int highest = -1;

int keep_private(int fd)
{
    struct rlimit limit;
    PRESERVE_ERRNO;
    getrlimit(RLIMIT_NOFILE, &limit);
    fd = renumber(fd, limit.rlim_cur / 2 < LOWEST_PRIVATE_FD ? (int)limit.rlim_cur / 2 : LOWEST_PRIVATE_FD);
    owner_pid = getpid();
    if (track_fd(fd, PRIVATE, 0))
        for (int seen = highest; seen < fd && !atomic_compare_exchange_weak(&highest, &seen, fd);)
            ;
    return fd;
}

int close_private(int fd)
{
    track_fd(fd, ELSEWHERE, 0);
    return close(fd);
}

bool is_still_private(int fd)
{
    return kind_of(fd) == PRIVATE;
}

bool is_private(int fd)
{
    return maybe_tracked(fd) && unchecked_fd_info(fd).kind == PRIVATE && owner_pid == getpid() && is_still_private(fd);
}

int close_range(unsigned first, unsigned last, int flags)
{
    bool skips = !(flags & ONLY_SET_CLOEXEC) && first <= INT_MAX;
    for (int fd = (int)first; skips && fd <= highest && (unsigned)fd <= last; fd++) {
        if (!is_private(fd))
            continue;
        if (first < (unsigned)fd && syscall(SYS_close_range, first, fd - 1, flags))
            return -1;
        if ((first = fd + 1) > last)
            return 0;
    }
    return (int)syscall(SYS_close_range, first, last, flags);
}

void closefrom(int first)
{
    for (first = first < 0 ? 0 : first; first <= highest; first++)
        if (!is_private(first))
            syscall(SYS_close, first);
    NEXT(closefrom)(first);
}
