/*
 * A cache of the directories that are complete and current in the mirror. libibumad reads every attribute of every port
 * several times over, and would otherwise ask the supervisor about each.
 *
 * An entry is valid while the fabric's route generation, a counter in shared memory, keeps the value that came with it.
 * This may run in a signal handler, so a caller that finds the cache busy does without.
 */
#include "libc.h"

struct cached_directory {
    uint64_t generation;
    char host[64];
    char asked[LONGEST_TREE_PATH];
    char real[LONGEST_TREE_PATH];
};

static atomic_flag is_busy = ATOMIC_FLAG_INIT;
static struct cached_directory directories[16];
static unsigned added;
static const uint64_t *generation;
static char run[128]; /* the socket of the run that `generation` belongs to */

static bool is_same_run(void)
{
    return generation && !strcmp(run, getenv("HCA_EMU_SOCKET") ?: "");
}

static bool equals_prefix(const char *text, const char *path, size_t length)
{
    return !strncmp(text, path, length) && !text[length];
}

/* Copies the real path of the first `length` bytes of `path`. */
static bool find(const char *path, size_t length, char *real)
{
    uint64_t now = __atomic_load_n(generation, __ATOMIC_ACQUIRE);
    for (struct cached_directory *cached = directories; cached < directories + COUNT_OF(directories); cached++) {
        if (cached->generation == now &&
            (equals_prefix(cached->asked, path, length) || equals_prefix(shown_path(cached->real), path, length)) &&
            !strcmp(cached->host, own_host()))
            return strcpy(real, cached->real);
    }
    return false;
}

static enum kind find_kind(const char *path, unsigned how, char *real)
{
    const char *name = strrchr(path, '/');
    struct stat status;
    if (how & FOLLOW && find(path, strlen(path), real))
        return DIRECTORY;
    if (!find(path, name - path, real) || strlen(real) + strlen(name) >= LONGEST_TREE_PATH)
        return ELSEWHERE;
    bool is_file = !real_stat(AT_FDCWD, strcat(real, name), &status, AT_SYMLINK_NOFOLLOW) && S_ISREG(status.st_mode);
    return is_file ? ATTRIBUTE : ELSEWHERE;
}

bool directory_cache_find(struct resolved_path *resolved, const char *path, unsigned how)
{
    if (atomic_flag_test_and_set(&is_busy))
        return false;
    resolved->kind = is_same_run() ? find_kind(path, how, resolved->text) : ELSEWHERE;
    atomic_flag_clear(&is_busy);
    if (resolved->kind) {
        resolved->dirfd = AT_FDCWD;
        resolved->path = resolved->text;
    }
    return resolved->kind;
}

void directory_cache_add(const struct resolved_path *resolved, const char *path, uint64_t count, int arena_fd)
{
    if (atomic_flag_test_and_set(&is_busy))
        return;
    if (!generation) {
        generation = hca_map_route_generation(arena_fd);
        snprintf(run, sizeof run, "%s", getenv("HCA_EMU_SOCKET"));
    }
    if (is_same_run() && strlen(own_host()) < sizeof directories->host) {
        struct cached_directory *cached = &directories[added++ % COUNT_OF(directories)];
        cached->generation = count;
        strcpy(cached->host, own_host());
        strcpy(cached->asked, path);
        strcpy(cached->real, resolved->path);
        if (resolved->kind == ATTRIBUTE) /* No link leads to an attribute, so both paths end with its name. */
            *strrchr(cached->asked, '/') = *strrchr(cached->real, '/') = '\0';
    }
    atomic_flag_clear(&is_busy);
}
