/* What the test programs share. Each is a table of cases, of which the first argument picks one. */
#pragma once
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : check_failed(__FILE__, __LINE__, #condition))
#define REFUSED(call, err) CHECK((errno = 0, call) && errno == (err))
#define CHECK_STATUS(wc, expected)                                                                                     \
    ((wc).status == (expected) ? (void)0 : check_failed(__FILE__, __LINE__, ibv_wc_status_str((wc).status)))
#define CASE(function) { #function, function }

#define BUFFER_SIZE (4 << 20)
#define ALL_ACCESS                                                                                                     \
    (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)
#define QKEY 0x1234

struct test_case {
    const char *name;
    void (*run)(void);
};
extern const struct test_case cases[]; /* ends with an empty entry */

_Noreturn void check_failed(const char *file, int line, const char *condition);

extern long scale; /* the second argument: how much a stress case does */

/* A case is ended as hung a minute after it began or last called this. */
void note_progress(void);
timer_t signal_after(int signal, long nanoseconds);

struct address {
    uint64_t buffer;
    uint32_t qp_num;
    uint32_t rkey;
    uint64_t lid; /* wide, so that there is no padding to send */
};

struct endpoint {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    char *buffer;
    struct address peer;
};

/* Runs `hca-emu ctl`, which must succeed. */
void ctl(const char *words);

struct ibv_context *open_host(const char *host);
uint16_t lid_of(struct ibv_context *context);
struct ibv_qp_init_attr_ex qp_recipe(struct endpoint *end, enum ibv_qp_type type);
struct address address_of(struct endpoint *end);

/* Makes whatever `end` still lacks, up to an RC QP. */
void equip(struct endpoint *end, struct ibv_context *context);
void bring_up(struct endpoint *end, struct address peer);
void connect_pair(struct endpoint *a, struct endpoint *b);
void move_to(struct ibv_qp *qp, enum ibv_qp_state state);

int post(struct endpoint *end, enum ibv_wr_opcode opcode, uint32_t length);
int post_addition(struct endpoint *end, struct address counter, uint64_t addend);
void post_receive(struct endpoint *end, uint32_t length);
struct ibv_wc next_completion(struct ibv_cq *cq);
void send_one(struct endpoint *from, struct endpoint *to);
bool readable(int fd, int timeout_ms);

/* Connects `end`, on node0, to an endpoint on node1 in a new process, which runs `body` and exits with 0. */
pid_t fork_peer(struct endpoint *end, void (*body)(struct endpoint *));
int status_of(pid_t pid);

/* Returns once the thread whose id appears in *tid sleeps in the kernel. */
void await_asleep(_Atomic pid_t *tid);
