"""Faults that act on packets. Each compiles to rules in the engine."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from .._engine.enums import PACKET_NAMES, QPType
from .._engine.raw import ffi, lib
from ..core.host import KernelHost, host_of
from ..device import Device
from ..device.node import require_room
from ..errors import Refusal
from ..host import program_number
from ..sim import Condition
from .fault import Fault
from .options import MOST, choose, skip_and_times

if TYPE_CHECKING:
    from ..core.mad import Mad
    from .plan import Faults

_KINDS = {name.lower(): 1 << number for number, name in PACKET_NAMES.items()}
_KINDS["data"] = _KINDS["send"] | _KINDS["write"] | _KINDS["read_response"]
_KINDS["atomic"] = _KINDS["compare_swap"] | _KINDS["fetch_add"] | _KINDS["atomic_write"]
_TRANSPORTS = {kind.name.lower(): 1 << kind for kind in (QPType.RC, QPType.UC, QPType.UD, QPType.SMI, QPType.GSI)}
_TRANSPORTS["xrc"] = 1 << QPType.XRC_SEND | 1 << QPType.XRC_RECV


class Packet(NamedTuple):
    """A packet, as a fault's `when` function is given it and as a `Hold` lists it. `payload` is a copy."""

    kind: str
    transport: QPType
    src: KernelHost
    slid: int
    dlid: int
    src_qp: int
    dest_qp: int
    psn: int
    first: bool
    last: bool
    payload: bytes

    @property
    def mad(self) -> "Mad":
        """The payload, read as a management datagram."""
        from ..core.mad import Mad

        return Mad.unpack(self.payload)


def _bits(what: str, noun: str, names: str, table: dict[str, int]) -> int:
    bits = 0
    for name in filter(None, str(names).split(",")):
        bits |= table[choose(what, noun, name, table)]
    return bits


