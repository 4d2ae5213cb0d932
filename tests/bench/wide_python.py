"""Work for the wide table, through the Python API. Each takes a new fabric and a size."""

import mmap

from in_python import connected, exchange

import hca_emu as hca
from hca_emu import mad, rdmacm
from hca_emu.ulp import ipoib

# Traffic


def messages(fabric, count, size=8):
    ends = connected(fabric, size)
    for _ in range(count):
        exchange(*ends)


def lossy_messages(fabric, count):
    fabric.impair(loss=0.01)
    messages(fabric, count, 16_384)


def one_message(fabric, mebibytes):
    messages(fabric, 1, mebibytes << 20)


def datagrams(fabric, count):
    (qp, cq, mr), (peer, peer_cq, peer_mr) = connected(fabric, 256, hca.QPType.UD)
    to = qp.pd.create_ah(peer.device.port().lid).remote(peer.qp_num, hca.DEFAULT_QKEY)
    for _ in range(count):
        peer.post_recv(peer_mr)
        qp.post_send(mr[:64], to=to)
        assert peer_cq.wait()[0].ok
        cq.wait()


def atomics(fabric, count):
    (qp, cq, mr), (peer, _, _) = connected(fabric)
    counter = peer.pd.reg_mr(8, hca.Access.LOCAL_WRITE | hca.Access.REMOTE_ATOMIC).remote()
    for _ in range(count):
        qp.post_fetch_add(mr, counter, 1)
        assert cq.wait()[0].ok


def events(fabric, count):
    (qp, cq, mr), (peer, peer_cq, peer_mr) = connected(fabric, has_channels=True)
    for _ in range(count):
        peer.post_recv(peer_mr)
        peer_cq.req_notify()
        qp.post_send(mr)
        peer_cq.channel.get_event().ack_events()
        assert peer_cq.poll()[0].ok
        cq.wait()


def scatter_lists(fabric, pieces):
    (qp, cq, mr), (peer, peer_cq, peer_mr) = connected(fabric, 64 * pieces, max_send_sge=32, max_recv_sge=32)
    sources, targets = ([region[64 * n : 64 * (n + 1)] for n in range(pieces)] for region in (mr, peer_mr))
    for _ in range(3000):
        peer.post_recv(targets)
        qp.post_send(sources)
        assert peer_cq.wait()[0].ok
        cq.wait()


def queue_pairs(fabric, count, shared=False):
    """Half on each of two hosts. Each pair has a message under way at once, and then the contexts are closed."""
    pds = [fabric.add_host().open().alloc_pd() for _ in range(2)]
    cqs, mrs = [pd.context.create_cq(count) for pd in pds], [pd.reg_mr(8) for pd in pds]
    srq = pds[1].create_srq(count // 2) if shared else None
    for _ in range(count // 2):
        qp = pds[0].create_qp(hca.QPType.RC, send_cq=cqs[0], max_send_wr=1, max_recv_wr=1)
        peer = pds[1].create_qp(hca.QPType.RC, send_cq=cqs[1], max_send_wr=1, max_recv_wr=1, srq=srq)
        fabric.connect(qp, peer)
        (srq or peer).post_recv(mrs[1])
        qp.post_send(mrs[0])
    assert all(wc.ok for cq in cqs for wc in cq.wait(count // 2))
    for pd in pds:
        pd.context.close()


def queue_pairs_on_an_srq(fabric, count):
    queue_pairs(fabric, count, shared=True)


def tasks(fabric, count):
    """They all wait for one lock."""

    def hold():
        with lock:
            fabric.sleep(1)

    lock = fabric.lock()
    for _ in range(count):
        fabric.spawn(hold)
    fabric.run()


# Memory


def regions(fabric, count):
    pd, buffer = fabric.add_host().open().alloc_pd(), bytearray(4096)
    for _ in range(count):
        pd.reg_mr(buffer)


def regions_and_cqs(fabric, count):
    with fabric.add_host().open() as context:
        pd = context.alloc_pd()
        for _ in range(count):
            context.create_cq(1)
            pd.reg_mr(64).close()


def registrations(fabric, kibibytes):
    pd, buffer = fabric.add_host().open().alloc_pd(), mmap.mmap(-1, kibibytes << 10, mmap.MAP_PRIVATE)
    for _ in range(1000):
        pd.reg_mr(buffer).close()


# Hosts


def hosts(fabric, count):
    [fabric.add_host() for _ in range(count)][-1].port.wait_active()


def opened_hosts(fabric, count):
    for _ in range(count):
        fabric.add_host().open()


def fat_tree(fabric, count):
    fabric.add_topology(hca.Topology.fat_tree(count))[-1].port.wait_active()


def topology_file(fabric, count):
    fabric.add_topology(f"{count}.topology")[-1].port.wait_active()


# Management


def round_trips(fabric, count):
    a, b = fabric.add_host(), fabric.add_host()
    server = b.mad.register(0x09, [mad.Method.GET], lambda request: server.reply(request))
    client = a.mad.register(0x09)
    for _ in range(count):
        client.request(mad.Mad(0x09, mad.Method.GET, 1), b.port.lid)


def rmpp_segments(fabric, count):
    a, b = fabric.add_host(), fabric.add_host()
    server = b.mad.register(0x30, [mad.Method.SET])
    a.mad.register(0x30).send(mad.Mad(0x30, mad.Method.SET, 1, bytes(216 * count)), b.port.lid)
    server.receive()


def path_queries(fabric, count):
    a, b = fabric.add_host(), fabric.add_host()
    for _ in range(count):
        a.sa.path(b.port.gid)


def connections(fabric, count, hosts=1):
    """All are open at once, and are then closed with events unread."""
    server, clients = fabric.add_host(), [fabric.add_host() for _ in range(hosts)]
    listener = server.rdma_cm.create_id(server.rdma_cm.create_event_channel())
    listener.bind(port=7)
    listener.listen()

    def serve():
        while True:
            event = listener.channel.get_event()
            if event.type is rdmacm.CMEventType.CONNECT_REQUEST:
                event.id.create_qp()
                event.id.accept()

    task = fabric.spawn(serve)
    ids = [clients[number % hosts].rdma_cm.connect(server.address, 7) for number in range(count)]
    task.cancel()
    for cm_id in ids:
        cm_id.close()
    fabric.run()
    listener.channel.close()


def hosts_connecting(fabric, count):
    connections(fabric, count, count)


def interfaces(fabric, count, mode="datagram"):
    """All join the broadcast group at once."""
    members = fabric.add_topology(hca.Topology.fat_tree(count))
    made = [ipoib.Interface(host, mode=mode) for host in members]
    for interface in made:
        interface.up()
    for interface in made:
        interface.wait_carrier()
    return made


def pings(fabric, count, mode="datagram"):
    near, far = interfaces(fabric, 2, mode)
    for _ in range(count):
        near.ping(far.ip)


def connected_pings(fabric, count):
    pings(fabric, count, "connected")
