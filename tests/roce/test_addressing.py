"""GID tables, address resolution and datagrams on Ethernet."""

import errno
import re
from ipaddress import IPv4Address, IPv6Address

import pytest
from endpoints import End, connected

import hca_emu as hca
from hca_emu.ulp import ipoib

V1, V2 = hca.GIDType.ROCE_V1, hca.GIDType.ROCE_V2
MOVE = {"dest_qp_num": 9, "rq_psn": 0, "path_mtu": 1024, "max_dest_rd_atomic": 1, "min_rnr_timer": 1}


def gid(text):
    return IPv6Address(text if ":" in text else f"::ffff:{text}").packed


def way(near, far, slot, far_slot=None):
    return hca.AddressVector(dgid=far.ctx.query_gid(1, slot if far_slot is None else far_slot), sgid_index=slot)


def bring_up(end, peer, av, **changes):
    end.qp.modify(state=hca.QPState.INIT, port_num=1, pkey_index=0, access=hca.Access.REMOTE_WRITE)
    end.qp.modify(state=hca.QPState.RTR, av=av, **MOVE | {"dest_qp_num": peer.qp.qp_num} | changes)
    end.qp.modify(state=hca.QPState.RTS, sq_psn=0, timeout=10, retry_cnt=1, rnr_retry=0, max_rd_atomic=1)


def write(near, far, length=8):
    near.qp.post_write(near.mr[:length], far.mr.remote())
    return near.cq.wait()[0]


def test_a_port_is_active_with_no_lid_and_the_gid_table_of_linux(end):
    port = end.ctx.query_port()
    assert (port.state, port.lid, port.sm_lid, port.active_mtu.bytes) == (hca.PortState.ACTIVE, 0, 0, 1024)
    assert end.host.port.netdev.mac.hex(":") == "02:e3:ca:00:00:01"
    link_local, ipv4 = gid("fe80::e3:caff:fe00:1"), gid("127.0.10.1")
    assert end.ctx.query_gid_table() == [(0, link_local, V1), (1, link_local, V2), (2, ipv4, V1), (3, ipv4, V2)]
    assert (end.ctx.query_gid(1, 4), end.host.port.pkeys, end.events()) == (bytes(16), [0xFFFF], [])


@pytest.mark.parametrize("qp_type", [hca.QPType.RC, hca.QPType.UC])
def test_connect_chooses_roce_v2_over_ipv4(fabric, qp_type):
    fabric.trace.start()
    a, b = connected(fabric, qp_type)
    a.buffer[:5000] = b"roce!" * 1000
    assert write(a, b, 5000).ok
    assert b.buffer == a.buffer
    av = a.qp.query().av
    assert (av.dlid, av.dgid, av.sgid_index, av.hop_limit) == (0, gid(b.host.address), 3, 64)
    story = "\n".join(map(str, fabric.trace.tail(100)))
    assert "to ::ffff:127.0.10.2 QP" in story
    assert "LID" not in story
    assert list(fabric.findings) == []


@pytest.mark.parametrize("slot", range(4))
def test_every_slot_carries_traffic(fabric, slot):
    a, b = End(fabric, "a"), End(fabric, "b")
    bring_up(a, b, way(a, b, slot)), bring_up(b, a, way(b, a, slot)._replace(dlid=77))
    assert write(a, b).ok
    assert write(b, a).ok


