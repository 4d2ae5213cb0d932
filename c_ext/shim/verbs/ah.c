/* Address handles. The supervisor checks and counts them; each send carries a copy of the address. */
#include "shim.h"

struct ibv_ah_attr from_av(struct hca_av av)
{
    struct ibv_ah_attr attr = { .dlid = av.dlid,
                                .sl = av.sl,
                                .src_path_bits = av.src_path_bits,
                                .static_rate = av.static_rate,
                                .port_num = av.port_num,
                                .is_global = av.is_global };
    attr.grh = (struct ibv_global_route){ .flow_label = av.flow_label,
                                          .sgid_index = av.sgid_index,
                                          .hop_limit = av.hop_limit,
                                          .traffic_class = av.traffic_class };
    memcpy(attr.grh.dgid.raw, av.dgid, sizeof av.dgid);
    return attr;
}

struct hca_av to_av(const struct ibv_ah_attr *attr)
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
    struct ah_reply reply;
    struct ah *ah = create_object(sizeof *ah, REQUEST(create_ah, &reply, .pd = ID_OF(pd, pd), .av = to_av(attr)));
    if (!ah)
        return NULL;
    ah->id = reply.id;
    ah->av = to_av(attr);
    ah->av.dlid = reply.dlid; /* On RoCE the supervisor has resolved these. */
    ah->av.hop_limit = reply.hop_limit;
    ah->av.network = reply.network;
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

    struct av_reply reply;
    if (ASK(route_back, &reply, .context = context_id(context), .port_num = port_num,
            .grh = *(struct hca_raw_grh *)grh))
        return -1;
    attr->is_global = true;
    attr->grh = from_av(reply.av).grh;
    return 0;
}

struct ibv_ah *ibv_create_ah_from_wc(struct ibv_pd *pd, struct ibv_wc *wc, struct ibv_grh *grh, uint8_t port_num)
{
    struct ibv_ah_attr attr;
    return ibv_init_ah_from_wc(pd->context, port_num, wc, grh, &attr) ? NULL : ibv_create_ah(pd, &attr);
}
