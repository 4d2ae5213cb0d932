/* Address handles. The supervisor checks and counts them; each send carries a copy of the address. */
#include <stdio.h>

#include "shim.h"

void message_add_address(struct message *request, const char *name, const struct ibv_ah_attr *attr)
{
#define ADD(from, member) message_add(request, " %s." #member "=%u", name, (from).member)
    ADD(*attr, dlid);
    ADD(*attr, sl);
    ADD(*attr, src_path_bits);
    ADD(*attr, static_rate);
    ADD(*attr, port_num);
    if (!attr->is_global)
        return;
    ADD(attr->grh, flow_label);
    ADD(attr->grh, sgid_index);
    ADD(attr->grh, hop_limit);
    ADD(attr->grh, traffic_class);
#undef ADD
    char field[64];
    snprintf(field, sizeof field, "%s.dgid", name);
    message_add_gid(request, field, attr->grh.dgid.raw);
}

void reply_address(const struct message *reply, const char *name, struct ibv_ah_attr *attr)
{
    char field[64];
#define FIELD(member) (snprintf(field, sizeof field, "%s." #member, name), field)
#define GET(into, member) (into).member = reply_field(reply, FIELD(member))
    GET(*attr, dlid);
    GET(*attr, sl);
    GET(*attr, src_path_bits);
    GET(*attr, static_rate);
    GET(*attr, port_num);
    GET(*attr, is_global);
    GET(attr->grh, flow_label);
    GET(attr->grh, sgid_index);
    GET(attr->grh, hop_limit);
    GET(attr->grh, traffic_class);
    reply_gid(reply, FIELD(dgid), attr->grh.dgid.raw);
#undef GET
#undef FIELD
}

static struct hca_av address_vector(const struct ibv_ah_attr *attr)
{
    struct hca_av av = { .dlid = attr->dlid,
                         .sl = attr->sl,
                         .src_path_bits = attr->src_path_bits,
                         .static_rate = attr->static_rate,
                         .port_num = attr->port_num,
                         .is_global = attr->is_global };
    if (av.is_global) {
        memcpy(av.dgid, attr->grh.dgid.raw, sizeof av.dgid);
        av.flow_label = attr->grh.flow_label;
        av.sgid_index = attr->grh.sgid_index;
        av.hop_limit = attr->grh.hop_limit;
        av.traffic_class = attr->grh.traffic_class;
    }
    return av;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
    struct message message;
    message_begin(&message, "create_ah pd=" ID, ID_OF(pd, pd));
    message_add_address(&message, "av", attr);
    struct ah *ah = create_object(&message, sizeof *ah);
    if (!ah)
        return NULL;
    TAKE(&message, ah, id);
    ah->av = address_vector(attr);
    TAKE(&message, &ah->av, dlid); /* On RoCE the supervisor has resolved these. */
    TAKE(&message, &ah->av, hop_limit);
    TAKE(&message, &ah->av, network);
    ah->verbs = (struct ibv_ah){ .context = pd->context, .pd = pd, .handle = ah->id };
    return &ah->verbs;
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
    return destroy_and_free(ah, ID_OF(ah, ah));
}

/* The supervisor reads the header, since it has the GID table. */
int ibv_init_ah_from_wc(struct ibv_context *context, uint8_t port_num, struct ibv_wc *wc, struct ibv_grh *grh,
                        struct ibv_ah_attr *attr)
{
    *attr = (struct ibv_ah_attr){
        .dlid = wc->slid, .sl = wc->sl, .src_path_bits = wc->dlid_path_bits, .port_num = port_num
    };
    if (!(wc->wc_flags & IBV_WC_GRH))
        return 0;

    struct message message;
    message_begin(&message, "route_back context=" ID " port_num=%u\n", context_id(context), port_num);
    for (size_t i = 0; i < sizeof *grh; i++)
        message_add(&message, "%02x", ((const uint8_t *)grh)[i]);
    if (call(&message))
        return -1;
    struct ibv_ah_attr back;
    reply_address(&message, "av", &back);
    attr->is_global = true;
    attr->grh = back.grh;
    return 0;
}

struct ibv_ah *ibv_create_ah_from_wc(struct ibv_pd *pd, struct ibv_wc *wc, struct ibv_grh *grh, uint8_t port_num)
{
    struct ibv_ah_attr attr;
    return ibv_init_ah_from_wc(pd->context, port_num, wc, grh, &attr) ? NULL : ibv_create_ah(pd, &attr);
}
