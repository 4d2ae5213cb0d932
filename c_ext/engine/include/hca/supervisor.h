/*
 * The command interface: what the supervisor asks of the devices. The supervisor is the one thread, in Python, that
 * opened the fabric. It plays the kernel's part, runs the timers, and alone calls these functions.
 *
 * It owns policy: limits, rounding, numbering, key formats, who uses what and the order of destruction. It passes only
 * sizes and numbers that it has checked. A function that returns a reference returns 0 if the arena is full. A cookie
 * is a value of the supervisor's that the engine only gives back.
 */
#pragma once
#include "data.h"

/* ---- Fabrics and time ---- */

#define HCA_ARENA_GIB 32
#define HCA_NEVER 0x7fffffffffffffff

/* A "space" is the number of a process's address space. This is the supervisor's own. */
#define HCA_SUPERVISOR_SPACE 1

/*
 * A fabric is opened with two independent choices.
 *
 * A shared fabric lies in a memfd that other processes may join (shared.h). A private one has a single thread.
 *
 * In virtual time the clock moves only when the supervisor moves it, and packets take time on the wire. In real time
 * the clock is CLOCK_MONOTONIC, and a request and its response both cross the fabric within the call that posts it.
 *
 * With both choices, the supervisor must see to it that no other thread is inside the engine while it moves the clock.
 */
struct hca_fabric_attr {
    uint64_t seed;
    bool shared;
    bool virtual_time;
    int64_t latency_ns; /* of each packet, besides what its links add. 0 in real time */
};

/* Returns the supervisor's actor, or NULL and errno. */
struct hca_actor *hca_open(const struct hca_fabric_attr *attr);
void hca_close(struct hca_actor *actor);

/* Tie the actor to the calling thread. The Python binding then refuses calls from any other. */
void hca_bind_thread(struct hca_actor *actor);
bool hca_is_bound_elsewhere(const struct hca_actor *actor);

/* Free a private fabric's arena ahead of hca_close. The actor stays, and the binding refuses every call through it. */
void hca_free_arena(struct hca_actor *actor);
bool hca_is_arena_freed(const struct hca_actor *actor);

/* The virtual clock, for reading without a call. */
const int64_t *hca_clock(struct hca_actor *actor);

/* When the engine next has work, or HCA_NEVER. If shared, wakeup_fd is signalled should earlier work come up. */
int64_t hca_next_deadline(struct hca_actor *actor);

enum hca_stop {
    HCA_STOP_TIME,   /* nothing more is due by `until` */
    HCA_STOP_REPORT, /* a report is waiting */
    HCA_STOP_STEPS,  /* max_steps steps are done */
};

/*
 * Do the work that is due by `until`, in at most max_steps steps, each of which is one timer. Virtual time moves to
 * each step's deadline, and no further: hca_set_time does that. In real time, pass hca_now().
 */
enum hca_stop hca_advance(struct hca_actor *actor, int64_t until, uint32_t max_steps);
void hca_set_time(struct hca_actor *actor, int64_t now_ns);

/* Poll for one completion, advancing time until it comes, but only this far: deadlocks are for Python to find. */
#define HCA_LONGEST_AWAIT_NS 100000
bool hca_await_cq(struct hca_actor *actor, hca_ref cq, struct hca_wc *wc, int64_t until);

/* Chances are per packet. A delay is drawn evenly from 0 to max_delay_ns, so delayed packets can be overtaken. */
struct hca_impairment {
    double loss;
    double duplication;
    double delay;
    int64_t max_delay_ns;
};
void hca_impair(struct hca_actor *actor, const struct hca_impairment *impairment);

/* Send one packet at a time, for stepping through them. Otherwise those of a message travel together, as a "run". */
void hca_send_singly(struct hca_actor *actor, bool singly);

/* ---- Reports: what the engine tells the supervisor ---- */

