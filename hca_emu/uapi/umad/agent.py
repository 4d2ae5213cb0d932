"""An agent that a program has registered."""

import errno
import time
from collections import deque
from collections.abc import Callable

from ..._engine.enums import QPType
from ...core.mad import Mad, MgmtClass, Send
from ...core.mad.datagram import MAD_SIZE, RMPP_CLASSES, SMP_CLASSES, VENDOR_CLASSES_WITH_OUI
from ...core.mad.port import MadPort
from ...errors import BusyError, Refusal, Timeout
from .abi import USER_RMPP, Registration, UmadHeader

_COMMON_HEADER_BYTES = 24
_CLASSES = range(0x50)
_MAX_CLASS_VERSION = 0x82
_LATE_RESPONSES_KEPT = 256


def _why_invalid(asked: Registration) -> str:
    mgmt_class = asked.mgmt_class
    if asked.qpn > QPType.GSI:
        return f"MADs use QP 0 or 1, not {asked.qpn}"
    if asked.rmpp_version > 1:
        return f"the only version of RMPP is 1, not {asked.rmpp_version}"
    if not mgmt_class:
        return "RMPP in the program needs a class" if asked.flags else ""
    if mgmt_class not in _CLASSES and mgmt_class != MgmtClass.DIRECTED_SMP:
        return f"there is no class {mgmt_class:#x}"
    if asked.class_version > _MAX_CLASS_VERSION:
        return f"class version {asked.class_version} is above {_MAX_CLASS_VERSION}"
    if mgmt_class in VENDOR_CLASSES_WITH_OUI and not asked.oui:
        return f"class {mgmt_class:#x} needs an OUI"
    if asked.rmpp_version and mgmt_class not in RMPP_CLASSES:
        return f"class {mgmt_class:#x} has no RMPP"
    if (mgmt_class in SMP_CLASSES) != (asked.qpn == QPType.SMI):
        return f"class {mgmt_class:#x} does not use QP {asked.qpn}"
    return ""


class UserAgent:
    """`deliver` gets what there is to read, and whether the program asked for it."""

    def __init__(
        self, port: MadPort, number: int, asked: Registration, deliver: Callable[[UmadHeader, bytes, bool], None]
    ) -> None:
        what, mgmt_class = f"register an agent on {port.port}", asked.mgmt_class
        if why := _why_invalid(asked):
            raise Refusal(what, why)
        self._number, self._deliver = number, deliver
        self._late: deque[tuple[int, Mad]] = deque(maxlen=_LATE_RESPONSES_KEPT)
        methods = [method for method in range(0x80) if mgmt_class and asked.method_mask >> method & 1]
        oui = asked.oui if mgmt_class in VENDOR_CLASSES_WITH_OUI else 0
        rmpp = bool(asked.rmpp_version) and not asked.flags & USER_RMPP
        port.queues.open([QPType(asked.qpn)])
        try:
            self.agent = port.register(mgmt_class, methods, self._receive, oui, rmpp, asked.class_version)
        except BusyError as busy:
            busy.errno = errno.EINVAL
            raise
        self.agent.on_late = lambda response: self._late.append((time.monotonic_ns(), response))

    def send(self, header: UmadHeader, raw: bytes, sent_ns: int | None = None) -> None:
        """With `sent_ns`, the program has made the first try itself, and a delayed answer may have come since."""
        agent, mad = self.agent, Mad.unpack(raw)
        if len(raw) > MAD_SIZE and not (agent.rmpp and mad.uses_rmpp):
            fix = "register with RMPP version 1, and set the active flag in the RMPP header"
            raise Refusal("send a MAD", f"it has {len(raw)} bytes, and a datagram holds {MAD_SIZE}", fix)
        if not mad.is_response:
            mad.tid = agent.number << 32 | mad.tid & 0xFFFF_FFFF
        timeout = header.timeout_ms / 1000 or None
        if mad.uses_rmpp and not agent.rmpp and agent.awaiting(mad):  # a later segment of the program's own transfer
            timeout = None
        send = agent.send(
            mad,
            header.peer,
            timeout=timeout,
            retries=min(header.retries, 1 << 31),
            on_done=lambda send: self._send_done(header, send),
            keep_tid=True,
            is_sent=sent_ns is not None,
        )
        for came_ns, response in self._late if sent_ns is not None else ():
            if came_ns >= (sent_ns or 0) and agent.awaiting(response) is send:
                send.finish(response)

    def _send_done(self, header: UmadHeader, send: Send) -> None:
        if send.response is not None:
            self._receive(send.response)
        elif isinstance(send.error, Timeout):
            self._explain(send, str(send.error))
            self._deliver(header._replace(status=errno.ETIMEDOUT), bytes(send.mad)[:_COMMON_HEADER_BYTES], True)

    def _explain(self, send: Send, words: str) -> None:
        if not send.mad.is_response:  # libibmad gives its responses a timeout too
            self.agent.port.device.host.fabric.explain(lambda: words)

    def close(self) -> None:
        """A program with a timer of its own may give up just before ours runs out."""
        if waiting := next((send for send in self.agent.sends if self.agent.awaiting(send.mad)), None):
            self._explain(waiting, f"{waiting} went unanswered until its agent closed.")
        self.agent.close()

    def _receive(self, mad: Mad) -> None:
        assert mad.sender is not None
        self._deliver(UmadHeader(self._number, mad.sender), bytes(mad), mad.is_response)
