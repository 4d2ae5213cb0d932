/*
 * RoCE, for the supervisor.
 *
 * An Ethernet port has an Ethernet id (eth_id), which stands for its MAC address. It is used in place of a LID in
 * forwarding tables and in address vectors, so both link layers share the forwarding code. No verb shows it.
 */
#pragma once
#include "supervisor.h"

/* Once for each port of an HCA that is_ethernet. False if the arena is full. */
bool hca_ethernet_attach(struct hca_actor *actor, hca_ref node, uint8_t port, uint16_t eth_id, uint64_t guid);

/* `max_payload` is what a frame has room for, and `active_mtu` the code of the largest MTU within that. */
void hca_ethernet_set_mtu(struct hca_actor *actor, hca_ref node, uint8_t port, uint8_t active_mtu,
                          uint16_t max_payload);

/* A GID table entry. One that has been removed accepts no packets, but QPs and AHs that name it still send. */
struct hca_gid_entry {
    uint8_t gid[16];
    uint8_t network; /* enum hca_network */
    bool is_present;
};
void hca_ethernet_set_gid(struct hca_actor *actor, hca_ref node, uint8_t port, uint32_t index,
                          const struct hca_gid_entry *entry);
