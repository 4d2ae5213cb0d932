/* A peer dies, stops or execs in the middle of a post. Large writes back to back keep it inside one nearly all the
 * time. */
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "rig.h"

#define ROUNDS 8
#define PAYLOAD 'w'
#define CANARY 'c'

static struct endpoint end;

static enum ibv_wc_status write_until_failure(struct endpoint *writer)
{
    struct ibv_wc wc;
    memset(writer->buffer, PAYLOAD, BUFFER_SIZE);
    do {
        CHECK(!post(writer, IBV_WR_RDMA_WRITE, BUFFER_SIZE));
        wc = next_completion(writer->cq);
    } while (wc.status == IBV_WC_SUCCESS);
    return wc.status;
}

static void keep_writing(struct endpoint *writer)
{
    CHECK(write_until_failure(writer) != IBV_WC_SUCCESS);
}

static void await_payload(struct endpoint *target, int round)
{
    volatile char *byte = target->buffer + BUFFER_SIZE / ROUNDS * round;
    while (*byte != PAYLOAD)
        sched_yield();
}

static void idle(struct endpoint *unused)
{
    for ((void)unused;;)
        pause();
}

static void *write_from_thread(void *writer)
{
    keep_writing(writer);
    return NULL;
}

static void write_until_told_to_exec(struct endpoint *writer)
{
    pthread_t thread;
    sigset_t usr1;
    int number;
    sigemptyset(&usr1);
    sigaddset(&usr1, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &usr1, NULL);
    CHECK(!pthread_create(&thread, NULL, write_from_thread, writer));
    sigwait(&usr1, &number);
    execlp("sleep", "sleep", "600", NULL);
}

static void check_canary(void)
{
    CHECK(end.buffer[0] == CANARY && !memcmp(end.buffer, end.buffer + 1, BUFFER_SIZE - 1));
}

static void tear_down(void)
{
    CHECK(!end.qp || !ibv_destroy_qp(end.qp));
    CHECK(!end.mr || !ibv_dereg_mr(end.mr));
    memset(end.buffer, 0, BUFFER_SIZE);
    end.qp = NULL;
    end.mr = NULL;
}

/* A third process still gets through to the same CQ. */
static void send_hello(struct endpoint *sender)
{
    CHECK(!post(sender, IBV_WR_SEND, 8) && next_completion(sender->cq).status == IBV_WC_SUCCESS);
}

static void check_others_get_through(void)
{
    struct endpoint other = { .context = end.context, .pd = end.pd, .cq = end.cq };
    pid_t sender = fork_peer(&other, send_hello);
    post_receive(&other, 8);
    struct ibv_wc wc = next_completion(end.cq);
    CHECK(wc.status == IBV_WC_SUCCESS && wc.qp_num == other.qp->qp_num && status_of(sender) == 0);
    CHECK(!ibv_destroy_qp(other.qp) && !ibv_dereg_mr(other.mr));
    free(other.buffer);
}

static void check_peer_is_gone(void)
{
    CHECK(write_until_failure(&end) == IBV_WC_RETRY_EXC_ERR);
}

static void lose_writer(void (*body)(struct endpoint *), int signal)
{
    for (int round = 0; round < ROUNDS; round += 3) {
        pid_t writer = fork_peer(&end, body);
        await_payload(&end, round);
        kill(writer, signal);
        check_others_get_through();
        check_peer_is_gone();
        tear_down();
        kill(writer, SIGKILL);
        status_of(writer);
    }
}

static void a_writer_killed_in_a_post_wedges_nobody(void)
{
    lose_writer(keep_writing, SIGKILL);
}

static void a_writer_that_execs_in_a_post_wedges_nobody(void)
{
    lose_writer(write_until_told_to_exec, SIGUSR1);
}

static void a_writer_stopped_in_a_post_wedges_nobody_and_writes_nothing_after_deregistration(void)
{
    for (int round = 0; round < ROUNDS; round++) {
        pid_t writer = fork_peer(&end, keep_writing);
        await_payload(&end, round);
        kill(writer, SIGSTOP);
        CHECK(WIFSTOPPED(status_of(writer)));
        check_others_get_through();

        CHECK(!ibv_dereg_mr(end.mr));
        end.mr = NULL;
        memset(end.buffer, CANARY, BUFFER_SIZE);
        kill(writer, SIGCONT);
        CHECK(status_of(writer) == 0);
        check_canary();
        tear_down();
    }
}

static void take_back_from_running_writer(void (*take_back)(void))
{
    for (int round = 0; round < ROUNDS; round += 2) {
        pid_t writer = fork_peer(&end, keep_writing);
        await_payload(&end, round);
        take_back();
        memset(end.buffer, CANARY, BUFFER_SIZE);
        CHECK(status_of(writer) == 0);
        check_canary();
        tear_down();
    }
}

static void deregister(void)
{
    CHECK(!ibv_dereg_mr(end.mr));
    end.mr = NULL;
}

static void reset(void)
{
    move_to(end.qp, IBV_QPS_RESET);
}

static void nothing_is_written_after_deregistration_returns(void)
{
    take_back_from_running_writer(deregister);
}

static void nothing_is_written_after_a_reset_returns(void)
{
    take_back_from_running_writer(reset);
}

