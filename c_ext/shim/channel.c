/*
 * Completion channels. The engine queues the events, and whoever raises one adds 1 to the channel's semaphore eventfd.
 *
 * An eventfd cannot hang up. So that a sleeper outlives neither the supervisor nor its device, a process with channels
 * has one idle thread that waits for the supervisor's death, and the driver wakes the channels of a removed device.
 */
#include <poll.h>
#include <search.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/uio.h>
#include <unistd.h>

#include "shim.h"

/* More wake-ups than a program will ever read. */
#define ENDLESS_WAKE_UPS (UINT64_C(1) << 62)

struct channel {
    struct ibv_comp_channel verbs;
    object_id id;
    hca_ref ref;
    pthread_mutex_t lock; /* makes taking an event and counting it one step; guards cqs and refcnt */
    void *cqs;            /* a tsearch tree, by id, which is the engine's cookie */
    LIST_ENTRY(channel) link;
};

static pthread_mutex_t watch_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, channel) watched;
static bool watching;

static void *watch_supervisor(void *unused)
{
    struct pollfd lifeline = { .fd = connection_fd(), .events = POLLRDHUP };
    TEMP_FAILURE_RETRY(poll(&lifeline, 1, -1));

    struct channel *channel;
    pthread_mutex_lock(&watch_lock);
    LIST_FOREACH (channel, &watched, link)
        eventfd_write(channel->verbs.fd, ENDLESS_WAKE_UPS);
    pthread_mutex_unlock(&watch_lock);
    return unused;
}

static void stop_watching_in_child(void)
{
    pthread_mutex_init(&watch_lock, NULL);
    LIST_INIT(&watched);
    watching = false;
}

static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, stop_watching_in_child);
}

static bool start_watcher(void)
{
    sigset_t all, saved;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &saved);
    bool started = !pthread_create(&thread, NULL, watch_supervisor, NULL);
    pthread_sigmask(SIG_SETMASK, &saved, NULL);
    if (started) {
        pthread_setname_np(thread, "hca-emu-watch");
        pthread_detach(thread);
    }
    return started;
}

static void watch(struct channel *channel)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);

    pthread_mutex_lock(&watch_lock);
    LIST_INSERT_HEAD(&watched, channel, link);
    watching = watching || start_watcher();
    pthread_mutex_unlock(&watch_lock);
}

object_id channel_id(struct ibv_comp_channel *channel)
{
    return ID_OF(channel, channel);
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    int fd = eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC);
    if (fd < 0)
        return NULL;
    struct message message;
    message_begin(&message, "create_comp_channel context=" ID, context_id(context));
    message_add_fd(&message, fd);
    struct channel *channel = create_object(&message, sizeof *channel);
    if (!channel) {
        close(fd);
        return NULL;
    }
    TAKE(&message, channel, id);
    TAKE(&message, channel, ref);
    channel->verbs = (struct ibv_comp_channel){ .context = context, .fd = fd };
    pthread_mutex_init(&channel->lock, NULL);
    watch(channel);
    return &channel->verbs;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *verbs)
{
    struct channel *channel = (struct channel *)verbs;
    struct message reply;
    /* libibverbs only closes a descriptor here, which works on a dead device too. */
    int err = destroy_object(&reply, channel->id);
    if (err && (err != EIO || verbs->refcnt))
        return fail(verbs->refcnt ? EBUSY : err);

    if (!inherited(channel->id)) {
        pthread_mutex_lock(&watch_lock);
        LIST_REMOVE(channel, link);
        pthread_mutex_unlock(&watch_lock);
    }
    close(verbs->fd);
    free(channel);
    return 0;
}

static int compare_ids(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

bool channel_add_cq(struct cq *cq)
{
    struct channel *channel = (struct channel *)cq->verbs.channel;
    pthread_mutex_lock(&channel->lock);
    bool added = tsearch(&cq->id, &channel->cqs, compare_ids);
    channel->verbs.refcnt += added;
    pthread_mutex_unlock(&channel->lock);
    return added;
}

void channel_remove_cq(struct cq *cq, uint32_t unread_events)
{
    struct channel *channel = (struct channel *)cq->verbs.channel;
    pthread_mutex_lock(&channel->lock);
    channel->verbs.refcnt -= tdelete(&cq->id, &channel->cqs, compare_ids) != NULL;
    pthread_mutex_unlock(&channel->lock);

    /* A wake-up that cannot be taken back is harmless: ibv_get_cq_event finds no event for it and reads again. */
    eventfd_t wake_up;
    struct iovec into = { &wake_up, sizeof wake_up };
    while (unread_events-- && preadv2(channel->verbs.fd, &into, 1, -1, RWF_NOWAIT) > 0)
        ;
}

static struct cq *take_event(struct hca_actor *actor, struct channel *channel)
{
    struct cq *cq = NULL;
    uint64_t cookie, **found;
    pthread_mutex_lock(&channel->lock);
    if (hca_channel_take(actor, channel->ref, &cookie) && (found = tfind(&cookie, &channel->cqs, compare_ids))) {
        cq = CONTAINER_OF(*found, struct cq, id);
        cq->events_reported++;
    }
    pthread_mutex_unlock(&channel->lock);
    return cq;
}

int ibv_get_cq_event(struct ibv_comp_channel *verbs, struct ibv_cq **cq, void **cq_context)
{
    struct channel *channel = (struct channel *)verbs;
    struct hca_actor *actor = actor_for(channel->id);
    eventfd_t wake_up;
    while (actor && read(verbs->fd, &wake_up, sizeof wake_up) > 0) {
        struct cq *woken = take_event(actor, channel);
        if (woken) {
            *cq = &woken->verbs;
            *cq_context = woken->verbs.cq_context;
            return 0;
        }
        struct message reply;
        if (ask(&reply, "check_device context=" ID, context_id(verbs->context)))
            break;
    }
    return -1;
}
