/*
 * Threads post to the same QPs, poll the same CQs and call control verbs, all at once. They never synchronise with each
 * other over a buffer, so that under ThreadSanitizer only the verbs order what they do.
 */
#include <pthread.h>
#include <stdatomic.h>

#include "load.h"

#define THREADS 6
#define PAIRS 2 /* the second receives through an SRQ */
#define SLOTS 32
#define SLOT_BYTES 8192

#define count(counter, n) atomic_fetch_add_explicit(&(counter), n, memory_order_relaxed)

static struct endpoint senders[PAIRS], receivers[PAIRS];
static struct ibv_srq *srq;
static _Atomic long received, sequence_sum, completed;
static _Atomic int busy[THREADS];

static char *slot_at(struct endpoint *end, unsigned slot)
{
    return end->buffer + (slot + 1) * SLOT_BYTES;
}

static void offer(unsigned slot)
{
    struct ibv_sge sge = { (uintptr_t)slot_at(receivers, slot), SLOT_BYTES, receivers->mr->lkey };
    struct ibv_recv_wr *bad, wr = { .wr_id = slot, .sg_list = &sge, .num_sge = 1 };
    CHECK(slot % PAIRS ? !ibv_post_srq_recv(srq, &wr, &bad) : !ibv_post_recv(receivers->qp, &wr, &bad));
}

static void poll_both(void)
{
    struct ibv_wc wc;
    if (ibv_poll_cq(receivers->cq, 1, &wc) == 1) {
        CHECK_STATUS(wc, IBV_WC_SUCCESS);
        count(sequence_sum, checked_stamp(slot_at(receivers, wc.wr_id), wc.byte_len).sequence);
        count(received, 1);
        offer(wc.wr_id);
    }
    if (ibv_poll_cq(senders->cq, 1, &wc) == 1) {
        CHECK_STATUS(wc, IBV_WC_SUCCESS);
        count(completed, 1);
        if (wc.opcode == IBV_WC_SEND)
            atomic_store_explicit(&busy[wc.wr_id], false, memory_order_release);
    }
}

static void send_and_add(unsigned thread, long sequence)
{
    struct endpoint end = senders[sequence % PAIRS];
    uint32_t length = sizeof(struct stamp) + sequence * 997 % (sequence % 3 ? 48 : SLOT_BYTES - sizeof(struct stamp));
    struct ibv_sge sge = { (uintptr_t)slot_at(senders, thread), length, end.mr->lkey };
    struct ibv_send_wr *bad, wr = { .wr_id = thread, .opcode = IBV_WR_SEND, .sg_list = &sge, .num_sge = 1 };
    wr.send_flags = length <= 32 ? IBV_SEND_INLINE : 0;
    stamp(slot_at(senders, thread), length, thread, sequence);
    atomic_store_explicit(&busy[thread], true, memory_order_relaxed);
    end.buffer += (thread * PAIRS + sequence % PAIRS) * sizeof(uint64_t);
    CHECK(!post_addition(&end, end.peer, 1) && !ibv_post_send(end.qp, &wr, &bad));
    while (atomic_load_explicit(&busy[thread], memory_order_acquire))
        poll_both();
}

static void *work(void *number)
{
    for (long sequence = 0; sequence < scale; sequence++) {
        send_and_add((uintptr_t)number, sequence);
        if (sequence % 500 == 100) {
            use_every_kind_of_object(receivers->context);
            note_progress();
        }
    }
    while (count(received, 0) < THREADS * scale || count(completed, 0) < 2 * THREADS * scale)
        poll_both();
    return NULL;
}

static void every_message_arrives_once_and_whole(void)
{
    connect_pair(senders, receivers);
    senders[1] = senders[0], receivers[1] = receivers[0];
    CHECK(srq = ibv_create_srq(receivers->pd, &(struct ibv_srq_init_attr){ .attr = { SLOTS, 1, 0 } }));
    struct ibv_qp_init_attr_ex recipe = qp_recipe(receivers, IBV_QPT_RC);
    recipe.srq = srq;
    senders[1].qp = NULL;
    CHECK(receivers[1].qp = ibv_create_qp_ex(receivers->context, &recipe));
    connect_pair(&senders[1], &receivers[1]);
    for (unsigned slot = 0; slot < SLOTS; slot++)
        offer(slot);

    pthread_t threads[THREADS];
    for (uintptr_t i = 0; i < THREADS; i++)
        CHECK(!pthread_create(&threads[i], NULL, work, (void *)i));
    for (int i = 0; i < THREADS; i++)
        CHECK(!pthread_join(threads[i], NULL));
    CHECK(received == THREADS * scale && sequence_sum == THREADS * scale * (scale - 1) / 2);
    CHECK(*(int64_t *)receivers->buffer == THREADS * scale);
}

static long unguarded;

static void *race(void *unused)
{
    CHECK(!post(senders, IBV_WR_RDMA_WRITE, 8) && !next_completion(senders->cq).status);
    unguarded++;
    return unused;
}

static void make_a_race_of_its_own(void)
{
    pthread_t thread;
    connect_pair(senders, receivers);
    CHECK(!pthread_create(&thread, NULL, race, NULL));
    race(NULL);
    CHECK(!pthread_join(thread, NULL));
}

const struct test_case cases[] = { CASE(every_message_arrives_once_and_whole), CASE(make_a_race_of_its_own), { 0 } };
