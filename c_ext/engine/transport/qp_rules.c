/* The QP transition table. An absent row is an illegal move. */
#include <hca/supervisor.h>

#define STATES (HCA_QPS_ERR + 1)
#define MOVE(from, to, needs, accepts) [HCA_QPS_##from][HCA_QPS_##to] = { true, needs, accepts }

#define ACCESS HCA_QP_ACCESS_FLAGS
#define CUR_STATE HCA_QP_CUR_STATE
#define PKEY HCA_QP_PKEY_INDEX
#define PORT HCA_QP_PORT
#define QKEY HCA_QP_QKEY
#define SQ_PSN HCA_QP_SQ_PSN
#define RNR_TIMER HCA_QP_MIN_RNR_TIMER
#define PATH (HCA_QP_AV | HCA_QP_PATH_MTU | HCA_QP_DEST_QPN | HCA_QP_RQ_PSN)
#define MIGRATION (HCA_QP_ALT_PATH | HCA_QP_PATH_MIG_STATE)
#define RETRIES (HCA_QP_TIMEOUT | HCA_QP_RETRY_CNT | HCA_QP_RNR_RETRY | HCA_QP_MAX_QP_RD_ATOMIC)
#define RESPONSES (HCA_QP_MAX_DEST_RD_ATOMIC | RNR_TIMER)

typedef const struct hca_qp_transition rule_table[STATES][STATES];

/* clang-format off */
#define DATAGRAM_MOVES(port) \
    MOVE(RESET, INIT, PKEY | QKEY | (port), 0), \
    MOVE(INIT,  INIT, 0,      PKEY | QKEY | (port)), \
    MOVE(INIT,  RTR,  0,      PKEY | QKEY), \
    MOVE(RTR,   RTS,  SQ_PSN, CUR_STATE | QKEY), \
    MOVE(RTS,   RTS,  0,      CUR_STATE | QKEY), \
    MOVE(RTS,   SQD,  0,      HCA_QP_EN_SQD_ASYNC_NOTIFY), \
    MOVE(SQD,   RTS,  0,      CUR_STATE | QKEY), \
    MOVE(SQD,   SQD,  0,      PKEY | QKEY), \
    MOVE(SQE,   RTS,  0,      CUR_STATE | QKEY)

/* What each connected type adds to UC: needed for RTR, needed for RTS, changeable in RTS, and changeable in SQD. */
#define CONNECTED_MOVES(for_rtr, for_rts, in_rts, in_sqd) \
    MOVE(RESET, INIT, PKEY | PORT | ACCESS, 0), \
    MOVE(INIT,  INIT, 0,                  PKEY | PORT | ACCESS), \
    MOVE(INIT,  RTR,  PATH | (for_rtr),   PKEY | ACCESS | HCA_QP_ALT_PATH), \
    MOVE(RTR,   RTS,  SQ_PSN | (for_rts), CUR_STATE | ACCESS | MIGRATION | (in_rts)), \
    MOVE(RTS,   RTS,  0,                  CUR_STATE | ACCESS | MIGRATION | (in_rts)), \
    MOVE(RTS,   SQD,  0,                  HCA_QP_EN_SQD_ASYNC_NOTIFY), \
    MOVE(SQD,   RTS,  0,                  CUR_STATE | ACCESS | MIGRATION | (in_rts)), \
    MOVE(SQD,   SQD,  0,                  PKEY | ACCESS | MIGRATION | HCA_QP_AV | (in_sqd))

static rule_table rules[] = {
    [HCA_QPT_SMI]      = { DATAGRAM_MOVES(0) },
    [HCA_QPT_GSI]      = { DATAGRAM_MOVES(0) },
    [HCA_QPT_UD]       = { DATAGRAM_MOVES(PORT) },
    [HCA_QPT_UC]       = { CONNECTED_MOVES(0, 0, 0, 0), MOVE(SQE, RTS, 0, CUR_STATE | ACCESS) },
    [HCA_QPT_RC]       = { CONNECTED_MOVES(RESPONSES, RETRIES, RNR_TIMER, PORT | RETRIES | RESPONSES) },
    [HCA_QPT_XRC_SEND] = { CONNECTED_MOVES(0, RETRIES, 0, PORT | RETRIES) },
    [HCA_QPT_XRC_RECV] = { CONNECTED_MOVES(RESPONSES, HCA_QP_TIMEOUT, RNR_TIMER, PORT | HCA_QP_TIMEOUT | RESPONSES) },
};
/* clang-format on */

struct hca_qp_transition hca_qp_transition(enum hca_qp_type type, enum hca_qp_state from, enum hca_qp_state to)
{
    if (type >= sizeof(rules) / sizeof(rules[0]) || from >= STATES || to >= STATES)
        return (struct hca_qp_transition){ .legal = false };
    if (to == HCA_QPS_RESET || (to == HCA_QPS_ERR && from != HCA_QPS_RESET))
        return (struct hca_qp_transition){ .legal = true };
    return rules[type][from][to];
}
