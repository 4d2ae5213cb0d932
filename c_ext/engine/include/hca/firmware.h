/* The management agents of HCAs and switches, and port counters. Any actor may call these. */
#pragma once
#include "driver.h"

#define HCA_MAD_BYTES 256
#define HCA_SMP_DATA_BYTES 64

/* Data is counted in four-byte words, from the LRH to the ICRC. */
enum hca_counter {
    HCA_COUNTER_XMIT_DATA,
    HCA_COUNTER_RCV_DATA,
    HCA_COUNTER_XMIT_PACKETS,
    HCA_COUNTER_RCV_PACKETS,
    HCA_COUNTER_UNICAST_XMIT_PACKETS,
    HCA_COUNTER_UNICAST_RCV_PACKETS,
    HCA_COUNTER_MULTICAST_XMIT_PACKETS,
    HCA_COUNTER_MULTICAST_RCV_PACKETS,
    HCA_COUNTER_LINK_DOWNED,
    HCA_COUNTER_RCV_ERRORS,
    HCA_COUNTER_RCV_SWITCH_RELAY_ERRORS,
    HCA_COUNTER_XMIT_DISCARDS,
    HCA_COUNTERS
};

/* Fills HCA_COUNTERS values. */
void hca_port_counters(struct hca_actor *actor, hca_ref node, uint8_t port, uint64_t *values);

/* `counters` has a bit for each enum hca_counter. */
void hca_port_clear_counters(struct hca_actor *actor, hca_ref node, uint8_t port, uint32_t counters);

#define HCA_PORT_CAP_IS_SM 2

/* Change PortInfo's CapabilityMask, which the port reports with trap 144. */
void hca_port_set_capabilities(struct hca_actor *actor, hca_ref node, uint8_t port, uint32_t set, uint32_t clear);

/* What a SubnGet that came in by this port would be told, with no packet sent. Returns the MAD status. */
uint16_t hca_sma_get(struct hca_actor *actor, hca_ref node, uint8_t port, uint16_t attribute, uint32_t modifier,
                     uint8_t *data);
