/* When, and in what order, a message's bytes appear in memory, for a program that looks there and not at its CQ. */
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>

#include "rig.h"

#define ROUNDS 400

static const uint32_t sizes[] = { 7, 100, 1024, 4099, 65536 };
#define SIZES (sizeof sizes / sizeof *sizes)

static struct endpoint end, other;
static _Atomic uint32_t *rounds_seen; /* shared with a forked peer */

static uint32_t size_in(uint32_t round)
{
    return sizes[round / ROUNDS];
}

static void spin(uint32_t *turns)
{
    if (++*turns > 2000)
        sched_yield();
}

static void watch_last_byte(struct endpoint *own)
{
    volatile char *buffer = own->buffer;
    for (uint32_t round = 0; round < SIZES * ROUNDS; round++) {
        uint32_t size = size_in(round), turns = 0;
        while (!buffer[size - 1])
            spin(&turns);
        CHECK(buffer[0]);
        for (uint32_t offset = size; offset--;)
            CHECK(buffer[offset]);
        memset(own->buffer, 0, size);
        ++*rounds_seen;
    }
}

static void *write_rounds(void *own)
{
    struct endpoint *writer = own;
    memset(writer->buffer, 1, sizes[SIZES - 1]);
    for (uint32_t round = 0; round < SIZES * ROUNDS; round++) {
        CHECK(!post(writer, IBV_WR_RDMA_WRITE, size_in(round)));
        CHECK(next_completion(writer->cq).status == IBV_WC_SUCCESS);
        for (uint32_t turns = 0; *rounds_seen == round;)
            spin(&turns);
    }
    return NULL;
}

static void share_rounds(void)
{
    rounds_seen = mmap(NULL, sizeof *rounds_seen, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(rounds_seen != MAP_FAILED);
}

static void a_write_from_a_thread_ends_with_its_last_byte(void)
{
    pthread_t writer;
    share_rounds();
    connect_pair(&end, &other);
    CHECK(!pthread_create(&writer, NULL, write_rounds, &other));
    watch_last_byte(&end);
    CHECK(!pthread_join(writer, NULL));
}

static void write_as_peer(struct endpoint *own)
{
    write_rounds(own);
}

static void a_write_from_a_process_ends_with_its_last_byte(void)
{
    share_rounds();
    pid_t peer = fork_peer(&end, write_as_peer);
    watch_last_byte(&end);
    CHECK(status_of(peer) == 0);
}

const struct test_case cases[] = {
    CASE(a_write_from_a_thread_ends_with_its_last_byte),
    CASE(a_write_from_a_process_ends_with_its_last_byte),
    { 0 },
};
