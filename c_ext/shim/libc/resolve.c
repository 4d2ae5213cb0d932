/* Resolving a program's path: is it in the tree, and if so, which file in the mirror stands for it? */
#include "libc.h"

/* A path in the mirror is a temporary directory, this, a host's name, and then the path that programs are shown. */
#define MIRROR "/hca-emu-tree/"

#define ENTRY(name) (&(struct dirent){ .d_ino = 1, .d_reclen = sizeof(struct dirent), .d_name = name })
#define CLASSES ENTRY("infiniband"), ENTRY("infiniband_mad"), ENTRY("infiniband_verbs")

static const struct {
    const char *path;
    struct dirent *entries[4];
} parents[] = {
    { "/dev", { ENTRY("infiniband") } },
    { "/sys", { NULL } },
    { "/sys/class", { CLASSES } },
    { "/sys/class/misc", { ENTRY("rdma_cm") } },
    { "/sys/devices", { NULL } },
    { "/sys/devices/virtual", { CLASSES } },
    { "/sys/devices/virtual/misc", { ENTRY("rdma_cm") } },
};

/*
 * Whether a relative path can reach the tree without naming it: NEAR in the tree or in a PARENT. NEAR is never reset,
 * because a vfork child shares this variable but not its parent's working directory.
 */
static _Atomic enum { UNKNOWN, FAR, NEAR } cwd;

static bool begins(const char *text, const char *prefix)
{
    return !strncmp(text, prefix, strlen(prefix));
}

struct dirent *const *entries_added_to(const char *path)
{
    for (size_t i = 0; i < COUNT_OF(parents); i++)
        if (!strcmp(path, parents[i].path))
            return parents[i].entries;
    return NULL;
}

bool is_rdma_name(const char *name, size_t length)
{
    return begins(name, "infiniband") || (length == strlen("rdma_cm") && begins(name, "rdma_cm"));
}

bool has_rdma_name(const char *path)
{
    return strstr(path, "infiniband") || strstr(path, "rdma_cm");
}

/* The mirror's copies of the parents are ordinary directories, to whoever walks the temporary directory. */
const char *shown_path(const char *real)
{
    const char *mirror = strstr(real, MIRROR), *shown = mirror ? strchr(mirror + strlen(MIRROR), '/') : NULL;
    return shown && has_rdma_name(shown) ? shown : real;
}

/* The supervisor makes the mirror, beside its socket, when a path in the tree is first looked up. */
bool mirror_may_exist(void)
{
    const char *socket_path = getenv("HCA_EMU_SOCKET");
    char path[LONGEST_TREE_PATH];
    snprintf(path, sizeof path, "%.*s" MIRROR, (int)(basename(socket_path) - socket_path), socket_path);
    return !syscall(SYS_faccessat, AT_FDCWD, path, F_OK) || errno != ENOENT;
}

const char *path_of(int fd, char *text)
{
    if (fd == AT_FDCWD)
        return syscall(SYS_getcwd, text, LONGEST_TREE_PATH) > 0 ? shown_path(text) : NULL;
    char link[40];
    snprintf(link, sizeof link, "/proc/thread-self/fd/%d", fd);
    ssize_t length = NEXT(readlinkat)(AT_FDCWD, link, text, LONGEST_TREE_PATH);
    if (length <= 0 || length == LONGEST_TREE_PATH)
        return NULL;
    text[length] = '\0';
    char *deleted = strstr(text, " (deleted)");
    if (deleted)
        *deleted = '\0';
    return shown_path(text);
}

void invalidate_cwd(void)
{
    if (cwd == FAR)
        cwd = UNKNOWN;
}

static bool cwd_is_near(char *scratch)
{
    if (cwd == UNKNOWN) {
        PRESERVE_ERRNO;
        const char *path = path_of(AT_FDCWD, scratch);
        cwd = path && (path != scratch || entries_added_to(path)) ? NEAR : FAR;
    }
    return cwd == NEAR;
}

static bool may_matter(struct resolved_path *resolved, unsigned how)
{
    const char *path = resolved->path;
    __asm__("" : "+r"(path)); /* libc's headers promise that it is not NULL, but Rust probes statx so */
    if (!path || !*path)
        return false;
    if (has_rdma_name(path))
        return true;
    if (*path == '/')
        return how & OPENING && (begins(path, "/sys") || begins(path, "/dev"));
    return resolved->dirfd == AT_FDCWD ? cwd_is_near(resolved->text) : maybe_tracked(resolved->dirfd);
}

static bool make_absolute(struct resolved_path *resolved, char *absolute)
{
    const char *base = *resolved->path == '/' ? "" : path_of(resolved->dirfd, resolved->text);
    if (!base || strlen(base) + 1 + strlen(resolved->path) >= LONGEST_TREE_PATH)
        return false;
    stpcpy(stpcpy(stpcpy(absolute, base), "/"), resolved->path);
    return true;
}

/*
 * Remove `.`, `..` and repeated slashes from an absolute path. True if it enters the tree: the rest is left as it was,
 * since only the supervisor knows the tree's symbolic links.
 */
static bool normalize(char *path)
{
    char *end = path;
    for (const char *name = path; *(name += strspn(name, "/"));) {
        size_t length = strcspn(name, "/");
        *end = '\0';
        /* Under /sys, a real device's directory is reached by way of its bus too. */
        if (is_rdma_name(name, length) && (entries_added_to(path) || (*name == 'i' && begins(path, "/sys/")))) {
            *end = '/';
            memmove(end + 1, name, strlen(name) + 1);
            return true;
        }
        if (length == 2 && begins(name, "..")) {
            end = strrchr(path, '/') ?: path;
        } else if (length != 1 || *name != '.') {
            *end++ = '/';
            memmove(end, name, length);
            end += length;
        }
        name += length;
        name += *name == '/'; /* which may be about to be overwritten */
    }
    *end = '\0';
    return false;
}

static NOINLINE int ask_supervisor(struct resolved_path *resolved, const char *path, unsigned how)
{
    struct path_reply reply;
    if (ASK(look_up, &reply, .host = own_host(), .body = path, .follow = how & FOLLOW, .opening = how & OPENING))
        return errno;
    resolved->dirfd = AT_FDCWD;
    resolved->path = strcpy(resolved->text, reply.path);
    resolved->kind = entries_added_to(resolved->path) ? PARENT : (enum kind)reply.kind;
    resolved->rdev = reply.rdev;
    if (reply.fds[0] >= 0) {
        directory_cache_add(resolved, path, reply.route_generation, reply.fds[0]);
        NEXT(close)(reply.fds[0]);
    }
    return 0;
}

static NOINLINE bool look_up(struct resolved_path *resolved, unsigned how)
{
    char path[LONGEST_TREE_PATH];
    int saved = errno, err = 0;
    if (under_supervisor() && make_absolute(resolved, path)) {
        if (normalize(path))
            err = directory_cache_find(resolved, path, how) ? 0 : ask_supervisor(resolved, path, how);
        else if (entries_added_to(path))
            resolved->kind = PARENT;
    }
    errno = err ?: saved;
    return !err;
}

bool resolve_path(struct resolved_path *resolved, int dirfd, const char *path, unsigned how)
{
    resolved->dirfd = dirfd;
    resolved->path = path;
    resolved->kind = ELSEWHERE;
    resolved->rdev = 0;
    return !may_matter(resolved, how) || look_up(resolved, how);
}
