/*
 * The directories that the mirror is known to hold as they stand. libibumad reads every attribute of every port
 * several times over, and would otherwise ask the supervisor about each.
 *
 * A directory is known for as long as the fabric's wiring has the count that came with it. This may run in a signal
 * handler, so whoever finds the table busy does without.
 */
#include "libc.h"

#include <hca/live.h>

struct known_directory {
    uint64_t wiring;
    char host[64];
    char asked[LONGEST_TREE_PATH];
    char real[LONGEST_TREE_PATH];
};

static atomic_flag is_busy = ATOMIC_FLAG_INIT;
static struct known_directory directories[16];
static unsigned remembered;
static const uint64_t *wiring;
static char run[128]; /* the socket of the run that `wiring` belongs to */

static bool is_same_run(void)
{
    return wiring && !strcmp(run, getenv("HCA_EMU_SOCKET") ?: "");
}

static bool spells(const char *text, const char *path, size_t length)
{
    return !strncmp(text, path, length) && !text[length];
}

/* Copies the real path of the first `length` bytes of `path`. */
static bool find(const char *path, size_t length, char *real)
{
    uint64_t now = __atomic_load_n(wiring, __ATOMIC_ACQUIRE);
    for (struct known_directory *known = directories; known < directories + COUNT_OF(directories); known++) {
        if (known->wiring == now &&
            (spells(known->asked, path, length) || spells(shown_path(known->real), path, length)) &&
            !strcmp(known->host, own_host()))
            return strcpy(real, known->real);
    }
    return false;
}

static enum kind recall(const char *path, unsigned how, char *real)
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

bool recall_place(struct place *place, const char *path, unsigned how)
{
    if (atomic_flag_test_and_set(&is_busy))
        return false;
    place->kind = is_same_run() ? recall(path, how, place->text) : ELSEWHERE;
    atomic_flag_clear(&is_busy);
    if (place->kind) {
        place->dirfd = AT_FDCWD;
        place->path = place->text;
    }
    return place->kind;
}

static void remember(const struct place *place, const char *path, uint64_t count)
{
    struct known_directory *known = &directories[remembered++ % COUNT_OF(directories)];
    known->wiring = count;
    strcpy(known->host, own_host());
    strcpy(known->asked, path);
    strcpy(known->real, place->path);
    if (place->kind == ATTRIBUTE) /* No link leads to an attribute, so both paths end with its name. */
        *strrchr(known->asked, '/') = *strrchr(known->real, '/') = '\0';
}

void remember_place(const struct place *place, const char *path, uint64_t count, int arena_fd)
{
    if (atomic_flag_test_and_set(&is_busy))
        return;
    if (!wiring) {
        wiring = hca_map_route_generation(arena_fd);
        snprintf(run, sizeof run, "%s", getenv("HCA_EMU_SOCKET"));
    }
    if (is_same_run() && strlen(own_host()) < sizeof directories->host)
        remember(place, path, count);
    atomic_flag_clear(&is_busy);
}
