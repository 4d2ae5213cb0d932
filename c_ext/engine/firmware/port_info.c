/* The SMA's PortInfo attribute, and the M_Key that it holds. */
#include "management.h"

enum {
    M_KEY = FIELD(0, 64),
    GID_PREFIX = FIELD(64, 64),
    LID = FIELD(128, 16),
    SM_LID = FIELD(144, 16),
    CAPABILITIES = FIELD(160, 32),
    M_KEY_LEASE = FIELD(208, 16),
    LOCAL_PORT = FIELD(224, 8),
    WIDTHS_ENABLED = FIELD(232, 8),
    WIDTHS_SUPPORTED = FIELD(240, 8),
    WIDTH = FIELD(248, 8),
    SPEEDS_SUPPORTED = FIELD(256, 4),
    STATE = FIELD(260, 4),
    PHYS_STATE = FIELD(264, 4),
    LINK_DOWN_DEFAULT = FIELD(268, 4),
    M_KEY_PROTECTION = FIELD(272, 2),
    LMC = FIELD(277, 3),
    SPEED = FIELD(280, 4),
    SPEEDS_ENABLED = FIELD(284, 4),
    NEIGHBOR_MTU = FIELD(288, 4),
    SM_SL = FIELD(292, 4),
    VL_CAP = FIELD(296, 4),
    VL_HIGH_LIMIT = FIELD(304, 8),
    VL_ARBITRATION_HIGH_CAP = FIELD(312, 8),
    VL_ARBITRATION_LOW_CAP = FIELD(320, 8),
    MTU_CAP = FIELD(332, 4),
    STALL_COUNT_AND_HOQ_LIFE = FIELD(336, 8),
    OPERATIONAL_VLS = FIELD(344, 4),
    M_KEY_VIOLATIONS = FIELD(352, 16),
    P_KEY_VIOLATIONS = FIELD(368, 16),
    Q_KEY_VIOLATIONS = FIELD(384, 16),
    GUID_CAP = FIELD(400, 8),
    CLIENT_REREGISTER = FIELD(408, 1),
    SUBNET_TIMEOUT = FIELD(411, 5),
    RESPONSE_TIME = FIELD(419, 5),
    ERROR_THRESHOLDS = FIELD(424, 8),
    EXTENDED_2_SPEED = FIELD(449, 2),
    EXTENDED_2_SPEEDS_SUPPORTED = FIELD(451, 2),
    EXTENDED_2_SPEEDS_ENABLED = FIELD(453, 3),
    CAPABILITIES_2 = FIELD(480, 16),
    EXTENDED_SPEED = FIELD(496, 4),
    EXTENDED_SPEEDS_SUPPORTED = FIELD(500, 4),
    EXTENDED_SPEEDS_ENABLED = FIELD(507, 5),
};

/* A Get gives these back as they were set. */
static const field_t stored_fields[] = { M_KEY,         M_KEY_LEASE,      M_KEY_PROTECTION,        M_KEY_VIOLATIONS,
                                         VL_HIGH_LIMIT, ERROR_THRESHOLDS, STALL_COUNT_AND_HOQ_LIFE };

#define ONE_DATA_VL 1
#define VL_ARBITRATION_ENTRIES 8
#define RESPONSE_TIME_CODE 16
#define UNDERSTANDS_EXTENDED_SPEEDS (1u << 31) /* in the modifier */

/* A speed code has SDR to QDR in bits 0-2, FDR to NDR from bit 4, and XDR in bit 8. Each group has its own fields. */
#define PLAIN_SPEEDS 7
#define EXTENDED_SHIFT 4
#define EXTENDED_2_SHIFT 8
#define SPEED_NDR 0x80
#define SPEED_XDR 0x100
#define NO_EXTENDED_SPEEDS 30

static uint64_t extended_bits(uint16_t speeds)
{
    return (speeds & (SPEED_XDR - 1)) >> EXTENDED_SHIFT;
}

bool m_key_admits(struct query *query, uint64_t m_key)
{
    uint8_t *stored = port_records(query->actor, end_port(query->actor, query->entry))->port_info;
    uint64_t protection = get(stored, M_KEY_PROTECTION);
    if (!get(stored, M_KEY) || get(stored, M_KEY) == m_key)
        return true;
    query->hides_m_key = protection;
    if (!query->is_set && protection < 2)
        return true;
    put(stored, M_KEY_VIOLATIONS, MIN(get(stored, M_KEY_VIOLATIONS) + 1, UINT16_MAX));
    return false;
}

