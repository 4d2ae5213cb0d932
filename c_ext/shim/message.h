/* Sending the requests of hca/schema.h to the supervisor. */
#pragma once
#include <hca/schema.h>
#include <stddef.h>

#pragma GCC visibility push(hidden)
#pragma GCC diagnostic error "-Woverride-init" /* so that REQUEST's count of fields cannot include one twice */

#define NOINLINE __attribute__((noinline))

struct request {
    const char *name;
    unsigned flags;
    const void *fields; /* a struct NAME_request */
    size_t size;        /* of its fields in the message */
    void *reply;
    size_t reply_size;
};

/*
 * REQUEST(name, &reply, .field = value, ...), with NULL for a reply that is not wanted. It does not compile if a field
 * is unknown, missing or repeated, or if the reply is of another type.
 */
#define REQUEST(name, reply, ...)                                                                                      \
    (&(const struct request){                                                                                          \
        #name, hca_##name##_flags, &(const struct name##_request){ __VA_ARGS__ }, sizeof(struct {                      \
            struct hca_##name##_request fields;                                                                        \
            _Static_assert(HCA_COUNT(, ##__VA_ARGS__) == FIELD_COUNT(name), "give every field of " #name);             \
        }),                                                                                                            \
        _Generic(reply, reply_to_##name *: reply, void *: NULL), sizeof(reply_to_##name) })
#define FIELD_COUNT(name)                                                                                              \
    (hca_##name##_fields + __builtin_popcount(hca_##name##_flags & (HCA_WITH_FD | HCA_WITH_HOST | HCA_WITH_BODY)))

/* Returns 0 or an errno, which it also stores in errno. The reply's `fds` are -1 where none came. */
int call(const struct request *request);
#define ASK(...) call(REQUEST(__VA_ARGS__))

/* Requests that findings may point at always carry their caller's stack. For a trace, all do. */
extern bool all_requests_have_stack;

/* A request as it is sent, which is then overwritten with its reply. */
struct message {
    size_t length;
    unsigned fd_count;
    int fds[HCA_MAX_MESSAGE_FDS];
    char text[HCA_MAX_MESSAGE_BYTES];
};

/* As call, for a caller that has no stack to spare for the message. */
int call_using(struct message *message, const struct request *request, bool with_stack);

/* Carries a message to the supervisor and the reply back. Nothing else knows how. Returns 0 or an errno. */
int exchange(struct message *message);

/* The same over a connection of its own, which takes no lock and leaves no descriptor behind. */
int exchange_once(struct message *message);

#pragma GCC visibility pop
