/*
 * The verbs vocabulary: work requests, completions and QP attributes.
 *
 * Values equal libibverbs' wherever it has one, so the shim passes them through. cffi reads the headers in this
 * directory as they are, so they hold declarations and plain integer constants only.
 */
#pragma once
#include <stdbool.h>
#include <stdint.h>

/* Where an object is, in 64-byte lines from the start of the arena, which holds a fabric's state. 0 is no object. */
typedef uint32_t hca_ref;

#define HCA_PAGE_SIZE 4096
#define HCA_GRH_SIZE 40
#define HCA_MAX_SGE 64
#define HCA_MAX_RD_ATOMIC 128
#define HCA_MULTICAST_QPN 0xffffff
#define HCA_FIRST_MULTICAST_LID 0xc000
#define HCA_PERMISSIVE_LID 0xffff

enum hca_qp_type {
    HCA_QPT_SMI = 0,
    HCA_QPT_GSI = 1,
    HCA_QPT_RC = 2,
    HCA_QPT_UC = 3,
    HCA_QPT_UD = 4,
    HCA_QPT_XRC_SEND = 9,
    HCA_QPT_XRC_RECV = 10,
};

enum hca_qp_state { HCA_QPS_RESET, HCA_QPS_INIT, HCA_QPS_RTR, HCA_QPS_RTS, HCA_QPS_SQD, HCA_QPS_SQE, HCA_QPS_ERR };

enum hca_qp_mask {
    HCA_QP_STATE = 1 << 0,
    HCA_QP_CUR_STATE = 1 << 1,
    HCA_QP_EN_SQD_ASYNC_NOTIFY = 1 << 2,
    HCA_QP_ACCESS_FLAGS = 1 << 3,
    HCA_QP_PKEY_INDEX = 1 << 4,
    HCA_QP_PORT = 1 << 5,
    HCA_QP_QKEY = 1 << 6,
    HCA_QP_AV = 1 << 7,
    HCA_QP_PATH_MTU = 1 << 8,
    HCA_QP_TIMEOUT = 1 << 9,
    HCA_QP_RETRY_CNT = 1 << 10,
    HCA_QP_RNR_RETRY = 1 << 11,
    HCA_QP_RQ_PSN = 1 << 12,
    HCA_QP_MAX_QP_RD_ATOMIC = 1 << 13,
    HCA_QP_ALT_PATH = 1 << 14,
    HCA_QP_MIN_RNR_TIMER = 1 << 15,
    HCA_QP_SQ_PSN = 1 << 16,
    HCA_QP_MAX_DEST_RD_ATOMIC = 1 << 17,
    HCA_QP_PATH_MIG_STATE = 1 << 18,
    HCA_QP_CAP = 1 << 19,
    HCA_QP_DEST_QPN = 1 << 20,
};

enum hca_mig_state { HCA_MIG_MIGRATED, HCA_MIG_REARM, HCA_MIG_ARMED };

enum hca_access {
    HCA_ACCESS_LOCAL_WRITE = 1 << 0,
    HCA_ACCESS_REMOTE_WRITE = 1 << 1,
    HCA_ACCESS_REMOTE_READ = 1 << 2,
    HCA_ACCESS_REMOTE_ATOMIC = 1 << 3,
    HCA_ACCESS_MW_BIND = 1 << 4,
    HCA_ACCESS_ZERO_BASED = 1 << 5,
    HCA_ACCESS_ON_DEMAND = 1 << 6,
    HCA_ACCESS_HUGETLB = 1 << 7,
    HCA_ACCESS_RELAXED_ORDERING = 1 << 20,
};

enum hca_wr_opcode {
    HCA_WR_RDMA_WRITE,
    HCA_WR_RDMA_WRITE_WITH_IMM,
    HCA_WR_SEND,
    HCA_WR_SEND_WITH_IMM,
    HCA_WR_RDMA_READ,
    HCA_WR_ATOMIC_CMP_AND_SWP,
    HCA_WR_ATOMIC_FETCH_AND_ADD,
    HCA_WR_LOCAL_INV,
    HCA_WR_BIND_MW,
    HCA_WR_SEND_WITH_INV,
    HCA_WR_ATOMIC_WRITE = 15,
    HCA_WR_REG_MR = 32,
};

enum hca_send_flags {
    HCA_SEND_FENCE = 1 << 0,
    HCA_SEND_SIGNALED = 1 << 1,
    HCA_SEND_SOLICITED = 1 << 2,
    HCA_SEND_INLINE = 1 << 3,
};

enum hca_wc_status {
    HCA_WC_SUCCESS,
    HCA_WC_LOC_LEN_ERR,
    HCA_WC_LOC_QP_OP_ERR,
    HCA_WC_LOC_EEC_OP_ERR,
    HCA_WC_LOC_PROT_ERR,
    HCA_WC_WR_FLUSH_ERR,
    HCA_WC_MW_BIND_ERR,
    HCA_WC_BAD_RESP_ERR,
    HCA_WC_LOC_ACCESS_ERR,
    HCA_WC_REM_INV_REQ_ERR,
    HCA_WC_REM_ACCESS_ERR,
    HCA_WC_REM_OP_ERR,
    HCA_WC_RETRY_EXC_ERR,
    HCA_WC_RNR_RETRY_EXC_ERR,
    HCA_WC_LOC_RDD_VIOL_ERR,
    HCA_WC_REM_INV_RD_REQ_ERR,
    HCA_WC_REM_ABORT_ERR,
    HCA_WC_INV_EECN_ERR,
    HCA_WC_INV_EEC_STATE_ERR,
    HCA_WC_FATAL_ERR,
    HCA_WC_RESP_TIMEOUT_ERR,
    HCA_WC_GENERAL_ERR,
};

