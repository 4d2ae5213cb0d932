/*
 * Waking blocked threads when the supervisor dies. A completion channel is an eventfd, which cannot hang up, so they
 * would otherwise sleep for ever. One idle thread waits for the supervisor's socket to close, and then makes every
 * registered descriptor readable for good.
 *
 * That thread is reference-counted by the threads that use channels, so it cannot keep a process alive after they have
 * all called pthread_exit.
 */
#include <poll.h>
#include <signal.h>
#include <sys/eventfd.h>

#include "shim.h"

#define STACK_BYTES (128u << 10) /* the default would use up RLIMIT_MEMLOCK after mlockall */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, hangup_fd) fds;
static pthread_key_t holder_key;
static _Thread_local bool is_holder;
static unsigned holders;
static pthread_t thread;
static bool is_running;

static void *await_supervisor_exit(void *unused)
{
    struct pollfd lifeline = { .fd = connection_fd, .events = POLLRDHUP };
    TEMP_FAILURE_RETRY(poll(&lifeline, 1, -1));
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);

    struct hangup_fd *entry;
    lock_critical(&lock);
    LIST_FOREACH (entry, &fds, link)
        eventfd_write(entry->fd, HCA_CHANNEL_HANG_UP);
    is_running = false;
    unlock_critical(&lock);
    return unused;
}

static bool start_thread(void)
{
    sigset_t all, saved;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &saved);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    int err = EINVAL; /* while the program's thread-local variables do not fit */
    for (unsigned bytes = STACK_BYTES; bytes && err == EINVAL; bytes *= 2) {
        pthread_attr_setstacksize(&attributes, bytes);
        err = pthread_create(&thread, &attributes, await_supervisor_exit, NULL);
    }
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &saved, NULL);
    if (!err) {
        pthread_setname_np(thread, "hca-emu-watch");
        pthread_detach(thread);
    }
    return !err;
}

static void release_hangup_thread(void *unused)
{
    (void)unused;
    lock_critical(&lock);
    is_holder = false;
    if (!--holders && is_running) {
        pthread_cancel(thread);
        is_running = false;
    }
    unlock_critical(&lock);
}

static void reset_hangup_in_child(void)
{
    pthread_mutex_init(&lock, NULL);
    pthread_setspecific(holder_key, NULL);
    LIST_INIT(&fds);
    holders = 0;
    is_running = is_holder = false;
}

static void set_up_once(void)
{
    pthread_key_create(&holder_key, release_hangup_thread);
    pthread_atfork(NULL, NULL, reset_hangup_in_child);
}

void hold_hangup_thread(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (is_holder)
        return;
    pthread_once(&once, set_up_once);
    pthread_setspecific(holder_key, &is_holder);
    lock_critical(&lock);
    is_holder = true;
    holders++;
    is_running = is_running || start_thread();
    unlock_critical(&lock);
}

void hangup_add_fd(struct hangup_fd *entry, int fd)
{
    hold_hangup_thread();
    lock_critical(&lock);
    entry->fd = fd;
    LIST_INSERT_HEAD(&fds, entry, link);
    unlock_critical(&lock);
}

void hangup_remove_fd(struct hangup_fd *entry)
{
    lock_critical(&lock);
    LIST_REMOVE(entry, link);
    unlock_critical(&lock);
}
