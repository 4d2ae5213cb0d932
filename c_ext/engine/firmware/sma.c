/* The subnet management agent. Each handler applies a Set, and then describes what the node holds. */
#include "management.h"

#define PKEYS_PER_BLOCK 32
#define GUIDS_PER_BLOCK 8
#define MLIDS_PER_BLOCK 32
#define WORD(index) FIELD((index) * 16, 16)

static enum mad_status node_description(struct query *query)
{
    memcpy(query->data, query->node->config.description, HCA_DESCRIPTION_BYTES);
    return STATUS_OK;
}

static enum mad_status node_info(struct query *query)
{
    enum {
        BASE_VERSION = FIELD(0, 8),
        CLASS_VERSION = FIELD(8, 8),
        TYPE = FIELD(16, 8),
        PORTS = FIELD(24, 8),
        SYSTEM_GUID = FIELD(32, 64),
        NODE_GUID = FIELD(96, 64),
        PORT_GUID = FIELD(160, 64),
        PARTITION_CAP = FIELD(224, 16),
        DEVICE_ID = FIELD(240, 16),
        REVISION = FIELD(256, 32),
        LOCAL_PORT = FIELD(288, 8),
        VENDOR_ID = FIELD(296, 24),
    };
    const struct hca_node_config *config = &query->node->config;
    uint8_t *data = memset(query->data, 0, HCA_SMP_DATA_BYTES);
    put(data, BASE_VERSION, 1);
    put(data, CLASS_VERSION, 1);
    put(data, TYPE, node_type(query->node));
    put(data, PORTS, config->num_ports);
    put(data, SYSTEM_GUID, config->system_guid ?: config->guid);
    put(data, NODE_GUID, config->guid);
    put(data, PORT_GUID, end_port(query->actor, query->entry)->info.guid);
    put(data, PARTITION_CAP, config->pkey_table_size);
    put(data, DEVICE_ID, config->device_id);
    put(data, REVISION, config->revision);
    put(data, LOCAL_PORT, query->entry->number);
    put(data, VENDOR_ID, config->vendor_id);
    return STATUS_OK;
}

static enum mad_status switch_info(struct query *query)
{
    enum {
        LINEAR_CAP = FIELD(0, 16),
        MULTICAST_CAP = FIELD(32, 16),
        LINEAR_TOP = FIELD(48, 16),
        DEFAULT_PORTS_AND_LIFETIME = FIELD(64, 29),
        PORT_STATE_CHANGED = FIELD(93, 1),
    };
    struct node *node = query->node;
    uint8_t *data = query->data;
    bool is_refused = query->is_set && get(data, LINEAR_TOP) >= HCA_FIRST_MULTICAST_LID;
    if (query->is_set && !is_refused) {
        hca_switch_set_top_lid(query->actor, query->entry->node, (uint16_t)get(data, LINEAR_TOP));
        put(node->switch_info, DEFAULT_PORTS_AND_LIFETIME, get(data, DEFAULT_PORTS_AND_LIFETIME));
        if (get(data, PORT_STATE_CHANGED)) /* Writing a one clears it. */
            node->port_state_changed = false;
    }
    memcpy(data, node->switch_info, HCA_SMP_DATA_BYTES);
    put(data, LINEAR_CAP, HCA_FIRST_MULTICAST_LID);
    put(data, MULTICAST_CAP, MULTICAST_LIDS);
    put(data, LINEAR_TOP, node->top_lid);
    put(data, PORT_STATE_CHANGED, node->port_state_changed);
    return is_refused ? STATUS_BAD_VALUE : STATUS_OK;
}

/* A port takes no alias GUIDs. An SM sees that from the answer to its Set. */
static enum mad_status guid_info(struct query *query)
{
    if (query->modifier > (query->node->config.gid_table_size - 1u) / GUIDS_PER_BLOCK)
        return STATUS_BAD_VALUE;
    memset(query->data, 0, HCA_SMP_DATA_BYTES);
    put(query->data, FIELD(0, 64), query->modifier ? 0 : end_port(query->actor, query->entry)->info.guid);
    return STATUS_OK;
}

/* Switches enforce no partitions, so only their port 0 has a table. */
static enum mad_status pkey_table(struct query *query)
{
    const struct hca_node_config *config = &query->node->config;
    struct port *port = end_port(query->actor, query->entry);
    uint32_t first = (query->modifier & 0xffff) * PKEYS_PER_BLOCK;
    if (first >= config->pkey_table_size || (config->is_switch && query->modifier >> 16))
        return STATUS_BAD_VALUE;
    uint32_t count = MIN(PKEYS_PER_BLOCK, config->pkey_table_size - first);
    if (query->is_set) {
        uint16_t pkeys[PKEYS_PER_BLOCK];
        for (uint32_t i = 0; i < count; i++)
            pkeys[i] = (uint16_t)get(query->data, WORD(i));
        hca_port_set_pkeys(query->actor, port->node, port->number, first, pkeys, count);
    }
    for (uint32_t i = 0; i < PKEYS_PER_BLOCK; i++)
        put(query->data, WORD(i), i < count ? port_pkey(query->actor, port, first + i) : 0);
    return STATUS_OK;
}

