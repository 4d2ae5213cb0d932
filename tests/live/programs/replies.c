/* Correct programs that reuse a buffer before its completion is polled, since a reply on another QP has come. */
#include <sched.h>

#include "rig.h"

#define ROUNDS 200

static struct endpoint requests, replies;
static enum ibv_wr_opcode reply_opcode;

static void await_byte(const volatile char *byte, char value)
{
    while (*byte != value)
        sched_yield();
}

static void serve(struct endpoint *end)
{
    struct endpoint back = { 0 };
    equip(&back, end->context);
    *(struct address *)end->buffer = address_of(&back);
    CHECK(!post(end, IBV_WR_SEND, sizeof(struct address)));
    CHECK(next_completion(end->cq).status == IBV_WC_SUCCESS);
    post_receive(end, sizeof(struct address));
    CHECK(next_completion(end->cq).opcode == IBV_WC_RECV);
    bring_up(&back, *(struct address *)end->buffer);

    for (int round = 1; round <= ROUNDS; round++) {
        post_receive(end, 1);
        CHECK(next_completion(end->cq).opcode == IBV_WC_RECV);
        back.buffer[0] = (char)round;
        CHECK(!post(&back, reply_opcode, 1));
        CHECK(next_completion(back.cq).status == IBV_WC_SUCCESS);
    }
}

static void ask(enum ibv_wr_opcode opcode)
{
    reply_opcode = opcode;
    pid_t server = fork_peer(&requests, serve);
    equip(&replies, requests.context);
    post_receive(&requests, sizeof(struct address));
    CHECK(next_completion(requests.cq).opcode == IBV_WC_RECV);
    bring_up(&replies, *(struct address *)requests.buffer);
    *(struct address *)requests.buffer = address_of(&replies);
    CHECK(!post(&requests, IBV_WR_SEND, sizeof(struct address)));
    CHECK(next_completion(requests.cq).status == IBV_WC_SUCCESS);

    for (int round = 1; round <= ROUNDS; round++) {
        if (opcode == IBV_WR_SEND)
            post_receive(&replies, 1);
        CHECK(!post(&requests, IBV_WR_SEND, 1));
        if (opcode == IBV_WR_SEND)
            CHECK(next_completion(replies.cq).opcode == IBV_WC_RECV);
        await_byte(replies.buffer, (char)round);
        requests.buffer[0]++;
        CHECK(next_completion(requests.cq).status == IBV_WC_SUCCESS);
    }
    CHECK(!status_of(server));
}

static void by_send(void)
{
    ask(IBV_WR_SEND);
}

static void by_write(void)
{
    ask(IBV_WR_RDMA_WRITE);
}

const struct test_case cases[] = { CASE(by_send), CASE(by_write), { 0 } };
