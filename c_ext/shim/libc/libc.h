/*
 * The part of libc that has to change for a program to see the run's /sys/class/infiniband* and /dev/infiniband.
 *
 * The supervisor resolves each path in that tree, writes what it names into a mirror directory, and says where. So
 * a program gets real descriptors, and only the calls that take a path need to know. The few descriptors that need more
 * carry a mark. Any other path costs a string search, and any other descriptor a load.
 */
#pragma once
#undef _FORTIFY_SOURCE /* which would define some of these functions in libc's headers */
#include <dirent.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include "next.h"
#include "shim.h"

_Noreturn void __chk_fail(void);

#pragma GCC visibility push(hidden)

_Static_assert(sizeof(long) == 8, "a function and its 64 variant are taken to be the same");

#define ALIAS(name, function) extern __typeof__(name) name __attribute__((alias(#function)))

/* The check of a fortified function. */
static inline size_t within(size_t size, size_t room)
{
    if (size > room)
        __chk_fail();
    return size;
}

/* ---- marks.c ---- */

/* hca_emu/uapi/files/mirror.py has the same numbers. A PARENT is a real directory with part of the tree below it. */
enum kind { ELSEWHERE, DIRECTORY, ATTRIBUTE, DEVICE, LINK, PARENT, PRIVATE };

struct fd_info {
    uint32_t identity; /* of the file, since the number may be closed and reused without our knowing */
    uint16_t rdev;
    uint8_t kind;
    uint8_t listed; /* how many of the tree's entries readdir has added to a PARENT */
};

#define MAX_TRACKED_FDS (1 << 20)
extern _Atomic struct fd_info fd_table[MAX_TRACKED_FDS];

static inline bool maybe_tracked(int fd)
{
    return unlikely((unsigned)fd < MAX_TRACKED_FDS && atomic_load_explicit(&fd_table[fd], memory_order_relaxed).kind);
}

struct fd_info checked_fd_info(int fd);

static inline enum kind kind_of(int fd)
{
    return maybe_tracked(fd) ? checked_fd_info(fd).kind : ELSEWHERE;
}

bool track_fd(int fd, enum kind kind, dev_t rdev);

/* ---- private.c ---- */

bool is_private(int fd);

/* ---- place.c ---- */

#define LONGEST_TREE_PATH 512

enum { FOLLOW = 1, OPENING = 2 };

/* What to give libc in place of a program's path. */
struct resolved_path {
    int dirfd;
    const char *path;
    enum kind kind;
    dev_t rdev;
    char text[LONGEST_TREE_PATH];
};

/* False and errno if the path leads into the tree and names nothing there. */
bool resolve_path(struct resolved_path *resolved, int dirfd, const char *path, unsigned how);

static inline unsigned following(int at_flags)
{
    return at_flags & AT_SYMLINK_NOFOLLOW ? 0 : FOLLOW;
}

/* The end of `real` that is its path as programs know it. */
const char *shown_path(const char *real);

/* The shown path of a descriptor, or of AT_FDCWD. `text` has room for LONGEST_TREE_PATH. NULL if there is none. */
const char *path_of(int fd, char *text);

/* The tree's entries in a PARENT, ending with NULL. NULL if `path` is no PARENT. */
struct dirent *const *entries_added_to(const char *path);

/* Whether an entry of a PARENT is the tree's to show or hide. */
bool is_rdma_name(const char *name, size_t length);

/* False if no name in `path` is one of those. */
bool has_rdma_name(const char *path);

void invalidate_cwd(void);

/* A simulation in this process has no tree. */
static inline bool under_supervisor(void)
{
    return !embedder && getenv("HCA_EMU_SOCKET");
}

/* The caller's host, or "" for the first. */
static inline const char *own_host(void)
{
    return getenv("HCA_EMU_HOST") ?: "";
}

/* ---- known.c ---- */

/* True if the supervisor need not be asked about `path`. */
bool directory_cache_find(struct resolved_path *resolved, const char *path, unsigned how);

/* The mirror has all of this directory, or of this attribute's, as it stood at that `count` of the wiring. */
void directory_cache_add(const struct resolved_path *resolved, const char *path, uint64_t count, int arena_fd);

/* ---- status.c ---- */

int real_stat(int dirfd, const char *path, struct stat *status, int flags);

/* ---- device_file.c ---- */

int open_device_file(const struct resolved_path *resolved, int flags);

/* `operation` is a method of the supervisor's DeviceFile. `size` is an ioctl's request. */
long call_device_file(int fd, const char *operation, const void *address, size_t size);

/* ---- umad.c ---- */

/* For a DEVICE. hca_emu/uapi/files/sysfs.py gives out the numbers. */
static inline bool is_umad(int fd)
{
    dev_t rdev = ((struct fd_info)fd_table[fd]).rdev;
    return major(rdev) == 231 && minor(rdev) < 64;
}

ssize_t read_umad(int fd, void *buffer, size_t size);
ssize_t write_umad(int fd, const void *buffer, size_t size);
void close_fast_path(int fd);

#pragma GCC visibility pop
