/* Completion channels. The engine queues events, and whoever raises one adds 1 to the channel's semaphore eventfd. */
#include <fcntl.h>
#include <search.h>
#include <sys/eventfd.h>
#include <sys/uio.h>
#include <unistd.h>

#include "shim.h"

struct channel {
    struct ibv_comp_channel verbs;
    object_id id;
    hca_ref ref;
    pthread_mutex_t lock; /* makes taking an event and counting it one step; guards cqs and refcnt */
    void *cqs;            /* a tsearch tree, by id, which is the engine's cookie */
    struct watched_fd watched;
};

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
    if (embedder) {
        close(fd);
        TAKE(&message, &channel->verbs, fd);
    } else {
        watch_fd(&channel->watched, fd);
    }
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

    if (!embedder) {
        if (!inherited(channel->id))
            unwatch_fd(&channel->watched);
        close(verbs->fd);
    }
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

/* Under the channel's lock. */
static struct cq *count_event(struct channel *channel, object_id cq_id)
{
    uint64_t **found = tfind(&cq_id, &channel->cqs, compare_ids);
    if (!found)
        return NULL;
    struct cq *cq = CONTAINER_OF(*found, struct cq, id);
    cq->events_reported++;
    return cq;
}

static struct cq *read_event(struct hca_actor *actor, struct channel *channel)
{
    depend_on_watcher();
    eventfd_t wake_up;
    while (read(channel->verbs.fd, &wake_up, sizeof wake_up) > 0) {
        uint64_t cookie;
        pthread_mutex_lock(&channel->lock);
        struct cq *woken = hca_channel_take(actor, channel->ref, &cookie) ? count_event(channel, cookie) : NULL;
        pthread_mutex_unlock(&channel->lock);
        if (woken)
            return woken;
        /* A wake-up with no event may mean that the device is gone, or the supervisor. */
        struct message reply;
        if (ask(&reply, "check_device context=" ID, context_id(channel->verbs.context)))
            break;
    }
    return NULL;
}

static struct cq *await_cq_event(struct channel *channel)
{
    struct message reply;
    if (await_event(&reply, "await_cq_event channel", channel->id, channel->verbs.fd))
        return NULL;
    return count_event(channel, reply_field(&reply, "id"));
}

int ibv_get_cq_event(struct ibv_comp_channel *verbs, struct ibv_cq **cq, void **cq_context)
{
    struct channel *channel = (struct channel *)verbs;
    struct hca_actor *actor = actor_for(channel->id);
    if (begin_call(actor, HCA_CALL_GET_CQ_EVENT, channel->id))
        return -1;
    end_call(actor, HCA_CALL_GET_CQ_EVENT); /* whoever waits for this call wants to know that the program sleeps */
    if (unlikely(hca_channel_strands(actor, channel->ref)) && !(fcntl(verbs->fd, F_GETFL) & O_NONBLOCK)) {
        note_place(actor);
        hca_channel_note_sleep(actor, channel->ref);
    }
    struct cq *woken = embedder ? await_cq_event(channel) : read_event(actor, channel);
    if (!woken)
        return -1;
    *cq = &woken->verbs;
    *cq_context = woken->verbs.cq_context;
    return 0;
}
