/* Programs that load libibverbs themselves, as NCCL and several language bindings do, get this library instead. */
#include <dlfcn.h>
#include <stdbool.h>
#include <string.h>

#include "next.h"

static bool names_libibverbs(const char *path)
{
    static const char stem[] = "libibverbs.so";
    const char *name = basename(path);
    return !strncmp(name, stem, strlen(stem)) && (name[strlen(stem)] == '\0' || name[strlen(stem)] == '.');
}

static __attribute__((noinline)) const char *own_path(void)
{
    Dl_info self;
    dladdr(names_libibverbs, &self);
    return self.dli_fname;
}

void *dlopen(const char *path, int flags)
{
    if (path && names_libibverbs(path))
        path = own_path();
    /* This must be a tail call: the loader finds the caller's search path and $ORIGIN by the return address. */
    return NEXT(dlopen)(path, flags);
}
