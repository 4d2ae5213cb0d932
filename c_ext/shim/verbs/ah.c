/* Address handles. The supervisor checks and counts them; each send carries a copy of the address. */
#include "shim.h"

/* Initialisers for the members that struct hca_av shares with struct ibv_ah_attr, and with its GRH. */
#define LOCAL_ROUTE(from)                                                                                              \
    .dlid = (from).dlid, .sl = (from).sl, .src_path_bits = (from).src_path_bits, .static_rate = (from).static_rate,    \
    .port_num = (from).port_num, .is_global = (from).is_global
#define GLOBAL_ROUTE(from)                                                                                             \
    .flow_label = (from).flow_label, .sgid_index = (from).sgid_index, .hop_limit = (from).hop_limit,                   \
    .traffic_class = (from).traffic_class

struct ibv_ah_attr from_av(struct hca_av av)
{
    struct ibv_ah_attr attr = { LOCAL_ROUTE(av), .grh = { GLOBAL_ROUTE(av) } };
    memcpy(attr.grh.dgid.raw, av.dgid, sizeof av.dgid);
    return attr;
}

struct hca_av to_av(const struct ibv_ah_attr *attr)
{
    if (!attr->is_global)
        return (struct hca_av){ LOCAL_ROUTE(*attr) };
    struct hca_av av = { LOCAL_ROUTE(*attr), GLOBAL_ROUTE(attr->grh) };
    memcpy(av.dgid, attr->grh.dgid.raw, sizeof av.dgid);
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
    if (ASK(av_from_grh, &reply, .context = context_id(context), .port_num = port_num,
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
