/* Preloaded, this has UCX install its memory hooks, as its registration cache does. */
#include <stdlib.h>

#define UCM_EVENT_VM_UNMAPPED (1 << 17)

signed char ucm_set_event_handler(int events, int priority, void (*callback)(void), void *argument);

static void ignore(void)
{
}

static __attribute__((constructor)) void install(void)
{
    if (ucm_set_event_handler(UCM_EVENT_VM_UNMAPPED, 0, ignore, NULL))
        abort();
}
