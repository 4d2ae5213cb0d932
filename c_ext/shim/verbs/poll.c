/* Polling and arming completion queues, through the classic and the extended interface. */
#include <endian.h>
#include <sched.h>
#include <time.h>

#include "shim.h"

#define POLL_BATCH 32
#define EMPTY_POLLS_PER_YIELD 2048 /* some microseconds: longer than a round trip, far shorter than a time slice */

/* Yield now and then while the CQ is empty, since the thread that would fill it may be waiting for this CPU. */
static inline uint32_t take(struct hca_actor *actor, struct cq *cq, uint32_t max, struct hca_wc *wcs)
{
    static _Thread_local uint32_t empty_polls;
    uint32_t count = hca_poll_cq(actor, cq->ref, max, wcs);
    if (!count && unlikely(++empty_polls % EMPTY_POLLS_PER_YIELD == 0)) {
        sched_yield();
        count = hca_poll_cq(actor, cq->ref, max, wcs); /* or "empty" would be a time slice old */
    }
    if (count)
        empty_polls = 0;
    return count;
}

static inline void end_poll_call(struct hca_actor *actor, struct cq *cq, bool found)
{
    end_call(actor, HCA_CALL_POLL_CQ);
    if (found && is_observed(HCA_CALL_COMPLETION)) {
        announce_call(actor, HCA_CALL_COMPLETION, cq->id);
        count_call(actor, HCA_CALL_COMPLETION);
    }
}

/* An invalidated key shares the field with immediate data, but stays in host order. */
static inline uint32_t immediate_of(const struct hca_wc *wc)
{
    return wc->flags & HCA_WCF_WITH_INV ? wc->imm_data : htobe32(wc->imm_data);
}

static inline void convert(struct ibv_wc *out, const struct hca_wc *wc)
{
    out->wr_id = wc->wr_id;
    out->status = wc->status;
    out->opcode = wc->opcode;
    out->vendor_err = wc->vendor_err;
    out->byte_len = wc->byte_len;
    out->imm_data = immediate_of(wc);
    out->qp_num = wc->qp_num;
    out->src_qp = wc->src_qp;
    out->wc_flags = wc->flags;
    out->pkey_index = wc->pkey_index;
    out->slid = wc->slid;
    out->sl = wc->sl;
    out->dlid_path_bits = wc->dlid_path_bits;
}

static int poll_cq(struct ibv_cq *verbs, int wanted, struct ibv_wc *out)
{
    struct cq *cq = (struct cq *)verbs;
    struct hca_actor *actor = actor_for(cq->id);
    int err = begin_call(actor, HCA_CALL_POLL_CQ, cq->id);
    if (unlikely(err))
        return -err;

    int total = 0;
    while (total < wanted) {
        struct hca_wc batch[POLL_BATCH];
        uint32_t count = take(actor, cq, wanted - total < POLL_BATCH ? wanted - total : POLL_BATCH, batch);
        for (uint32_t i = 0; i < count; i++)
            convert(&out[total++], &batch[i]);
        if (count < POLL_BATCH)
            break;
    }
    end_poll_call(actor, cq, total);
    return unlikely(embedder) ? -embedder->polled(cq->id, total) ?: total : total;
}

static int req_notify_cq(struct ibv_cq *verbs, int solicited_only)
{
    struct cq *cq = (struct cq *)verbs;
    struct hca_actor *actor = actor_for(cq->id);
    int err = begin_call(actor, HCA_CALL_REQ_NOTIFY_CQ, cq->id);
    if (unlikely(err))
        return err;
    hca_req_notify_cq(actor, cq->ref, solicited_only);
    end_call(actor, HCA_CALL_REQ_NOTIFY_CQ);
    return 0;
}

void install_poll_ops(struct verbs_context *ops)
{
    ops->context.ops.poll_cq = poll_cq;
    ops->context.ops.req_notify_cq = req_notify_cq;
}

/* One at a time: a completion that the program has not reached must stay in the CQ. */
static int next_poll(struct ibv_cq_ex *extended)
{
    struct cq *cq = (struct cq *)extended;
    struct hca_actor *actor = actor_for(cq->id);
    int err = begin_call(actor, HCA_CALL_POLL_CQ, cq->id);
    if (unlikely(err))
        return err;
    bool found = take(actor, cq, 1, &cq->current);
    end_poll_call(actor, cq, found);
    if (!found)
        return ENOENT;
    extended->wr_id = cq->current.wr_id;
    extended->status = cq->current.status;
    return 0;
}

static void end_poll(struct ibv_cq_ex *extended)
{
    struct cq *cq = (struct cq *)extended;
    if (!cq->single_threaded)
        pthread_mutex_unlock(&cq->polling);
}

static int start_poll(struct ibv_cq_ex *extended, struct ibv_poll_cq_attr *attr)
{
    struct cq *cq = (struct cq *)extended;
    if (unlikely((attr && attr->comp_mask) || inherited(cq->id)))
        return EINVAL;
    if (!cq->single_threaded)
        lock_across_verbs(&cq->polling);
    object_id id = cq->id;
    int err = next_poll(extended);
    if (err && !inherited(id)) /* another task may have destroyed it */
        end_poll(extended);
    return unlikely(embedder) && (!err || err == ENOENT) ? embedder->polled(id, !err) ?: err : err;
}

/* The functions of ibv_cq_ex that return a member of the current completion as it is. */
#define READERS(X)                                                                                                     \
    X(read_opcode, enum ibv_wc_opcode, opcode)                                                                         \
    X(read_vendor_err, uint32_t, vendor_err)                                                                           \
    X(read_byte_len, uint32_t, byte_len)                                                                               \
    X(read_qp_num, uint32_t, qp_num)                                                                                   \
    X(read_src_qp, uint32_t, src_qp)                                                                                   \
    X(read_wc_flags, unsigned, flags)                                                                                  \
    X(read_slid, uint32_t, slid)                                                                                       \
    X(read_sl, uint8_t, sl)                                                                                            \
    X(read_dlid_path_bits, uint8_t, dlid_path_bits)                                                                    \
    X(read_completion_ts, uint64_t, timestamp_ns)

#define READER(name, type, member)                                                                                     \
    static type name(struct ibv_cq_ex *cq)                                                                             \
    {                                                                                                                  \
        return ((struct cq *)cq)->current.member;                                                                      \
    }
READERS(READER)

static __be32 read_imm_data(struct ibv_cq_ex *cq)
{
    return immediate_of(&((struct cq *)cq)->current);
}

static uint64_t read_completion_wallclock_ns(struct ibv_cq_ex *cq)
{
    struct timespec wall;
    clock_gettime(CLOCK_REALTIME, &wall);
    struct hca_actor *actor = actor_for(ID_OF(cq, cq));
    uint64_t age_ns = actor ? hca_now(actor) - read_completion_ts(cq) : 0;
    return wall.tv_sec * UINT64_C(1000000000) + wall.tv_nsec - age_ns;
}

void install_extended_poll(struct ibv_cq_ex *cq)
{
    cq->start_poll = start_poll;
    cq->next_poll = next_poll;
    cq->end_poll = end_poll;
    cq->read_imm_data = read_imm_data;
    cq->read_completion_wallclock_ns = read_completion_wallclock_ns;
#define INSTALL(name, type, member) cq->name = name;
    READERS(INSTALL)
}
