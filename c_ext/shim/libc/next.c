#include "next.h"

#include <dlfcn.h>

extern __attribute__((visibility("hidden"))) struct next __start_hca_next[], __stop_hca_next[];

void *find_next(struct next *next)
{
    next->function = dlsym(RTLD_NEXT, next->name);
    if (!next->function)
        dlerror(); /* an older libc lacks it, and so has no program that calls it */
    return next->function;
}

/* Later, a call may come from a signal handler, or while another thread holds the loader's lock. */
static __attribute__((constructor)) void find_all(void)
{
    for (struct next *next = __start_hca_next; next < __stop_hca_next; next++)
        find_next(next);
}
