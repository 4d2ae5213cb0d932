"""One HCA."""

import errno
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Protocol

from .._engine import PAGE_SIZE, Cause
from .._engine.enums import MTU_BY_BYTES, EventType, Opcode, WCStatus, Why
from ..errors import DeviceError, UnsupportedError, check_range
from ..host import AddressSpace, Buffer, ClosesOnExit, KernelLog, Pin
from ..host.base import BaseHost
from .keys import KeyFormat
from .node import Identity, Node, NodeTable, Port, map_iommu, node_config, require_room
from .pools import Pools
from .profile import LANE_SPEEDS, LINK_WIDTH_CODES, Profile
from .quirks import Quirks
from .quirks.ehca import EhcaQuirks
from .sizing import power_of_two

_MELLANOX_VENDOR_ERRORS = {WCStatus.RETRY_EXC_ERR: 0x81, WCStatus.RNR_RETRY_EXC_ERR: 0x87}
_QUIRKS = {"generic": Quirks, "ehca": EhcaQuirks}  # by a profile's `driver`
_QUIRK_FLAGS = (
    "poisons_failed_wc",
    "qp_access_is_key_error",
    "zero_depth_is_one",
    "reports_sm_change",
    "reports_same_pkeys",
    "reports_init_as_error",
)


@functools.lru_cache(maxsize=32)
def _node_config(profile: Profile) -> Any:
    invalidates = profile.max_mw or profile.max_fast_reg_pages
    optional = {
        Opcode.ATOMIC_CMP_AND_SWP: profile.atomics,
        Opcode.ATOMIC_FETCH_AND_ADD: profile.atomics,
        Opcode.ATOMIC_WRITE: profile.atomic_write,
        Opcode.LOCAL_INV: invalidates,
        Opcode.SEND_WITH_INV: invalidates,
        Opcode.BIND_MW: profile.max_mw,
        Opcode.REG_MR: profile.max_fast_reg_pages,
    }
    vendor_errors = _MELLANOX_VENDOR_ERRORS if profile.vendor_errors == "mellanox" else {}
    keys = KeyFormat(profile)
    errnos = ("early_send_errno", "early_recv_errno", "oversize_errno")
    fields = {
        "num_ports": profile.phys_port_cnt,
        "vendor_id": profile.vendor_id & 0xFFFFFF,
        "device_id": profile.vendor_part_id & 0xFFFF,
        "revision": profile.hw_ver,
        "width": LINK_WIDTH_CODES[profile.link_width],
        "speed": LANE_SPEEDS[profile.lane_speed][1],
        "max_mtu": MTU_BY_BYTES[profile.max_mtu],
        "pkey_table_size": profile.max_pkeys,
        "gid_table_size": profile.gid_tbl_len,
        "max_msg_size": profile.max_msg_sz,
        "max_qp_rd_atom": profile.max_qp_rd_atom,
        "max_qp_init_rd_atom": profile.max_qp_init_rd_atom,
        "opcodes": sum(1 << opcode for opcode in Opcode if optional.get(opcode, True)),
        "key_rotation": keys.rotation,
        "mpt_index_mask": keys.table - 1,
        "log_num_mtt": power_of_two(profile.num_mtt).bit_length() - 1,
        "log_mtts_per_seg": profile.log_mtts_per_seg,
        "quirks": {
            "scatter_to_cqe": profile.scatter_to_cqe,
            "has_sqd": profile.sqd,
            "notifies_if_not_empty": profile.notifies_for_old,
            "vendor_err": [vendor_errors.get(status, 0) for status in WCStatus],
            **{name: getattr(errno, getattr(profile, name), 0) for name in errnos},
            **{name: getattr(profile, name) for name in _QUIRK_FLAGS},
        },
    }
    return node_config(fields)


class HeldObject(Protocol):
    """What a device needs of a verbs object."""

    gid_slot: tuple[Port, int] | None

    def device_failed(self, cause: Cause, /) -> None: ...


class DeviceClient(Protocol):
    """What a device needs of a Context that is open on it."""

    @property
    def resources(self) -> Iterable[HeldObject]: ...
    def queue_event(self, kind: EventType, element: "Port | Device", cause: Cause = ..., /) -> None: ...
    def abandon(self) -> None: ...


