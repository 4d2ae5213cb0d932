"""The Ethernet interface behind a RoCE port: its addresses, and the GID table that Linux makes of them."""

import errno
import ipaddress
from typing import Protocol, cast

from .._engine.enums import MTU, EventType, GIDType, PortState
from ..errors import ExhaustedError, Refusal, check_range
from ..errors.causes import gid_text, mac_of
from ..sim import Delay, Timer, check_delay
from . import Device, GIDEntry, Port
from .gids import IP, gid_of, is_ipv4, is_link_local
from .node import attach_ethernet, write_ethernet_mtu, write_gid

_VERSIONS = (GIDType.ROCE_V1, GIDType.ROCE_V2)
_HEADROOM = 96  # what Linux keeps for IP, UDP, the longest transport headers and the ICRC
_LONGEST_FRAME = 9978


def check_mtu(what: str, mtu: int) -> int:
    return check_range(what, "the Ethernet MTU", mtu, MTU.MTU_256.bytes + _HEADROOM, _LONGEST_FRAME)


def _parse(what: str, address: IP | str) -> IP:
    if not isinstance(address, IP | str):
        raise TypeError(f"cannot {what}: expected an IP address, not {type(address).__name__}")
    try:
        ip = ipaddress.ip_interface(str(address).strip()).ip
    except ValueError:
        raise Refusal(what, f"{address!r} is no IP address", "write one such as 10.0.0.5 or fd00::5") from None
    return getattr(ip, "ipv4_mapped", None) or ip


class Segment(Protocol):
    """What an interface needs of subnet.Ethernet."""

    owners: dict[bytes, "NetDevice"]
    awaiting_addresses: dict["NetDevice", Timer]

    def catch_up(self) -> None: ...
    def listen(self, port: Port, /) -> None: ...
    def stop_listening(self, port: Port, /) -> None: ...