@pytest.mark.parametrize("through", ["modify", "create_ah"])
@pytest.mark.parametrize(
    ("av", "code", "words"),
    [
        (0, errno.EINVAL, r"link layer is Ethernet.*0 \(fe80::.*3 \(::ffff:127.0.10.1, RoCE v2\)"),
        (hca.AddressVector(dgid=gid("127.0.10.2"), sgid_index=32), errno.EINVAL, r"Ethernet port has 32 GID.*3 \("),
        (hca.AddressVector(dgid=gid("127.0.10.2"), sgid_index=5), errno.ENODATA, r"empty on this Ethernet.*3 \("),
        (hca.AddressVector(dgid=gid("10.9.9.9"), sgid_index=3), errno.ETIMEDOUT, "no port has it"),
        (hca.AddressVector(dgid=gid("fe80::99"), sgid_index=1), errno.ETIMEDOUT, "no port has it"),
        (hca.AddressVector(dgid=gid("fd00::1"), sgid_index=1), errno.ENETUNREACH, "no route to fd00::1"),
        (hca.AddressVector(dgid=gid("127.0.10.2"), sgid_index=1), errno.EINVAL, "different IP versions"),
        (hca.AddressVector(dgid=gid("127.0.10.3"), sgid_index=3), errno.ETIMEDOUT, "port 1 of c is DOWN"),
    ],
)
def test_field_report_4_a_bad_address_is_refused_at_once(fabric, through, av, code, words):
    a, _, c = End(fabric, "a"), End(fabric, "b"), End(fabric, "c")
    c.host.link.down()
    a.qp.modify(state=hca.QPState.INIT, port_num=1, pkey_index=0, access=0)
    with pytest.raises(hca.Refusal) as refusal:
        a.pd.create_ah(av) if through == "create_ah" else a.qp.modify(state=hca.QPState.RTR, av=av, **MOVE)
    assert refusal.value.errno == code
    assert re.search(words, str(refusal.value), re.DOTALL)
    assert a.qp.state is hca.QPState.INIT


def test_roce_v1_takes_a_link_local_gid_on_trust(fabric):
    a, b = End(fabric, "a"), End(fabric, "b")
    bring_up(a, b, hca.AddressVector(dgid=gid("fe80::99")))
    assert "had no way to an unknown MAC address" in write(a, b).explain()


@pytest.mark.parametrize(
    ("slots", "words"),
    [((3, 2), "was RoCE v2, and QP .* at b uses RoCE v1"), ((3, 1), "from ::ffff:127.0.10.1, .* connected to fe80::")],
)
def test_ends_that_choose_different_slots_cannot_talk(fabric, slots, words):
    a, b = End(fabric, "a"), End(fabric, "b")
    bring_up(a, b, way(a, b, slots[0])), bring_up(b, a, way(b, a, slots[1]))
    wc = write(a, b)
    assert wc.status is hca.WCStatus.RETRY_EXC_ERR
    assert re.search(words, wc.explain())


def test_findings_about_connections_still_come(fabric):
    a, b = End(fabric, "a"), End(fabric, "b")
    assert a.host.port.lid == 0
    bring_up(a, b, way(a, b, 3)), bring_up(b, a, way(b, a, 3), path_mtu=512)
    a.pd.create_ah(way(a, b, 3))
    assert [finding.name for finding in fabric.findings] == ["mtu-mismatch"]


@pytest.mark.parametrize(("mtu", "active"), [(352, 256), (1119, 512), (1500, 1024), (4191, 2048), (9000, 4096)])
def test_the_active_mtu_is_the_largest_that_fits_a_frame(mtu, active):
    with hca.Fabric(link="RoCE", mtu=mtu) as fabric:
        a, b = connected(fabric)
        assert a.qp.query().path_mtu.bytes == a.ctx.query_port().active_mtu.bytes == active
        assert write(a, b, 8000).ok


def test_jumbo_frames_at_one_end_pass_only_small_messages(fabric):
    a, b = connected(fabric, path_mtu=4096)
    a.host.port.netdev.mtu = 9000
    assert write(a, b, 1000).ok
    assert "4096 bytes did not fit the Ethernet MTU of port 1 of b" in write(a, b, 5000).explain()
    assert b.host.port.counters().rcv_errors


def datagram(fabric, slot):
    a, b = connected(fabric, hca.QPType.UD)
    b.qp.post_recv(b.mr)
    ah = a.pd.create_ah(way(a, b, slot)._replace(traffic_class=0x68))
    a.qp.post_send(b"ping", to=ah.remote(b.qp.qp_num, hca.DEFAULT_QKEY))
    return a, b, b.cq.wait()[0]


