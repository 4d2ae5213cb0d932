"""tshark judges the captures."""

import struct
import zlib

import pytest
from endpoints import End, connected
from ipoib_hosts import MODES, ready
from tshark import tshark

import hca_emu as hca

BTH = "infiniband.bth."


def crc16(data):
    crc = 0xFFFF
    for bit in (byte >> shift & 1 for byte in data for shift in range(8)):
        crc = (crc << 1 ^ 0x100B * (crc >> 15 ^ bit)) & 0xFFFF
    return int(f"{crc ^ 0xFFFF:016b}"[::-1], 2)


def check_crcs(path):
    """tshark does not, so this follows the specification by itself."""
    data = path.read_bytes()[24:]
    while data:
        end = 16 + struct.unpack_from("<I", data, 8)[0]
        frame, data = data[32:end], data[end:]
        masked = bytearray(frame[:-6])
        masked[0] |= 0xF0
        if frame[1] & 1:
            masked[:12], masked[15] = b"\xff" * 8 + bytes([frame[8] | 0xF]) + b"\xff" * 3, 0xFF
        masked[12 + 40 * (frame[1] & 1)] = 0xFF
        assert frame[-6:] == struct.pack("<IH", zlib.crc32(masked), crc16(frame[:-2]))
        assert int.from_bytes(frame[4:6]) * 4 + 2 == len(frame)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.pcap"


def test_rc_messages_are_cut_into_their_packets(path):
    with hca.Fabric(pcap=path) as fabric:
        a, b = connected(fabric, path_mtu=256, sq_psn=0xFFFFFE)
        a.buffer[:601] = bytes(range(200)) * 3 + b"!"
        b.qp.post_recv(b.mr), b.qp.post_recv()
        for post in (
            lambda: a.qp.post_send(a.mr[:601], imm=0x01020304),
            lambda: a.qp.post_write(a.mr[:300], b.mr.remote(8), imm=5),
            lambda: a.qp.post_read(a.mr[1000:1600], b.mr.remote()),
            lambda: a.qp.post_fetch_add(a.mr[:8], b.mr.remote(2048), 7),
            lambda: a.qp.post_compare_swap(a.mr[:8], b.mr.remote(2048), 7, 9),
        ):
            post()
            assert a.cq.wait()[0].ok
    rows = tshark(path, BTH + "opcode", BTH + "psn", BTH + "padcnt", "infiniband.aeth.msn")
    assert rows == [
        *[(0, 0xFFFFFE, 0, ""), (1, 0xFFFFFF, 0, ""), (3, 0, 3, ""), (17, 0, 0, 1)],
        *[(6, 1, 0, ""), (9, 2, 0, ""), (17, 2, 0, 2)],
        *[(12, 3, 0, ""), (13, 3, 0, 3), (14, 4, 0, ""), (15, 5, 0, 3)],
        *[(20, 6, 0, ""), (18, 6, 0, 4), (19, 7, 0, ""), (18, 7, 0, 5)],
    ]
    reth = [f"infiniband.reth.{name}" for name in ("va", "r_key", "dmalen")]
    assert tshark(path, *reth, BTH + "destqp", only=f"{BTH}opcode == 6") == [
        (b.mr.iova + 8, b.mr.rkey, 300, b.qp.qp_num)
    ]
    atomics = [f"infiniband.{name}" for name in ("atomiceth.swapdt", "atomiceth.cmpdt", "atomicacketh.origremdt")]
    assert tshark(path, *atomics, only=f"{BTH}opcode >= 18") == [(7, 0, ""), ("", "", 0), (9, 7, ""), ("", "", 7)]
    assert b"\x01\x02\x03\x04" + bytes(range(112, 200)) + b"!\0\0\0" in path.read_bytes()
    check_crcs(path)


def test_uc_has_its_own_opcodes_and_no_acks(path):
    with hca.Fabric(pcap=path) as fabric:
        a, b = connected(fabric, hca.QPType.UC, path_mtu=256, sq_psn=9)
        b.qp.post_recv(b.mr), b.qp.post_recv()
        a.qp.post_send(a.mr[:600])
        a.qp.post_write(a.mr[:300], b.mr.remote(8), imm=5)
        b.cq.wait(2)
    rows = tshark(path, BTH + "opcode", BTH + "psn", BTH + "a", "infiniband.reth.dmalen")
    assert rows == [(32, 9, 0, ""), (33, 10, 0, ""), (34, 11, 0, ""), (38, 12, 0, 300), (41, 13, 0, "")]
    check_crcs(path)