enum hca_report_kind {
    HCA_REPORT_EVENT,        /* code: enum hca_event; object: port, or the number of the QP, CQ or SRQ */
    HCA_REPORT_CQ_READY,     /* object: the number of a watched CQ */
    HCA_REPORT_CHANNEL,      /* private fabrics only. object: the id of a channel that has a new event */
    HCA_REPORT_PORT_STATE,   /* code: the new logical state; object: port. Switch ports too */
    HCA_REPORT_SEND_FAILED,  /* for programs, flushes aside. code: enum hca_wc_status; object: QP number */
    HCA_REPORT_RECV_FAILED,  /* likewise */
    HCA_REPORT_SEND_REFUSED, /* for programs, once for a repeated cause. code: errno; object: QP number */
    HCA_REPORT_RECV_REFUSED, /* likewise */
    HCA_REPORT_SRQ_REFUSED,  /* likewise. object: SRQ number */
    HCA_REPORT_FINDING,      /* see audit.h */
    HCA_REPORT_TRACE,        /* shared fabrics only: the trace has records to read */
    HCA_REPORT_HELD,         /* see faults.h. cookie: the fault rule's id; object: the packet */
    HCA_REPORT_ASKED,        /* likewise */
    HCA_REPORT_TRIPPED,      /* likewise, but with no packet if its sender is waiting with it */
};

struct hca_report {
    uint32_t kind; /* enum hca_report_kind */
    uint32_t code;
    uint32_t node; /* hca_node_config.id */
    uint32_t object;
    uint64_t cookie; /* the QP's, CQ's or SRQ's: numbers are reused, and each port has a QP0 and a QP1 */
    uint64_t wr_id;
    int64_t time_ns;
    struct hca_cause cause;
};
bool hca_next_report(struct hca_actor *actor, struct hca_report *report);

/* ---- Nodes, ports and links ---- */

#define HCA_MAX_SCATTER_TO_CQE 64

/* Where devices differ on the data path. An errno of 0 means that the request is accepted. */
struct hca_quirks {
    uint8_t early_send_errno; /* a send posted before RTS; if taken, it waits for RTS */
    uint8_t early_recv_errno; /* a receive posted in RESET */
    uint8_t oversize_errno;   /* a send with too many SGEs or too much inline data */
    uint8_t scatter_to_cqe;   /* the longest SEND that may reach its buffer only when it is polled */
    bool has_sqd;
    bool poisons_failed_wc;      /* the undefined fields of an error completion hold junk */
    bool notifies_if_not_empty;  /* arming a CQ that holds completions raises an event */
    bool qp_access_is_key_error; /* a QP's access flags refuse with REM_ACCESS_ERR, not REM_INV_REQ_ERR */
    bool zero_depth_is_one;      /* max_rd_atomic and max_dest_rd_atomic of 0 act as 1 */
    bool reports_sm_change;
    bool reports_same_pkeys;    /* PKEY_CHANGE even if the table is set to what it was */
    bool reports_init_as_error; /* PORT_ERR on entering INIT */
    uint8_t vendor_err[22];     /* by enum hca_wc_status */
};

#define HCA_DESCRIPTION_BYTES 64

struct hca_node_config {
    uint32_t id; /* the supervisor's name for the node, given back in causes and reports */
    bool is_switch;
    bool is_ethernet;  /* its ports need no subnet manager to become ACTIVE; see ethernet.h */
    uint8_t num_ports; /* numbered from 1; a switch also has the management port 0 */
    uint8_t max_mtu;   /* 1 to 5 */
    uint64_t guid;     /* port n of an HCA has guid + n */
    uint64_t system_guid;
    char description[HCA_DESCRIPTION_BYTES];
    uint32_t vendor_id;
    uint32_t revision;
    uint16_t device_id;
    bool is_router; /* in name only: it forwards nothing */
    uint8_t width;  /* what its ports report until they are cabled; see hca_cable */
    uint16_t speed;
    uint16_t pkey_table_size;
    uint16_t gid_table_size;
    uint32_t max_msg_size;
    uint32_t max_qp_rd_atom;
    uint32_t max_qp_init_rd_atom;
    uint64_t opcodes; /* a bit for each enum hca_wr_opcode that the device knows */
    /* A key's MPT index is the key rotated right by key_rotation, under mpt_index_mask. */
    uint8_t key_rotation;
    uint32_t mpt_index_mask;
    uint8_t log_num_mtt; /* in segments */
    uint8_t log_mtts_per_seg;
    struct hca_quirks quirks;
};
hca_ref hca_node_create(struct hca_actor *actor, const struct hca_node_config *config);

#define HCA_MAX_PORTS 524288
uint32_t hca_ports_left(struct hca_actor *actor);

