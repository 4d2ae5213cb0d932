"""Domains, regions, windows and device memory."""

import errno
import os

from ...errors import Refusal, UnsupportedError
from ...verbs import SGE, Context, DeviceMemory, Keyed, MemoryRegion, ProtectionDomain, Range, ThreadDomain
from ...verbs.keyed import check_access
from ..schema import Reply
from ..session import Session, handles

_PREFETCH, _PREFETCH_WRITE, _PREFETCH_NO_FAULT = range(3)

# By enum hca_pin_error: what is wrong with the memory, and the fix.
_PIN_ERRORS = {
    "not_mapped": ("is not mapped", "check the address and the length"),
    "not_readable": ("cannot be read", "check the address and the length, or make it readable"),
    "not_writable": ("is read-only, and the device could write to it", "ask for read access only, or make it writable"),
    "past_end_of_file": ("is past the end of its file, or the file has no room for it", "extend the file first"),
    "device_mapping": ("is a device's or a secret mapping, whose pages cannot be pinned", "register ordinary memory"),
    "out_of_memory": ("cannot be given pages, because the machine is out of memory", "register less"),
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
    status = os.fstat(fd)
    key = _Inode((status.st_dev, status.st_ino))
    key.fd = os.open(f"/proc/self/fd/{fd}", os.O_PATH)  # not a dup, which would keep the program's locks
    create, exclusive = bool(oflags & os.O_CREAT), bool(oflags & os.O_EXCL)
    return Reply(session.adopt(context.open_xrcd(key, create=create, exclusive=exclusive)))


class _Inode(tuple[int, int]):
    """A file's device and inode. Like the kernel's domain it holds the inode, so no new file can get its number."""

    fd: int | None = None

    def __repr__(self) -> str:
        return f"inode {self[1]}"

    def __del__(self) -> None:
        if self.fd is not None:
            os.close(self.fd)


def _keys(session: Session, keyed: Keyed) -> Reply:
    return Reply(session.adopt(keyed, lkey=keyed.lkey, rkey=keyed.rkey))


def _refuse_fault(what: str, address: int, error: str) -> Refusal:
    why, fix = _PIN_ERRORS[error]
    code = errno.ENOMEM if error == "out_of_memory" else errno.EFAULT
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
    bad_address: int,
) -> Reply:
    if pin_error != "ok":
        what = f"register {length} bytes at {address:#x}"
        pd.require_open(what)
        check_access(what, access)
        raise _refuse_fault(what, bad_address, pin_error)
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
    bad_address: int,
) -> Reply:
    if pin_error != "ok":
        raise _refuse_fault(f"re-register {mr}", bad_address, pin_error)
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
