/* Calling the libc function that one of ours interposes. */
#pragma once
#include <stddef.h>

struct next {
    const char *name;
    void *_Atomic function;
};

__attribute__((visibility("hidden"))) void *find_next(struct next *next);

/* The next definition of `name` in the search order, as dlsym(RTLD_NEXT) finds it. */
#define NEXT(name)                                                                                                     \
    ({                                                                                                                 \
        static struct next next __attribute__((section("hca_next"), used)) = { #name, NULL };                          \
        (__typeof__(name) *)(next.function ?: find_next(&next));                                                       \
    })
