/* Matching packets against the fault rules, and doing what those say. */
#include "audit/trace.h"
#include "counters.h"

#define MAX_PAYLOAD 4096

struct rule {
    _Atomic hca_ref next;
    _Atomic bool removed;
    struct hca_rule given;
    OWN_LINE _Atomic uint64_t matched;
    _Atomic uint64_t bytes;
    _Atomic uint64_t fired;
};

static _Atomic hca_ref *link_to(struct hca_actor *actor, hca_ref ref)
{
    _Atomic hca_ref *link = &actor->fabric->rules;
    while (load(link) != ref)
        link = &((struct rule *)at(actor, load(link)))->next;
    return link;
}

hca_ref hca_rule_add(struct hca_actor *actor, const struct hca_rule *given)
{
    hca_ref ref = arena_alloc(actor, sizeof(struct rule));
    if (!ref)
        return 0;
    ((struct rule *)at(actor, ref))->given = *given;
    actor->fabric->split_reasons += given->match.is_mad ? 0 : SPLIT_FOR_RULE; /* A MAD is one packet anyway. */
    store(link_to(actor, 0), ref);
    return ref;
}

void hca_rule_remove(struct hca_actor *actor, hca_ref ref)
{
    struct rule *rule = at(actor, ref);
    store(link_to(actor, ref), load(&rule->next));
    actor->fabric->split_reasons -= rule->given.match.is_mad ? 0 : SPLIT_FOR_RULE;
    store(&rule->removed, true);
    arena_retire_behind(actor, ref, sizeof(*rule), ANY_REFERRER);
}

uint64_t hca_rule_matched(struct hca_actor *actor, hca_ref rule)
{
    return load(&((struct rule *)at(actor, rule))->matched);
}

uint64_t hca_rule_fired(struct hca_actor *actor, hca_ref ref)
{
    struct rule *rule = at(actor, ref);
    return MIN(load(&rule->fired), rule->given.times);
}

void hca_intercept_data_calls(struct hca_actor *actor, uint32_t calls)
{
    for (unsigned call = 0; call < HCA_DATA_CALLS; call++)
        actor->fabric->data_calls_intercepted[call] = calls >> call & 1;
}

const bool *hca_data_calls_intercepted(struct hca_actor *actor)
{
    return actor->fabric->data_calls_intercepted;
}

static bool is_bound_for(const struct hca_actor *actor, const struct packet *packet, hca_ref ref)
{
    const struct node *node = at(actor, ref);
    for (unsigned number = 0; number <= node->config.num_ports; number++)
        if (port_owns_lid(&node->ports[number], packet->av->dlid))
            return true;
    return false;
}

static bool endpoints_match(const struct hca_actor *actor, const struct hca_match *match, const struct packet *packet)
{
    hca_ref source = packet->source->node;
    if ((match->source && match->source != source) ||
        (match->destination && !is_bound_for(actor, packet, match->destination)))
        return false;
    bool from_it =
        (!match->qp_number || match->qp_number == packet->src_qp) && (!match->either || match->either == source);
    return from_it || ((!match->qp_number || match->qp_number == packet->dest_qp) &&
                       (!match->either || is_bound_for(actor, packet, match->either)));
}

static bool is_matching_mad(struct hca_actor *actor, const struct hca_match *match, const struct packet *packet)
{
    unsigned char header[HCA_MAD_HEADER_SIZE];
    if (!is_datagram(packet->transport) || packet->dest_qp > HCA_QPT_GSI || packet->length < sizeof(header) ||
        !dma_snapshot(actor, header, &packet->payload, sizeof(header), IGNORED_CAUSE))
        return false;
    for (size_t i = 0; i < sizeof(header); i++)
        if ((header[i] ^ match->mad_bits[i]) & match->mad_mask[i])
            return false;
    return true;
}

static bool can_act_on(uint32_t action, const struct packet *packet)
{
    switch (action) {
    case HCA_ACTION_FLIP_BIT:
        return packet->length;
    case HCA_ACTION_FAIL_SEND:
        return !is_response(packet) && packet->traits & PACKET_FIRST;
    case HCA_ACTION_FAIL_RECV:
        return packet->kind == HCA_PACKET_SEND && packet->traits & PACKET_FIRST;
    default:
        return true;
    }
}

static bool matches(struct hca_actor *actor, const struct hca_rule *rule, const struct packet *packet)
{
    const struct hca_match *match = &rule->match;
    if ((match->kinds && !(match->kinds >> packet->kind & 1)) ||
        (match->transports && !(match->transports >> packet->transport & 1)) ||
        !endpoints_match(actor, match, packet) || !can_act_on(rule->action, packet))
        return false;
    if (match->program) {
        struct qp *qp = origin_qp(actor, &packet->origin);
        if (!qp || qp->init.program != match->program)
            return false;
    }
    return !match->is_mad || is_matching_mad(actor, match, packet);
}

