/*
 * Queue pairs, and the steps of the transport that act on them.
 *
 * A QP's requester and completer run under its lock, in its owner's process or in the supervisor. Its responder runs in
 * the process that sent the packet, which may stop at any point. So all that changes between two resets is in a
 * separate block, the QP context. A reset makes a new one, and a stopped sender that resumes writes only to the old.
 */
#pragma once
#include "cq.h"
#include "network/wire.h"
#include "wqe.h"

#define RNR_RETRY_FOREVER 7
#define SPECIAL_QP_BIT (1u << 24) /* set in qp.index of QP0 and QP1, which exist once for each port */

#define PATH_CACHE_HOPS 12 /* across a three-level fat tree and back */

/* See path_cache.c. */
struct path_cache {
    uint64_t route_generation; /* valid while the fabric's is the same, which is never 0 after a modify */
    hca_ref peer;
    hca_ref peer_ctx;
    uint32_t hops_out; /* the first of `hops`, which lead to the peer */
    uint32_t hops;
    uint32_t exits[PATH_CACHE_HOPS]; /* the index of the egress port at each hop */
};

/* Positions in the send queue: completed <= sending <= started <= posted. PSNs: acked <= next_psn <= high_psn. */
struct requester {
    uint32_t posted;
    uint32_t started; /* have their PSNs */
    uint32_t sending; /* the WQE that next_psn is in */
    uint32_t completed;
    uint64_t free_psn;   /* the first PSN of the next WQE to start */
    uint64_t next_psn;   /* to send; a retry moves it back */
    uint64_t high_psn;   /* the first that has never been sent */
    uint64_t acked;      /* the first that is not acknowledged */
    uint32_t reads_open; /* READs and atomics in flight */
    uint32_t retries;    /* since the last progress */
    uint32_t rnr_retries;
    bool rewound;               /* has retried since the last progress, so more signs of that loss are ignored */
    bool has_drop;              /* last_drop is from this attempt */
    bool is_early_retry;        /* is retrying ahead of the RNR timer, so another RNR NAK does not count */
    bool was_blocked;           /* virtual time: the next run starts now, not when it was posted */
    bool draining;              /* in SQD, with WQEs still in flight */
    uint16_t last_refusal_code; /* enum hca_cause_code of the last refused post */
    int64_t ack_deadline;
    int64_t rnr_deadline;
    int64_t send_deadline; /* virtual time: when the next run arrives */
    int64_t wire_free_ns;  /* virtual time: when the last one did */
    int64_t alarm_ns;      /* the earliest timer that the supervisor has been asked for */
    struct path_cache path_cache;
    struct hca_cause local_error; /* explains send_wqe.status */
    struct hca_cause last_drop;
    uint64_t retransmissions;
    uint64_t rnr_naks;
    uint64_t drops; /* of its requests */
};

struct atomic_result {
    uint32_t psn_plus_one;
    uint64_t value;
};

struct responder {
    _Atomic uint32_t lock;       /* only ever tried: a second sender to a connected QP loses its packet */
    _Atomic uint32_t write_lock; /* revocable; senders of datagrams wait for this instead */
    uint32_t expected_psn;
    _Atomic uint32_t taken; /* WQEs consumed from the receive queue */
    uint32_t posted_seen;   /* a copy of receives_posted, which spares reading the owner's cache line */
    bool nak_sent;          /* for the expected PSN */
    bool established;       /* a packet has arrived, so COMM_EST is not raised again */
    bool in_message;        /* between a first packet and its last */
    bool has_claim;         /* `claim` is the receive WQE that this message is filling */
    uint8_t message_kind;
    struct claim claim;
    uint32_t received;     /* bytes of this message */
    struct hca_sge target; /* the RETH of the current WRITE */
    uint32_t next_result;  /* counts the entries written to atomic_results */
    uint32_t msn;          /* messages executed, for captures */
    uint64_t duplicates;
};

struct qp_context {
    uint32_t serial; /* unique in the fabric, so it tells a CQE or packet from before a reset */
    _Atomic uint32_t state;
    bool has_migrated; /* to its alternate path, so its packets have MigReq set */
    struct hca_qp_attr attr;
    _Atomic bool has_error;
    _Atomic uint32_t findings; /* a bit for each enum hca_finding that was reported */
    struct hca_cause first_error;