static void describe_addresses(const struct query *query, const struct port *port)
{
    const struct hca_port_info *info = &port->info;
    uint8_t *data = query->data;
    put(data, GID_PREFIX, info->settings.gid_prefix);
    put(data, LID, info->settings.lid);
    put(data, LMC, info->settings.lmc);
    put(data, SM_LID, info->settings.sm_lid);
    put(data, SM_SL, info->settings.sm_sl);
    put(data, SUBNET_TIMEOUT, info->settings.subnet_timeout);
    put(data, CAPABILITIES, info->capabilities);
    put(data, CAPABILITIES_2, HCA_PORT_CAPABILITIES_2);
    put(data, P_KEY_VIOLATIONS, MIN(info->bad_pkey_count, UINT16_MAX));
    put(data, Q_KEY_VIOLATIONS, MIN(info->qkey_violation_count, UINT16_MAX));
    put(data, GUID_CAP, MIN(query->node->config.gid_table_size, UINT8_MAX));
    put(data, RESPONSE_TIME, RESPONSE_TIME_CODE);
}

static void describe(const struct query *query, struct port *port)
{
    const struct hca_port_info *info = &port->info;
    uint8_t *data = query->data;
    memcpy(data, port_records(query->actor, port)->port_info, HCA_SMP_DATA_BYTES);
    if (query->hides_m_key)
        put(data, M_KEY, 0);
    if (end_port(query->actor, port) == port)
        describe_addresses(query, port);
    put(data, LOCAL_PORT, query->entry->number);
    put(data, STATE, info->state);
    put(data, PHYS_STATE, info->phys_state);
    put(data, LINK_DOWN_DEFAULT, HCA_PHYS_POLLING);
    put(data, WIDTH, info->width);
    put(data, WIDTHS_SUPPORTED, port->supported.widths);
    put(data, WIDTHS_ENABLED, port->enabled.widths);
    put(data, SPEED, MIN(info->speed, SPEED_QDR));
    put(data, SPEEDS_SUPPORTED, port->supported.speeds & PLAIN_SPEEDS);
    put(data, SPEEDS_ENABLED, port->enabled.speeds & PLAIN_SPEEDS);
    put(data, EXTENDED_SPEED, extended_bits(MIN(info->speed, SPEED_NDR)));
    put(data, EXTENDED_SPEEDS_SUPPORTED, extended_bits(port->supported.speeds));
    put(data, EXTENDED_SPEEDS_ENABLED, extended_bits(port->enabled.speeds));
    put(data, EXTENDED_2_SPEED, info->speed >> EXTENDED_2_SHIFT);
    put(data, EXTENDED_2_SPEEDS_SUPPORTED, port->supported.speeds >> EXTENDED_2_SHIFT);
    put(data, EXTENDED_2_SPEEDS_ENABLED, port->enabled.speeds >> EXTENDED_2_SHIFT);
    put(data, NEIGHBOR_MTU, info->active_mtu);
    put(data, MTU_CAP, query->node->config.max_mtu);
    put(data, VL_CAP, ONE_DATA_VL);
    put(data, OPERATIONAL_VLS, ONE_DATA_VL);
    put(data, VL_ARBITRATION_HIGH_CAP, VL_ARBITRATION_ENTRIES);
    put(data, VL_ARBITRATION_LOW_CAP, VL_ARBITRATION_ENTRIES);
}

/* In such a field 0 changes nothing, and all ones enables whatever is supported. */
static uint64_t chosen(const uint8_t *data, field_t field, uint64_t enabled, uint64_t supported)
{
    uint64_t given = get(data, field);
    return !given ? enabled : given == field_max(field) ? supported : given;
}

