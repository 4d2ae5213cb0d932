/* Which descriptors are the tree's. A mark follows dup and fork, and goes when it is found to be out of date. */
#include "libc.h"

#include <stdarg.h>

_Atomic struct mark marks[MARKABLE_FDS];

static uint32_t identity_of(int fd)
{
    struct stat status;
    int saved = errno;
    bool is_open = !real_stat(fd, "", &status, AT_EMPTY_PATH);
    errno = saved;
    return is_open ? status.st_ino + status.st_dev * UINT32_C(2654435761) : 0;
}

struct mark checked_mark(int fd)
{
    struct mark mark = marks[fd], none = { 0 };
    if (mark.identity == identity_of(fd))
        return mark;
    atomic_compare_exchange_strong(&marks[fd], &mark, none);
    return none;
}

bool set_mark(int fd, enum kind kind, dev_t rdev)
{
    if ((unsigned)fd >= MARKABLE_FDS)
        return false;
    marks[fd] = (struct mark){ .identity = identity_of(fd), .rdev = rdev, .kind = kind };
    return true;
}

static int copy_mark(int from, int to)
{
    if (maybe_marked(from) && !is_private(from) && (unsigned)to < MARKABLE_FDS)
        marks[to] = checked_mark(from);
    return to;
}

int dup(int fd)
{
    return copy_mark(fd, NEXT(dup)(fd));
}

/* EBUSY is the kernel's answer for a number that is taken but not the program's to replace. */
static int refuse_number(void)
{
    errno = EBUSY;
    return -1;
}

int dup2(int fd, int to)
{
    return is_private(to) ? refuse_number() : copy_mark(fd, NEXT(dup2)(fd, to));
}

int dup3(int fd, int to, int flags)
{
    return is_private(to) ? refuse_number() : copy_mark(fd, NEXT(dup3)(fd, to, flags));
}

int fcntl(int fd, int command, ...)
{
    va_list arguments;
    va_start(arguments, command);
    int result = NEXT(fcntl)(fd, command, va_arg(arguments, void *));
    va_end(arguments);
    return command == F_DUPFD || command == F_DUPFD_CLOEXEC ? copy_mark(fd, result) : result;
}
ALIAS(fcntl64, fcntl);
