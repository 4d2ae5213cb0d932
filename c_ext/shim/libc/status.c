/* What a file is: the stat family, access and extended attributes. */
#include "libc.h"

#include <sys/statfs.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/xattr.h>

#define DEVICE_MODE (S_IFCHR | 0666)

/* Before glibc 2.33 there was no fstatat to call. */
int real_stat(int dirfd, const char *path, struct stat *status, int flags)
{
    return syscall(SYS_newfstatat, dirfd, path, status, flags);
}

static bool locate_at(struct place *place, int dirfd, const char *path, int flags)
{
    if (!locate(place, dirfd, path, following(flags)))
        return false;
    if (flags & AT_EMPTY_PATH && maybe_marked(dirfd) && (!place->path || !*place->path)) {
        struct mark mark = checked_mark(dirfd);
        place->kind = mark.kind;
        place->rdev = mark.rdev;
    }
    return true;
}

int fstatat(int dirfd, const char *path, struct stat *status, int flags)
{
    struct place place;
    if (!locate_at(&place, dirfd, path, flags) || real_stat(place.dirfd, place.path, status, flags))
        return -1;
    if (place.kind == DEVICE) {
        status->st_mode = DEVICE_MODE;
        status->st_rdev = place.rdev;
    }
    return 0;
}
ALIAS(fstatat64, fstatat);

int stat(const char *path, struct stat *status)
{
    return fstatat(AT_FDCWD, path, status, 0);
}
ALIAS(stat64, stat);

int lstat(const char *path, struct stat *status)
{
    return fstatat(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}
ALIAS(lstat64, lstat);

int fstat(int fd, struct stat *status)
{
    return maybe_marked(fd) ? fstatat(fd, "", status, AT_EMPTY_PATH) : syscall(SYS_fstat, fd, status);
}
ALIAS(fstat64, fstat);

/* What programs call that were built before glibc 2.33, as most wheels are. */
#define WITH_VERSION(name, call, ...)                                                                                  \
    int name(int version __attribute__((unused)), __VA_ARGS__)                                                         \
    {                                                                                                                  \
        return call;                                                                                                   \
    }                                                                                                                  \
    int name##64(int, __VA_ARGS__) __attribute__((alias(#name)))

WITH_VERSION(__xstat, stat(path, status), const char *path, struct stat *status);
WITH_VERSION(__lxstat, lstat(path, status), const char *path, struct stat *status);
WITH_VERSION(__fxstat, fstat(fd, status), int fd, struct stat *status);
WITH_VERSION(__fxstatat, fstatat(fd, path, status, flags), int fd, const char *path, struct stat *status, int flags);

int statx(int dirfd, const char *path, int flags, unsigned mask, struct statx *status)
{
    struct place place;
    if (!locate_at(&place, dirfd, path, flags) || NEXT(statx)(place.dirfd, place.path, flags, mask, status))
        return -1;
    if (place.kind == DEVICE) {
        status->stx_mode = DEVICE_MODE;
        status->stx_rdev_major = major(place.rdev);
        status->stx_rdev_minor = minor(place.rdev);
    }
    return 0;
}

int faccessat(int dirfd, const char *path, int mode, int flags)
{
    struct place place;
    return locate(&place, dirfd, path, following(flags)) ? NEXT(faccessat)(place.dirfd, place.path, mode, flags) : -1;
}

/* A function that needs only its first argument changed. */
#define REDIRECT(type, name, how, arguments, ...)                                                                      \
    type name(const char *path, __VA_ARGS__)                                                                           \
    {                                                                                                                  \
        struct place place;                                                                                            \
        if (!locate(&place, AT_FDCWD, path, how))                                                                      \
            return -1;                                                                                                 \
        path = place.path;                                                                                             \
        return NEXT(name) arguments;                                                                                   \
    }

REDIRECT(int, access, FOLLOW, (path, mode), int mode)
REDIRECT(int, euidaccess, FOLLOW, (path, mode), int mode)
REDIRECT(int, statfs, FOLLOW, (path, status), struct statfs *status)
REDIRECT(int, statvfs, FOLLOW, (path, status), struct statvfs *status)
REDIRECT(ssize_t, getxattr, FOLLOW, (path, name, value, size), const char *name, void *value, size_t size)
REDIRECT(ssize_t, lgetxattr, 0, (path, name, value, size), const char *name, void *value, size_t size)
REDIRECT(ssize_t, listxattr, FOLLOW, (path, names, size), char *names, size_t size)
REDIRECT(ssize_t, llistxattr, 0, (path, names, size), char *names, size_t size)
ALIAS(eaccess, euidaccess);
ALIAS(statfs64, statfs);
ALIAS(statvfs64, statvfs);