/* For a table that steers nothing here, since links are never congested. */
static enum mad_status keep(struct query *query, uint8_t *table, size_t bytes)
{
    if (query->is_set)
        memcpy(table, query->data, bytes);
    memcpy(memset(query->data, 0, HCA_SMP_DATA_BYTES), table, bytes);
    return STATUS_OK;
}

static enum mad_status sl_to_vl(struct query *query)
{
    uint32_t modifier = query->node->config.is_switch ? query->modifier : 0;
    struct port *output = named_port(query, modifier & 0xff);
    if (!output || !named_port(query, modifier >> 8))
        return STATUS_BAD_VALUE;
    struct port_records *records = port_records(query->actor, output);
    return keep(query, records->sl_to_vl[modifier >> 8], sizeof(*records->sl_to_vl));
}

/* Block 1 begins the low-priority table and block 3 the high one. Neither is long enough to have a second. */
static enum mad_status vl_arbitration(struct query *query)
{
    struct port *port = named_port(query, query->node->config.is_switch ? query->modifier & 0xffff : 0);
    uint32_t block = query->modifier >> 16;
    if (!port || (block != 1 && block != 3))
        return STATUS_BAD_VALUE;
    struct port_records *records = port_records(query->actor, port);
    return keep(query, records->vl_arbitration[block / 2], sizeof(*records->vl_arbitration));
}

static enum mad_status linear_table(struct query *query)
{
    if (query->modifier >= HCA_FIRST_MULTICAST_LID / HCA_SMP_DATA_BYTES)
        return STATUS_BAD_VALUE;
    uint32_t first = query->modifier * HCA_SMP_DATA_BYTES;
    if (query->is_set)
        hca_switch_set_routes(query->actor, query->entry->node, first, query->data, HCA_SMP_DATA_BYTES);
    for (uint32_t i = 0; i < HCA_SMP_DATA_BYTES; i++)
        query->data[i] = stored_route(query->actor, query->node, first + i);
    return STATUS_OK;
}

static enum mad_status multicast_table(struct query *query)
{
    uint32_t position = query->modifier >> 28, first_port = position * PORTS_PER_MASK;
    uint32_t first = HCA_FIRST_MULTICAST_LID + (query->modifier & 0x1ff) * MLIDS_PER_BLOCK;
    if (first_port > query->node->config.num_ports)
        return STATUS_BAD_VALUE;
    for (uint32_t i = 0; i < MLIDS_PER_BLOCK; i++) {
        uint16_t mlid = (uint16_t)(first + i);
        for (uint32_t bit = 0; query->is_set && bit < PORTS_PER_MASK; bit++)
            if (first_port + bit <= query->node->config.num_ports)
                hca_switch_set_multicast(query->actor, query->entry->node, mlid, (uint8_t)(first_port + bit),
                                         get(query->data, WORD(i)) >> bit & 1);
        put(query->data, WORD(i), multicast_route(query->actor, query->node, mlid)->masks[position]);
    }
    return STATUS_OK;
}

static const struct {
    enum mad_status (*handle)(struct query *);
    bool is_read_only;
    bool needs_switch;
} attributes[] = {
    [0x10] = { node_description, .is_read_only = true },
    [0x11] = { node_info, .is_read_only = true },
    [0x12] = { switch_info, .needs_switch = true },
    [0x14] = { .handle = guid_info },
    [0x15] = { .handle = port_info },
    [0x16] = { .handle = pkey_table },
    [0x17] = { .handle = sl_to_vl },
    [0x18] = { .handle = vl_arbitration },
    [0x19] = { linear_table, .needs_switch = true },
    [0x1b] = { multicast_table, .needs_switch = true },
};

enum mad_status sma_answer(struct query *query, uint16_t id)
{
    if (id >= sizeof(attributes) / sizeof(*attributes) || !attributes[id].handle ||
        (attributes[id].is_read_only && query->is_set) ||
        (attributes[id].needs_switch && !query->node->config.is_switch))
        return STATUS_BAD_ATTRIBUTE;
    return attributes[id].handle(query);
}

uint16_t hca_sma_get(struct hca_actor *actor, hca_ref node, uint8_t port, uint16_t attribute, uint32_t modifier,
                     uint8_t *data)
{
    struct port *entry = outer_port(actor, port_at(actor, node, port));
    struct query query = { actor, port_node(actor, entry), entry, .modifier = modifier, .data = data };
    return sma_answer(&query, attribute);
}
