/* Device memory. It lies in the fabric's shared memory, so copying to it is a memcpy. */
#include "shim.h"

/* ConnectX takes only offsets and lengths that are multiples of this. */
#define DM_ALIGNMENT 4

struct dm {
    struct ibv_dm verbs;
    object_id id;
    hca_ref ref;
    size_t length;
};

/* NULL and errno if the range may not be copied. */
static char *dm_address(struct ibv_dm *verbs, uint64_t offset, size_t length)
{
    struct dm *dm = (struct dm *)verbs;
    if (offset > dm->length || length > dm->length - offset)
        return fail_null(EFAULT);
    if (offset % DM_ALIGNMENT || length % DM_ALIGNMENT)
        return fail_null(EINVAL);
    struct hca_actor *actor = actor_for(dm->id);
    return actor ? (char *)hca_dm_address(actor, dm->ref) + offset : NULL;
}

static int memcpy_to_dm(struct ibv_dm *dm, uint64_t offset, const void *host_addr, size_t length)
{
    char *device_addr = dm_address(dm, offset, length);
    if (!device_addr)
        return errno;
    memcpy(device_addr, host_addr, length);
    return 0;
}

static int memcpy_from_dm(void *host_addr, struct ibv_dm *dm, uint64_t offset, size_t length)
{
    char *device_addr = dm_address(dm, offset, length);
    if (!device_addr)
        return errno;
    memcpy(host_addr, device_addr, length);
    return 0;
}

static struct ibv_dm *alloc_dm(struct ibv_context *context, struct ibv_alloc_dm_attr *attr)
{
    if (attr->comp_mask)
        return fail_null(EINVAL);
    struct object_reply reply;
    struct dm *dm =
        create_object(sizeof *dm, REQUEST(alloc_dm, &reply, .context = context_id(context), .length = attr->length));
    if (!dm)
        return NULL;
    dm->id = reply.id;
    dm->ref = reply.ref;
    dm->length = attr->length;
    dm->verbs = (struct ibv_dm){ .context = context,
                                 .memcpy_to_dm = memcpy_to_dm,
                                 .memcpy_from_dm = memcpy_from_dm,
                                 .comp_mask = IBV_DM_MASK_HANDLE,
                                 .handle = dm->id };
    return &dm->verbs;
}

static int free_dm(struct ibv_dm *dm)
{
    return destroy_and_free(dm, ID_OF(dm, dm));
}

static struct ibv_mr *reg_dm_mr(struct ibv_pd *pd, struct ibv_dm *dm, uint64_t offset, size_t length, unsigned access)
{
    struct keys_reply reply;
    struct mr *mr = create_object(sizeof *mr, REQUEST(reg_dm_mr, &reply, .pd = ID_OF(pd, pd), .dm = ID_OF(dm, dm),
                                                      .offset = offset, .length = length, .access = access));
    if (!mr)
        return NULL;
    mr->in_device_memory = true;
    return init_region(mr, &reply, pd, NULL, length, access);
}

void install_device_memory_ops(struct verbs_context *ops)
{
    ops->alloc_dm = alloc_dm;
    ops->free_dm = free_dm;
    ops->reg_dm_mr = reg_dm_mr;
}
