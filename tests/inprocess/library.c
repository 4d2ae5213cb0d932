/* What a user's C library might do. Tasks meet through the two endpoints. */
#include <assert.h>
#include <err.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>

#include "rig.h"

const struct test_case cases[] = { { 0 } };

static struct endpoint ends[2];

void open_end(int side)
{
    struct ibv_context *context = open_host("");
    ends[side] = (struct endpoint){ .buffer = ends[side].buffer };
    ends[side].cq = ibv_create_cq(context, 256, NULL, ibv_create_comp_channel(context), 0);
    equip(&ends[side], context);
}

void connect_ends(void)
{
    connect_pair(&ends[0], &ends[1]);
}

/* Or a negative errno, as when the task is cancelled. */
static int next_status(struct ibv_cq *cq)
{
    struct ibv_wc wc;
    int count;
    while (!(count = ibv_poll_cq(cq, 1, &wc)))
        ;
    return count < 0 ? count : (int)wc.status;
}

int send_number(int side, int number)
{
    memcpy(ends[side].buffer, &number, sizeof number);
    return post(&ends[side], IBV_WR_SEND, sizeof number) ?: next_status(ends[side].cq);
}

/* The message lands while this task is parked and another runs. */
int receive_on_the_stack(int side)
{
    struct endpoint end = ends[side];
    int number = 0;
    end.buffer = (char *)&number;
    CHECK(end.mr = ibv_reg_mr(end.pd, &number, sizeof number, IBV_ACCESS_LOCAL_WRITE));
    post_receive(&end, sizeof number);
    int status = next_status(end.cq);
    return ibv_dereg_mr(end.mr) || status ? -1 : number;
}

int receive_into_protected_memory(int side)
{
    struct endpoint end = ends[side];
    end.buffer = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(end.mr = ibv_reg_mr(end.pd, end.buffer, 4096, IBV_ACCESS_LOCAL_WRITE));
    post_receive(&end, 4096);
    mprotect(end.buffer, 4096, PROT_NONE);
    return next_status(end.cq);
}

/* Returns the number that the device finds in the region, plus the one in the memory that has replaced it. */
int read_a_freed_region(int side)
{
    struct endpoint end = ends[side];
    int *old = malloc(64 << 20), number;
    *old = 40;
    struct ibv_mr *mr = ibv_reg_mr(ends[!side].pd, old, sizeof *old, ALL_ACCESS);
    end.peer = (struct address){ .buffer = (uintptr_t)old, .rkey = mr->rkey };
    free(old);
    int *new = malloc(64 << 20);
    *new = 2;
    CHECK(!post(&end, IBV_WR_RDMA_READ, sizeof number) && !next_status(end.cq));
    memcpy(&number, end.buffer, sizeof number);
    number += *new;
    free(new);
    return number;
}

/* Returns how often there was no event yet. */
int receive_without_blocking(int side)
{
    struct ibv_cq *cq = ends[side].cq;
    void *context;
    int tries = 0;
    fcntl(cq->channel->fd, F_SETFL, O_NONBLOCK);
    post_receive(&ends[side], 8);
    CHECK(!ibv_req_notify_cq(cq, false));
    while (ibv_get_cq_event(cq->channel, &cq, &context) && errno == EAGAIN)
        tries++;
    return tries;
}

void acknowledge(int side)
{
    ibv_ack_cq_events(ends[side].cq, 1);
}

int destroy_queues(int side)
{
    return ibv_destroy_qp(ends[side].qp) ?: ibv_destroy_cq(ends[side].cq);
}

/* Only a task that polls makes room in the send queue. */
void write_many(int side, int count)
{
    while (count)
        count -= !post(&ends[side], IBV_WR_RDMA_WRITE, 8);
}

void reap(int side, int count)
{
    while (count-- && !next_status(ends[side].cq))
        ;
}

int poll_once(int side)
{
    struct ibv_wc wc;
    return ibv_poll_cq(ends[side].cq, 1, &wc);
}

void poll_and_ignore_errors(int side)
{
    while (poll_once(side) < 1)
        ;
}

void exit_when_a_poll_fails(int side)
{
    next_status(ends[side].cq);
    exit(1);
}

void end_the_process(int how)
{
    assert(how != 1);
    if (how == 2)
        abort();
    if (how == 3)
        errx(3, "giving up");
    exit(how);
}

void spin_on_memory(volatile int *flag)
{
    while (!*flag)
        ;
}

bool wait_for_the_descriptor(int side, int timeout_ms)
{
    return readable(ends[side].cq->channel->fd, timeout_ms);
}

static void *poll_side_zero(void *unused)
{
    poll_and_ignore_errors(0);
    return unused;
}

void poll_from_a_thread(void)
{
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, poll_side_zero, NULL) && !pthread_join(thread, NULL));
}
