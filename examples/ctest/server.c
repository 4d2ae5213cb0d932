/* Echoes one message to one client. */
#include <string.h>

#include "connection.h"

static int echo(struct connection *c)
{
    if (rdma_accept(c->id, NULL))
        return failed("rdma_accept");
    if (expect(c->id->channel, RDMA_CM_EVENT_ESTABLISHED, NULL) || receive_in(c))
        return -1;
    memcpy(c->buffers.out, c->buffers.in, sizeof c->buffers.out);
    if (send_out(c) || expect(c->id->channel, RDMA_CM_EVENT_DISCONNECTED, NULL))
        return -1;
    return 0;
}

static int serve(struct rdma_cm_id *listener)
{
    struct sockaddr_in address = { .sin_family = AF_INET, .sin_port = htons(PORT) };
    struct connection connection = { 0 };
    if (rdma_bind_addr(listener, (struct sockaddr *)&address) || rdma_listen(listener, 1))
        return failed("cannot listen");
    if (expect(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST, &connection.id))
        return -1;
    int result = connection_open(&connection);
    if (!result) {
        result = echo(&connection);
        connection_close(&connection);
    }
    rdma_destroy_id(connection.id);
    return result;
}

int main(void)
{
    struct rdma_cm_id *listener;
    struct rdma_event_channel *channel = rdma_create_event_channel();
    if (!channel)
        return -failed("rdma_create_event_channel");
    int result = rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP) ? failed("rdma_create_id") : 0;
    if (!result) {
        result = serve(listener);
        rdma_destroy_id(listener);
    }
    rdma_destroy_event_channel(channel);
    return -result;
}
