"""Which rdma_cm listener gets a request, and which may share a port."""

import errno

import pytest

import hca_emu as hca
from hca_emu.core.rdmacm import CMError

PORT = 7000


@pytest.fixture
def hosts():
    with hca.Fabric(link="roce") as fabric:
        client, server = fabric.add_host(), fabric.add_host()
        client.port.netdev.add_address("fd00::1")
        server.port.netdev.add_address("fd00::2")
        server.port.netdev.add_address("127.0.99.2")
        yield client, server


def serve(host, address, **options):
    """Answers one request with the address that it listens on."""
    cm_id = host.rdma_cm.create_id()
    cm_id.set_option(**options)
    cm_id.bind(address, PORT)
    cm_id.listen()
    host.fabric.spawn(lambda: cm_id.get_request().accept(address.encode()), daemon=True)


def answer(host, address):
    return host.rdma_cm.connect(address, PORT).event.private_data.rstrip(b"\0").decode()


def test_each_address_of_a_port_has_its_own_listener(hosts):
    client, server = hosts
    serve(server, "127.0.10.2")
    serve(server, "127.0.99.2")
    assert [answer(client, address) for address in ("127.0.99.2", "127.0.10.2")] == ["127.0.99.2", "127.0.10.2"]
    with pytest.raises(hca.Refusal) as refused:
        serve(server, "127.0.99.2")
    assert refused.value.errno == errno.EADDRINUSE


def test_an_ipv4_wildcard_leaves_ipv6_to_another_listener(hosts):
    client, server = hosts
    serve(server, "0.0.0.0")
    with pytest.raises(CMError, match="nothing listens"):
        answer(client, "fd00::2")
    serve(server, "::", af_only=True)
    assert [answer(client, address) for address in ("fd00::2", "127.0.10.2")] == ["::", "0.0.0.0"]


def test_an_ipv6_wildcard_takes_both_families(hosts):
    client, server = hosts
    serve(server, "::")
    assert answer(client, "127.0.10.2") == "::"


def test_a_client_with_a_larger_mtu_connects(hosts):
    client, server = hosts
    client.port.netdev.mtu = 9000
    serve(server, "0.0.0.0")
    assert answer(client, "127.0.10.2") == "0.0.0.0"
