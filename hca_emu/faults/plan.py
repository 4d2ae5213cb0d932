"""A fabric's faults."""

import errno as errnos
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, Unpack

from .._engine.enums import Action, EventType, WCStatus
from ..core.fabric import CoreFabric
from ..core.host import KernelHost
from ..device import Device, Port
from ..errors import Refusal
from ..sim import Delay, check_delay, to_ns
from .async_events import Element, element_type, elements_of, force_event
from .calls import CallFault, CallWatch, Failure, Pause, errno_from
from .fault import Fault, OneShotFault, UnfiredFault
from .names import FALLIBLE_CALLS, OBSERVABLE_CALLS, call_named
from .options import CallMatch, HostName, Match, Start, check_options, choose
from .packets import Hold, PacketFault, tripwire
from .text import parse

F = TypeVar("F", bound=Fault)
T = TypeVar("T")
_WHAT = "add a fault"


class Faults:
    """The faults of a fabric: `fabric.faults`. Iterating gives them in the order in which they were added.

    Most methods add a fault and return it. Leaving the fabric's `with` block raises `UnfiredFault` if one has never
    fired. A bad value raises `Refusal`, and an unknown keyword `TypeError`.

    **When it begins.** A fault begins at once, or `at` a time in seconds, or just before one of these:
    `at_call=(verb, n)`, the nth call; `at_packet=n` or `at_byte=n`, the nth packet or byte of data; `at_mad`, a MAD
    such as `"cm.REP"`. With `optional` it need not fire. With `maybe` it happens only where the explorer chooses.

    **What it hits.** A fault on calls or packets hits all that match, unless it has `nth` (only that one), `after`
    (those after so many), `times` (at most so many), `chance`, `until` (a time) or `when` (a function of the call or
    the `Packet`).

    **What matches.** `host` and `program` select calls and packets. `instance` selects the calls of the nth process of
    a name. `src`, `dst`, `qp`, `kind`, `transport`, `mad` and `method` select packets.
    """

    def __init__(self, fabric: CoreFabric) -> None:
        self.engine = fabric.engine
        self.scheduler = fabric.scheduler
        self._fabric = fabric
        self.trace, self.nodes = fabric.trace, fabric.nodes
        self.rules: dict[int, PacketFault] = {}  # by the engine's rule id
        self._faults: list[Fault] = []
        self.calls = CallWatch(fabric)

    def __iter__(self) -> Iterator[Fault]:
        return iter(self._faults)

    def add(self, text: str) -> Fault:
        """Add a fault from a line of text, as `hca-emu run --fault` takes it: `"drop mad=cm.REP nth=1"`."""
        what = f"add the fault `{text}`"
        action, arguments, options = parse(text, (self.scheduler.now_ns - self.scheduler.started_ns) / 1e9)
        try:
            fault: Fault = getattr(self, action)(*arguments, **options)
        except TypeError as error:
            raise Refusal(what, str(error).partition(": ")[2]) from None
        except Refusal as refusal:
            raise Refusal(what, refusal.why, refusal.fix) from None
        fault.text = text
        return fault

    # Calls

    def fail(self, call: str, errno: int | str = errnos.ENOMEM, **options: Unpack[CallMatch]) -> Failure:
        """Refuse a call with `errno`, which is a number or a name such as `"EPERM"`.

        `call` is one of `FALLIBLE_CALLS`. A verb, such as `"reg_mr"`, is refused before it does anything. An
        allocation, such as `"alloc.mtt"`, makes its verb unwind from partway.
        """
        check_options(_WHAT, options, CallMatch)
        return self._add(Failure(self, call_named(_WHAT, call, FALLIBLE_CALLS), errno_from(_WHAT, errno), options))

    def pause(self, call: str, seconds: float, **options: Unpack[CallMatch]) -> Fault:
        """Keep the calling thread or task waiting for `seconds` just before a call, as if it were preempted there."""
        check_options(_WHAT, options, CallMatch)
        return self._add(Pause(self, call_named(_WHAT, call, OBSERVABLE_CALLS), to_ns(seconds) / 1e9, options))

    # Packets

    def drop(self, **options: Unpack[Match]) -> Fault:
        """Lose packets."""
        return self._on_packets("drop", options, action=Action.DROP)

    def delay(self, seconds: float, **options: Unpack[Match]) -> Fault:
        """Make packets arrive `seconds` late. Later ones may overtake them."""
        return self._on_packets(f"delay {seconds}", options, action=Action.DELAY, delay_ns=to_ns(seconds))

    def duplicate(self, lag: float = 0, **options: Unpack[Match]) -> Fault:
        """Make packets arrive twice. The copy comes `lag` seconds after the original."""
        return self._on_packets(f"duplicate {lag}", options, action=Action.DUPLICATE, delay_ns=to_ns(lag))

    def corrupt(self, *, undetected: bool = False, **options: Unpack[Match]) -> Fault:
        """Damage packets, so that the receiver's CRC check drops them.

        If `undetected`, they arrive with one bit flipped.
        """
        action = Action.FLIP_BIT if undetected else Action.CORRUPT
        return self._on_packets("corrupt undetected" if undetected else "corrupt", options, action=action)

    def hold(self, **options: Unpack[Match]) -> Hold:
        """Keep packets until the `Hold` that this returns releases or discards them."""
        check_options(_WHAT, options, Match)
        return self._add(Hold(self, options))

    def partition(
        self,
        one: "HostName | Sequence[HostName]",
        other: "HostName | Sequence[HostName]",
        *,
        one_way: bool = False,
        **options: Unpack[Match],
    ) -> Fault:
        """Drop everything between two hosts or groups of hosts, while their ports stay ACTIVE.

        With `one_way`, only packets from `one` to `other` are dropped.
        """
        sides = [list(side) if isinstance(side, list | tuple) else [side] for side in (one, other)]
        paths = [{"src": src, "dst": dst} for src in sides[0] for dst in sides[1]]
        if not paths:
            raise Refusal(_WHAT, "a side of the partition is empty", "name a host on each side")
        paths += [{"src": path["dst"], "dst": path["src"]} for path in paths if not one_way]
        name = "partition " + " ".join(",".join(map(str, side)) for side in sides) + (" one_way" if one_way else "")
        return self._on_packets(name, options, *paths, action=Action.DROP)

    def fail_send(self, status: WCStatus | str, **options: Unpack[Match]) -> Fault:
        """Complete a send-queue request with the error `status`, and break its QP as a real failure does."""
        return self._fail_request("fail_send", Action.FAIL_SEND, status, options)

    def fail_recv(self, status: WCStatus | str, **options: Unpack[Match]) -> Fault:
        """Complete the receive that a SEND takes with the error `status`, and break its QP as a real failure does."""
        return self._fail_request("fail_recv", Action.FAIL_RECV, status, options)

    def _fail_request(self, name: str, action: int, status: WCStatus | str, options: Mapping[str, Any]) -> Fault:
        errors = [known.name for known in WCStatus if known not in (WCStatus.SUCCESS, WCStatus.WR_FLUSH_ERR)]
        chosen = WCStatus[choose(_WHAT, "error status", str(status).upper().removeprefix("IBV_WC_"), errors)]
        # The kernel's own MADs are spared unless asked for.
        ordinary = {} if {"mad", "method", "transport"} & options.keys() else {"transport": "rc,uc,ud,xrc"}
        return self._on_packets(f"{name} {chosen}", options, ordinary, action=action, status=chosen)

    def _on_packets(
        self, name: str, options: Mapping[str, Any], *alternatives: Mapping[str, Any], **rule: Any
    ) -> Fault:
        check_options(_WHAT, options, Match)
        return self._add(PacketFault(self, name, options, *alternatives, **rule))

    # Things that happen once

    def flap(self, where: "HostName | Port", seconds: Delay | None = None, **options: Unpack[Start]) -> Fault:
        """Take a host's links, or one port's link, down for `seconds`, or for good."""
        if seconds is not None:
            check_delay(seconds)
        if isinstance(where, Port):
            ports = [self.own(_WHAT, where)]
        else:
            ports = [port for device in self.host(where).devices for port in device.ports.values()]
        links = [port.link for port in ports if port.link is not None]

        def restore() -> None:
            for link in links:
                if not link.is_dead:
                    link.up()

        def cut(fault: Fault) -> int:
            for link in links:
                link.down()
            if seconds is not None:
                self.scheduler.call_later(self.scheduler.pick(seconds, f"the flap of {where}"), restore)
            return len(links)

        return self._add_once(f"flap {where}" if seconds is None else f"flap {where} {seconds}", where, options, cut)

    def kill(self, where: "HostName | Device", *, remove: bool = False, **options: Unpack[Start]) -> Fault:
        """Give a device, or a host's first device, a fatal error. With `remove` it also disappears."""
        device = self.own(_WHAT, where) if isinstance(where, Device) else self.host(where).device

        def kill_device(fault: Fault) -> int:
            (device.remove if remove else device.fail)()
            return 1

        return self._add_once(f"kill {where} remove" if remove else f"kill {where}", where, options, kill_device)

    def event(self, event: EventType | str, where: "HostName | Element", **options: Unpack[Start]) -> Fault:
        """Raise an async event on an object, or on all of a host's that can have it. Error events break things."""
        kind = EventType[choose(_WHAT, "event", str(event).upper().removeprefix("IBV_EVENT_"), EventType.__members__)]
        if isinstance(where, Element) and not isinstance(self.own(_WHAT, where), element_type(kind)):
            raise Refusal(_WHAT, f"{where} cannot have the event {kind}", f"give a {element_type(kind).__name__}")

        def force(fault: Fault) -> int:
            found = (
                [where] if isinstance(where, Element) else elements_of(self.host(where), kind, options.get("program"))
            )
            rule_id = self.number_rule(fault)
            return sum(force_event(kind, element, rule_id) for element in found)

        return self._add_once(f"event {kind} {where}", where, options, force)

    def _add_once(self, name: str, where: Any, options: Mapping[str, Any], happen: Callable[[Fault], int]) -> Fault:
        """Its trigger counts the calls and packets of the host where it happens."""
        check_options(_WHAT, options, Start)
        if isinstance(where, Element):
            node = where.node if isinstance(where, Port) else where if isinstance(where, Device) else where.device
            where = node.host if isinstance(node, Device) else None
        return self._add(OneShotFault(self, name, options, happen), {} if where is None else {"host": self.host(where)})

    # The plan as a whole

    def _add(self, fault: F, scope: Mapping[str, Any] | None = None) -> F:
        if fault.options.get("maybe") and not self.engine.virtual_time:
            raise Refusal(_WHAT, "only the explorer, in virtual time, can choose it", "use chance in place of maybe")
        options = {**(scope or {}), **fault.options}
        if "at_call" in options:
            call, nth = (options["at_call"], 1) if isinstance(options["at_call"], str) else options["at_call"]
            counted = {name: options[name] for name in ("host", "program", "instance") if name in options}
            check_options(_WHAT, counted | {"nth": nth}, CallMatch)
            fault.trigger = CallFault(self, call_named(_WHAT, call), counted | {"nth": nth})
        elif options.keys() & {"at_byte", "at_packet", "at_mad"}:
            fault.trigger = tripwire(self, options)
        self._faults.append(fault)
        fault.id = len(self._faults)
        fault.schedule()
        return fault

    def numbered(self, number: int) -> Fault:
        """Return the fault whose `id` is `number`. They count from 1."""
        if not 0 < number <= len(self._faults):
            raise Refusal(f"find fault {number}", f"there are {len(self._faults)}, numbered from 1")
        return self._faults[number - 1]

    def complaints(self) -> list[str]:
        """Return a line of text for each fault that should have fired and has not."""
        return [complaint for fault in self._faults if (complaint := fault.complaint())]

    def check(self) -> None:
        """Raise `UnfiredFault` if a fault that should have fired has not."""
        if complaints := self.complaints():
            raise UnfiredFault("\n".join(complaints))

    def excuse(self, fault: Fault) -> None:
        """Make a fault `optional`, so that it need not fire."""
        fault.options = {**fault.options, "optional": True}

    def clear(self) -> None:
        """Remove every fault."""
        for fault in self._faults:
            fault.remove()

    def freeze(self) -> None:
        """The fabric is closing: keep the counts.

        :meta private:
        """
        for fault in self.rules.values():
            fault.withdraw_rules()

    # For the faults themselves

    def host(self, host: Any) -> KernelHost:
        """:meta private:"""
        hosts = self._fabric.hosts
        if isinstance(host, str):
            return hosts[host] if host in hosts else hosts[choose(_WHAT, "host", host, hosts)]
        if getattr(host, "fabric", None) is not self._fabric:
            raise Refusal(_WHAT, f"{host!r} is not a host of this fabric")
        return hosts[host.name]

    def own(self, what: str, thing: T) -> T:
        """:meta private:"""
        if getattr(thing.node if isinstance(thing, Port) else thing, "engine", None) is not self.engine:
            raise Refusal(what, f"{thing!r} is not part of this fabric")
        return thing

    def number_rule(self, fault: Fault) -> int:
        """:meta private:"""
        self.engine.rule_names.append(fault)
        return len(self.engine.rule_names) - 1
