"""One port of the MAD layer: which agent gets what arrives."""

import itertools
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ..._engine.enums import QPType
from ...device import Device, Port
from ...errors import BusyError, Refusal, check_function, check_range
from .agent import Agent, MadHandler
from .attributes import SMInfo
from .datagram import SMP_CLASSES, VENDOR_CLASSES_WITH_OUI, Mad, MadAddress, Method, MgmtClass, Status
from .queues import SpecialQueues
from .rmpp import RMPP

if TYPE_CHECKING:
    from .layer import MadLayer

# State 3 is master, and 15 the highest priority. The key is OpenSM's default: SMs ignore each other unless keys match.
_MASTER_INFO = SMInfo(sm_key=1, priority=15, state=3)


def _qp_for(mgmt_class: int) -> QPType:
    return QPType.SMI if mgmt_class in SMP_CLASSES else QPType.GSI


class MadPort:
    def __init__(self, layer: "MadLayer", device: Device, port: Port, *, from_boot: bool) -> None:
        self.port, self.device, self.scheduler = port, device, device.scheduler
        self.queues = SpecialQueues(device, port, self._arrive, from_boot=from_boot)
        self.rmpp = RMPP(self)
        self.agents: dict[int, Agent] = {}
        self.closed = False
        self._layer = layer
        self._numbers = itertools.count(1)
        self._servers: dict[tuple[int, int, int], dict[int | None, Agent]] = {}  # by class, OUI, method; version
        self._own: dict[int, Agent] = {}
        self._inbox: deque[Mad] = deque()

    def open_for(self, mgmt_class: int) -> None:
        self.queues.open([_qp_for(mgmt_class)])

    def register(
        self,
        mgmt_class: int,
        methods: Iterable[int],
        handler: MadHandler | None,
        oui: int,
        rmpp: bool,
        version: int | None = None,
    ) -> Agent:
        """Without a `version`, it serves every version of its class."""
        what = f"register an agent on {self.port}"
        if handler is not None:
            check_function(what, "handler", handler)
        check_range(what, "mgmt_class", mgmt_class, 0, 0xFF)
        if check_range(what, "oui", oui, 0, 0xFFFFFF) and mgmt_class not in VENDOR_CLASSES_WITH_OUI:
            raise Refusal(what, f"class {mgmt_class:#x} has no OUI", "use a vendor class from 0x30 to 0x4f")
        keys = [(mgmt_class, oui, check_range(what, "a method", method, 0, 0x7F)) for method in methods]
        for key in keys:
            if any(None in (version, served) or version == served for served in self._servers.get(key, ())):
                why = f"another agent serves method {key[2]:#x} of class {mgmt_class:#x}"
                raise BusyError(what, why, "close that one first")
        self.open_for(mgmt_class)
        agent = Agent(self, next(self._numbers), mgmt_class, oui, rmpp, handler)
        self.agents[agent.number] = agent
        for key in keys:
            self._servers.setdefault(key, {})[version] = agent
        return agent

    def client(self, mgmt_class: int) -> Agent:
        """The kernel's own agent for a class. It claims no method."""
        if mgmt_class not in self._own:
            self._own[mgmt_class] = self.register(mgmt_class, (), None, 0, True)
        return self._own[mgmt_class]

    def unregister(self, agent: Agent) -> None:
        del self.agents[agent.number]
        for key, servers in self._servers.items():
            self._servers[key] = {version: server for version, server in servers.items() if server is not agent}

    def post(self, mad: Mad, to: MadAddress) -> None:
        """Send one datagram, once."""
        if self.closed or self.device.engine.closed:
            return
        kind = _qp_for(mad.mgmt_class)
        if kind is QPType.GSI and to.qp_num in (None, kind) and mad.mgmt_class != MgmtClass.PERFORMANCE:
            self._layer.host.fabric.directory.prepare_qp1(to.av, is_sm=to.av.dlid == self.port.raw_info.settings.sm_lid)
        elif kind is QPType.SMI and mad.attribute == SMInfo.attribute:
            self._layer.host.fabric.directory.prepare_sm_qp0()
        self.queues.post(kind, bytes(mad), to)

    def _arrive(self, datagram: bytes, sender: MadAddress) -> None:
        # Completions can be reaped in the middle of another verb, so handlers run later, from a timer.
        mad = Mad.unpack(datagram)
        mad.sender = sender
        self._inbox.append(mad)
        self.scheduler.call_later(0, self._dispatch)

    def _dispatch(self) -> None:
        mad = self._inbox.popleft()
        sender = mad.sender
        assert sender is not None
        if self.closed or mad.base_version != 1:
            return
        segmented = mad.uses_rmpp
        if segmented and self.rmpp.take_control(mad, sender):
            return
        if mad.is_response:
            agent = self.agents.get(mad.tid >> 32)
        else:
            servers = self._servers.get((mad.mgmt_class, mad.oui, mad.method), {})
            agent = servers.get(None) or servers.get(mad.class_version)
        if agent is None:
            if not (mad.is_response or segmented):
                self._serve_unclaimed(mad, sender)
        elif not (segmented and agent.rmpp):
            agent.deliver(mad)
        elif whole := self.rmpp.assemble(mad, sender):
            agent.deliver(whole)
        elif mad.is_response and (send := agent.awaiting(mad)):
            send.wait_longer()

    def _serve_unclaimed(self, mad: Mad, sender: MadAddress) -> None:
        """The CM and the built-in SA claim no method, so that a user's agent or a real SM can take their place."""
        host, has_sm = self._layer.host, self.port.netdev is None
        if mad.mgmt_class == MgmtClass.CM:
            host.cm.receive(self.port, mad)
        elif mad.mgmt_class == MgmtClass.SA and has_sm:
            host.fabric.sa.receive(self, mad)
        elif has_sm and mad.mgmt_class in SMP_CLASSES and mad.method == Method.GET and (info := self._sm_info(mad)):
            self.post(mad.response(info), sender)
        elif mad.method in (Method.GET, Method.SET):
            self.post(mad.response(mad.data, Status.UNSUPPORTED_ATTRIBUTE), sender)

    def _sm_info(self, request: Mad) -> SMInfo | None:
        """The built-in SM never hands over. Its count moves, so that a standby sees it alive."""
        sm = self._layer.host.fabric.sm
        if request.attribute != SMInfo.attribute or not sm.running or sm.port is not self.port:
            return None
        count = self.scheduler.now_ns // 1_000_000 & 0xFFFF_FFFF
        return _MASTER_INFO.replace(guid=self.port.guid, activity_count=count)

    def close(self, error: OSError | None = None) -> None:
        self.closed = True
        for agent in list(self.agents.values()):
            agent.close(error)
        self.queues.close()
