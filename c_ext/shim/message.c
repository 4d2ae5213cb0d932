#include <stdio.h>
#include <time.h>

#include "shim.h"
#include "stack.h"

bool all_requests_have_stack;

/* What does not fit is cut off. */
static void append_string(struct message *message, const char *string)
{
    size_t room = sizeof message->text - message->length, length = strnlen(string, room);
    memcpy(message->text + message->length, string, length);
    message->length += length;
    if (length < room)
        message->text[message->length++] = '\0';
}

static void encode(struct message *message, const struct request *request, bool is_resumed, bool with_stack)
{
    const struct control_request *attached = request->fields; /* It has no fields, so every request begins like it. */
    message->fds[0] = attached->fd;
    message->fd_count = request->flags & HCA_WITH_FD && attached->fd != -1;
    message->text[0] = is_resumed;
    message->length = 1;
    append_string(message, request->name);
    memcpy(message->text + message->length, attached + 1, request->size);
    message->length += request->size;
    append_string(message, attached->host ?: "");
    append_string(message, attached->body ?: "");
    if (with_stack && message->length < sizeof message->text)
        message->length +=
            describe_stack(message->text + message->length, sizeof message->text - message->length, false);
}

static void decode(const struct message *message, const struct request *request)
{
    struct empty_reply *reply = request->reply; /* likewise */
    for (unsigned i = 0; i < HCA_MAX_MESSAGE_FDS; i++)
        reply->fds[i] = i < message->fd_count ? message->fds[i] : -1;
    memcpy(reply + 1, message->text + sizeof(int64_t), request->reply_size - sizeof *reply);
}

static void sleep_for(uint64_t ns)
{
    int cancel_state;
    struct timespec left = { ns / 1000000000, ns % 1000000000 };
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    while (nanosleep(&left, &left) && errno == EINTR)
        ;
    pthread_setcancelstate(cancel_state, NULL);
}

/* Returns the status with which the reply begins. */
static int64_t send_once(struct message *message, const struct request *request)
{
    bool is_own = request->flags & HCA_OWN_CONNECTION;
    int err = is_own ? exchange_once(message) : exchange(message);
    if (err)
        return is_own && err != EMFILE ? -ENOENT : -err;
    int64_t status;
    memcpy(&status, message->text, sizeof status);
    if (status == -ENODEV && request->flags & HCA_PRINT_ENODEV)
        dprintf(STDERR_FILENO, "hca-emu: %s\n", message->text + sizeof status);
    return status;
}

int call_using(struct message *message, const struct request *request, bool with_stack)
{
    int64_t status = 0;
    do {
        if (status) /* Sleeping here, and not in the supervisor, lets the process's other threads go on. */
            sleep_for(status);
        encode(message, request, status, with_stack);
    } while ((status = send_once(message, request)) > 0);
    if (status)
        return errno = -status;
    if (request->reply)
        decode(message, request);
    return 0;
}

/* Inlined, its message would take the caller's stack even on paths that send nothing. */
NOINLINE int call(const struct request *request)
{
    struct message message;
    bool is_wanted = request->flags & HCA_WITH_STACK || all_requests_have_stack || (embedder && embedder->traced) ||
                     getenv(EXIT_MONITOR_VARIABLE);
    return call_using(&message, request, is_wanted && !(request->flags & HCA_OWN_CONNECTION));
}
