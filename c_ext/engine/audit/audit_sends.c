/*
 * Audits of posted requests: buffers that change or go, and sends that come too early or go to nobody.
 *
 * A send's buffer is the device's until its completion, or a later one, is polled. It is compared with what was posted
 * at that poll, and before then whenever the QP is given another request for the same memory.
 *
 * But a process that has received anything since, on any QP, may know that the send has arrived, and the reply may even
 * land in that buffer. So each process has a count of arrivals, and a send is audited only while that stands still.
 */
#include "audit.h"

#define CHUNK_BYTES 4096

void hca_audit_everything(struct hca_actor *actor, bool everything)
{
    actor->fabric->audits_everything = everything;
}

void report_finding(struct hca_actor *actor, enum hca_finding finding, uint64_t cookie, uint32_t callsite,
                    uint64_t wr_id, const struct hca_cause *cause)
{
    report_to_supervisor(actor, (struct hca_report){ .kind = HCA_REPORT_FINDING,
                                                     .code = finding,
                                                     .object = callsite,
                                                     .cookie = cookie,
                                                     .wr_id = wr_id,
                                                     .cause = *cause });
}

/* Each finding is reported once between two resets of a QP. */
static void report_on_send(const struct qp_view *view, enum hca_finding finding, const struct send_wqe *wqe,
                           const struct hca_cause *cause)
{
    if (!(atomic_fetch_or(&view->ctx->findings, 1u << finding) >> finding & 1))
        report_finding(view->actor, finding, view->qp->init.cookie, wqe->flags & WQE_AUDITED ? wqe->callsite : 0,
                       wqe->wr_id, cause);
}

static bool digest_part(struct hca_actor *actor, struct buffer buffer, uint64_t from, uint64_t to, uint64_t *digest)
{
    uint64_t words[CHUNK_BYTES / sizeof(uint64_t)];
    for (buffer.offset = from; buffer.offset < to; buffer.offset += CHUNK_BYTES) {
        uint64_t bytes = MIN(to - buffer.offset, CHUNK_BYTES), count = (bytes + 7) / 8;
        words[count - 1] = 0;
        if (!dma_peek(actor, (unsigned char *)words, &buffer, bytes))
            return false;
        for (uint64_t i = 0; i < count; i++)
            *digest = mix(*digest ^ words[i]);
    }
    return true;
}

/* False if the buffer cannot be read. */
static bool digest_of(const struct qp_view *view, struct send_wqe *wqe, uint32_t *digest)
{
    struct buffer buffer = wqe_buffer(view, wqe);
    uint64_t head = wqe->is_sampled ? HCA_AUDITED_BYTES : 0, tail = head ? wqe->length - head : 0, sum = 0;
    bool is_read =
        digest_part(view->actor, buffer, 0, head, &sum) && digest_part(view->actor, buffer, tail, wqe->length, &sum);
    *digest = (uint32_t)sum;
    return is_read;
}

void audit_count_arrival(struct hca_actor *actor, uint32_t space)
{
    _Atomic uint32_t *arrivals = arrivals_of(actor, space);
    for (uint32_t seen = load(arrivals); seen & ARRIVAL_AWAITED;)
        if (atomic_compare_exchange_weak(arrivals, &seen, seen + 1))
            break;
}

/* A QP leaves its own traffic out of its count: what it fetches, and what it sends to another QP of its process. */
void audit_count_packet(const struct qp_view *receiver, const struct packet *packet)
{
    struct hca_actor *actor = receiver->actor;
    uint32_t space = receiver->qp->init.space;
    if (receiver->qp->init.type <= HCA_QPT_GSI)
        return;
    struct qp *sender = origin_qp(actor, &packet->origin);
    bool is_own = sender && arrivals_of(actor, sender->init.space) == arrivals_of(actor, space);
    if (is_own && (is_response(packet) || sender != receiver->qp) && load(&sender->audits_left)) {
        *arrivals_of(actor, space) += 2 * ARRIVAL_AWAITED;
        sender->own_arrivals += 2 * ARRIVAL_AWAITED;
    } else {
        audit_count_arrival(actor, space);
    }
}

static uint32_t arrivals_now(const struct qp_view *view)
{
    return (load(arrivals_of(view->actor, view->qp->init.space)) | ARRIVAL_AWAITED) - load(&view->qp->own_arrivals);
}

/* Returns the count, as of the moment from which the next arrival is sure to move it. */
static uint32_t await_arrival(const struct qp_view *view)
{
    uint32_t arrivals = atomic_fetch_or(arrivals_of(view->actor, view->qp->init.space), ARRIVAL_AWAITED);
    return (arrivals | ARRIVAL_AWAITED) - load(&view->qp->own_arrivals);
}

