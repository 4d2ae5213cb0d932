/*
 * The responder of a connected QP (RC, UC or XRC). It runs in the sender's thread.
 *
 * Its steps are those of rxe_responder() in Linux's rxe_resp.c, whose functions are named in brackets: the PSN
 * (check_psn), the order of opcodes (check_op_seq), a receive WQE (check_resource), access rights (check_op_valid,
 * check_rkey), the copy (execute), and the CQE (do_complete). Each step returns a verdict, and the first that is not
 * EXECUTED ends the request. apply_verdict() then moves the QP to ERR if it must. response.c responds after the
 * responder's lock is released, because the response may run the sender's completer, which may send again.
 *
 * Unlike rxe, which refuses only when max_dest_rd_atomic is 0, it refuses any READ or atomic beyond that depth, so that
 * mismatched depths show. It keeps no record of READs: a duplicate has its rkey checked again.
 */
#include "responder.h"

#define VERDICT(verdict, code, ...) (request->why = CAUSE_AT(request->view, code, __VA_ARGS__), verdict)

static enum verdict check_remote_access(struct request *request, const struct buffer *target)
{
    const struct qp_view *view = request->view;
    if (unlikely(target->access & ~view->ctx->attr.access))
        return VERDICT(view->node->config.quirks.qp_access_is_key_error ? ACCESS_DENIED : INVALID_REQUEST, QP_FORBIDS,
                       target->access, view->ctx->attr.access);
    return buffer_check(view->actor, target, target->sges->length, &request->why) ? EXECUTED : ACCESS_DENIED;
}

static enum verdict verdict_of_copy(struct request *request, enum copy_result result, enum verdict on_target_fault)
{
    switch (result) {
    case COPIED:
        return EXECUTED;
    case COPY_BAD_SOURCE:
        return SOURCE_UNREADABLE;
    case COPY_BAD_TARGET:
        return on_target_fault;
    default:
        return VERDICT(DROPPED, PROCESS_GONE);
    }
}

/* A UC message that was cut short leaves its receive claimed for the next (rxe: class D1, but only with no SRQ). */
static enum verdict claim_receive(struct request *request)
{
    const struct qp_view *view = request->view;
    struct responder *responder = request->responder;
    if (responder->has_claim)
        return EXECUTED;
    if (request->srq) {
        if (srq_claim(view, request->srq, &responder->claim, &responder->has_claim))
            return EXECUTED;
    } else {
        uint32_t position = load(&responder->taken);
        if (position != responder->posted_seen ||
            position != (responder->posted_seen = load(&view->ctx->receives_posted))) {
            responder->claim = (struct claim){ .index = position };
            responder->has_claim = true;
            return EXECUTED;
        }
    }
    return VERDICT(RECEIVER_NOT_READY, NO_RECEIVE, view->ctx->attr.min_rnr_timer, !!request->srq);
}

static bool begin_completion(struct request *request, uint8_t opcode, uint8_t traits, struct completion *completion)
{
    const struct packet *packet = request->packet;
    completion->cqe = (struct cqe){
        .opcode = opcode,
        .byte_len = request->responder->received + packet->length,
        .imm_data = packet->imm_data,
        .flags = (packet->traits & PACKET_IMMEDIATE ? HCA_WCF_WITH_IMM : 0) |
                 (packet->traits & PACKET_INVALIDATE ? HCA_WCF_WITH_INV : 0),
        .traits = traits | (packet->traits & PACKET_SOLICITED ? CQE_SOLICITED : 0) |
                  (packet->traits & PACKET_INVALIDATE ? CQE_QUIESCES : 0),
    };
    return receive_begin(request->view, request->srq, request->responder->claim.index, completion);
}

static enum verdict finish_completion(struct request *request, struct completion *completion)
{
    struct responder *responder = request->responder;
    if (!receive_push(request->view, completion))
        return VERDICT(DROPPED, QP_NOT_READY, HCA_QPS_ERR);
    responder->has_claim = false;
    if (!request->srq) {
        store(&responder->taken, responder->claim.index + 1);
        if (responder->claim.index + 1 != responder->posted_seen)
            __builtin_prefetch(ring_at(request->view->actor, &request->view->qp->rq, responder->claim.index + 1));
    }
    return EXECUTED;
}

