/* The performance management agent. Both counter attributes show the same counters, and the narrow ones saturate. */
#include "management.h"

#define DATA_BYTES (HCA_MAD_BYTES - MAD_DATA)
#define ALL_PORTS 0xff

enum { CLASS_PORT_INFO = 0x01, PORT_COUNTERS = 0x12, PORT_COUNTERS_EXTENDED = 0x1d };
enum { PORT_SELECT = FIELD(8, 8), COUNTER_SELECT = FIELD(16, 16), SELECTOR_BYTES = 4 };

/* Where each counter is in an attribute, and the bit of CounterSelect that clears it. */
struct counter_field {
    field_t field;
    uint8_t select_bit;
};

static const struct counter_field narrow[HCA_COUNTERS] = {
    [HCA_COUNTER_LINK_DOWNED] = { FIELD(56, 8), 2 },
    [HCA_COUNTER_RCV_ERRORS] = { FIELD(64, 16), 3 },
    [HCA_COUNTER_RCV_SWITCH_RELAY_ERRORS] = { FIELD(96, 16), 5 },
    [HCA_COUNTER_XMIT_DISCARDS] = { FIELD(112, 16), 6 },
    [HCA_COUNTER_XMIT_DATA] = { FIELD(192, 32), 12 },
    [HCA_COUNTER_RCV_DATA] = { FIELD(224, 32), 13 },
    [HCA_COUNTER_XMIT_PACKETS] = { FIELD(256, 32), 14 },
    [HCA_COUNTER_RCV_PACKETS] = { FIELD(288, 32), 15 },
};

static const struct counter_field wide[HCA_COUNTERS] = {
    [HCA_COUNTER_XMIT_DATA] = { FIELD(64, 64), 0 },
    [HCA_COUNTER_RCV_DATA] = { FIELD(128, 64), 1 },
    [HCA_COUNTER_XMIT_PACKETS] = { FIELD(192, 64), 2 },
    [HCA_COUNTER_RCV_PACKETS] = { FIELD(256, 64), 3 },
    [HCA_COUNTER_UNICAST_XMIT_PACKETS] = { FIELD(320, 64), 4 },
    [HCA_COUNTER_UNICAST_RCV_PACKETS] = { FIELD(384, 64), 5 },
    [HCA_COUNTER_MULTICAST_XMIT_PACKETS] = { FIELD(448, 64), 6 },
    [HCA_COUNTER_MULTICAST_RCV_PACKETS] = { FIELD(512, 64), 7 },
};

static enum mad_status class_port_info(struct query *query)
{
    enum {
        BASE_VERSION = FIELD(0, 8),
        CLASS_VERSION = FIELD(8, 8),
        CAPABILITIES = FIELD(16, 16),
        RESPONSE_TIME = FIELD(59, 5)
    };
    enum { SELECTS_ALL_PORTS = 1 << 8, HAS_WIDE_COUNTERS = 1 << 9, RESPONSE_TIME_CODE = 18 };
    if (query->is_set)
        return STATUS_BAD_ATTRIBUTE;
    uint8_t *data = memset(query->data, 0, DATA_BYTES);
    put(data, BASE_VERSION, 1);
    put(data, CLASS_VERSION, 1);
    put(data, CAPABILITIES, SELECTS_ALL_PORTS | HAS_WIDE_COUNTERS);
    put(data, RESPONSE_TIME, RESPONSE_TIME_CODE);
    return STATUS_OK;
}

static enum mad_status port_counters(struct query *query, const struct counter_field *fields)
{
    uint8_t *data = query->data;
    uint32_t first = 1, last = query->node->config.num_ports, cleared = 0;
    if (get(data, PORT_SELECT) != ALL_PORTS) {
        const struct port *port = named_port(query, (uint32_t)get(data, PORT_SELECT));
        if (!port)
            return STATUS_BAD_VALUE;
        first = last = port->number;
    }
    for (int counter = 0; query->is_set && counter < HCA_COUNTERS; counter++)
        if (fields[counter].field && get(data, COUNTER_SELECT) >> fields[counter].select_bit & 1)
            cleared |= 1u << counter;

    memset(data + SELECTOR_BYTES, 0, DATA_BYTES - SELECTOR_BYTES);
    for (uint32_t number = first; number <= last; number++) {
        uint64_t values[HCA_COUNTERS];
        if (cleared)
            hca_port_clear_counters(query->actor, query->entry->node, (uint8_t)number, cleared);
        hca_port_counters(query->actor, query->entry->node, (uint8_t)number, values);
        for (int counter = 0; counter < HCA_COUNTERS; counter++) {
            field_t field = fields[counter].field;
            if (field)
                put(data, field, MIN(get(data, field) + values[counter], field_max(field)));
        }
    }
    return STATUS_OK;
}

enum mad_status pma_answer(struct query *query, uint16_t attribute)
{
    switch (attribute) {
    case CLASS_PORT_INFO:
        return class_port_info(query);
    case PORT_COUNTERS:
        return port_counters(query, narrow);
    case PORT_COUNTERS_EXTENDED:
        return port_counters(query, wide);
    default:
        return STATUS_BAD_ATTRIBUTE;
    }
}
