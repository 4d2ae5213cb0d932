"""CPU time for each MAD round trip, path query and connection, at counts ten times apart."""

import time

import hca_emu as hca
from hca_emu import mad, rdmacm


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


def microseconds_each(work, count):
    start = time.process_time()
    with hca.Fabric() as fabric:
        work(fabric, count)
    return (time.process_time() - start) / count * 1e6


if __name__ == "__main__":
    for work in (round_trips, rmpp_segments, path_queries, connections, hosts_connecting):
        microseconds_each(work, 2)
        counts = (1, 25, 250) if work is hosts_connecting else (1, 100, 1000, 10_000)
        print(work.__name__, *(f"{count}: {microseconds_each(work, count):,.0f} us" for count in counts), sep="\t")
