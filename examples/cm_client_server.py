"""A client and a server that meet through rdma_cm. The server's private data says where the client may READ."""

import struct

import hca_emu as hca
from hca_emu import rdmacm

PORT = 7471
WHERE = struct.Struct(">QII")  # address, rkey and length


def serve(host):
    host.fabric.sleep(0.5)  # the client's first try comes too soon
    with host.rdma_cm.listen(PORT) as listener, listener.get_request() as peer:
        print(f"server: {peer.remote.ip} asks for", peer.event.private_data.rstrip(b"\0"))
        mr = peer.qp.pd.reg_mr(bytearray(b"hello from the server"), hca.Access.REMOTE_READ)
        peer.accept(WHERE.pack(*mr.remote(), mr.length))
        peer.expect(rdmacm.CMEventType.DISCONNECTED)
        print("server: the client has gone")


def connect(host, address):
    while True:
        try:
            return host.rdma_cm.connect(address, PORT, b"motd")
        except rdmacm.CMError as error:
            print("client:", error.event.why)
            host.fabric.sleep(1)


def fetch(host, address):
    with connect(host, address) as server:
        addr, rkey, length = WHERE.unpack_from(server.event.private_data)
        mr = server.qp.pd.reg_mr(length, hca.Access.LOCAL_WRITE)
        server.qp.post_read(mr, hca.RemoteAddress(addr, rkey))
        assert server.qp.send_cq.wait()[0].ok
        print("client: read", bytes(mr.buffer))


with hca.Fabric() as fabric:
    a, b = fabric.add_host("a"), fabric.add_host("b")
    fabric.spawn(serve, b)
    fabric.spawn(fetch, a, b.address)
    fabric.run()
