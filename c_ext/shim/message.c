#include "message.h"

#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "stack.h"

bool locates_all_requests;

static void append(struct message *request, const char *format, va_list arguments)
{
    size_t room = sizeof request->text - request->length;
    size_t wanted = vsnprintf(request->text + request->length, room, format, arguments);
    request->length += wanted < room ? wanted : room - 1;
}

static void begin(struct message *request, const char *format, va_list arguments)
{
    request->length = request->fd_count = 0;
    append(request, format, arguments);
}

void message_begin(struct message *request, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    begin(request, format, arguments);
    va_end(arguments);
}

void message_add(struct message *request, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    append(request, format, arguments);
    va_end(arguments);
}

void message_add_gid(struct message *request, const char *name, const uint8_t gid[16])
{
    message_add(request, " %s=0x", name);
    for (int i = 0; i < 16; i++)
        message_add(request, "%02x", gid[i]);
}

void message_add_fd(struct message *request, int fd)
{
    request->fds[request->fd_count++] = fd;
}

/* The request moves out of the way and back, so that a small stack need not hold a second buffer. */
static void prepend_stack(struct message *request)
{
    size_t room = sizeof request->text - request->length;
    if (room <= sizeof "+@")
        return;
    char *text = request->text;
    memmove(text + room, text, request->length);
    text[0] = '@';
    size_t length = 1 + describe_stack(text + 1, room - sizeof "+@", false);
    text[length++] = '\0';
    memmove(text + length, text + room, request->length);
    request->length += length;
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

static bool is_located(const struct message *request)
{
    static const char *const audited[] = { "modify_qp ", "create_cq ",  "create_qp ",      "create_srq ",
                                           "create_ah ", "query_port ", "destroy target=", "awaiting_acks " };
    bool is_wanted = locates_all_requests || is_traced_in_process() || getenv(EXIT_MONITOR_VARIABLE);
    for (size_t i = 0; i < sizeof audited / sizeof *audited && !is_wanted; i++)
        is_wanted = !strncmp(request->text, audited[i], strlen(audited[i]));
    return is_wanted;
}

/* Sleeping here, and not in the driver, lets the process's other threads go on. */
static NOINLINE int exchange_with_pause(struct message *message)
{
    size_t head = offsetof(struct message, text), length = message->length;
    char request[head + length];
    memcpy(request, message, sizeof request);
    int err = exchange(message);
    uint64_t pause_ns = err ? 0 : reply_field(message, "pause_ns");
    if (!pause_ns)
        return err;
    sleep_for(pause_ns);
    memcpy(message, request, head);
    message->text[0] = '+';
    memcpy(message->text + 1, request + head, length);
    message->length++;
    return exchange(message);
}

int call(struct message *message)
{
    if (is_located(message))
        prepend_stack(message);
    int err = exchange_with_pause(message);
    if (!err)
        err = reply_field(message, "errno");
    if (err)
        errno = err;
    return err;
}

int ask(struct message *reply, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    begin(reply, format, arguments);
    va_end(arguments);
    return call(reply);
}

static const char *find_value(const struct message *reply, const char *name)
{
    size_t length = strlen(name);
    for (const char *field = reply->text; *field && *field != '\n';) {
        if (!strncmp(field, name, length) && field[length] == '=')
            return field + length + 1;
        field += strcspn(field, " \n");
        field += *field == ' ';
    }
    return NULL;
}

uint64_t reply_field(const struct message *reply, const char *name)
{
    const char *value = find_value(reply, name);
    return value ? strtoull(value, NULL, 0) : 0;
}

void reply_gid(const struct message *reply, const char *name, uint8_t gid[16])
{
    const char *value = find_value(reply, name);
    memset(gid, 0, 16);
    for (int i = 0; value && i < 16; i++)
        sscanf(value + strlen("0x") + 2 * i, "%2hhx", &gid[i]);
}

const char *reply_body(const struct message *reply)
{
    const char *end_of_fields = strchr(reply->text, '\n');
    return end_of_fields ? end_of_fields + 1 : "";
}
