/* Where the data path lets the audits look. Each is behind one test, which soon stops being true. */
#pragma once
#include "qp.h"
#include <hca/audit.h>

/* In send_wqe.flags. */
#define WQE_AUDITED 0x40  /* it has its place and its news */
#define WQE_DIGESTED 0x80 /* and the digest of a buffer that is yet to be given back */

/* audit_sends.c */
COLD void audit_posted(const struct end *end, uint32_t count);
COLD void audit_reading(const struct end *end, struct send_wqe *wqe);
COLD void audit_returning(const struct end *end, uint32_t position);
COLD void audit_drop(const struct end *sender, const struct packet *packet, const struct hca_cause *cause);
void report_finding(struct hca_actor *actor, enum hca_finding finding, uint64_t cookie, uint32_t place, uint64_t wr_id,
                    const struct hca_cause *cause);

/* audit_cq.c */
void audit_enrol(struct hca_actor *actor, struct qp *qp);
void audit_withdraw(struct hca_actor *actor, struct qp *qp);
COLD void audit_demand(struct hca_actor *actor, struct cq *cq);
void audit_arming(struct hca_actor *actor, struct cq *cq);
COLD void audit_poll(struct hca_actor *actor, struct cq *cq);

/* Threads may race over `headroom`, which only says when to count again. */
static inline void audit_growth(struct hca_actor *actor, hca_ref ref, uint32_t requests)
{
    struct cq *cq = at(actor, ref);
    int64_t headroom = load(&cq->audit.headroom) - requests;
    store(&cq->audit.headroom, headroom);
    if (unlikely(headroom < 0))
        audit_demand(actor, cq);
}
