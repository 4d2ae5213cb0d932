"""The target, as SCST's ib_srpt of 2012: a CQ and a QP for each login, all on one SRQ."""

import contextlib

from ... import ClosedError, Host, Opcode, QPState, QPType, Refusal, RemoteAddress, SendWR, WorkCompletion, cm
from ...errors import check_range
from ..channel import RDMA_ID, BufferRing, Channel, queue_sizes
from ..kernel import return_code
from ..module import Module
from . import units
from .units import BLOCK_SIZE, LoginRequest, Rejection, Response, SRPCommand, TargetAddress, Unit

_RESPONSE_SLOTS = units.REQUEST_LIMIT + 1
_MAX_UNIT_LENGTH = 2116
_DIRECTIONS = {units.READ_10: Opcode.RDMA_WRITE, units.WRITE_10: Opcode.RDMA_READ}


def _id_text(port_id: bytes) -> str:
    return f"{int.from_bytes(port_id[:8]):#x}:{int.from_bytes(port_id[8:]):#x}"


class Target(Module):
    """An SRP target with a RAM disk of `blocks` blocks.

    Each login gets a send queue of `sq_size` entries, and all share an SRQ of `srq_size`.

    Attributes:
        address: The `TargetAddress` to give an `Initiator`.
        disk: The disk's bytes.
        last_refusal: Why the latest channel could not be created, or None.
    """

    def __init__(self, host: Host, *, blocks: int = 2048, sq_size: int = 4096, srq_size: int = 4095) -> None:
        what = "load the SRP target"
        self.disk = bytearray(check_range(what, "blocks", blocks, 1, 1 << 32) * BLOCK_SIZE)
        self.sq_size = check_range(what, "sq_size", sq_size, 2, 1 << 31)
        super().__init__(host, "ib_srpt")
        guid = self.device.guid
        self.address = TargetAddress(self.port.gid, guid, 2 * guid.to_bytes(8))
        self.channels: dict[_Login, None] = {}
        self.last_refusal: Refusal | None = None
        with self.loading():
            self.disk_region = self.pd.reg_mr(self.disk)
            self.srq = self.pd.create_srq(srq_size)
            self.commands = BufferRing(self, srq_size, _MAX_UNIT_LENGTH)
            self.held.callback(self.commands.close)
            self.commands.post(self.srq)
            self.close_with_module(self.channels)
            self.held.enter_context(self.listen(guid, self._take_request))

    def log_error(self, text: str) -> None:
        """Write an error to the kernel log.

        :meta private:
        """
        self.log(f"***ERROR***: {text}")

    def _take_request(self, event: cm.Notification) -> None:
        request = LoginRequest.unpack(event.message.private_data)
        self.log(
            f"Received SRP_LOGIN_REQ with i_port_id {_id_text(request.initiator_port_id)}, "
            f"t_port_id {_id_text(request.target_port_id)} and it_iu_len {request.max_unit_length} "
            f"on port {self.port.number} (guid={_id_text(self.port.gid)})",
            "info",
        )
        login = _Login(self, event.source)
        if not SRPCommand.size <= request.max_unit_length <= _MAX_UNIT_LENGTH:
            login.reject(
                request, Rejection.IU_LENGTH_TOO_LARGE, f"its length ({request.max_unit_length}) is out of range"
            )
        elif request.target_port_id != self.address.port_id:
            login.reject(request, Rejection.UNABLE_TO_ASSOCIATE_CHANNEL, "it has an invalid target port identifier")
        else:
            try:
                login.accept(request)
            except Refusal as refusal:
                self.last_refusal = refusal
                login.reject(request, Rejection.INSUFFICIENT_RESOURCES, "creating a new RDMA channel failed")


class _Login(Channel):
    def __init__(self, target: Target, connection: cm.Connection) -> None:
        super().__init__(target)
        self._target, self._connection = target, self.held.enter_context(connection)
        connection.handler = target.work.deferred(self.close_on_disconnect)
        target.channels[self] = None

    def accept(self, request: LoginRequest) -> None:
        target, peer = self._target, self._connection.peer
        assert peer is not None
        sizes = queue_sizes(target.sq_size, 0, send_sge=max(target.device.profile.max_sge - 3, 1))
        step = "create CQ"
        try:
            cq = self.add_cq(_RESPONSE_SLOTS + target.sq_size)
            step = "create_qp"
            qp = self.held.enter_context(target.pd.create_qp(QPType.RC, send_cq=cq, srq=target.srq, **sizes))
        except Refusal as refusal:
            target.log_error(f"failed to {step} ret= {return_code(refusal)}")
            raise
        # A command takes two send slots: its transfer and its response.
        self.start(qp, self.add_ring(min(_RESPONSE_SLOTS, target.sq_size // 2), Response.size), target.commands)
        self.held.callback(self._drain)
        self.move_qp(self._connection)
        response = units.LoginResponse(
            opcode=Unit.LOGIN_RSP,
            request_limit_delta=units.REQUEST_LIMIT,
            tag=request.tag,
            max_command_length=request.max_unit_length,
            max_response_length=Response.size,
            buffer_formats=units.DIRECT_FORMAT,
        )
        self._connection.accept(cm.ConnParam(qp.qp_num, bytes(response), initiator_depth=peer.initiator_depth))

    def reject(self, request: LoginRequest, reason: Rejection, because: str) -> None:
        self._target.log_error(f"rejected SRP_LOGIN_REQ because {because}.")
        self._target.log(f"Rejecting login with reason {reason:#x}")
        unit = units.LoginReject(
            opcode=Unit.LOGIN_REJ, reason=reason, tag=request.tag, buffer_formats=units.DIRECT_FORMAT
        )
        with contextlib.suppress(Refusal):
            self._connection.reject(private_data=bytes(unit))
        self.close()

    def received(self, data: bytes, wc: WorkCompletion) -> None:
        command, region = SRPCommand.unpack(data), self._target.disk_region
        start, length = command.block * BLOCK_SIZE, command.blocks * BLOCK_SIZE
        response = Response(opcode=Unit.RSP, request_limit_delta=1, tag=command.tag)
        direction = _DIRECTIONS.get(command.operation)
        is_valid = command.opcode == Unit.CMD and length == command.length and start + length <= region.length
        if direction is None or not is_valid:
            self.send(bytes(response.replace(status=units.CHECK_CONDITION)))
            return
        remote = RemoteAddress(command.address, command.rkey)
        transfer = SendWR(direction, region[start : start + length], RDMA_ID, remote, signaled=False)
        self.send(bytes(response), rdma=[transfer], fence=direction is Opcode.RDMA_READ)

    def _drain(self) -> None:
        """The SRQ's buffers that this QP has taken come back only as completions."""
        with contextlib.suppress(Refusal, ClosedError):
            if self.qp.state is not QPState.RESET:
                self.qp.modify(state=QPState.ERR)
            self.poll()
            self.replenish()

    def close(self) -> None:
        self._target.channels.pop(self, None)
        super().close()
