/*
 * A reconnect race for `hca-emu explore` to find. A server takes one session at a time. Its client disconnects and at
 * once connects again, trusting that the server hears of those in that order. With --fixed it waits to be sure.
 *
 *   cc -g -pthread -o reconnect reconnect.c -lrdmacm -libverbs
 *   hca-emu explore -- ./reconnect
 */
#include <arpa/inet.h>
#include <pthread.h>
#include <rdma/rdma_verbs.h>
#include <semaphore.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define SESSIONS 2
#define CHECK(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

struct session {
    struct rdma_cm_id *id;
    struct ibv_mr *mr;
    pthread_t worker;
    sem_t established, disconnected;
    char message[32];
};

static struct session sessions[SESSIONS];
static struct rdma_event_channel *channel;
static struct sockaddr_in address = { .sin_family = AF_INET };

static void equip(struct session *session)
{
    struct ibv_qp_init_attr attr = { .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1 }, .sq_sig_all = 1 };
    CHECK(!rdma_create_qp(session->id, NULL, &attr));
    CHECK(session->mr = rdma_reg_msgs(session->id, session->message, sizeof session->message));
}

static struct rdma_cm_event next_event(void)
{
    struct rdma_cm_event *event, copy;
    CHECK(!rdma_get_cm_event(channel, &event));
    copy = *event;
    rdma_ack_cm_event(event);
    return copy;
}

/* ---- The server: an event loop, and a worker for each session ---- */

static void *work(void *argument)
{
    struct session *session = argument;
    struct ibv_wc wc;
    CHECK(rdma_get_recv_comp(session->id, &wc) == 1);
    printf("the server got: %s\n", session->message);
    return NULL;
}

static void begin_session(struct session *session, struct rdma_cm_id *id)
{
    session->id = id;
    equip(session);
    CHECK(!rdma_post_recv(id, NULL, session->message, sizeof session->message, session->mr));
    CHECK(!pthread_create(&session->worker, NULL, work, session));
    CHECK(!rdma_accept(id, NULL));
}

static void serve(int ready_fd)
{
    struct rdma_cm_id *listener;
    CHECK(channel = rdma_create_event_channel());
    CHECK(!rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP));
    CHECK(!rdma_bind_addr(listener, (struct sockaddr *)&address) && !rdma_listen(listener, 1));
    close(ready_fd);

    for (struct session *session = sessions; session < sessions + SESSIONS;) {
        struct rdma_cm_event event = next_event();
        if (event.event == RDMA_CM_EVENT_CONNECT_REQUEST && session->id) {
            rdma_reject(event.id, NULL, 0);
        } else if (event.event == RDMA_CM_EVENT_CONNECT_REQUEST) {
            begin_session(session, event.id);
        } else if (event.event == RDMA_CM_EVENT_DISCONNECTED) {
            rdma_disconnect(event.id);
            pthread_join(session++->worker, NULL);
        }
    }
}

/* ---- The client: one thread drives the connections, and the other sends ---- */

static void *drive_connections(void *unused)
{
    for (;;) {
        struct rdma_cm_event event = next_event();
        struct session *session = event.id->context;
        if (event.event == RDMA_CM_EVENT_ADDR_RESOLVED) {
            CHECK(!rdma_resolve_route(event.id, 2000));
        } else if (event.event == RDMA_CM_EVENT_ROUTE_RESOLVED) {
            equip(session);
            CHECK(!rdma_connect(event.id, NULL));
        } else if (event.event == RDMA_CM_EVENT_ESTABLISHED) {
            sem_post(&session->established);
        } else if (event.event == RDMA_CM_EVENT_DISCONNECTED) {
            sem_post(&session->disconnected);
        } else if (event.event != RDMA_CM_EVENT_TIMEWAIT_EXIT) {
            fprintf(stderr, "session %td: %s\n", session - sessions, rdma_event_str(event.event));
            exit(1);
        }
    }
    return unused;
}

static void visit(bool fixed)
{
    pthread_t driver;
    CHECK(channel = rdma_create_event_channel());
    CHECK(!pthread_create(&driver, NULL, drive_connections, NULL));

    for (struct session *session = sessions; session < sessions + SESSIONS; session++) {
        struct ibv_wc wc;
        sem_init(&session->established, 0, 0);
        sem_init(&session->disconnected, 0, 0);
        CHECK(!rdma_create_id(channel, &session->id, session, RDMA_PS_TCP));
        CHECK(!rdma_resolve_addr(session->id, NULL, (struct sockaddr *)&address, 2000));
        sem_wait(&session->established);

        snprintf(session->message, sizeof session->message, "session %td", session - sessions);
        CHECK(!rdma_post_send(session->id, NULL, session->message, sizeof session->message, session->mr, 0));
        CHECK(rdma_get_send_comp(session->id, &wc) == 1 && wc.status == IBV_WC_SUCCESS);
        CHECK(!rdma_disconnect(session->id));
        if (fixed)
            sem_wait(&session->disconnected);
    }
}

int main(int argc, char **argv)
{
    int ready[2], status;
    address.sin_port = htons(7471);
    address.sin_addr.s_addr = inet_addr("127.0.10.1");
    CHECK(!pipe(ready));
    if (!fork()) {
        serve(ready[1]);
        return 0;
    }
    close(ready[1]);
    CHECK(!read(ready[0], &status, 1));
    setenv("HCA_EMU_HOST", "node1", 1);
    visit(argc > 1 && !strcmp(argv[1], "--fixed"));
    return wait(&status) < 0 || status;
}