static void one_sided_operations_reach_a_stopped_target(void)
{
    pid_t target = fork_peer(&end, idle);
    kill(target, SIGSTOP);
    CHECK(WIFSTOPPED(status_of(target)));
    memset(end.buffer, CANARY, BUFFER_SIZE);
    CHECK(!post(&end, IBV_WR_RDMA_WRITE, BUFFER_SIZE) && next_completion(end.cq).status == IBV_WC_SUCCESS);
    memset(end.buffer, 0, BUFFER_SIZE);
    CHECK(!post(&end, IBV_WR_RDMA_READ, BUFFER_SIZE) && next_completion(end.cq).status == IBV_WC_SUCCESS);
    check_canary();
}

static void exec_once_written_to(struct endpoint *target)
{
    await_payload(target, 1);
    execlp("true", "true", NULL);
}

static void a_target_that_execs_fails_the_writer_and_is_unharmed(void)
{
    pid_t target = fork_peer(&end, exec_once_written_to);
    check_peer_is_gone();
    CHECK(status_of(target) == 0);
}

/* The new program has a buffer where the old one had its region, as might a stranger who was given a reused pid. */
#define SAME_ADDRESS ((void *)0x40000000)

static void map_same_address(struct endpoint *target)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    CHECK((target->buffer = mmap(SAME_ADDRESS, BUFFER_SIZE, PROT_READ | PROT_WRITE, flags, -1, 0)) == SAME_ADDRESS);
}

static void be_the_successor(void)
{
    map_same_address(&end);
    memset(end.buffer, CANARY, BUFFER_SIZE);
    raise(SIGSTOP);
    check_canary();
}

static void register_and_exec(struct endpoint *target)
{
    map_same_address(target);
    struct ibv_mr *mr = ibv_reg_mr(target->pd, target->buffer, BUFFER_SIZE, ALL_ACCESS);
    target->buffer = target->mr->addr;
    CHECK(mr && memcpy(target->buffer, &mr->rkey, sizeof mr->rkey));
    send_hello(target);
    raise(SIGSTOP);
    execl("/proc/self/exe", "peers", "be_the_successor", NULL);
}

/* With the supervisor stopped, the dead program's keys stay valid. */
static void nothing_is_written_to_the_next_program_with_the_same_pid(void)
{
    for (uint64_t length = 8; length <= BUFFER_SIZE; length *= BUFFER_SIZE / 8) {
        pid_t target = fork_peer(&end, register_and_exec);
        post_receive(&end, 8);
        CHECK(next_completion(end.cq).status == IBV_WC_SUCCESS && WIFSTOPPED(status_of(target)));
        end.peer = (struct address){ .buffer = (uintptr_t)SAME_ADDRESS, .rkey = *(uint32_t *)end.buffer };
        CHECK(!post(&end, IBV_WR_RDMA_WRITE, 8) && next_completion(end.cq).status == IBV_WC_SUCCESS);

        kill(getppid(), SIGSTOP);
        kill(target, SIGCONT);
        bool is_posted = WIFSTOPPED(status_of(target)) && !post(&end, IBV_WR_RDMA_WRITE, length);
        kill(getppid(), SIGCONT);
        CHECK(is_posted && next_completion(end.cq).status == IBV_WC_RETRY_EXC_ERR);
        kill(target, SIGCONT);
        CHECK(status_of(target) == 0);
        tear_down();
    }
}

/* Asleep on a channel, the receiver is woken in the middle of the sender's post, and often runs first. */
static void receive_one_and_stop(enum ibv_qp_state state)
{
    cpu_set_t one_cpu;
    CPU_ZERO(&one_cpu);
    CPU_SET(sched_getcpu(), &one_cpu);
    CHECK(!sched_setaffinity(0, sizeof one_cpu, &one_cpu));
    struct ibv_comp_channel *channel = ibv_create_comp_channel(end.context = open_host("node0"));
    CHECK(channel && (end.cq = ibv_create_cq(end.context, 4, NULL, channel, 0)));
    for (int round = 0; round < ROUNDS; round++) {
        CHECK(!ibv_req_notify_cq(end.cq, false));
        pid_t sender = fork_peer(&end, send_hello);
        post_receive(&end, 8);
        post_receive(&end, 8);
        CHECK(!ibv_get_cq_event(channel, &(struct ibv_cq *){ 0 }, &(void *){ 0 }));
        CHECK(next_completion(end.cq).status == IBV_WC_SUCCESS);
        move_to(end.qp, state);
        CHECK(status_of(sender) == 0);
        tear_down();
    }
}

static void a_message_that_was_received_is_acknowledged_though_the_receiver_resets_at_once(void)
{
    receive_one_and_stop(IBV_QPS_RESET);
}

static void a_message_that_was_received_is_acknowledged_though_the_receiver_disconnects_at_once(void)
{
    receive_one_and_stop(IBV_QPS_ERR);
}

const struct test_case cases[] = {
    CASE(a_writer_killed_in_a_post_wedges_nobody),
    CASE(a_writer_that_execs_in_a_post_wedges_nobody),
    CASE(a_writer_stopped_in_a_post_wedges_nobody_and_writes_nothing_after_deregistration),
    CASE(nothing_is_written_after_deregistration_returns),
    CASE(nothing_is_written_after_a_reset_returns),
    CASE(one_sided_operations_reach_a_stopped_target),
    CASE(a_target_that_execs_fails_the_writer_and_is_unharmed),
    CASE(nothing_is_written_to_the_next_program_with_the_same_pid),
    { "be_the_successor", be_the_successor },
    CASE(a_message_that_was_received_is_acknowledged_though_the_receiver_resets_at_once),
    CASE(a_message_that_was_received_is_acknowledged_though_the_receiver_disconnects_at_once),
    { 0 },
};
