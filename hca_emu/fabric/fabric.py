"""The root of everything: one engine, one clock, and the hosts on them."""

import contextlib
import errno
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

from .._engine import ClosedError, Engine
from ..check import Auditor, Findings
from ..core.fabric import CoreFabric
from ..core.host import KernelHost, port_table
from ..device import Device, Identity, Link, NodeTable, Profile, load_profile
from ..errors import InputError, Refusal, check_range, check_type, require_infiniband
from ..host.base import MemorySource
from ..sim import Scheduler, to_ns
from ..subnet import SubnetManager
from ..subnet.sm import PortLike
from ..trace.output import Path, require_distinct
from ..verbs import BaseQP, QPChanges, Registry
from .connect import connect
from .host import Host
from .reports import ReportDispatcher
from .switch import Switch
from .topology import Topology
from .wiring import Wiring, latency_ns

if TYPE_CHECKING:
    from ..faults import Faults
    from ..sim.explored import Chooser
    from ..subnet.ethernet import Ethernet
    from ..subnet.sa_server import SubnetAdministrator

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


class Fabric(CoreFabric):
    """Hosts, switches and links on one virtual clock. Times are in seconds.

    A fabric belongs to the thread that made it, and refuses any other. Leaving its `with` block closes it, and then
    fails if a fault never fired.

    Args:
        seed: The source of every random choice. The same seed gives the same run.
        link: `"ib"`, or `"roce"`, which makes every link Ethernet and has no subnet manager.
        mtu: On RoCE, the Ethernet MTU, by default 1500.
        sm: If false, ports stay in INIT until `fabric.sm.start()`.
        latency: A packet's time across the fabric, besides its time on the wire.
        live: Lets other processes join, in real time. This is for the supervisor of `hca-emu run`.
        virtual_time: Keeps a live fabric in virtual time.
        trace: True to keep events in memory, or the path of a file of JSON lines to write.
        pcap: A file to capture packets in.
        timeline: A timeline page to write.
        strict: Whether findings fail the fabric's `with` block.
        silence: The names of findings to ignore.
        chooser: Makes the choices of an explored schedule. This is for the explorer.

    Attributes:
        hosts: The hosts, by name.
        switches: The switches, by name.
        links: The links.
        findings: The mistakes that have been noticed.
        patience: The real seconds for which a task from `Host.spawn` may keep the others waiting.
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
        engine = Engine(self.seed, shared=live, virtual_time=virtual_time, latency_ns=delay_ns, is_ethernet=is_roce)
        make_scheduler = Scheduler if chooser is None else chooser.scheduler
        super().__init__(make_scheduler(engine, ReportDispatcher(self, engine), self.seed), _read_mad)
        self.network: SubnetManager | Ethernet  # whichever brings ports up and sets routes
        self.ethernet: Ethernet | None = None
        self.has_faults = False  # `faults` has been used, so its package is loaded
        if is_roce:
            from ..subnet import ethernet

            self.network = self.ethernet = ethernet.Ethernet(self, 1500 if mtu is None else mtu)
        else:
            self.network = SubnetManager(self.scheduler, self.trace, running=sm)
        self.findings = Findings(self.scheduler, self.trace)
        self.findings.strict = strict
        self.findings.silence(*[silence] if isinstance(silence, str) else silence)
        self.auditor = Auditor(self.engine, self.findings)
        self.nodes = NodeTable(self.scheduler, self.auditor.paths.read_lid_zero, self.auditor.paths.lid_changed)
        self.registry = Registry(
            self.trace, self.hooks, self.auditor, lambda av: self.directory.prepare_qp1(av, is_sm=True)
        )
        if trace is True:
            self.trace.start()
        self._record(None if trace is True else trace or None, pcap, timeline)
        for watcher in _watchers:
            watcher(self)
        self.hosts: dict[str, Host] = {}
        self.wiring = Wiring(self)
        self.switches = self.wiring.switches
        self.links = self.wiring.links

    def _record(self, trace: Path | None, pcap: Path | None, timeline: Path | None) -> None:
        require_distinct({"trace": trace, "pcap": pcap, "timeline": timeline})
        if timeline is not None:
            from ..render.timeline import TimelineWriter

            self.trace.record_to(TimelineWriter(timeline), trace=trace, pcap=pcap)
        elif trace is not None or pcap is not None:
            self.trace.record_to(trace=trace, pcap=pcap)

    def __repr__(self) -> str:
        return f"<Fabric of {len(self.hosts)} hosts at {self.now:.9g} s{', closed' if self.engine.closed else ''}>"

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
        """Add a host with one device.

        Args:
            name: By default `node0`, `node1` and so on.
            profile: The name of a built-in profile, the path of a TOML file, or a `Profile`.
            device_name: The device's name.
            memory: A `MemoryState`, a size, or the path of a kernel log. By default there is plenty.
            memlock: Each process's RLIMIT_MEMLOCK, in bytes or as text such as `"64K"`. By default there is no limit.
            cabled: Whether its ports are cabled to the default switch. If not, use `add_link`.
            settings: Changes to the profile, such as `max_qp=16`.

        Raises:
            Refusal: The name is taken, or the fabric is full.
            ProfileError: The profile or a setting cannot be used.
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
        """Give a host another device, whose name must be new on that host. The keywords are those of `add_host`."""
        check_type("add a device", "host", host, Host)
        check_type("add a device", "name", name, str)
        what, profile = f"add {name} to {host}", self._profile(profile, settings)
        if host.fabric is not self:
            raise Refusal(what, "the host belongs to another fabric")
        if any(device.name == name for device in host.devices):
            raise Refusal(what, "it has a device of that name", "choose another", errno=errno.EEXIST)
        if cabled:
            self.wiring.make_default_room(what, profile.phys_port_cnt)
        device = self.install(host, name, profile)
        for port in device.ports.values() if cabled else ():
            self.wiring.plug_in(port, profile)
        return device

    def install(self, host: KernelHost, name: str, profile: Profile, identity: Identity | None = None) -> Device:
        """Put in a device, with no cables and no checks.

        :meta private:
        """
        device = Device(self.nodes, host, host.devices, name, profile, identity)
        device.before_use = self.network.catch_up
        if self.ethernet:
            self.ethernet.install(device)
        host.devices.append(device)
        return device

    def _profile(self, name: str | os.PathLike[str] | Profile, settings: dict[str, object]) -> Profile:
        profile = load_profile(name, **settings)
        return profile if isinstance(self.network, SubnetManager) else self.network.fit(profile)

    def add_switch(self, name: str | None = None, *, ports: int = 36) -> Switch:
        """Add a switch with up to 254 ports and no cables."""
        return self.wiring.add_switch(name, ports)

    def add_link(
        self,
        one: PortLike,
        other: PortLike,
        *,
        width: int | None = None,
        speed: str | None = None,
        latency: float = 0,
    ) -> Link:
        """Cable two ports together. A host, device or switch stands for its first free port.

        `width` is 1, 2, 4, 8 or 12 lanes, and `speed` a name such as `"SDR"` or `"HDR"`. They default to the best that
        the HCAs' profiles allow, or else to 4 and `"EDR"`.

        In virtual time a packet travels at the rate of the slowest link on its path, and takes each link's `latency` as
        well as the fabric's. Under `hca-emu run`, widths and speeds are only reported.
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
        """Build a `Topology`, or what a topology file describes, and return its hosts.

        `latency` is that of each link. The other keywords are those of `add_host`.

        Raises:
            TopologyError: The file cannot be used.
        """
        from .building import build, collector_paused

        with collector_paused():
            plan = topology if isinstance(topology, Topology) else Topology.read(topology)
            new_host = functools.partial(Host, self, memory=memory, memlock=memlock)
            return build(self, plan, new_host, self._profile(profile, settings), device_name, latency_ns(latency))

    def find_links(self, name: str, *, to: str | None = None) -> list[Link]:
        """Return the links of `"HOST"`, `"HOST/DEVICE"` or `"SWITCH"`. A suffix of `":PORT"` selects one port.

        With `to`, only the links that lead there are returned.
        """
        return self.wiring.find_links(name, to)

    def connect(self, qp: BaseQP, peer: BaseQP, **overrides: Unpack[QPChanges]) -> None:
        """Bring two QPs from RESET or INIT to RTS, connected to each other.

        This waits for ports that an SM is bringing up.

        The keywords are those of `QueuePair.modify`, and apply to both ends. The defaults are all remote access, the
        largest common MTU and read depth, PSN 0, `timeout=14`, `retry_cnt=7`, `rnr_retry=7`, `min_rnr_timer=12` and
        `DEFAULT_QKEY`.

        Raises:
            TransitionError: A move was refused. The QPs that had moved are reset.
        """
        connect(self, qp, peer, overrides)

    @property
    def sm(self) -> SubnetManager:
        """The built-in subnet manager. On RoCE there is none, and this raises `Refusal`."""
        require_infiniband(self.engine, "use the SM", "subnet manager", "a port is ACTIVE as soon as its link is up")
        return cast(SubnetManager, self.network)

    @functools.cached_property
    def faults(self) -> "Faults":
        """The `Faults` through which to fail calls, lose packets and break links or devices."""
        from ..faults import Faults

        self.has_faults = True
        return Faults(self)

    @functools.cached_property
    def sa(self) -> "SubnetAdministrator":
        """The subnet administrator beside the built-in SM. It can be made slow, busy or silent. RoCE has none."""
        from ..subnet.sa_server import SubnetAdministrator

        require_infiniband(self.engine, "use the SA", "subnet administrator")
        return SubnetAdministrator(self.sm, self.scheduler)

    def impair(self, *, loss: float = 0, duplication: float = 0, delay: float = 0, max_delay: float = 1e-4) -> None:
        """Set each packet's chances, from 0 to 1, of being lost, duplicated, or delayed by up to `max_delay`.

        Delayed packets can be overtaken. A call with no arguments ends the impairment.
        """
        for name, chance in (("loss", loss), ("duplication", duplication), ("delay", delay)):
            if not 0 <= chance <= 1:
                raise InputError(f"{name} is a chance between 0 and 1, not {chance}")
        self.engine.impair(loss, duplication, delay, to_ns(max_delay))

    def send_packets_singly(self, singly: bool = True) -> None:
        """Make each step carry one packet, where it would carry a message's packets together."""
        self.engine.send_singly(bool(singly))

    # Closing

    def close(self) -> None:
        """Cancel the tasks, close every object, release every buffer and finish the trace's files.

        Only the main flow may call this. Closing again does nothing.
        """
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
        if self.has_faults:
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
        if error_type is None:
            if self.has_faults:
                self.faults.check()
            self.findings.conclude()
