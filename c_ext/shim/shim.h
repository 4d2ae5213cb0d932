/*
 * The shim: a preloaded replacement for libibverbs. The supervisor, which is the Python process that owns the fabric,
 * plays the kernel's part: control verbs are requests to it, and it has every limit, check and explanation. Data verbs
 * call the engine directly, through an actor, which is one thread's handle on the engine.
 *
 * verbs/ has the verbs, libc/ the libc functions that we interpose, pinning/ what keeps a region's pages, and
 * inprocess/ what differs when the shim is loaded into the supervisor itself.
 *
 * Locks are taken in this order: a context's, a QP's (hca_qp_lock), the connection's. Whatever is neither static nor
 * declared in one of our headers is exported.
 */
#pragma once
#include <fcntl.h>
#include <hca/audit.h>
#include <hca/embed.h>
#include <hca/faults.h>
#include <hca/shared.h>
#include <infiniband/verbs.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/queue.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "descriptor.h"
#include "message.h"

/* verbs.h hides these functions behind macros. */
#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

#pragma GCC visibility push(hidden)

#define unlikely(condition) __builtin_expect(!!(condition), 0)
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define CONTAINER_OF(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))

/* The supervisor's name for an object. Ids only grow, across all the processes of a run. */
typedef uint64_t object_id;

/* Each object begins with the struct that programs see, except a context, which ends with it. */

struct device {
    struct ibv_device verbs;
    void *provider_fields[8]; /* vendor libraries look just past ibv_device to tell whether it is theirs */
    uint64_t guid;
    struct device *next;
};

struct context {
    _Atomic object_id id;
    pthread_mutex_t lock; /* guards the list */
    LIST_HEAD(, qp) qps;
    _Atomic bool reported_fatal;
    struct verbs_context verbs;
};

struct pd {
    struct ibv_pd verbs;
    object_id id;
    struct ibv_parent_domain_init_attr parent; /* zero for a plain PD */
};

struct xrcd {
    struct ibv_xrcd verbs;
    object_id id;
};

struct mr {
    struct ibv_mr verbs;
    object_id id;
    hca_ref ref;
    unsigned access;
    bool in_device_memory;
    struct pin *pin; /* NULL for a region that pins nothing */
};

struct mw {
    struct ibv_mw verbs;
    object_id id;
    hca_ref ref;
};

struct ah {
    struct ibv_ah verbs;
    object_id id;
    struct hca_av av;
};

struct cq {
    union {
        struct ibv_cq verbs;
        struct ibv_cq_ex extended;
    };
    object_id id;
    hca_ref ref;
    uint32_t events_reported; /* under its channel's lock */
    bool single_threaded;
    bool is_being_destroyed; /* under its mutex: the engine may have destroyed it */
    pthread_mutex_t polling; /* from ibv_start_poll to ibv_end_poll */
    struct hca_wc current;
    struct pd *allocator; /* see queue_alloc */
};

struct srq {
    struct ibv_srq verbs;
    object_id id;
    hca_ref ref;
    uint32_t number;
    struct pd *allocator; /* see queue_alloc */
    struct cq *cq;        /* an XRC SRQ's */
};

struct qp {
    union {
        struct ibv_qp verbs;
        struct ibv_qp_ex extended;
    };
    object_id id;
    hca_ref ref;
    struct ibv_qp_cap cap;
    bool sq_sig_all;
    _Atomic int64_t posts_to_note; /* sends left that record their call site; < 0: all, and receives too */
    struct builder *builder;       /* only with the ibv_wr_* interface */
    struct pd *allocator;          /* see queue_alloc */
    LIST_ENTRY(qp) link;
};

#define ID_OF(kind, pointer) ((pointer) ? ((const struct kind *)(pointer))->id : 0)

static inline struct context *to_context(struct ibv_context *context)
{
    return CONTAINER_OF(context, struct context, verbs.context);
}

static inline int fail(int err)
{
    return errno = err;
}

static inline void *fail_null(int err)
{
    errno = err;
    return NULL;
}

/* As a POSIX call fails. */
static inline int fail_posix(int err)
{
    errno = err;
    return -1;
}

static inline void restore_errno(const int *saved)
{
    errno = *saved;
}

/* errno gets its present value back at the end of the scope. */
#define PRESERVE_ERRNO __attribute__((cleanup(restore_errno), unused)) const int saved_errno = errno

/* ---- libc/signals.c ---- */

/*
 * Between these two calls the thread cannot be cancelled, and its signal handlers are deferred. They nest. The thread
 * must not wait for the program meanwhile.
 */
void enter_critical(void);
void leave_critical(void);

