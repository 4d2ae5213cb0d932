/* Memory regions and windows. */
#include "shim.h"

static void take_keys(const struct message *reply, struct mr *mr)
{
    TAKE(reply, mr, ref);
    TAKE(reply, &mr->verbs, lkey);
    TAKE(reply, &mr->verbs, rkey);
}

struct ibv_mr *register_region(struct message *request, struct ibv_pd *pd, void *addr, size_t length, unsigned access)
{
    message_add(request, " pd=" ID " length=%zu access=%u", ID_OF(pd, pd), length, access);
    struct mr *mr = create_object(request, sizeof *mr);
    if (!mr)
        return NULL;
    TAKE(request, mr, id);
    mr->access = access;
    mr->verbs = (struct ibv_mr){ .context = pd->context, .pd = pd, .addr = addr, .length = length, .handle = mr->id };
    take_keys(request, mr);
    return &mr->verbs;
}

static NOINLINE struct ibv_mr *register_range(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
                                              unsigned access)
{
    struct message request;
    message_begin(&request, "reg_mr address=%" PRIuPTR " iova=%" PRIu64, (uintptr_t)addr, iova);
    pin_range(&request, addr, length, access);
    return register_region(&request, pd, addr, length, access);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned access)
{
    struct ibv_mr *mr = register_range(pd, addr, length, iova, access);
    if (!mr || pin_region((struct mr *)mr))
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
    if (!actor_for(mr->id))
        return IBV_REREG_MR_ERR_CMD;

    struct message message;
    message_begin(&message, "rereg_mr mr=" ID, mr->id);
    if (moves)
        message_add(&message, " memory.address=%" PRIuPTR " memory.length=%zu", (uintptr_t)addr, length);
    if (changes_pd)
        message_add(&message, " pd=" ID, ID_OF(pd, pd));
    if (changes_access)
        message_add(&message, " access=%u", access);

    struct mr changed = *mr;
    changed.verbs.addr = moves ? addr : verbs->addr;
    changed.verbs.length = moves ? length : verbs->length;
    changed.verbs.pd = changes_pd ? pd : verbs->pd;
    changed.access = changes_access ? (unsigned)access : mr->access;
    bool keeps_pages = mr->pin && !moves && !(changed.access & IBV_ACCESS_ON_DEMAND);
    if (!keeps_pages || is_writable_access(changed.access) > is_writable_access(mr->access))
        pin_range(&message, changed.verbs.addr, changed.verbs.length, changed.access);

    if (call(&message))
        return IBV_REREG_MR_ERR_CMD;
    reclaim_memory(verbs->context);
    take_keys(&message, &changed);
    *mr = changed;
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

NOINLINE int ibv_dereg_mr(struct ibv_mr *mr)
{
    struct message reply;
    int err = destroy_and_reclaim(&reply, mr->context, ID_OF(mr, mr));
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
        struct message reply;
        if (ask(&reply, "advise_mr pd=" ID " advice=%u iova=%" PRIu64 " length=%u lkey=%u", ID_OF(pd, pd), advice,
                sge->addr, sge->length, sge->lkey))
            return errno;
        if (advice == IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT)
            continue;
        bool for_writing = advice == IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
        if (!accessible(reply_field(&reply, "address"), sge->length, for_writing) && flags & IBV_ADVISE_MR_FLAG_FLUSH)
            return fail(EFAULT);
    }
    return 0;
}

static struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type)
{
    struct message message;
    message_begin(&message, "alloc_mw pd=" ID " mw_type=%d", ID_OF(pd, pd), type);
    struct mw *mw = create_object(&message, sizeof *mw);
    if (!mw)
        return NULL;
    TAKE(&message, mw, id);
    TAKE(&message, mw, ref);
    mw->verbs = (struct ibv_mw){ .context = pd->context, .pd = pd, .handle = mw->id, .type = type };
    TAKE(&message, &mw->verbs, rkey);
    return &mw->verbs;
}

static int dealloc_mw(struct ibv_mw *mw)
{
    struct message reply;
    int err = destroy_and_reclaim(&reply, mw->context, ID_OF(mw, mw));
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
