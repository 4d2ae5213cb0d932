/* Stock librdmacm. The server is on node0 and the client on node1, as a rule in one process. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <infiniband/sa.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "rig.h"

#define SERVER "127.0.10.1"
#define SERVICE 7000
#define NO_LISTENER 8
#define CONSUMER_REJECT 28

static struct sockaddr *at(const char *address, int port)
{
    static struct sockaddr_in in = { .sin_family = AF_INET };
    in.sin_addr.s_addr = inet_addr(address);
    in.sin_port = htons(port);
    return (struct sockaddr *)&in;
}

static struct rdma_cm_id *id_on(const char *host, enum rdma_port_space space)
{
    struct rdma_cm_id *id;
    setenv("HCA_EMU_HOST", host, true);
    struct rdma_event_channel *channel = rdma_create_event_channel();
    CHECK(channel && !rdma_create_id(channel, &id, (void *)host, space));
    return id;
}

/* An id's next event, which must be of this kind. The copy has been acknowledged, and lasts until the next. */
static struct rdma_cm_event expect(struct rdma_cm_id *id, enum rdma_cm_event_type type, int status)
{
    static char private_data[256];
    struct rdma_cm_event *event;
    setenv("HCA_EMU_HOST", id->context, true); /* for librdmacm to find a new id's device */
    CHECK(!rdma_get_cm_event(id->channel, &event));
    if (event->event != type || event->status != status)
        fprintf(stderr, "%s came, with status %d\n", rdma_event_str(event->event), event->status);
    CHECK(event->event == type && event->status == status && (event->id == id || event->listen_id == id));
    struct rdma_cm_event copy = *event;
    if (event->param.conn.private_data_len)
        copy.param.conn.private_data =
            memcpy(private_data, copy.param.conn.private_data, copy.param.conn.private_data_len);
    CHECK(!rdma_ack_cm_event(event));
    return copy;
}

static struct rdma_cm_id *listener(enum rdma_port_space space)
{
    struct rdma_cm_id *id = id_on("node0", space);
    CHECK(!rdma_bind_addr(id, at(SERVER, SERVICE)) && !rdma_listen(id, 8));
    return id;
}

static struct rdma_cm_id *with_qp(struct rdma_cm_id *id)
{
    CHECK(!rdma_create_qp(id, NULL, &(struct ibv_qp_init_attr){ .qp_type = id->qp_type, .cap = { 1, 1, 1, 1 } }));
    return id;
}

