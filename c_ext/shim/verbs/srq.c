/* Shared receive queues. */
#include "shim.h"

static struct ibv_srq *create_srq_ex(struct ibv_context *context, struct ibv_srq_init_attr_ex *attr)
{
    uint32_t given = attr->comp_mask;
    if (given >= IBV_SRQ_INIT_ATTR_RESERVED)
        return fail_null(EOPNOTSUPP);
    if (!(given & IBV_SRQ_INIT_ATTR_PD) || !attr->pd)
        return fail_null(EINVAL);

    struct allocation allocation;
    struct srq *srq = queue_alloc(attr->pd, QUEUE_SRQ, sizeof *srq, &allocation);
    if (!srq)
        return NULL;
    struct message reply;
    if (ask(&reply, "create_srq pd=" ID " element=%" PRIuPTR " max_wr=%u max_sge=%u srq_type=%u xrcd=" ID " cq=" ID,
            ID_OF(pd, attr->pd), (uintptr_t)srq, attr->attr.max_wr, attr->attr.max_sge,
            given & IBV_SRQ_INIT_ATTR_TYPE ? attr->srq_type : IBV_SRQT_BASIC,
            given & IBV_SRQ_INIT_ATTR_XRCD ? ID_OF(xrcd, attr->xrcd) : 0,
            given & IBV_SRQ_INIT_ATTR_CQ ? ID_OF(cq, attr->cq) : 0)) {
        queue_free(srq, allocation);
        return NULL;
    }
    TAKE(&reply, srq, id);
    TAKE(&reply, srq, ref);
    TAKE(&reply, srq, number);
    TAKE(&reply, &attr->attr, max_wr);
    TAKE(&reply, &attr->attr, max_sge);
    srq->allocation = allocation;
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
    struct message request;
    message_begin(&request, "modify_srq srq=" ID, ID_OF(srq, srq));
    if (mask & IBV_SRQ_MAX_WR)
        message_add(&request, " max_wr=%u", attr->max_wr);
    if (mask & IBV_SRQ_LIMIT)
        message_add(&request, " srq_limit=%u", attr->srq_limit);
    return call(&request);
}

int ibv_query_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr)
{
    struct message reply;
    if (ask(&reply, "query_srq srq=" ID, ID_OF(srq, srq)))
        return errno;
    TAKE(&reply, attr, max_wr);
    TAKE(&reply, attr, max_sge);
    TAKE(&reply, attr, srq_limit);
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
    struct message reply;
    int err = destroy_and_reclaim(&reply, verbs->context, srq->id);
    if (err)
        return err;
    if (srq->cq && !inherited(srq->id))
        hca_cq_clean(actor_for(srq->id), srq->cq->ref); /* or a new SRQ with its number could inherit its CQEs */
    await_acks(&verbs->mutex, &verbs->cond, &verbs->events_completed, reply_field(&reply, "events_reported"));
    queue_free(srq, srq->allocation);
    return 0;
}

void install_srq_ops(struct verbs_context *ops)
{
    ops->create_srq_ex = create_srq_ex;
    ops->get_srq_num = get_srq_num;
}
