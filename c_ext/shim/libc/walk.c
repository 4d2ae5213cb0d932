/*
 * nftw and ftw. libc's own do not come back through opendir and stat, and take no substitutes as glob does. So a walk
 * that starts in the tree, or in a directory above it, is done here.
 */
#include "libc.h"

#include <dlfcn.h>
#include <ftw.h>
#include <limits.h>
#include <search.h>

struct walk {
    __nftw_func_t visit;
    __ftw_func_t visit_as_ftw;
    int flags;
    int start;  /* the working directory, to which `path` may be relative */
    void *seen; /* a search tree of directories, since links make cycles */
    char path[PATH_MAX + NAME_MAX + 1];
};

static int by_identity(const void *left, const void *right)
{
    const struct stat *a = left, *b = right;
    return memcmp(&a->st_ino, &b->st_ino, sizeof a->st_ino) ?: memcmp(&a->st_dev, &b->st_dev, sizeof a->st_dev);
}

static int report(struct walk *walk, const struct stat *status, int type, struct FTW at)
{
    if (walk->flags & FTW_CHDIR) {
        char *parent = strndup(walk->path, at.base);
        bool has_moved = parent && !fchdir(walk->start) && (!at.base || !chdir(parent));
        free(parent);
        if (!has_moved)
            return -1;
    }
    return walk->visit ? walk->visit(walk->path, status, type, &at)
                       : walk->visit_as_ftw(walk->path, status, type == FTW_SLN ? FTW_NS : type);
}

/* Turns `action` into "go on", where the flags make it one. */
static int unless(const struct walk *walk, int action, int result)
{
    return walk->flags & FTW_ACTIONRETVAL && result == action ? 0 : result;
}

static int is_child(const struct dirent *entry)
{
    return strcmp(entry->d_name, ".") && strcmp(entry->d_name, "..");
}

static int walk_entry(struct walk *walk, struct FTW at, dev_t device);

static int walk_directory(struct walk *walk, const struct stat *status, struct FTW at, dev_t device)
{
    if (!(walk->flags & FTW_PHYS)) {
        if (tfind(status, &walk->seen, by_identity))
            return 0;
        struct stat *copy = malloc(sizeof *copy);
        if (!copy || !tsearch(memcpy(copy, status, sizeof *copy), &walk->seen, by_identity)) {
            free(copy);
            return -1;
        }
    }
    struct dirent **entries;
    int count = scandirat(walk->start, walk->path, &entries, is_child, NULL), length = (int)strlen(walk->path);
    if (count < 0)
        return errno == EACCES ? report(walk, status, FTW_DNR, at) : -1;
    int result = walk->flags & FTW_DEPTH ? 0 : report(walk, status, FTW_D, at);
    bool is_entered = !result;
    for (int i = 0; i < count; free(entries[i++])) {
        if (result)
            continue;
        stpcpy(stpcpy(walk->path + length, "/"), entries[i]->d_name); /* scandirat refuses PATH_MAX or more */
        result = unless(walk, FTW_SKIP_SUBTREE, walk_entry(walk, (struct FTW){ length + 1, at.level + 1 }, device));
    }
    free(entries);
    walk->path[length] = '\0';
    if (is_entered)
        result = unless(walk, FTW_SKIP_SIBLINGS, result);
    return !result && walk->flags & FTW_DEPTH ? report(walk, status, FTW_DP, at) : result;
}

static int walk_entry(struct walk *walk, struct FTW at, dev_t device)
{
    struct stat status = { 0 };
    if (fstatat(walk->start, walk->path, &status, walk->flags & FTW_PHYS ? AT_SYMLINK_NOFOLLOW : 0)) {
        if (errno != ENOENT && errno != EACCES)
            return -1;
        bool dangles = !fstatat(walk->start, walk->path, &status, AT_SYMLINK_NOFOLLOW) && S_ISLNK(status.st_mode);
        return report(walk, &status, dangles ? FTW_SLN : FTW_NS, at);
    }
    if (!at.level)
        device = status.st_dev;
    if (walk->flags & FTW_MOUNT && status.st_dev != device && !has_rdma_name(walk->path)) /* the mirror is no mount */
        return 0;
    return S_ISDIR(status.st_mode) ? walk_directory(walk, &status, at, device)
                                   : report(walk, &status, S_ISLNK(status.st_mode) ? FTW_SL : FTW_F, at);
}

static int walk_from(const char *path, __nftw_func_t visit, __ftw_func_t visit_as_ftw, int flags)
{
    struct walk *walk = malloc(sizeof *walk);
    if (!walk)
        return -1;
    *walk = (struct walk){ .visit = visit, .visit_as_ftw = visit_as_ftw, .flags = flags, .start = AT_FDCWD };
    for (char *end = stpcpy(walk->path, path); end[-1] == '/';) /* resolve_path took it, so it fits and is not "/" */
        *--end = '\0';
    const char *slash = strrchr(walk->path, '/');
    int result = -1;
    if (!(flags & FTW_CHDIR) || (walk->start = open(".", O_PATH | O_CLOEXEC)) >= 0)
        result = walk_entry(walk, (struct FTW){ .base = slash ? (int)(slash + 1 - walk->path) : 0 }, 0);
    result = unless(walk, FTW_SKIP_SUBTREE, unless(walk, FTW_SKIP_SIBLINGS, result));
    PRESERVE_ERRNO;
    if (walk->start >= 0) {
        result = fchdir(walk->start) ?: result;
        close(walk->start);
    }
    tdestroy(walk->seen, free);
    free(walk);
    return result;
}

int nftw(const char *path, __nftw_func_t visit, int descriptors, int flags)
{
    struct resolved_path resolved;
    if (!resolve_path(&resolved, AT_FDCWD, path, OPENING))
        return -1;
    if (resolved.kind)
        return walk_from(path, visit, NULL, flags);
    /* Before glibc 2.36, dlsym finds x86-64's old version, which ignores FTW_ACTIONRETVAL. */
    __typeof__(nftw) *next = dlvsym(RTLD_NEXT, "nftw", "GLIBC_2.3.3");
    dlerror();
    return (next ?: NEXT(nftw))(path, visit, descriptors, flags);
}
ALIAS(nftw64, nftw);

int ftw(const char *path, __ftw_func_t visit, int descriptors)
{
    struct resolved_path resolved;
    if (!resolve_path(&resolved, AT_FDCWD, path, OPENING))
        return -1;
    return resolved.kind ? walk_from(path, NULL, visit, 0) : NEXT(ftw)(path, visit, descriptors);
}
ALIAS(ftw64, ftw);
