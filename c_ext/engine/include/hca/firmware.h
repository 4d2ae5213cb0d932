/* The management agents of HCAs and switches, and port counters. Any actor may call these. */
#pragma once
#include "supervisor.h"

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

/* ---- Requests that a program sends to the firmware itself, in a shared fabric ---- */

#define HCA_MAD_AGENTS 32

/* A MAD, and the address of its other end. */
struct hca_mad {
    uint8_t bytes[HCA_MAD_BYTES];
    uint32_t qp;
    uint16_t lid;
    uint16_t pkey_index;
    uint8_t sl;
    uint8_t path_bits;
};

enum hca_mad_fate { HCA_MAD_NOT_SENT, HCA_MAD_UNANSWERED, HCA_MAD_ANSWERED };

/* Supervisor only. A gate lists the MAD agents of a umad file that may send from its port. 0 if the arena is full. */
hca_ref hca_mad_gate_create(struct hca_actor *actor, hca_ref node, uint8_t port);
void hca_mad_gate_destroy(struct hca_actor *actor, hca_ref gate);

/* Supervisor only. `tid_high` goes into the upper half of the agent's transaction ids, and 0 bars the agent. */
void hca_mad_gate_admit(struct hca_actor *actor, hca_ref gate, uint32_t agent, uint8_t qp, uint32_t tid_high);

/*
 * Send a Get or Set, if it is for an SMA or a PMA. An answer that comes at once replaces it. One that was delayed goes
 * to the port's QP0 or QP1.
 */
enum hca_mad_fate hca_mad_send(struct hca_actor *actor, hca_ref gate, uint32_t agent, struct hca_mad *mad);
