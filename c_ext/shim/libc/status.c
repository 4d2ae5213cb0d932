/* What a file is: the stat family, access and extended attributes. */
#include "libc.h"

#include <sys/statfs.h>
#include <sys/statvfs.h>
#include <sys/xattr.h>

#define DEVICE_MODE (S_IFCHR | 0666)

/* Before glibc 2.33 there was no fstatat to call. */
int real_stat(int dirfd, const char *path, struct stat *status, int flags)
{
    return syscall(SYS_newfstatat, dirfd, path, status, flags);
}

static bool resolve_at(struct resolved_path *resolved, int dirfd, const char *path, int flags)
{
    if (!resolve_path(resolved, dirfd, path, following(flags)))
        return false;
    if (flags & AT_EMPTY_PATH && maybe_tracked(dirfd) && (!resolved->path || !*resolved->path)) {
        struct fd_info info = checked_fd_info(dirfd);
        resolved->kind = info.kind;
        resolved->rdev = info.rdev;
    }
    return true;
}

int fstatat(int dirfd, const char *path, struct stat *status, int flags)
{
    struct resolved_path resolved;
    if (!resolve_at(&resolved, dirfd, path, flags) || real_stat(resolved.dirfd, resolved.path, status, flags))
        return -1;
    if (resolved.kind == DEVICE) {
        status->st_mode = DEVICE_MODE;
        status->st_rdev = resolved.rdev;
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
    return maybe_tracked(fd) ? fstatat(fd, "", status, AT_EMPTY_PATH) : syscall(SYS_fstat, fd, status);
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
    struct resolved_path resolved;
    if (!resolve_at(&resolved, dirfd, path, flags) || NEXT(statx)(resolved.dirfd, resolved.path, flags, mask, status))
        return -1;
    if (resolved.kind == DEVICE) {
        status->stx_mode = DEVICE_MODE;
        status->stx_rdev_major = major(resolved.rdev);
        status->stx_rdev_minor = minor(resolved.rdev);
    }
    return 0;
}

int faccessat(int dirfd, const char *path, int mode, int flags)
{
    struct resolved_path resolved;
    return resolve_path(&resolved, dirfd, path, following(flags))
               ? NEXT(faccessat)(resolved.dirfd, resolved.path, mode, flags)
               : -1;
}

/* A function that needs only its first argument changed. */
#define REDIRECT(type, name, how, arguments, ...)                                                                      \
    type name(const char *path, __VA_ARGS__)                                                                           \
    {                                                                                                                  \
        struct resolved_path resolved;                                                                                 \
        if (!resolve_path(&resolved, AT_FDCWD, path, how))                                                             \
            return -1;                                                                                                 \
        path = resolved.path;                                                                                          \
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
