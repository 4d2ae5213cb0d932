"""The root of everything: one engine, one clock, and the hosts on them."""

import contextlib
import errno
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, cast

from .._engine import ClosedError, Engine
from ..check import Auditor, Findings
from ..device import Device, NodeTable, Profile, load_profile
from ..errors import InputError, Refusal, check_range, check_type, require_infiniband
from ..host.calls import Hooks, preempt_around
from ..sim import Between, Delay, Event, Lock, Queue, Scheduler, Task, Timer, to_ns
from ..subnet import SubnetManager
from ..trace import Trace
from ..trace.output import Path, require_distinct
from ..verbs import BaseQP, QPChanges, Registry
from .connect import connect
from .host import Host, MemorySource, port_table
from .notices import NoticeDispatcher
from .switch import Link, Switch
from .topology import Topology
from .wiring import Wiring, latency_ns

if TYPE_CHECKING:
    from ..core.directory import AddressDirectory
    from ..faults import Faults
    from ..sim.explored import Chooser
    from ..subnet.ethernet import Ethernet
    from ..subnet.sa_server import SubnetAdministrator
    from ..subnet.sm import PortLike

T = TypeVar("T")

_watchers: list[Callable[["Fabric"], object]] = []


@contextlib.contextmanager
def watch_new_fabrics(watcher: Callable[["Fabric"], object]) -> Iterator[None]:
    """Be given each fabric that is made inside the block, before anything happens on it."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)


def _read_mad(raw: bytes) -> tuple[Any, ...]:
    from ..core.describe import describe_mad

    return describe_mad(raw)


def _is_roce(link: str, mtu: int | None, sm: bool) -> bool:
    what, layer = "make a fabric", str(link).lower()
    if layer not in ("ib", "roce"):
        raise Refusal(what, f"there is no link layer {link!r}", "use 'ib' or 'roce'")
    if layer == "ib" and mtu is not None:
        raise Refusal(what, "mtu is that of an Ethernet", "add link='roce', or give the hosts a max_mtu")
    if layer == "roce" and not sm:
        raise Refusal(what, "RoCE has no subnet manager to leave out", "to hold a port back, take its link down")
    return layer == "roce"


class Fabric:
    """Hosts, switches and links, in virtual time. Times are in seconds, and the same seed gives the same run.

    With sm=False, ports sit in INIT until sm.start().
    `live`, for the supervisor of `hca-emu run`, lets other processes join, in real time unless `virtual_time` is set.
    link="roce" makes every link Ethernet, with frames of `mtu` bytes (1500) and no SM.
    `trace` is True or a file of JSON lines to write, `pcap` a file to capture packets in, and `timeline` a page.
    `chooser` is for the explorer.
    With `strict`, findings that `silence` does not name fail the fabric's `with` block.
    """

    def __init__(
        self,
        *,
        seed: int = 0,
        link: str = "ib",
        mtu: int | None = None,
        sm: bool = True,
        latency: float = 1e-6,
        live: bool = False,
        virtual_time: bool = False,
        trace: bool | str | os.PathLike[str] = False,
        pcap: str | os.PathLike[str] | None = None,
        timeline: str | os.PathLike[str] | None = None,
        strict: bool = False,
        silence: str | Iterable[str] = (),
        chooser: "Chooser | None" = None,
    ) -> None:
        self.seed = check_range("make a fabric", "seed", seed, 0, 2**64 - 1)
        is_roce = _is_roce(link, mtu, sm)
        virtual_time = virtual_time or not live
        delay_ns = latency_ns(latency) if virtual_time else 0
        self.engine = Engine(
            self.seed, shared=live, virtual_time=virtual_time, latency_ns=delay_ns, is_ethernet=is_roce
        )
        make_scheduler = Scheduler if chooser is None else chooser.scheduler
        self.scheduler = make_scheduler(self.engine, NoticeDispatcher(self), self.seed)
        self.trace = Trace(self.scheduler, _read_mad)
        self.network: SubnetManager | Ethernet  # whichever brings ports up and sets routes
        self.ethernet: Ethernet | None = None
        if is_roce:
            from ..subnet import ethernet

            self.network = self.ethernet = ethernet.Ethernet(self, 1500 if mtu is None else mtu)
        else:
            self.network = SubnetManager(self.scheduler, self.trace, running=sm)
        self.findings = Findings(self.scheduler, self.trace)
        self.findings.strict = strict
        self.findings.silence(*[silence] if isinstance(silence, str) else silence)
        self.auditor = Auditor(self.engine, self.findings)
        self.hooks = Hooks([preempt_around] if self.scheduler.exploring else [])
        self.nodes = NodeTable(self.scheduler, self.auditor.paths.read_lid_zero, self.auditor.paths.lid_changed)
        self.registry = Registry(self.trace, self.hooks, self.auditor)
        if trace is True:
            self.trace.start()
        self._record(None if trace is True else trace or None, pcap, timeline)
        for watcher in _watchers:
            watcher(self)
        self.hosts: dict[str, Host] = {}
        self.wiring = Wiring(self)
        self.switches = self.wiring.switches
        self.links = self.wiring.links
        # Called with the words for each error event and, live, each failed or refused request.
        self.on_explanation: Callable[[str], object] | None = None
        self.closers: list[Callable[[], object]] = []  # called at close(), once the tasks have ended
        self.patience = 10.0  # real seconds for which a task from Host.spawn may keep the others waiting

    def _record(self, trace: Path | None, pcap: Path | None, timeline: Path | None) -> None:
        require_distinct({"trace": trace, "pcap": pcap, "timeline": timeline})
        if timeline is not None:
            from ..render.timeline import TimelineWriter

            self.trace.record_to(TimelineWriter(timeline), trace=trace, pcap=pcap)
        elif trace is not None or pcap is not None:
            self.trace.record_to(trace=trace, pcap=pcap)

    def __repr__(self) -> str:
        return f"<Fabric of {len(self.hosts)} hosts at {self.now:.9g} s{', closed' * self.engine.closed}>"

    def _repr_html_(self) -> str:
        return port_table(self, self.hosts.values())

    # Building

    def add_host(
        self,
        name: str | None = None,
        *,
        profile: str | os.PathLike[str] | Profile = "generic",
        device_name: str = "hca0",
        memory: "MemorySource | None" = None,
        memlock: int | str | None = None,
        cabled: bool = True,
        **settings: object,
    ) -> Host:
        """A host with one device. `profile` is a built-in name or a TOML file, and keywords change its settings.

        `memory` is a MemoryState, a size in bytes or a kernel log's path; `memlock` is each process's RLIMIT_MEMLOCK.
        Its ports are cabled to the default switch, unless cabled=False leaves that to add_link.
        """
        name = f"node{len(self.hosts)}" if name is None else name
        self.wiring.require_name("add a host", name)
        host = Host(self, name, memory, memlock)
        self.add_device(host, device_name, profile=profile, cabled=cabled, **settings)
        self.hosts[name] = host
        return host

    def add_device(
        self,
        host: Host,
        name: str,
        *,
        profile: str | os.PathLike[str] | Profile = "generic",
        cabled: bool = True,
        **settings: object,
    ) -> Device:
        """Give a host another device. The keywords are those of add_host."""
        check_type("add a device", "host", host, Host)
        check_type("add a device", "name", name, str)
        what, profile = f"add {name} to {host}", self._profile(profile, settings)
        if host.fabric is not self:
            raise Refusal(what, "the host belongs to another fabric")
        if any(device.name == name for device in host.devices):
            raise Refusal(what, "it has a device of that name", "choose another", errno=errno.EEXIST)
        if cabled:
            self.wiring.make_default_room(what, profile.phys_port_cnt)
        device = host.install(name, profile)
        for port in device.ports.values() if cabled else ():
            self.wiring.plug_in(port, profile)
        return device

    def _profile(self, name: str | os.PathLike[str] | Profile, settings: dict[str, object]) -> Profile:
        profile = load_profile(name, **settings)
        return profile if isinstance(self.network, SubnetManager) else self.network.fit(profile)

    def add_switch(self, name: str | None = None, *, ports: int = 36) -> Switch:
        return self.wiring.add_switch(name, ports)

    def add_link(
        self,
        one: "PortLike",
        other: "PortLike",
        *,
        width: int | None = None,
        speed: str | None = None,
        latency: float = 0,
    ) -> Link:
        """Cable two ports. A host, device or switch stands for its first free one.

        `width` in lanes and `speed` default to the best that the HCAs' profiles allow, or else to 4 and "EDR".
        """
        return self.wiring.add_link(one, other, width, speed, latency)

    def add_topology(
        self,
        topology: Topology | str | os.PathLike[str],
        *,
        profile: str | os.PathLike[str] | Profile = "generic",
        device_name: str = "hca0",
        memory: "MemorySource | None" = None,
        memlock: int | str | None = None,
        latency: float = 0,
        **settings: object,
    ) -> list[Host]:
        """Build a Topology, or what a file describes. `latency` is each link's, and the rest is as for add_host."""
        from .building import build, collector_paused

        with collector_paused():
            plan = topology if isinstance(topology, Topology) else Topology.read(topology)
            new_host = functools.partial(Host, self, memory=memory, memlock=memlock)
            return build(self, plan, new_host, self._profile(profile, settings), device_name, latency_ns(latency))

    def find_links(self, name: str, *, to: str | None = None) -> list[Link]:
        """The links of "HOST", "HOST/DEVICE" or "SWITCH", or with ":PORT" of one port. `to` names their other end."""
        return self.wiring.find_links(name, to)

    def connect(self, qp: BaseQP, peer: BaseQP, **overrides: Unpack[QPChanges]) -> None:
        """Bring two QPs from RESET or INIT to RTS, waiting for their ports. Keywords are modify's, for both ends."""
        connect(self, qp, peer, overrides)

    @property
    def sm(self) -> SubnetManager:
        require_infiniband(self.engine, "use the SM", "subnet manager", "a port is ACTIVE as soon as its link is up")
        return cast(SubnetManager, self.network)

    @functools.cached_property
    def faults(self) -> "Faults":
        """Failed calls, mistreated packets and broken things, on demand."""
        from ..faults import Faults

        return Faults(self)

    @functools.cached_property
    def sa(self) -> "SubnetAdministrator":
        """The SA beside the built-in SM. It can be made slow, busy or silent."""
        from ..subnet.sa_server import SubnetAdministrator

        require_infiniband(self.engine, "use the SA", "subnet administrator")
        return SubnetAdministrator(self)

    @functools.cached_property
    def directory(self) -> "AddressDirectory":
        from ..core.directory import AddressDirectory

        return AddressDirectory(self)

    def impair(self, *, loss: float = 0, duplication: float = 0, delay: float = 0, max_delay: float = 1e-4) -> None:
        """Set each packet's chances of being lost, doubled, or delayed by up to max_delay. No arguments: none."""
        for name, chance in (("loss", loss), ("duplication", duplication), ("delay", delay)):
            if not 0 <= chance <= 1:
                raise InputError(f"{name} is a chance between 0 and 1, not {chance}")
        self.engine.impair(loss, duplication, delay, to_ns(max_delay))

    def send_packets_singly(self, singly: bool = True) -> None:
        """Make each step carry one packet, where it would carry a message's packets together."""
        self.engine.send_singly(bool(singly))

    def explain(self, words: Callable[[], str]) -> None:
        if self.on_explanation is not None:
            self.on_explanation(words())

    # Time and tasks

    @property
    def now(self) -> float:
        return self.scheduler.now_ns / 1e9

    @property
    def now_ns(self) -> int:
        return self.scheduler.now_ns

    def spawn(
        self, function: Callable[..., T], *args: object, name: str | None = None, daemon: bool = False
    ) -> Task[T]:
        """Run `function(*args)` as a task, from the next time that the caller blocks."""
        name = name or getattr(function, "__name__", None) or "task"
        return self.scheduler.spawn(functools.partial(function, *args), name, daemon=daemon)

    def pick(self, delay: Delay, what: str = "a delay") -> float:
        """The seconds that a delay which may be a range takes in this run. `what` names it in a failure's story."""
        return self.scheduler.pick(delay, what)

    def call_later(self, seconds: Delay, function: Callable[..., object], *args: object) -> Timer:
        """Call `function(*args)` after a delay. It must not block."""
        if isinstance(seconds, Between):
            seconds = self.pick(seconds, f"the wait for {getattr(function, '__name__', 'a timer')}")
        return self.scheduler.call_later(seconds, functools.partial(function, *args))

    def sleep(self, seconds: Delay) -> None:
        self.scheduler.sleep(self.pick(seconds, "a sleep") if isinstance(seconds, Between) else seconds)

    def timeout(self, seconds: float) -> contextlib.AbstractContextManager[None]:
        """Raise Timeout in a `with` block that is still waiting after this long."""
        return self.scheduler.timeout(seconds)

    def event(self, name: str = "an event") -> Event:
        return Event(self.scheduler, name)

    def lock(self, name: str = "a lock") -> Lock:
        return Lock(self.scheduler, name)

    def queue(self, name: str = "a queue", *, maxsize: int = 0) -> Queue[Any]:
        return Queue(self.scheduler, name, maxsize)

    def run(self) -> None:
        """Run until all but daemon tasks have ended, and then, if there are no daemons, until idle."""
        self.scheduler.run()

    def run_until(self, condition: Callable[[], T], timeout: float | None = None) -> T:
        """Step until condition() gives something true, and return that."""
        return self.scheduler.run_until(condition, timeout)

    def run_until_idle(self) -> None:
        """Run until nothing is left but blocked tasks, daemons' timers and endless retries."""
        self.scheduler.run_until_idle()

    def step(self) -> bool:
        """Run one task until it blocks, or one timer, or one piece of the engine's work. False if there was none."""
        return self.scheduler.step()

    # Closing

    def close(self) -> None:
        """Cancel the tasks, close every object and release every buffer."""
        if self.engine.closed:
            return
        self.scheduler.require_main_flow("close")
        with contextlib.ExitStack() as then:
            then.callback(self._release)
            for closer in (*self.closers, self.trace.close, self.auditor.conclude):
                then.callback(closer)
            self.scheduler.close()

    def _release(self) -> None:
        self.scheduler.stop_clock()
        if "faults" in vars(self):
            self.faults.freeze()
        self.engine.close()
        for device in self.nodes.values():
            if isinstance(device, Device):
                device.abandon()

    def __enter__(self) -> Self:
        if self.engine.closed:
            raise ClosedError("the fabric is closed")
        return self

    def __exit__(self, error_type: object, *rest: object) -> None:
        self.close()
        if error_type is None and "faults" in vars(self):
            self.faults.check()
        if error_type is None:
            self.findings.conclude()
