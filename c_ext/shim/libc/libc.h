/*
 * The libc functions that we interpose so that a program sees the emulated /sys/class/infiniband* and /dev/infiniband.
 * Those paths together are called the tree.
 *
 * The supervisor resolves each path in the tree, writes the file into a temporary directory called the mirror, and
 * replies with its real path. So a program gets real descriptors, and for the most part only the calls that take a path
 * need to change. The few descriptors that need more are tracked in fd_table. Any other path costs a string search, and
 * any other descriptor one load.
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

/* The bounds check of _FORTIFY_SOURCE's __*_chk functions. */
static inline size_t within(size_t size, size_t room)
{
    if (size > room)
        __chk_fail();
    return size;
}

/* ---- fd_table.c ---- */

/* What a path or a descriptor names. */
enum kind {
    ELSEWHERE = HCA_PATH_ELSEWHERE, /* outside the tree */
    DIRECTORY = HCA_PATH_DIRECTORY,
    ATTRIBUTE = HCA_PATH_ATTRIBUTE, /* a sysfs file */
    DEVICE = HCA_PATH_DEVICE,
    LINK = HCA_PATH_LINK,
    PARENT,  /* a real directory, such as /sys/class, with part of the tree below it */
    PRIVATE, /* a descriptor of the shim's own */
};

struct fd_info {
    uint32_t identity; /* a hash of its inode, since the number may be closed and reused without our knowing */
    uint16_t rdev;
    uint8_t kind;
    uint8_t listed; /* how many of the tree's entries readdir has added to a PARENT */
};

#define MAX_TRACKED_FDS (1 << 20)
extern _Atomic struct fd_info fd_table[MAX_TRACKED_FDS];

static inline struct fd_info unchecked_fd_info(int fd)
{
    return atomic_load_explicit(&fd_table[fd], memory_order_relaxed);
}

static inline bool maybe_tracked(int fd)
{
    return unlikely((unsigned)fd < MAX_TRACKED_FDS && unchecked_fd_info(fd).kind);
}

/* The entry, after checking that the number still names the same file. */
struct fd_info checked_fd_info(int fd);

static inline enum kind kind_of(int fd)
{
    return maybe_tracked(fd) ? checked_fd_info(fd).kind : ELSEWHERE;
}

bool track_fd(int fd, enum kind kind, dev_t rdev);

/* ---- private_fds.c ---- */

bool is_private(int fd);

/* ---- resolve.c ---- */

#define LONGEST_TREE_PATH HCA_MAX_TREE_PATH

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

/* The path that programs are shown: `real` without the mirror's prefix, if it has one. */
const char *shown_path(const char *real);

/* The shown path of a descriptor, or of AT_FDCWD. `text` has room for LONGEST_TREE_PATH. NULL if there is none. */
const char *path_of(int fd, char *text);

/* The tree's entries in a PARENT, ending with NULL. NULL if `path` is no PARENT. */
struct dirent *const *entries_added_to(const char *path);

/* Whether an entry of a PARENT has a name that RDMA uses. The tree's entries replace the machine's own. */
bool is_rdma_name(const char *name, size_t length);

/* A quick test: false if no component of `path` is such a name. */
bool has_rdma_name(const char *path);

void invalidate_cwd(void);
/* Under a supervisor: false if no process of the run has used the tree. */
bool mirror_may_exist(void);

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

/* ---- directory_cache.c ---- */

/* True if the supervisor need not be asked about `path`. */
bool directory_cache_find(struct resolved_path *resolved, const char *path, unsigned how);

/* Cache a directory, or an attribute's directory, which the mirror holds complete as of route generation `count`. */
void directory_cache_add(const struct resolved_path *resolved, const char *path, uint64_t count, int arena_fd);

/* ---- status.c ---- */

int real_stat(int dirfd, const char *path, struct stat *status, int flags);

/* ---- device_file.c ---- */

int open_device_file(const struct resolved_path *resolved, int flags);

/* `operation` is a method of the supervisor's DeviceFile. `size` is an ioctl's request. */
long call_device_file(int fd, enum hca_file_op operation, const void *address, size_t size);

/* ---- umad.c ---- */

/* For a DEVICE. hca_emu/uapi/files/sysfs.py gives out the numbers. */
static inline bool is_umad(int fd)
{
    dev_t rdev = unchecked_fd_info(fd).rdev;
    return major(rdev) == 231 && minor(rdev) < 64;
}

ssize_t read_umad(int fd, void *buffer, size_t size);
ssize_t write_umad(int fd, const void *buffer, size_t size);
void close_fast_path(int fd);

#pragma GCC visibility pop
