/* The responder's answers: ACKs, NAKs and the data of READs and atomics. */
#include "responder.h"

static void prepare_answer(const struct request *request, struct packet *answer, enum hca_packet_kind kind,
                           uint32_t psn)
{
    const struct hca_qp_attr *attr = &request->view->ctx->attr;
    answer->kind = kind;
    answer->traits = 0;
    answer->psn = psn & PSN_MASK;
    answer->count = 1;
    answer->length = 0;
    answer->compare_add = request->old_value;
    answer->origin = request->packet->origin;
    answer->why = NULL;
    packet_address(answer, request->view, &attr->av, attr->pkey_index);
}

static void answer_read(struct request *request)
{
    const struct packet *read = request->packet;
    uint32_t mtu = path_mtu(request->view), limit = run_limit(request->view->actor, mtu), offset = 0;
    do {
        struct packet answer;
        prepare_answer(request, &answer, HCA_PACKET_READ_RESPONSE, read->psn + offset / mtu);
        answer.mtu = (uint16_t)mtu;
        answer.length = MIN(read->remote.length - offset, limit);
        answer.count = packets_in(answer.length, mtu);
        answer.payload = remote_buffer(request, &read->remote, HCA_ACCESS_REMOTE_READ);
        answer.payload.offset = offset;
        answer.traits |= offset ? 0 : PACKET_FIRST;
        offset += answer.length;
        answer.traits |= offset == read->remote.length ? PACKET_LAST : 0;
        if (!wire_send(request->view->actor, &answer, &request->why))
            return;
    } while (offset < read->remote.length);
}

static void answer(struct request *request, enum hca_packet_kind kind, uint32_t psn, uint8_t syndrome, bool with_reason)
{
    struct packet answer;
    if (!is_reliable(request->view->qp->init.type))
        return;
    prepare_answer(request, &answer, kind, psn);
    answer.syndrome = syndrome;
    answer.why = with_reason ? &request->why : NULL;
    wire_send(request->view->actor, &answer, NULL);
}

NOINLINE void answer_request(struct request *request, enum verdict verdict, uint32_t expected_psn)
{
    static const uint8_t statuses[] = { [INVALID_REQUEST] = HCA_WC_REM_INV_REQ_ERR,
                                        [ACCESS_DENIED] = HCA_WC_REM_ACCESS_ERR,
                                        [RECEIVE_TOO_SHORT] = HCA_WC_REM_INV_REQ_ERR,
                                        [RECEIVE_UNUSABLE] = HCA_WC_REM_OP_ERR,
                                        [RECEIVE_DOOMED] = HCA_WC_REM_OP_ERR };
    const struct packet *packet = request->packet;
    switch (verdict) {
    case EXECUTED:
    case DUPLICATE:
        if (packet->kind == HCA_PACKET_READ)
            answer_read(request);
        else if (is_atomic(packet))
            answer(request, HCA_PACKET_ATOMIC_ACK, packet->psn, 0, false);
        else
            answer(request, HCA_PACKET_ACK, expected_psn - 1, 0, verdict == DUPLICATE);
        break;
    case AHEAD:
        answer(request, HCA_PACKET_SEQUENCE_NAK, expected_psn, 0, true);
        break;
    case NOT_READY:
        answer(request, HCA_PACKET_RNR_NAK, packet->psn, (uint8_t)request->view->ctx->attr.min_rnr_timer, true);
        break;
    case IGNORED:
        packet_drop(request->view->actor, packet, request->why);
        break;
    case UNREADABLE:
        break;
    default:
        answer(request, HCA_PACKET_FATAL_NAK, packet->psn, statuses[verdict], true);
    }
}