/*
 * Linux's mlx5 driver turns on scatter to CQE for the RC and UC QPs of programs, and the provider copies the message
 * out as it polls. Here that spares a system call, so it is done only across processes, and for a single SGE.
 */
static bool scatters_to_cqe(const struct qp_view *view, const struct packet *packet, const struct recv_wqe *wqe)
{
    const struct hca_qp_init *init = &view->qp->init;
    return packet->length && packet->length <= view->node->config.quirks.scatter_to_cqe &&
           (packet->traits & (PACKET_FIRST | PACKET_LAST | PACKET_INVALIDATE)) == (PACKET_FIRST | PACKET_LAST) &&
           init->type != HCA_QPT_XRC_RECV && init->space != HCA_SUPERVISOR_SPACE &&
           is_foreign(view->actor, init->space) && packet->length <= wqe->sges->length;
}

static enum verdict execute_send(struct request *request)
{
    const struct qp_view *view = request->view;
    const struct packet *packet = request->packet;
    uint32_t received = request->responder->received;
    enum verdict verdict = claim_receive(request);
    if (verdict != EXECUTED)
        return verdict;
    const struct recv_wqe *wqe = recv_wqe_at(view, request->srq, request->responder->claim.index);
    struct key_user receiver = key_user_of(view, request->srq ? request->srq->attr.pd : request->pd);
    struct buffer target = receive_buffer(&receiver, wqe);
    target.offset = received;
    if (unlikely(packet->traits & PACKET_FAILS_RECV))
        return request->why = *packet->why, RECEIVE_FAILED_BY_RULE;
    if (unlikely((uint64_t)received + packet->length > wqe->length))
        return VERDICT(RECEIVE_TOO_SHORT, RECEIVE_SHORT, packet->remote.length, wqe->length, 0);
    if (unlikely(!buffer_check(view->actor, &target, packet->length, &request->why)))
        return RECEIVE_UNUSABLE;

    bool is_last = packet->traits & PACKET_LAST, is_staged = scatters_to_cqe(view, packet, wqe);
    struct completion completion;
    if (is_last && !begin_completion(request, HCA_OP_RECV, is_staged ? CQE_STAGED : 0, &completion))
        return VERDICT(DROPPED, QP_NOT_READY, HCA_QPS_ERR);
    if (is_staged)
        target = (struct buffer){ .bytes = completion.data };
    enum copy_result copied = dma_copy(view->actor, &target, &packet->payload, packet->length,
                                       is_staged ? NULL : &view->ctx->state, &request->why);
    if (copied != COPIED || !is_last)
        return verdict_of_copy(request, copied, RECEIVE_UNUSABLE);
    receiver.pd = request->pd;
    if (unlikely(packet->traits & PACKET_INVALIDATE) &&
        !key_invalidate(view->actor, &receiver, packet->imm_data, true, &request->why))
        return ACCESS_DENIED;
    return finish_completion(request, &completion);
}

static NOINLINE enum verdict execute_write(struct request *request)
{
    const struct qp_view *view = request->view;
    const struct packet *packet = request->packet;
    struct responder *responder = request->responder;
    if (packet->traits & PACKET_FIRST)
        responder->target = packet->remote;
    struct hca_sge range = responder->target;
    struct buffer target = remote_buffer(request, &range, HCA_ACCESS_REMOTE_WRITE);
    uint64_t received = (uint64_t)responder->received + packet->length;
    if (unlikely(packet->traits & PACKET_LAST ? received != range.length : received >= range.length))
        return VERDICT(INVALID_REQUEST, OUT_OF_SEQUENCE, packet->psn);
    enum verdict verdict = packet->traits & PACKET_FIRST ? check_remote_access(request, &target) : EXECUTED;
    if (verdict == EXECUTED && packet->traits & PACKET_IMMEDIATE)
        verdict = claim_receive(request);
    if (verdict != EXECUTED)
        return verdict;

    target.offset = responder->received;
    enum copy_result copied =
        dma_copy(view->actor, &target, &packet->payload, packet->length, &view->ctx->state, &request->why);
    if (copied != COPIED || !(packet->traits & PACKET_IMMEDIATE))
        return verdict_of_copy(request, copied, ACCESS_DENIED);
    struct completion completion;
    if (!begin_completion(request, HCA_OP_RECV_RDMA_WITH_IMM, 0, &completion))
        return VERDICT(DROPPED, QP_NOT_READY, HCA_QPS_ERR);
    return finish_completion(request, &completion);
}