/* For any lock that a verb could find still held when called from a signal handler, or after a cancellation. */
static inline void lock_critical(pthread_mutex_t *mutex)
{
    enter_critical();
    pthread_mutex_lock(mutex);
}

static inline void unlock_critical(pthread_mutex_t *mutex)
{
    pthread_mutex_unlock(mutex);
    leave_critical();
}

/* ---- libc/private_fds.c ---- */

/* Move a descriptor out of the program's way, and return its new number. Only close_private closes it. */
int keep_private(int fd);
int close_private(int fd);

/* Whether the number still names a file that was given to keep_private, here or in a parent process. */
bool is_still_private(int fd);

/* ---- connection.c ---- */

/* The supervisor's socket, which hangs up when it dies, and its process. Valid once a request has been answered. */
extern int connection_fd;
extern pid_t supervisor_pid;

/* ---- inprocess/exits.c ---- */

/* Redirect exit and abort in the libraries that have been loaded since the last call. */
void catch_exits(void);

/* ---- inprocess/embed.c ---- */

/*
 * Callbacks into the supervisor when the shim runs inside its process, on a simulated fabric. NULL under `hca-emu run`.
 * With an embedder the program's code runs as cooperative tasks, and the supervisor owns every descriptor, so that they
 * all close with its fabric.
 */
extern const struct hca_embedder *_Atomic embedder;

int exchange_in_process(struct message *message);

/* Let other tasks run, and virtual time pass, before another try. `awaited` completes "waits for". */
int yield_task(const char *awaited);

/* True, with errno, if the caller is librdmacm, which needs the kernel's descriptors. */
bool refuse_rdma_cm(const void *caller);

void lock_yielding(pthread_mutex_t *mutex);

/* For a lock that a program holds between verbs. Its holder may be a task that is not running. */
static inline void lock_across_verbs(pthread_mutex_t *mutex)
{
    if (unlikely(embedder))
        lock_yielding(mutex);
    else
        pthread_mutex_lock(mutex);
}

/* A program may retry a refused post in a tight loop, so other tasks get to run first. Returns `err`. */
static inline int after_post(int err)
{
    if (unlikely(err) && embedder)
        yield_task("a queue to take its request");
    return err;
}

/* ---- process.c ---- */

#define NOT_JOINED UINT64_MAX

extern _Thread_local struct hca_actor *thread_actor;
extern object_id first_own_id;

extern const int *supervisor_word;

static inline bool is_supervisor_dead(void)
{
    return unlikely(!(__atomic_load_n(supervisor_word, __ATOMIC_RELAXED) & FUTEX_TID_MASK));
}

int join_fabric(void);
struct hca_actor *create_thread_actor(void);

/*
 * Whether an object is a parent's, from before a fork, or has outlived its simulated fabric. Either way it is not ours
 * to use.
 */
static inline bool inherited(object_id id)
{
    return id < first_own_id && !(embedder && embedder->exists(id));
}

/* The actor through which this thread uses an object. NULL and errno if it cannot. */
static inline struct hca_actor *actor_for(object_id id)
{
    if (unlikely(id < first_own_id)) /* always, with an embedder: such a process never joins */
        return (embedder ? embedder->actor_for(id) : NULL) ?: fail_null(EINVAL);
    return unlikely(!thread_actor) ? create_thread_actor() : thread_actor;
}

/* Send a request that creates an object. Returns `size` zeroed bytes for it, or NULL and errno. */
void *create_object(size_t size, const struct request *request);

/* 0 if the caller should now free its side of the object. `reply` may be NULL, and is not always written. */
int destroy_object(struct destroyed_reply *reply, object_id id);
int destroy_and_free(void *object, object_id id);
/* As destroy_object, and then waits out the copies in progress, after which the object's memory is safe to reuse. */
int destroy_and_quiesce(struct destroyed_reply *reply, object_id id);

/* ---- verbs/observe.c ---- */

extern const bool *_Atomic observed_calls[HCA_DATA_CALLS];

void observe_from_start(void);
void observe_in_process(void);
int announce_call(struct hca_actor *actor, enum hca_data_call call, object_id target);
void count_call(struct hca_actor *actor, enum hca_data_call call);

static inline bool is_observed(enum hca_data_call call)
{
    return unlikely(*atomic_load_explicit(&observed_calls[call], memory_order_relaxed));
}

/* Every data verb begins with this, and fails with any nonzero result. `actor` is from actor_for(). */
static inline int begin_call(struct hca_actor *actor, enum hca_data_call call, object_id target)
{
    if (unlikely(!actor))
        return errno;
    if (call == HCA_CALL_POLL_CQ && is_supervisor_dead()) /* nothing would ever time out or be flushed */
        return EIO;
    return is_observed(call) ? announce_call(actor, call, target) : 0;
}

