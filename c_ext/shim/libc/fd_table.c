/*
 * Which descriptors name files in the tree, or are the shim's own. An entry follows dup and fork. Since a descriptor
 * can be closed without our knowing, an entry is checked before use, and dropped if it is stale.
 */
#include "libc.h"

#include <stdarg.h>

_Atomic struct fd_info fd_table[MAX_TRACKED_FDS];

static uint32_t identity_of(int fd)
{
    struct stat status;
    PRESERVE_ERRNO;
    return real_stat(fd, "", &status, AT_EMPTY_PATH) ? 0 : status.st_ino + status.st_dev * UINT32_C(2654435761);
}

struct fd_info checked_fd_info(int fd)
{
    struct fd_info info = fd_table[fd], none = { 0 };
    if (info.identity == identity_of(fd))
        return info;
    atomic_compare_exchange_strong(&fd_table[fd], &info, none);
    return none;
}

bool track_fd(int fd, enum kind kind, dev_t rdev)
{
    if ((unsigned)fd >= MAX_TRACKED_FDS)
        return false;
    fd_table[fd] = (struct fd_info){ .identity = identity_of(fd), .rdev = rdev, .kind = kind };
    return true;
}

static int track_duplicate(int from, int to)
{
    if (maybe_tracked(from) && !is_private(from) && (unsigned)to < MAX_TRACKED_FDS)
        fd_table[to] = checked_fd_info(from);
    return to;
}

int dup(int fd)
{
    return track_duplicate(fd, NEXT(dup)(fd));
}

/* EBUSY is the kernel's answer for a number that is taken but not the program's to replace. */
int dup2(int fd, int to)
{
    return is_private(to) ? fail_posix(EBUSY) : track_duplicate(fd, NEXT(dup2)(fd, to));
}

int dup3(int fd, int to, int flags)
{
    return is_private(to) ? fail_posix(EBUSY) : track_duplicate(fd, NEXT(dup3)(fd, to, flags));
}

int fcntl(int fd, int command, ...)
{
    va_list arguments;
    va_start(arguments, command);
    int result = NEXT(fcntl)(fd, command, va_arg(arguments, void *));
    va_end(arguments);
    return command == F_DUPFD || command == F_DUPFD_CLOEXEC ? track_duplicate(fd, result) : result;
}
ALIAS(fcntl64, fcntl);
