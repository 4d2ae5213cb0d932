/* For C code that runs in the supervisor's process, on a private fabric, through the shim (our libibverbs). */
#pragma once
#include "supervisor.h"
#include <stddef.h>

/* The space of the memory that such code registers. It can be unmapped at any time, so copies go through the kernel. */
#define HCA_INPROCESS_SPACE 2

/* What the supervisor gives to the shim's hca_shim_embed. Each function that returns an int returns 0 or an errno. */
struct hca_embedder {
    /* Overwrite a request and its descriptors with the reply. Other tasks may run meanwhile. */
    int (*answer)(char *text, size_t *length, int *fds, unsigned *fd_count);

    /* False once the object has gone with its context or its fabric. */
    bool (*exists)(uint64_t id);

    /* NULL if the object has gone, or if this thread is not the running task. */
    struct hca_actor *(*actor_for)(uint64_t id);

    /* After a poll that found nothing, other tasks run, and one of them may destroy the CQ. */
    int (*polled)(uint64_t cq, bool found);

    /* In place of exit or abort. It does not return to a task, and gives 0 to any other thread. */
    int (*end_task)(bool has_failed, const char *how);

    /* The supervisor keeps these current for the fabric that was last asked. */
    bool hooked; /* tell the supervisor before each data verb */
    bool traced; /* every request is to carry its caller's stack */
};