class Device(Node):
    """One HCA, made by `Fabric.add_host` or `Fabric.add_device`. `Host.open` gives a context on it.

    Attributes:
        name: Its name on its host, such as `hca0`.
        host: The host that it is in.
        profile: Its limits and features.
        ports: Its ports, by number.
        guid: Its node GUID.
        failed: Whether it has had a fatal error.
        removed: Whether it has been removed.
    """

    def __init__(
        self,
        table: NodeTable,
        host: BaseHost,
        siblings: "list[Device]",
        name: str,
        profile: Profile,
        identity: Identity | None = None,
    ) -> None:
        config = _node_config(profile)
        super().__init__(table, config, f"{host.name} {name}", identity)
        self.host = host
        self._siblings = siblings  # the devices of its host, which it leaves when it is removed
        self.name = name
        self.profile = profile
        self.log: KernelLog = host.log
        self.opcodes: int = config.opcodes  # a bit for each Opcode that it knows
        self.ports = {number: Port(self, number) for number in range(1, profile.phys_port_cnt + 1)}
        self.key_format: KeyFormat = KeyFormat(profile)
        self.quirks = _QUIRKS[profile.driver](self)
        self.failed = self.removed = False
        self.contexts: list[DeviceClient] = []  # verbs.contexts_of gives them with their type
        # Kernel code that hears of port events and of DEVICE_FATAL. It must not block.
        self.observers: list[Callable[[EventType, Port | Device], object]] = []
        self.special_qps: set[tuple[int, int]] = set()  # port and QP number
        self.xrc_domains: dict[Hashable, Any] = {}
        self.mappings: dict[int, DMAMapping] = {}
        self.bus = AddressSpace(1 << 32, 1 << 42)

    def __str__(self) -> str:
        return self.host.name if self._siblings == [self] else f"{self.host.name}/{self.name}"

    def __repr__(self) -> str:
        return f"<Device {self.name} of {self.host.name}: {self.profile.name}>"

    def _repr_html_(self) -> str:
        from ..render.notebook import table

        rows = (
            (name, use.used, use.limit, ", ".join(f"{holder}: {count}" for holder, count in use.holders.items()))
            for name, use in self.pools.use().items()
        )
        return table(self, rows, ("pool", "used", "limit", "held by"))

    @functools.cached_property
    def pools(self) -> Pools:
        """The finite things that it hands out, such as QPs and MTT entries.

        They are made when first needed, since most devices of a large fabric are never opened.
        """
        return Pools(self)

    def port(self, number: int = 1) -> Port:
        """Return a port. They count from 1, and a number that the device lacks raises `Refusal`."""
        return self.ports[check_range(f"use a port of {self}", "port_num", number, 1, len(self.ports), "port count")]

    def require_working(self, what: str) -> None:
        """:meta private:"""
        if self.failed:
            raise self.failure(what)

    def failure(self, what: str) -> DeviceError:
        """:meta private:"""
        held = [str(resource) for resource in self.held_objects()]
        shown = ", ".join(held[:8]) + (f" and {len(held) - 8} more" if len(held) > 8 else "")
        return DeviceError(
            what,
            f"{self.name} of {self.host.name} {'was removed' if self.removed else 'has failed'}",
            "close the context, which never recovers, and open a working device",
            note=shown and f"Still held on it: {shown}",
        )

    def require_feature(self, what: str, setting: str) -> None:
        """:meta private:"""
        if not getattr(self.profile, setting):
            why = f"the {self.profile.name} profile does not offer it"
            raise UnsupportedError(what, why, f"use the generic profile, or set {setting} in this one")

    def held_objects(self) -> list[HeldObject]:
        """:meta private:"""
        return [resource for context in self.contexts for resource in context.resources]

    def dma_map(self, buffer: Buffer) -> "DMAMapping":
        """Give a buffer a bus address, for the DMA MR, fast registration and FMRs.

        The buffer cannot be freed or resized until the mapping is closed.

        Raises:
            Refusal: The buffer is empty (EINVAL), or read-only or not contiguous (EFAULT).
        """
        return DMAMapping(self, buffer)

    def raise_port_event(self, event: EventType, port: Port) -> None:
        """:meta private:"""
        if recorder := self.host.fabric.trace.recorder:
            recorder.device_event(self, event, port)
        if event is EventType.LID_CHANGE:
            self.table.on_lid_change(port)
        self.quirks.port_event(event, port)
        for context in self.contexts:
            context.queue_event(event, port)
        for observer in self.observers:
            observer(event, port)

    def fail(self) -> None:
        """Inject a fatal error: contexts get DEVICE_FATAL, QPs go to ERR and links go down.

        Control verbs then raise `DeviceError`, but closing works. The device never recovers.
        """
        if self.failed:
            return
        self.before_use()
        self.failed = True
        self.log.write(f"{self.name}: {'device removed' if self.removed else 'catastrophic error detected'}")
        cause = Cause(Why.DEVICE_FAILED, node=self.id)
        if recorder := self.host.fabric.trace.recorder:
            recorder.device_event(self, EventType.DEVICE_FATAL, self.name)
        for context in self.contexts:
            context.queue_event(EventType.DEVICE_FATAL, self, cause)
        for resource in self.held_objects():
            resource.device_failed(cause)
        for port in self.ports.values():
            if port.link is not None:
                port.link.down()
        self.scheduler.take_reports()
        for observer in self.observers:
            observer(EventType.DEVICE_FATAL, self)

    def remove(self) -> None:
        """Remove the device while it is in use: it fails as with `fail`, and leaves its host.

        Closing one of its objects then frees the object, and raises `DeviceError`.
        """
        if not self.removed:
            self.removed = True
            self._siblings.remove(self)
            self.engine.invalidate_routes()
            self.fail()

    def abandon(self) -> None:
        """The fabric has closed.

        :meta private:
        """
        for context in self.contexts:
            context.abandon()
        for mapping in list(self.mappings.values()):
            mapping.close()


class DMAMapping(ClosesOnExit):
    """A buffer of `length` bytes that the device can reach at the bus address `address`. `Host.dma_map` makes one."""

    def __init__(self, device: Device, buffer: Buffer) -> None:
        what = "map a buffer for DMA"
        self._device = device
        self._pin = pin = Pin(what, buffer)
        self.buffer = buffer
        try:
            pin.require_writable(what)
            self.length = check_range(what, "its length", pin.length, 1, 1 << 40)
            self.address = device.bus.take(what, self.length)
            require_room(map_iommu(device, self.address, pin.address, pin.length), what)
        except BaseException:
            pin.release()
            raise
        device.mappings[self.address] = self

    def __repr__(self) -> str:
        return f"<DMAMapping of {self.length} bytes at {self.address:#x}>"

    @property
    def pages(self) -> list[int]:
        """The bus address of each page."""
        return list(range(self.address, self.address + self.length, PAGE_SIZE))

    def close(self) -> None:
        """Unmap the buffer, which is then the caller's again. A later access by the device fails."""
        device = self._device
        if device.mappings.get(self.address) is not self:
            return
        if not device.engine.closed:
            map_iommu(device, self.address, 0, self.length)
        del device.mappings[self.address]
        device.bus.give_back(self.address, self.length)
        self._pin.release()
