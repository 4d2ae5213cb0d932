"""Turning a Topology into hosts, switches and links."""

import contextlib
import functools
import gc
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from ..device import Device, Profile
from .host import Host
from .switch import Switch
from .topology import NodePlan, Topology

if TYPE_CHECKING:
    from .fabric import Fabric


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A fabric's nodes are no garbage, yet the collector would go over them again and again as they are made."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def build(
    fabric: "Fabric",
    topology: Topology,
    new_host: Callable[[str], Host],
    profile: Profile,
    device_name: str,
    latency_ns: int,
) -> list[Host]:
    _check_room(fabric, topology, profile)
    wiring, plans = fabric.wiring, topology.nodes
    hosts = {name: new_host(name) for name in dict.fromkeys(plan.name for plan in plans if not plan.is_switch)}
    with_ports = functools.cache(lambda ports: profile._replace(phys_port_cnt=ports or profile.phys_port_cnt))
    nodes: list[Device | Switch] = []
    for plan, name in zip(plans, _device_names(plans, device_name), strict=True):
        if plan.is_switch:
            nodes.append(wiring.add_switch(plan.name, plan.ports or Switch.MAX_PORTS, plan.identity))
        else:
            nodes.append(fabric.install(hosts[plan.name], name, with_ports(plan.ports), plan.identity))
    fabric.hosts.update(hosts)
    for cable in topology.cables:
        ends = nodes[cable.node].port(cable.port), nodes[cable.peer].port(cable.peer_port)
        wiring.lay(
            *ends, cable.width or profile.link_width, cable.speed or profile.lane_speed, latency_ns, up=cable.is_up
        )
    for plan, node in zip(plans, nodes, strict=True):
        for number, (lid, lmc) in plan.lids.items():
            fabric.network.suggest_lid(node.port(number), lid, lmc)
    return list(hosts.values())


def _check_room(fabric: "Fabric", topology: Topology, profile: Profile) -> None:
    what, plans = "add the topology", topology.nodes
    for plan in plans:
        fabric.wiring.require_name(what, plan.name)
    switches = sum(plan.is_switch for plan in plans)
    host_ports = sum(not plans[end].is_switch for cable in topology.cables for end in (cable.node, cable.peer))
    extra_lids = sum((1 << lmc) - 1 for plan in plans for _, lmc in plan.lids.values())
    ports = sum((plan.ports or profile.phys_port_cnt) + 1 for plan in plans)
    fabric.wiring.require_room(what, switches=switches, lids=switches + host_ports + extra_lids, ports=ports)


def _device_names(plans: Sequence[NodePlan], first: str) -> list[str]:
    """A device that the plan does not name is called `first`, or if its host has one of those, hca1, hca2 and so on."""
    taken = {(plan.name, plan.device_name) for plan in plans}
    names = []
    for plan in plans:
        choices = itertools.chain([first], (f"hca{number}" for number in itertools.count(1)))
        names.append(plan.device_name or next(name for name in choices if (plan.name, name) not in taken))
        taken.add((plan.name, names[-1]))
    return names
