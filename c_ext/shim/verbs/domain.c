/* Protection, thread, parent and XRC domains. */
#include <stdalign.h>
#include <sys/param.h>

#include "shim.h"

struct td {
    struct ibv_td verbs;
    object_id id;
};

static struct ibv_pd *create_pd(struct ibv_context *context, struct object_reply *reply, const struct request *request)
{
    struct pd *pd = create_object(sizeof *pd, request);
    if (!pd)
        return NULL;
    pd->id = reply->id;
    pd->verbs = (struct ibv_pd){ .context = context, .handle = pd->id };
    return &pd->verbs;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    struct object_reply reply;
    return create_pd(context, &reply, REQUEST(alloc_pd, &reply, .context = context_id(context)));
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
    return destroy_and_free(pd, ID_OF(pd, pd));
}

static struct ibv_pd *alloc_parent_domain(struct ibv_context *context, struct ibv_parent_domain_init_attr *attr)
{
    bool has_allocators = attr->comp_mask & IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS;
    bool has_context = attr->comp_mask & IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;
    if (!attr->pd ||
        attr->comp_mask & ~(IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT))
        return fail_null(EINVAL);

    struct object_reply reply;
    struct pd *pd = (struct pd *)create_pd(context, &reply,
                                           REQUEST(alloc_parent_domain, &reply, .context = context_id(context),
                                                   .pd = ID_OF(pd, attr->pd), .td = ID_OF(td, attr->td)));
    if (pd && has_allocators) {
        pd->parent.alloc = attr->alloc;
        pd->parent.free = attr->free;
        pd->parent.pd_context = has_context ? attr->pd_context : NULL;
    }
    return (struct ibv_pd *)pd;
}

void *queue_alloc(struct ibv_pd *verbs, enum queue_kind kind, size_t size, struct pd **allocator)
{
    struct pd *pd = (struct pd *)verbs;
    *allocator = NULL;
    if (!pd || !pd->parent.alloc)
        return calloc(1, size);

    size = roundup(size, alignof(max_align_t)); /* as aligned_alloc requires */
    void *queue = pd->parent.alloc(verbs, pd->parent.pd_context, size, alignof(max_align_t), kind);
    if (queue == IBV_ALLOCATOR_USE_DEFAULT)
        return calloc(1, size);
    if (!queue)
        return fail_null(ENOMEM);
    *allocator = pd;
    return memset(queue, 0, size);
}

void queue_free(void *queue, enum queue_kind kind, struct pd *pd)
{
    PRESERVE_ERRNO;
    if (!pd)
        free(queue);
    else if (pd->parent.free)
        pd->parent.free(&pd->verbs, pd->parent.pd_context, queue, kind);
}

static struct ibv_td *alloc_td(struct ibv_context *context, struct ibv_td_init_attr *attr)
{
    if (attr->comp_mask)
        return fail_null(EINVAL);
    struct object_reply reply;
    struct td *td = create_object(sizeof *td, REQUEST(alloc_td, &reply, .context = context_id(context)));
    if (!td)
        return NULL;
    td->id = reply.id;
    td->verbs.context = context;
    return &td->verbs;
}

static int dealloc_td(struct ibv_td *td)
{
    return destroy_and_free(td, ID_OF(td, td));
}

static struct ibv_xrcd *open_xrcd(struct ibv_context *context, struct ibv_xrcd_init_attr *attr)
{
    if (attr->comp_mask >= IBV_XRCD_INIT_ATTR_RESERVED)
        return fail_null(EOPNOTSUPP);
    if (attr->comp_mask != (IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS))
        return fail_null(EINVAL);

    struct object_reply reply;
    struct xrcd *xrcd = create_object(sizeof *xrcd, REQUEST(open_xrcd, &reply, .fd = attr->fd,
                                                            .context = context_id(context), .oflags = attr->oflags));
    if (!xrcd)
        return NULL;
    xrcd->id = reply.id;
    xrcd->verbs.context = context;
    return &xrcd->verbs;
}

static int close_xrcd(struct ibv_xrcd *xrcd)
{
    return destroy_and_free(xrcd, ID_OF(xrcd, xrcd));
}

void install_domain_ops(struct verbs_context *ops)
{
    ops->alloc_parent_domain = alloc_parent_domain;
    ops->alloc_td = alloc_td;
    ops->dealloc_td = dealloc_td;
    ops->open_xrcd = open_xrcd;
    ops->close_xrcd = close_xrcd;
}