def _matches(plan: "Faults", what: str, options: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Initialisers of struct hca_match: one for each device of each host that is named, and for each MAD class."""
    ends = {
        field: [device.ref for device in plan.host(options[name]).devices] if name in options else [0]
        for field, name in (("source", "src"), ("destination", "dst"), ("either", "host"))
    }
    qp = options.get("qp", 0)
    if not isinstance(qp, int):
        ends["either"], qp = [plan.own(what, qp).device.ref], qp.qp_num
    common = {
        "program": program_number(options["program"]) if "program" in options else 0,
        "qp_number": qp,
        "kinds": _bits(what, "kind of packet", options.get("kind", ""), _KINDS),
        "transports": _bits(what, "transport", options.get("transport", ""), _TRANSPORTS),
    }
    mad = options.get("mad", "method" in options)
    header = range(lib.HCA_MAD_HEADER_SIZE)
    patterns: Iterable[dict[int, int]] = [{}]
    if mad:
        from .mads import header_patterns

        patterns = header_patterns(what, mad, options.get("method"))
    for pattern in patterns:
        bits = {
            "mad_mask": [0xFF if at in pattern else 0 for at in header],
            "mad_bits": [pattern.get(at, 0) for at in header],
        }
        for refs in itertools.product(*ends.values()):
            yield common | bits | dict(zip(ends, refs, strict=True), is_mad=bool(mad))


class PacketFault(Fault):
    def __init__(
        self, plan: "Faults", name: str, options: Mapping[str, Any], *alternatives: Mapping[str, Any], **rule: Any
    ) -> None:
        """`rule` has fields of struct hca_rule. Each alternative adds to the options, and a packet may match any."""
        super().__init__(plan, name, options)
        what = f"add the fault `{self}`"
        if "when" in options and not plan.engine.virtual_time:
            raise Refusal(what, "a predicate on packets needs virtual time", "use the other keywords")
        matches = [match for more in alternatives or [{}] for match in _matches(plan, what, {**options, **more})]
        skip, times = skip_and_times(options)
        self._times = times
        asks = "when" in options or bool(options.get("maybe"))
        common = {"asks": asks, "skip": skip, "times": times, "chance": options.get("chance", 1), **rule}
        try:
            self._structs = [ffi.new("struct hca_rule *", common | {"match": match}) for match in matches]
        except OverflowError as error:
            raise Refusal(what, f"a number is out of range ({error})") from None
        self._refs: list[int] = []

    @property
    def fired(self) -> int:
        return self._fired + sum(lib.hca_rule_fired(self.plan.engine.actor, ref) for ref in self._refs[:1])

    @property
    def matched(self) -> int:
        return self._matched + sum(lib.hca_rule_matched(self.plan.engine.actor, ref) for ref in self._refs[:1])

    def complaint(self) -> str | None:
        """Excuse a fault with a `chance` that had packets to hit: a lossy link may happen to lose nothing.

        :meta private:
        """
        had_its_chance = self.options.get("chance", 1) < 1 and self.matched > skip_and_times(self.options)[0]
        return None if had_its_chance else super().complaint()

    def _begin(self) -> None:
        for struct in self._structs:
            struct.id = self.plan.number_rule(self)
            self.plan.rules[struct.id] = self
            struct.counts_with = self._refs[0] if self._refs else 0
            self._refs.append(require_room(lib.hca_rule_add(self.plan.engine.actor, struct), "add a fault"))

    def _end(self) -> None:
        self.withdraw_rules()

    def withdraw_rules(self) -> None:
        """Take its rules out of the engine, and keep their counts.

        :meta private:
        """
        self._fired, self._matched = self.fired, self.matched
        while self._refs:
            lib.hca_rule_remove(self.plan.engine.actor, self._refs.pop())

    def _describe(self, held: int) -> Packet:
        engine, headers = self.plan.engine, ffi.new("struct hca_packet_record *")
        payload = bytes(ffi.buffer(lib.hca_held_describe(engine.actor, held, headers), headers.length))
        device = self.plan.nodes[headers.source]
        assert isinstance(device, Device)
        sender = PACKET_NAMES[headers.kind].lower(), QPType(headers.transport), host_of(device)
        address = headers.slid, headers.av.dlid, headers.src_qp, headers.dest_qp
        return Packet(*sender, *address, headers.psn, headers.first, headers.last, payload)

    def _agrees(self, packet: Packet) -> bool:
        if "when" in self.options and not self.options["when"](packet):
            return False
        if not self.options.get("maybe"):
            return True
        noun = packet.mad if self.options.get("mad") else packet.kind.upper()
        return self.fired < self._times and self.is_chosen(f"the {noun} from {packet.src}")

    def take_report(self, report: Any) -> None:
        """Deal with a packet that one of its rules has stopped.

        :meta private:
        """
        self._take(report.kind, report.cookie, report.object)

    def _take(self, kind: int, rule_id: int, held: int) -> None:
        agreed = False
        try:
            if kind == lib.HCA_REPORT_ASKED:
                agreed = self.active and self._agrees(self._describe(held))
            elif kind == lib.HCA_REPORT_TRIPPED and self.active and self.on_fire is not None:
                self.on_fire()
        finally:
            if kind == lib.HCA_REPORT_TRIPPED:
                self.remove()  # last, since a live sender waits until the rule is removed
            if held:
                lib.hca_held_resume(self.plan.engine.actor, held, rule_id, agreed)


def tripwire(plan: "Faults", options: Mapping[str, Any]) -> PacketFault:
    """The trigger for a fault that begins at a byte, a packet or a MAD."""
    scope = {name: options[name] for name in ("host", "program", "src", "dst", "qp") if name in options}
    if "at_mad" in options:
        scope["mad"] = options["at_mad"]
    else:
        scope |= {"kind": "data", "transport": "rc,uc,ud,xrc"}
    skip, skip_bytes = options.get("at_packet", 1) - 1, options.get("at_byte", 1) - 1
    return PacketFault(plan, "trip", scope, action=lib.HCA_ACTION_TRIP, skip=skip, skip_bytes=skip_bytes, times=MOST)


class Hold(PacketFault):
    """A fault that keeps packets, in the order in which they were sent, until they are released. See `Faults.hold`."""

    def __init__(self, plan: "Faults", options: Mapping[str, Any]) -> None:
        super().__init__(plan, "hold", options, action=lib.HCA_ACTION_HOLD)
        self._held: deque[tuple[int, int]] = deque()
        self._arrived = Condition(plan.scheduler)

    @property
    def packets(self) -> list[Packet]:
        """The packets that it holds now, oldest first."""
        self.plan.scheduler.take_reports()
        return [self._describe(held) for _, held in self._held]

    def wait(self, count: int = 1, timeout: float | None = None) -> list[Packet]:
        """Block until it holds at least `count` packets, and return them all.

        Raises:
            Timeout: It holds fewer after `timeout` seconds.
        """
        self._arrived.wait_for(lambda: len(self._held) >= count, f"`{self}` to hold {count} packet(s)", timeout)
        return self.packets

    def release(self, count: int | None = None) -> None:
        """Let the oldest `count` packets go, and go on holding. With no count, let all go and stop holding."""
        self.plan.scheduler.take_reports()
        if count is None:
            self.remove()
        self._resume(len(self._held) if count is None else count)

    def discard(self) -> None:
        """Lose the packets that it holds now, and go on holding."""
        self.plan.scheduler.take_reports()
        while self._held:
            lib.hca_held_discard(self.plan.engine.actor, self._held.popleft()[1])

    def _resume(self, count: int) -> None:
        for _ in range(min(count, len(self._held))):
            rule_id, held = self._held.popleft()
            lib.hca_held_resume(self.plan.engine.actor, held, rule_id, False)

    def _end(self) -> None:
        super()._end()
        self._resume(len(self._held))

    def _take(self, kind: int, rule_id: int, held: int) -> None:
        if kind == lib.HCA_REPORT_HELD and self.active:
            self._held.append((rule_id, held))
            self._arrived.notify_all()
        else:
            super()._take(kind, rule_id, held)