enum hca_port_state { HCA_PORT_DOWN = 1, HCA_PORT_INIT, HCA_PORT_ARMED, HCA_PORT_ACTIVE };
enum hca_phys_state { HCA_PHYS_SLEEP = 1, HCA_PHYS_POLLING, HCA_PHYS_DISABLED, HCA_PHYS_TRAINING, HCA_PHYS_LINK_UP };

/* What a subnet manager sets. */
struct hca_port_settings {
    uint64_t gid_prefix;
    uint16_t lid;
    uint16_t sm_lid;
    uint8_t lmc;
    uint8_t sm_sl;
    uint8_t subnet_timeout;
    bool sends_traps; /* to sm_lid. The built-in SM hears of changes directly */
};

/* PortInfo's CapabilityMask2, the same on every port: 2X links, HDR, NDR, the second extended speeds, and XDR. */
#define HCA_PORT_CAPABILITIES_2 0x1c30

struct hca_port_info {
    uint8_t state;      /* enum hca_port_state */
    uint8_t phys_state; /* enum hca_phys_state */
    uint8_t active_mtu;
    uint8_t width;
    uint16_t speed;
    uint32_t rate_mbps;    /* of payload; sets how long a packet is on the wire in virtual time */
    uint32_t capabilities; /* PortInfo's CapabilityMask */
    struct hca_port_settings settings;
    uint64_t guid; /* GID 0 is gid_prefix and this; the other GIDs are empty */
    uint32_t bad_pkey_count;
    uint32_t qkey_violation_count;
};

/* Stays valid, and current, until the fabric is closed. */
const struct hca_port_info *hca_port_info(struct hca_actor *actor, hca_ref node, uint8_t port);
const uint16_t *hca_port_pkeys(struct hca_actor *actor, hca_ref node, uint8_t port);

void hca_port_set_guid(struct hca_actor *actor, hca_ref node, uint8_t port, uint64_t guid);

/* The best that a link can train to. Width and speed are the codes that ibv_query_port gives. */
struct hca_cable {
    uint8_t width;
    uint16_t speed;
    int64_t latency_ns;
};

/* Connect two ports. The link stays down until hca_link_set, which acts on both ends: up leads to INIT. */
void hca_link_create(struct hca_actor *actor, hca_ref node, uint8_t port, hca_ref peer, uint8_t peer_port,
                     const struct hca_cable *cable);
void hca_link_set(struct hca_actor *actor, hca_ref node, uint8_t port, bool up);

/* Put a one-port HCA behind a switch's port 0, as the switch's own processor. It shares that port's addresses. */
void hca_switch_embed(struct hca_actor *actor, hca_ref node, hca_ref hca);

/* These raise the events that a subnet manager's Set would. set_state is false for a move that the port cannot make. */
void hca_port_configure(struct hca_actor *actor, hca_ref node, uint8_t port, const struct hca_port_settings *settings,
                        bool reregister);
bool hca_port_set_state(struct hca_actor *actor, hca_ref node, uint8_t port, enum hca_port_state state);
void hca_port_set_pkeys(struct hca_actor *actor, hca_ref node, uint8_t port, uint32_t first, const uint16_t *pkeys,
                        uint32_t count);

/* Forwarding tables. Port 255 is no route, and neither is an entry above the top LID. */
void hca_switch_set_routes(struct hca_actor *actor, hca_ref node, uint32_t first_lid, const uint8_t *ports,
                           uint32_t count);
void hca_switch_set_top_lid(struct hca_actor *actor, hca_ref node, uint16_t lid);
void hca_switch_set_multicast(struct hca_actor *actor, hca_ref node, uint16_t mlid, uint8_t port, bool member);

/* The LIDs of one end port, and the switch port that leads to it. With port 255 they are routed nowhere. */
struct hca_destination {
    uint32_t switch_index;
    uint8_t port;
    uint16_t lid;
    uint8_t lmc;
};

/* Route these along shortest paths, over the links that are up between these switches. False if memory ran out. */
bool hca_route(struct hca_actor *actor, const hca_ref *switches, uint32_t switch_count,
               const struct hca_destination *destinations, uint32_t destination_count);

