/* The shim inside the supervisor's process: a request is a function call, and blocking runs the other tasks. */
#include <dlfcn.h>

#include "shim.h"

const struct hca_embedder *_Atomic embedder;

static int answer_nothing(char *text, size_t *length, int *fds, unsigned *fd_count)
{
    (void)text, (void)length, (void)fds, (void)fd_count;
    return EIO;
}

static bool hold_nothing(object_id id)
{
    (void)id;
    return false;
}

static struct hca_actor *no_actor(object_id id)
{
    (void)id;
    return NULL;
}

static int no_task(bool has_failed, const char *how)
{
    (void)has_failed, (void)how;
    return 0;
}

/* NULL says that the interpreter is ending. Objects may still be destroyed after that. */
void hca_shim_embed(const struct hca_embedder *supervisor)
{
    static const struct hca_embedder finalized = {
        answer_nothing, hold_nothing, no_actor, NULL, no_task, false, false
    };
    embedder = supervisor ?: &finalized;
    observe_in_process();
}

int exchange_in_process(struct message *message)
{
    catch_exits();
    int err = embedder->answer(message->text, &message->length, message->fds, &message->fd_count);
    message->text[err ? 0 : message->length] = '\0';
    return err;
}

int yield_task(const char *awaited)
{
    return ASK(yield_task, NULL, .body = awaited);
}

void lock_yielding(pthread_mutex_t *mutex)
{
    while (pthread_mutex_trylock(mutex) && !yield_task("another task to finish with a queue that they share"))
        ;
}

bool refuse_rdma_cm(const void *caller)
{
    Dl_info library;
    return dladdr(caller, &library) && strstr(library.dli_fname, "librdmacm") && ASK(use_rdma_cm, NULL);
}
