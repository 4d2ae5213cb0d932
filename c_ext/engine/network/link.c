/* Cables: training a link to the best width and speed that both ends allow, and what a path's links add up to. */
#include "counters.h"
#include "firmware/management.h"

/* By the position of a code's bit. */
static const uint8_t lanes[8] = { 1, 4, 8, 12, 2 };
static const uint32_t lane_mbps[] = { 2000, 4000, 8000, 10000, 13636, 25000, 50000, 100000, 200000 };

static void port_run_at(struct port *port, uint8_t width, uint16_t speed)
{
    port->info.width = width;
    port->info.speed = speed;
    port->info.rate_mbps = lanes[__builtin_ctz(width)] * lane_mbps[__builtin_ctz(speed)];
}

void port_set_supported(struct port *port, uint8_t width, uint16_t speed)
{
    assert(width && speed);
    port->supported.widths = width | WIDTH_1X | (width & (WIDTH_8X | WIDTH_12X) ? WIDTH_4X : 0);
    port->supported.speeds = (uint16_t)(speed | ((speed - 1) & ~SPEED_FDR10));
    port->enabled = port->supported;
    port_run_at(port, width, speed);
}

void hca_link_create(struct hca_actor *actor, hca_ref node, uint8_t port, hca_ref peer, uint8_t peer_port,
                     const struct hca_cable *cable)
{
    struct port *ends[] = { port_at(actor, node, port), port_at(actor, peer, peer_port) };
    for (int i = 0; i < 2; i++) {
        assert(!ends[i]->peer);
        ends[i]->peer = ref_of(actor, ends[!i]);
        struct node *near = port_node(actor, ends[i]);
        if (near->config.is_switch && port_node(actor, ends[!i])->config.is_switch) {
            ends[i]->next_switch_link = near->first_switch_link;
            near->first_switch_link = ends[i]->number;
        }
        ends[i]->latency_ns = cable->latency_ns;
        if (!near->config.is_ethernet) /* Ethernet does not negotiate its MTU. */
            ends[i]->info.active_mtu = MIN(ends[0]->info.active_mtu, ends[1]->info.active_mtu);
        port_set_supported(ends[i], cable->width, cable->speed);
    }
    actor->fabric->timing_depends_on_path |= cable->latency_ns > 0;
    if (!actor->fabric->rate_mbps)
        actor->fabric->rate_mbps = ends[0]->info.rate_mbps;
}

static uint8_t widest(uint8_t widths)
{
    uint8_t best = 0;
    for (unsigned bit = 0; bit < sizeof(lanes); bit++)
        if (widths >> bit & 1 && (!best || lanes[bit] > lanes[__builtin_ctz(best)]))
            best = (uint8_t)(1u << bit);
    return best;
}

/* All zeroes if the link cannot come up. */
static struct link_modes negotiate(const struct port *near, const struct port *far)
{
    uint8_t widths = near->enabled.widths & far->enabled.widths;
    uint16_t speeds = near->enabled.speeds & far->enabled.speeds;
    if (!widths || !speeds || !near->is_plugged || near->is_disabled || far->is_disabled)
        return (struct link_modes){ 0 };
    return (struct link_modes){ widest(widths), (uint16_t)(1u << (31 - __builtin_clz(speeds))) };
}

static bool go_down(struct hca_actor *actor, struct port *port)
{
    port->info.phys_state = port->is_disabled ? HCA_PHYS_DISABLED : HCA_PHYS_POLLING;
    if (__atomic_exchange_n(&port->info.state, HCA_PORT_DOWN, __ATOMIC_SEQ_CST) == HCA_PORT_DOWN)
        return false;
    count_error(actor, port, HCA_COUNTER_LINK_DOWNED, 1);
    port_announce(actor, port, HCA_PORT_DOWN);
    return true;
}

static bool come_up(struct hca_actor *actor, struct port *port, struct link_modes mode)
{
    uint8_t down = HCA_PORT_DOWN, up = port_node(actor, port)->config.is_ethernet ? HCA_PORT_ACTIVE : HCA_PORT_INIT;
    if (!__atomic_compare_exchange_n(&port->info.state, &down, up, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
        return false;
    port->info.phys_state = HCA_PHYS_LINK_UP;
    port_run_at(port, mode.widths, mode.speeds);
    if (port->info.rate_mbps != actor->fabric->rate_mbps)
        actor->fabric->timing_depends_on_path = true;
    port_announce(actor, port, up);
    return true;
}

void link_train(struct hca_actor *actor, struct port *near, bool retrain)
{
    if (!near->number)
        return;
    struct port *ends[] = { near, near->peer ? at(actor, near->peer) : near };
    bool changed[2] = { false, false };
    struct link_modes mode;
    /* Another actor may be changing the link too. Whoever finishes last has seen both changes. */
    do {
        mode = negotiate(ends[0], ends[1]);
        for (int i = 0; i < 2 && (retrain || !mode.widths); i++)
            changed[i] |= go_down(actor, ends[i]);
        for (int i = 0; i < 2 && mode.widths; i++)
            changed[i] |= come_up(actor, ends[i], mode);
        retrain = false;
    } while (!mode.widths != !negotiate(ends[0], ends[1]).widths);
    hca_invalidate_routes(actor);

    for (int i = 0; i < 2; i++)
        if (changed[i] && port_node(actor, ends[i])->config.is_switch)
            trap_link_change(actor, port_node(actor, ends[i]));
}

void hca_link_set(struct hca_actor *actor, hca_ref node, uint8_t number, bool up)
{
    struct port *port = port_at(actor, node, number);
    assert(port->peer);
    port->is_plugged = ((struct port *)at(actor, port->peer))->is_plugged = up;
    link_train(actor, port, false);
}

struct hca_path path_follow(const struct hca_actor *actor, struct port *from, uint16_t dlid)
{
    struct port *port = outer_port(actor, from);
    struct hca_path path = { .mtu = port->info.active_mtu, .rate_mbps = port->info.rate_mbps };
    for (; path.hops <= MAX_HOPS && dlid != HCA_PERMISSIVE_LID; path.hops++) {
        struct node *node = port_node(actor, port);
        if ((path.arrives = port_owns_lid(end_port(actor, port), dlid)))
            break;
        uint8_t exit = node->config.is_switch ? switch_route(actor, node, dlid) : path.hops ? NO_EXIT : port->number;
        if (!exit || exit > node->config.num_ports || node->ports[exit].info.state == HCA_PORT_DOWN)
            break;
        port = at(actor, node->ports[exit].peer);
        path.mtu = MIN(path.mtu, port->info.active_mtu);
        path.rate_mbps = path.hops ? MIN(path.rate_mbps, port->info.rate_mbps) : port->info.rate_mbps;
        path.latency_ns += port->latency_ns;
    }
    return path;
}

struct hca_path hca_path(struct hca_actor *actor, hca_ref node, uint8_t port, uint16_t dlid)
{
    return path_follow(actor, port_at(actor, node, port), dlid);
}
