"""Faults that fail or pause a verb or an allocation, and the hooks through which they see those."""

import errno as errnos
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ..core.fabric import CoreFabric
from ..errors import ExhaustedError, Postponed, Refusal
from ..host import Process, program_number
from ..verbs import Call
from .fault import Fault
from .names import ALLOCATIONS, COMPLETION, DATA_CALLS
from .options import choose, skip_and_times

if TYPE_CHECKING:
    from .plan import Faults

_ERRNOS = [name for name in dir(errnos) if name.startswith("E")]
_POLLS = ("poll_cq", "wait_cq")


def errno_from(what: str, error: int | str) -> int:
    if (number := str(error).removeprefix("-")).isdecimal() and int(number) in errnos.errorcode:
        return int(number)
    return int(getattr(errnos, choose(what, "errno", str(error).removeprefix("-"), _ERRNOS)))


class CallFault(Fault):
    """By itself it does nothing to the calls that it hits, as another fault's trigger."""

    def __init__(self, plan: "Faults", name: str, options: Mapping[str, Any], action: str = "") -> None:
        super().__init__(plan, action or name, options)
        self.name = name
        self._host = plan.host(options["host"]) if "host" in options else None
        self._owner = program_number(options["program"]) if "program" in options else 0
        self._skip, self._times = skip_and_times(options)

    def _begin(self) -> None:
        self.plan.calls.add(self)

    def _end(self) -> None:
        self.plan.calls.remove(self)

    def _concerns(self, call: Call) -> bool:
        process = call.process
        if self._host not in (None, process.host) or self.options.get("instance", process.instance) != process.instance:
            return False
        if self._owner:
            return self._owner == program_number(process.name)
        # In a live run a fault is meant for the programs' calls, and not for those that the kernel makes for MADs.
        return not (process.in_kernel and self.plan.engine.shared) or self.name == "alloc.pages"

    def hits(self, call: Call) -> bool:
        options = self.options
        if not self._concerns(call) or ("when" in options and not options["when"](call)):
            return False
        self._matched += 1
        if self._matched <= self._skip or (
            "chance" in options and self.plan.scheduler.random.random() >= options["chance"]
        ):
            return False
        if not self.is_chosen(f"{call.name} on {call.process.host}"):
            return False
        self._fired += 1
        if self.plan.trace.recorder and self.on_fire is None:
            self.plan.trace.recorder.fault(call.process.host, self)
        if self._fired == self._times:
            self.remove()
        if self.on_fire is not None:
            self.on_fire()
        return True


class Failure(CallFault):
    def __init__(self, plan: "Faults", name: str, errno: int, options: Mapping[str, Any]) -> None:
        super().__init__(plan, name, options, f"fail {name} {errnos.errorcode[errno]}")
        self._errno = errno
        self.refusal: Refusal | None = None  # the latest

    def refuse(self, call: Call) -> Refusal:
        kind = ExhaustedError if self._errno == errnos.ENOMEM else Refusal
        what = call.arguments["what"] if self.name in ALLOCATIONS else f"call {self.name}"
        self.refusal = kind(what, f"the fault `{self}` failed it", errno=self._errno)
        return self.refusal


class Pause(CallFault):
    def __init__(self, plan: "Faults", name: str, seconds: float, options: Mapping[str, Any]) -> None:
        super().__init__(plan, name, options, f"pause {name} {seconds}")
        self.seconds = seconds


class CallWatch:
    """Keeps hooks in place for just as long as a fault needs them."""

    def __init__(self, fabric: CoreFabric) -> None:
        self._fabric = fabric
        self._engine = fabric.engine
        self._hooks = fabric.hooks
        self._faults: dict[str, list[CallFault]] = {}
        self._listeners: list[Callable[[Call], object]] = []
        self._wanted: set[str] = set()  # by the listeners

    def add(self, fault: CallFault) -> None:
        self._faults.setdefault(fault.name, []).append(fault)
        self._update_hooks()

    def remove(self, fault: CallFault) -> None:
        self._faults[fault.name].remove(fault)
        if not self._faults[fault.name]:
            del self._faults[fault.name]
        self._update_hooks()

    def listen(self, hook: Callable[[Call], object], names: Iterable[str]) -> None:
        """Add a call hook that also sees the data verbs of programs, and the allocations, that are among `names`."""
        self._listeners.append(hook)
        self._hooks.calls.append(hook)
        self._wanted.update(names)
        self._update_hooks()

    def lose_interest(self, name: str) -> None:
        self._wanted.discard(name)
        self._update_hooks()

    def _update_hooks(self) -> None:
        engine, watching = self._engine, bool(self._faults)
        others = [hook for hook in self._hooks.calls if hook not in (self._pause, self._see)]
        # Pauses come first, so that other hooks see the call when it goes ahead. Failures come last, so that other
        # hooks see even a call that fails.
        self._hooks.calls[:] = [self._pause, *others, self._see] if watching else others
        names = self._wanted | self._faults.keys()
        self._hooks.before_allocation = None if names.isdisjoint(ALLOCATIONS) else self._see_allocation
        engine.intercept_data_calls(number for number, name in enumerate(DATA_CALLS) if name in names)

    def _pause(self, call: Call) -> None:
        engine = self._engine
        if engine.shared:
            if call.process.in_kernel or not self._hooks.may_postpone:
                return
            self._hooks.may_postpone = False
        elif self._fabric.scheduler.in_callback:
            return
        pauses = [fault for fault in self._faults.get(call.name, ()) if isinstance(fault, Pause)]
        if seconds := sum(pause.seconds for pause in pauses if pause.hits(call)):
            if engine.shared:
                raise Postponed(seconds)
            self._fabric.sleep(seconds)

    def _see(self, call: Call) -> None:
        if call.name in _POLLS and COMPLETION in self._faults:
            call.on_end.append(self._see_completion)
        seen: list[CallFault] = []
        # Triggers first, and again after each: a fault that begins at this call sees this call.
        while unseen := [fault for fault in self._faults.get(call.name, ()) if fault not in seen]:
            seen.append(fault := min(unseen, key=lambda fault: isinstance(fault, Failure)))
            if not isinstance(fault, Pause) and fault.hits(call) and isinstance(fault, Failure):
                raise fault.refuse(call)

    def _see_completion(self, poll: Call) -> None:
        if poll.result:
            call = Call(COMPLETION, poll.process, poll.target)
            self._pause(call)
            self._see(call)

    def _see_allocation(self, kind: str, process: Process, what: str, amount: int) -> None:
        call = Call(f"alloc.{kind}", process, process.host, lambda: {"what": what, "amount": amount})
        call.make(lambda: None, [*self._listeners, self._see])