    OWN_LINE struct requester requester;

    /* The receive queue's producer, under the QP's lock. Senders read the count from a cache line of its own. */
    uint32_t receives_written;      /* the producer's own copy of receives_posted */
    uint32_t flushed_until;         /* the next receive to flush */
    bool flushed;                   /* the flush of its receives has begun */
    _Atomic uint64_t first_flushed; /* one more than the position of the first receive flushed, set before its CQE */
    OWN_LINE _Atomic uint32_t receives_posted;

    /* Written by the threads that poll its CQs. */
    OWN_LINE _Atomic uint32_t sends_polled;
    _Atomic uint32_t receives_polled;
    bool has_polled_error; /* so any later receive completes as flushed */

    OWN_LINE struct responder responder;
    struct atomic_result atomic_results[]; /* the last max_qp_rd_atom, for responding to duplicates */
};

struct qp_link {
    _Atomic hca_ref next;
    hca_ref previous;
};

struct qp {
    struct timer timer;
    struct hca_qp_init init;
    hca_ref node;
    uint32_t index; /* in the node's table of QPs: its number, or special_qp_index() */
    _Atomic hca_ref ctx;
    struct ring sq;
    struct ring rq;
    struct qp_link on_cq[2]; /* among the queues of its send CQ and of its receive CQ */

    OWN_LINE _Atomic uint32_t lock;
    _Atomic uint32_t audits_left;  /* sends that are still to be audited */
    _Atomic uint32_t own_arrivals; /* see audit_count_packet() */
};

/* A QP, the context that it had when it was looked up, and the actor that is working on it. */
struct qp_view {
    struct hca_actor *actor;
    struct node *node;
    struct qp *qp;
    struct qp_context *ctx;
};

static inline struct qp_view view_of(struct hca_actor *actor, struct qp *qp)
{
    return (struct qp_view){ actor, at(actor, qp->node), qp, at(actor, load(&qp->ctx)) };
}

#define CAUSE_AT(view, code, ...) CAUSE((view)->node->config.id, (view)->qp->init.number, code, __VA_ARGS__)
#define REFUSE(error, code, ...) (*why = CAUSE_AT(view, code, __VA_ARGS__), error) /* needs `view` and `why` */

static inline struct send_wqe *send_wqe_at(const struct qp_view *view, uint32_t position)
{
    return ring_at(view->actor, &view->qp->sq, position);
}

/* `index` is a WQE slot of `srq`, or with no SRQ a position in the QP's own queue. */
static inline struct recv_wqe *recv_wqe_at(const struct qp_view *view, const struct srq *srq, uint32_t index)
{
    return ring_at(view->actor, srq ? &srq->wqes : &view->qp->rq, index);
}

static inline uint32_t special_qp_index(uint32_t port, uint32_t number)
{
    return SPECIAL_QP_BIT | port << 1 | number;
}

static inline bool is_datagram(uint32_t type)
{
    return type == HCA_QPT_UD || type <= HCA_QPT_GSI;
}

static inline bool is_reliable(uint32_t type)
{
    return type == HCA_QPT_RC || type >= HCA_QPT_XRC_SEND;
}

static inline bool receives_in(uint32_t state)
{
    return state >= HCA_QPS_RTR && state != HCA_QPS_ERR;
}

static inline bool sends_in(uint32_t state)
{
    return state == HCA_QPS_RTS || state == HCA_QPS_SQD;
}

static inline struct port *port_of(const struct qp_view *view)
{
    return &view->node->ports[view->ctx->attr.port_num];
}

static inline uint32_t read_depth(const struct qp_view *view, uint32_t attribute)
{
    return MAX(attribute, view->node->config.quirks.zero_depth_is_one);
}

/* The length of qp_context.atomic_results. */
static inline uint32_t results_kept(const struct node *node)
{
    return MAX(node->config.max_qp_rd_atom, 1);
}

static inline struct key_user key_user_of(const struct qp_view *view, uint32_t pd)
{
    return (struct key_user){ view->node, pd, view->qp->init.number };
}

/* The QP's lock, for running its requester and completer. */
static inline bool qp_trylock(struct hca_actor *actor, struct qp *qp)
{
    if (!try_lock(actor, &qp->lock))
        return false;
    actor->locked_qp = qp;
    return true;
}

