/* Creating, resizing and destroying completion queues. */
#include "shim.h"

static struct ibv_cq_ex *create_cq_ex(struct ibv_context *verbs, struct ibv_cq_init_attr_ex *attr)
{
    if (attr->comp_mask & ~(IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD))
        return fail_null(EINVAL);
    uint32_t flags = attr->comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS ? attr->flags : 0;
    struct ibv_pd *parent = attr->comp_mask & IBV_CQ_INIT_ATTR_MASK_PD ? attr->parent_domain : NULL;
    struct pd *allocator;
    struct cq *cq = queue_alloc(parent, QUEUE_CQ, sizeof *cq, &allocator);
    if (!cq)
        return NULL;

    struct cq_reply reply;
    if (ASK(create_cq, &reply, .context = context_id(verbs), .user_handle = (uintptr_t)cq, .cqe = attr->cqe,
            .channel = channel_id(attr->channel), .comp_vector = attr->comp_vector, .wc_flags = attr->wc_flags,
            .flags = flags, .parent = ID_OF(pd, parent))) {
        queue_free(cq, QUEUE_CQ, allocator);
        return NULL;
    }
    cq->id = reply.id;
    cq->ref = reply.ref;
    cq->verbs.cqe = reply.cqe;
    cq->allocator = allocator;
    cq->single_threaded = flags & IBV_CREATE_CQ_ATTR_SINGLE_THREADED;
    cq->verbs.context = verbs;
    cq->verbs.channel = attr->channel;
    cq->verbs.cq_context = attr->cq_context;
    cq->verbs.handle = cq->id;
    pthread_mutex_init(&cq->verbs.mutex, NULL);
    pthread_cond_init(&cq->verbs.cond, NULL);
    pthread_mutex_init(&cq->polling, NULL);
    install_extended_poll(&cq->extended);

    if (attr->channel && !channel_add_cq(cq)) {
        ibv_destroy_cq(&cq->verbs);
        return fail_null(ENOMEM);
    }
    return &cq->extended;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context, struct ibv_comp_channel *channel,
                             int comp_vector)
{
    struct ibv_cq_init_attr_ex attr = {
        .cqe = cqe, .cq_context = cq_context, .channel = channel, .comp_vector = comp_vector
    };
    return ibv_cq_ex_to_cq(create_cq_ex(context, &attr));
}

int ibv_resize_cq(struct ibv_cq *cq, int cqe)
{
    struct resized_reply reply;
    if (ASK(resize_cq, &reply, .cq = ID_OF(cq, cq), .cqe = cqe))
        return errno;
    cq->cqe = reply.cqe;
    return 0;
}

static void set_being_destroyed(struct cq *cq, bool is_being_destroyed)
{
    pthread_mutex_lock(&cq->verbs.mutex);
    cq->is_being_destroyed = is_being_destroyed;
    pthread_mutex_unlock(&cq->verbs.mutex);
}

static int destroy_own_cq(struct cq *cq)
{
    struct destroyed_reply reply = { 0 };

    set_being_destroyed(cq, true);
    int err = destroy_object(&reply, cq->id);
    if (err) {
        set_being_destroyed(cq, false);
        return err;
    }

    struct ibv_cq *verbs = &cq->verbs;
    if (verbs->channel)
        channel_remove_cq(cq);
    await_acks(&verbs->mutex, &verbs->cond, &verbs->comp_events_completed, cq->events_reported);
    await_acks(&verbs->mutex, &verbs->cond, &verbs->async_events_completed, reply.events_reported);
    return 0;
}

int ibv_destroy_cq(struct ibv_cq *verbs)
{
    struct cq *cq = (struct cq *)verbs;
    int err = inherited(cq->id) ? 0 : destroy_own_cq(cq);
    if (!err)
        queue_free(cq, QUEUE_CQ, cq->allocator);
    return err;
}

void install_cq_ops(struct verbs_context *ops)
{
    ops->create_cq_ex = create_cq_ex;
}
