/*
 * Joining the fabric, which maps its shared memory when the process first opens a device. Also each thread's actor, and
 * the steps of creating and destroying that all objects share.
 */
#include <stdio.h>
#include <sys/prctl.h>

#include "shim.h"

_Thread_local struct hca_actor *thread_actor;
object_id first_own_id = NOT_JOINED;

static const int never_gone = FUTEX_TID_MASK;
const int *supervisor_word = &never_gone;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct hca_process *process;
static pthread_key_t actor_key;

static void destroy_thread_actor(void *actor)
{
    thread_actor = NULL;
    hca_actor_destroy(actor);
}

struct hca_actor *create_thread_actor(void)
{
    enter_critical();
    thread_actor = hca_actor_create(process);
    pthread_setspecific(actor_key, thread_actor);
    leave_critical();
    return thread_actor ?: fail_null(ENOMEM);
}

static void leave_fabric_in_child(void)
{
    if (process)
        hca_unmap_after_fork(process);
    process = NULL;
    supervisor_word = &never_gone;
    thread_actor = NULL;
    first_own_id = NOT_JOINED;
    pthread_setspecific(actor_key, NULL);
    pthread_mutex_init(&lock, NULL);
}

static void set_up_once(void)
{
    pthread_key_create(&actor_key, destroy_thread_actor);
    pthread_atfork(NULL, NULL, leave_fabric_in_child);
}

/* The engine calls this with little stack left, so the message is static and carries no call site. */
static int fetch_fd(enum hca_fd_kind kind, uint32_t id)
{
    static struct message message;
    struct empty_reply reply;
    lock_critical(&lock);
    int err = call_using(&message, REQUEST(fetch_fd, &reply, .kind = kind, .number = id), false);
    int fd = err || reply.fds[0] < 0 ? -1 : keep_private(reply.fds[0]);
    unlock_critical(&lock);
    return fd;
}

static int join(void)
{
    /* /proc/self is the main thread's, which may have ended. The descriptor outlives this thread. */
    int memory_fd = above_stdio(open("/proc/thread-self/mem", O_RDWR | O_CLOEXEC));
    if (memory_fd < 0 && errno == EMFILE)
        return EMFILE;

    struct joined_reply reply;
    int err = ASK(join, &reply, .fd = memory_fd, .guard = hca_guard_page());
    if (memory_fd >= 0)
        close(memory_fd);
    if (err)
        return err;

    /* Under Yama this lets the supervisor's descendants, which are the run, copy to us. Elsewhere it fails. */
    prctl(PR_SET_PTRACER, supervisor_pid, 0, 0, 0);

    process = hca_join(reply.fds[0], keep_private(reply.fds[1]), connection_fd, reply.space, fetch_fd, close_private);
    if (!process) {
        err = errno;
        dprintf(STDERR_FILENO, "hca-emu: cannot map the fabric's %d GiB of address space: %m. See `ulimit -v`.\n",
                HCA_ARENA_GIB);
        return err;
    }
    supervisor_word = hca_supervisor_word(process);
    observe_from_start();
    all_requests_have_stack = reply.is_traced;
    first_own_id = reply.first_id;
    return 0;
}

int join_fabric(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (embedder)
        return 0;
    pthread_once(&once, set_up_once);

    lock_critical(&lock);
    int err = process ? 0 : join();
    unlock_critical(&lock);
    return err ? fail(err) : 0;
}

int destroy_object(struct destroyed_reply *reply, object_id id)
{
    if (inherited(id))
        return 0;
    bool even_if_removed = getenv("RDMAV_ALLOW_DISASSOC_DESTROY");
    int err = ASK(destroy, reply, .target = id, .even_if_removed = even_if_removed);
    return err == EIO && even_if_removed ? 0 : err;
}

int destroy_and_free(void *object, object_id id)
{
    int err = destroy_object(NULL, id);
    if (!err)
        free(object);
    return err;
}

int destroy_and_quiesce(struct destroyed_reply *reply, object_id id)
{
    if (inherited(id))
        return 0;
    struct hca_actor *actor = actor_for(id); /* first, since without one this thread could not wait */
    int err = actor ? destroy_object(reply, id) : errno;
    if (!err)
        hca_quiesce(actor);
    return err;
}

void *create_object(size_t size, const struct request *request)
{
    void *object = calloc(1, size);
    if (object && call(request)) {
        free(object);
        return NULL;
    }
    return object;
}

/* Tell a normal exit from a kill: a killed process had no chance to acknowledge its events, which is no finding. */
__attribute__((destructor)) static void note_exit(void)
{
    if (thread_actor && !embedder)
        hca_note_exit(thread_actor);
}

/* ASan insists on being loaded first. The run's ASAN_OPTIONS say this too, but a test's script may replace them. */
__attribute__((no_sanitize_address)) const char *__asan_default_options(void)
{
    return "verify_asan_link_order=0";
}
