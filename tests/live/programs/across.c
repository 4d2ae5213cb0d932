/* Every way for bytes to cross between two processes, at sizes on both sides of each limit, checked at both ends. */
#include <sys/prctl.h>

#include "rig.h"

static const uint32_t sizes[] = { 1, 20, 21, 32, 33, 4096, 16384, 16385, 300000, BUFFER_SIZE - 1 };
#define SIZES (sizeof sizes / sizeof *sizes)
#define COUNTER_START 41

static struct endpoint end;

static char byte_at(uint32_t offset, uint32_t salt)
{
    return (char)((offset + salt) * 2654435761u >> 24);
}

static void fill(char *buffer, uint32_t size, uint32_t salt)
{
    for (uint32_t offset = 0; offset < size; offset++)
        buffer[offset] = byte_at(offset, salt);
}

static void check_filled(const char *buffer, uint32_t size, uint32_t salt)
{
    for (uint32_t offset = 0; offset < size; offset++)
        CHECK(buffer[offset] == byte_at(offset, salt));
    CHECK(!buffer[size]);
}

static void complete(struct endpoint *own, enum ibv_wr_opcode opcode, uint32_t size)
{
    CHECK(!post(own, opcode, size) && next_completion(own->cq).status == IBV_WC_SUCCESS);
}

static void await_message(struct endpoint *own, uint32_t size)
{
    post_receive(own, size);
    struct ibv_wc wc = next_completion(own->cq);
    CHECK(wc.status == IBV_WC_SUCCESS && wc.byte_len == size);
}

static void add_one(void)
{
    struct ibv_sge sge = { (uintptr_t)end.buffer, sizeof(uint64_t), end.mr->lkey };
    struct ibv_send_wr *bad, wr = { .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .sg_list = &sge, .num_sge = 1 };
    wr.wr.atomic.remote_addr = end.peer.buffer;
    wr.wr.atomic.rkey = end.peer.rkey;
    wr.wr.atomic.compare_add = 1;
    CHECK(!ibv_post_send(end.qp, &wr, &bad) && next_completion(end.cq).status == IBV_WC_SUCCESS);
}

static void serve(struct endpoint *own)
{
    for (size_t i = 0; i < SIZES; i++) {
        await_message(own, sizes[i]);
        check_filled(own->buffer, sizes[i], 1);
        complete(own, IBV_WR_SEND, 0);
        await_message(own, 0);
        check_filled(own->buffer, sizes[i], 2);
    }
    *(uint64_t *)own->buffer = COUNTER_START;
    complete(own, IBV_WR_SEND, 0);
    await_message(own, 0);
    CHECK(*(uint64_t *)own->buffer == COUNTER_START + 1);
}

static void every_operation(void)
{
    pid_t peer = fork_peer(&end, serve);
    for (size_t i = 0; i < SIZES; i++) {
        fill(end.buffer, sizes[i], 1);
        complete(&end, IBV_WR_SEND, sizes[i]);
        await_message(&end, 0);
        fill(end.buffer, sizes[i], 2);
        complete(&end, IBV_WR_RDMA_WRITE, sizes[i]);
        memset(end.buffer, 0, sizes[i]);
        complete(&end, IBV_WR_RDMA_READ, sizes[i]);
        check_filled(end.buffer, sizes[i], 2);
        complete(&end, IBV_WR_SEND, 0);
    }
    await_message(&end, 0);
    add_one();
    CHECK(*(uint64_t *)end.buffer == COUNTER_START);
    complete(&end, IBV_WR_SEND, 0);
    CHECK(status_of(peer) == 0);
}

static void every_operation_undumpable(void)
{
    CHECK(!prctl(PR_SET_DUMPABLE, 0, 0, 0, 0));
    every_operation();
}

const struct test_case cases[] = {
    CASE(every_operation),
    CASE(every_operation_undumpable),
    { 0 },
};
