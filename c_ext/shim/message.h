/*
 * Requests to the driver, which is Python, and its replies.
 *
 * Both are one line of space-separated `name=integer` fields, then a free-form body. A request begins with its verb.
 * A reply has the field `errno` if the verb was refused. Either may carry descriptors.
 *
 * In a checked run, `@`, the caller's stack and a zero byte go before a request. A reply with `pause_ns` tells the
 * thread to sleep and then send its request again, with `+` before all of it.
 */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

#define MESSAGE_MAX_FDS 2

struct message {
    size_t length;
    unsigned fd_count;
    int fds[MESSAGE_MAX_FDS];
    char text[4096];
};

/* For a function with a message of its own, which would otherwise take its caller's stack even when not needed. */
#define NOINLINE __attribute__((noinline))

#define PRINTF_LIKE __attribute__((format(printf, 2, 3)))

void message_begin(struct message *request, const char *format, ...) PRINTF_LIKE;
void message_add(struct message *request, const char *format, ...) PRINTF_LIKE;
void message_add_gid(struct message *request, const char *name, const uint8_t gid[16]);
void message_add_fd(struct message *request, int fd);

/* Requests that findings may point at always carry their caller's stack. For a trace, all do. */
extern bool locates_all_requests;
bool is_traced_in_process(void);

/* Send a request and overwrite it with the reply. Returns 0 or an errno, which it also stores in errno. */
int call(struct message *message);

/* message_begin, then call. */
int ask(struct message *reply, const char *format, ...) PRINTF_LIKE;

/* A field that the reply lacks reads as zero. */
uint64_t reply_field(const struct message *reply, const char *name);
void reply_gid(const struct message *reply, const char *name, uint8_t gid[16]);
const char *reply_body(const struct message *reply);

/* Fill a struct's member from the field of the same name. */
#define TAKE(reply, target, member) ((target)->member = reply_field(reply, #member))

/* Carries a message to the driver and the reply back. Nothing else knows how. Returns 0 or an errno. */
int exchange(struct message *message);

/* The same over a connection of its own, which takes no lock and leaves no descriptor behind. */
int exchange_once(struct message *message);

#pragma GCC visibility pop
