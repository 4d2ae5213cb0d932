/*
 * Asynchronous events. The supervisor queues them, and keeps one byte in async_fd, a socket, while the queue is not
 * empty. Peeking at that byte blocks, restarts and honours O_NONBLOCK just as reading the kernel's descriptor does.
 */
#include <sys/socket.h>
#include <time.h>

#include "shim.h"

#define ACK_TIMEOUT_SECONDS 2 /* before a destroy that waits for acknowledgements is a finding */

enum element { OF_DEVICE, OF_PORT, OF_CQ, OF_QP, OF_SRQ };

static enum element element_of(enum ibv_event_type type)
{
    switch (type) {
    case IBV_EVENT_DEVICE_FATAL:
        return OF_DEVICE;
    case IBV_EVENT_CQ_ERR:
        return OF_CQ;
    case IBV_EVENT_SRQ_ERR:
    case IBV_EVENT_SRQ_LIMIT_REACHED:
        return OF_SRQ;
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
    case IBV_EVENT_COMM_EST:
    case IBV_EVENT_SQ_DRAINED:
    case IBV_EVENT_PATH_MIG:
    case IBV_EVENT_PATH_MIG_ERR:
    case IBV_EVENT_QP_LAST_WQE_REACHED:
        return OF_QP;
    default:
        return OF_PORT;
    }
}

/* The device is gone for good, or the supervisor is: one DEVICE_FATAL, then EIO. */
static int report_loss(struct context *context, struct ibv_async_event *event)
{
    if (atomic_exchange(&context->reported_fatal, true))
        return fail_posix(EIO);
    *event = (struct ibv_async_event){ .event_type = IBV_EVENT_DEVICE_FATAL };
    return 0;
}

/* As recv: 1 when there may be an event, 0 once there can be no more, or -1 and errno. */
static ssize_t peek(struct ibv_context *context, object_id id)
{
    char token;
    struct queued_reply reply;
    if (!embedder)
        return recv(context->async_fd, &token, 1, MSG_PEEK);
    bool blocking = !(fcntl(context->async_fd, F_GETFL) & O_NONBLOCK);
    return ASK(await_async_event, &reply, .context = id, .blocking = blocking) ? -1 : reply.queued;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    object_id id = context_id(context);
    struct event_reply reply;
    do {
        ssize_t peeked = peek(context, id);
        if (peeked < 0 && errno != ECONNRESET)
            return -1;
        if (peeked <= 0 || ASK(get_async_event, &reply, .context = id))
            return report_loss(to_context(context), event);
    } while (!reply.found); /* another thread took it, or its object was destroyed */

    *event = (struct ibv_async_event){ .event_type = reply.event_type };
    if (element_of(event->event_type) == OF_DEVICE)
        to_context(context)->reported_fatal = true;
    else if (element_of(event->event_type) == OF_PORT)
        event->element.port_num = reply.element;
    else
        event->element.qp = (void *)(uintptr_t)reply.element; /* or the CQ or SRQ, which share the union */
    return 0;
}

static void acknowledge(pthread_mutex_t *mutex, pthread_cond_t *cond, uint32_t *completed, uint32_t count)
{
    pthread_mutex_lock(mutex);
    *completed += count;
    pthread_cond_signal(cond);
    pthread_mutex_unlock(mutex);
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
    struct ibv_cq *cq = event->element.cq;
    struct ibv_qp *qp = event->element.qp;
    struct ibv_srq *srq = event->element.srq;
    enum element element = element_of(event->event_type);
    if (element >= OF_CQ) /* first, since whoever waits for this may then free the object */
        ASK(ack_async_event, NULL,
            .number = element == OF_CQ   ? ID_OF(cq, cq)
                      : element == OF_QP ? ID_OF(qp, qp)
                                         : ID_OF(srq, srq));
    if (element == OF_CQ)
        acknowledge(&cq->mutex, &cq->cond, &cq->async_events_completed, 1);
    else if (element == OF_QP)
        acknowledge(&qp->mutex, &qp->cond, &qp->events_completed, 1);
    else if (element == OF_SRQ)
        acknowledge(&srq->mutex, &srq->cond, &srq->events_completed, 1);
}

static void note_first_ack(struct cq *cq)
{
    struct hca_actor *actor = actor_for(cq->id);
    pthread_mutex_lock(&cq->verbs.mutex);
    if (actor && !cq->is_being_destroyed)
        hca_cq_note_ack(actor, cq->ref);
    pthread_mutex_unlock(&cq->verbs.mutex);
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count)
{
    if (unlikely(!cq->comp_events_completed) && count)
        note_first_ack((struct cq *)cq);
    acknowledge(&cq->mutex, &cq->cond, &cq->comp_events_completed, count);
}

void await_acks(pthread_mutex_t *mutex, pthread_cond_t *cond, const uint32_t *completed, uint32_t reported)
{
    if (!reported)
        return;
    if (embedder) {
        while ((int32_t)(reported - *completed) > 0 && !yield_task("the events of what it destroys to be acknowledged"))
            ;
        return;
    }
    struct timespec limit;
    clock_gettime(CLOCK_REALTIME, &limit);
    limit.tv_sec += ACK_TIMEOUT_SECONDS;
    pthread_mutex_lock(mutex);
    while ((int32_t)(reported - *completed) > 0 && !pthread_cond_timedwait(cond, mutex, &limit))
        ;
    if ((int32_t)(reported - *completed) > 0)
        ASK(awaiting_acks, NULL, .count = reported - *completed);
    while ((int32_t)(reported - *completed) > 0)
        pthread_cond_wait(cond, mutex);
    pthread_mutex_unlock(mutex);
}