static bool is_being_delivered_to(const struct qp_view *view)
{
    for (uint32_t number = load(&view->actor->fabric->last_thread_slot); number; number--) {
        const struct thread_slot *slot = thread_slot_at(view->actor, number);
        if (slot != view->actor->thread_slot && load(&slot->delivering_to) == view->qp->init.space)
            return true;
    }
    return false;
}

static bool may_have_had_reply(const struct qp_view *view, const struct send_wqe *wqe)
{
    return is_being_delivered_to(view) || arrivals_now(view) != wqe->arrivals;
}

static bool has_own_memory(const struct send_wqe *wqe)
{
    return wqe->num_sge && wqe->length && !(wqe->flags & HCA_SEND_INLINE);
}

static bool has_changed(const struct qp_view *view, struct send_wqe *wqe)
{
    uint32_t digest;
    return digest_of(view, wqe, &digest) && digest != wqe->digest;
}

void audit_buffer_read(const struct qp_view *view, struct send_wqe *wqe)
{
    if (has_changed(view, wqe))
        report_on_send(view, HCA_FINDING_BUFFER_CHANGED, wqe, &(struct hca_cause){ .a = true });
}

/* A later READ or atomic may bring its result to the same buffer. */
static bool is_followed_by_fetch(const struct qp_view *view, uint32_t position)
{
    while (++position != view->ctx->requester.posted)
        if (opcodes[send_wqe_at(view, position)->opcode].traits & OP_RD_ATOMIC)
            return true;
    return false;
}

/* Another thread may poll the completion during the comparison, and a reply may land, so both are ruled out afterwards.
 */
void audit_buffer_released(const struct qp_view *view, uint32_t position)
{
    struct send_wqe *wqe = send_wqe_at(view, position);
    if (load(&view->ctx->findings) >> HCA_FINDING_BUFFER_CHANGED & 1 || arrivals_now(view) != wqe->arrivals ||
        !has_changed(view, wqe))
        return;
    bool is_polled = (int32_t)(position - load(&view->ctx->sends_polled)) < 0;
    if (!is_polled && !may_have_had_reply(view, wqe) && !is_followed_by_fetch(view, position))
        report_on_send(view, HCA_FINDING_BUFFER_CHANGED, wqe, &(struct hca_cause){ .a = false });
}

/* A completion also gives back the buffers of the unsignalled sends before it. */
void audit_polled(const struct qp_view *view, uint32_t position)
{
    for (uint32_t next = load(&view->ctx->sends_polled); (int32_t)(position - next) >= 0; next++)
        if (send_wqe_at(view, next)->flags & WQE_DIGESTED)
            audit_buffer_released(view, next);
}

static bool overlaps(const struct send_wqe *one, const struct send_wqe *other)
{
    for (const struct hca_sge *a = one->sges; a < one->sges + one->num_sge; a++)
        for (const struct hca_sge *b = other->sges; b < other->sges + other->num_sge; b++)
            if (a->addr < b->addr + b->length && b->addr < a->addr + a->length)
                return true;
    return false;
}

/* Check the last send from the same memory, whose completion may never be polled. Its post checked the one before. */
static void audit_reuse(const struct qp_view *view, uint32_t position)
{
    const struct send_wqe *wqe = send_wqe_at(view, position);
    uint32_t unpolled = position - load(&view->ctx->sends_polled);
    for (uint32_t age = 1; age <= MIN(unpolled, HCA_AUDITED_SENDS); age++) {
        const struct send_wqe *earlier = send_wqe_at(view, position - age);
        if (!(earlier->flags & WQE_AUDITED) || earlier->arrivals != wqe->arrivals)
            return;
        if (earlier->flags & WQE_DIGESTED && overlaps(earlier, wqe)) {
            /* One that has yet to start is checked later. */
            if ((int32_t)(position - age - view->ctx->requester.started) < 0)
                audit_buffer_released(view, position - age);
            return;
        }
    }
}

