/*
 * Responses: each verdict becomes an ACK, a NAK, or the data of a READ or an atomic (rxe: acknowledge, read_reply).
 * Only reliable QPs respond. A sequence NAK carries the expected PSN, and any other NAK that of the refused packet.
 */
#include "responder.h"

static void prepare_response(const struct request *request, struct packet *response, enum hca_packet_kind kind,
                             uint32_t psn)
{
    const struct hca_qp_attr *attr = &request->view->ctx->attr;
    response->kind = kind;
    response->traits = 0;
    response->psn = psn & PSN_MASK;
    response->count = 1;
    response->length = 0;
    response->compare_add = request->old_value;
    response->origin = request->packet->origin;
    response->why = NULL;
    packet_set_address(response, request->view, &attr->av, attr->pkey_index);
}

static void respond_to_read(struct request *request)
{
    const struct packet *read = request->packet;
    uint32_t mtu = path_mtu(request->view), limit = run_limit(request->view->actor, mtu), offset = 0;
    do {
        struct packet response;
        prepare_response(request, &response, HCA_PACKET_READ_RESPONSE, read->psn + offset / mtu);
        response.mtu = (uint16_t)mtu;
        response.length = MIN(read->remote.length - offset, limit);
        response.count = packets_in(response.length, mtu);
        response.payload = remote_buffer(request, &read->remote, HCA_ACCESS_REMOTE_READ);
        response.payload.offset = offset;
        response.traits |= offset ? 0 : PACKET_FIRST;
        offset += response.length;
        response.traits |= offset == read->remote.length ? PACKET_LAST : 0;
        if (!wire_send(request->view->actor, &response, &request->why))
            return;
    } while (offset < read->remote.length);
}

static void respond(struct request *request, enum hca_packet_kind kind, uint32_t psn, uint8_t syndrome,
                    bool with_reason)
{
    struct packet response;
    if (!is_reliable(request->view->qp->init.type))
        return;
    prepare_response(request, &response, kind, psn);
    response.syndrome = syndrome;
    response.why = with_reason ? &request->why : NULL;
    wire_send(request->view->actor, &response, NULL);
}

NOINLINE void respond_to_request(struct request *request, enum verdict verdict, uint32_t expected_psn)
{
    static const uint8_t statuses[] = { [INVALID_REQUEST] = HCA_WC_REM_INV_REQ_ERR,
                                        [ACCESS_DENIED] = HCA_WC_REM_ACCESS_ERR,
                                        [RECEIVE_TOO_SHORT] = HCA_WC_REM_INV_REQ_ERR,
                                        [RECEIVE_UNUSABLE] = HCA_WC_REM_OP_ERR,
                                        [RECEIVE_FAILED_BY_RULE] = HCA_WC_REM_OP_ERR };
    const struct packet *packet = request->packet;
    switch (verdict) {
    case EXECUTED:
    case DUPLICATE:
        if (packet->kind == HCA_PACKET_READ)
            respond_to_read(request);
        else if (is_atomic(packet))
            respond(request, HCA_PACKET_ATOMIC_ACK, packet->psn, 0, false);
        else
            respond(request, HCA_PACKET_ACK, expected_psn - 1, 0, verdict == DUPLICATE);
        break;
    case SEQUENCE_ERROR:
        respond(request, HCA_PACKET_SEQUENCE_NAK, expected_psn, 0, true);
        break;
    case RECEIVER_NOT_READY:
        respond(request, HCA_PACKET_RNR_NAK, packet->psn, (uint8_t)request->view->ctx->attr.min_rnr_timer, true);
        break;
    case DROPPED:
        packet_drop(request->view->actor, packet, request->why);
        break;
    case SOURCE_UNREADABLE:
        break;
    default:
        respond(request, HCA_PACKET_FATAL_NAK, packet->psn, statuses[verdict], true);
    }
}
