"""The initiator: it logs in, and registers a buffer for each command."""

import errno
import itertools
from collections import deque

from ... import Access, Host, QPState, QPType, Queue, Refusal, WorkCompletion, cm, sa
from ...errors import check_range
from ..channel import Channel, describe, queue_sizes
from ..module import Module
from . import units
from .units import BLOCK_SIZE, Response, SRPCommand, TargetAddress, Unit

_UNIT_LENGTH = 260
_SLOTS = units.REQUEST_LIMIT + 1
_COMMAND_TIMEOUT = 30


class LoginRejected(Refusal):
    """The target refused a login. Its errno is ECONNRESET.

    Attributes:
        cm_reason: The CM's reject reason.
        reason: The target's own `Rejection` if `cm_reason` is 28, and otherwise 0.
    """

    cm_reason = reason = 0


class Initiator(Module):
    """One session with one target. Several tasks may read and write at once. Closing it logs out."""

    def __init__(self, host: Host, target: TargetAddress) -> None:
        super().__init__(host, "ib_srp")
        self.target = target
        self._session: _InitiatorChannel | None = None
        self.held.callback(self._log_out)

    def _log_out(self) -> None:
        if self._session is not None:
            self._session.close()

    def login(self) -> None:
        """Log in, and block until the target answers. An earlier session is ended.

        Raises:
            LoginRejected: The target refused.
            Timeout: The SA or the target did not answer.
            Refusal: There is no path, or the device refuses a queue.
        """
        path = self.host.sa.path(self.target.gid, port=self.port)
        with self.entered("log in"):
            self._log_out()
            self._session = session = _InitiatorChannel(self)
            try:
                session.connect(path)
            except Refusal:
                session.close()
                raise
        session.setup_done.wait()
        if session.error is not None:
            raise session.error

    def read(self, block: int, blocks: int = 1) -> bytes:
        """Read `blocks` blocks from `block` on, and return them once the target has answered.

        Raises:
            Refusal: It has not logged in (ENOTCONN), or the connection is lost or the blocks are beyond the disk (EIO).
            Timeout: The target did not answer within 30 s.
        """
        buffer = bytearray(check_range("read a disk", "blocks", blocks, 1, 0xFFFF) * BLOCK_SIZE)
        self._execute("read a disk", SRPCommand(operation=units.READ_10, data_in_format=1), block, buffer)
        return bytes(buffer)

    def write(self, block: int, data: bytes) -> None:
        """Write a copy of `data` from `block` on, and wait until the target has answered.

        Raises:
            Refusal: The data is not whole blocks, it has not logged in (ENOTCONN), or the connection is lost or the
                blocks are beyond the disk (EIO).
            Timeout: The target did not answer within 30 s.
        """
        what = "write a disk"
        if not data or len(data) % BLOCK_SIZE:
            raise Refusal(what, f"the data has {len(data)} bytes", f"give whole blocks of {BLOCK_SIZE}")
        self._execute(what, SRPCommand(operation=units.WRITE_10, data_out_format=1), block, bytearray(data))

    def _execute(self, what: str, command: SRPCommand, block: int, buffer: bytearray) -> None:
        self.require_open(what)
        session, length = self._session, len(buffer)
        if session is None:
            raise Refusal(what, f"{self} has not logged in", "call login()", errno=errno.ENOTCONN)
        command = command.replace(opcode=Unit.CMD, block=block, blocks=length // BLOCK_SIZE, length=length)
        access = Access.LOCAL_WRITE | Access.REMOTE_WRITE if command.data_in_format else Access.REMOTE_READ
        with self.pd.reg_mr(buffer, access) as region:
            with self.entered(what):
                outcome = session.submit(command.replace(address=region.iova, rkey=region.rkey))
            status = outcome.get(timeout=_COMMAND_TIMEOUT)
        if status is None:
            why = f"the connection is lost: {session.error and describe(session.error)}"
            raise Refusal(what, why, "log in again", errno=errno.EIO)
        if status != units.GOOD:
            why = f"the target answered CHECK CONDITION for blocks {block} to {block + command.blocks - 1}"
            raise Refusal(what, why, "stay within the disk", errno=errno.EIO)


class _InitiatorChannel(Channel):
    def __init__(self, initiator: Initiator) -> None:
        super().__init__(initiator)
        self.setup_done = initiator.fabric.event(f"the answer to the login of {initiator}")
        self.error: OSError | None = None
        self._target = initiator.target
        self._credits = 0
        self._tags = itertools.count(1)
        self._unsent: deque[SRPCommand] = deque()
        self._outcomes: dict[int, Queue[int | None]] = {}  # by tag: the status, or None for a lost connection

    def connect(self, path: sa.PathRecord) -> None:
        module = self.module
        cq = self.add_cq(2 * _SLOTS)
        qp = self.held.enter_context(module.pd.create_qp(QPType.RC, send_cq=cq, **queue_sizes(_SLOTS, _SLOTS)))
        qp.modify(state=QPState.INIT, port_num=module.port.number, pkey_index=0, access=0)
        self.start(qp, self.add_ring(_SLOTS, _UNIT_LENGTH), self.add_ring(_SLOTS, Response.size))
        request = units.LoginRequest(
            max_unit_length=_UNIT_LENGTH,
            buffer_formats=units.DIRECT_FORMAT,
            initiator_port_id=module.port.guid.to_bytes(16),
            target_port_id=self._target.port_id,
        )
        offer = cm.ConnParam(qp.qp_num, bytes(request), responder_resources=4)
        connection = module.host.cm.connect(
            path, self._target.service_id, offer, module.work.deferred(self._cm_handler)
        )
        self.held.enter_context(connection)

    def _cm_handler(self, event: cm.Notification) -> None:
        if self.closed or event.type is cm.IBCMEventType.MRA_RECEIVED:
            return
        if event.type is cm.IBCMEventType.REP_RECEIVED:
            try:
                self.move_qp(event.source)
                event.source.confirm()
            except Refusal as refusal:
                self.failed(refusal)
                return
            self._grant(units.LoginResponse.unpack(event.message.private_data).request_limit_delta)
            self.setup_done.set()
        elif event.type is cm.IBCMEventType.REJ_RECEIVED:
            self.failed(self._rejection(event.message.reason, units.LoginReject.unpack(event.message.private_data)))
        else:
            self.failed(event.error or ConnectionResetError("the target disconnected"))

    def _rejection(self, cm_reason: int, unit: units.LoginReject) -> LoginRejected:
        why, reason = f"the target's CM rejected it with reason {cm_reason}", 0
        if cm_reason == cm.RejectReason.CONSUMER_DEFINED and unit.opcode == Unit.LOGIN_REJ:
            why, reason = f"the target rejected it with reason {unit.reason:#x}", unit.reason
            self.module.log(f"SRP LOGIN REJECTED, reason {reason:#010x}")
        error = LoginRejected("log in", why, errno=errno.ECONNRESET)
        error.cm_reason, error.reason = cm_reason, reason
        return error

    def submit(self, command: SRPCommand) -> Queue[int | None]:
        outcome: Queue[int | None] = self.module.fabric.queue(f"the target's response to {self.module}")
        if self.closed:
            outcome.put(None)
        else:
            self._outcomes[tag := next(self._tags)] = outcome
            self._unsent.append(command.replace(tag=tag))
            self._grant(0)
        return outcome

    def _grant(self, credits: int) -> None:
        self._credits += credits
        while self._credits and self._unsent:
            self._credits -= 1
            self.send(bytes(self._unsent.popleft()))

    def received(self, data: bytes, wc: WorkCompletion) -> None:
        response = Response.unpack(data)
        if response.tag in self._outcomes:
            self._outcomes.pop(response.tag).put(response.status)
        self._grant(response.request_limit_delta)

    def failed(self, cause: WorkCompletion | Exception) -> None:
        self.error = cause if isinstance(cause, OSError) else ConnectionResetError(describe(cause))
        self.close()

    def close(self) -> None:
        self.error = self.error or ConnectionAbortedError("the initiator logged out")
        self.setup_done.set()
        while self._outcomes:
            self._outcomes.popitem()[1].put(None)
        super().close()
