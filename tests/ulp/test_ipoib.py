import errno
import struct
import subprocess

import pytest
from ipoib_hosts import MODES, assert_nothing_is_held, interfaces, ping_all, ready

import hca_emu as hca
from hca_emu.ulp import ipoib

GROUP = "239.1.2.3"


@pytest.mark.parametrize("profile", ["generic", "mthca", "mlx4", "mlx5", "ehca"])
@pytest.mark.parametrize(("mode", "mtu", "packets"), [("datagram", 2044, 33), ("connected", 65520, 2)])
def test_the_largest_ping_crosses_in_as_many_packets_as_the_mtu_needs(fabric, profile, mode, mtu, packets):
    near, far = ready(fabric, mode=mode, profile=profile)
    before = far.stats.rx_packets
    assert 0 < near.ping(far.ip, size=65507) < 0.001
    assert (near.mtu, far.stats.rx_packets - before) == (mtu, packets)


def test_a_connected_interface_falls_back_to_datagrams_for_a_peer_that_is_not(fabric):
    (near,) = interfaces(fabric, 1, mode="connected")
    far = ipoib.Interface(fabric.add_host("far"), "10.0.0.2")
    far.up()
    ping_all([near, far], size=9000)
    assert (near.host.cm.connections, near.link_address.connected) == ({}, True)


@pytest.mark.parametrize("mode", MODES)
def test_a_burst_longer_than_every_queue_arrives_whole_and_in_order(fabric, mode):
    near, far = ready(fabric, mode=mode)
    sender, receiver = near.udp(5000), far.udp(7)
    messages = [number.to_bytes(2) * (number % 1500) for number in range(1000)]
    for message in messages:
        sender.sendto(message, ("10.0.0.2", 7))
    assert [receiver.recvfrom(1) for _ in messages] == [(message, ("10.0.0.1", 5000)) for message in messages]


def test_broadcasts_reach_everyone_and_multicasts_only_members(fabric):
    group = ready(fabric, 3)
    sockets = [interface.udp(9) for interface in group]
    sockets[1].join(GROUP)
    fabric.run_until_idle()
    for address in ("10.0.0.255", GROUP):
        sockets[0].sendto(address.encode(), (address, 9))
        fabric.run_until_idle()
    assert [socket.pending for socket in sockets] == [1, 2, 1]
    assert bytes.fromhex("ff12401bffff0000 000000000f010203") in fabric.sm.groups
    for interface in group:
        interface.close()
    assert_nothing_is_held(fabric)


def sum_of_words(data):
    total = sum(struct.unpack(f">{(len(data) + 1) // 2}H", data + bytes(len(data) % 2)))
    while total >> 16:
        total = (total & 0xFFFF) + (total >> 16)
    return total


class Stranger:
    """A member of the broadcast group that speaks raw frames."""

    def __init__(self, fabric):
        self.host = host = fabric.add_host("stranger")
        record = host.sa.join(hca.sa.MCMemberRecord(mgid=hca.sa.broadcast_mgid(), pkey=0xFFFF)).wait()
        pd = host.open().alloc_pd()
        self.qp = pd.create_qp(hca.QPType.UD, send_cq=pd.context.create_cq(256), max_inline_data=256)
        self.qp.modify(state=hca.QPState.INIT, port_num=1, pkey_index=0, qkey=record.qkey)
        self.qp.modify(state=hca.QPState.RTR)
        self.qp.modify(state=hca.QPState.RTS, sq_psn=0)
        self.qp.attach_mcast(record.mgid, record.mlid)
        self.link = self.qp.qp_num.to_bytes(4) + host.port.gid
        self.mr = pd.reg_mr(4096)

    def receive(self):
        self.qp.post_recv(self.mr)
        return bytes(self.mr.buffer[hca.GRH_SIZE : self.qp.recv_cq.wait(timeout=5)[0].byte_len])

    def send(self, frame, to):
        ah = self.qp.pd.create_ah(to.port.lid)
        self.qp.post_send(frame, to=ah.remote(to.link_address.qp_num, 0x0B1B), signaled=False)


