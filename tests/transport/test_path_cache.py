"""A live QP remembers the way to its peer. Virtual time looks it up for every packet, and so is the reference."""

import pytest

import hca_emu as hca
from hca_emu.testing import Endpoint


def reconnect_elsewhere(fabric, near, far):
    far.qp.modify(state=hca.QPState.RESET)
    fabric.connect(far.qp, Endpoint(fabric, "third").qp)
    far.qp.post_recv(far.mr)


CHANGES = {
    "nothing": lambda fabric, near, far: None,
    "near link down": lambda fabric, near, far: near.host.link.down(),
    "far link down": lambda fabric, near, far: far.host.link.down(),
    "near LID": lambda fabric, near, far: fabric.sm.set_lid(near.host.port, 900),
    "far LID": lambda fabric, near, far: fabric.sm.set_lid(far.host.port, 900),
    "near P_Key": lambda fabric, near, far: near.host.port.set_pkeys([0x8001]),
    "far P_Key": lambda fabric, near, far: far.host.port.set_pkeys([0x8001]),
    "peer in ERR": lambda fabric, near, far: far.qp.modify(state=hca.QPState.ERR),
    "peer destroyed": lambda fabric, near, far: far.qp.close(),
    "peer taken": reconnect_elsewhere,
    "peer failed": lambda fabric, near, far: far.host.device.fail(),
    "loss": lambda fabric, near, far: fabric.impair(loss=1),
    "ACKs dropped": lambda fabric, near, far: fabric.faults.drop(kind="ack"),
}


def outcome(change, live):
    """What the send after a change does, before any timer fires."""
    with hca.Fabric(live=live) as fabric:
        near, far = Endpoint(fabric, "near"), Endpoint(fabric, "far")
        fabric.connect(near.qp, far.qp, timeout=0, path_mtu=1024)
        for _ in range(4):
            far.qp.post_recv(far.mr)
        for size in (1, 100, 5000, None):
            if size is None:
                change(fabric, near, far)
            near.qp.post_send(near.mr[: size or 8])
            if not live:
                fabric.run_until_idle()
        sent, received = ([wc.byte_len for wc in end.cq.poll() if wc.ok] for end in (near, far))
        return sent, near.qp.status().last_drop, near.host.port.counters(), far.host.port.counters(), received


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_fabric_meets_the_very_next_packet(name):
    live = outcome(CHANGES[name], live=True)
    assert live == outcome(CHANGES[name], live=False)
    assert len(live[0]) == (4 if name == "nothing" else 3)
