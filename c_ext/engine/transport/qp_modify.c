/* Modifying a QP: check the whole request, then apply it. */
#include "audit/trace.h"

#define MAX_TIMER_CODE 31
#define MAX_RETRY_COUNT 7
#define QP_ACCESS (HCA_ACCESS_LOCAL_WRITE | REMOTE_ACCESS | HCA_ACCESS_MW_BIND)

/* The attributes that are plain numbers: mask bit, field, and the lowest and highest value. */
#define NUMBERS(X, config)                                                                                             \
    X(HCA_QP_ACCESS_FLAGS, access, 0, QP_ACCESS)                                                                       \
    X(HCA_QP_PKEY_INDEX, pkey_index, 0, (config)->pkey_table_size - 1u)                                                \
    X(HCA_QP_PORT, port_num, 1, (config)->num_ports)                                                                   \
    X(HCA_QP_QKEY, qkey, 0, UINT32_MAX)                                                                                \
    X(HCA_QP_PATH_MTU, path_mtu, 1, (config)->max_mtu)                                                                 \
    X(HCA_QP_TIMEOUT, timeout, 0, MAX_TIMER_CODE)                                                                      \
    X(HCA_QP_RETRY_CNT, retry_cnt, 0, MAX_RETRY_COUNT)                                                                 \
    X(HCA_QP_RNR_RETRY, rnr_retry, 0, MAX_RETRY_COUNT)                                                                 \
    X(HCA_QP_RQ_PSN, rq_psn, 0, UINT32_MAX) /* Linux cuts a longer PSN to 24 bits, and programs rely on that. */       \
    X(HCA_QP_SQ_PSN, sq_psn, 0, UINT32_MAX)                                                                            \
    X(HCA_QP_MAX_QP_RD_ATOMIC, max_rd_atomic, 0, (config)->max_qp_init_rd_atom)                                        \
    X(HCA_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic, 0, (config)->max_qp_rd_atom)                                      \
    X(HCA_QP_MIN_RNR_TIMER, min_rnr_timer, 0, MAX_TIMER_CODE)                                                          \
    X(HCA_QP_DEST_QPN, dest_qp_num, 0, HCA_MULTICAST_QPN)                                                              \
    X(HCA_QP_ALT_PATH, alt_pkey_index, 0, (config)->pkey_table_size - 1u)                                              \
    X(HCA_QP_ALT_PATH, alt_timeout, 0, MAX_TIMER_CODE)

static int check_number(const struct qp_view *view, uint32_t bit, uint32_t value, uint32_t lowest, uint32_t highest,
                        struct hca_cause *why)
{
    return value < lowest || value > highest ? REFUSE(EINVAL, BAD_VALUE, bit, value, lowest, highest) : 0;
}

static int check_av(const struct qp_view *view, uint32_t bit, const struct hca_av *av, struct hca_cause *why)
{
    const struct hca_node_config *config = &view->node->config;
    if (av->port_num < 1 || av->port_num > config->num_ports)
        return REFUSE(EINVAL, BAD_AV_PORT, bit, av->port_num, config->num_ports);
    if (av->is_global && av->sgid_index && !av->network)
        return REFUSE(av->sgid_index < config->gid_table_size ? ENODATA : EINVAL, BAD_GID_INDEX, bit, av->sgid_index,
                      config->gid_table_size);
    return 0;
}

static int check_values(const struct qp_view *view, const struct hca_qp_attr *attr, uint32_t mask,
                        struct hca_cause *why)
{
    int error;
#define CHECK(bit, field, lowest, highest)                                                                             \
    if (mask & (bit) && (error = check_number(view, bit, attr->field, lowest, highest, why)))                          \
        return error;
    NUMBERS(CHECK, &view->node->config)
    CHECK(HCA_QP_PATH_MIG_STATE, path_mig_state, HCA_MIG_MIGRATED, HCA_MIG_ARMED)
    if (mask & HCA_QP_AV && (error = check_av(view, HCA_QP_AV, &attr->av, why)))
        return error;
    if (mask & HCA_QP_ALT_PATH && (error = check_av(view, HCA_QP_ALT_PATH, &attr->alt_av, why)))
        return error;
    bool has_alt_path = mask & HCA_QP_ALT_PATH || view->ctx->attr.alt_av.port_num;
    if (mask & HCA_QP_PATH_MIG_STATE && attr->path_mig_state != HCA_MIG_MIGRATED && !has_alt_path)
        return REFUSE(EINVAL, NO_ALT_PATH);
    return 0;
}

