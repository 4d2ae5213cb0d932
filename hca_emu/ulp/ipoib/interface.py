"""The network device. The methods on the way to an open have the kernel's names, because an Oops shows them."""

import contextlib
import dataclasses
import errno
from ipaddress import IPv4Address, IPv4Interface
from typing import Literal

from ... import (
    GRH_SIZE,
    MTU,
    MULTICAST_QPN,
    AddressHandle,
    AsyncEvent,
    Destination,
    EventType,
    Host,
    Port,
    PortState,
    QPState,
    QPType,
    QueuePair,
    Refusal,
    Timeout,
    UnsupportedError,
    WorkCompletion,
    cm,
    rdmacm,
    sa,
)
from ...core.sa.records import FULL_MEMBER, find_pkey
from ...errors import check_range, require_infiniband
from ..channel import Channel, describe, queue_sizes
from ..kernel import ib_modify_qp, return_code
from ..module import DelayedWork, Module
from . import sockets
from .arp import Neighbours
from .behaviour import TODAY, Behaviour, Flush
from .connected import CONNECTED_MTU, SERVICE_BASE, Inbound
from .inet import IPLayer, interface_address
from .multicast import IPoIBGroup
from .packets import Datagram, Encapsulation, EtherType, LinkAddress, parse_arp
from .paths import IPoIBPath

Mode = Literal["datagram", "connected"]
_USUAL_GROUP_MTU = 2048


@dataclasses.dataclass
class Stats:
    tx_packets: int = 0
    tx_dropped: int = 0
    tx_errors: int = 0
    rx_packets: int = 0
    rx_errors: int = 0
    carrier_changes: int = 0


class _Datagrams(Channel):
    """The datagram QP, from one start to the next stop."""

    module: "Interface"

    def received(self, data: bytes, wc: WorkCompletion) -> None:
        self.module.receive(data[GRH_SIZE:], wc.slid)

    def failed(self, cause: WorkCompletion | Exception) -> None:
        self.module.recover(describe(cause))


