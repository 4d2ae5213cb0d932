"""What a host's kernel would show. The layout is that of a device with no bus, as soft-RoCE's is."""

import os
from collections.abc import Callable, Mapping
from functools import partial

from ..._engine.enums import GIDType
from ...core.host import KernelHost
from ...device import Device, Port
from ...device.profile import LANE_SPEEDS
from ...errors import require_infiniband
from .device_file import CallingProcess, DeviceFile
from .tree import Directory, Node, Special, Symlink, directory

_IB_MAJOR, _FIRST_ISSM, _FIRST_UVERBS = 231, 64, 192
_MISC_MAJOR, _RDMA_CM_MINOR = 10, 121
_MAD_ABI, _VERBS_ABI, _CM_ABI = 5, 6, 4

_PHYS_STATES = ("", "Sleep", "Polling", "Disabled", "PortConfigurationTraining", "LinkUp", "LinkErrorRecovery")
_NOMINAL_GBPS = {"SDR": 2.5, "DDR": 5, "QDR": 10, "FDR": 14}  # of a lane. The others go by their payload's rate
_NEVER_COUNTED = (
    *("symbol_error", "link_error_recovery", "local_link_integrity_errors", "excessive_buffer_overrun_errors"),
    *("port_rcv_remote_physical_errors", "port_rcv_constraint_errors", "port_xmit_constraint_errors"),
    *("port_xmit_wait", "VL15_dropped"),
)

Entries = dict[str, Node]


def tree_of(host: KernelHost) -> Directory:
    specials = partial(_specials, host)
    classes: dict[str, Callable[[], Mapping[str, Node]]] = {
        "infiniband": lambda: {device.name: Directory(partial(_device, device)) for device in host.devices},
        "infiniband_mad": lambda: _mad_class(host, specials()),
        "infiniband_verbs": lambda: _verbs_class(host, specials()),
        "misc": lambda: {"rdma_cm": _class_device("rdma_cm", specials(), abi_version=_CM_ABI)},
    }
    virtual = {name: Directory(members, name == "misc") for name, members in classes.items()}
    by_class = {name: Directory(partial(_links, name, members), name == "misc") for name, members in classes.items()}
    real = partial(directory, is_real=True)
    sys = real({"class": real(by_class), "devices": real({"virtual": real(virtual)})})
    return real({"sys": sys, "dev": real({"infiniband": Directory(specials)})})


def _links(name: str, members: Callable[[], Mapping[str, Node]]) -> Entries:
    return {
        member: Symlink(f"../../devices/virtual/{name}/{member}") if isinstance(node, Directory) else node
        for member, node in members().items()
    }


# Device files


def _ports(host: KernelHost) -> list[tuple[Device, Port]]:
    return [(device, port) for device in host.devices for port in device.ports.values()]


def _open_rdma_cm(host: KernelHost, caller: CallingProcess, flags: int) -> DeviceFile:
    from ..ucma import ChannelFile

    return ChannelFile(host, caller)


def _open_umad(host: KernelHost, port: Port, caller: CallingProcess, flags: int) -> DeviceFile:
    from ..umad import UmadFile

    caller.session.process_on(host)
    require_infiniband(port.node.engine, "open a umad file", "management agents", "sysfs has the ports' counters")
    return UmadFile(host, port)


def _open_issm(host: KernelHost, port: Port, caller: CallingProcess, flags: int) -> DeviceFile:
    from ..umad import IssmFile

    return IssmFile(host, port, flags)


def _specials(host: KernelHost) -> dict[str, Special]:
    def inert(caller: CallingProcess, flags: int) -> DeviceFile:
        return DeviceFile(host)

    specials = {"rdma_cm": Special(_MISC_MAJOR, _RDMA_CM_MINOR, partial(_open_rdma_cm, host))}
    for index in range(len(host.devices)):  # verbs do not go this way, but programs check that it opens
        specials[f"uverbs{index}"] = Special(_IB_MAJOR, _FIRST_UVERBS + index, inert)
    for index, (_, port) in enumerate(_ports(host)):
        specials[f"umad{index}"] = Special(_IB_MAJOR, index, partial(_open_umad, host, port))
        if port.netdev is None:
            specials[f"issm{index}"] = Special(_IB_MAJOR, _FIRST_ISSM + index, partial(_open_issm, host, port))
    return specials


def _class_device(name: str, specials: Mapping[str, Special], **attributes: Node) -> Directory:
    major, minor, _ = specials[name]
    uevent = f"MAJOR={major}\nMINOR={minor}\nDEVNAME=infiniband/{name}"
    return directory({"dev": f"{major}:{minor}", "uevent": uevent, **attributes})


