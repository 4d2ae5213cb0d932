"""tshark judges RoCE captures."""

import struct
import zlib
from ipaddress import IPv6Address

from endpoints import connected
from tshark import tshark

import hca_emu as hca

BTH = "infiniband.bth."
# The bits that a router may change, and so count as ones: by EtherType, from the IP header or GRH on.
VARIANT = {
    0x0800: "00ff0000 00000000 ff00ffff" + "00" * 8 + "00000000 0000ffff 00000000 ff",
    0x86DD: "0fffffff 000000ff" + "00" * 32 + "00000000 0000ffff 00000000 ff",
    0x8915: "0fffffff 000000ff" + "00" * 32 + "00000000 ff",
}


def check_icrcs(path):
    """tshark does not, so this follows the specification by itself."""
    data = path.read_bytes()[24:]
    assert data
    while data:
        end = 16 + struct.unpack_from("<I", data, 8)[0]
        frame, data = data[16:end], data[end:]
        ones = bytes.fromhex(VARIANT[int.from_bytes(frame[12:14])]).ljust(len(frame), b"\0")
        masked = bytes(byte | one for byte, one in zip(frame[14:-4], ones, strict=False))
        assert frame[-4:] == struct.pack("<I", zlib.crc32(b"\xff" * 8 + masked))


def test_a_connection_is_udp_to_port_4791_over_ipv4(tmp_path):
    path = tmp_path / "t.pcap"
    with hca.Fabric(link="roce", pcap=path) as fabric:
        a, b = fabric.add_host(), fabric.add_host()
        listener = b.rdma_cm.listen(7471)
        passive = fabric.spawn(lambda: (request := listener.get_request(), request.accept())[0])
        qp, far = a.rdma_cm.connect(b.address, 7471).qp, passive.join().qp
        qp.post_write(qp.pd.reg_mr(1501), far.pd.reg_mr(2000, hca.Access.ALL).remote())
        assert qp.send_cq.wait()[0].ok
    there, back = ("02:e3:ca:00:00:02", "127.0.10.1", "127.0.10.2"), ("02:e3:ca:00:00:01", "127.0.10.2", "127.0.10.1")
    rows = tshark(path, "eth.dst", "ip.src", "ip.dst", BTH + "opcode", "ip.len", "ip.checksum.status", "udp.dstport")
    assert [row[:3] for row in rows] == [there, back, there, there, there, back]
    assert [row[3:5] for row in rows] == [*[(100, 308)] * 3, (6, 1084), (8, 524), (17, 48)]
    assert {row[5:] for row in rows} == {(1, 4791)}
    assert tshark(path, "infiniband.cm.req.prim_remotegid_ipv4", only="infiniband.cm.req") == [("127.0.10.2",)]
    check_icrcs(path)


def test_the_other_kinds_of_gid_and_multicast(tmp_path):
    path = tmp_path / "t.pcap"
    with hca.Fabric(link="roce", pcap=path) as fabric:
        a, b = connected(fabric, hca.QPType.UD)
        groups = [(3, IPv6Address("::ffff:239.129.1.2").packed), (1, IPv6Address("ff0e::1:2").packed)]
        for slot, dgid in [(0, b.host.port.gid), (1, b.host.port.gid), *groups]:
            ah = a.pd.create_ah(hca.AddressVector(dgid=dgid, sgid_index=slot, traffic_class=0x68, flow_label=0x12345))
            a.qp.post_send(b"datagram", to=ah.remote(b.qp.qp_num, hca.DEFAULT_QKEY))
            assert a.cq.wait()[0].ok
    assert tshark(path, "eth.dst", "eth.type", "udp.srcport", BTH + "destqp") == [
        ("02:e3:ca:00:00:02", 0x8915, "", b.qp.qp_num),
        ("02:e3:ca:00:00:02", 0x86DD, 0xE341, b.qp.qp_num),
        ("01:00:5e:01:01:02", 0x0800, 0xE341, b.qp.qp_num),
        ("33:33:00:01:00:02", 0x86DD, 0xE341, b.qp.qp_num),
    ]
    check_icrcs(path)