def test_frames_are_those_of_the_rfcs(fabric):
    (near,), stranger = ready(fabric, 1), Stranger(fabric)
    own_link = near.qp.qp_num.to_bytes(4) + near.port.gid
    own_ip, its_ip, arp = bytes([10, 0, 0, 1]), bytes([10, 0, 0, 9]), bytes.fromhex("0806 0000 0020 0800 14 04")
    near.udp(0x1234).sendto(b"odd", ("10.0.0.9", 0x5678))
    assert stranger.receive() == arp + b"\0\1" + own_link + own_ip + bytes(20) + its_ip

    stranger.send(arp + b"\0\2" + stranger.link + its_ip + own_link + own_ip, near)
    frame = stranger.receive()
    ip, udp = frame[4:24], frame[24:]
    assert (frame[:4], ip[:4], ip[6:10], ip[12:]) == (b"\x08\0\0\0", b"\x45\0\0\x1f", b"\0\0\x40\x11", own_ip + its_ip)
    assert (udp[:6], udp[8:]) == (bytes.fromhex("1234 5678 000b"), b"odd")
    assert sum_of_words(ip) == sum_of_words(own_ip + its_ip + b"\0\x11\0\x0b" + udp) == 0xFFFF

    fabric.spawn(near.ping, "10.0.0.9", daemon=True)
    icmp = stranger.receive()[24:]
    assert (icmp[:2], len(icmp), sum_of_words(icmp)) == (b"\x08\0", 64, 0xFFFF)


@pytest.mark.parametrize("mode", MODES)
def test_tshark_finds_every_checksum_good(mode, tmp_path):
    with hca.Fabric(pcap=tmp_path / "ipoib.pcap") as fabric:
        near, far = ready(fabric, mode=mode)
        near.udp().sendto(bytes(1001), (far.ip, 40000))
        near.ping(far.ip, size=3000)  # two fragments, but one RC packet: tshark does not join those
    fields = ["arp.hw.size", "ip.checksum.status", "icmp.checksum.status", "udp.checksum.status", "_ws.malformed"]
    options = ["-oip.check_checksum:TRUE", "-oudp.check_checksum:TRUE", *(f"-e{name}" for name in fields)]
    command = ["tshark", "-r", tmp_path / "ipoib.pcap", "-Tfields", *options]
    rows = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    columns = zip(*(row.split("\t") for row in rows), strict=True)
    assert [set(column) - {""} for column in columns] == [{"20"}, {"1"}, {"1"}, {"1"}, set()]


def test_rubbish_is_counted_and_does_no_harm(fabric):
    group, stranger = ready(fabric), Stranger(fabric)
    frames = [b"", b"\x08", b"\x08\0\0\0" + b"\x45" * 30, b"\x08\x06\0\0" + bytes(60), b"\x86\xdd" + bytes(50)]
    for frame in frames:
        stranger.send(frame, group[0])
    fabric.run_until_idle()
    assert group[0].stats.rx_errors == len(frames)
    ping_all(group)


def test_three_packets_wait_for_a_path_and_later_ones_are_dropped(fabric):
    near, far = interfaces(fabric)
    fabric.run_until_idle()
    sender, receiver = near.udp(), far.udp(7)
    for number in range(5):
        sender.sendto(bytes([number]), (far.ip, 7))
    fabric.run_until_idle()
    assert [receiver.recvfrom()[0] for _ in range(receiver.pending)] == [b"\0", b"\1", b"\2"]
    assert near.stats.tx_dropped == 2


def test_a_child_reaches_only_its_partition(fabric):
    parents = ready(fabric, 3)
    fabric.sm.set_partition(0x8001, full=[parent.host for parent in parents[:2]])
    children = [parent.add_child(0x8001, f"10.1.0.{n}") for n, parent in enumerate(parents, 1)]
    for child in children:
        child.up()
    ping_all(children[:2])
    with pytest.raises(hca.Timeout, match=r"ib0\.8001 of c .* P_Key 0x8001 is not in the port's table"):
        children[2].wait_carrier(30)
    with pytest.raises(hca.Timeout, match="nothing has answered ARP"):
        children[0].ping(children[2].ip)
    parents[0].close()
    assert children[0].closed


def join_times(interface, status):
    text = f"multicast join failed for ff12:401b:ffff:0000:0000:0000:ffff:ffff, status {status}"
    return [round(line.time) for line in interface.host.log if line.text == f"ib0: {text}"]


