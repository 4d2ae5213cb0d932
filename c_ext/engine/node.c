/* The port state machine, links and forwarding tables: everything that a subnet manager or a cable changes. */
#include "node.h"
#include "memory.h"

#define DEFAULT_PKEY 0xffff

static struct port *port_at(const struct hca_actor *actor, hca_ref node_ref, uint8_t number)
{
    struct node *node = at(actor, node_ref);
    assert(number <= node->config.num_ports);
    return &node->ports[number];
}

hca_ref hca_node_create(struct hca_actor *actor, const struct hca_node_config *config)
{
    assert(config->pkey_table_size && config->max_qp_rd_atom <= HCA_MAX_RD_ATOMIC);
    size_t ports = config->num_ports + 1u;
    size_t pkeys_offset = sizeof(struct node) + ports * sizeof(struct port);
    size_t pkey_lines = (config->pkey_table_size * sizeof(uint16_t) + LINE - 1) / LINE;
    size_t bytes = pkeys_offset + ports * pkey_lines * LINE;
    hca_ref ref = arena_alloc(actor, bytes);
    if (!ref)
        return 0;
    struct node *node = at(actor, ref);
    node->config = *config;
    if (!config->is_switch && !mtt_init(actor, node)) {
        arena_free(actor, ref, bytes);
        return 0;
    }
    for (size_t number = 0; number < ports; number++) {
        struct port *port = &node->ports[number];
        bool is_management = config->is_switch && !number;
        *port = (struct port){
            .node = ref,
            .number = (uint8_t)number,
            .pkeys = (hca_ref)(ref + pkeys_offset / LINE + number * pkey_lines),
            .info = { .state = is_management ? HCA_PORT_ACTIVE : HCA_PORT_DOWN,
                      .phys_state = is_management ? HCA_PHYS_LINK_UP : HCA_PHYS_POLLING,
                      .active_mtu = config->max_mtu,
                      .settings.gid_prefix = DEFAULT_GID_PREFIX,
                      .guid = config->guid + (config->is_switch ? 0 : number) },
        };
        *(uint16_t *)at(actor, port->pkeys) = DEFAULT_PKEY;
    }
    return ref;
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
    notify_driver(actor, (struct hca_notice){ .kind = HCA_NOTICE_EVENT,
                                              .code = event,
                                              .node = node->config.id,
                                              .object = object,
                                              .cookie = cookie,
                                              .cause = cause ? *cause : (struct hca_cause){ 0 } });
}

static const struct hca_quirks *quirks_of(const struct hca_actor *actor, const struct port *port)
{
    return &port_node(actor, port)->config.quirks;
}

static void raise_port_event(struct hca_actor *actor, const struct port *port, enum hca_event event)
{
    struct node *node = port_node(actor, port);
    if (!node->config.is_switch)
        raise_event(actor, node, event, port->number, 0, NULL);
}

static void port_enter(struct hca_actor *actor, struct port *port, enum hca_port_state state)
{
    if (port->info.state == state)
        return;
    port->info.state = state;
    notify_driver(actor, (struct hca_notice){ .kind = HCA_NOTICE_PORT_STATE,
                                              .code = state,
                                              .node = port_node(actor, port)->config.id,
                                              .object = port->number });
    if (state == HCA_PORT_ACTIVE)
        raise_port_event(actor, port, HCA_EVENT_PORT_ACTIVE);
    if (state == HCA_PORT_DOWN || (state == HCA_PORT_INIT && quirks_of(actor, port)->reports_init_as_error))
        raise_port_event(actor, port, HCA_EVENT_PORT_ERR);
}

void hca_link_create(struct hca_actor *actor, hca_ref node, uint8_t port, hca_ref peer, uint8_t peer_port,
                     uint32_t rate_mbps)
{
    struct port *near = port_at(actor, node, port), *far = port_at(actor, peer, peer_port);
    assert(!near->peer && !far->peer && rate_mbps);
    near->peer = ref_of(actor, far);
    far->peer = ref_of(actor, near);
    near->info.rate_mbps = far->info.rate_mbps = rate_mbps;
    near->info.active_mtu = far->info.active_mtu = MIN(near->info.active_mtu, far->info.active_mtu);
}

