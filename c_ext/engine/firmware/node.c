/*
 * Nodes, and what a subnet manager sets in them: addresses, port states and forwarding tables.
 *
 * The firmware calls the setters from whichever actor carries an SMP. So they take no lock and allocate nothing, and a
 * change of state is one atomic step.
 */
#include "audit/trace.h"
#include "management.h"

#define DEFAULT_PKEY 0xffff

static size_t records_stride(const struct hca_node_config *config)
{
    return sizeof(struct port_records) + (config->is_switch ? config->num_ports + 1u : 1) * sizeof(uint8_t[8]);
}

struct port_records *port_records(const struct hca_actor *actor, const struct port *port)
{
    const struct node *node = port_node(actor, port);
    return (struct port_records *)((char *)at(actor, node->records) + port->number * records_stride(&node->config));
}

static void port_init(struct hca_actor *actor, struct node *node, uint8_t number, hca_ref pkeys)
{
    const struct hca_node_config *config = &node->config;
    struct port *port = &node->ports[number];
    *port = (struct port){
        .node = ref_of(actor, node),
        .number = number,
        .index = actor->fabric->ports++,
        .pkeys = pkeys,
        .info = { .state = number ? HCA_PORT_DOWN : HCA_PORT_ACTIVE,
                  .phys_state = number ? HCA_PHYS_POLLING : HCA_PHYS_LINK_UP,
                  .active_mtu = config->max_mtu,
                  .capabilities = COMMON_CAPABILITIES | (config->is_switch ? 0 : HCA_CAPABILITIES),
                  .settings.gid_prefix = DEFAULT_GID_PREFIX,
                  .guid = config->guid + (config->is_switch ? 0 : number) },
    };
    port_set_supported(port, config->width, config->speed);
    if (end_port(actor, port) == port)
        *(uint16_t *)at(actor, pkeys) = DEFAULT_PKEY;
}

uint32_t hca_ports_left(struct hca_actor *actor)
{
    return HCA_MAX_PORTS - actor->fabric->ports;
}

/* A failure leaves its blocks behind, since nodes are never freed and the arena is full anyway. */
hca_ref hca_node_create(struct hca_actor *actor, const struct hca_node_config *config)
{
    assert(config->pkey_table_size && config->max_qp_rd_atom <= HCA_MAX_RD_ATOMIC);
    size_t ports = config->num_ports + 1u;
    size_t pkeys_offset = sizeof(struct node) + ports * sizeof(struct port);
    size_t pkey_lines = (config->pkey_table_size * sizeof(uint16_t) + LINE - 1) / LINE;
    if (ports > hca_ports_left(actor))
        return 0;
    hca_ref ref = arena_alloc(actor, pkeys_offset + ports * pkey_lines * LINE);
    if (!ref)
        return 0;
    struct node *node = at(actor, ref);
    node->config = *config;
    node->records = arena_alloc(actor, ports * records_stride(config));
    if (config->is_switch) {
        node->routes = arena_alloc(actor, HCA_FIRST_MULTICAST_LID);
        node->multicast_routes = arena_alloc(actor, (MULTICAST_LIDS + 1) * sizeof(struct port_set));
    }
    if (!node->records || !(config->is_switch ? node->routes && node->multicast_routes : mtt_init(actor, node)))
        return 0;
    for (size_t number = !config->is_switch; number < ports; number++)
        port_init(actor, node, (uint8_t)number, (hca_ref)(ref + pkeys_offset / LINE + number * pkey_lines));
    hca_invalidate_routes(actor);
    return ref;
}

void hca_port_set_guid(struct hca_actor *actor, hca_ref node, uint8_t port, uint64_t guid)
{
    port_at(actor, node, port)->info.guid = guid;
}

const struct hca_port_info *hca_port_info(struct hca_actor *actor, hca_ref node, uint8_t port)
{
    return &port_at(actor, node, port)->info;
}

const uint16_t *hca_port_pkeys(struct hca_actor *actor, hca_ref node, uint8_t port)
{
    return at(actor, port_at(actor, node, port)->pkeys);
}

void raise_event(struct hca_actor *actor, const struct node *node, enum hca_event event, uint32_t object,
                 uint64_t cookie, const struct hca_cause *cause)
{
    report_to_supervisor(actor, (struct hca_report){ .kind = HCA_REPORT_EVENT,
                                                     .code = event,
                                                     .node = node->config.id,
                                                     .object = object,
                                                     .cookie = cookie,
                                                     .cause = cause ? *cause : (struct hca_cause){ 0 } });
}

static void raise_port_event(struct hca_actor *actor, const struct port *port, enum hca_event event)
{
    struct node *node = port_node(actor, port);
    if (!node->config.is_switch)
        raise_event(actor, node, event, port->number, 0, NULL);
}

