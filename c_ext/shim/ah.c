/* Address handles. The driver checks and counts them; each send carries a copy of the address. */
#include <endian.h>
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
    ah->verbs = (struct ibv_ah){ .context = pd->context, .pd = pd, .handle = ah->id };
    return &ah->verbs;
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
    return destroy_and_free(ah, ID_OF(ah, ah));
}

static int index_of_gid(struct ibv_context *context, uint8_t port_num, const union ibv_gid *gid)
{
    union ibv_gid entry;
    for (int index = 0; !ibv_query_gid(context, port_num, index, &entry); index++)
        if (!memcmp(&entry, gid, sizeof entry))
            return index;
    return -1;
}

int ibv_init_ah_from_wc(struct ibv_context *context, uint8_t port_num, struct ibv_wc *wc, struct ibv_grh *grh,
                        struct ibv_ah_attr *attr)
{
    *attr = (struct ibv_ah_attr){
        .dlid = wc->slid, .sl = wc->sl, .src_path_bits = wc->dlid_path_bits, .port_num = port_num
    };
    if (!(wc->wc_flags & IBV_WC_GRH))
        return 0;

    int sgid_index = index_of_gid(context, port_num, &grh->dgid);
    if (sgid_index < 0)
        return -1;
    uint32_t first_word = be32toh(grh->version_tclass_flow);
    attr->is_global = true;
    attr->grh = (struct ibv_global_route){ .dgid = grh->sgid,
                                           .flow_label = first_word & IB_GRH_FLOWLABEL_MASK,
                                           .sgid_index = sgid_index,
                                           .hop_limit = grh->hop_limit,
                                           .traffic_class = first_word >> 20 };
    return 0;
}

struct ibv_ah *ibv_create_ah_from_wc(struct ibv_pd *pd, struct ibv_wc *wc, struct ibv_grh *grh, uint8_t port_num)
{
    struct ibv_ah_attr attr;
    return ibv_init_ah_from_wc(pd->context, port_num, wc, grh, &attr) ? NULL : ibv_create_ah(pd, &attr);
}
