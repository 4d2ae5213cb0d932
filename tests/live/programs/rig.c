#include "rig.h"

#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>

#define QUEUE_DEPTH 128
#define PATIENCE_SECONDS 60

long scale;
static timer_t watchdog;

void check_failed(const char *file, int line, const char *condition)
{
    fprintf(stderr, "%s:%d: failed: %s (errno: %m)\n", file, line, condition);
    _exit(1);
}

void ctl(const char *words)
{
    char command[128];
    snprintf(command, sizeof command, "hca-emu ctl %s >/dev/null", words);
    CHECK(!system(command));
}

timer_t signal_after(int signal, long nanoseconds)
{
    timer_t timer;
    CHECK(!timer_create(CLOCK_MONOTONIC, &(struct sigevent){ .sigev_signo = signal }, &timer));
    CHECK(!timer_settime(timer, 0, &(struct itimerspec){ .it_value.tv_nsec = nanoseconds }, NULL));
    return timer;
}

void note_progress(void)
{
    CHECK(!timer_settime(watchdog, 0, &(struct itimerspec){ .it_value.tv_sec = PATIENCE_SECONDS }, NULL));
}

static void end_hung_case(int signal)
{
    static const char message[] = "failed: the case hangs\n";
    _exit(write(STDERR_FILENO, message, sizeof message - 1) < 0 ? signal : 1);
}

struct ibv_context *open_host(const char *host)
{
    setenv("HCA_EMU_HOST", host, true);
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices && devices[0]);
    struct ibv_context *context = ibv_open_device(devices[0]);
    CHECK(context);
    ibv_free_device_list(devices);
    return context;
}

uint16_t lid_of(struct ibv_context *context)
{
    struct ibv_port_attr port;
    CHECK(!ibv_query_port(context, 1, &port));
    return port.lid;
}

struct ibv_qp_init_attr_ex qp_recipe(struct endpoint *end, enum ibv_qp_type type)
{
    return (struct ibv_qp_init_attr_ex){ .qp_type = type,
                                         .send_cq = end->cq,
                                         .recv_cq = end->cq,
                                         .cap = { QUEUE_DEPTH, QUEUE_DEPTH, 2, 2, 64 },
                                         .sq_sig_all = true,
                                         .comp_mask = IBV_QP_INIT_ATTR_PD,
                                         .pd = end->pd };
}

struct address address_of(struct endpoint *end)
{
    return (struct address){ (uintptr_t)end->buffer, end->qp->qp_num, end->mr->rkey, lid_of(end->context) };
}

void equip(struct endpoint *end, struct ibv_context *context)
{
    end->context = context;
    CHECK(end->pd || (end->pd = ibv_alloc_pd(context)));
    CHECK(end->cq || (end->cq = ibv_create_cq(context, 2 * QUEUE_DEPTH, end, NULL, 0)));
    CHECK(end->buffer || (end->buffer = calloc(1, BUFFER_SIZE)));
    CHECK(end->mr || (end->mr = ibv_reg_mr(end->pd, end->buffer, BUFFER_SIZE, ALL_ACCESS)));
    struct ibv_qp_init_attr_ex recipe = qp_recipe(end, IBV_QPT_RC);
    CHECK(end->qp || (end->qp = ibv_create_qp_ex(context, &recipe)));
}

void bring_up(struct endpoint *end, struct address peer)
{
    static const int connected[] = {
        IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
            IBV_QP_MIN_RNR_TIMER,
        IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
    };
    static const int datagram[] = { IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN };
    const int *masks = end->qp->qp_type == IBV_QPT_UD ? datagram : connected;
    struct ibv_qp_attr attr = { .port_num = 1,
                                .qkey = QKEY,
                                .qp_access_flags = ALL_ACCESS,
                                .ah_attr = { .dlid = peer.lid, .port_num = 1 },
                                .path_mtu = IBV_MTU_1024,
                                .dest_qp_num = peer.qp_num,
                                .max_dest_rd_atomic = 1,
                                .max_rd_atomic = 1,
                                .min_rnr_timer = 1,
                                .timeout = 12,
                                .retry_cnt = 7,
                                .rnr_retry = 7 };
    for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
        CHECK(!ibv_modify_qp(end->qp, &attr, IBV_QP_STATE | masks[attr.qp_state - IBV_QPS_INIT]));
    end->peer = peer;
}

