/* Sends one message to the server at the given address, and checks the echo. */
#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>

#include "connection.h"

#define TIMEOUT_MS 2000

static int talk(struct connection *c)
{
    if (rdma_connect(c->id, NULL))
        return failed("rdma_connect");
    strcpy(c->buffers.out, "hello");
    if (expect(c->id->channel, RDMA_CM_EVENT_ESTABLISHED, NULL) || send_out(c) || receive_in(c))
        return -1;
    printf("echo: %s\n", c->buffers.in);
    rdma_disconnect(c->id);
    return strcmp(c->buffers.in, c->buffers.out) ? -1 : 0;
}

static int visit(struct connection *c, struct sockaddr_in *server)
{
    if (rdma_resolve_addr(c->id, NULL, (struct sockaddr *)server, TIMEOUT_MS))
        return failed("rdma_resolve_addr");
    if (expect(c->id->channel, RDMA_CM_EVENT_ADDR_RESOLVED, NULL))
        return -1;
    if (rdma_resolve_route(c->id, TIMEOUT_MS))
        return failed("rdma_resolve_route");
    if (expect(c->id->channel, RDMA_CM_EVENT_ROUTE_RESOLVED, NULL) || connection_open(c))
        return -1;
    int result = talk(c);
    connection_close(c);
    return result;
}

int main(int argc, char **argv)
{
    struct sockaddr_in server = { .sin_family = AF_INET, .sin_port = htons(PORT) };
    if (argc != 2 || !inet_aton(argv[1], &server.sin_addr)) {
        fprintf(stderr, "usage: %s ADDRESS\n", argv[0]);
        return 2;
    }
    struct connection connection = { 0 };
    struct rdma_event_channel *channel = rdma_create_event_channel();
    if (!channel)
        return -failed("rdma_create_event_channel");
    int result = rdma_create_id(channel, &connection.id, NULL, RDMA_PS_TCP) ? failed("rdma_create_id") : 0;
    if (!result) {
        result = visit(&connection, &server);
        rdma_destroy_id(connection.id);
    }
    rdma_destroy_event_channel(channel);
    return -result;
}