static enum verdict check_depth(struct request *request)
{
    uint32_t depth = read_depth(request->view, request->view->ctx->attr.max_dest_rd_atomic);
    if (unlikely(request->packet->reads_open > depth))
        return VERDICT(INVALID_REQUEST, TOO_MANY_READS, request->packet->reads_open, depth);
    return EXECUTED;
}

/* The data is not copied here, but when the response is delivered. */
static NOINLINE enum verdict check_read(struct request *request)
{
    struct buffer source = remote_buffer(request, &request->packet->remote, HCA_ACCESS_REMOTE_READ);
    return check_remote_access(request, &source);
}

static NOINLINE enum verdict execute_atomic(struct request *request)
{
    const struct qp_view *view = request->view;
    const struct packet *packet = request->packet;
    struct buffer target =
        remote_buffer(request, &packet->remote, is_atomic(packet) ? HCA_ACCESS_REMOTE_ATOMIC : HCA_ACCESS_REMOTE_WRITE);
    if (packet->remote.addr % sizeof(uint64_t))
        return VERDICT(INVALID_REQUEST, MISALIGNED, packet->remote.addr);
    enum verdict verdict = check_remote_access(request, &target);
    if (verdict != EXECUTED)
        return verdict;
    enum copy_result result = atomic_execute(view, packet, &target, &request->old_value, &request->why);
    if (result == COPIED && is_atomic(packet))
        view->ctx->atomic_results[request->responder->next_result++ % results_kept(view->node)] =
            (struct atomic_result){ packet->psn + 1, request->old_value };
    return verdict_of_copy(request, result == COPY_BAD_SOURCE ? COPY_BAD_TARGET : result, ACCESS_DENIED);
}

/* All but the last packet of a message must fill the MTU exactly. */
static bool fits_mtu(const struct packet *packet, uint32_t mtu)
{
    uint32_t bytes = packet->kind == HCA_PACKET_READ ? packet->remote.length : packet->length;
    return packet->mtu == mtu || (packet->traits & PACKET_LAST && bytes <= MIN(packet->mtu, mtu));
}

static enum verdict execute(struct request *request)
{
    const struct packet *packet = request->packet;
    struct responder *responder = request->responder;
    if (unlikely(packet->traits & PACKET_FIRST ? responder->in_message
                                               : !responder->in_message || responder->message_kind != packet->kind))
        return VERDICT(INVALID_REQUEST, OUT_OF_SEQUENCE, packet->psn);
    if (unlikely(!fits_mtu(packet, path_mtu(request->view))))
        return VERDICT(INVALID_REQUEST, MTU_MISMATCH, packet->mtu, path_mtu(request->view));
    if (packet->traits & PACKET_FIRST)
        responder->received = 0;

    enum verdict verdict;
    if (packet->kind == HCA_PACKET_SEND)
        verdict = execute_send(request);
    else if (packet->kind == HCA_PACKET_WRITE)
        verdict = execute_write(request);
    else if (packet->kind == HCA_PACKET_ATOMIC_WRITE || (verdict = check_depth(request)) == EXECUTED)
        verdict = packet->kind == HCA_PACKET_READ ? check_read(request) : execute_atomic(request);
    if (likely(verdict == EXECUTED)) {
        responder->expected_psn = (packet->psn + packet->count) & PSN_MASK;
        responder->received += packet->length;
        responder->in_message = !(packet->traits & PACKET_LAST);
        responder->msn += !responder->in_message;
        responder->message_kind = packet->kind;
        responder->nak_sent = false;
    }
    return verdict;
}