void hca_switch_embed(struct hca_actor *actor, hca_ref node, hca_ref hca)
{
    struct port *management = port_at(actor, node, 0), *embedded = port_at(actor, hca, 1);
    embedded->info = management->info;
    embedded->peer = ref_of(actor, management);
    management->peer = ref_of(actor, embedded);
}

void hca_link_set(struct hca_actor *actor, hca_ref node, uint8_t port, bool up)
{
    struct port *near = port_at(actor, node, port);
    if (!near->peer || up == (near->info.phys_state == HCA_PHYS_LINK_UP))
        return;
    struct port *ends[] = { near, at(actor, near->peer) };
    for (int i = 0; i < 2; i++) {
        ends[i]->info.phys_state = up ? HCA_PHYS_LINK_UP : HCA_PHYS_POLLING;
        port_enter(actor, ends[i], up ? HCA_PORT_INIT : HCA_PORT_DOWN);
    }
}

void hca_port_configure(struct hca_actor *actor, hca_ref node, uint8_t number, const struct hca_port_settings *settings,
                        bool reregister)
{
    struct port *port = port_at(actor, node, number);
    struct hca_port_settings old = port->info.settings;
    port->info.settings = *settings;
    if (!number && port->peer)
        hca_port_configure(actor, ((struct port *)at(actor, port->peer))->node, 1, settings, reregister);
    if (reregister)
        raise_port_event(actor, port, HCA_EVENT_CLIENT_REREGISTER);
    if (settings->lid != old.lid || settings->lmc != old.lmc)
        raise_port_event(actor, port, HCA_EVENT_LID_CHANGE);
    if (settings->gid_prefix != old.gid_prefix)
        raise_port_event(actor, port, HCA_EVENT_GID_CHANGE);
    bool has_other_sm = old.sm_lid && (settings->sm_lid != old.sm_lid || settings->sm_sl != old.sm_sl);
    if (has_other_sm && quirks_of(actor, port)->reports_sm_change)
        raise_port_event(actor, port, HCA_EVENT_SM_CHANGE);
}

bool hca_port_set_state(struct hca_actor *actor, hca_ref node, uint8_t number, enum hca_port_state state)
{
    struct port *port = port_at(actor, node, number);
    if (state == HCA_PORT_DOWN) { /* The link trains again by itself. */
        bool was_up = port->info.phys_state == HCA_PHYS_LINK_UP;
        hca_link_set(actor, node, number, false);
        hca_link_set(actor, node, number, was_up);
        return true;
    }
    if ((state != HCA_PORT_ARMED && state != HCA_PORT_ACTIVE) || port->info.state != state - 1)
        return false;
    port_enter(actor, port, state);
    return true;
}

void hca_port_set_pkeys(struct hca_actor *actor, hca_ref node, uint8_t number, uint32_t first, const uint16_t *pkeys,
                        uint32_t count)
{
    struct port *port = port_at(actor, node, number);
    assert(first + count <= ((struct node *)at(actor, node))->config.pkey_table_size);
    uint16_t *entries = (uint16_t *)at(actor, port->pkeys) + first;
    bool differs = memcmp(entries, pkeys, count * sizeof(*pkeys));
    memcpy(entries, pkeys, count * sizeof(*pkeys));
    if (differs || quirks_of(actor, port)->reports_same_pkeys)
        raise_port_event(actor, port, HCA_EVENT_PKEY_CHANGE);
}

bool hca_switch_set_routes(struct hca_actor *actor, hca_ref ref, uint32_t first_lid, const uint8_t *ports,
                           uint32_t count)
{
    struct node *node = at(actor, ref);
    assert(first_lid + count <= HCA_FIRST_MULTICAST_LID);
    if (!node->routes && !(node->routes = arena_alloc(actor, HCA_FIRST_MULTICAST_LID)))
        return false;
    uint8_t *routes = at(actor, node->routes);
    for (uint32_t i = 0; i < count; i++)
        routes[first_lid + i] = (uint8_t)~ports[i];
    return true;
}

bool hca_switch_set_multicast(struct hca_actor *actor, hca_ref ref, uint16_t mlid, uint8_t port, bool member)
{
    struct node *node = at(actor, ref);
    struct port_set *members = table_ensure(actor, &node->multicast_routes, mlid, sizeof(*members));
    if (!members)
        return false;
    uint64_t bit = UINT64_C(1) << port % 64;
    members->words[port / 64] = member ? members->words[port / 64] | bit : members->words[port / 64] & ~bit;
    return true;
}