def test_a_refused_broadcast_join_backs_off_until_the_partition_has_a_group(fabric):
    fabric.sa.groups.ipoib_partitions = []
    (interface,) = interfaces(fabric, 1)
    with pytest.raises(hca.Timeout, match="broadcast group is not joined"):
        interface.wait_carrier(50)
    assert join_times(interface, -22) == [0, 2, 6, 14, 30, 46]
    fabric.sa.groups.ipoib_partitions = None
    interface.wait_carrier()
    assert round(fabric.now) == 62


def test_a_silent_sa_gives_timeouts_and_the_backoff_delays_recovery_from_a_reregister(fabric):
    (interface,) = ready(fabric, 1)
    fabric.sa.silent = True
    fabric.sm.reregister()
    fabric.sleep(60)
    fabric.sa.silent = False
    assert join_times(interface, -110)[0] in (3, 6)
    assert interface.broadcast.record is None
    fabric.run_until(lambda: interface.broadcast.record)
    assert 60 < fabric.now < 80


def test_a_group_is_joined_once_a_multicast_lid_is_free(fabric):
    near, far = ready(fabric)
    fabric.sm.multicast_lids = 2
    hog, socket = near.udp(), far.udp(9)
    hog.join("239.9.9.9")
    fabric.run_until_idle()
    socket.join(GROUP)
    fabric.sleep(1)
    assert "0f01:0203, status -22" in far.host.log
    hog.close()
    fabric.sleep(2)
    near.udp().sendto(b"at last", (GROUP, 9))
    assert socket.recvfrom(1)[0] == b"at last"


def test_an_interface_that_goes_down_during_its_join_stays_down_and_out_of_the_group(fabric):
    answer = fabric.faults.hold(mad="sa.MCMemberRecord", method="GetResp")
    (interface,) = interfaces(fabric, 1)
    answer.wait()
    interface.down()
    answer.release()
    fabric.run_until_idle()
    assert (interface.carrier, fabric.sa.groups.members(hca.sa.broadcast_mgid())) == (False, {})
    interface.up()
    interface.wait_carrier()


def test_an_endless_backoff_does_not_hide_a_deadlock(fabric):
    fabric.sa.groups.ipoib_partitions = []
    (interface,) = interfaces(fabric, 1)
    with pytest.raises(hca.Deadlock, match="a datagram's arrival"):
        interface.udp().recvfrom()


@pytest.mark.parametrize(
    ("misuse", "code", "words"),
    [
        (lambda ib0: ib0.ping("10.9.0.1"), errno.ENETUNREACH, "not in 10.0.0.0/24"),
        (lambda ib0: ib0.ping("node1"), errno.EINVAL, "not an IPv4 address"),
        (lambda ib0: ib0.udp().sendto(bytes(65508), ("10.0.0.2", 7)), errno.EMSGSIZE, "room for 65507"),
        (lambda ib0: (ib0.udp(7), ib0.udp(7)), errno.EADDRINUSE, "in use"),
        (lambda ib0: ib0.udp().join("10.0.0.2"), errno.EINVAL, "not a multicast address"),
        (lambda ib0: (ib0.down(), ib0.ping("10.0.0.2")), errno.ENETDOWN, "is down"),
        (lambda ib0: ib0.add_child(0x7FFF, "10.1.0.1"), errno.ENOTUNIQ, "already serves"),
        (lambda ib0: ib0.add_child(0x8000, "10.1.0.1"), errno.EINVAL, "empty P_Key"),
        (lambda ib0: ipoib.Interface(ib0.host, "10.0.0.300"), errno.EINVAL, "not an IPv4 address"),
        (lambda ib0: ipoib.Interface(ib0.host, mode="reliable"), errno.EINVAL, "no mode"),
        (
            lambda ib0: ipoib.Interface(ib0.host, mode="connected", behaviour=ipoib.LINUX_2005),
            errno.EOPNOTSUPP,
            "no connected mode",
        ),
    ],
)
def test_misuse_is_refused_with_its_cause(fabric, misuse, code, words):
    (interface,) = ready(fabric, 1)
    with pytest.raises(hca.Refusal, match=words) as refused:
        misuse(interface)
    assert refused.value.errno == code
    interface.close()
    assert_nothing_is_held(fabric)


def test_closing_wakes_a_reader(fabric):
    (interface,) = ready(fabric, 1)
    fabric.spawn(lambda: (fabric.sleep(1), interface.close()))
    with pytest.raises(hca.ClosedError):
        interface.udp().recvfrom()