/*
 * As in rxe's duplicate_request(): a SEND or WRITE is only acknowledged again (C9-105), a READ is read again, and an
 * atomic gets its saved result, or is dropped if that is gone.
 */
static NOINLINE enum verdict handle_duplicate(struct request *request)
{
    const struct packet *packet = request->packet;
    const struct qp_view *view = request->view;
    request->responder->duplicates++;
    request->why = CAUSE_AT(view, PSN_BEHIND, packet->psn, request->responder->expected_psn);
    if (packet->kind == HCA_PACKET_READ)
        return fits_mtu(packet, path_mtu(view)) && check_read(request) == EXECUTED ? DUPLICATE : DROPPED;
    if (!is_atomic(packet))
        return DUPLICATE;
    /* Newest first, since PSNs wrap. */
    for (uint32_t age = 1; age <= results_kept(view->node); age++) {
        const struct atomic_result *kept =
            &view->ctx->atomic_results[(request->responder->next_result - age) % results_kept(view->node)];
        if (kept->psn_plus_one == packet->psn + 1) {
            request->old_value = kept->value;
            return DUPLICATE;
        }
    }
    return DROPPED;
}

static enum verdict find_receive_queue(struct request *request)
{
    const struct qp_view *view = request->view;
    request->pd = view->qp->init.pd;
    request->srq = view->qp->init.srq ? at(view->actor, view->qp->init.srq) : NULL;
    if (likely(view->qp->init.type != HCA_QPT_XRC_RECV))
        return EXECUTED;
    struct responder *responder = request->responder;
    request->srq = table_get(view->actor, &view->node->srqs, request->packet->srq_number);
    if (!request->srq || request->srq->attr.xrcd != view->qp->init.xrcd ||
        (responder->has_claim && responder->claim.srq_serial != request->srq->serial))
        return VERDICT(INVALID_REQUEST, NO_SUCH_SRQ, request->packet->srq_number);
    request->pd = request->srq->attr.pd;
    return EXECUTED;
}

/* A gap gets one NAK until it is filled. `rest` is room for the new part of a run that begins with duplicates. */
static enum verdict handle_reliable(struct request *request, struct packet *rest)
{
    const struct packet *packet = request->packet;
    struct responder *responder = request->responder;
    int32_t lead = psn_distance(packet->psn, responder->expected_psn);
    if (unlikely(lead > 0))
        return VERDICT(responder->nak_sent ? DROPPED : SEQUENCE_ERROR, PSN_AHEAD, packet->psn, responder->expected_psn);
    enum verdict verdict = find_receive_queue(request);
    if (unlikely(lead < 0)) {
        if (verdict != EXECUTED)
            return DROPPED;
        if (packet->kind > HCA_PACKET_WRITE || packet->count <= (uint32_t)-lead)
            return handle_duplicate(request);
        *rest = packet_tail(packet, (uint32_t)-lead);
        request->packet = rest;
    }
    return verdict == EXECUTED ? execute(request) : verdict;
}

/* After a gap or a refusal, UC silently drops packets until the first of a new message (rxe: drop_msg). */
static NOINLINE enum verdict handle_uc(struct request *request)
{
    const struct packet *packet = request->packet;
    struct responder *responder = request->responder;
    if (packet->traits & PACKET_FIRST || packet->psn != responder->expected_psn)
        responder->in_message = false;
    find_receive_queue(request);
    enum verdict verdict = execute(request);
    if (verdict == EXECUTED || verdict >= RECEIVE_TOO_SHORT)
        return verdict;
    responder->in_message = false;
    return DROPPED;
}