static int check(const struct qp_view *view, uint32_t from, const struct hca_qp_attr *attr, uint32_t mask,
                 struct hca_cause *why)
{
    const struct requester *requester = &view->ctx->requester;
    uint32_t to = mask & HCA_QP_STATE ? attr->state : from;
    if (to > HCA_QPS_ERR)
        return REFUSE(EINVAL, BAD_VALUE, HCA_QP_STATE, to, HCA_QPS_RESET, HCA_QPS_ERR);
    struct hca_qp_transition rule = hca_qp_transition(view->qp->init.type, from, to);
    if (!rule.legal)
        return REFUSE(EINVAL, ILLEGAL_MOVE, from, to);
    uint32_t missing = rule.needs & ~mask, forbidden = mask & ~(HCA_QP_STATE | rule.needs | rule.accepts);
    if (missing || forbidden)
        return REFUSE(EINVAL, WRONG_ATTRIBUTES, from, to, missing, forbidden);
    if (mask & HCA_QP_CUR_STATE && attr->cur_state != from)
        return REFUSE(EINVAL, WRONG_CUR_STATE, attr->cur_state, from);
    if (to == HCA_QPS_SQD && !view->node->config.quirks.has_sqd)
        return REFUSE(EINVAL, NO_SQD);
    if (from == HCA_QPS_SQD && (to == HCA_QPS_SQD || to == HCA_QPS_RTS) && requester->draining)
        return REFUSE(EINVAL, STILL_DRAINING, requester->started - requester->completed);
    return check_values(view, attr, mask, why);
}

int hca_qp_check(struct hca_actor *actor, hca_ref ref, const struct hca_qp_attr *attr, uint32_t mask,
                 struct hca_cause *why)
{
    struct qp_view view = view_of(actor, at(actor, ref));
    return check(&view, load(&view.ctx->state), attr, mask, why);
}

static void apply(const struct qp_view *view, const struct hca_qp_attr *attr, uint32_t mask)
{
    struct qp_context *ctx = view->ctx;
    struct requester *requester = &ctx->requester;
#define APPLY(bit, field, lowest, highest)                                                                             \
    if (mask & (bit))                                                                                                  \
        ctx->attr.field = attr->field;
    NUMBERS(APPLY, NULL)
    if (mask & HCA_QP_AV)
        ctx->attr.av = attr->av;
    if (mask & HCA_QP_ALT_PATH)
        ctx->attr.alt_av = attr->alt_av;
    if (mask & HCA_QP_RQ_PSN)
        ctx->responder.expected_psn = attr->rq_psn & PSN_MASK;
    if (mask & HCA_QP_SQ_PSN)
        requester->free_psn = requester->next_psn = requester->high_psn = requester->acked = attr->sq_psn & PSN_MASK;
    if (mask & HCA_QP_PATH_MIG_STATE && attr->path_mig_state != HCA_MIG_MIGRATED) {
        ctx->attr.path_mig_state = HCA_MIG_ARMED;
        ctx->has_migrated = false;
    } else if (mask & HCA_QP_PATH_MIG_STATE && ctx->attr.path_mig_state == HCA_MIG_ARMED) {
        qp_migrate(view);
    }
}

int hca_qp_modify(struct hca_actor *actor, hca_ref ref, const struct hca_qp_attr *attr, uint32_t mask,
                  struct hca_cause *why)
{
    struct qp_view view = view_of(actor, at(actor, ref));
    struct qp_context *ctx = view.ctx;
    uint32_t from = load(&ctx->state), to = mask & HCA_QP_STATE ? attr->state : from;
    int error = check(&view, from, attr, mask, why);
    if (error)
        return error;
    if (to == HCA_QPS_RESET) {
        *why = CAUSE_AT(&view, ARENA_FULL);
        if (!qp_new_context(actor, view.qp))
            return ENOMEM;
        TRACE(actor, qp_state, &view, from, to);
        return 0;
    }

    actor->locked_qp = view.qp;
    apply(&view, attr, mask);
    hca_invalidate_routes(actor);
    if (from == HCA_QPS_RTS && to == HCA_QPS_SQD) {
        ctx->requester.draining = true;
        ctx->attr.en_sqd_async_notify = mask & HCA_QP_EN_SQD_ASYNC_NOTIFY && attr->en_sqd_async_notify;
    }
    if (from == HCA_QPS_SQE && to == HCA_QPS_RTS)
        store(&ctx->has_error, false);
    if (to == HCA_QPS_ERR)
        qp_set_error(&view, &CAUSE_AT(&view, MOVED_TO_ERR, from), HCA_WC_SUCCESS);
    /* If a sender has just moved the QP to ERR, that counts as happening after this modify. */
    else if (atomic_compare_exchange_strong(&ctx->state, &from, to))
        TRACE(actor, qp_state, &view, from, to);
    qp_progress(&view);
    actor->locked_qp = NULL;
    return 0;
}

void hca_qp_query(struct hca_actor *actor, hca_ref ref, struct hca_qp_attr *attr)
{
    struct qp_context *ctx = view_of(actor, at(actor, ref)).ctx;
    *attr = ctx->attr;
    if (attr->av.network)
        attr->av.dlid = 0;
    attr->state = attr->cur_state = load(&ctx->state);
    attr->sq_psn = ctx->requester.free_psn & PSN_MASK;
    attr->rq_psn = ctx->responder.expected_psn;
    attr->sq_draining = attr->state == HCA_QPS_SQD && ctx->requester.draining;
}
