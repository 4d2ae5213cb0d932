"""Memory on the card."""

from typing import TYPE_CHECKING, Any

from .._engine.enums import Access
from .._engine.raw import ffi, lib
from ..device.node import require_room
from ..errors import Refusal, check_range
from ..host import Buffer
from .keyed import Keyed, check_access
from .resource import Resource

if TYPE_CHECKING:
    from .context import Context
    from .pd import ProtectionDomain


class DeviceMemory(Resource):
    """`length` bytes of memory on the device, made by `Context.alloc_dm`.

    Work requests reach it through `ProtectionDomain.reg_dm_mr`.
    """

    closing_verb = "free_dm"

    def __init__(self, context: "Context", length: int) -> None:
        super().__init__(context)
        what, device = "allocate device memory", self.device
        with self._begin(what) as lease:
            device.require_feature(what, "max_dm_size")
            self.length = check_range(what, "length", length, 1, device.profile.max_dm_size, "max_dm_size")
            lease.take(device.pools.dm, self.length)
            self.ref = require_room(lib.hca_dm_create(self.engine.actor, self.length), what)
        self._publish()

    def __str__(self) -> str:
        return f"device memory of {self.length} bytes"

    def check_part(self, what: str, offset: int, length: int | None) -> tuple[int, int]:
        """:meta private:"""
        self.require_open(what)
        offset = check_range(what, "offset", offset, 0, self.length)
        room = self.length - offset
        return offset, room if length is None else check_range(what, "length", length, 0, room)

    def _part(self, what: str, offset: int, length: int | None) -> Any:
        offset, length = self.check_part(what, offset, length)
        return ffi.buffer(ffi.cast("char *", lib.hca_dm_address(self.engine.actor, self.ref)) + offset, length)

    def read(self, offset: int = 0, length: int | None = None) -> bytes:
        """Return a copy of `length` bytes from `offset`, by default up to the end."""
        return bytes(self._part("read device memory", offset, length))

    def write(self, data: Buffer, offset: int = 0) -> None:
        """Copy `data` in at `offset`. The caller keeps its buffer."""
        payload = bytes(memoryview(data))
        self._part("write device memory", offset, len(payload))[:] = payload

    def _destroy(self) -> None:
        lib.hca_dm_destroy(self.engine.actor, self._hand_over(), self.length)


class DeviceRegion(Keyed):
    """Registered device memory, made by `ProtectionDomain.reg_dm_mr`. Its addresses start at 0."""

    def __init__(self, pd: "ProtectionDomain", dm: DeviceMemory, access: int, offset: int, length: int | None) -> None:
        super().__init__(pd)
        what = "register device memory"
        with self._begin(what) as lease:
            offset, self.length = self.sibling(what, "dm", dm, DeviceMemory).check_part(what, offset, length)
            self.access = Access(check_access(what, access))
            if not self.access & Access.ZERO_BASED or self.access & Access.ON_DEMAND:
                raise Refusal(what, "device memory is addressed from 0, and never paged", "ask for ZERO_BASED access")
            self._take_keys(lease)
            self._create(what, kind=lib.HCA_MR_DEVICE, access=self.access, address=offset, dm=dm.ref)
        self._publish(pd, dm)
