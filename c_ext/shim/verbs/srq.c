/* Shared receive queues. */
#include "shim.h"

static struct ibv_srq *create_srq_ex(struct ibv_context *context, struct ibv_srq_init_attr_ex *attr)
{
    uint32_t given = attr->comp_mask;
    if (given >= IBV_SRQ_INIT_ATTR_RESERVED)
        return fail_null(EOPNOTSUPP);
    if (!(given & IBV_SRQ_INIT_ATTR_PD) || !attr->pd)
        return fail_null(EINVAL);

    struct pd *allocator;
    struct srq *srq = queue_alloc(attr->pd, QUEUE_SRQ, sizeof *srq, &allocator);
    if (!srq)
        return NULL;
    struct srq_reply reply;
    if (ASK(create_srq, &reply, .pd = ID_OF(pd, attr->pd), .user_handle = (uintptr_t)srq, .max_wr = attr->attr.max_wr,
            .max_sge = attr->attr.max_sge, .srq_type = given & IBV_SRQ_INIT_ATTR_TYPE ? attr->srq_type : IBV_SRQT_BASIC,
            .xrcd = given & IBV_SRQ_INIT_ATTR_XRCD ? ID_OF(xrcd, attr->xrcd) : 0,
            .cq = given & IBV_SRQ_INIT_ATTR_CQ ? ID_OF(cq, attr->cq) : 0)) {
        queue_free(srq, QUEUE_SRQ, allocator);
        return NULL;
    }
    srq->id = reply.id;
    srq->ref = reply.ref;
    srq->number = reply.number;
    attr->attr.max_wr = reply.max_wr;
    attr->attr.max_sge = reply.max_sge;
    srq->allocator = allocator;
    srq->cq = given & IBV_SRQ_INIT_ATTR_CQ && given & IBV_SRQ_INIT_ATTR_XRCD ? (struct cq *)attr->cq : NULL;
    srq->verbs =
        (struct ibv_srq){ .context = context, .srq_context = attr->srq_context, .pd = attr->pd, .handle = srq->id };
    pthread_mutex_init(&srq->verbs.mutex, NULL);
    pthread_cond_init(&srq->verbs.cond, NULL);
    return &srq->verbs;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr)
{
    struct ibv_srq_init_attr_ex extended = {
        .srq_context = attr->srq_context, .attr = attr->attr, .comp_mask = IBV_SRQ_INIT_ATTR_PD, .pd = pd
    };
    struct ibv_srq *srq = create_srq_ex(pd->context, &extended);
    attr->attr = extended.attr;
    return srq;
}

int ibv_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr, int mask)
{
    if (mask & ~(IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT))
        return fail(EINVAL);
    return ASK(modify_srq, NULL, .srq = ID_OF(srq, srq), .resizes = mask & IBV_SRQ_MAX_WR, .arms = mask & IBV_SRQ_LIMIT,
               .srq_limit = mask & IBV_SRQ_LIMIT ? attr->srq_limit : 0);
}

int ibv_query_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr)
{
    struct srq_attr_reply reply;
    if (ASK(query_srq, &reply, .srq = ID_OF(srq, srq)))
        return errno;
    *attr = (struct ibv_srq_attr){ .max_wr = reply.max_wr, .max_sge = reply.max_sge, .srq_limit = reply.srq_limit };
    return 0;
}

static int get_srq_num(struct ibv_srq *srq, uint32_t *number)
{
    *number = ((struct srq *)srq)->number;
    return 0;
}

int ibv_destroy_srq(struct ibv_srq *verbs)
{
    struct srq *srq = (struct srq *)verbs;
    struct destroyed_reply reply = { 0 };
    int err = destroy_and_quiesce(&reply, srq->id);
    if (err)
        return err;
    if (srq->cq && !inherited(srq->id))
        hca_cq_clean(actor_for(srq->id), srq->cq->ref); /* or a new SRQ with its number could inherit its CQEs */
    await_acks(&verbs->mutex, &verbs->cond, &verbs->events_completed, reply.events_reported);
    queue_free(srq, QUEUE_SRQ, srq->allocator);
    return 0;
}

void install_srq_ops(struct verbs_context *ops)
{
    ops->create_srq_ex = create_srq_ex;
    ops->get_srq_num = get_srq_num;
}
