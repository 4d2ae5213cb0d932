/*
 * Minimum-hop routing, for the built-in SM. It is here because every switch has an entry for every LID, which on a
 * large fabric is too many for Python.
 */
#include "firmware/node.h"
#include <stdlib.h>

#define UNREACHABLE MAX_HOPS

struct switch_link { /* a link to another switch */
    uint32_t far_index;
    uint8_t port;
};

struct graph {
    uint32_t count;
    uint32_t *first_switch_link; /* of each switch, and then the end of the last one's */
    struct switch_link *switch_links;
    uint8_t *distances; /* a row for each switch */
};

static uint8_t *distances_from(const struct graph *graph, uint32_t index)
{
    return graph->distances + (size_t)index * graph->count;
}

static void find_switch_links(struct hca_actor *actor, const hca_ref *switches, struct graph *graph)
{
    uint32_t found = 0;
    for (uint32_t index = 0; index < graph->count; index++) {
        const struct node *node = at(actor, switches[index]);
        graph->first_switch_link[index] = found;
        for (uint8_t number = node->first_switch_link; number; number = node->ports[number].next_switch_link) {
            const struct port *port = &node->ports[number];
            if (port->info.state == HCA_PORT_DOWN)
                continue;
            hca_ref far = ((struct port *)at(actor, port->peer))->node;
            uint32_t far_index = node_at(actor, far)->routing_index;
            if (far_index < graph->count && switches[far_index] == far)
                graph->switch_links[found++] = (struct switch_link){ far_index, number };
        }
    }
    graph->first_switch_link[graph->count] = found;
}

/* Relax a switch's distances through a neighbour's. Nonzero if any changed. Written so that it is vectorized. */
static uint8_t relax(uint8_t *restrict ours, const uint8_t *restrict neighbours, uint32_t count)
{
    uint8_t changes = 0;
    for (uint32_t i = 0; i < count; i++) {
        uint8_t through = (uint8_t)(neighbours[i] + 1), best = MIN(ours[i], through);
        changes |= best ^ ours[i];
        ours[i] = best;
    }
    return changes;
}

static void find_distances(const struct graph *graph)
{
    memset(graph->distances, UNREACHABLE, (size_t)graph->count * graph->count);
    for (uint32_t index = 0; index < graph->count; index++)
        distances_from(graph, index)[index] = 0;
    for (uint8_t changes = 1; changes;) {
        changes = 0;
        for (uint32_t index = 0; index < graph->count; index++)
            for (uint32_t i = graph->first_switch_link[index]; i < graph->first_switch_link[index + 1]; i++)
                if (graph->switch_links[i].far_index != index)
                    changes |= relax(distances_from(graph, index),
                                     distances_from(graph, graph->switch_links[i].far_index), graph->count);
    }
}

/* The ports of a switch that lead nearer to a destination's. There is always one, which may be NO_EXIT. */
static uint32_t find_exits(const struct graph *graph, uint32_t index, uint32_t target, uint8_t *exits)
{
    const uint8_t *distances = distances_from(graph, target);
    uint32_t count = 0;
    for (uint32_t i = graph->first_switch_link[index]; i < graph->first_switch_link[index + 1]; i++) {
        exits[count] = graph->switch_links[i].port;
        count += distances[graph->switch_links[i].far_index] < distances[index];
    }
    if (!count)
        exits[count++] = NO_EXIT;
    return count;
}

/* LIDs are spread over equally short paths, round robin. */
static void fill_table(struct hca_actor *actor, hca_ref ref, const struct graph *graph,
                       const struct hca_destination *destination, const struct hca_destination *end)
{
    struct node *node = at(actor, ref);
    uint8_t exits[256], *routes = at(actor, node->routes);
    uint32_t index = node->routing_index, target = index, exit_count = 1, choice = 0, top = node->top_lid;
    for (; destination < end; destination++) {
        bool is_direct = destination->switch_index == index || destination->port == NO_EXIT;
        if (!is_direct && destination->switch_index != target) {
            exit_count = find_exits(graph, index, target = destination->switch_index, exits);
            choice = (destination->lid + index) % exit_count;
        }
        uint32_t last = destination->lid + (1u << destination->lmc) - 1;
        assert(last < HCA_FIRST_MULTICAST_LID);
        for (uint32_t lid = destination->lid; lid <= last; lid++) {
            routes[lid] = (uint8_t)~(is_direct ? destination->port : exits[choice]);
            choice = choice + 1 < exit_count ? choice + 1 : 0;
        }
        top = MAX(top, last);
    }
    hca_switch_set_top_lid(actor, ref, (uint16_t)top);
}

bool hca_route(struct hca_actor *actor, const hca_ref *switches, uint32_t switch_count,
               const struct hca_destination *destinations, uint32_t destination_count)
{
    size_t ports = 0;
    for (uint32_t index = 0; index < switch_count; index++) {
        struct node *node = at(actor, switches[index]);
        node->routing_index = index;
        ports += node->config.num_ports;
    }
    struct graph graph = { .count = switch_count,
                           .first_switch_link = malloc((switch_count + 1) * sizeof(uint32_t)),
                           .switch_links = malloc(ports * sizeof(struct switch_link)),
                           .distances = malloc((size_t)switch_count * switch_count) };
    bool has_memory = graph.first_switch_link && graph.switch_links && graph.distances;
    if (has_memory) {
        find_switch_links(actor, switches, &graph);
        find_distances(&graph);
        for (uint32_t index = 0; index < switch_count; index++)
            fill_table(actor, switches[index], &graph, destinations, destinations + destination_count);
    }
    free(graph.distances);
    free(graph.switch_links);
    free(graph.first_switch_link);
    return has_memory;
}
