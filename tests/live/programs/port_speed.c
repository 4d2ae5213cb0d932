/* Queries a port as a program does whose headers have active_speed_ex. */
#include <infiniband/verbs.h>
#include <stdio.h>

int main(void)
{
    struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
    union {
        struct ibv_port_attr attr;
        uint32_t words[14]; /* the last is active_speed_ex */
    } port;
    if (verbs_get_ctx(context)->query_port(context, 1, &port.attr, sizeof port.words))
        return 1;
    printf("%u %u %d\n", port.attr.active_speed, port.words[13], port.attr.port_cap_flags2 >> 12 & 1);
    return ibv_close_device(context);
}