/* The path that the forwarding tables give a packet, as far as it would get. */
struct hca_path {
    bool arrives;
    uint8_t hops;       /* links */
    uint8_t mtu;        /* the smallest on the way */
    uint32_t rate_mbps; /* likewise */
    int64_t latency_ns; /* of the links */
};
struct hca_path hca_path(struct hca_actor *actor, hca_ref node, uint8_t port, uint16_t dlid);

/* ---- Memory. A key selects an entry of the MPT (protection), and that a range of the MTT (pages) ---- */

/* The first of the adjacent segments that hold `pages` entries, or -1 if no such block is free. */
int64_t hca_mtt_alloc(struct hca_actor *actor, hca_ref node, uint64_t pages);
void hca_mtt_free(struct hca_actor *actor, hca_ref node, uint32_t segment, uint64_t pages);

/* Bit k is set if a block of 2^k segments is free. */
uint64_t hca_mtt_free_orders(struct hca_actor *actor, hca_ref node);

/*
 * The IOMMU, which turns the bus addresses of kernel-style code into the supervisor's own memory. `bus` is page-aligned
 * and below 2^42. Mapping address 0 removes a mapping. False if the arena is full.
 */
bool hca_iommu_map(struct hca_actor *actor, hca_ref node, uint64_t bus, uint64_t address, uint64_t length);

enum hca_mr_kind {
    HCA_MR_PINNED,    /* the engine fills its MTT entries from `address` */
    HCA_MR_ON_DEMAND, /* no MTT entries: `address` is used as it is, and may be unmapped */
    HCA_MR_DEVICE,    /* `address` is an offset into the device memory `dm` */
    HCA_MR_BUS,       /* the DMA MR: an iova is a bus address */
    HCA_MR_FMR,       /* MTT entries are bus addresses; valid from hca_mr_map */
    HCA_MR_FAST,      /* likewise; valid from a REG_MR request */
    HCA_MR_WINDOW_1,
    HCA_MR_WINDOW_2,
};

struct hca_mr_attr {
    uint32_t kind; /* enum hca_mr_kind */
    uint32_t lkey; /* both keys lead to the same MPT index */
    uint32_t rkey;
    uint32_t pd;
    uint32_t space;
    uint32_t access;
    uint64_t iova;
    uint64_t length;
    uint64_t address;     /* of the first byte, in `space` */
    uint32_t page_offset; /* PINNED: how far into its first page the region begins */
    uint32_t mtt_segment;
    uint32_t page_shift; /* FMR and FAST; their first byte is iova modulo the page size into the first page */
    hca_ref dm;
};

/* To re-register, destroy the region and create another under the same keys. */
hca_ref hca_mr_create(struct hca_actor *actor, hca_ref node, const struct hca_mr_attr *attr);
int hca_mr_destroy(struct hca_actor *actor, hca_ref mr, struct hca_cause *why);
uint32_t hca_mr_windows(struct hca_actor *actor, hca_ref mr);

/* The steps of translating an offset in a PINNED region, through the MPT and the MTT. */
struct hca_walk {
    uint32_t mpt_index;
    uint32_t page_offset;
    uint64_t page;
    uint64_t mtt_index;
    uint64_t address;
};
struct hca_walk hca_mr_walk(struct hca_actor *actor, hca_ref mr, uint64_t offset);

/* FMR and FAST: write the page list. False if the arena is full. */
bool hca_mr_set_pages(struct hca_actor *actor, hca_ref mr, const uint64_t *bus_addresses, uint32_t count);
void hca_mr_map(struct hca_actor *actor, hca_ref mr, uint32_t lkey, uint32_t rkey, uint64_t iova, uint64_t length);
void hca_mr_unmap(struct hca_actor *actor, hca_ref mr);

hca_ref hca_dm_create(struct hca_actor *actor, uint64_t length);
void hca_dm_destroy(struct hca_actor *actor, hca_ref dm, uint64_t length);

/* ---- Queues ---- */

/* A completion channel. The low 16 bits of an id are unique among existing channels; the rest are a generation. */
hca_ref hca_channel_create(struct hca_actor *actor, uint32_t id);
void hca_channel_destroy(struct hca_actor *actor, hca_ref channel);

