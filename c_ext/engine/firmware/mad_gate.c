/*
 * A MAD gate lets a program send requests to the SMA and PMA without going through the supervisor. They take the wire
 * like any other. In real time the response comes back within the same call, and is caught just short of QP0 or QP1.
 */
#include "audit/trace.h"
#include "management.h"

struct mad_gate {
    hca_ref port;
    struct {
        _Atomic uint32_t tid_high; /* 0 for an agent that may not pass */
        uint8_t qp;
    } agents[HCA_MAD_AGENTS];
};

struct awaited_mad {
    const struct port *port;
    struct hca_mad *mad;
    bool has_come;
};

hca_ref hca_mad_gate_create(struct hca_actor *actor, hca_ref node, uint8_t port)
{
    hca_ref ref = arena_alloc(actor, sizeof(struct mad_gate));
    if (ref)
        ((struct mad_gate *)at(actor, ref))->port = ref_of(actor, port_at(actor, node, port));
    return ref;
}

void hca_mad_gate_destroy(struct hca_actor *actor, hca_ref gate)
{
    arena_retire(actor, gate, sizeof(struct mad_gate));
}

void hca_mad_gate_admit(struct hca_actor *actor, hca_ref ref, uint32_t agent, uint8_t qp, uint32_t tid_high)
{
    struct mad_gate *gate = at(actor, ref);
    assert(agent < HCA_MAD_AGENTS);
    gate->agents[agent].qp = qp;
    store(&gate->agents[agent].tid_high, tid_high);
}

bool catch_awaited_mad(struct hca_actor *actor, const struct port *port, const struct mad_packet *arrival)
{
    struct awaited_mad *awaited = actor->awaited;
    struct hca_mad *mad = awaited->mad;
    const struct packet *packet = &arrival->packet;
    if (awaited->has_come || port != awaited->port || packet->traits & PACKET_FAILS_RECV ||
        get(arrival->bytes, MAD_METHOD) != METHOD_GET_RESPONSE ||
        get(arrival->bytes, MAD_CLASS) != get(mad->bytes, MAD_CLASS) ||
        get(arrival->bytes, MAD_TID) != get(mad->bytes, MAD_TID))
        return false;
    TRACE(actor, arrival, actor, packet, port_node(actor, port), packet->dest_qp);
    memcpy(mad->bytes, arrival->bytes, HCA_MAD_BYTES);
    mad->lid = packet->slid;
    mad->sl = arrival->av.sl;
    mad->path_bits = (uint8_t)(arrival->av.dlid & port_path_bits(port));
    return awaited->has_come = true;
}

static bool asks_firmware(const struct hca_mad *mad)
{
    uint64_t method = get(mad->bytes, MAD_METHOD);
    if (method != METHOD_GET && method != METHOD_SET)
        return false;
    if (mad->qp == HCA_QPT_SMI)
        return is_smp(mad->bytes) && get(mad->bytes, MAD_ATTRIBUTE) != ATTRIBUTE_SM_INFO;
    return get(mad->bytes, MAD_CLASS) == CLASS_PERFORMANCE;
}

static enum hca_mad_fate pass(struct hca_actor *actor, struct mad_gate *gate, uint32_t agent, struct hca_mad *mad)
{
    struct port *port = at(actor, gate->port);
    uint32_t tid_high = agent < HCA_MAD_AGENTS ? load(&gate->agents[agent].tid_high) : 0;
    if (!tid_high || mad->qp != gate->agents[agent].qp || !asks_firmware(mad) ||
        mad->pkey_index >= port_node(actor, port)->config.pkey_table_size)
        return HCA_MAD_NOT_SENT;

    struct mad_packet request;
    struct awaited_mad awaited = { port, mad, false };
    put(mad->bytes, MAD_TID_HIGH, tid_high);
    memcpy(request.bytes, mad->bytes, HCA_MAD_BYTES);
    mad_address(actor, &request, port,
                &(struct hca_av){ .dlid = mad->lid, .sl = mad->sl & 0xf, .src_path_bits = mad->path_bits });
    request.packet.pkey = port_pkey(actor, port, mad->pkey_index);
    actor->awaited = &awaited;
    wire_send(actor, &request.packet, IGNORED_CAUSE);
    actor->awaited = NULL;
    return awaited.has_come ? HCA_MAD_ANSWERED : HCA_MAD_UNANSWERED;
}

enum hca_mad_fate hca_mad_send(struct hca_actor *actor, hca_ref gate, uint32_t agent, struct hca_mad *mad)
{
    enter(actor);
    fence();
    enum hca_mad_fate fate = pass(actor, at(actor, gate), agent, mad);
    leave(actor);
    return fate;
}
