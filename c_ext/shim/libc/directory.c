/* Listing directories. libc's own scandir and glob would not come back through these functions. */
#include "libc.h"

#include <glob.h>

static DIR *open_listing(const struct resolved_path *resolved)
{
    int fd = NEXT(openat)(resolved->dirfd, resolved->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return NULL;
    track_fd(fd, resolved->kind, 0);
    DIR *directory = fdopendir(fd);
    if (!directory)
        close(fd);
    return directory;
}

DIR *opendir(const char *path)
{
    struct resolved_path resolved;
    if (!resolve_path(&resolved, AT_FDCWD, path, FOLLOW | OPENING))
        return NULL;
    return resolved.kind ? open_listing(&resolved) : NEXT(opendir)(resolved.path);
}

static struct dirent *next_added_entry(int fd)
{
    char text[LONGEST_TREE_PATH];
    struct dirent *const *entries = entries_added_to(path_of(fd, text) ?: "");
    struct fd_info info = fd_table[fd];
    struct dirent *entry = entries ? entries[info.listed] : NULL;
    if (entry) {
        info.listed++;
        fd_table[fd] = info;
    }
    return entry;
}

static NOINLINE struct dirent *read_tracked(DIR *directory)
{
    enum kind kind = kind_of(dirfd(directory));
    struct dirent *entry;
    do
        entry = NEXT(readdir)(directory);
    while (entry && kind == PARENT && is_rdma_name(entry->d_name, strlen(entry->d_name)));
    if (entry && kind == DIRECTORY && entry->d_type == DT_SOCK) /* what stands for a device in the mirror */
        entry->d_type = DT_CHR;
    return entry || kind != PARENT ? entry : next_added_entry(dirfd(directory));
}

struct dirent *readdir(DIR *directory)
{
    return maybe_tracked(dirfd(directory)) ? read_tracked(directory) : NEXT(readdir)(directory);
}
ALIAS(readdir64, readdir);

void rewinddir(DIR *directory)
{
    int fd = dirfd(directory);
    enum kind kind = kind_of(fd);
    struct resolved_path resolved;
    if (kind == PARENT)
        track_fd(fd, PARENT, 0);
    else if (kind == DIRECTORY)
        resolve_path(&resolved, fd, ".", OPENING);
    NEXT(rewinddir)(directory);
}

typedef int entry_filter(const struct dirent *);
typedef int entry_order(const struct dirent **, const struct dirent **);

static int collect(DIR *directory, struct dirent ***result, entry_filter *filter)
{
    struct dirent **list = NULL, *entry;
    int count = 0;
    while ((entry = readdir(directory))) {
        if (filter && !filter(entry))
            continue;
        struct dirent **longer = reallocarray(list, count + 1, sizeof *list);
        list = longer ?: list;
        if (!longer || !(list[count] = malloc(entry->d_reclen))) {
            while (count)
                free(list[--count]);
            free(list);
            return -1;
        }
        memcpy(list[count++], entry, entry->d_reclen);
    }
    *result = list;
    return count;
}

static int in_order(const void *left, const void *right, void *order)
{
    return ((entry_order *)order)((const struct dirent **)left, (const struct dirent **)right);
}

int scandirat(int dirfd, const char *path, struct dirent ***list, entry_filter *filter, entry_order *order)
{
    struct resolved_path resolved;
    if (!resolve_path(&resolved, dirfd, path, FOLLOW | OPENING))
        return -1;
    if (!resolved.kind)
        return NEXT(scandirat)(resolved.dirfd, resolved.path, list, filter, order);
    DIR *directory = open_listing(&resolved);
    if (!directory)
        return -1;
    int count = collect(directory, list, filter);
    closedir(directory);
    if (count > 0 && order)
        qsort_r(*list, count, sizeof **list, in_order, order);
    return count;
}
ALIAS(scandirat64, scandirat);

int scandir(const char *path, struct dirent ***list, entry_filter *filter, entry_order *order)
{
    return scandirat(AT_FDCWD, path, list, filter, order);
}
ALIAS(scandir64, scandir);

/* Wildcards can lead anywhere, so every pattern is matched through the functions above. */
int glob(const char *pattern, int flags, int (*on_error)(const char *, int), glob_t *found)
{
    if (flags & GLOB_ALTDIRFUNC)
        return NEXT(glob)(pattern, flags, on_error, found);
    found->gl_opendir = (void *)opendir;
    found->gl_readdir = (void *)readdir;
    found->gl_closedir = (void *)closedir;
    found->gl_stat = stat;
    found->gl_lstat = lstat;
    int result = NEXT(glob)(pattern, flags | GLOB_ALTDIRFUNC, on_error, found);
    found->gl_flags &= ~GLOB_ALTDIRFUNC;
    return result;
}
ALIAS(glob64, glob);