/* For whoever has just moved the port to `state`. */
void port_announce(struct hca_actor *actor, struct port *port, enum hca_port_state state)
{
    hca_invalidate_routes(actor);
    TRACE(actor, port_state, actor, port, state);
    /* A large fabric has thousands of switch ports. Only the built-in SM waits for one, and only for ACTIVE. */
    if (port_node(actor, port)->config.is_switch && state > HCA_PORT_INIT &&
        (state == HCA_PORT_ARMED || !is_supervisor(actor)))
        return;
    report_to_supervisor(actor, (struct hca_report){ .kind = HCA_REPORT_PORT_STATE,
                                                     .code = state,
                                                     .node = port_node(actor, port)->config.id,
                                                     .object = port->number });
    if (state == HCA_PORT_ACTIVE)
        raise_port_event(actor, port, HCA_EVENT_PORT_ACTIVE);
    if (state == HCA_PORT_DOWN ||
        (state == HCA_PORT_INIT && port_node(actor, port)->config.quirks.reports_init_as_error))
        raise_port_event(actor, port, HCA_EVENT_PORT_ERR);
}

/* The HCA behind a switch's port 0, or 0. */
static hca_ref processor_of(const struct hca_actor *actor, const struct port *port)
{
    return !port->number && port->peer ? ((struct port *)at(actor, port->peer))->node : 0;
}

void hca_switch_embed(struct hca_actor *actor, hca_ref node, hca_ref hca)
{
    struct port *management = port_at(actor, node, 0), *embedded = port_at(actor, hca, 1);
    embedded->info = management->info;
    embedded->is_embedded = true;
    uint32_t pkeys = port_node(actor, management)->config.pkey_table_size;
    assert(pkeys <= port_node(actor, embedded)->config.pkey_table_size);
    memcpy(at(actor, embedded->pkeys), at(actor, management->pkeys), pkeys * sizeof(uint16_t));
    embedded->peer = ref_of(actor, management);
    management->peer = ref_of(actor, embedded);
}

void hca_port_configure(struct hca_actor *actor, hca_ref node, uint8_t number, const struct hca_port_settings *settings,
                        bool reregister)
{
    struct port *port = port_at(actor, node, number);
    struct hca_port_settings old = port->info.settings;
    port->info.settings = *settings;
    hca_invalidate_routes(actor);
    if (processor_of(actor, port))
        hca_port_configure(actor, processor_of(actor, port), 1, settings, reregister);
    if (reregister)
        raise_port_event(actor, port, HCA_EVENT_CLIENT_REREGISTER);
    if (settings->lid != old.lid || settings->lmc != old.lmc)
        raise_port_event(actor, port, HCA_EVENT_LID_CHANGE);
    if (settings->gid_prefix != old.gid_prefix)
        raise_port_event(actor, port, HCA_EVENT_GID_CHANGE);
    bool has_other_sm = old.sm_lid && (settings->sm_lid != old.sm_lid || settings->sm_sl != old.sm_sl);
    if (has_other_sm && port_node(actor, port)->config.quirks.reports_sm_change)
        raise_port_event(actor, port, HCA_EVENT_SM_CHANGE);
}

bool hca_port_set_state(struct hca_actor *actor, hca_ref node, uint8_t number, enum hca_port_state state)
{
    struct port *port = port_at(actor, node, number);
    if (state == HCA_PORT_DOWN) { /* The link trains again by itself. */
        link_train(actor, port, true);
        return true;
    }
    uint8_t from = (uint8_t)(state - 1);
    if ((state != HCA_PORT_ARMED && state != HCA_PORT_ACTIVE) ||
        !__atomic_compare_exchange_n(&port->info.state, &from, state, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
        return false;
    port_announce(actor, port, state);
    return true;
}

void hca_port_set_pkeys(struct hca_actor *actor, hca_ref node, uint8_t number, uint32_t first, const uint16_t *pkeys,
                        uint32_t count)
{
    struct port *port = port_at(actor, node, number);
    assert(first + count <= node_at(actor, node)->config.pkey_table_size);
    uint16_t *entries = (uint16_t *)at(actor, port->pkeys) + first;
    bool differs = memcmp(entries, pkeys, count * sizeof(*pkeys));
    memcpy(entries, pkeys, count * sizeof(*pkeys));
    hca_invalidate_routes(actor);
    if (processor_of(actor, port))
        hca_port_set_pkeys(actor, processor_of(actor, port), 1, first, pkeys, count);
    if (differs || port_node(actor, port)->config.quirks.reports_same_pkeys)
        raise_port_event(actor, port, HCA_EVENT_PKEY_CHANGE);
}

void hca_switch_set_routes(struct hca_actor *actor, hca_ref node, uint32_t first_lid, const uint8_t *ports,
                           uint32_t count)
{
    assert(first_lid + count <= HCA_FIRST_MULTICAST_LID);
    uint8_t *routes = at(actor, node_at(actor, node)->routes);
    for (uint32_t i = 0; i < count; i++)
        routes[first_lid + i] = (uint8_t)~ports[i];
    hca_invalidate_routes(actor);
}

void hca_switch_set_top_lid(struct hca_actor *actor, hca_ref node, uint16_t lid)
{
    assert(lid < HCA_FIRST_MULTICAST_LID);
    node_at(actor, node)->top_lid = lid;
    hca_invalidate_routes(actor);
}

void hca_switch_set_multicast(struct hca_actor *actor, hca_ref node, uint16_t mlid, uint8_t port, bool member)
{
    assert(mlid >= HCA_FIRST_MULTICAST_LID);
    uint16_t *mask = &multicast_route(actor, at(actor, node), mlid)->masks[port / PORTS_PER_MASK];
    unsigned bit = 1u << port % PORTS_PER_MASK;
    *mask = (uint16_t)(member ? *mask | bit : *mask & ~bit);
}
