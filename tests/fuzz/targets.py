"""Each target gives good inputs, and a function that reads one and puts the result to use."""

import contextlib
import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fabric.networks import connected, write
from fuzz import mutate, shim_requests
from management import established, watch
from profiles.test_files import LISTING

import hca_emu as hca
from hca_emu import mad, sa
from hca_emu.cli.config import read_config
from hca_emu.cli.run import run
from hca_emu.core.mad import Mad, MadAddress, Method, MgmtClass
from hca_emu.device.devinfo import from_devinfo
from hca_emu.errors import InputError
from hca_emu.explore.tokens import Token
from hca_emu.host import dumps
from hca_emu.runner.control import ControlledKernel
from hca_emu.uapi.explanations import Explanations
from hca_emu.uapi.session import Session

TESTS = Path(__file__).parents[1]
SEEDS = Path(__file__).with_name("seeds")


class Target(NamedTuple):
    seeds: Callable[[], list[bytes]]
    use: Callable[[Path], object]
    change: Callable = mutate.text
    refusals: tuple = (InputError, OSError)  # which the command line shows as a message


def files(directory, pattern):
    return lambda: [path.read_bytes() for path in sorted(directory.glob(pattern))]


def text_of(path):
    return os.fsdecode(path.read_bytes())


def use_topology(path):
    with hca.Fabric() as fabric:
        fabric.add_topology(hca.Topology.read(path))


def use_kernel_log(path):
    for diagnosis in dumps.diagnose(dumps.read_log(path)):
        assert str(diagnosis)
        assert json.dumps(diagnosis.to_json())
    with hca.Fabric() as fabric:
        host = fabric.add_host(memory=dumps.memory_state(dumps.read_log(path), 0))
        connected(host, host)


def use_profile(path):
    with hca.Fabric() as fabric:
        write(*connected(*(fabric.add_host(profile=hca.load_profile(path)) for _ in range(2))))


def use_fault(path):
    with contextlib.closing(hca.Fabric()) as fabric:
        ends = connected(fabric.add_host(), fabric.add_host())
        assert str(fabric.faults.add(text_of(path)))
        with contextlib.suppress(hca.Deadlock, hca.Refusal):
            write(*ends)


def recorded_trace():
    path = Path("seed.jsonl")
    with hca.Fabric(trace=path) as fabric:
        ends = connected(fabric.add_host(), fabric.add_host())
        fabric.faults.drop(times=1)
        write(*ends)
    return [path.read_bytes()]


def use_trace(path):
    for event in hca.read_trace(path):
        assert str(event)


def use_requests(path):
    """A line is a request. `@N` is the Nth object that was made. Returns the replies."""
    with contextlib.closing(hca.Fabric(live=True)) as fabric:
        guid = fabric.add_host().device.guid
        fabric.add_host()
        session = Session(ControlledKernel(fabric, Explanations(streaming=False)), os.getpid())
        names, replies = {b"@guid": guid}, []
        for line in path.read_bytes().splitlines():
            for name, number in reversed(names.items()):
                line = line.replace(name, b"%d" % number)
            reply = session.answer(shim_requests.encode(line), [])
            assert reply.encode()
            replies.append(reply)
            if reply.fields.get("id", guid) not in names.values():
                names[b"@%d" % len(names)] = reply.fields["id"]
            for fd in reply.fds if reply.gives_fds else ():
                os.close(fd)
            fabric.scheduler.run_due()
        session.close()
        assert not any(host.device.contexts for host in fabric.hosts.values() if host.devices)
        return replies


def converse(fabric):
    """Leaves a connection and a multicast group, so that there is something for a MAD to disturb."""
    a, b = fabric.hosts.values()
    established(a, b)
    a.sa.join(sa.MCMemberRecord(mgid=sa.broadcast_mgid())).wait()
    return a, b


@contextlib.contextmanager
def two_hosts():
    with hca.Fabric() as fabric:
        fabric.add_topology(hca.Topology.star(2))
        yield fabric


@functools.cache
def recorded_mads():
    with two_hosts() as fabric:
        seen = watch(fabric)
        a, _ = converse(fabric)
        a.sa.query(Method.GET_TABLE, sa.PathRecord(slid=a.port.lid)).wait()
    firmware = [Mad(MgmtClass.PERFORMANCE, Method.GET, attribute, bytes([0, 1])) for attribute in (1, 0x12, 0x1D)]
    for attribute in (0x02, *range(0x10, 0x1C), 0x20):
        data = bytes(mad.PortInfo(lid=9, sm_lid=1, state=4)) if attribute == 0x15 else bytes(range(64))
        smp = Mad(MgmtClass.SMP, Method.GET, attribute, data, attribute == 0x15)
        firmware += smp, smp.along([1]), smp.along([1, 2])
    return [bytes(each) for each in seen] * 2 + [bytes(each) for each in firmware]


def change_mads(random, _):
    return b"".join(mutate.mad(random, random.choice(recorded_mads())) for _ in range(40))


def use_mads(path):
    data = path.read_bytes()
    with two_hosts() as fabric:
        a, b = converse(fabric)
        routes = [(a, b.port.lid), (b, a.port.lid), (a, fabric.sm.port.lid)]
        for start in range(0, len(data), 256):
            message = Mad.unpack(data[start : start + 256])
            assert str(message)
            for host, lid in routes:
                port = host.mad.port()
                port.open_for(message.mgmt_class)
                is_directed = message.mgmt_class == MgmtClass.DIRECTED_SMP
                port.post(message, MadAddress(hca.AddressVector(0xFFFF if is_directed else lid)))
            fabric.sleep(0.001)
        fabric.sleep(60)


TARGETS = {
    "config": Target(files(SEEDS, "config.toml"), lambda path: list(read_config(run, str(path)))),
    "devinfo": Target(lambda: [LISTING.encode()], lambda path: from_devinfo(path.read_text(errors="replace"))),
    "fault": Target(lambda: (SEEDS / "faults.txt").read_bytes().splitlines(), use_fault),
    "kernel_log": Target(files(TESTS / "host/logs", "*.txt"), use_kernel_log),
    "mads": Target(recorded_mads, use_mads, change_mads, refusals=()),
    "profile": Target(files(Path(hca.__file__).with_name("device") / "profiles", "*.toml"), use_profile),
    "requests": Target(files(SEEDS, "requests.txt"), use_requests, refusals=()),
    "token": Target(lambda: [str(Token(1, 2, 3, 4, 5, {(6, 7): 8})).encode()], lambda path: Token.parse(text_of(path))),
    "topology": Target(files(TESTS / "fabric", "*.net"), use_topology),
    "trace": Target(recorded_trace, use_trace),
}
