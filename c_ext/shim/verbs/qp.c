/* Creating, modifying and destroying queue pairs. */
#include "shim.h"

#define KNOWN_INIT_ATTRS                                                                                               \
    (IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_XRCD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS)

/* The scalar members of struct ibv_qp_attr, each with its bit in the mask and its name in the engine. */
#define QP_ATTRS(X)                                                                                                    \
    X(STATE, qp_state, state)                                                                                          \
    X(CUR_STATE, cur_qp_state, cur_state)                                                                              \
    X(EN_SQD_ASYNC_NOTIFY, en_sqd_async_notify, en_sqd_async_notify)                                                   \
    X(ACCESS_FLAGS, qp_access_flags, access)                                                                           \
    X(PKEY_INDEX, pkey_index, pkey_index)                                                                              \
    X(PORT, port_num, port_num)                                                                                        \
    X(QKEY, qkey, qkey)                                                                                                \
    X(PATH_MTU, path_mtu, path_mtu)                                                                                    \
    X(TIMEOUT, timeout, timeout)                                                                                       \
    X(RETRY_CNT, retry_cnt, retry_cnt)                                                                                 \
    X(RNR_RETRY, rnr_retry, rnr_retry)                                                                                 \
    X(RQ_PSN, rq_psn, rq_psn)                                                                                          \
    X(MAX_QP_RD_ATOMIC, max_rd_atomic, max_rd_atomic)                                                                  \
    X(ALT_PATH, alt_pkey_index, alt_pkey_index)                                                                        \
    X(ALT_PATH, alt_timeout, alt_timeout)                                                                              \
    X(MIN_RNR_TIMER, min_rnr_timer, min_rnr_timer)                                                                     \
    X(SQ_PSN, sq_psn, sq_psn)                                                                                          \
    X(MAX_DEST_RD_ATOMIC, max_dest_rd_atomic, max_dest_rd_atomic)                                                      \
    X(PATH_MIG_STATE, path_mig_state, path_mig_state)                                                                  \
    X(DEST_QPN, dest_qp_num, dest_qp_num)

#define CAPS(type, from)                                                                                               \
    ((struct type){ (from).max_send_wr, (from).max_recv_wr, (from).max_send_sge, (from).max_recv_sge,                  \
                    (from).max_inline_data })

/* Fill in what creating and opening have in common. */
static void adopt(struct qp *qp, struct ibv_context *verbs, const struct qp_reply *reply)
{
    qp->id = reply->id;
    qp->ref = reply->ref;
    qp->posts_to_note = reply->posts_to_note;
    qp->cap = CAPS(ibv_qp_cap, reply->cap);
    qp->verbs.qp_num = reply->qp_num;
    qp->verbs.context = verbs;
    qp->verbs.handle = qp->id;
    pthread_mutex_init(&qp->verbs.mutex, NULL);
    pthread_cond_init(&qp->verbs.cond, NULL);

    struct context *context = to_context(verbs);
    lock_critical(&context->lock);
    LIST_INSERT_HEAD(&context->qps, qp, link);
    unlock_critical(&context->lock);
}

/* The members of `attr` that a QP of this type does not use may hold anything. */
static void take_parents(struct ibv_qp *qp, const struct ibv_qp_init_attr_ex *attr)
{
    qp->qp_type = attr->qp_type;
    qp->qp_context = attr->qp_context;
    qp->pd = attr->comp_mask & IBV_QP_INIT_ATTR_PD ? attr->pd : NULL; /* librdmacm reads it back, for XRC too */
    if (attr->qp_type == IBV_QPT_XRC_RECV)
        return;
    qp->send_cq = attr->send_cq;
    if (attr->qp_type == IBV_QPT_XRC_SEND)
        return;
    qp->recv_cq = attr->recv_cq;
    qp->srq = attr->srq;
}

static struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr)
{
    if (attr->comp_mask & ~KNOWN_INIT_ATTRS)
        return fail_null(EOPNOTSUPP);
    struct pd *allocator;
    struct qp *qp =
        queue_alloc(attr->comp_mask & IBV_QP_INIT_ATTR_PD ? attr->pd : NULL, QUEUE_QP, sizeof *qp, &allocator);
    if (!qp)
        return NULL;
    qp->allocator = allocator;
    qp->sq_sig_all = attr->sq_sig_all;
    take_parents(&qp->verbs, attr);

    struct qp_reply reply;
    uint32_t given = attr->comp_mask;
    if (ASK(create_qp, &reply, .context = context_id(context), .user_handle = (uintptr_t)qp, .qp_type = attr->qp_type,
            .pd = ID_OF(pd, qp->verbs.pd), .xrcd = given & IBV_QP_INIT_ATTR_XRCD ? ID_OF(xrcd, attr->xrcd) : 0,
            .send_cq = ID_OF(cq, qp->verbs.send_cq), .recv_cq = ID_OF(cq, qp->verbs.recv_cq),
            .srq = ID_OF(srq, qp->verbs.srq), .cap = CAPS(hca_qp_cap, attr->cap), .sq_sig_all = attr->sq_sig_all,
            .create_flags = given & IBV_QP_INIT_ATTR_CREATE_FLAGS ? attr->create_flags : 0,
            .send_ops_flags = given & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS ? attr->send_ops_flags : 0)) {
        queue_free(qp, QUEUE_QP, allocator);
        return NULL;
    }
    adopt(qp, context, &reply);
    if (attr->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS && !builder_create(qp)) {
        ibv_destroy_qp(&qp->verbs);
        return fail_null(ENOMEM);
    }
    attr->cap = qp->cap;
    return &qp->verbs;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
    struct ibv_qp_init_attr_ex extended = { .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd };
    memcpy(&extended, attr, offsetof(struct ibv_qp_init_attr_ex, comp_mask)); /* it begins as the old struct does */
    struct ibv_qp *qp = create_qp_ex(pd->context, &extended);
    attr->cap = extended.cap;
    return qp;
}

static struct ibv_qp *open_qp(struct ibv_context *context, struct ibv_qp_open_attr *attr)
{
    const uint32_t needed = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
    if (attr->comp_mask >= IBV_QP_OPEN_ATTR_RESERVED)
        return fail_null(EOPNOTSUPP);
    if ((attr->comp_mask & needed) != needed || attr->qp_type != IBV_QPT_XRC_RECV)
        return fail_null(EINVAL);

    struct qp *qp = calloc(1, sizeof *qp);
    struct qp_reply reply;
    if (!qp ||
        ASK(open_qp, &reply, .xrcd = ID_OF(xrcd, attr->xrcd), .user_handle = (uintptr_t)qp, .qp_num = attr->qp_num)) {
        free(qp);
        return NULL;
    }
    qp->verbs.qp_type = attr->qp_type;
    qp->verbs.qp_context = attr->comp_mask & IBV_QP_OPEN_ATTR_CONTEXT ? attr->qp_context : NULL;
    adopt(qp, context, &reply);
    return &qp->verbs;
}

struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *verbs)
{
    struct qp *qp = (struct qp *)verbs;
    return qp->builder ? &qp->extended : NULL;
}

static int call_with_qp_locked(struct hca_actor *actor, struct qp *qp, const struct request *request)
{
    enter_critical();
    hca_qp_lock(actor, qp->ref);
    int err = call(request);
    hca_qp_unlock(actor, qp->ref);
    leave_critical();
    return err;
}

static void clean_cqs(struct hca_actor *actor, struct ibv_qp *qp)
{
    if (qp->send_cq)
        hca_cq_clean(actor, ((struct cq *)qp->send_cq)->ref);
    if (qp->recv_cq && qp->recv_cq != qp->send_cq)
        hca_cq_clean(actor, ((struct cq *)qp->recv_cq)->ref);
}

