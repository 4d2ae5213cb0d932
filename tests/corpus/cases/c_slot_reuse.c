/* A stream of numbered records from two buffers, which are used in turn. */
#include "rig.h"

#define RECORDS 4
#define SLOTS 2

const struct test_case cases[] = { { 0 } };

static struct endpoint sides[2];
static struct endpoint *const client = &sides[0], *const server = &sides[1];
static int memory[2][BUFFER_SIZE / sizeof(int)];

void open_side(int side)
{
    sides[side] = (struct endpoint){ .buffer = (char *)memory[side], .context = open_host("") };
    sides[side].pd = ibv_alloc_pd(sides[side].context);
    sides[side].mr = ibv_reg_mr(sides[side].pd, memory[side], RECORDS * sizeof(int), ALL_ACCESS);
    equip(&sides[side], sides[side].context);
}

void connect_sides(void)
{
    connect_pair(client, server);
    for (int record = 0; record < RECORDS; record++) {
        struct ibv_sge sge = { (uintptr_t)&memory[1][record], sizeof(int), server->mr->lkey };
        struct ibv_recv_wr *bad, wr = { .sg_list = &sge, .num_sge = 1 };
        CHECK(!ibv_post_recv(server->qp, &wr, &bad));
    }
}

void close_sides(void)
{
    ibv_close_device(client->context);
    ibv_close_device(server->context);
}

static int complete(struct ibv_cq *cq, int polls)
{
    struct ibv_wc wc;
    int count = 0;
    while (!count && (polls < 0 || polls--))
        count = ibv_poll_cq(cq, 1, &wc);
    return count < 0 || (count && wc.status);
}

int stream(bool fixed)
{
    /* Forty polls last far longer than a round trip, so surely the send is done by then. */
    int polls = fixed ? -1 : 40;
    for (int record = 0; record < RECORDS + SLOTS; record++) {
        if (record >= SLOTS && complete(client->cq, polls))
            return -1;
        if (record >= RECORDS)
            continue;
        int *slot = &memory[0][record % SLOTS];
        *slot = record;
        struct ibv_sge sge = { (uintptr_t)slot, sizeof *slot, client->mr->lkey };
        struct ibv_send_wr *bad, wr = { .opcode = IBV_WR_SEND, .sg_list = &sge, .num_sge = 1 };
        if (ibv_post_send(client->qp, &wr, &bad))
            return -1;
    }
    return 0;
}

int serve(void)
{
    for (int record = 0; record < RECORDS; record++)
        if (complete(server->cq, -1) || memory[1][record] != record)
            return -1;
    return 0;
}
