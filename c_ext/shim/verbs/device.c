/* Listing, opening and closing devices. */
#include <endian.h>
#include <stdio.h>
#include <sys/eventfd.h>

#include "shim.h"
#include "stack.h"

/* Never freed: programs go on using a device, and comparing pointers to it, after freeing the list. */
static struct device *_Atomic known_devices;

static struct device *find_or_add_device(uint64_t guid, const char *name, int index)
{
    for (struct device *known = known_devices; known; known = known->next)
        if (known->guid == guid && !strcmp(known->verbs.name, name))
            return known;
    struct device *device = calloc(1, sizeof *device);
    if (!device)
        return NULL;
    struct ibv_device *verbs = &device->verbs;
    device->guid = guid;
    verbs->node_type = IBV_NODE_CA;
    verbs->transport_type = IBV_TRANSPORT_IB;
    snprintf(verbs->name, sizeof verbs->name, "%s", name);
    snprintf(verbs->dev_name, sizeof verbs->dev_name, "uverbs%d", index);
    snprintf(verbs->dev_path, sizeof verbs->dev_path, "/sys/class/infiniband_verbs/uverbs%d", index);
    snprintf(verbs->ibdev_path, sizeof verbs->ibdev_path, "/sys/class/infiniband/%s", name);
    device->next = known_devices;
    while (!atomic_compare_exchange_weak(&known_devices, &device->next, device))
        ;
    return device;
}

struct ibv_device **ibv_get_device_list(int *num_devices)
{
    struct ibv_device **list = NULL;
    if (num_devices)
        *num_devices = 0;
    if (embedder && refuse_rdma_cm(__builtin_return_address(0)))
        return NULL;

    for (int index = 0;; index++) {
        struct device_reply reply;
        if (ASK(describe_device, &reply, .host = getenv("HCA_EMU_HOST"), .index = index))
            break;
        struct ibv_device **longer = reallocarray(list, index + 1, sizeof *list);
        if (!longer)
            break;
        list = longer;

        if (!reply.guid) {
            list[index] = NULL;
            if (num_devices)
                *num_devices = index;
            return list;
        }
        if (!(list[index] = (struct ibv_device *)find_or_add_device(reply.guid, reply.name, index)))
            break;
    }
    free(list);
    return NULL;
}

void ibv_free_device_list(struct ibv_device **list)
{
    free(list);
}

const char *ibv_get_device_name(struct ibv_device *device)
{
    return device->name;
}

__be64 ibv_get_device_guid(struct ibv_device *device)
{
    static atomic_flag is_told = ATOMIC_FLAG_INIT;
    PRESERVE_ERRNO;
    if (!embedder && !atomic_flag_test_and_set(&is_told))
        ASK(device_inspected, NULL);
    return htobe64(((struct device *)device)->guid);
}

/* The index is netlink's, and -1 keeps programs from asking netlink about a device that it has never heard of. */
int ibv_get_device_index(struct ibv_device *device)
{
    (void)device;
    return -1;
}

/* Give the context its counterpart in the supervisor. */
static int open_in_supervisor(struct context *context)
{
    struct ibv_context *verbs = &context->verbs.context;
    struct context_reply reply;
    if (ASK(open_device, &reply, .guid = ((struct device *)verbs->device)->guid))
        return errno;

    if (verbs->async_fd < 0) {
        verbs->async_fd = reply.fds[0];
    } else {
        fcntl(reply.fds[0], F_SETFL, fcntl(verbs->async_fd, F_GETFL));
        dup3(reply.fds[0], verbs->async_fd, O_CLOEXEC);
        close(reply.fds[0]);
    }
    verbs->num_comp_vectors = reply.num_comp_vectors;
    pthread_mutex_init(&verbs->mutex, NULL);
    pthread_mutex_init(&context->lock, NULL);
    LIST_INIT(&context->qps);
    context->id = reply.id;
    return 0;
}

static int attach(struct context *context)
{
    enter_critical();
    prepare_to_describe_stacks();
    int err = join_fabric() ?: open_in_supervisor(context);
    leave_critical();
    return err;
}

object_id context_id(struct ibv_context *verbs)
{
    static pthread_mutex_t adoption = PTHREAD_MUTEX_INITIALIZER;
    struct context *context = to_context(verbs);
    if (!embedder && inherited(context->id)) {
        lock_critical(&adoption);
        if (inherited(context->id))
            attach(context); /* if this fails, the supervisor refuses the parent's id */
        unlock_critical(&adoption);
    }
    return context->id;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct context *context = calloc(1, sizeof *context);
    if (!context)
        return NULL;
    struct verbs_context *ops = &context->verbs;
    ops->sz = sizeof *ops;
    ops->context.device = device;
    ops->context.abi_compat = __VERBS_ABI_IS_EXTENDED;
    ops->context.async_fd = -1;

    /* Nothing travels over cmd_fd, but programs duplicate and inspect it. */
    if ((ops->context.cmd_fd = above_stdio(eventfd(0, EFD_CLOEXEC))) < 0)
        goto free_context;
    if (attach(context))
        goto close_cmd_fd;
    if (embedder) {
        close(ops->context.cmd_fd);
        ops->context.cmd_fd = ops->context.async_fd;
    }

    install_query_ops(ops);
    install_domain_ops(ops);
    install_memory_ops(ops);
    install_device_memory_ops(ops);
    install_cq_ops(ops);
    install_poll_ops(ops);
    install_srq_ops(ops);
    install_qp_ops(ops);
    install_post_ops(ops);
    return &ops->context;

close_cmd_fd:
    close(ops->context.cmd_fd);
free_context:
    free(context);
    return NULL;
}

/* As in the kernel, this destroys whatever the context still holds, and cannot fail. */
int ibv_close_device(struct ibv_context *verbs)
{
    struct context *context = to_context(verbs);
    struct hca_actor *actor = actor_for(context->id);
    enter_critical();
    if (actor) {
        struct qp *qp;
        LIST_FOREACH (qp, &context->qps, link)
            hca_qp_lock(actor, qp->ref);
        ASK(close_device, NULL, .context = context->id);
        hca_quiesce(actor);
        unpin_context(verbs);
    }
    if (!embedder) {
        close(verbs->async_fd);
        close(verbs->cmd_fd);
    }
    free(context);
    leave_critical();
    return 0;
}
