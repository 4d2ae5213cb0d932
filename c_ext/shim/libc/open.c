/* open and fopen. */
#include "libc.h"

#include <stdarg.h>

int __openat_2(int dirfd, const char *path, int flags);

static bool takes_mode(int flags)
{
    return flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE;
}

static bool locate_to_open(struct place *place, int dirfd, const char *path, int flags)
{
    if (!locate(place, dirfd, path, OPENING | (flags & O_NOFOLLOW ? 0 : FOLLOW)))
        return false;
    /* Not even root may write to sysfs' read-only files. */
    if (place->kind == ATTRIBUTE && ((flags & O_ACCMODE) != O_RDONLY || flags & O_TRUNC))
        return !fail(EACCES);
    return true;
}

static int open_path(int dirfd, const char *path, int flags, mode_t mode)
{
    struct place place;
    if (!locate_to_open(&place, dirfd, path, flags))
        return -1;
    if (place.kind == DEVICE && !(flags & (O_PATH | O_DIRECTORY | O_EXCL)))
        return open_device_file(&place, flags);
    int fd = NEXT(openat)(place.dirfd, place.path, flags, mode);
    if (place.kind)
        set_mark(fd, place.kind, place.rdev);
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

static FILE *marked(FILE *stream, const struct place *place)
{
    if (stream && place->kind)
        set_mark(fileno(stream), place->kind, place->rdev);
    return stream;
}

FILE *fopen(const char *path, const char *mode)
{
    struct place place;
    if (!locate_to_open(&place, AT_FDCWD, path, flags_of(mode)))
        return NULL;
    if (place.kind != DEVICE)
        return marked(NEXT(fopen)(place.path, mode), &place);
    int fd = open_device_file(&place, flags_of(mode));
    FILE *stream = fd < 0 ? NULL : fdopen(fd, mode);
    if (fd >= 0 && !stream)
        close(fd);
    return stream;
}
ALIAS(fopen64, fopen);

FILE *freopen(const char *path, const char *mode, FILE *stream)
{
    struct place place;
    if (!locate_to_open(&place, AT_FDCWD, path, flags_of(mode)))
        return NULL;
    return marked(NEXT(freopen)(place.path, mode, stream), &place);
}
ALIAS(freopen64, freopen);
