"""Faults that fail a verb or an allocation."""

import errno as errnos
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..errors import Refusal
from ..verbs import Call
from .fault import Fault
from .options import choose, skip_and_times

if TYPE_CHECKING:
    from .plan import Faults

CREATING_VERBS = (
    "open_device",
    "alloc_pd",
    "alloc_parent_domain",
    "create_comp_channel",
    "create_cq",
    "create_qp",
    "create_srq",
    "create_ah",
    "reg_mr",
    "alloc_mr",
    "alloc_fmr",
    "alloc_mw",
    "alloc_dm",
    "open_xrcd",
    "open_qp",
    "attach_mcast",
)
OTHER_VERBS = ("modify_qp", "query_qp", "query_port", "query_device", "resize_cq", "rereg_mr", "modify_srq")
DATA_VERBS = ("post_send", "post_recv", "post_srq_recv", "req_notify_cq")
FALLIBLE_CALLS = (*CREATING_VERBS, *OTHER_VERBS, *DATA_VERBS)

_ERRNOS = [name for name in dir(errnos) if name.startswith("E")]


def errno_from(what: str, error: int | str) -> int:
    if isinstance(error, int) and error in errnos.errorcode:
        return error
    return int(getattr(errnos, choose(what, "errno", error, _ERRNOS)))


class CallFault(Fault):
    """With no errno, it is another fault's trigger."""

    def __init__(self, plan: "Faults", name: str, errno: int, options: Mapping[str, Any]) -> None:
        self.name = choose("add a fault", "call", name.removeprefix("ibv_"), FALLIBLE_CALLS)
        super().__init__(plan, f"fail {self.name} {errnos.errorcode.get(errno)}", options)
        self._errno = errno
        self._host = plan.host(options["host"]) if "host" in options else None
        self._skip, self._times = skip_and_times(options)

    def _begin(self) -> None:
        self.plan.watch(self)

    def _end(self) -> None:
        self.plan.unwatch(self)

    def see(self, call: Call) -> None:
        options, process = self.options, call.process
        if self._host not in (None, process.host) or options.get("program", process.name) != process.name:
            return
        if "when" in options and not options["when"](call):
            return
        self._matched += 1
        if self._matched <= self._skip or (
            "chance" in options and self.plan.scheduler.random.random() >= options["chance"]
        ):
            return
        self._fired += 1
        if self._fired == self._times:
            self.remove()
        if self.on_fire is not None:
            self.on_fire()
        else:
            raise Refusal(f"call {self.name}", f"the fault `{self}` failed it", errno=self._errno)