struct hca_cq_attr {
    uint32_t number;
    uint32_t size;
    hca_ref channel;
    uint64_t cookie;
    bool timestamps;
    bool ignore_overrun;
};
hca_ref hca_cq_create(struct hca_actor *actor, hca_ref node, const struct hca_cq_attr *attr);
int hca_cq_resize(struct hca_actor *actor, hca_ref cq, uint32_t size, struct hca_cause *why);

/* One HCA_REPORT_CQ_READY at the next completion. If the fabric is shared, poll once more after this call. */
void hca_cq_watch(struct hca_actor *actor, hca_ref cq, bool watched);

/* Its unread events go with it. */
void hca_cq_destroy(struct hca_actor *actor, hca_ref cq);

struct hca_srq_attr {
    uint32_t number;
    uint32_t pd;
    uint32_t space;
    uint32_t max_wr;
    uint32_t max_sge;
    uint32_t xrcd; /* 0 for a plain SRQ */
    hca_ref cq;    /* XRC only */
    uint64_t cookie;
};
hca_ref hca_srq_create(struct hca_actor *actor, hca_ref node, const struct hca_srq_attr *attr);
void hca_srq_set_limit(struct hca_actor *actor, hca_ref srq, uint32_t limit);
uint32_t hca_srq_limit(struct hca_actor *actor, hca_ref srq);
uint32_t hca_srq_available(struct hca_actor *actor, hca_ref srq);
void hca_srq_destroy(struct hca_actor *actor, hca_ref srq);

struct hca_qp_init {
    uint32_t type;   /* enum hca_qp_type */
    uint32_t number; /* ignored for QP0 and QP1 */
    uint32_t port;   /* QP0 and QP1 only */
    uint32_t pd;
    uint32_t xrcd; /* XRC_RECV only */
    uint32_t space;
    hca_ref send_cq; /* none for XRC_RECV */
    hca_ref recv_cq; /* none for XRC */
    hca_ref srq;
    struct hca_qp_cap cap;
    bool sq_sig_all;
    bool blocks_own_multicast;
    uint32_t program; /* a number for its program's name, which fault rules match */
    uint64_t cookie;
};
hca_ref hca_qp_create(struct hca_actor *actor, hca_ref node, const struct hca_qp_init *init);

/* A refused modify changes nothing. hca_qp_check gives the same result and never changes anything. */
int hca_qp_check(struct hca_actor *actor, hca_ref qp, const struct hca_qp_attr *attr, uint32_t mask,
                 struct hca_cause *why);
int hca_qp_modify(struct hca_actor *actor, hca_ref qp, const struct hca_qp_attr *attr, uint32_t mask,
                  struct hca_cause *why);
void hca_qp_query(struct hca_actor *actor, hca_ref qp, struct hca_qp_attr *attr);
enum hca_qp_state hca_qp_state(struct hca_actor *actor, hca_ref qp);

/* Since the last reset. */
struct hca_qp_status {
    uint32_t sends_queued; /* WQE slots in use, which includes finished requests that no poll has released */
    uint32_t sends_unfinished;
    uint32_t receives_queued;
    uint64_t retransmissions;
    uint64_t rnr_naks_received;
    uint64_t requests_dropped;
    uint64_t duplicates_received;
    struct hca_cause last_drop;   /* of a packet that this QP sent, or of its response; or the last RNR NAK */
    struct hca_cause first_error; /* what took it to ERR or SQE */
};
void hca_qp_status(struct hca_actor *actor, hca_ref qp, struct hca_qp_status *status);

/* Take the QP to ERR, as the device would, and raise QP_FATAL if `fatal_event`. Nothing happens in RESET or ERR. */
void hca_qp_fail(struct hca_actor *actor, hca_ref qp, const struct hca_cause *cause, bool fatal_event);
void hca_qp_destroy(struct hca_actor *actor, hca_ref qp);

/* The supervisor attaches a QP to a group once at most, and detaches it before destroying it. */
bool hca_attach_mcast(struct hca_actor *actor, hca_ref qp, const uint8_t *mgid);
void hca_detach_mcast(struct hca_actor *actor, hca_ref qp, const uint8_t *mgid);

/* One cell of the QP transition table: the required and optional attributes. STATE is in neither mask. */
struct hca_qp_transition {
    bool legal;
    uint32_t needs;
    uint32_t accepts;
};
struct hca_qp_transition hca_qp_transition(enum hca_qp_type type, enum hca_qp_state from, enum hca_qp_state to);