class NetDevice:
    """The Ethernet interface behind a RoCE port: `port.netdev`.

    As under a network manager, its addresses leave the GID table when its link goes down, and return a little after it
    comes up.
    """

    name, ifindex = "lo", 1  # the real interface that programs are shown, on which the default addresses exist

    def __init__(self, network: Segment, port: Port, eth_id: int, mtu: int) -> None:
        self.network, self.port, self.eth_id = network, port, eth_id
        self.device = device = cast(Device, port.node)
        self.host = device.host
        self.mac = mac = mac_of(eth_id)
        self._addresses: list[IP] = []
        self._has_addresses = False
        self._address_delay: Delay | None = 0.01
        self._slots: dict[int, GIDEntry] = {}
        self._unlisted: dict[int, GIDEntry] = {}
        guid = bytes([mac[0] ^ 2]) + mac[1:3] + b"\xff\xfe" + mac[3:]
        attach_ethernet(port, eth_id, int.from_bytes(guid))
        self.link_local = ipaddress.IPv6Address(b"\xfe\x80" + bytes(6) + guid)
        self.mtu = mtu

    def __repr__(self) -> str:
        return f"<NetDevice {self.mac.hex(':')} at {self.port}>"

    # What a user sets

    @property
    def mtu(self) -> int:
        """The Ethernet MTU, which can be set. The port's active MTU is the largest that fits in it.

        1500 gives an active MTU of 1024, and 4096 needs 4192.
        """
        return self._mtu

    @mtu.setter
    def mtu(self, mtu: int) -> None:
        self._mtu = mtu = check_mtu(f"set the MTU of {self.port}", mtu)
        room = mtu - _HEADROOM
        active = max(code for code in MTU if code.bytes <= min(room, self.device.profile.max_mtu))
        write_ethernet_mtu(self.port, active, room)

    @property
    def address_delay(self) -> Delay | None:
        """The seconds from PORT_ACTIVE until the addresses are back. With None they stay while the link is down."""
        return self._address_delay

    @address_delay.setter
    def address_delay(self, delay: Delay | None) -> None:
        self.network.catch_up()
        self._address_delay = None if delay is None else check_delay(delay)

    @property
    def addresses(self) -> list[IP]:
        """Those that it is configured with, whether or not its link is up. The link-local one is not among them."""
        self.network.catch_up()
        return list(self._addresses)

    def add_address(self, address: IP | str) -> None:
        """Add an IPv4 or IPv6 address. It takes two GID slots, for RoCE v1 and v2, and each raises GID_CHANGE.

        Raises:
            Refusal: It is no IP address (EINVAL), it is a multicast or loopback one (EADDRNOTAVAIL), or a port has it
                already (EEXIST).
            ExhaustedError: The GID table is full (ENOSPC).
        """
        what = f"add an address to {self.port}"
        ip = self._prepare(what, address)
        if ip.is_multicast or int(ip) <= 1 or ip == ipaddress.ip_address("127.0.0.1"):
            raise Refusal(what, f"{ip} cannot be the address of one port", errno=errno.EADDRNOTAVAIL)
        if owner := self.network.owners.get(gid_of(ip)):
            raise Refusal(what, f"{owner.port} has {ip}", "remove it there first", errno=errno.EEXIST)
        unlisted = 0 if self._has_addresses else len(self._addresses)  # they will need slots when the link is back
        if len(self._free_slots()) < len(_VERSIONS) * (1 + unlisted):
            why = f"its {self.device.profile.gid_tbl_len} GID slots are taken"
            raise ExhaustedError(what, why, "remove an address, or raise roce_gid_tbl_len", errno=errno.ENOSPC)
        self._addresses.append(ip)
        self.network.owners[gid_of(ip)] = self
        if self._has_addresses:
            self._announce(self._list(ip))

    def remove_address(self, address: IP | str) -> None:
        """Remove an address. Each GID slot that it leaves raises GID_CHANGE.

        Raises:
            Refusal: The interface does not have it (EADDRNOTAVAIL).
        """
        what = f"remove an address from {self.port}"
        ip = self._prepare(what, address)
        if ip not in self._addresses:
            why = f"it has {', '.join(map(str, self._addresses)) or 'none to remove'}, and not {ip}"
            raise Refusal(what, why, errno=errno.EADDRNOTAVAIL)
        self._addresses.remove(ip)
        del self.network.owners[gid_of(ip)]
        self._announce(self._unlist(ip))

    def _prepare(self, what: str, address: IP | str) -> IP:
        self.device.engine.require_open(what)
        self.device.require_working(what)
        self.network.catch_up()
        return _parse(what, address)

    # The GID table

    @property
    def gids(self) -> list[GIDEntry]:
        """The filled slots of the port's GID table."""
        self.network.catch_up()
        return sorted(self._slots.values())

    def gid_in(self, slot: int, *, or_former: bool = False) -> GIDEntry | None:
        """:meta private:"""
        return self._slots.get(slot) or (self._unlisted.get(slot) if or_former else None)

    def source_gid(self, remote: bytes) -> bytes:
        """The address that it would use to reach that one.

        :meta private:
        """
        self.network.catch_up()
        own = [gid for gid in map(gid_of, self._addresses) if is_ipv4(gid) == is_ipv4(remote)]
        if not is_ipv4(remote) and (is_link_local(remote) or not own):
            return self.link_local.packed
        if not own:
            why = f"{self.port} has no IPv4 address"
            raise Refusal(f"reach {gid_text(remote)}", why, "add one", errno=errno.EADDRNOTAVAIL)
        return remote if remote in own else own[0]

    def _free_slots(self) -> list[int]:
        """A slot stays taken while a QP or an address handle names it, so an address may return to another."""
        held = {thing.gid_slot for thing in self.device.held_objects()}
        slots = range(self.device.profile.gid_tbl_len)
        return [slot for slot in slots if slot not in self._slots and (self.port, slot) not in held]

    def _list(self, ip: IP) -> int:
        """Returns how many entries it made."""
        entries = [GIDEntry(slot, gid_of(ip), kind) for slot, kind in zip(self._free_slots(), _VERSIONS, strict=False)]
        for entry in entries:
            self._slots[entry.slot] = entry
            write_gid(self.port, entry, is_present=True)
        if len(entries) < len(_VERSIONS):
            self.host.log.write(f"{self.device.name}: unable to add gid {gid_text(gid_of(ip))} error=-{errno.ENOSPC}")
        return len(entries)

    def _unlist(self, ip: IP) -> int:
        entries = [entry for entry in self._slots.values() if entry.gid == gid_of(ip)]
        for entry in entries:
            self._unlisted[entry.slot] = self._slots.pop(entry.slot)
            write_gid(self.port, entry, is_present=False)
        return len(entries)

    def _announce(self, changes: int) -> None:
        for _ in range(0 if self.device.failed else changes):
            self.device.raise_port_event(EventType.GID_CHANGE, self.port)
        self.port.wake_waiters()

    # Following the link

    @property
    def is_up(self) -> bool:
        """Whether the port is ACTIVE."""
        return bool(self.port.raw_info.state == PortState.ACTIVE)

    def boot(self, address: ipaddress.IPv4Address) -> None:
        """For the network. If someone has taken its address by now, it goes without.

        :meta private:
        """
        owners = self.network.owners
        owners[self.link_local.packed] = self
        if owners.setdefault(gid_of(address), self) is self:
            self._addresses.append(address)
        self._has_addresses = self.is_up
        for ip in (self.link_local, *self._addresses) if self.is_up else (self.link_local,):
            self._list(ip)

    def follow_link(self) -> None:
        """For the network: the link has gone down, come up, or both.

        :meta private:
        """
        scheduler, awaiting = self.device.scheduler, self.network.awaiting_addresses
        if timer := awaiting.pop(self, None):
            timer.cancel()
        if self._has_addresses and self._address_delay is not None:
            self._has_addresses = False
            self._announce(sum(map(self._unlist, self._addresses)))
        if self.is_up and not self._has_addresses:
            seconds = scheduler.pick(self._address_delay or 0, f"the return of the addresses of {self.port}")
            awaiting[self] = scheduler.call_later(seconds, self._restore_addresses)
        self.port.wake_waiters()

    def _restore_addresses(self) -> None:
        del self.network.awaiting_addresses[self]
        self._has_addresses = True
        self._announce(sum(map(self._list, self._addresses)))

    def wait_configured(self) -> None:
        """Block while its addresses are on their way back."""
        self.network.catch_up()
        awaiting = self.network.awaiting_addresses
        self.port.changed.wait_for(lambda: self not in awaiting, f"the addresses of {self.port}", None)
