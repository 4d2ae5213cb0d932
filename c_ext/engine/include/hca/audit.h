/* Audits find misuse of the data verbs that hardware lets pass. Each finding goes to Python as HCA_REPORT_FINDING. */
#pragma once
#include "supervisor.h"

/* By default this many sends of each QP are audited, and of a long one only this much at each end. */
#define HCA_AUDITED_SENDS 256
#define HCA_AUDITED_BYTES 2048

/* The report's code. Its cookie is the QP's or CQ's, and its object a call site. Each lists what its cause holds. */
enum hca_finding {
    HCA_FINDING_BUFFER_CHANGED, /* a: whether that was before the device read it */
    HCA_FINDING_SENT_EARLY,     /* the peer was not ready: the cause of the drop */
    HCA_FINDING_LID_UNKNOWN,    /* a: the LID; b: the QP number that it went with */
    HCA_FINDING_CQ_TOO_SMALL,   /* a: receives posted; b: signalled sends not yet polled */
    HCA_FINDING_ASLEEP,         /* a thread slept on a CQ that held completions. a: how many */
    HCA_FINDING_POLLED_LATE,    /* a: bytes that came in a CQE, for a region that has gone since */
    HCA_FINDING_STALE_REGION,   /* a: lkey; b, c: the call sites that registered and unmapped it; d: is a write */
};

/* Audit every byte of every send. */
void hca_audit_everything(struct hca_actor *actor, bool everything);

struct hca_key_use {
    uint64_t wr_id;
    bool is_send;
    bool is_unfinished; /* a send that the device may yet read */
};

/* Whether a request that may yet need this lkey is posted. */
bool hca_qp_uses_key(struct hca_actor *actor, hca_ref qp, uint32_t lkey, struct hca_key_use *use);
bool hca_srq_uses_key(struct hca_actor *actor, hca_ref srq, uint32_t lkey, struct hca_key_use *use);

/* Whether waiting on the channel now would leave completions in a CQ with no event to come for them. */
bool hca_channel_has_unnotified_cqes(struct hca_actor *actor, hca_ref channel);

/* The caller is about to wait anyway. That is a finding unless another thread polls those completions. */
void hca_channel_note_sleep(struct hca_actor *actor, hca_ref channel);

/* Before a destroy: report a thread still asleep on the CQ. Returns the events taken, or 0 if any was acked. */
uint32_t hca_cq_audit_destroy(struct hca_actor *actor, hca_ref cq);
void hca_cq_note_ack(struct hca_actor *actor, hca_ref cq);

/*
 * A program stores the text of a call site, so that a WQE carries only a number. The actor caches that number under
 * the program's own id for the call site. hca_callsite_find returns 0 if it is not in the cache.
 */
uint32_t hca_callsite_find(struct hca_actor *actor, uint64_t local_id);
uint32_t hca_callsite_add(struct hca_actor *actor, uint64_t local_id, const char *text, uint32_t length);
const char *hca_callsite_text(struct hca_actor *actor, uint32_t callsite);
