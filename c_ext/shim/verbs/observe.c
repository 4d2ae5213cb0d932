/*
 * Data verbs normally bypass the supervisor. While a fault is set to fire on one, or a schedule search is running, each
 * call is announced to it first. The first calls of each verb are also counted, so that it can wait for one.
 */
#include "shim.h"

static const bool always = true, never = false;

/* Each points at `always` while that verb is still being counted, and afterwards at the supervisor's flag for it. */
const bool *_Atomic observed_calls[HCA_DATA_CALLS];

void observe_from_start(void)
{
    for (unsigned call = 0; call < HCA_DATA_CALLS; call++)
        observed_calls[call] = &always;
}

/*
 * Nothing is counted in-process. ibv_get_cq_event makes a request anyway, and tasks must not switch as a poll returns.
 */
void observe_in_process(void)
{
    for (unsigned call = 0; call < HCA_DATA_CALLS; call++)
        observed_calls[call] =
            call == HCA_CALL_GET_CQ_EVENT || call == HCA_CALL_COMPLETION ? &never : &embedder->hooked;
}

NOINLINE int announce_call(struct hca_actor *actor, enum hca_data_call kind, object_id target)
{
    bool intercepted = embedder || hca_data_calls_intercepted(actor)[kind];
    return intercepted ? ASK(data_call, NULL, .kind = kind, .target = target) : 0;
}

void count_call(struct hca_actor *actor, enum hca_data_call call)
{
    if (!embedder && !hca_count_data_call(actor, call))
        observed_calls[call] = &hca_data_calls_intercepted(actor)[call];
}
