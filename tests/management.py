"""Fixtures for tests of the MAD layer, the SA, the CM and rdma_cm."""

import pytest

from hca_emu import rdmacm

PORT = 7471


@pytest.fixture
def a(fabric):
    return fabric.add_host("a")


@pytest.fixture
def b(fabric, a):
    return fabric.add_host("b")


def watch(fabric, **match):
    """A list that gets each matching MAD as it is sent."""
    seen = []
    fabric.faults.drop(when=lambda packet: seen.append(packet.mad), optional=True, **{"mad": True} | match)
    return seen


def names(mads):
    return [mad.layout.__name__ for mad in mads]


def listener(host, space=rdmacm.PortSpace.TCP, backlog=0, process=None):
    cm_id = host.rdma_cm.create_id(host.rdma_cm.create_event_channel(process), space)
    cm_id.bind(port=PORT)
    cm_id.listen(backlog)
    return cm_id


def routed(host, peer, **keywords):
    """An id with a route, a QP and a channel of its own."""
    cm_id = host.rdma_cm.resolve(peer.address, PORT, **keywords)
    cm_id.migrate(host.rdma_cm.create_event_channel())
    return cm_id


def established(a, b, process=None):
    listening, client = listener(b, process=process), routed(a, b)
    client.connect()
    server = listening.get_request()
    server.accept()
    for end in (client, server):
        end.expect(rdmacm.CMEventType.ESTABLISHED)
    return client, server


def leftovers(host):
    """Whatever the host's management stack or its programs still hold."""
    ports = host.mad.ports.values()
    return [
        *host.rdma_cm.ids,
        *host.cm.connections.values(),
        *host.cm.lookups.values(),
        *host.cm.listeners,
        *host.process.files,
        *host.process.contexts,
        *(mgid for groups in host.sa.groups.values() for mgid in groups.by_mgid),
        *(send for port in ports for agent in port.agents.values() for send in agent.sends),
        *(transfer for port in ports for transfer in port.rmpp.sending),
    ]
