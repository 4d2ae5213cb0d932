"""The calls that a fault, a sweep or a wait can name."""

from collections.abc import Iterable

from .._engine.enums import c_names
from .options import choose

CREATING_VERBS = (
    *("open_device", "alloc_pd", "alloc_parent_domain", "create_comp_channel", "create_cq", "create_qp", "create_srq"),
    *("create_ah", "reg_mr", "alloc_mr", "alloc_fmr", "alloc_mw", "alloc_dm", "open_xrcd", "open_qp", "attach_mcast"),
)
RDMA_CM_CALLS = (
    *("rdma_create_event_channel", "rdma_create_id", "rdma_bind_addr", "rdma_resolve_addr", "rdma_resolve_route"),
    *("rdma_listen", "rdma_connect", "rdma_accept", "rdma_join_multicast"),
)
POSTS = ("post_send", "post_recv", "post_srq_recv")
CLOSING_VERBS = (
    *("dealloc_pd", "destroy_comp_channel", "destroy_cq", "destroy_qp", "destroy_srq", "destroy_ah", "dereg_mr"),
    *("dealloc_mw", "free_dm", "close_xrcd"),
)
_OTHER_VERBS = (
    *("modify_qp", "query_qp", "query_port", "query_device", "query_gid", "query_pkey", "resize_cq", "rereg_mr"),
    *("modify_srq", "req_notify_cq", "poll_cq", "get_cq_event", "rdma_reject", "rdma_disconnect", "rdma_get_cm_event"),
)
# What a verb takes once it is under way: from a device's pools, then locked memory, then the host's pages.
ALLOCATIONS = tuple(
    f"alloc.{kind}" for kind in ("qp", "cq", "pd", "srq", "xrcd", "ah", "mw", "dm", "mpt", "mtt", "pinned", "pages")
)
FALLIBLE_CALLS = (*CREATING_VERBS, *RDMA_CM_CALLS, *POSTS, *_OTHER_VERBS, *CLOSING_VERBS, *ALLOCATIONS)

COMPLETION = "completion"  # the end of a poll that has found something
CALLS = (
    *FALLIBLE_CALLS,
    COMPLETION,
    "get_async_event",
    "close_device",
    "rdma_destroy_id",
    "rdma_destroy_event_channel",
)
OBSERVABLE_CALLS = tuple(name for name in CALLS if name not in ALLOCATIONS)

# Those that a program makes without the supervisor, in the order of their numbers in the engine.
DATA_CALLS = tuple(name.lower() for name in c_names("hca_data_call", "HCA_CALL_").values() if name != "HCA_DATA_CALLS")


def call_named(what: str, name: str, known: tuple[str, ...] = CALLS) -> str:
    return choose(what, "call", str(name).strip().lower().removeprefix("ibv_"), known)


def swept_calls(also: Iterable[str]) -> set[str]:
    """Those that a sweep fails. `also` has more names, or groups, and each may be several with commas between."""
    groups = {"posts": POSTS, "allocations": ALLOCATIONS}
    names = {*CREATING_VERBS, *RDMA_CM_CALLS}
    for given in ",".join([also] if isinstance(also, str) else also).replace(",", " ").split():
        name = call_named("sweep", given, (*FALLIBLE_CALLS, *groups))
        names.update(groups.get(name, [name]))
    return names
