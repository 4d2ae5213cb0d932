"""Linux 3.13 as a Xen dom0 with mthca: a latency test brings the OOM killer down on an almost empty host."""

import struct

from .. import Access, ClosedError, Fabric, Host, Process, Refusal, RemoteAddress, rdmacm
from ..host.pages import OOMTask
from ..host.xen import XenDom0
from ..ulp import ipoib
from .incident import Incident, Knob, Outcome, kernel_logs
from .memory_states import IDLE

_PORT = 18515
_ROUNDS = 100
_BUFFER = struct.Struct(">QI")  # its address and rkey, as private data
_LOGIN = (2634, 2671, 2672, 2749, 2750, 2889)  # from the login's sshd down to ib_rdma_lat, each the parent of the next


def _rdma_lat(cm_id: rdmacm.CMID, output: list[str]) -> None:
    """Either side of a ping-pong of WRITEs, on an id that has its QP."""
    qp, fabric, is_client = cm_id.qp, cm_id.host.fabric, cm_id.event is None or cm_id.event.listen_id is None
    mr = qp.pd.reg_mr(2, Access.LOCAL_WRITE | Access.REMOTE_WRITE)
    qp.post_recv()
    request = cm_id.event
    (cm_id.connect if is_client else cm_id.accept)(_BUFFER.pack(*mr.remote()))
    peer_event = cm_id.event if is_client else request
    assert peer_event is not None
    remote = RemoteAddress(*_BUFFER.unpack_from(peer_event.private_data))
    for end, qp_num, (address, rkey) in (("local", qp.qp_num, mr.remote()), ("remote", qp.query().dest_qp_num, remote)):
        output.append(f"{end:>7} address: QPN {qp_num:#x} RKey {rkey:#x} VAddr {address:#016x}")
    started = fabric.now
    for _ in range(_ROUNDS):
        if not is_client:
            qp.send_cq.wait()
        qp.post_recv()
        qp.post_write(mr[1:], remote, imm=0, signaled=False)
        if is_client:
            qp.send_cq.wait()
    output.append(f"Latency typical: {(fabric.now - started) / _ROUNDS / 2 * 1e6:.2f} usec")


def _serve(listener: rdmacm.CMID) -> None:
    _rdma_lat(listener.get_request(), [])


def _ping(hosts: tuple[Host, Host]) -> str:
    near, far = (ipoib.Interface(host) for host in hosts)
    for interface in (near, far):
        interface.up()
        interface.wait_carrier()
    return f"IPoIB works: a ping took {near.ping(far.ip) * 1e6:.0f} us. Its doorbells use the kernel's own mapping."


def _watch_kills(host: Host, program: Process) -> list[OOMTask]:
    """A login's processes go when one of their ancestors does."""
    killed: list[OOMTask] = []

    def hang_up(victim: OOMTask) -> None:
        killed.append(victim)
        if victim.pid in _LOGIN:
            program.close()

    host.memory.on_kill.append(hang_up)
    return killed


def _scenario(xen: bool, bar_gib: float, identity_map: bool, num_mtt: int, log_mtts_per_seg: int) -> Outcome:
    story: list[str] = []
    output: list[str] = []
    with Fabric() as fabric:
        host = fabric.add_host("dom0", profile="mthca", memory=IDLE, num_mtt=num_mtt, log_mtts_per_seg=log_mtts_per_seg)
        peer = fabric.add_host("peer", profile="mthca")
        if xen:
            XenDom0(host, int(bar_gib * 2**30), identity_above_ram=identity_map)
        program = host.add_process("ib_rdma_lat", pid=_LOGIN[-1])
        killed = _watch_kills(host, program)
        fabric.spawn(_serve, peer.rdma_cm.listen(_PORT), daemon=True)
        try:
            story.append(_ping((host, peer)))
            _rdma_lat(host.rdma_cm.resolve(peer.address, _PORT, process=program), output)
            story.append(f"ib_rdma_lat made its {_ROUNDS} round trips.")
        except Refusal as refusal:
            story.append(f"A full table is a plain error, and nothing is killed: cannot {refusal.what}: {refusal.why}.")
            return Outcome(kernel_logs(host), True, story)
        except ClosedError:
            mtt, victims = host.device.pools.use()["mtt"], ", ".join(f"{task.name} ({task.pid})" for task in killed)
            story += [
                f"ib_rdma_lat registered memory and connected. {mtt.limit - mtt.used} MTT entries were free.",
                f"Its first post_send stored to the doorbell page, at {bar_gib:g} GiB, which Xen cannot translate. "
                "The fault ended in the OOM killer, and so did each retry of the store.",
                f"With {host.memory.free >> 18} GiB free, it killed {victims}. The last took the login with it.",
            ]
        return Outcome({"ib_rdma_lat on dom0": "\n".join(output)} | kernel_logs(host), bool(killed), story)


MTHCA_XEN_OOM = Incident(
    name="mthca-xen-oom",
    summary="On a Xen dom0, a program's first doorbell has the OOM killer end other processes, with 58 GB free",
    knobs={
        "xen": Knob(True, "whether the host runs under Xen"),
        "bar_gib": Knob(57344.0, "where firmware put the card's PCI BAR, in GiB", (0, 1 << 22)),
        "identity_map": Knob(False, "whether frames above the end of RAM are mapped 1:1, as from Linux 3.16"),
        "num_mtt": Knob(1 << 20, "MTT segments", (16, 1 << 26)),
        "log_mtts_per_seg": Knob(3, "a segment has 2 to the power of this many entries", (1, 5)),
    },
    fixes={"identity_map": True},
    scenario=_scenario,
    established=(
        "IPoIB and ibping worked. ib_rdma_lat printed both ends' QPN and RKey, then a page fault ran the OOM killer.",
        "It killed libvirtd with 58 GB free. Larger num_mtt and log_mtts_per_seg changed nothing.",
    ),
    inferred=(
        "The BAR lay beyond the memory map. The report gives no address; a dom0 with the same symptoms had 56 TiB.",
        "The empty page table entry was taken for an unused swap slot, and the fault handler returned VM_FAULT_OOM.",
        "The kills went on until the login's sshd went, which explains the dropped connection.",
    ),
)