def test_the_40_bytes_of_a_datagram_end_in_an_ipv4_header(fabric):
    a, b, wc = datagram(fabric, 3)
    assert (wc.byte_len, wc.slid, wc.flags, b.buffer[40:44]) == (44, 0, hca.WCFlags.GRH, b"ping")
    header = bytes(b.buffer[20:40])
    assert header[:10] == bytes([0x45, 0x68, 0, 20 + 8 + 12 + 8 + 4 + 4, 0, 0, 0x40, 0, 64, 17])
    assert header[12:] == IPv4Address(a.host.address).packed + IPv4Address(b.host.address).packed
    assert int.from_bytes(header) % 0xFFFF == 0


@pytest.mark.parametrize("slot", range(4))
def test_a_datagram_is_answered_from_the_slot_that_it_came_to(fabric, slot):
    a, b, wc = datagram(fabric, slot)
    ah = b.pd.create_ah_from_wc(wc, b.buffer)
    assert (ah.av.sgid_index, ah.av.dgid, ah.av.traffic_class) == (slot, a.ctx.query_gid(1, slot), 0x68)
    a.qp.post_recv(a.mr)
    b.qp.post_send(b"pong", to=ah.remote(wc.src_qp, hca.DEFAULT_QKEY))
    assert a.statuses(2) == [hca.WCStatus.SUCCESS] * 2
    assert a.buffer[40:44] == b"pong"


@pytest.mark.parametrize(("group", "slot"), [("239.1.1.1", 3), ("ff0e::5", 1), ("ff0e::5", 0)])
def test_attaching_is_enough_for_multicast(fabric, group, slot):
    sender, member = connected(fabric, hca.QPType.UD)
    other, outsider = End(fabric, "c", hca.QPType.UD), End(fabric, "d", hca.QPType.UD)
    fabric.connect(other.qp, outsider.qp)
    member.qp.attach_mcast(gid(group)), other.qp.attach_mcast(gid("239.2.2.2"))
    to = sender.pd.create_ah(hca.AddressVector(dgid=gid(group), sgid_index=slot))

    def receivers():
        for end in (member, other, outsider):
            end.qp.post_recv(end.mr)
        sender.qp.post_send(b"all", to=to.remote(hca.MULTICAST_QPN, hca.DEFAULT_QKEY))
        fabric.run_until_idle()
        return [end for end in (member, other, outsider) if end.cq.poll()]

    assert receivers() == [member]
    assert outsider.host.port.counters().rcv_packets == 0
    member.qp.detach_mcast(gid(group))
    assert receivers() == []


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda end: end.host.fabric.sm, "no subnet manager"),
        (lambda end: end.host.fabric.sa, "no subnet administrator"),
        (lambda end: end.host.sa, "no subnet administrator"),
        (lambda end: ipoib.Interface(end.host), "no IPoIB"),
        (lambda end: end.pd.create_qp(hca.QPType.SMI, send_cq=end.cq), "no QP0"),
        (lambda end: end.host.port.set_pkeys([0x8001]), "no partitions"),
        (lambda end: end.qp.modify(alt_path=hca.AlternatePath(way(end, end, 3))), "no alternate paths"),
        (lambda end: end.host.fabric.add_host(profile="mthca"), "mthca profile has no RoCE"),
        (lambda end: end.host.port.netdev.add_address("127.0.10.1"), "port 1 of solo has 127.0.10.1"),
        (lambda end: end.host.port.netdev.add_address("ten"), "is no IP address"),
        (lambda end: end.host.port.netdev.add_address("239.1.1.1"), "cannot be the address of one port"),
        (lambda end: end.host.port.netdev.remove_address("10.0.0.1"), "it has 127.0.10.1, and not 10.0.0.1"),
        (lambda end: [end.host.port.netdev.add_address(f"10.0.0.{n}") for n in range(1, 16)], "32 GID slots are"),
        (lambda end: hca.Fabric(link="roce", sm=False), "no subnet manager"),
        (lambda end: hca.Fabric(link="roce", mtu=100), "Ethernet MTU"),
        (lambda end: hca.Fabric(mtu=9000), "add link='roce'"),
        (lambda end: hca.Fabric(link="iwarp"), "use 'ib' or 'roce'"),
    ],
)
def test_what_makes_no_sense_is_refused(end, attempt, words):
    with pytest.raises(hca.Refusal, match=words):
        attempt(end)