static struct rdma_cm_id *resolved(enum rdma_port_space space)
{
    struct rdma_cm_id *id = id_on("node1", space);
    CHECK(!rdma_resolve_addr(id, NULL, at(SERVER, SERVICE), 2000));
    expect(id, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
    return id;
}

static struct rdma_cm_id *routed(enum rdma_port_space space)
{
    struct rdma_cm_id *id = resolved(space);
    CHECK(!rdma_resolve_route(id, 20000));
    expect(id, RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
    return id;
}

static struct rdma_cm_id *connecting(enum rdma_port_space space)
{
    struct rdma_cm_id *id = with_qp(routed(space));
    struct rdma_conn_param offer = { "hello", 6, .responder_resources = 2, .initiator_depth = 3, .retry_count = 5 };
    CHECK(!rdma_connect(id, &offer));
    return id;
}

static struct rdma_cm_id *accept_next(struct rdma_cm_id *server)
{
    struct rdma_cm_id *id = with_qp(expect(server, RDMA_CM_EVENT_CONNECT_REQUEST, 0).id);
    CHECK(!rdma_accept(id, NULL));
    return id;
}

static void a_connection_carries_its_terms_and_ends_at_both_sides(void)
{
    struct rdma_cm_id *server = listener(RDMA_PS_TCP), *client = connecting(RDMA_PS_TCP);
    struct rdma_cm_event request = expect(server, RDMA_CM_EVENT_CONNECT_REQUEST, 0);
    struct rdma_conn_param asked = request.param.conn;
    CHECK(asked.private_data_len == 56 && !strcmp(asked.private_data, "hello") && asked.qp_num == client->qp->qp_num);
    CHECK(asked.responder_resources == 3 && asked.initiator_depth == 2 && asked.retry_count == 5);
    CHECK(!memcmp(rdma_get_peer_addr(request.id), at("127.0.10.2", ntohs(rdma_get_src_port(client))), 8));
    CHECK(request.id->route.path_rec->dlid == client->route.path_rec->slid);

    CHECK(!rdma_accept(with_qp(request.id), &(struct rdma_conn_param){ "welcome", 8 }));
    CHECK(!strcmp(expect(client, RDMA_CM_EVENT_ESTABLISHED, 0).param.conn.private_data, "welcome"));
    expect(request.id, RDMA_CM_EVENT_ESTABLISHED, 0);
    REFUSED(rdma_notify(request.id, IBV_EVENT_COMM_EST), EISCONN);

    CHECK(!rdma_disconnect(client));
    expect(request.id, RDMA_CM_EVENT_DISCONNECTED, 0);
    CHECK(!rdma_disconnect(request.id));
    expect(client, RDMA_CM_EVENT_DISCONNECTED, 0);
    expect(client, RDMA_CM_EVENT_TIMEWAIT_EXIT, 0);
    rdma_destroy_qp(client);
    CHECK(!rdma_destroy_id(client) && !rdma_destroy_id(server));
}

static void no_listener_and_a_reject_have_their_own_statuses(void)
{
    expect(connecting(RDMA_PS_TCP), RDMA_CM_EVENT_REJECTED, NO_LISTENER);
    expect(connecting(RDMA_PS_UDP), RDMA_CM_EVENT_UNREACHABLE, 1);

    struct rdma_cm_id *server = listener(RDMA_PS_TCP), *client = connecting(RDMA_PS_TCP);
    CHECK(!rdma_reject(expect(server, RDMA_CM_EVENT_CONNECT_REQUEST, 0).id, "busy", 5));
    CHECK(!strcmp(expect(client, RDMA_CM_EVENT_REJECTED, CONSUMER_REJECT).param.conn.private_data, "busy"));

    client = with_qp(routed(RDMA_PS_IB));
    CHECK(!rdma_migrate_id(client, NULL));
    REFUSED(rdma_connect(client, NULL), ECONNREFUSED);
}

static void silence_ends_in_a_timeout(void)
{
    struct rdma_cm_id *lost = id_on("node1", RDMA_PS_TCP), *id = resolved(RDMA_PS_TCP);
    CHECK(!rdma_resolve_addr(lost, NULL, at("127.0.10.9", SERVICE), 20));
    expect(lost, RDMA_CM_EVENT_ADDR_ERROR, -ETIMEDOUT);
    ctl("fault drop mad=sa");
    CHECK(!rdma_resolve_route(id, 20));
    expect(id, RDMA_CM_EVENT_ROUTE_ERROR, -ETIMEDOUT);
}

static void a_client_that_gives_up_makes_the_accept_fail(void)
{
    struct rdma_cm_id *server = listener(RDMA_PS_TCP), *client = connecting(RDMA_PS_TCP);
    struct rdma_cm_id *id = with_qp(expect(server, RDMA_CM_EVENT_CONNECT_REQUEST, 0).id);
    CHECK(!rdma_destroy_id(client));
    connecting(RDMA_PS_TCP); /* whose request follows the first one's REJ */
    expect(server, RDMA_CM_EVENT_CONNECT_REQUEST, 0);
    REFUSED(rdma_accept(id, NULL), EINVAL);
}

static void a_killed_peer_is_a_disconnect(void)
{
    struct rdma_cm_id *server = listener(RDMA_PS_TCP);
    pid_t child = fork();
    if (!child) {
        expect(connecting(RDMA_PS_TCP), RDMA_CM_EVENT_ESTABLISHED, 0);
        raise(SIGKILL);
    }
    struct rdma_cm_id *id = accept_next(server);
    expect(id, RDMA_CM_EVENT_ESTABLISHED, 0);
    expect(id, RDMA_CM_EVENT_DISCONNECTED, 0);
}

static void a_removed_device_is_reported_and_its_ids_can_only_be_destroyed(void)
{
    struct rdma_cm_id *id = routed(RDMA_PS_TCP);
    ctl("device node1 remove");
    expect(id, RDMA_CM_EVENT_DEVICE_REMOVAL, 0);
    REFUSED(rdma_connect(id, &(struct rdma_conn_param){ .qp_num = 5 }), ENODEV);
    CHECK(!rdma_destroy_id(id));
}

static void options_take_effect(void)
{
    int yes = 1;
    uint8_t timeout = 9;
    struct rdma_cm_id *ids[3];
    for (int i = 0; i < 3; i++) {
        ids[i] = id_on("node0", RDMA_PS_TCP);
        CHECK(i == 2 || !rdma_set_option(ids[i], RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &yes, sizeof yes));
        CHECK(!rdma_bind_addr(ids[i], at(SERVER, SERVICE + 1)) == (i < 2));
    }
    REFUSED(rdma_listen(ids[0], 1), EADDRINUSE);
    REFUSED(rdma_bind_addr(ids[2], at("127.0.10.2", 0)), EADDRNOTAVAIL);
    REFUSED(rdma_set_option(ids[2], RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &yes, sizeof yes), EINVAL);
    REFUSED(rdma_set_option(ids[2], RDMA_OPTION_ID, 99, &yes, sizeof yes), ENOSYS);
    REFUSED(rdma_set_option(ids[2], RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, NULL, sizeof yes), EFAULT);

    struct rdma_cm_id *server = listener(RDMA_PS_TCP), *client = resolved(RDMA_PS_TCP);
    struct rdma_ib_addr gids = client->route.addr.addr.ibaddr;
    struct ibv_path_data path = { IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL };
    path.path = (struct ibv_path_record){ .dgid = gids.dgid, .sgid = gids.sgid, .pkey = gids.pkey, .mtu = IBV_MTU_512 };
    path.path.dlid = htons(lid_of(server->verbs));
    path.path.slid = htons(lid_of(client->verbs));
    CHECK(!rdma_set_option(client, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &path, sizeof path));
    expect(client, RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
    CHECK(!rdma_set_option(client, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, sizeof timeout));
    CHECK(!rdma_connect(with_qp(client), NULL));
    accept_next(server);
    expect(client, RDMA_CM_EVENT_ESTABLISHED, 0);

    struct ibv_qp_attr now;
    CHECK(!ibv_query_qp(client->qp, &now, IBV_QP_TIMEOUT | IBV_QP_PATH_MTU, &(struct ibv_qp_init_attr){ 0 }));
    CHECK(now.timeout == timeout && now.path_mtu == IBV_MTU_512);
}

static void a_channel_is_readable_just_while_it_has_events(void)
{
    struct rdma_cm_id *id = resolved(RDMA_PS_TCP), *other = id_on("node1", RDMA_PS_TCP);
    struct rdma_event_channel *first = id->channel;
    struct rdma_cm_event *event;
    struct epoll_event edge = { EPOLLIN | EPOLLET };
    int epoll = epoll_create1(0);
    CHECK(!fcntl(first->fd, F_SETFL, O_NONBLOCK) && !epoll_ctl(epoll, EPOLL_CTL_ADD, first->fd, &edge));
    REFUSED(rdma_get_cm_event(first, &event), EAGAIN);

    CHECK(!readable(first->fd, 0) && !rdma_resolve_route(id, 20000) && epoll_wait(epoll, &edge, 1, -1) == 1);
    CHECK(!rdma_migrate_id(id, other->channel) && !readable(first->fd, 0) && readable(other->channel->fd, 0));
    CHECK(!rdma_destroy_id(id) && !readable(other->channel->fd, 0));
}

static void ignore(int number)
{
    (void)number;
}

static void a_signal_interrupts_a_wait(void)
{
    struct rdma_cm_id *id = id_on("node0", RDMA_PS_TCP);
    struct rdma_cm_event *event;
    sigaction(SIGALRM, &(struct sigaction){ .sa_handler = ignore }, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 10000 }, { 0, 10000 } }, NULL);
    REFUSED(rdma_get_cm_event(id->channel, &event), EINTR);
}

static void a_channel_lasts_until_its_last_descriptor_closes(void)
{
    struct rdma_cm_id *server = listener(RDMA_PS_TCP), *rival = id_on("node0", RDMA_PS_TCP);
    int copy = dup(server->channel->fd);
    rdma_destroy_event_channel(server->channel);
    REFUSED(rdma_bind_addr(rival, at(SERVER, SERVICE)), EADDRINUSE);
    CHECK(!close(copy) && !rdma_bind_addr(rival, at(SERVER, SERVICE)));
}

static void a_port_event_ends_a_membership(void)
{
    struct rdma_cm_id *id = id_on("node0", RDMA_PS_UDP);
    CHECK(!rdma_bind_addr(id, at(SERVER, 0)) && !rdma_join_multicast(with_qp(id), at("239.1.2.3", 0), id));
    struct rdma_ud_param joined = expect(id, RDMA_CM_EVENT_MULTICAST_JOIN, 0).param.ud;
    CHECK(joined.private_data == id && joined.qkey == RDMA_UDP_QKEY && joined.ah_attr.dlid >= 0xc000);
    ctl("link node0 down");
    expect(id, RDMA_CM_EVENT_MULTICAST_ERROR, -ENETRESET);
    CHECK(!rdma_leave_multicast(id, at("239.1.2.3", 0)) && !rdma_destroy_id(id));
}

static _Atomic pid_t waiter;

static void *await_address(void *id)
{
    waiter = gettid();
    expect(id, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
    return NULL;
}

/* rping closes its channel under its event thread. The stopped supervisor keeps that thread at the start of its call.
 */
static void a_call_outlives_its_descriptor(void)
{
    struct rdma_cm_id *id = id_on("node1", RDMA_PS_TCP);
    int spare = dup(id->channel->fd);
    pthread_t thread;
    CHECK(!kill(getppid(), SIGSTOP) && !pthread_create(&thread, NULL, await_address, id));
    await_asleep(&waiter);
    CHECK(!syscall(SYS_close, id->channel->fd) && !kill(getppid(), SIGCONT));
    id->channel->fd = spare;
    CHECK(!rdma_resolve_addr(id, NULL, at(SERVER, SERVICE), 2000) && !pthread_join(thread, NULL));
}

/* Otherwise a DISCONNECTED can be returned by a call that began before the last message came. */
static void a_call_that_does_not_block_misses_an_event_that_comes_after_its_answer(void)
{
    struct rdma_cm_id *id = id_on("node1", RDMA_PS_TCP);
    struct rdma_cm_event *event;
    CHECK(!fcntl(id->channel->fd, F_SETFL, O_NONBLOCK));
    _Atomic pid_t child = fork();
    if (!child) {
        REFUSED(rdma_get_cm_event(id->channel, &event), EAGAIN);
        raise(SIGSTOP);
        REFUSED(rdma_get_cm_event(id->channel, &event), EAGAIN);
        _exit(0);
    }
    CHECK(WIFSTOPPED(status_of(child)) && !kill(getppid(), SIGSTOP) && !kill(child, SIGCONT));
    await_asleep(&child);
    CHECK(!kill(child, SIGSTOP) && WIFSTOPPED(status_of(child)) && !kill(getppid(), SIGCONT));
    REFUSED(rdma_get_cm_event(id->channel, &event), EAGAIN); /* by when the child has its answer too */
    CHECK(!rdma_resolve_addr(id, NULL, at(SERVER, SERVICE), 2000) && readable(id->channel->fd, -1));
    CHECK(!kill(child, SIGCONT) && !status_of(child));
}

const struct test_case cases[] = {
    CASE(a_connection_carries_its_terms_and_ends_at_both_sides),
    CASE(no_listener_and_a_reject_have_their_own_statuses),
    CASE(silence_ends_in_a_timeout),
    CASE(a_client_that_gives_up_makes_the_accept_fail),
    CASE(a_killed_peer_is_a_disconnect),
    CASE(a_removed_device_is_reported_and_its_ids_can_only_be_destroyed),
    CASE(options_take_effect),
    CASE(a_channel_is_readable_just_while_it_has_events),
    CASE(a_call_that_does_not_block_misses_an_event_that_comes_after_its_answer),
    CASE(a_signal_interrupts_a_wait),
    CASE(a_channel_lasts_until_its_last_descriptor_closes),
    CASE(a_call_outlives_its_descriptor),
    CASE(a_port_event_ends_a_membership),
    { 0 },
};
