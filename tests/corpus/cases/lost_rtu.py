"""The RTU is lost, so the first request reaches a server whose QP is still in RTR and cannot answer."""

import hca_emu as hca
from hca_emu.testing import Endpoint

SERVICE = 0x1234


def climb(qp, connection, *states):
    for state in states:
        qp.modify(**connection.qp_attributes(state))


def listen(end):
    """Returns the list that will hold the connection."""
    accepted = []

    def handle(event):
        if event.type is hca.cm.IBCMEventType.REQ_RECEIVED:
            climb(end.qp, event.source, hca.QPState.INIT, hca.QPState.RTR)
            end.qp.post_recv(end.mr)
            accepted.append(event.source)
            event.source.accept(hca.cm.ConnParam(end.qp.qp_num))
        elif event.type is hca.cm.IBCMEventType.ESTABLISHED:
            climb(end.qp, event.source, hca.QPState.RTS)

    end.host.cm.listen(SERVICE, handle)
    return accepted


def serve(end, accepted, fixed):
    assert end.cq.wait()[0].ok
    if fixed:
        accepted[0].notify_established()
    end.qp.post_send(b"reply")
    assert end.cq.wait()[0].ok


def run(fabric, fixed):
    client, server = Endpoint(fabric, "client"), Endpoint(fabric, "server")
    fabric.faults.drop(mad="cm.RTU", maybe=True)
    fabric.spawn(serve, server, listen(server), fixed)

    events = fabric.queue("the CM's events")
    path = client.host.sa.path(server.host.port.gid)
    connection = client.host.cm.connect(path, SERVICE, hca.cm.ConnParam(client.qp.qp_num), events.put)
    assert events.get().type is hca.cm.IBCMEventType.REP_RECEIVED
    climb(client.qp, connection, hca.QPState.INIT, hca.QPState.RTR, hca.QPState.RTS)
    client.qp.post_recv(client.mr)
    connection.confirm()
    fabric.sleep(0.1)  # longer than any delay, so that only a loss lets the request come first
    client.qp.post_send(b"request")
    assert all(wc.ok for wc in client.cq.wait(2))