static inline void end_call(struct hca_actor *actor, enum hca_data_call call)
{
    if (is_observed(call))
        count_call(actor, call);
}

/* ---- callsite.c ---- */

/* Tell the engine where the next data verb is called from. */
void record_callsite(struct hca_actor *actor);

/* The id of the caller's call site. The second never calls malloc, and so cannot name a line of Python. */
uint32_t registration_callsite(struct hca_actor *actor);
uint32_t callsite_in_libc(struct hca_actor *actor);

static inline void record_send_callsite(struct hca_actor *actor, struct qp *qp)
{
    int64_t left = atomic_load_explicit(&qp->posts_to_note, memory_order_relaxed);
    if (unlikely(left)) {
        atomic_store_explicit(&qp->posts_to_note, left - (left > 0), memory_order_relaxed);
        record_callsite(actor);
    }
}

/* ---- verbs/device.c ---- */

/* In the child of a fork, this first opens an inherited context anew. */
object_id context_id(struct ibv_context *context);

/* ---- Each file adds its verbs to a new context ---- */

void install_query_ops(struct verbs_context *ops);
void install_domain_ops(struct verbs_context *ops);
void install_memory_ops(struct verbs_context *ops);
void install_device_memory_ops(struct verbs_context *ops);
void install_cq_ops(struct verbs_context *ops);
void install_poll_ops(struct verbs_context *ops);
void install_srq_ops(struct verbs_context *ops);
void install_qp_ops(struct verbs_context *ops);
void install_post_ops(struct verbs_context *ops);

/* ---- verbs/domain.c ---- */

enum queue_kind { QUEUE_QP = 1, QUEUE_CQ, QUEUE_SRQ };

/* Zeroed memory, or NULL and errno. *allocator becomes `pd` if that is a parent domain and gave it, or else NULL. */
void *queue_alloc(struct ibv_pd *pd, enum queue_kind kind, size_t size, struct pd **allocator);
void queue_free(void *queue, enum queue_kind kind, struct pd *allocator);

/* ---- pinning/populate.c ---- */

/* Fault a range in, and tell whether all of it allows the access. */
bool accessible(uintptr_t start, size_t length, bool for_writing);

/* Fault a range in. If it cannot be, tell why, and where it first lacks the access. */
enum hca_pin_error pin_range(const void *addr, size_t length, unsigned access, uintptr_t *bad_address);

bool is_writable_access(unsigned access);

/* ---- pinning/pages.c ---- */

/* Keep a registered region's pages for it, whatever the program does with them. False if out of memory. */
bool pin_region(struct mr *mr);

/* The supervisor has made the region anew, on the same pages. */
void repin_region(struct mr *mr);

/* Once no copy can be using them. */
void unpin_region(struct mr *mr);
void unpin_context(const struct ibv_context *context);

/* ---- verbs/memory.c ---- */

/* Fill in a region that the supervisor has just registered. */
struct ibv_mr *init_region(struct mr *mr, const struct keys_reply *reply, struct ibv_pd *pd, void *addr, size_t length,
                           unsigned access);

/* ---- verbs/channel.c ---- */

object_id channel_id(struct ibv_comp_channel *channel);
bool channel_add_cq(struct cq *cq);
void channel_remove_cq(struct cq *cq);

/* ---- hangup.c ---- */

struct hangup_fd {
    int fd;
    LIST_ENTRY(hangup_fd) link;
};

/*
 * Make a descriptor readable if the supervisor dies. That holds as long as some thread lives that has called one of the
 * first two.
 */
void hangup_add_fd(struct hangup_fd *entry, int fd);
void hold_hangup_thread(void);
void hangup_remove_fd(struct hangup_fd *entry);

/* ---- verbs/async.c ---- */

/* Wait until the program has acknowledged every event that it was given. */
void await_acks(pthread_mutex_t *mutex, pthread_cond_t *cond, const uint32_t *completed, uint32_t reported);

/* ---- verbs/ah.c ---- */

struct hca_av to_av(const struct ibv_ah_attr *attr);
struct ibv_ah_attr from_av(struct hca_av av);

/* ---- verbs/poll.c, post.c, builder.c ---- */

void install_extended_poll(struct ibv_cq_ex *cq);
struct hca_binding window_binding(struct ibv_mw *mw, uint32_t rkey, const struct ibv_mw_bind_info *info);
bool builder_create(struct qp *qp);

#pragma GCC visibility pop