class Interface(Module):
    """An IPoIB interface on one port and P_Key. It starts down.

    Closing it also closes its sockets and children, and does not wait for the fabric. After that, calls raise
    `ClosedError`.

    Args:
        host: Its host.
        address: Such as "10.0.0.1/24". With no prefix length it is /24. The default is the port's rdma_cm address, /16.
        port: The default is `host.port`.
        pkey: The default is the one at index 0. It is looked up again at every start, with either membership.
        name: Its name in the kernel log.
        mode: "datagram" or "connected".
        behaviour: `TODAY` or `LINUX_2005`.

    Attributes:
        ip: Its IPv4 address.
        is_up: Whether it has been brought up.
        stats: The counters that `ip -s link` shows: `tx_packets`, `tx_dropped`, `tx_errors`, `rx_packets`, `rx_errors`
            and `carrier_changes`.
        neighbours: Its ARP table. `neighbours.known()` gives what `ip neigh` shows.

    Raises:
        UnsupportedError: The fabric is RoCE, or `behaviour` has no connected mode.
        Refusal: An argument is invalid, or the device refuses the CQ or the QP.
    """

    def __init__(
        self,
        host: Host,
        address: IPv4Interface | str | None = None,
        *,
        port: Port | None = None,
        pkey: int | None = None,
        name: str = "ib0",
        mode: Mode = "datagram",
        behaviour: Behaviour = TODAY,
    ) -> None:
        what = "make an IPoIB interface"
        require_infiniband(host.fabric.engine, what, "IPoIB", "its ports carry IP themselves: see port.netdev")
        if mode not in ("datagram", "connected"):
            raise Refusal(what, f"there is no mode {mode!r}", "use 'datagram' or 'connected'")
        if mode == "connected" and not behaviour.has_connected_mode:
            raise UnsupportedError(
                what, "that version of IPoIB has no connected mode", "use datagram mode, or today's behaviour"
            )
        if pkey is not None and not check_range(what, "pkey", pkey, 0, 0xFFFF) & ~FULL_MEMBER:
            raise Refusal(what, f"{pkey:#06x} is the empty P_Key", "use a partition's, such as 0x8001")
        parsed = None if address is None else interface_address(address)
        super().__init__(host, name, port)
        self.mode, self.behaviour = mode, behaviour
        self.address = parsed or IPv4Interface((int(self.fabric.directory.address(host, self.port)), 16))
        self.ip = self.address.ip
        self.pkey = (self.port.pkeys[0] if pkey is None else pkey) | FULL_MEMBER
        self.pkey_index: int | None = None  # that the QP is using
        self.is_up = False
        self.stats = Stats()
        self.children: dict[int, Interface] = {}
        self.inet, self.neighbours = IPLayer(self), Neighbours(self)
        self.paths: dict[bytes, IPoIBPath] = {}
        self.inbound: dict[tuple[bytes, int], Inbound] = {}
        self.broadcast = IPoIBGroup(self, sa.broadcast_mgid(self.pkey))
        self.broadcast.listeners = 1
        self.broadcast_address = LinkAddress(MULTICAST_QPN, self.broadcast.gid)
        self.groups = {self.broadcast.gid: self.broadcast}
        self._carrier = self.fabric.event(f"the carrier of {self}")
        self._qkey, self._group_mtu = 0, _USUAL_GROUP_MTU
        self._datagrams: _Datagrams | None = None
        self._last_used: Channel | None = None
        self._reopening: DelayedWork | None = None
        with self.loading():
            cq = self.context.create_cq(behaviour.send_slots + behaviour.receive_slots + 1)
            sizes = queue_sizes(behaviour.send_slots, behaviour.receive_slots)
            self.qp: QueuePair | None = self.pd.create_qp(QPType.UD, send_cq=cq, block_own_multicast=True, **sizes)
            self._qp_num = self.qp.qp_num
            self.held.callback(self._unload)

    def __repr__(self) -> str:
        state = "closed" if self.closed else "down" if not self.is_up else "up" if self.carrier else "no carrier"
        return f"<Interface {self}: {self.address}, {self.mode}, {state}>"

    # For users

    @property
    def carrier(self) -> bool:
        """Whether the carrier is on, as it is once the port is ACTIVE and the broadcast group is joined."""
        return self._carrier.is_set()

    @property
    def mtu(self) -> int:
        """65520 in connected mode. Otherwise it is the broadcast group's MTU less 4, normally 2044."""
        return CONNECTED_MTU if self.mode == "connected" else self._group_mtu - Encapsulation.size

    @property
    def link_address(self) -> LinkAddress:
        """Its hardware address, as `ip addr` shows it."""
        return LinkAddress(self._qp_num, self.port.gid, self.mode == "connected")

    def up(self) -> None:
        """Bring it up, without waiting for the carrier. If it is up, nothing happens.

        Raises:
            Refusal: The device refused to start the QP. The interface stays down.
            Oops: With `LINUX_2005`, an earlier failure has left it with no QP.
        """
        with self.entered("bring an interface up"):
            if not self.is_up:
                self.ipoib_open()

    def down(self) -> None:
        """Take it down at once. It drops its paths, groups and connections, and keeps its sockets."""
        with self.entered("take an interface down"):
            self.is_up = False
            self._stop()

    def wait_carrier(self, timeout: float = 120) -> None:
        """Block until the carrier is on.

        Raises:
            Timeout: It was not within `timeout` seconds. The message includes `trouble()`.
        """
        self.require_open("wait for the carrier")
        if not self.wait(self._carrier, timeout):
            raise Timeout(f"{self} had no carrier in {timeout:g} s: {self.trouble()}.")

    def ping(self, address: IPv4Address | str, *, size: int = 56, timeout: float = 10) -> float:
        """Send an echo request each second until one is answered, and return that one's round trip in seconds.

        Raises:
            Timeout: No reply came within `timeout` seconds. The message includes `trouble()`.
            Refusal: The interface is down (ENETDOWN), the address is outside its network (ENETUNREACH), or `size` is
                too large (EMSGSIZE).
        """
        return sockets.ping(self, address, size, timeout)

    def udp(self, port: int = 0) -> sockets.UDPSocket:
        """Open a UDP socket. Port 0 takes a free one.

        Raises:
            Refusal: The port is in use (EADDRINUSE), or none is free (EADDRNOTAVAIL).
        """
        with self.entered("open a UDP socket"):
            return sockets.UDPSocket(self, port)

    def add_child(self, pkey: int, address: IPv4Interface | str, *, mode: Mode | None = None) -> "Interface":
        """Make an interface such as ib0.8001, for another partition on the same port.

        It has its own `up`, and closes with this one. By default it has this one's mode.

        Raises:
            Refusal: This interface or one of its children already has that P_Key (ENOTUNIQ).
        """
        what = "add a child interface"
        self.require_open(what)
        full = check_range(what, "pkey", pkey, 0, 0xFFFF) | FULL_MEMBER
        if full == self.pkey or full in self.children:
            raise Refusal(what, f"{self} already serves the P_Key {full:#06x}", errno=errno.ENOTUNIQ)
        name, mode = f"{self.name}.{full:04x}", mode or self.mode
        child = Interface(self.host, address, port=self.port, pkey=pkey, name=name, mode=mode, behaviour=self.behaviour)
        self.children[full] = child
        child.held.callback(self.children.pop, full)
        return child

    def trouble(self, ip: IPv4Address | None = None) -> str:
        """Say what first stands between this interface and its carrier, or between it and the peer `ip`."""
        if not self.is_up:
            return "it is down"
        if self.port.state is not PortState.ACTIVE:
            return f"{self.port} is {self.port.state}"
        if not self.is_running:
            missing = find_pkey(self.port, self.pkey) is None
            return f"the P_Key {self.pkey:#06x} is not in the port's table" if missing else "its QP has stopped"
        if self.broadcast.record is None:
            error = self.broadcast.error
            return "the broadcast group is not joined" + (f" ({describe(error)})" if error else " yet")
        if ip is None or (link := self.neighbours.known().get(ip)) is None:
            return "nothing" if ip is None else "nothing has answered ARP for that address"
        path = self.paths.get(link.gid)
        if path is not None and path.error is not None:
            return describe(path.error)
        return f"packets go to LID {path.record.dlid}" if path and path.record else "the SA has not given a path yet"

    # Starting and stopping

    @property
    def is_running(self) -> bool:
        """Whether the datagram QP has been started.

        :meta private:
        """
        return self._datagrams is not None

    def ipoib_open(self) -> None:
        """Start the QP, and mark the interface as up.

        :meta private:
        """
        self.ipoib_ib_dev_open()
        self.is_up = True

    def ipoib_ib_dev_open(self) -> None:
        """Start the QP if the port has the P_Key, and join the broadcast group.

        :meta private:
        """
        index = find_pkey(self.port, self.pkey)
        if index is None:
            self.log(f"P_Key {self.pkey:#06x} is not found")
            if EventType.PKEY_CHANGE not in self.behaviour.flushes:
                self._await_pkey()
            return
        try:
            self.ipoib_qp_create(index)
        except Refusal as refusal:
            self.log(f"ipoib_qp_create returned {return_code(refusal)}")
            raise
        assert self.qp is not None
        self.pkey_index = index
        self._datagrams = channel = _Datagrams(self)
        try:
            size, slots = GRH_SIZE + self.device.profile.max_mtu, self.behaviour
            channel.start(
                self.qp, channel.add_ring(slots.send_slots, size), channel.add_ring(slots.receive_slots, size)
            )
            if self.mode == "connected":
                channel.held.enter_context(self.listen(SERVICE_BASE | self._qp_num, self._take_request))
        except Refusal:
            self._stop()
            raise
        self.broadcast.refresh()

    def ipoib_qp_create(self, pkey_index: int) -> None:
        """Bring the QP from RESET to RTS. Despite its name, the kernel's function creates nothing either.

        :meta private:
        """
        moves: dict[str, dict[str, int]] = {
            "init": {"state": QPState.INIT, "qkey": 0, "port_num": self.port.number, "pkey_index": pkey_index},
            "RTR": {"state": QPState.RTR},
            "RTS": {"state": QPState.RTS, "sq_psn": 0},
        }
        for goal, changes in moves.items():
            try:
                ib_modify_qp(self.qp, **changes)
            except Refusal as refusal:
                self.log(f"failed to modify QP to {goal}, ret = {return_code(refusal)}")
                if self.behaviour.keeps_qp:
                    self._reset_qp()
                elif self.qp is not None:
                    self.qp.close_with_users()
                    self.qp = None
                raise

    def _reset_qp(self) -> None:
        if self.qp is not None and not self.qp.closed:
            with contextlib.suppress(Refusal):
                self.qp.modify(state=QPState.RESET)

    def _await_pkey(self) -> None:
        found = find_pkey(self.port, self.pkey) is not None
        self._reopening = self.work.later(
            0 if found else 1, self._reopen if found else self._await_pkey, background=True
        )

    def _reopen(self) -> None:
        self._stop()
        if self.qp is not None and not self.device.failed:
            try:
                self._reset_qp()
                self.ipoib_ib_dev_open()
            except Refusal:
                self._reopening = self.work.later(1, self._reopen, background=True)

    def recover(self, why: str) -> None:
        """Restart the datagram QP a second after it has failed.

        :meta private:
        """
        self.stats.tx_errors += 1
        self.log(f"restarting its QP: {why}")
        self._stop()
        self._reopening = self.work.later(1, self._reopen)

    def _drop_link(self) -> None:
        self.stats.carrier_changes += self.carrier
        self._carrier.clear()
        self.neighbours.clear()
        while self.paths:
            self.paths.popitem()[1].close()
        for group in self.groups.values():
            group.close()
        self.groups = {mgid: group for mgid, group in self.groups.items() if group.listeners}

    def _stop(self) -> None:
        if self._reopening is not None:
            self._reopening.cancel()
        self._drop_link()
        for connection in list(self.inbound.values()):
            connection.close()
        channel, self._datagrams, self.pkey_index = self._datagrams, None, None
        if channel is not None:
            self._reset_qp()
            channel.close()

    def _unload(self) -> None:
        self.is_up = False
        for child in list(self.children.values()):
            child.close()
        self._stop()
        for socket in list(self.inet.sockets.values()):
            socket.shut()

    # Events

    def handle_events(self, events: list[AsyncEvent]) -> None:
        """Flush as much as the port's events call for.

        :meta private:
        """
        if not self.is_up:
            return
        levels = {self.behaviour.flushes.get(event.type) for event in events if event.element is self.port}
        if self.device.failed:
            self._stop()
        elif Flush.HEAVY in levels and find_pkey(self.port, self.pkey) != self.pkey_index:
            self._reopen()
        elif Flush.NORMAL in levels:
            self._drop_link()
            self.broadcast.refresh()
        elif Flush.LIGHT in levels:
            for path in self.paths.values():
                path.make_stale()
            for group in self.groups.values():
                group.close()
            self.broadcast.refresh()

    def broadcast_joined(self, record: sa.MCMemberRecord) -> None:
        """Take the broadcast group's Q_Key and MTU, and turn the carrier on.

        :meta private:
        """
        ib_modify_qp(self.qp, state=QPState.RTS, qkey=record.qkey)
        self._qkey, self._group_mtu = record.qkey, min(MTU(record.mtu).bytes, self.device.profile.max_mtu)
        if self.port.state is PortState.ACTIVE and not self.carrier:
            self.stats.carrier_changes += 1
            self._carrier.set()
        for group in self.groups.values():
            if group.listeners:
                group.refresh()

    def _take_request(self, request: cm.Notification) -> None:
        if self.is_running:
            Inbound(self, request).accept()
        else:
            request.source.close()

    # Frames

    def group_address(self, ip: IPv4Address) -> LinkAddress:
        """Return the link address of an IP multicast or broadcast address.

        :meta private:
        """
        if not ip.is_multicast:
            return self.broadcast_address
        return LinkAddress(MULTICAST_QPN, rdmacm.Address(ip).mgid(rdmacm.PortSpace.IPOIB, self.pkey))

    def _group(self, mgid: bytes) -> IPoIBGroup:
        return self.groups.get(mgid) or self.groups.setdefault(mgid, IPoIBGroup(self, mgid))

    def listen_to(self, ip: IPv4Address, change: int) -> None:
        """Change the number of sockets that receive a group.

        :meta private:
        """
        group = self._group(self.group_address(ip).gid)
        group.listeners += change
        if not group.listeners:
            self.groups.pop(group.gid).close()
        elif group.listeners == change:
            group.rejoin()

    def connects_to(self, peer: LinkAddress) -> bool:
        """Say whether both ends are in connected mode.

        :meta private:
        """
        return peer.connected and self.mode == "connected"

    def send_ip(self, datagram: Datagram, to: LinkAddress) -> None:
        """Send a datagram, in fragments if need be.

        :meta private:
        """
        mtu = CONNECTED_MTU if self.connects_to(to) else self._group_mtu - Encapsulation.size
        for packet in datagram.fragments(mtu):
            self.transmit(EtherType.IPV4, packet, to)

    def transmit(self, ether_type: EtherType, packet: bytes, to: LinkAddress) -> None:
        """Send a packet through its path or group.

        :meta private:
        """
        if not self.carrier:
            self.stats.tx_dropped += 1
            return
        gid = to.gid
        route = (
            self._group(gid) if to.is_group else self.paths.get(gid) or self.paths.setdefault(gid, IPoIBPath(self, gid))
        )
        route.send(bytes(Encapsulation(ether_type=ether_type)) + packet, to)
        route.refresh()

    def send_datagram(self, frame: bytes, ah: AddressHandle, qp_num: int) -> None:
        """Send a frame on the datagram QP.

        :meta private:
        """
        assert self._datagrams is not None
        self.send_through(self._datagrams, frame, ah.remote(qp_num, self._qkey))

    def send_through(self, channel: Channel, frame: bytes, to: Destination | None = None) -> None:
        """Send a frame on a channel, and count it.

        :meta private:
        """
        self.stats.tx_packets += 1
        self._last_used = channel
        channel.send(frame, to)

    def wait_for_room(self) -> None:
        """Block while the send queue that was used last is full.

        :meta private:
        """
        if self._last_used is not None and self._last_used.backlog:
            self._last_used.drained.wait()

    def receive(self, frame: bytes, slid: int | None) -> None:
        """Pass an arriving frame to IP or ARP.

        :meta private:
        """
        self.stats.rx_packets += 1
        ether_type, packet = Encapsulation.unpack(frame).ether_type, frame[Encapsulation.size :]
        if ether_type == EtherType.IPV4:
            self.inet.receive(packet)
        elif ether_type == EtherType.ARP and (arp := parse_arp(packet)):
            if slid is not None and (path := self.paths.get(LinkAddress.unpack(arp.sender_link).gid)):
                path.check_lid(slid)
            self.neighbours.receive(arp)
        else:
            self.stats.rx_errors += 1
