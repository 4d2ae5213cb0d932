/* Links and the working directory. A program is never told of the mirror. */
#include "libc.h"

#include <limits.h>

static char *show(char *path)
{
    const char *shown = path ? shown_path(path) : NULL;
    return shown == path ? path : memmove(path, shown, strlen(shown) + 1);
}

ssize_t readlinkat(int dirfd, const char *path, char *target, size_t size)
{
    struct resolved_path resolved;
    return resolve_path(&resolved, dirfd, path, 0) ? NEXT(readlinkat)(resolved.dirfd, resolved.path, target, size) : -1;
}

ssize_t readlink(const char *path, char *target, size_t size)
{
    return readlinkat(AT_FDCWD, path, target, size);
}

char *canonicalize_file_name(const char *path)
{
    struct resolved_path resolved;
    return resolve_path(&resolved, AT_FDCWD, path, FOLLOW) ? show(NEXT(canonicalize_file_name)(resolved.path)) : NULL;
}

char *realpath(const char *path, char *buffer)
{
    if (!buffer) /* the next realpath may be the old version, which cannot allocate */
        return canonicalize_file_name(path);
    struct resolved_path resolved;
    return resolve_path(&resolved, AT_FDCWD, path, FOLLOW) ? show(NEXT(realpath)(resolved.path, buffer)) : NULL;
}

int chdir(const char *path)
{
    struct resolved_path resolved;
    int result = resolve_path(&resolved, AT_FDCWD, path, FOLLOW) ? NEXT(chdir)(resolved.path) : -1;
    invalidate_cwd();
    return result;
}

int fchdir(int fd)
{
    int result = NEXT(fchdir)(fd);
    invalidate_cwd();
    return result;
}

char *getcwd(char *path, size_t size)
{
    char *real = NEXT(getcwd)(path, size), text[LONGEST_TREE_PATH];
    if (real || errno != ERANGE)
        return show(real);
    const char *shown = path_of(AT_FDCWD, text); /* which may fit where the mirror's does not */
    if (!shown || strlen(shown) >= size)
        return fail_null(ERANGE);
    return path || (path = malloc(size)) ? strcpy(path, shown) : NULL;
}

char *get_current_dir_name(void)
{
    return show(NEXT(get_current_dir_name)());
}

/* The fortified forms, which are told how much room there really is. */

ssize_t __readlinkat_chk(int dirfd, const char *path, char *target, size_t size, size_t room)
{
    return readlinkat(dirfd, path, target, within(size, room));
}

ssize_t __readlink_chk(const char *path, char *target, size_t size, size_t room)
{
    return readlink(path, target, within(size, room));
}

char *__realpath_chk(const char *path, char *buffer, size_t room)
{
    within(PATH_MAX, room);
    return realpath(path, buffer);
}

char *__getcwd_chk(char *path, size_t size, size_t room)
{
    return getcwd(path, within(size, room));
}
