/* Queries of a device, its ports and their tables. */
#include <endian.h>

#include "shim.h"

/* A program built on other headers has a longer or shorter struct. */
static void copy_out(void *theirs, size_t their_size, const void *ours, size_t our_size)
{
    memset(theirs, 0, their_size);
    memcpy(theirs, ours, their_size < our_size ? their_size : our_size);
}

_Static_assert(offsetof(struct hca_device_attr, phys_port_cnt) == offsetof(struct ibv_device_attr, phys_port_cnt) &&
                   offsetof(struct hca_port_attr, port_cap_flags2) == offsetof(struct ibv_port_attr, port_cap_flags2),
               "the schema's attributes are copied whole");

static int query_device_ex(struct ibv_context *context, const struct ibv_query_device_ex_input *input,
                           struct ibv_device_attr_ex *out, size_t size)
{
    struct device_attr_reply reply;
    if ((input && input->comp_mask) || size < sizeof out->orig_attr)
        return fail(EINVAL);
    if (ASK(query_device, &reply, .context = context_id(context)))
        return errno;

    struct ibv_device_attr_ex attr = { 0 };
    memcpy(&attr.orig_attr, &reply.attr, sizeof attr.orig_attr);
    attr.orig_attr.node_guid = htobe64(reply.attr.node_guid);
    attr.orig_attr.sys_image_guid = htobe64(reply.attr.sys_image_guid);
    attr.odp_caps.general_caps = reply.general_caps;
    attr.odp_caps.per_transport_caps.rc_odp_caps = reply.rc_odp_caps;
    attr.odp_caps.per_transport_caps.uc_odp_caps = reply.uc_odp_caps;
    attr.odp_caps.per_transport_caps.ud_odp_caps = reply.ud_odp_caps;
    attr.xrc_odp_caps = reply.xrc_odp_caps;
    attr.completion_timestamp_mask = reply.completion_timestamp_mask;
    attr.hca_core_clock = reply.hca_core_clock;
    attr.max_dm_size = reply.max_dm_size;
    attr.device_cap_flags_ex = attr.orig_attr.device_cap_flags;
    attr.phys_port_cnt_ex = attr.orig_attr.phys_port_cnt;
    copy_out(out, size, &attr, sizeof attr);
    return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
    return query_device_ex(context, NULL, (struct ibv_device_attr_ex *)attr, sizeof *attr);
}

static int query_port(struct ibv_context *context, uint8_t port_num, struct ibv_port_attr *out, size_t size)
{
    struct port_attr_reply reply;
    if (ASK(query_port, &reply, .context = context_id(context), .port_num = port_num))
        return errno;
    copy_out(out, size, &reply.attr, sizeof reply.attr);
    return 0;
}

/* The exported function keeps the struct as it was before port_cap_flags2. */
int ibv_query_port(struct ibv_context *context, uint8_t port_num, struct _compat_ibv_port_attr *attr)
{
    return query_port(context, port_num, (struct ibv_port_attr *)attr, offsetof(struct ibv_port_attr, port_cap_flags2));
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port_num, uint32_t gid_index, struct ibv_gid_entry *out,
                      uint32_t flags, size_t size)
{
    static const union ibv_gid empty;
    struct gid_reply reply;
    if (flags || size < sizeof *out)
        return fail(EINVAL);
    if (ASK(query_gid, &reply, .context = context_id(context), .port_num = port_num, .index = gid_index))
        return errno;

    struct ibv_gid_entry entry = { .gid_index = gid_index, .port_num = port_num };
    memcpy(entry.gid.raw, reply.gid, sizeof reply.gid);
    entry.gid_type = reply.gid_type;
    entry.ndev_ifindex = reply.ndev_ifindex;
    if (!memcmp(&entry.gid, &empty, sizeof empty))
        return fail(ENODATA);
    copy_out(out, size, &entry, sizeof entry);
    return 0;
}

/* The older queries report an empty slot as zeroes. */
static int query_gid_slot(struct ibv_context *context, uint8_t port_num, uint32_t index, struct ibv_gid_entry *entry)
{
    memset(entry, 0, sizeof *entry);
    int err = ibv_query_gid_ex(context, port_num, index, entry, 0);
    return err && err != ENODATA ? -1 : 0;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port_num, int index, union ibv_gid *gid)
{
    struct ibv_gid_entry entry;
    if (query_gid_slot(context, port_num, index, &entry))
        return -1;
    *gid = entry.gid;
    return 0;
}

/* Private to rdma-core, yet ibv_devinfo and pyverbs call it. 0 stands for InfiniBand or RoCE v1, and 1 for RoCE v2. */
int ibv_query_gid_type(struct ibv_context *context, uint8_t port_num, unsigned index, unsigned *type)
{
    struct ibv_gid_entry entry;
    if (query_gid_slot(context, port_num, index, &entry))
        return -1;
    *type = entry.gid_type == IBV_GID_TYPE_ROCE_V2;
    return 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries, size_t max_entries,
                             uint32_t flags, size_t size)
{
    struct ibv_device_attr device;
    size_t count = 0;
    if (flags || size < sizeof *entries)
        return -EINVAL;
    if (ibv_query_device(context, &device))
        return -errno;

    for (unsigned port_num = 1; port_num <= device.phys_port_cnt; port_num++) {
        struct ibv_port_attr port;
        if (query_port(context, port_num, &port, sizeof port))
            return -errno;
        for (int index = 0; index < port.gid_tbl_len; index++) {
            struct ibv_gid_entry entry;
            int err = ibv_query_gid_ex(context, port_num, index, &entry, 0);
            if (err == ENODATA)
                continue;
            if (err || count == max_entries)
                return err ? -err : -EINVAL;
            copy_out((char *)entries + count++ * size, size, &entry, sizeof entry);
        }
    }
    return count;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port_num, int index, __be16 *pkey)
{
    struct pkey_reply reply;
    if (ASK(query_pkey, &reply, .context = context_id(context), .port_num = port_num, .index = index))
        return -1;
    *pkey = htobe16(reply.pkey);
    return 0;
}

int ibv_get_pkey_index(struct ibv_context *context, uint8_t port_num, __be16 pkey)
{
    __be16 entry;
    for (int index = 0; !ibv_query_pkey(context, port_num, index, &entry); index++)
        if (entry == pkey)
            return index;
    return -1;
}

static int query_rt_values(struct ibv_context *context, struct ibv_values_ex *values)
{
    if (values->comp_mask & ~IBV_VALUES_MASK_RAW_CLOCK)
        return fail(EINVAL);
    struct hca_actor *actor = actor_for(context_id(context));
    if (!actor)
        return errno;
    /* As on mlx5, the whole count of ticks is in tv_nsec. */
    if (values->comp_mask)
        values->raw_clock = (struct timespec){ .tv_nsec = hca_now(actor) };
    return 0;
}

void install_query_ops(struct verbs_context *ops)
{
    ops->query_device_ex = query_device_ex;
    ops->query_port = query_port;
    ops->query_rt_values = query_rt_values;
    /* NCCL and other dlopen clients call these two slots directly. */
    ops->context.ops._compat_query_device = ibv_query_device;
    ops->context.ops._compat_query_port = ibv_query_port;
}