enum hca_wc_opcode {
    HCA_OP_SEND,
    HCA_OP_RDMA_WRITE,
    HCA_OP_RDMA_READ,
    HCA_OP_COMP_SWAP,
    HCA_OP_FETCH_ADD,
    HCA_OP_BIND_MW,
    HCA_OP_LOCAL_INV,
    HCA_OP_ATOMIC_WRITE = 9,
    HCA_OP_REG_MR = 32,
    HCA_OP_RECV = 128,
    HCA_OP_RECV_RDMA_WITH_IMM,
    HCA_OP_POISONED = 255, /* see hca_quirks.poisons_failed_wc */
};

enum hca_wc_flags { HCA_WCF_GRH = 1 << 0, HCA_WCF_WITH_IMM = 1 << 1, HCA_WCF_WITH_INV = 1 << 3 };

enum hca_event {
    HCA_EVENT_CQ_ERR,
    HCA_EVENT_QP_FATAL,
    HCA_EVENT_QP_REQ_ERR,
    HCA_EVENT_QP_ACCESS_ERR,
    HCA_EVENT_COMM_EST,
    HCA_EVENT_SQ_DRAINED,
    HCA_EVENT_PATH_MIG,
    HCA_EVENT_PATH_MIG_ERR,
    HCA_EVENT_DEVICE_FATAL,
    HCA_EVENT_PORT_ACTIVE,
    HCA_EVENT_PORT_ERR,
    HCA_EVENT_LID_CHANGE,
    HCA_EVENT_PKEY_CHANGE,
    HCA_EVENT_SM_CHANGE,
    HCA_EVENT_SRQ_ERR,
    HCA_EVENT_SRQ_LIMIT_REACHED,
    HCA_EVENT_QP_LAST_WQE_REACHED,
    HCA_EVENT_CLIENT_REREGISTER,
    HCA_EVENT_GID_CHANGE,
};

/* Laid out as struct ibv_sge. */
struct hca_sge {
    uint64_t addr;
    uint32_t length;
    uint32_t lkey;
};

/* What lies between a packet's link header and its BTH. The last two are RoCE v2, and have UDP as well. */
enum hca_network { HCA_NETWORK_INFINIBAND, HCA_NETWORK_ROCE_V1, HCA_NETWORK_IPV4, HCA_NETWORK_IPV6 };

/* An address vector. Address handles are the supervisor's: the engine copies the vector out of each request. */
struct hca_av {
    uint8_t dgid[16];
    uint32_t flow_label;
    uint16_t dlid;
    uint8_t sl;
    uint8_t src_path_bits;
    uint8_t static_rate;
    uint8_t port_num;
    bool is_global;
    uint8_t sgid_index;
    uint8_t hop_limit;
    uint8_t traffic_class;
    uint8_t network; /* enum hca_network. On Ethernet, dlid holds an Ethernet id; see ethernet.h */
};

/* What BIND_MW and REG_MR make a key stand for. */
struct hca_binding {
    hca_ref target;  /* the window or the fast-registration region */
    hca_ref region;  /* BIND_MW: the region behind the window; none, with length 0, unbinds a type 1 window */
    uint32_t key;    /* the target's new key */
    uint32_t access; /* enum hca_access */
    uint64_t iova;
    uint64_t length;
};

struct hca_send_wr {
    uint64_t wr_id;
    const struct hca_sge *sg_list; /* with HCA_SEND_INLINE, each addr is a pointer in the calling process */
    uint32_t num_sge;
    uint32_t opcode;   /* enum hca_wr_opcode */
    uint32_t flags;    /* enum hca_send_flags */
    uint32_t imm_data; /* in host order; or the key to invalidate */
    uint64_t remote_addr;
    uint32_t rkey;
    uint32_t remote_number; /* UD: the QP; XRC: the SRQ */
    uint32_t remote_qkey;
    uint16_t pkey_index;  /* QP1 only, which takes its P_Key from each request */
    uint64_t compare_add; /* also the value that ATOMIC_WRITE stores */
    uint64_t swap;
    const struct hca_av *av;           /* UD */
    const struct hca_binding *binding; /* BIND_MW and REG_MR */
};

struct hca_recv_wr {
    uint64_t wr_id;
    const struct hca_sge *sg_list;
    uint32_t num_sge;
};

struct hca_qp_cap {
    uint32_t max_send_wr;
    uint32_t max_recv_wr;
    uint32_t max_send_sge;
    uint32_t max_recv_sge;
    uint32_t max_inline_data;
};

/* Fields are wide so that the engine, and not a C conversion, judges a value that is out of range. */
struct hca_qp_attr {
    uint32_t state;
    uint32_t cur_state;
    uint32_t path_mtu; /* 1 to 5, for 256 to 4096 bytes */
    uint32_t path_mig_state;
    uint32_t qkey;
    uint32_t rq_psn;
    uint32_t sq_psn;
    uint32_t dest_qp_num;
    uint32_t access;
    uint32_t pkey_index;
    uint32_t port_num;
    uint32_t timeout;
    uint32_t retry_cnt;
    uint32_t rnr_retry;
    uint32_t min_rnr_timer;
    uint32_t max_rd_atomic;
    uint32_t max_dest_rd_atomic;
    uint32_t alt_pkey_index;
    uint32_t alt_timeout;
    bool en_sqd_async_notify;
    bool sq_draining; /* query only */
    struct hca_av av;
    struct hca_av alt_av; /* its port_num is the alternate port */
};