static struct link_modes chosen_modes(const uint8_t *data, const struct port *port)
{
    struct link_modes enabled = port->enabled, supported = port->supported;
    uint64_t plain = chosen(data, SPEEDS_ENABLED, enabled.speeds & PLAIN_SPEEDS, supported.speeds & PLAIN_SPEEDS);
    uint64_t extended =
        chosen(data, EXTENDED_SPEEDS_ENABLED, extended_bits(enabled.speeds), extended_bits(supported.speeds));
    uint64_t extended_2 = chosen(data, EXTENDED_2_SPEEDS_ENABLED, enabled.speeds >> EXTENDED_2_SHIFT,
                                 supported.speeds >> EXTENDED_2_SHIFT);
    if (extended != NO_EXTENDED_SPEEDS && extended << EXTENDED_SHIFT >= SPEED_XDR)
        return (struct link_modes){ .speeds = UINT16_MAX }; /* a reserved value, which no port supports */
    return (struct link_modes){
        (uint8_t)chosen(data, WIDTHS_ENABLED, enabled.widths, supported.widths),
        (uint16_t)(plain | (plain & SPEED_QDR ? supported.speeds & SPEED_FDR10 : 0) |
                   (extended == NO_EXTENDED_SPEEDS ? 0 : extended << EXTENDED_SHIFT) |
                   (extended_2 << EXTENDED_2_SHIFT & SPEED_XDR)),
    };
}

static bool is_valid(const struct query *query, struct port *port, struct link_modes modes)
{
    const uint8_t *data = query->data;
    uint64_t state = get(data, STATE);
    if (state == HCA_PORT_INIT || state > HCA_PORT_ACTIVE || get(data, PHYS_STATE) > HCA_PHYS_DISABLED)
        return false;
    if (state > HCA_PORT_INIT && port->number && port->info.state != state - 1)
        return false;
    if (end_port(query->actor, port) == port &&
        (get(data, LID) >= HCA_FIRST_MULTICAST_LID || get(data, SM_LID) >= HCA_FIRST_MULTICAST_LID))
        return false;
    return !(modes.widths & ~port->supported.widths) && !(modes.speeds & ~port->supported.speeds) &&
           get(data, NEIGHBOR_MTU) <= query->node->config.max_mtu;
}

static void set_addresses(const struct query *query, struct port *port)
{
    const uint8_t *data = query->data;
    struct hca_port_settings settings = { .gid_prefix = get(data, GID_PREFIX),
                                          .lid = (uint16_t)(get(data, LID) >> get(data, LMC) << get(data, LMC)),
                                          .lmc = (uint8_t)get(data, LMC),
                                          .sm_lid = (uint16_t)get(data, SM_LID),
                                          .sm_sl = (uint8_t)get(data, SM_SL),
                                          .subnet_timeout = (uint8_t)get(data, SUBNET_TIMEOUT),
                                          .sends_traps = get(data, SM_LID) };
    if (!get(data, P_KEY_VIOLATIONS))
        port->info.bad_pkey_count = 0;
    if (!get(data, Q_KEY_VIOLATIONS))
        port->info.qkey_violation_count = 0;
    hca_port_configure(query->actor, port->node, port->number, &settings, get(data, CLIENT_REREGISTER));
}

/* A new width or speed takes effect when the link next trains. */
static enum mad_status set(const struct query *query, struct port *port)
{
    const uint8_t *data = query->data;
    struct link_modes modes = chosen_modes(data, port);
    if (!is_valid(query, port, modes))
        return STATUS_BAD_VALUE;
    for (size_t i = 0; i < sizeof(stored_fields) / sizeof(*stored_fields); i++)
        put(port_records(query->actor, port)->port_info, stored_fields[i], get(data, stored_fields[i]));
    port->enabled = modes;
    if (get(data, NEIGHBOR_MTU))
        port->info.active_mtu = (uint8_t)get(data, NEIGHBOR_MTU);
    if (end_port(query->actor, port) == port)
        set_addresses(query, port);
    if (get(data, PHYS_STATE)) {
        port->is_disabled = get(data, PHYS_STATE) == HCA_PHYS_DISABLED;
        link_train(query->actor, port, true);
    } else if (get(data, STATE)) {
        hca_port_set_state(query->actor, port->node, port->number, (enum hca_port_state)get(data, STATE));
    }
    return STATUS_OK;
}

enum mad_status port_info(struct query *query)
{
    struct port *port = named_port(query, query->modifier & ~UNDERSTANDS_EXTENDED_SPEEDS);
    if (!port)
        return STATUS_BAD_VALUE;
    enum mad_status status = query->is_set ? set(query, port) : STATUS_OK;
    describe(query, port);
    return status;
}