def _owned_by(device: Device) -> Entries:
    return {"ibdev": device.name, "device": Symlink(f"../../infiniband/{device.name}/device")}


def _verbs_class(host: KernelHost, specials: Mapping[str, Special]) -> Entries:
    entries: Entries = {"abi_version": _VERBS_ABI}
    for index, device in enumerate(host.devices):
        entries[f"uverbs{index}"] = _class_device(f"uverbs{index}", specials, abi_version=1, **_owned_by(device))
    return entries


def _mad_class(host: KernelHost, specials: Mapping[str, Special]) -> Entries:
    entries: Entries = {"abi_version": _MAD_ABI}
    for index, (device, port) in enumerate(_ports(host)):
        for name in filter(specials.__contains__, (f"umad{index}", f"issm{index}")):
            entries[name] = _class_device(name, specials, port=port.number, **_owned_by(device))
    return entries


# Devices and ports


def _device(device: Device) -> Entries:
    profile = device.profile
    ports = {str(number): Directory(partial(_port, device, port)) for number, port in device.ports.items()}
    return {
        "board_id": f"hca-emu-{profile.name}",
        "device": Directory(partial(_bus_device, device)),
        "fw_ver": profile.fw_ver,
        "hca_type": profile.name,
        "hw_rev": f"{profile.hw_ver:#x}",
        "node_desc": device.description,
        "node_guid": device.guid.to_bytes(8).hex(":", 2),
        "node_type": "1: CA",
        "ports": directory(ports),
        "subsystem": Symlink("../../../../class/infiniband"),
        "sys_image_guid": device.system_guid.to_bytes(8).hex(":", 2),
        "uevent": f"NAME={device.name}",
    }


def _bus_device(device: Device) -> Entries:
    """The vendor is never the profile's: by its id, libraries would turn to that vendor's own interface."""
    cpus = os.cpu_count() or 1
    return {
        "vendor": "0x0000",
        "device": "0x0000",
        "numa_node": -1,
        "local_cpulist": f"0-{cpus - 1}" if cpus > 1 else 0,
        "local_cpus": ((1 << cpus) - 1).to_bytes(-(-cpus // 32) * 4).hex(",", 4),
        "infiniband": directory({device.name: Symlink("../..")}),
        "net": directory({"lo": Symlink("../../../../net/lo")}),  # which has the ports' addresses
    }


def _numbered(values: list[str]) -> Entries:
    return {str(index): value for index, value in enumerate(values)}


def _port(device: Device, port: Port) -> Entries:
    now = port.query()
    return {
        "cap_mask": f"{port.raw_info.capabilities:#010x}",
        "counters": Directory(partial(_counters, port), is_steady=False),
        "gid_attrs": Directory(partial(_gid_attributes, port)),
        "gids": Directory(partial(_gids, device, port)),
        "lid": f"{now.lid:#x}",
        "lid_mask_count": now.lmc,
        "link_layer": "Ethernet" if port.netdev else "InfiniBand",
        "phys_state": f"{now.phys_state:d}: {_PHYS_STATES[now.phys_state]}",
        "pkeys": Directory(lambda: _numbered([f"{pkey:#06x}" for pkey in port.pkeys])),
        "rate": _rate(port),
        "sm_lid": f"{now.sm_lid:#x}",
        "sm_sl": now.sm_sl,
        "state": f"{now.state:d}: {now.state.name}",
    }


def _gids(device: Device, port: Port) -> Entries:
    filled = {entry.slot: entry.gid for entry in port.gids}
    return _numbered([filled.get(slot, bytes(16)).hex(":", 2) for slot in range(device.profile.gid_tbl_len)])


def _gid_attributes(port: Port) -> Entries:
    """Linux has files for the empty slots too, which cannot be read."""
    types = {str(entry.slot): "RoCE v2" if entry.type is GIDType.ROCE_V2 else "IB/RoCE v1" for entry in port.gids}
    ndevs = dict.fromkeys(types, port.netdev.name) if port.netdev else {}
    return {"ndevs": directory(ndevs), "types": directory(types)}


def _rate(port: Port) -> str:
    lanes, speed = port.width, port.speed
    return f"{lanes * _NOMINAL_GBPS.get(speed, LANE_SPEEDS[speed][0] / 1000):g} Gb/sec ({lanes}X {speed})"


def _counters(port: Port) -> Entries:
    counted = port.counters()._asdict()
    named = {f"port_{name}" if name.startswith(("xmit", "rcv")) else name: value for name, value in counted.items()}
    return {**dict.fromkeys(_NEVER_COUNTED, 0), **named}
