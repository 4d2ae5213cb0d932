/* For exploring schedules in virtual time: look at the engine's next step of work, and make it happen later. */
#pragma once
#include "faults.h"

struct hca_work {
    int64_t time_ns;
    int64_t following_ns; /* when the step after it is due */
    int64_t slack_ns;     /* how late it may be without causing an ACK timeout */
    uint32_t node;        /* hca_node_config.id of the sender; 0 if the work moves no packet */
    uint32_t qp_number;
    uint32_t kind; /* enum hca_packet_kind */
    bool is_sent;  /* The packet is on its way. Otherwise the HCA has yet to read it. */
};

/* There must be work: hca_next_deadline is not HCA_NEVER. */
void hca_next_work(struct hca_actor *actor, struct hca_work *work);

/* Postponing an unsent request delays those behind it. Keeping sent packets in order is up to the caller. */
void hca_postpone_work(struct hca_actor *actor, int64_t delay_ns);