static inline void qp_unlock(const struct qp_view *view)
{
    view->actor->locked_qp = NULL;
    unlock(&view->qp->lock);
}

/* qp.c */
bool qp_new_context(struct hca_actor *actor, struct qp *qp);

/* With the lock held: send, flush, and set the timer for what is due later. qp_on_timer is what that timer calls. */
void qp_progress(const struct qp_view *view);
void qp_on_timer(struct hca_actor *actor, struct qp *qp);

/* Move it to ERR, from any actor. False if it was in RESET or ERR. The flush follows at the next qp_progress. */
bool qp_set_error(const struct qp_view *view, const struct hca_cause *cause, enum hca_wc_status status);
void qp_raise_error(const struct qp_view *view, const struct hca_cause *cause, enum hca_event event);
void qp_record_error(const struct qp_view *view, const struct hca_cause *cause, enum hca_wc_status status);
void qp_raise(const struct qp_view *view, enum hca_event event, const struct hca_cause *cause);
void qp_report_failure(const struct qp_view *view, enum hca_report_kind kind, uint32_t code, uint64_t wr_id,
                       const struct hca_cause *cause);
void qp_cq_overrun(const struct qp_view *view, const struct cq *cq); /* ERR, and QP_FATAL */
void qp_migrate(const struct qp_view *view);

/* requester.c */
void requester_run(const struct qp_view *view);
void requester_retry_early(struct hca_actor *actor, struct cq *cq);
void packet_set_address(struct packet *packet, const struct qp_view *view, const struct hca_av *av,
                        uint32_t pkey_index);
struct buffer wqe_buffer(const struct qp_view *view, struct send_wqe *wqe);

/* completer.c */
void completer_receive(const struct qp_view *view, const struct packet *packet);
void completer_complete_wqes(const struct qp_view *view); /* complete the WQEs that are acknowledged or have failed */
void completer_check_timers(const struct qp_view *view);
void completer_fail_sent(struct hca_actor *actor, struct qp *qp, uint32_t psn, const struct hca_cause *why);
void completer_flush(const struct qp_view *view);

/* wire.c, responder.c and datagram.c: these return as wire_send does. */
bool deliver_to_qp(const struct qp_view *view, struct port *port, const struct packet *packet, struct hca_cause *why);
bool datagram_receive(const struct qp_view *view, struct port *port, uint32_t pkey_index, const struct packet *packet,
                      struct hca_cause *why);
bool multicast_receive(struct hca_actor *actor, struct port *port, const struct packet *packet, struct hca_cause *why);

/* Undo or finish what a sender that died had begun on a QP. */
void datagram_recover(const struct qp_view *view, uint32_t dead_thread_slot);

/* `sender` is given if the packet came by its path cache, and is otherwise NULL. */
bool responder_receive(const struct qp_view *view, const struct packet *packet, const struct qp_view *sender,
                       struct hca_cause *why);

/* path_cache.c: wire_send by way of the cached path, and the ACK of what was sent that way. */
bool path_cache_send(const struct qp_view *view, const struct packet *packet, struct hca_cause *why);
void path_cache_acknowledge(const struct qp_view *view, const struct qp_view *peer, uint32_t psn);

/* atomic.c */
enum copy_result atomic_execute(const struct qp_view *view, const struct packet *packet, const struct buffer *target,
                                uint64_t *old, struct hca_cause *why);

/* receive.c */
bool srq_claim(const struct qp_view *view, struct srq *srq, struct claim *claim, bool *has_claim);
void srq_publish(struct hca_actor *actor, struct srq *srq, uint32_t wqe_slot);
void srq_release(struct hca_actor *actor, struct srq *srq, uint32_t wqe_slot);

/* Begin a completion whose other fields are set. False, with the QP in ERR, if the CQ has overrun. */
bool receive_begin(const struct qp_view *view, const struct srq *srq, uint32_t index, struct completion *completion);
bool receive_push(const struct qp_view *view, struct completion *completion);
void receive_fail(const struct qp_view *view, const struct srq *srq, uint32_t index, enum hca_wc_status status,
                  const struct hca_cause *cause);
void receive_return_claim(const struct qp_view *view); /* flush the SRQ WQE of an unfinished message */
void receive_abandon_claim(const struct qp_view *view, uint32_t thread_slot);
void receive_flush(const struct qp_view *view);
