/* open and fopen. */
#include "libc.h"

#include <stdarg.h>

int __openat_2(int dirfd, const char *path, int flags);

static bool takes_mode(int flags)
{
    return flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE;
}

static bool resolve_to_open(struct resolved_path *resolved, int dirfd, const char *path, int flags)
{
    if (!resolve_path(resolved, dirfd, path, OPENING | (flags & O_NOFOLLOW ? 0 : FOLLOW)))
        return false;
    /* Not even root may write to sysfs' read-only files. */
    if (resolved->kind == ATTRIBUTE && ((flags & O_ACCMODE) != O_RDONLY || flags & O_TRUNC))
        return !fail(EACCES);
    return true;
}

static int open_path(int dirfd, const char *path, int flags, mode_t mode)
{
    struct resolved_path resolved;
    if (!resolve_to_open(&resolved, dirfd, path, flags))
        return -1;
    if (resolved.kind == DEVICE && !(flags & (O_PATH | O_DIRECTORY | O_EXCL)))
        return open_device_file(&resolved, flags);
    int fd = NEXT(openat)(resolved.dirfd, resolved.path, flags, mode);
    if (resolved.kind)
        track_fd(fd, resolved.kind, resolved.rdev);
    return fd;
}

#define MODE_AFTER(flags)                                                                                              \
    ({                                                                                                                 \
        va_list arguments;                                                                                             \
        va_start(arguments, flags);                                                                                    \
        mode_t mode = takes_mode(flags) ? va_arg(arguments, mode_t) : 0;                                               \
        va_end(arguments);                                                                                             \
        mode;                                                                                                          \
    })

int open(const char *path, int flags, ...)
{
    return open_path(AT_FDCWD, path, flags, MODE_AFTER(flags));
}
ALIAS(open64, open);

int openat(int dirfd, const char *path, int flags, ...)
{
    return open_path(dirfd, path, flags, MODE_AFTER(flags));
}
ALIAS(openat64, openat);

/* The fortified forms, which end a program that should have given a mode. */

int __openat_2(int dirfd, const char *path, int flags)
{
    return takes_mode(flags) ? NEXT(__openat_2)(dirfd, path, flags) : open_path(dirfd, path, flags, 0);
}
__typeof__(__openat_2) __openat64_2;
ALIAS(__openat64_2, __openat_2);

int __open_2(const char *path, int flags)
{
    return __openat_2(AT_FDCWD, path, flags);
}
__typeof__(__open_2) __open64_2;
ALIAS(__open64_2, __open_2);

static int flags_of(const char *mode)
{
    return (*mode == 'r' && !strchr(mode, '+') ? O_RDONLY : O_RDWR) | (strchr(mode, 'e') ? O_CLOEXEC : 0);
}

static FILE *tracked(FILE *stream, const struct resolved_path *resolved)
{
    if (stream && resolved->kind)
        track_fd(fileno(stream), resolved->kind, resolved->rdev);
    return stream;
}

FILE *fopen(const char *path, const char *mode)
{
    struct resolved_path resolved;
    if (!resolve_to_open(&resolved, AT_FDCWD, path, flags_of(mode)))
        return NULL;
    if (resolved.kind != DEVICE)
        return tracked(NEXT(fopen)(resolved.path, mode), &resolved);
    int fd = open_device_file(&resolved, flags_of(mode));
    FILE *stream = fd < 0 ? NULL : fdopen(fd, mode);
    if (fd >= 0 && !stream)
        close(fd);
    return stream;
}
ALIAS(fopen64, fopen);

FILE *freopen(const char *path, const char *mode, FILE *stream)
{
    struct resolved_path resolved;
    if (!resolve_to_open(&resolved, AT_FDCWD, path, flags_of(mode)))
        return NULL;
    return tracked(NEXT(freopen)(resolved.path, mode, stream), &resolved);
}
ALIAS(freopen64, freopen);