static bool fires(struct hca_actor *actor, struct rule *rule, const struct packet *packet)
{
    const struct hca_rule *given = &rule->given;
    if (given->counts_with)
        rule = at(actor, given->counts_with);
    uint64_t matched = ++rule->matched, bytes = atomic_fetch_add(&rule->bytes, packet->length) + packet->length;
    if (given->action == HCA_ACTION_TRIP && load(&rule->fired))
        return true;
    return matched > given->skip && (!given->skip_bytes || bytes > given->skip_bytes) &&
           (given->chance >= 1 || random_fraction(actor) < given->chance) && rule->fired++ < given->times;
}

static void report_rule(struct hca_actor *actor, enum hca_report_kind kind, const struct rule *rule, hca_ref held)
{
    report_to_supervisor(actor, (struct hca_report){ .kind = kind, .object = held, .cookie = rule->given.id });
}

static bool hold(struct hca_actor *actor, enum hca_report_kind kind, const struct rule *rule,
                 const struct packet *packet, struct hca_cause *why)
{
    hca_ref held;
    bool is_readable = inflight_create(actor, packet, true, &held, why);
    if (held)
        report_rule(actor, kind, rule, held);
    if (held && kind == HCA_REPORT_HELD)
        packet_drop(actor, packet,
                    CAUSE(port_node(actor, packet->source)->config.id, packet->src_qp, HELD, rule->given.id));
    return is_readable;
}

/* A program's thread blocks right here, which spares copying the rest of a long message. */
static void wait_until_removed(struct hca_actor *actor, struct rule *rule)
{
    report_rule(actor, HCA_REPORT_TRIPPED, rule, 0);
    for (uint32_t spins = 0; !load(&rule->removed) && !wait_for(actor, SUPERVISOR_THREAD_SLOT, &spins);)
        continue;
}

static struct rule *first_rule_from(struct hca_actor *actor, uint32_t id)
{
    FOR_EACH_LINKED (struct rule, rule, load(&actor->fabric->rules), next)
        if (rule->given.id >= id)
            return rule;
    return NULL;
}

static bool send_with_bit_flipped(struct hca_actor *actor, const struct packet *packet, uint32_t next_id,
                                  struct hca_cause *why)
{
    unsigned char bytes[MAX_PAYLOAD];
    struct packet damaged = *packet;
    if (packet->length <= sizeof(bytes) &&
        dma_snapshot(actor, bytes, &packet->payload, packet->length, IGNORED_CAUSE)) {
        uint32_t bit = (uint32_t)(random_fraction(actor) * packet->length * 8);
        bytes[bit / 8] ^= (unsigned char)(1 << bit % 8);
        damaged.payload = (struct buffer){ .bytes = bytes };
    }
    return rules_apply(actor, &damaged, next_id, false, why);
}

bool rules_apply(struct hca_actor *actor, const struct packet *packet, uint32_t first_id, bool agreed,
                 struct hca_cause *why)
{
    const struct node *node = port_node(actor, packet->source);
    /* By id, since waiting for the supervisor lets it change the list. */
    for (struct rule *rule = first_rule_from(actor, first_id); rule;
         rule = first_rule_from(actor, rule->given.id + 1)) {
        const struct hca_rule *given = &rule->given;
        if (!agreed || given->id != first_id) {
            if (!matches(actor, given, packet))
                continue;
            if (given->asks)
                return hold(actor, HCA_REPORT_ASKED, rule, packet, why);
        }
        if (!fires(actor, rule, packet))
            continue;
        if (given->action != HCA_ACTION_TRIP)
            TRACE(actor, fault, actor, packet, given->id);
        struct packet failing;
        switch ((enum hca_action)given->action) {
        case HCA_ACTION_DROP:
            return DROP(node, packet->src_qp, DROPPED_BY_RULE, given->id);
        case HCA_ACTION_CORRUPT:
            if (packet->source->peer)
                count_error(actor, at(actor, packet->source->peer), HCA_COUNTER_RCV_ERRORS, 1);
            return DROP(node, packet->src_qp, BAD_CRC, given->id);
        case HCA_ACTION_DELAY:
            return inflight_schedule(actor, packet, response_latency(actor, packet) + given->delay_ns, true, why);
        case HCA_ACTION_DUPLICATE:
            if (!inflight_schedule(actor, packet, response_latency(actor, packet) + given->delay_ns, true, why))
                return false;
            break;
        case HCA_ACTION_FLIP_BIT:
            return send_with_bit_flipped(actor, packet, given->id + 1, why);
        case HCA_ACTION_HOLD:
            return hold(actor, HCA_REPORT_HELD, rule, packet, why);
        case HCA_ACTION_FAIL_SEND:
            *why = CAUSE(node->config.id, packet->src_qp, FAILED_BY_RULE, given->id);
            why->status = given->status;
            return false;
        case HCA_ACTION_FAIL_RECV:
            failing = *packet;
            failing.traits |= PACKET_FAILS_RECV;
            failing.syndrome = given->status;
            failing.why = &CAUSE(node->config.id, packet->src_qp, FAILED_BY_RULE, given->id);
            return rules_apply(actor, &failing, given->id + 1, false, why);
        case HCA_ACTION_TRIP:
            if (is_supervisor(actor))
                return hold(actor, HCA_REPORT_TRIPPED, rule, packet, why);
            wait_until_removed(actor, rule);
        }
    }
    return wire_impair(actor, packet, why);
}
