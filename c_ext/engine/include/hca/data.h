/*
 * The data verbs. Any thread of the process that owns the object may call them, each through its own actor.
 * Functions that can be refused return 0 or an errno, and fill *why.
 */
#pragma once
#include "cause.h"
#include "verbs.h"

/* An actor is one thread's handle on a fabric. The engine has no threads: it runs in those that call it. */
struct hca_actor;

/* An actor begins with this. Whoever calls a data verb may fill it in first, for the trace and for findings. */
struct hca_caller {
    uint32_t callsite; /* from hca_callsite_add; or HCA_NUMBERED_CALLSITE with Python's own number; 0 if unknown */
    uint64_t thread;   /* tells apart the simulated tasks that share a thread */
};
#define HCA_NUMBERED_CALLSITE 0x40000000

struct hca_wc {
    uint64_t wr_id;
    int64_t timestamp_ns; /* 0 unless the CQ was made with timestamps */
    uint32_t byte_len;
    uint32_t imm_data; /* in host order; or the invalidated key */
    uint32_t qp_num;
    uint32_t src_qp;
    uint16_t slid;
    uint16_t pkey_index;
    uint8_t status; /* enum hca_wc_status */
    uint8_t opcode; /* enum hca_wc_opcode */
    uint8_t flags;  /* enum hca_wc_flags */
    uint8_t sl;
    uint8_t dlid_path_bits;
    uint8_t vendor_err;
    struct hca_cause cause; /* filled only when status is not SUCCESS */
};

/*
 * Post `count` requests. *posted tells how many were taken, so it is the index of the one refused.
 * With posted NULL, the list is taken whole or not at all.
 */
int hca_post_send(struct hca_actor *actor, hca_ref qp, const struct hca_send_wr *wrs, uint32_t count, uint32_t *posted,
                  struct hca_cause *why);
int hca_post_recv(struct hca_actor *actor, hca_ref qp, const struct hca_recv_wr *wrs, uint32_t count, uint32_t *posted,
                  struct hca_cause *why);
int hca_post_srq_recv(struct hca_actor *actor, hca_ref srq, const struct hca_recv_wr *wrs, uint32_t count,
                      uint32_t *posted, struct hca_cause *why);

/*
 * The commonest posts with scalar arguments, because filling a struct from Python costs more than the post itself.
 * A length of 0 posts no SGE. Not for inline data, atomics, UD, XRC or bindings.
 */
int hca_post_send_one(struct hca_actor *actor, hca_ref qp, uint64_t wr_id, uint32_t opcode, uint32_t flags,
                      uint64_t addr, uint32_t length, uint32_t lkey, uint64_t remote_addr, uint32_t rkey,
                      uint32_t imm_data);
int hca_post_recv_one(struct hca_actor *actor, hca_ref qp, uint64_t wr_id, uint64_t addr, uint32_t length,
                      uint32_t lkey);

/* Why the last of these was refused. */
const struct hca_cause *hca_last_refusal(struct hca_actor *actor);

/* Returns how many completions it stored. */
uint32_t hca_poll_cq(struct hca_actor *actor, hca_ref cq, uint32_t max, struct hca_wc *wcs);
uint32_t hca_cq_pending(struct hca_actor *actor, hca_ref cq);
void hca_req_notify_cq(struct hca_actor *actor, hca_ref cq, bool solicited_only);

/* Take the channel's oldest event and give its CQ's cookie. False if there is none. */
bool hca_channel_take(struct hca_actor *actor, hca_ref channel, uint64_t *cookie);
bool hca_channel_has_event(struct hca_actor *actor, hca_ref channel);

/* How many attempts there have been to signal the channel's eventfd. Each adds at most 1 to its value. */
uint64_t hca_channel_signals(struct hca_actor *actor, hca_ref channel);

/* On return, each signal that had been counted has either arrived or never will. A stopped sender is not waited for. */
void hca_channel_cancel_signals(struct hca_actor *actor, hca_ref channel);

/* The address of device memory in the calling process. */
void *hca_dm_address(struct hca_actor *actor, hca_ref dm);

int64_t hca_now(struct hca_actor *actor);

/* Discard the completions of QPs that were reset or destroyed, and wait out a poll in another thread. */
void hca_cq_clean(struct hca_actor *actor, hca_ref cq);

/*
 * Take and release a QP's lock. The supervisor never waits for it, because its holder may be stopped. So a program
 * takes it on the supervisor's behalf during a modify or a query, and for good before a destroy.
 */
void hca_qp_lock(struct hca_actor *actor, hca_ref qp);
void hca_qp_unlock(struct hca_actor *actor, hca_ref qp);

/*
 * Returns once no copy that began earlier can still touch this process's memory. Whatever takes memory back from the
 * device (deregistration, QP reset or destruction) calls the supervisor, and then this.
 */
void hca_quiesce(struct hca_actor *actor);
