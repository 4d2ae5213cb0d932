/* Traps. A port has one outstanding, and sends it again each subnet timeout until the SM represses it. */
#include "management.h"

#define ATTRIBUTE_NOTICE 0x02
#define TIMEOUT_UNIT_NS INT64_C(4096)
#define SHORTEST_TIMEOUT 12
#define MAX_SENDS 16 /* so that a fabric whose SM has gone falls idle */

enum {
    NOTICE_IS_GENERIC = FIELD(0, 1),
    NOTICE_TYPE = FIELD(1, 7),
    NOTICE_PRODUCER = FIELD(8, 24),
    NOTICE_NUMBER = FIELD(32, 16),
    NOTICE_ISSUER_LID = FIELD(48, 16),
    LINK_CHANGE_LID = FIELD(80, 16),
    LOCAL_CHANGE_LID = FIELD(96, 16),
    LOCAL_CHANGE_CAPABILITIES = FIELD(128, 32),
};

enum { TYPE_URGENT = 1, TYPE_INFORMATIONAL = 4 };
enum { TRAP_LINK_CHANGE = 128, TRAP_LOCAL_CHANGE = 144 };

/* The caller has filled in the Notice's DataDetails. */
static void trap_raise(struct hca_actor *actor, struct port *port, struct mad_packet *trap, uint8_t type,
                       uint16_t number)
{
    const struct hca_port_settings *settings = &port->info.settings;
    if (!settings->sends_traps)
        return;
    uint8_t *notice = trap->bytes + MAD_DATA;
    uint64_t tid = new_serial(actor);
    put(trap->bytes, MAD_BASE_VERSION, 1);
    put(trap->bytes, MAD_CLASS, CLASS_SUBNET);
    put(trap->bytes, MAD_CLASS_VERSION, 1);
    put(trap->bytes, MAD_METHOD, METHOD_TRAP);
    put(trap->bytes, MAD_TID, tid);
    put(trap->bytes, MAD_ATTRIBUTE, ATTRIBUTE_NOTICE);
    put(notice, NOTICE_IS_GENERIC, 1);
    put(notice, NOTICE_TYPE, type);
    put(notice, NOTICE_PRODUCER, node_type(port_node(actor, port)));
    put(notice, NOTICE_NUMBER, number);
    put(notice, NOTICE_ISSUER_LID, settings->lid);
    store(&port_records(actor, port)->trap, tid);
    mad_address(actor, trap, port, &(struct hca_av){ 0 });
    firmware_send_later(actor, &trap->packet, path_timing(actor, port, settings->sm_lid).latency_ns);
}

/* The PSN, which nobody checks in a datagram, counts the sends. */
void trap_transmit(struct hca_actor *actor, struct packet *trap)
{
    const struct hca_port_settings *settings = &trap->source->info.settings;
    if (!settings->sends_traps || load(&port_records(actor, trap->source)->trap) != get(trap->payload.bytes, MAD_TID))
        return;
    struct packet sent = *trap;
    sent.slid = settings->lid;
    sent.av = &(struct hca_av){ .dlid = settings->sm_lid, .sl = settings->sm_sl };
    wire_send(actor, &sent, IGNORED_CAUSE);
    if (++trap->psn < MAX_SENDS)
        firmware_send_later(actor, trap, TIMEOUT_UNIT_NS << MAX(settings->subnet_timeout, SHORTEST_TIMEOUT));
}

void trap_repress(struct hca_actor *actor, struct port *port, uint64_t tid)
{
    atomic_compare_exchange_strong(&port_records(actor, port)->trap, &tid, 0);
}

void trap_link_change(struct hca_actor *actor, struct node *node)
{
    struct mad_packet trap = { 0 };
    node->port_state_changed = true;
    put(trap.bytes + MAD_DATA, LINK_CHANGE_LID, node->ports->info.settings.lid);
    trap_raise(actor, node->ports, &trap, TYPE_URGENT, TRAP_LINK_CHANGE);
}

void hca_port_set_capabilities(struct hca_actor *actor, hca_ref node, uint8_t number, uint32_t set, uint32_t clear)
{
    struct port *port = outer_port(actor, port_at(actor, node, number));
    uint32_t old = __atomic_fetch_or(&port->info.capabilities, set, __ATOMIC_RELAXED);
    uint32_t new = __atomic_and_fetch(&port->info.capabilities, ~clear, __ATOMIC_RELAXED);
    if (new == old)
        return;
    hca_invalidate_routes(actor);
    struct mad_packet trap = { 0 };
    put(trap.bytes + MAD_DATA, LOCAL_CHANGE_LID, port->info.settings.lid);
    put(trap.bytes + MAD_DATA, LOCAL_CHANGE_CAPABILITIES, new);
    trap_raise(actor, port, &trap, TYPE_INFORMATIONAL, TRAP_LOCAL_CHANGE);
}
