/* Misuse of the data verbs that hardware lets pass. The engine sends HCA_REPORT_FINDING, and Python words it. */
#pragma once
#include "supervisor.h"

/* By default this many sends of each QP are audited, and of a long one only this much at each end. */
#define HCA_AUDITED_SENDS 256
#define HCA_AUDITED_BYTES 2048

/* The report's code. Its cookie is the QP's or CQ's, and its object a place. Each lists what its cause holds. */
enum hca_finding {
    HCA_FINDING_BUFFER_CHANGED, /* a: whether that was before the device read it */
    HCA_FINDING_SENT_EARLY,     /* the drop */
    HCA_FINDING_LID_UNKNOWN,    /* a: the LID; b: the QP number that it went with */
    HCA_FINDING_CQ_TOO_SMALL,   /* a: receives posted; b: signalled sends not yet polled */
    HCA_FINDING_ASLEEP,         /* a: completions that it held */
    HCA_FINDING_POLLED_LATE,    /* a: bytes that came in a CQE, for a region that has gone since */
    HCA_FINDING_STALE_REGION,   /* a: its lkey; b and c: the places where it was registered and lost; d: written */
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
bool hca_channel_has_unsignalled_cqes(struct hca_actor *actor, hca_ref channel);

/* The caller waits all the same. That is a finding unless another thread takes those completions. */
void hca_channel_note_sleep(struct hca_actor *actor, hca_ref channel);

/* Before a CQ goes: report a thread that is still asleep on it. Returns its events taken, if none was acknowledged. */
uint32_t hca_cq_conclude(struct hca_actor *actor, hca_ref cq);
void hca_cq_note_ack(struct hca_actor *actor, hca_ref cq);

/* A program's places: texts that it files under keys of its own, once, so that a request need only carry a number. */
uint32_t hca_callsite_find(struct hca_actor *actor, uint64_t key);
uint32_t hca_callsite_add(struct hca_actor *actor, uint64_t key, const char *text, uint32_t length);
const char *hca_callsite_text(struct hca_actor *actor, uint32_t callsite);