void audit_posted(const struct qp_view *view, uint32_t count)
{
    bool everything = view->actor->fabric->audits_everything;
    uint32_t arrivals = await_arrival(view);
    for (; count && load(&view->qp->audits_left); count--) {
        uint32_t position = view->ctx->requester.posted - count;
        struct send_wqe *wqe = send_wqe_at(view, position);
        view->qp->audits_left -= !everything;
        wqe->flags |= WQE_AUDITED;
        wqe->callsite = view->actor->caller.callsite;
        wqe->arrivals = arrivals;
        wqe->is_sampled = !everything && wqe->length > 2 * HCA_AUDITED_BYTES;
        /* What follows a fence may be sending what a READ is yet to fetch. */
        if (!has_own_memory(wqe) || opcodes[wqe->opcode].traits & OP_RD_ATOMIC || wqe->flags & HCA_SEND_FENCE)
            continue;
        if (digest_of(view, wqe, &wqe->digest))
            wqe->flags |= WQE_DIGESTED;
        if (load(&view->ctx->state) == HCA_QPS_RTS)
            audit_reuse(view, position);
    }
}

void audit_drop(const struct qp_view *sender, const struct packet *packet, const struct hca_cause *cause)
{
    struct requester *requester = &sender->ctx->requester;
    if (sender->actor->locked_qp != sender->qp || is_response(packet) || !packet->av || is_multicast(packet->av->dlid))
        return;
    const struct send_wqe *wqe = send_wqe_at(sender, requester->sending);
    /* A connection that has carried something finds its peer in RESET or INIT when that has given up on it. */
    bool is_new = is_datagram(packet->transport) ? cause->a == HCA_QPS_INIT : !requester->completed;
    if (cause->code == HCA_WHY_QP_NOT_READY && cause->a < HCA_QPS_RTR && is_new && !packet->is_retry)
        report_on_send(sender, HCA_FINDING_SENT_EARLY, wqe, cause);
    if ((cause->code == HCA_WHY_NO_ROUTE || cause->code == HCA_WHY_WRONG_DLID) && !packet->is_retry)
        report_on_send(sender, HCA_FINDING_LID_UNKNOWN, wqe,
                       &(struct hca_cause){ .a = cause->a, .b = packet->dest_qp });
}

static bool names_key(const struct hca_sge *sges, uint32_t count, uint32_t lkey)
{
    for (uint32_t i = 0; i < count; i++)
        if (sges[i].lkey == lkey && sges[i].length)
            return true;
    return false;
}

static bool sends_use_key(const struct qp_view *view, uint32_t lkey, struct hca_key_use *use)
{
    const struct requester *requester = &view->ctx->requester;
    uint32_t posted = requester->posted;
    for (uint32_t position = load(&view->ctx->sends_polled); (int32_t)(posted - position) > 0; position++) {
        const struct send_wqe *wqe = send_wqe_at(view, position);
        if (!has_own_memory(wqe) || !names_key(wqe->sges, MIN(wqe->num_sge, view->qp->init.cap.max_send_sge), lkey))
            continue;
        bool is_finished = (int32_t)(position - requester->completed) < 0;
        bool is_audited = wqe->flags & WQE_AUDITED;
        *use = (struct hca_key_use){ wqe->wr_id, true, !is_finished };
        if (is_audited ? (!is_finished || wqe->flags & HCA_SEND_SIGNALED) && !may_have_had_reply(view, wqe)
                       : (int32_t)(position - requester->started) >= 0)
            return true;
    }
    return false;
}

bool hca_qp_uses_key(struct hca_actor *actor, hca_ref ref, uint32_t lkey, struct hca_key_use *use)
{
    struct qp_view view = view_of(actor, at(actor, ref));
    uint32_t state = load(&view.ctx->state), posted = load(&view.ctx->receives_posted);
    if (state == HCA_QPS_RESET || state == HCA_QPS_ERR)
        return false;
    uint32_t taken = load(&view.ctx->responder.taken), polled = load(&view.ctx->receives_polled);
    for (uint32_t position = (int32_t)(polled - taken) > 0 ? polled : taken; (int32_t)(posted - position) > 0;
         position++) {
        const struct recv_wqe *wqe = ring_at(actor, &view.qp->rq, position);
        *use = (struct hca_key_use){ wqe->wr_id, false, false };
        if (names_key(wqe->sges, MIN(wqe->num_sge, view.qp->init.cap.max_recv_sge), lkey))
            return true;
    }
    return sends_use_key(&view, lkey, use);
}

bool hca_srq_uses_key(struct hca_actor *actor, hca_ref ref, uint32_t lkey, struct hca_key_use *use)
{
    const struct srq *srq = at(actor, ref);
    for (uint32_t slot = 0; slot < srq->wqe_slots_touched; slot++) {
        const struct recv_wqe *wqe = ring_at(actor, &srq->wqes, slot);
        *use = (struct hca_key_use){ wqe->wr_id, false, false };
        if (load(&wqe->claim) & SRQ_WQE_POSTED && names_key(wqe->sges, MIN(wqe->num_sge, srq->attr.max_sge), lkey))
            return true;
    }
    return false;
}
