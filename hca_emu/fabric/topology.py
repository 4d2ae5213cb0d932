"""Plans of whole fabrics, for Fabric.add_topology."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..device import Identity
from ..errors import InputError, check_range
from ..subnet.lids import UNICAST_LIDS
from .switch import Switch
from .wiring import MAX_SWITCHES


class TopologyError(InputError):
    """A topology cannot be used."""


class NodePlan(NamedTuple):
    """A switch, or one device of the host `name`. What is None is left to the profile or the caller."""

    name: str
    is_switch: bool
    ports: int | None = None
    device_name: str | None = None
    identity: Identity | None = None
    lids: Mapping[int, tuple[int, int]] = {}  # the LID and LMC that each port had


class CablePlan(NamedTuple):
    node: int  # an index into the nodes
    port: int
    peer: int
    peer_port: int
    width: int | None = None
    speed: str | None = None
    is_up: bool = True


class Topology:
    """A plan of hosts, switches and cables, for `Fabric.add_topology`.

    `back_to_back`, `star` and `fat_tree` cable port 1 of `node0`, `node1` and so on.
    """

    def __init__(self, nodes: Sequence[NodePlan], cables: Sequence[CablePlan]) -> None:
        self.nodes = nodes
        self.cables = cables

    def __repr__(self) -> str:
        switches = sum(node.is_switch for node in self.nodes)
        return f"<Topology of {len(self.nodes) - switches} HCAs, {switches} switches and {len(self.cables)} links>"

    @staticmethod
    def read(path: str | os.PathLike[str]) -> "Topology":
        """Read the output of `ibnetdiscover`, or a file for `ibsim`. Invalid content raises `TopologyError`."""
        from .topology_file import read_topology

        return read_topology(os.fspath(path))

    @staticmethod
    def back_to_back() -> "Topology":
        """Plan two hosts and one cable."""
        return Topology(_hosts(2), [CablePlan(0, 1, 1, 1)])

    @staticmethod
    def star(hosts: int) -> "Topology":
        """Plan up to 254 hosts on one switch."""
        hosts = check_range("plan a star", "hosts", hosts, 1, Switch.MAX_PORTS)
        cables = [CablePlan(host, 1, hosts, host + 1) for host in range(hosts)]
        return Topology([*_hosts(hosts), NodePlan("switch0", True, max(hosts, 36))], cables)

    @staticmethod
    def fat_tree(hosts: int, radix: int = 36) -> "Topology":
        """Plan a tree with as much bandwidth above each switch as below, and as few levels as `radix` ports allow.

        The switches are named `leafN`, `spineN` and, past radix²/2 hosts, `coreN`. `radix` must be even.
        """
        what = "plan a fat tree"
        hosts = check_range(what, "hosts", hosts, 1, UNICAST_LIDS)
        if check_range(what, "radix", radix, 4, Switch.MAX_PORTS) % 2:
            raise TopologyError(f"half of a switch's ports lead up a fat tree, so radix cannot be {radix}")
        return _FatTree(hosts, radix).topology


def _hosts(count: int) -> list[NodePlan]:
    return [NodePlan(f"node{number}", False) for number in range(count)]


class _FatTree:
    def __init__(self, hosts: int, radix: int) -> None:
        self._radix, self._half = radix, radix // 2
        self._nodes = _hosts(hosts)
        self._cables: list[CablePlan] = []
        self._used = [0] * hosts  # ports of each node
        self._counts: dict[str, int] = {}
        leaves = self._add_switches("leaf", -(-hosts // self._half))
        for host in range(hosts):
            self._join(host, leaves[host // self._half])
        for leaf in leaves:
            self._used[leaf] = self._half  # so that uplinks have the same numbers on a leaf that is not full
        self._cover(leaves, "spine")
        self.topology = Topology(self._nodes, self._cables)

    def _add_switches(self, stem: str, count: int) -> list[int]:
        first, index = self._counts.get(stem, 0), len(self._nodes)
        self._counts[stem] = first + count
        if sum(self._counts.values()) > MAX_SWITCHES:
            raise TopologyError(f"that fat tree needs more than the {MAX_SWITCHES} switches of a fabric: raise radix")
        self._nodes += [NodePlan(f"{stem}{first + number}", True, self._radix) for number in range(count)]
        self._used += [0] * count
        return list(range(index, index + count))

    def _join(self, lower: int, upper: int) -> None:
        self._used[lower] += 1
        self._used[upper] += 1
        self._cables.append(CablePlan(lower, self._used[lower], upper, self._used[upper]))

    def _fan_out(self, lowers: list[int], uppers: list[int]) -> list[int]:
        for lower in lowers:
            for uplink in range(self._half):
                self._join(lower, uppers[uplink % len(uppers)])
        return uppers

    def _cover(self, switches: list[int], stem: str) -> None:
        """Join these by a level above them, or if they are too many, by pods that are then covered in turn."""
        half = self._half
        if len(switches) <= self._radix:
            cables_each = self._radix // len(switches)
            self._fan_out(switches, self._add_switches(stem, -(-half // cables_each)))
            return
        starts = range(0, len(switches), half)
        pods = [self._fan_out(switches[start : start + half], self._add_switches(stem, half)) for start in starts]
        for plane in zip(*pods, strict=True):
            self._cover(list(plane), "core")