int ibv_modify_qp(struct ibv_qp *verbs, struct ibv_qp_attr *attr, int mask)
{
    struct qp *qp = (struct qp *)verbs;
    struct hca_actor *actor = actor_for(qp->id);
    if (!actor)
        return errno;

    /* Members outside the mask may be uninitialised, so they are not read. */
    struct hca_qp_attr given = { 0 };
#define GIVE(bit, member, name) given.name = mask & IBV_QP_##bit ? attr->member : 0;
    QP_ATTRS(GIVE)
#undef GIVE
    if (mask & IBV_QP_AV)
        given.av = to_av(&attr->ah_attr);
    if (mask & IBV_QP_ALT_PATH) {
        given.alt_av = to_av(&attr->alt_ah_attr);
        given.alt_av.port_num = attr->alt_port_num;
    }

    int err = call_with_qp_locked(actor, qp, REQUEST(modify_qp, NULL, .qp = qp->id, .mask = mask, .attr = given));
    if (err)
        return fail(err);
    if (mask & IBV_QP_STATE && attr->qp_state == IBV_QPS_RESET) {
        hca_quiesce(actor);
        clean_cqs(actor, verbs);
    }
    if (mask & IBV_QP_STATE)
        verbs->state = attr->qp_state;
    return 0;
}

int ibv_query_qp(struct ibv_qp *verbs, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init_attr)
{
    struct qp *qp = (struct qp *)verbs;
    struct hca_actor *actor = actor_for(qp->id);
    if (!actor)
        return errno;
    struct qp_attr_reply reply;
    int err = call_with_qp_locked(actor, qp, REQUEST(query_qp, &reply, .qp = qp->id));
    if (err)
        return fail(err);

#define TAKE_ATTR(bit, member, name) attr->member = reply.attr.name;
    QP_ATTRS(TAKE_ATTR)
#undef TAKE_ATTR
    attr->sq_draining = reply.attr.sq_draining;
    attr->ah_attr = from_av(reply.attr.av);
    attr->alt_ah_attr = from_av(reply.attr.alt_av);
    attr->alt_port_num = attr->alt_ah_attr.port_num;
    attr->cap = qp->cap;
    if (mask & IBV_QP_RATE_LIMIT) /* older programs' structs end before it */
        attr->rate_limit = 0;
    if (mask & IBV_QP_STATE)
        verbs->state = attr->qp_state;
    *init_attr = (struct ibv_qp_init_attr){ .qp_context = verbs->qp_context,
                                            .send_cq = verbs->send_cq,
                                            .recv_cq = verbs->recv_cq,
                                            .srq = verbs->srq,
                                            .cap = qp->cap,
                                            .qp_type = verbs->qp_type,
                                            .sq_sig_all = qp->sq_sig_all };
    return 0;
}

static int destroy_own_qp(struct qp *qp)
{
    struct ibv_qp *verbs = &qp->verbs;
    struct hca_actor *actor = actor_for(qp->id);
    if (!actor)
        return errno;

    struct destroyed_reply reply = { 0 };
    enter_critical();
    hca_qp_lock(actor, qp->ref);
    int err = destroy_object(&reply, qp->id);
    if (err) {
        hca_qp_unlock(actor, qp->ref);
        leave_critical();
        return fail(err);
    }
    hca_quiesce(actor);
    clean_cqs(actor, verbs);
    leave_critical();

    struct context *context = to_context(verbs->context);
    lock_critical(&context->lock);
    LIST_REMOVE(qp, link);
    unlock_critical(&context->lock);
    await_acks(&verbs->mutex, &verbs->cond, &verbs->events_completed, reply.events_reported);
    return 0;
}

int ibv_destroy_qp(struct ibv_qp *verbs)
{
    struct qp *qp = (struct qp *)verbs;
    int err = inherited(qp->id) ? 0 : destroy_own_qp(qp);
    if (err)
        return err;
    free(qp->builder);
    queue_free(qp, QUEUE_QP, qp->allocator);
    return 0;
}

int ibv_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
    return ASK(attach_mcast, NULL, .qp = ID_OF(qp, qp), .gid = *(const struct hca_raw_gid *)gid, .lid = lid);
}

int ibv_detach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
    return ASK(detach_mcast, NULL, .qp = ID_OF(qp, qp), .gid = *(const struct hca_raw_gid *)gid, .lid = lid);
}

/* Only a message's last bytes are written in order, and 1 would promise that of every byte. */
int ibv_query_qp_data_in_order(struct ibv_qp *qp, enum ibv_wr_opcode opcode, uint32_t flags)
{
    (void)qp, (void)opcode, (void)flags;
    return 0;
}

void install_qp_ops(struct verbs_context *ops)
{
    ops->create_qp_ex = create_qp_ex;
    ops->open_qp = open_qp;
}
