/* What the stress programs share: messages that can be checked, and the measure of a leak. */
#pragma once
#include "rig.h"

struct stamp {
    uint32_t sender;
    uint32_t length;
    uint64_t sequence;
};

/* A message is its stamp, and then a byte that follows from the stamp. */
void stamp(char *message, uint32_t length, uint32_t sender, uint64_t sequence);
struct stamp checked_stamp(const char *message, uint32_t length);

/* Puts a new UD QP, ready to send, in place of the endpoint's. */
void make_datagram_qp(struct endpoint *end, struct ibv_srq *srq);
int post_datagram(struct endpoint *end, struct ibv_ah *ah, uint32_t qp_num, uint32_t length);
void await_last_wqe(struct ibv_qp *qp);

/* Creates them, sends a message through them, and destroys them. */
void use_every_kind_of_object(struct ibv_context *context);

/*
 * Connects `end`, whose CQ has a channel, to a new process. That sends it one message, and is stopped inside the post,
 * at the system call that signals the channel.
 */
enum stop_point { BEFORE_SIGNAL, AFTER_SIGNAL };
pid_t fork_stopped_sender(struct endpoint *end, enum stop_point point);

/* Returns once it has finished the post and exited. */
void resume_sender(pid_t sender);

/* Of this process and of the supervisor, which is its parent. */
struct footprint {
    long descriptors[2];
    long heap_kib[2];
    long arena_kib;
};

struct footprint footprint(void);
void check_flat(struct footprint before);
