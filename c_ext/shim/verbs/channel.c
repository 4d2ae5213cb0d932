/*
 * Completion channels. The engine queues the events, and the descriptor is an eventfd that must be readable exactly
 * while there are any.
 *
 * Senders write to the eventfd, sometimes twice for one event, because nobody can tell how far a sender got before it
 * was stopped. So the reader corrects it: after taking events off the queue, it drains or refills the eventfd to match.
 */
#include <search.h>
#include <sys/eventfd.h>
#include <sys/uio.h>

#include "shim.h"

struct channel {
    struct ibv_comp_channel verbs;
    object_id id;
    hca_ref ref;
    pthread_mutex_t lock;      /* makes taking an event and counting it one step; guards refcnt and the rest */
    void *cqs;                 /* a tsearch tree, by id, which is the engine's cookie */
    uint64_t signals_read;     /* equal to the engine's count only if no signal is in the eventfd or on its way there */
    _Atomic uint32_t recounts; /* of signals_read */
    bool is_hung_up;
    struct hangup_fd hangup;
};

object_id channel_id(struct ibv_comp_channel *channel)
{
    return ID_OF(channel, channel);
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    int fd = above_stdio(eventfd(0, EFD_CLOEXEC));
    if (fd < 0)
        return NULL;
    struct channel_reply reply;
    struct channel *channel =
        create_object(sizeof *channel, REQUEST(create_comp_channel, &reply, .fd = fd, .context = context_id(context)));
    if (!channel) {
        close(fd);
        return NULL;
    }
    channel->id = reply.id;
    channel->ref = reply.ref;
    channel->verbs = (struct ibv_comp_channel){ .context = context, .fd = fd };
    pthread_mutex_init(&channel->lock, NULL);
    if (embedder) {
        close(fd);
        channel->verbs.fd = reply.fd;
    } else {
        hangup_add_fd(&channel->hangup, fd);
    }
    return &channel->verbs;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *verbs)
{
    struct channel *channel = (struct channel *)verbs;
    /* libibverbs only closes a descriptor here, which works on a dead device too. */
    int err = destroy_object(NULL, channel->id);
    if (err && (err != EIO || verbs->refcnt))
        return fail(verbs->refcnt ? EBUSY : err);

    if (!embedder) {
        if (!inherited(channel->id))
            hangup_remove_fd(&channel->hangup);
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
    lock_critical(&channel->lock);
    bool added = tsearch(&cq->id, &channel->cqs, compare_ids);
    channel->verbs.refcnt += added;
    unlock_critical(&channel->lock);
    return added;
}

static void count_signals(struct channel *channel, eventfd_t signals)
{
    channel->signals_read += signals;
    channel->is_hung_up |= signals >= HCA_CHANNEL_HANG_UP;
}

/* Empty the eventfd, whether or not it blocks. These calls bypass libc, where they are cancellation points. */
static void drain(struct channel *channel)
{
    eventfd_t signals = 0;
    struct iovec into = { &signals, sizeof signals };
    syscall(SYS_preadv2, (long)channel->verbs.fd, &into, 1L, -1L, -1L, (long)RWF_NOWAIT);
    count_signals(channel, signals);
}

static void make_readable(struct channel *channel)
{
    syscall(SYS_write, (long)channel->verbs.fd, &(eventfd_t){ 1 }, sizeof(eventfd_t));
    channel->signals_read--; /* the engine does not count this one */
}

/* Under the lock: leave the descriptor readable if there is an event, and otherwise with no signal left to come. */
static void update_descriptor(struct hca_actor *actor, struct channel *channel, bool was_read)
{
    bool has_event = hca_channel_has_event(actor, channel->ref);
    uint64_t signals = hca_channel_signals(actor, channel->ref);
    if (!has_event && signals != channel->signals_read) {
        hca_channel_cancel_signals(actor, channel->ref);
        drain(channel);
        channel->signals_read = signals;
        channel->recounts++;
        has_event = hca_channel_has_event(actor, channel->ref);
        was_read = true;
    }
    if (was_read && (has_event || channel->is_hung_up))
        make_readable(channel);
}

void channel_remove_cq(struct cq *cq)
{
    struct channel *channel = (struct channel *)cq->verbs.channel;
    struct hca_actor *actor = embedder ? NULL : actor_for(channel->id);
    lock_critical(&channel->lock);
    channel->verbs.refcnt -= tdelete(&cq->id, &channel->cqs, compare_ids) != NULL;
    if (actor)
        update_descriptor(actor, channel, false);
    unlock_critical(&channel->lock);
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
    hold_hangup_thread();
    for (;;) {
        uint32_t recounts = channel->recounts;
        eventfd_t signals = 0;
        /* After EAGAIN there may still be an event: another reader may have just read the signals for two. */
        if (read(channel->verbs.fd, &signals, sizeof signals) < 0 && errno != EAGAIN)
            return NULL;

        uint64_t cookie;
        lock_critical(&channel->lock);
        count_signals(channel, signals);
        if (recounts != channel->recounts)
            channel->signals_read -= signals; /* A recount may have included them; too low is safe. */
        struct cq *woken = hca_channel_take(actor, channel->ref, &cookie) ? count_event(channel, cookie) : NULL;
        update_descriptor(actor, channel, signals);
        int err = channel->is_hung_up ? EIO : signals ? 0 : EAGAIN;
        unlock_critical(&channel->lock);
        if (woken)
            return woken;
        if (err)
            return fail_null(err);
    }
}

static struct cq *await_cq_event(struct channel *channel)
{
    struct cq_event_reply reply;
    bool blocking = !(fcntl(channel->verbs.fd, F_GETFL) & O_NONBLOCK);
    if (ASK(await_cq_event, &reply, .channel = channel->id, .blocking = blocking))
        return NULL;
    return count_event(channel, reply.cq);
}

int ibv_get_cq_event(struct ibv_comp_channel *verbs, struct ibv_cq **cq, void **cq_context)
{
    struct channel *channel = (struct channel *)verbs;
    struct hca_actor *actor = actor_for(channel->id);
    if (begin_call(actor, HCA_CALL_GET_CQ_EVENT, channel->id))
        return -1;
    end_call(actor, HCA_CALL_GET_CQ_EVENT); /* before sleeping, since the supervisor may be waiting for this call */
    if (unlikely(hca_channel_has_unnotified_cqes(actor, channel->ref)) && !(fcntl(verbs->fd, F_GETFL) & O_NONBLOCK)) {
        record_callsite(actor);
        hca_channel_note_sleep(actor, channel->ref);
    }
    struct cq *woken = embedder ? await_cq_event(channel) : read_event(actor, channel);
    if (!woken)
        return -1;
    *cq = &woken->verbs;
    *cq_context = woken->verbs.cq_context;
    return 0;
}
