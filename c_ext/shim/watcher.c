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
    pthread_mutex_lock(&lock);
    LIST_FOREACH (entry, &watched, link)
        eventfd_write(entry->fd, HCA_CHANNEL_HANG_UP);
    watching = false;
    pthread_mutex_unlock(&lock);
    return unused;
}

static bool start_watcher(void)
{
    sigset_t all, saved;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &saved);
    bool started = !pthread_create(&watcher, NULL, await_death, NULL);
    pthread_sigmask(SIG_SETMASK, &saved, NULL);
    if (started) {
        pthread_setname_np(watcher, "hca-emu-watch");
        pthread_detach(watcher);
    }
    return started;
}

static void lose_dependant(void *unused)
{
    (void)unused;
    pthread_mutex_lock(&lock);
    is_dependant = false;
    if (!--dependants && watching) {
        pthread_cancel(watcher);
        watching = false;
    }
    pthread_mutex_unlock(&lock);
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
    pthread_mutex_lock(&lock);
    is_dependant = true;
    dependants++;
    watching = watching || start_watcher();
    pthread_mutex_unlock(&lock);
}

void watch_fd(struct watched_fd *entry, int fd)
{
    depend_on_watcher();
    pthread_mutex_lock(&lock);
    entry->fd = fd;
    LIST_INSERT_HEAD(&watched, entry, link);
    pthread_mutex_unlock(&lock);
}

void unwatch_fd(struct watched_fd *entry)
{
    pthread_mutex_lock(&lock);
    LIST_REMOVE(entry, link);
    pthread_mutex_unlock(&lock);
}
