"""Hosts with IPoIB interfaces."""

from hca_emu.ulp import ipoib

MODES = ["datagram", "connected"]


def interfaces(fabric, count=2, profile="generic", **keywords):
    """Up, but perhaps without a carrier yet."""
    hosts = [fabric.add_host(name, profile=profile) for name in "abcdef"[:count]]
    made = [ipoib.Interface(host, f"10.0.0.{n}/24", **keywords) for n, host in enumerate(hosts, 1)]
    for interface in made:
        interface.up()
    return made


def ping_all(group, timeout=10, size=56):
    for interface in group:
        interface.wait_carrier()
    for one in group:
        for other in group:
            one.ping(other.ip, timeout=timeout, size=size)


def ready(fabric, count=2, **keywords):
    group = interfaces(fabric, count, **keywords)
    ping_all(group)
    return group


def assert_nothing_is_held(fabric):
    fabric.run_until_idle()
    for host in fabric.hosts.values():
        assert [context for context in host.device.contexts if not context.from_boot] == []
        assert (host.cm.connections, host.cm.listeners) == ({}, {})
        assert len(host.device.mappings) <= len(host.device.special_qps)
        assert not any(groups.by_mgid for groups in host.sa.groups.values())
    assert not any(fabric.sa.groups.members(mgid) for mgid in list(fabric.sm.groups))
