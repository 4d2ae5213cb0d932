/* Memory regions and windows. */
#include "shim.h"

struct ibv_mr *init_region(struct mr *mr, const struct keys_reply *reply, struct ibv_pd *pd, void *addr, size_t length,
                           unsigned access)
{
    mr->id = reply->id;
    mr->ref = reply->ref;
    mr->access = access;
    mr->verbs = (struct ibv_mr){ .context = pd->context, .pd = pd, .addr = addr, .length = length, .handle = mr->id };
    mr->verbs.lkey = reply->lkey;
    mr->verbs.rkey = reply->rkey;
    return &mr->verbs;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned access)
{
    struct keys_reply reply;
    uintptr_t bad_address = 0;
    enum hca_pin_error pin_error = pin_range(addr, length, access, &bad_address);
    struct mr *region = create_object(
        sizeof *region, REQUEST(reg_mr, &reply, .pd = ID_OF(pd, pd), .address = (uintptr_t)addr, .length = length,
                                .iova = iova, .access = access, .pin_error = pin_error, .bad_address = bad_address));
    struct ibv_mr *mr = region ? init_region(region, &reply, pd, addr, length, access) : NULL;
    if (!mr || pin_region(region))
        return mr;
    ibv_dereg_mr(mr);
    return fail_null(ENOMEM);
}

struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, int access)
{
    return ibv_reg_mr_iova2(pd, addr, length, iova, access);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
    return ibv_reg_mr_iova2(pd, addr, length, (uintptr_t)addr, access);
}

int ibv_rereg_mr(struct ibv_mr *verbs, int flags, struct ibv_pd *pd, void *addr, size_t length, int access)
{
    struct mr *mr = (struct mr *)verbs;
    bool moves = flags & IBV_REREG_MR_CHANGE_TRANSLATION;
    bool changes_pd = flags & IBV_REREG_MR_CHANGE_PD;
    bool changes_access = flags & IBV_REREG_MR_CHANGE_ACCESS;
    if (flags & ~IBV_REREG_MR_FLAGS_SUPPORTED || (moves && (!addr || !length)) || (changes_pd && !pd) ||
        (access && !changes_access) || mr->in_device_memory) {
        errno = EINVAL;
        return IBV_REREG_MR_ERR_INPUT;
    }
    struct hca_actor *actor = actor_for(mr->id);
    if (!actor)
        return IBV_REREG_MR_ERR_CMD;

    addr = moves ? addr : verbs->addr;
    length = moves ? length : verbs->length;
    unsigned new_access = changes_access ? (unsigned)access : mr->access;
    bool keeps_pages = mr->pin && !moves && !(new_access & IBV_ACCESS_ON_DEMAND);
    uintptr_t bad_address = 0;
    enum hca_pin_error pin_error = HCA_PIN_OK;
    if (!keeps_pages || is_writable_access(new_access) > is_writable_access(mr->access))
        pin_error = pin_range(addr, length, new_access, &bad_address);

    struct keys_reply reply;
    if (ASK(rereg_mr, &reply, .mr = mr->id, .pd = changes_pd ? ID_OF(pd, pd) : 0, .moves = moves,
            .address = (uintptr_t)addr, .length = length, .changes_access = changes_access, .access = new_access,
            .pin_error = pin_error, .bad_address = bad_address))
        return IBV_REREG_MR_ERR_CMD;
    hca_quiesce(actor);
    init_region(mr, &reply, changes_pd ? pd : verbs->pd, addr, length, new_access);
    if (keeps_pages) {
        repin_region(mr);
        return 0;
    }
    unpin_region(mr);
    if (pin_region(mr))
        return 0;
    errno = ENOMEM;
    return IBV_REREG_MR_ERR_CMD;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    int err = destroy_and_quiesce(NULL, ID_OF(mr, mr));
    if (err)
        return err;
    unpin_region((struct mr *)mr);
    free(mr);
    return 0;
}

static int advise_mr(struct ibv_pd *pd, enum ibv_advise_mr_advice advice, uint32_t flags, struct ibv_sge *sg_list,
                     uint32_t num_sge)
{
    if (flags & ~IBV_ADVISE_MR_FLAG_FLUSH)
        return fail(EINVAL);
    for (struct ibv_sge *sge = sg_list; sge < sg_list + num_sge; sge++) {
        struct address_reply reply;
        if (ASK(advise_mr, &reply, .pd = ID_OF(pd, pd), .advice = advice, .iova = sge->addr, .length = sge->length,
                .lkey = sge->lkey))
            return errno;
        if (advice == IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT)
            continue;
        bool for_writing = advice == IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
        if (!accessible(reply.address, sge->length, for_writing) && flags & IBV_ADVISE_MR_FLAG_FLUSH)
            return fail(EFAULT);
    }
    return 0;
}

static struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type)
{
    struct keys_reply reply;
    struct mw *mw = create_object(sizeof *mw, REQUEST(alloc_mw, &reply, .pd = ID_OF(pd, pd), .mw_type = type));
    if (!mw)
        return NULL;
    mw->id = reply.id;
    mw->ref = reply.ref;
    mw->verbs = (struct ibv_mw){ .context = pd->context, .pd = pd, .handle = mw->id, .type = type };
    mw->verbs.rkey = reply.rkey;
    return &mw->verbs;
}

static int dealloc_mw(struct ibv_mw *mw)
{
    int err = destroy_and_quiesce(NULL, ID_OF(mw, mw));
    if (!err)
        free(mw);
    return err;
}

void install_memory_ops(struct verbs_context *ops)
{
    ops->advise_mr = advise_mr;
    ops->context.ops.alloc_mw = alloc_mw;
    ops->context.ops.dealloc_mw = dealloc_mw;
}

/* The engine copies by process and virtual address, so copy-on-write after a fork needs no precautions. */

int ibv_fork_init(void)
{
    return 0;
}

enum ibv_fork_status ibv_is_fork_initialized(void)
{
    return IBV_FORK_UNNEEDED;
}

int ibv_dontfork_range(void *base, size_t size)
{
    (void)base, (void)size;
    return 0;
}

int ibv_dofork_range(void *base, size_t size) __attribute__((alias("ibv_dontfork_range")));
