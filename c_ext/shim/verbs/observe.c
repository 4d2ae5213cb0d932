/* Data verbs bypass the supervisor, except while a fault or a search watches them. */
#include "shim.h"

static const bool always = true, never = false;

/* Each points at `always` until the process has counted enough of that call, and then at the supervisor's flag. */
const bool *_Atomic observed_calls[HCA_DATA_CALLS];

void observe_from_start(void)
{
    for (unsigned call = 0; call < HCA_DATA_CALLS; call++)
        observed_calls[call] = &always;
}

/* Nothing is counted here. Waiting for an event is a request anyway, and no task may cut in as a poll ends. */
void observe_in_process(void)
{
    for (unsigned call = 0; call < HCA_DATA_CALLS; call++)
        observed_calls[call] =
            call == HCA_CALL_GET_CQ_EVENT || call == HCA_CALL_COMPLETION ? &never : &embedder->hooked;
}

NOINLINE int announce_call(struct hca_actor *actor, enum hca_data_call call, object_id target)
{
    struct message reply;
    bool watched = embedder || hca_data_calls_watched(actor)[call];
    return watched ? ask(&reply, "data_call kind=%d target=" ID, call, target) : 0;
}

void count_call(struct hca_actor *actor, enum hca_data_call call)
{
    if (!embedder && !hca_count_data_call(actor, call))
        observed_calls[call] = &hca_data_calls_watched(actor)[call];
}