def test_xrc_requests_name_their_srq(path):
    """tshark knows XRC's opcodes, and not the header that follows the BTH."""
    with hca.Fabric(pcap=path) as fabric:
        a, b = End(fabric, "a", hca.QPType.XRC_SEND), End(fabric, "b")
        xrcd = b.ctx.open_xrcd()
        srq = b.pd.create_srq(4, xrcd=xrcd, cq=b.cq)
        fabric.connect(a.qp, xrcd.create_qp(), sq_psn=9)
        a.qp.post_write(b"rdma", b.mr.remote(), srq_num=srq.number)
        assert a.cq.wait()[0].ok
        after_bth = struct.pack(">IQII", srq.number, b.mr.iova, b.mr.rkey, 4) + b"rdma"
    assert tshark(path, BTH + "opcode", BTH + "psn") == [(0xAA, 9), (0xB1, 9)]
    assert after_bth in path.read_bytes()
    check_crcs(path)


def test_naks_carry_their_syndromes(path):
    with hca.Fabric(pcap=path) as fabric:
        a, b = connected(fabric, min_rnr_timer=3)
        fabric.faults.drop(kind="write", nth=1)
        fabric.call_later(10e-6, b.qp.post_recv, b.mr)
        for posts in ([(a.qp.post_send, b"x")], [(a.qp.post_write, b"x", b.mr.remote())] * 2):
            for post, *arguments in posts:
                post(*arguments)
            a.cq.wait(len(posts))
        a.qp.post_write(b"x", hca.RemoteAddress(0, 1))
        a.cq.wait()
    rows = tshark(path, "infiniband.aeth.syndrome", BTH + "psn", only="infiniband.aeth.syndrome > 31")
    assert rows == [(0x23, 0), (0x60, 1), (0x62, 3)]


def test_a_datagram_with_a_grh(path):
    with hca.Fabric(pcap=path) as fabric:
        a, b = End(fabric, "a", hca.QPType.UD), End(fabric, "b", hca.QPType.UD)
        fabric.connect(a.qp, b.qp)
        b.qp.post_recv(b.mr)
        av = hca.AddressVector(b.host.port.lid, sl=3, dgid=b.host.port.gid, flow_label=0x12345, hop_limit=9)
        fabric.sleep(1.5)
        a.qp.post_send(b"hello", to=a.pd.create_ah(av).remote(b.qp.qp_num, hca.DEFAULT_QKEY))
        b.cq.wait()
        expected = 100, 3, a.host.port.lid, 0x12345, 9, hca.DEFAULT_QKEY, a.qp.qp_num
    names = ("bth.opcode", "lrh.sl", "lrh.slid", "grh.flowlabel", "grh.hoplmt", "deth.q_key", "deth.srcqp")
    [(*fields, time)] = tshark(path, *(f"infiniband.{name}" for name in names), "frame.time_epoch")
    assert (tuple(fields), float(time)) == (expected, pytest.approx(1.5, abs=1e-5))
    assert bytes(b.buffer[:40]) in path.read_bytes()
    check_crcs(path)


@pytest.mark.parametrize("mode", MODES)
def test_ipoib_with_its_sa_and_cm_traffic(path, mode):
    with hca.Fabric(pcap=path) as fabric:
        ready(fabric, mode=mode)
        lids = {host.port.lid for host in fabric.hosts.values()}
    fields = "_ws.col.Info", "infiniband.pathrecord.dlid", "arp.dst.proto_ipv4", "icmp.type", BTH + "opcode"
    rows = tshark(path, *fields)
    text = "\n".join(row[0] for row in rows)
    assert "SubnAdmSet(MCMemberRecord)" in text
    assert {row[1] for row in rows if "SubnAdmGetResp(PathRecord)" in row[0]} == lids
    assert "10.0.0.2" in [row[2] for row in rows]
    assert [row[3:] for row in rows if row[3] != ""] == [
        (kind, 4 if mode == "connected" else 100) for kind in (8, 0)
    ] * 2
    assert all((name in text) == (mode == "connected") for name in ("ConnectRequest", "ConnectReply", "ReadyToUse"))
    check_crcs(path)
