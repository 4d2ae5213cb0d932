/* The commonest posts with scalar arguments, because filling a struct from Python costs more than the post itself. */
#pragma once
#include "data.h"

/* A length of 0 posts no SGE. Not for inline data, atomics, UD, XRC or bindings. */
int hca_post_send_one(struct hca_actor *actor, hca_ref qp, uint64_t wr_id, uint32_t opcode, uint32_t flags,
                      uint64_t addr, uint32_t length, uint32_t lkey, uint64_t remote_addr, uint32_t rkey,
                      uint32_t imm_data);
int hca_post_recv_one(struct hca_actor *actor, hca_ref qp, uint64_t wr_id, uint64_t addr, uint32_t length,
                      uint32_t lkey);

/* Why the last of these was refused. */
const struct hca_cause *hca_last_refusal(struct hca_actor *actor);