void connect_pair(struct endpoint *a, struct endpoint *b)
{
    equip(a, a->context ? a->context : open_host("node0"));
    equip(b, b->context ? b->context : open_host("node1"));
    bring_up(a, address_of(b));
    bring_up(b, address_of(a));
}

void move_to(struct ibv_qp *qp, enum ibv_qp_state state)
{
    CHECK(!ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = state }, IBV_QP_STATE));
}

int post(struct endpoint *end, enum ibv_wr_opcode opcode, uint32_t length)
{
    struct ibv_sge sge = { (uintptr_t)end->buffer, length, end->mr->lkey };
    struct ibv_send_wr *bad, wr = { .opcode = opcode, .sg_list = &sge, .num_sge = 1 };
    wr.wr.rdma.remote_addr = end->peer.buffer;
    wr.wr.rdma.rkey = end->peer.rkey;
    return ibv_post_send(end->qp, &wr, &bad);
}

int post_addition(struct endpoint *end, struct address counter, uint64_t addend)
{
    struct ibv_sge sge = { (uintptr_t)end->buffer, 8, end->mr->lkey };
    struct ibv_send_wr *bad, wr = { .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .sg_list = &sge, .num_sge = 1 };
    wr.wr.atomic.remote_addr = counter.buffer;
    wr.wr.atomic.rkey = counter.rkey;
    wr.wr.atomic.compare_add = addend;
    return ibv_post_send(end->qp, &wr, &bad);
}

void post_receive(struct endpoint *end, uint32_t length)
{
    struct ibv_sge sge = { (uintptr_t)end->buffer, length, end->mr->lkey };
    struct ibv_recv_wr *bad, wr = { .sg_list = &sge, .num_sge = 1 };
    CHECK(!ibv_post_recv(end->qp, &wr, &bad));
}

struct ibv_wc next_completion(struct ibv_cq *cq)
{
    struct ibv_wc wc;
    int count;
    while (!(count = ibv_poll_cq(cq, 1, &wc)))
        sched_yield();
    CHECK(count == 1);
    return wc;
}

void send_one(struct endpoint *from, struct endpoint *to)
{
    post_receive(to, 8);
    CHECK(!post(from, IBV_WR_SEND, 8));
    CHECK(next_completion(from->cq).status == IBV_WC_SUCCESS);
}

bool readable(int fd, int timeout_ms)
{
    return poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, timeout_ms) == 1;
}

static void meet(struct endpoint *end, const char *host, int line)
{
    equip(end, end->context ? end->context : open_host(host));
    struct address ours = address_of(end), theirs;
    CHECK(write(line, &ours, sizeof ours) > 0 && read(line, &theirs, sizeof theirs) > 0);
    bring_up(end, theirs);
    char ready = 0;
    CHECK(write(line, &ready, 1) == 1 && read(line, &ready, 1) == 1);
    close(line);
}

pid_t fork_peer(struct endpoint *end, void (*body)(struct endpoint *))
{
    int line[2];
    CHECK(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, line));
    pid_t pid = fork();
    CHECK(pid >= 0);
    close(line[!pid]);
    if (!pid) {
        struct endpoint peer = { 0 };
        meet(&peer, "node1", line[0]);
        body(&peer);
        _exit(0);
    }
    meet(end, "node0", line[1]);
    return pid;
}

int status_of(pid_t pid)
{
    int status;
    CHECK(waitpid(pid, &status, WUNTRACED) == pid);
    return status;
}

void await_asleep(_Atomic pid_t *tid)
{
    for (char state = 'R'; state != 'S'; sched_yield()) {
        char path[64];
        if (!*tid)
            continue;
        snprintf(path, sizeof path, "/proc/%d/stat", *tid);
        FILE *stat = fopen(path, "r");
        CHECK(stat && fscanf(stat, "%*d %*s %c", &state) == 1);
        fclose(stat);
    }
}

int main(int argc, char **argv)
{
    CHECK(argc == 2 || argc == 3);
    scale = argc == 3 ? atol(argv[2]) : 0;
    signal(SIGRTMAX - 1, end_hung_case);
    watchdog = signal_after(SIGRTMAX - 1, 0);
    note_progress();
    const struct test_case *chosen = cases;
    while (chosen->name && strcmp(chosen->name, argv[1]))
        chosen++;
    CHECK(chosen->name);
    chosen->run();
    return 0;
}
