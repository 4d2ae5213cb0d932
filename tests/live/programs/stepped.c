/* Cases for a fabric in virtual time. Its clock moves only between steps, while every process here is blocked. */
#include <string.h>

#include "rig.h"

/* Say what has been done, and wait until the supervisor has let time pass. */
static void step(const char *done)
{
    CHECK(puts(done) > 0 && !fflush(stdout) && getchar() == '\n');
}

static bool has_completion(struct endpoint *end, struct ibv_wc *wc)
{
    return ibv_poll_cq(end->cq, 1, wc) == 1;
}

static int to_peer[2], from_peer[2];

static void show_buffer_when_asked(struct endpoint *end)
{
    char ask;
    close(to_peer[1]);
    while (read(to_peer[0], &ask, 1) == 1)
        CHECK(write(from_peer[1], end->buffer, 8) == 8);
}

static bool peer_holds(const char *text)
{
    char held[8];
    CHECK(write(to_peer[1], "?", 1) == 1 && read(from_peer[0], held, 8) == 8);
    return !strcmp(held, text);
}

static void copy_between_two_processes(void)
{
    struct endpoint end = { 0 };
    struct ibv_wc wc;
    CHECK(!pipe(to_peer) && !pipe(from_peer));
    pid_t peer = fork_peer(&end, show_buffer_when_asked);

    strcpy(end.buffer, "posted");
    CHECK(!post(&end, IBV_WR_RDMA_WRITE, 8));
    CHECK(!has_completion(&end, &wc) && peer_holds(""));
    strcpy(end.buffer, "reused");
    step("write");
    CHECK(has_completion(&end, &wc) && !wc.status && peer_holds("reused"));

    strcpy(end.buffer, "stale");
    CHECK(!post(&end, IBV_WR_RDMA_READ, 8));
    CHECK(!has_completion(&end, &wc) && !strcmp(end.buffer, "stale"));
    step("read");
    CHECK(has_completion(&end, &wc) && !wc.status && !strcmp(end.buffer, "reused"));
    close(to_peer[1]);
    CHECK(!status_of(peer));
}

static void send_to_nobody(void)
{
    struct endpoint near = { 0 }, far = { 0 };
    struct ibv_wc wc;
    connect_pair(&near, &far);
    move_to(far.qp, IBV_QPS_ERR);
    CHECK(!post(&near, IBV_WR_SEND, 8));
    step("send");
    CHECK(has_completion(&near, &wc));
    CHECK_STATUS(wc, IBV_WC_RETRY_EXC_ERR);
}

const struct test_case cases[] = { CASE(copy_between_two_processes), CASE(send_to_nobody), { 0 } };