/* The part of a verdict that changes the responder, and so needs its lock. Returns the verdict that stands. */
static NOINLINE enum verdict apply_verdict(struct request *request, enum verdict verdict)
{
    const struct qp_view *view = request->view;
    struct responder *responder = request->responder;
    if (verdict > DUPLICATE && verdict != SOURCE_UNREADABLE && !receives_in(load(&view->ctx->state))) {
        /* The QP stopped meanwhile, and its MRs may be gone too. Its flush may have missed our claim. */
        receive_return_claim(view);
        return VERDICT(DROPPED, QP_NOT_READY, HCA_QPS_ERR);
    }
    if (verdict == SEQUENCE_ERROR || verdict == RECEIVER_NOT_READY)
        responder->nak_sent = true;
    if (verdict == INVALID_REQUEST || verdict == ACCESS_DENIED)
        qp_raise_error(view, &request->why, verdict == ACCESS_DENIED ? HCA_EVENT_QP_ACCESS_ERR : HCA_EVENT_QP_REQ_ERR);
    if (verdict >= RECEIVE_TOO_SHORT && verdict <= RECEIVE_FAILED_BY_RULE) {
        enum hca_wc_status status = verdict == RECEIVE_FAILED_BY_RULE ? request->packet->syndrome
                                    : verdict == RECEIVE_TOO_SHORT    ? HCA_WC_LOC_LEN_ERR
                                                                      : HCA_WC_LOC_PROT_ERR;
        receive_fail(view, request->srq, responder->claim.index, status, &request->why);
        responder->has_claim = false;
        if (!request->srq)
            store(&responder->taken, responder->claim.index + 1);
        qp_set_error(view, &request->why, status);
    }
    return verdict;
}

/*
 * The QP stopped while the request was being executed. Often its owner saw the message and is done, and hardware would
 * have responded long before. But if the receive was flushed first, the sender must not be told of success.
 */
COLD static bool may_still_respond(const struct request *request, enum verdict verdict, uint32_t receive)
{
    const struct packet *packet = request->packet;
    if (verdict != EXECUTED || packet->kind == HCA_PACKET_READ)
        return false;
    uint64_t first_flushed = atomic_load(&request->view->ctx->first_flushed);
    if (!first_flushed || (packet->kind != HCA_PACKET_SEND && !(packet->traits & PACKET_IMMEDIATE)))
        return true;
    return !request->srq && (int32_t)(receive - (uint32_t)(first_flushed - 1)) < 0;
}

bool responder_receive(const struct qp_view *view, const struct packet *packet, const struct qp_view *sender,
                       struct hca_cause *why)
{
    struct responder *responder = &view->ctx->responder;
    struct thread_slot *slot = view->actor->thread_slot;
    struct request request;
    struct packet rest;
    request.view = view;
    request.packet = packet;
    request.responder = responder;
    request.old_value = 0;

    slot->visiting_node = view->qp->node;
    slot->visiting_qp = view->qp->index;
    if (unlikely(!try_lock(view->actor, &responder->lock))) {
        packet_drop(view->actor, packet, CAUSE_AT(view, RESPONDER_BUSY));
        return true;
    }
    if (unlikely(!responder->established)) {
        responder->established = true;
        if (load(&view->ctx->state) == HCA_QPS_RTR)
            qp_raise(view, HCA_EVENT_COMM_EST, NULL);
    }
    enum verdict verdict = is_reliable(view->qp->init.type) ? handle_reliable(&request, &rest) : handle_uc(&request);
    if (unlikely(verdict != EXECUTED))
        verdict = apply_verdict(&request, verdict);
    uint32_t expected_psn = responder->expected_psn, receive = responder->claim.index;
    atomic_exchange(&responder->lock, 0);

    uint32_t state = load(&view->ctx->state);
    if (unlikely(verdict <= DUPLICATE && !receives_in(state)) && !may_still_respond(&request, verdict, receive)) {
        request.why = CAUSE_AT(view, QP_NOT_READY,
                               HCA_QPS_ERR); /* ERR even if it is in RESET now, or the sender would seem early */
        verdict = DROPPED;
    }
    if (likely(sender && verdict == EXECUTED))
        path_cache_acknowledge(sender, view, expected_psn - 1);
    else
        respond_to_request(&request, verdict, expected_psn);
    if (unlikely(verdict == SOURCE_UNREADABLE))
        *why = request.why;
    return verdict != SOURCE_UNREADABLE;
}
