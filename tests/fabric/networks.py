"""Fabrics of several switches, and traffic to try them with."""

from transport.rig import End

import hca_emu as hca

GROUP = bytes.fromhex("ff12" + "00" * 13 + "07")


def ring(fabric, size=3):
    """Switches s0, s1 and so on, with one host each."""
    switches = [fabric.add_switch(f"s{number}") for number in range(size)]
    hosts = [fabric.add_host(cabled=False) for _ in switches]
    for host, switch in zip(hosts, switches, strict=True):
        fabric.add_link(host, switch)
    for number, switch in enumerate(switches):
        fabric.add_link(switch, switches[number - 1])
    return hosts


def connected(one, other):
    a, b = End(one), End(other)
    for end in (a, b):
        end.qp.modify(
            state=hca.QPState.INIT, port_num=end.host.port.number, pkey_index=0, access=hca.Access.REMOTE_WRITE
        )
    one.fabric.connect(a.qp, b.qp)
    return a, b


def write(a, b, length=8):
    a.qp.post_write(a.mr[:length], b.mr.remote())
    return a.send_cq.wait()[0]


def can_write(one, other):
    return write(*connected(one, other)).ok


def member(host):
    end = End(host, hca.QPType.UD)
    host.fabric.connect(end.qp, end.qp)
    end.qp.attach_mcast(GROUP, host.fabric.sm.join(host.port, GROUP))
    for _ in range(32):
        end.qp.post_recv(end.mr)
    return end


def copies_heard(sender, ends):
    av = hca.AddressVector(sender.fabric.sm.groups[GROUP].mlid, dgid=GROUP)
    sender.qp.post_send(b"all", to=sender.pd.create_ah(av).remote(hca.MULTICAST_QPN, hca.DEFAULT_QKEY))
    return [len(end.received()) for end in ends]


def event_names(end):
    return [kind.name for kind, _ in end.events()]
