/*
 * A channel's eventfd cannot hang up, so a sleeper would outlive the supervisor. One idle thread waits for the
 * supervisor's death, and then leaves every channel readable for good.
 *
 * It runs only while a thread that has used a channel lives, so it keeps no process from ending by pthread_exit.
 */
#include <poll.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "shim.h"

#define STACK_BYTES (128u << 10) /* the default would use up RLIMIT_MEMLOCK after mlockall */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, watched_fd) watched;
static pthread_key_t dependant_key;
static _Thread_local bool is_dependant;
static unsigned dependants;
static pthread_t watcher;
static bool watching;

static void *await_death(void *unused)
{
    struct pollfd lifeline = { .fd = connection_fd(), .events = POLLRDHUP };
    TEMP_FAILURE_RETRY(poll(&lifeline, 1, -1));
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);

    struct watched_fd *entry;
    lock_critical(&lock);
    LIST_FOREACH (entry, &watched, link)
        eventfd_write(entry->fd, HCA_CHANNEL_HANG_UP);
    watching = false;
    unlock_critical(&lock);
    return unused;
}

static bool start_watcher(void)
{
    sigset_t all, saved;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &saved);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    int err = EINVAL; /* while the program's thread-local variables do not fit */
    for (unsigned bytes = STACK_BYTES; bytes && err == EINVAL; bytes *= 2) {
        pthread_attr_setstacksize(&attributes, bytes);
        err = pthread_create(&watcher, &attributes, await_death, NULL);
    }
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &saved, NULL);
    if (!err) {
        pthread_setname_np(watcher, "hca-emu-watch");
        pthread_detach(watcher);
    }
    return !err;
}

static void lose_dependant(void *unused)
{
    (void)unused;
    lock_critical(&lock);
    is_dependant = false;
    if (!--dependants && watching) {
        pthread_cancel(watcher);
        watching = false;
    }
    unlock_critical(&lock);
}

static void stop_watching_in_child(void)
{
    pthread_mutex_init(&lock, NULL);
    pthread_setspecific(dependant_key, NULL);
    LIST_INIT(&watched);
    dependants = 0;
    watching = is_dependant = false;
}

static void set_up_once(void)
{
    pthread_key_create(&dependant_key, lose_dependant);
    pthread_atfork(NULL, NULL, stop_watching_in_child);
}

void depend_on_watcher(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (is_dependant)
        return;
    pthread_once(&once, set_up_once);
    pthread_setspecific(dependant_key, &is_dependant);
    lock_critical(&lock);
    is_dependant = true;
    dependants++;
    watching = watching || start_watcher();
    unlock_critical(&lock);
}

void watch_fd(struct watched_fd *entry, int fd)
{
    depend_on_watcher();
    lock_critical(&lock);
    entry->fd = fd;
    LIST_INSERT_HEAD(&watched, entry, link);
    unlock_critical(&lock);
}

void unwatch_fd(struct watched_fd *entry)
{
    lock_critical(&lock);
    LIST_REMOVE(entry, link);
    unlock_critical(&lock);
}
