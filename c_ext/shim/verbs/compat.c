/*
 * Verbs that are newer than the oldest headers that we build on. They have names of their own here, and copies of
 * their structs, so that they compile whether or not verbs.h declares them.
 */
#include <sys/mman.h>

#include "shim.h"

enum { REG_MR_IOVA = 1 << 0, REG_MR_ADDR = 1 << 1, REG_MR_BUF = 1 << 5 };

/* struct ibv_mr_init_attr */
struct mr_init_attr {
    size_t length;
    int access;
    uint64_t comp_mask;
    uint64_t iova;
    void *addr;
    int fd;
    uint64_t fd_offset;
    void *dmah;
    struct buffer *buf;
};

/* struct ibv_buf, which is opaque to programs */
struct buffer {
    struct ibv_pd *pd;
    void *addr;
    size_t size;
};

int query_port_speed(struct ibv_context *context, uint32_t port_num, uint64_t *speed) __asm__("ibv_query_port_speed");
void *alloc_buf(struct ibv_pd *pd, size_t size, struct buffer **out) __asm__("ibv_alloc_buf");
void free_buf(struct buffer *buffer) __asm__("ibv_free_buf");
struct ibv_mr *reg_mr_ex(struct ibv_pd *pd, struct mr_init_attr *attr) __asm__("ibv_reg_mr_ex");
struct ibv_mr *reg_buf_mr(struct ibv_pd *pd, struct buffer *buffer, void *addr, size_t length,
                          int access) __asm__("ibv_reg_buf_mr");

/* In units of 100 Mb/s. */
int query_port_speed(struct ibv_context *context, uint32_t port_num, uint64_t *speed)
{
    struct port_attr_reply reply;
    if (ASK(query_port, &reply, .context = context_id(context), .port_num = port_num))
        return errno;
    *speed = reply.rate_mbps / 100;
    return 0;
}

void *alloc_buf(struct ibv_pd *pd, size_t size, struct buffer **out)
{
    struct buffer *buffer = malloc(sizeof *buffer);
    if (!buffer)
        return NULL;
    void *addr = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (addr == MAP_FAILED) {
        free(buffer);
        return NULL;
    }
    *buffer = (struct buffer){ pd, addr, size };
    *out = buffer;
    return addr;
}

void free_buf(struct buffer *buffer)
{
    munmap(buffer->addr, buffer->size);
    free(buffer);
}

static bool holds(const struct buffer *buffer, const struct ibv_pd *pd, const void *addr, size_t length)
{
    size_t offset = (uintptr_t)addr - (uintptr_t)buffer->addr;
    return buffer->pd == pd && offset <= buffer->size && length <= buffer->size - offset;
}

struct ibv_mr *reg_mr_ex(struct ibv_pd *pd, struct mr_init_attr *attr)
{
    uint64_t given = attr->comp_mask;
    if (given & ~(uint64_t)(REG_MR_IOVA | REG_MR_ADDR | REG_MR_BUF))
        return fail_null(EOPNOTSUPP);
    if (!(given & REG_MR_ADDR) || (given & REG_MR_BUF && !holds(attr->buf, pd, attr->addr, attr->length)))
        return fail_null(EINVAL);
    uint64_t iova = given & REG_MR_IOVA ? attr->iova : (uintptr_t)attr->addr;
    return ibv_reg_mr_iova2(pd, attr->addr, attr->length, iova, attr->access);
}

struct ibv_mr *reg_buf_mr(struct ibv_pd *pd, struct buffer *buffer, void *addr, size_t length, int access)
{
    struct mr_init_attr attr = {
        .length = length, .access = access, .comp_mask = REG_MR_ADDR | REG_MR_BUF, .addr = addr, .buf = buffer
    };
    return reg_mr_ex(pd, &attr);
}
