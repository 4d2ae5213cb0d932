"""Domains, regions, windows and device memory."""

import errno
import os

from ...errors import Refusal, UnsupportedError
from ...verbs import SGE, Context, DeviceMemory, Keyed, MemoryRegion, ProtectionDomain, Range, ThreadDomain
from ...verbs.keyed import check_access
from ..schema import Reply
from ..session import Session, handles

_PREFETCH, _PREFETCH_WRITE, _PREFETCH_NO_FAULT = range(3)

# By enum hca_pin_error.
_PIN_ERRORS = {
    "not_mapped": ("is not mapped", "check the address and the length", errno.EFAULT),
    "not_readable": ("cannot be read", "check the address and the length, or make it readable", errno.EFAULT),
    "not_writable": (
        "is read-only, and the device could write to it",
        "ask for read access only, or make it writable",
        errno.EFAULT,
    ),
    "past_end_of_file": (
        "is past the end of its file, or the file has no room for it",
        "extend the file first",
        errno.EFAULT,
    ),
    "device_mapping": (
        "is a device's or a secret mapping, whose pages cannot be pinned",
        "register ordinary memory",
        errno.EFAULT,
    ),
    "out_of_memory": ("cannot be given pages, because the machine is out of memory", "register less", errno.ENOMEM),
}


@handles
def alloc_pd(session: Session, context: Context) -> Reply:
    return Reply(session.adopt(context.alloc_pd()))


@handles
def alloc_td(session: Session, context: Context) -> Reply:
    return Reply(session.adopt(ThreadDomain(context)))


@handles
def alloc_parent_domain(session: Session, context: Context, pd: ProtectionDomain, td: ThreadDomain | None) -> Reply:
    parent = context.alloc_parent_domain(pd)
    parent.hold(td)
    return Reply(session.adopt(parent))


@handles
def open_xrcd(session: Session, context: Context, oflags: int, fd: int | None) -> Reply:
    if fd is None:
        return Reply(session.adopt(context.open_xrcd()))
    # The kernel's domain holds the inode, so that no new file can get its number. So does this key, while it lives.
    key = _Inode(fd)
    return Reply(
        session.adopt(context.open_xrcd(key, create=bool(oflags & os.O_CREAT), exclusive=bool(oflags & os.O_EXCL)))
    )


class _Inode:
    _fd: int | None = None

    def __init__(self, fd: int) -> None:
        status = os.fstat(fd)
        self._identity = status.st_dev, status.st_ino
        self._fd = os.open(f"/proc/self/fd/{fd}", os.O_PATH)  # not a dup, which would keep the program's locks

    def __repr__(self) -> str:
        return f"inode {self._identity[1]}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Inode) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __del__(self) -> None:
        if self._fd is not None:
            os.close(self._fd)


def _keys(session: Session, keyed: Keyed) -> Reply:
    return Reply(session.adopt(keyed, lkey=keyed.lkey, rkey=keyed.rkey))


def _refuse_fault(what: str, address: int, error: str) -> Refusal:
    why, fix, code = _PIN_ERRORS[error]
    return Refusal(what, f"the memory at {address:#x} {why}", fix, errno=code)


@handles
def reg_mr(
    session: Session,
    pd: ProtectionDomain,
    address: int,
    length: int,
    iova: int,
    access: int,
    pin_error: str,
    fault_address: int,
) -> Reply:
    if pin_error != "ok":
        what = f"register {length} bytes at {address:#x}"
        pd.require_open(what)
        check_access(what, access)
        raise _refuse_fault(what, fault_address, pin_error)
    return _keys(session, pd.reg_range(address, length, access, iova=iova))


@handles
def rereg_mr(
    session: Session,
    mr: MemoryRegion,
    pd: ProtectionDomain | None,
    moves: bool,
    address: int,
    length: int,
    changes_access: bool,
    access: int,
    pin_error: str,
    fault_address: int,
) -> Reply:
    if pin_error != "ok":
        raise _refuse_fault(f"re-register {mr}", fault_address, pin_error)
    mr.rereg(Range(address, length) if moves else None, access=access if changes_access else None, pd=pd)
    return _keys(session, mr)


@handles
def advise_mr(session: Session, pd: ProtectionDomain, advice: int, iova: int, length: int, lkey: int) -> Reply:
    """Tells the program which of its addresses to fault in."""
    if advice not in (_PREFETCH, _PREFETCH_WRITE, _PREFETCH_NO_FAULT):
        raise UnsupportedError("advise on a region", f"advice {advice} is unknown", "use a kind of prefetch")
    pd.advise_mr([SGE(iova, length, lkey)], write=advice == _PREFETCH_WRITE)
    mr = pd.on_demand[lkey]
    return Reply({"address": mr.address + iova - mr.iova})


@handles
def alloc_mw(session: Session, pd: ProtectionDomain, mw_type: int) -> Reply:
    return _keys(session, pd.alloc_mw(mw_type))


@handles
def alloc_dm(session: Session, context: Context, length: int) -> Reply:
    return Reply(session.adopt(context.alloc_dm(length)))


@handles
def reg_dm_mr(session: Session, pd: ProtectionDomain, dm: DeviceMemory, offset: int, length: int, access: int) -> Reply:
    return _keys(session, pd.reg_dm_mr(dm, access, offset=offset, length=length))
