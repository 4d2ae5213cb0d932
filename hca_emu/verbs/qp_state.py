"""What every kind of QP has: a number, a state, and the attributes that modify sets."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict, Unpack

from .._engine import Cause, Engine
from .._engine.enums import MASK_BITS, MTU, MTU_BY_BYTES, Access, MigrationState, QPState, QPType
from .._engine.raw import ffi, lib
from .._engine.rules import transition_keywords
from ..device.node import Node, require_room
from ..errors import Refusal, TransitionError, check_range, refusal_from, word
from ..errors.causes import listed, name_in
from .address import AddressVector, as_vector
from .calls import verb
from .neighbours import resolve
from .resource import Resource

_STATES = tuple(QPState)
_U32_MAX = 0xFFFF_FFFF
_ENDLESS_RNR = 7


class AlternatePath(NamedTuple):
    """The path to which a QP migrates, for the `alt_path` of `QueuePair.modify`. RoCE has none."""

    av: AddressVector
    pkey_index: int = 0
    timeout: int = 14


class QPChanges(TypedDict, total=False):
    """The keywords of modify. `av` may be a bare LID, and `path_mtu` an MTU or a number of bytes."""

    state: QPState
    cur_state: QPState
    en_sqd_async_notify: bool
    access: int
    pkey_index: int
    port_num: int
    qkey: int
    av: AddressVector | int
    path_mtu: MTU | int
    timeout: int
    retry_cnt: int
    rnr_retry: int
    rq_psn: int
    max_rd_atomic: int
    alt_path: AlternatePath
    min_rnr_timer: int
    sq_psn: int
    max_dest_rd_atomic: int
    path_mig_state: MigrationState
    dest_qp_num: int


class QPAttributes(NamedTuple):
    """A QP's attributes, from `QueuePair.query`, named as the keywords of `QueuePair.modify`.

    `sq_draining` is true in SQD until the sends that had begun have finished.
    """

    state: QPState
    access: Access
    path_mtu: MTU | None
    path_mig_state: MigrationState
    av: AddressVector
    alt_path: AlternatePath
    pkey_index: int
    port_num: int
    qkey: int
    timeout: int
    retry_cnt: int
    rnr_retry: int
    min_rnr_timer: int
    rq_psn: int
    sq_psn: int
    max_rd_atomic: int
    max_dest_rd_atomic: int
    dest_qp_num: int
    en_sqd_async_notify: bool
    sq_draining: bool


class QPStatus(NamedTuple):
    """A QP's queue depths and its counts since the last reset, from `QueuePair.status`.

    Attributes:
        last_drop: Why a packet was last dropped, or None. It is kept even if a retry succeeded, so a test can assert
            that no race took place.
        first_error: Why the QP first failed, or None.
    """

    sends_queued: int
    sends_unfinished: int
    receives_queued: int
    retransmissions: int
    rnr_naks: int
    requests_dropped: int
    duplicates_received: int
    last_drop: str | None
    first_error: str | None


def _why(engine: Engine, cause: Any) -> str | None:
    return word(engine, Cause.read(cause))[0] if cause.code else None


def _to_struct(what: str, changes: Mapping[str, Any]) -> tuple[Any, int]:
    fields, mask = dict(changes), 0
    for keyword, value in changes.items():
        if keyword not in MASK_BITS or keyword == "cap":
            known = listed(sorted(QPChanges.__annotations__))
            raise TypeError(f"cannot {what}: there is no attribute {keyword!r}; there are {known}")
        mask |= MASK_BITS[keyword]
        if keyword == "av":
            fields["av"] = as_vector(value).to_fields(what)
        elif keyword == "alt_path":
            av, pkey_index, timeout = fields.pop(keyword)
            fields["alt_av"] = as_vector(av).to_fields(what)
            fields["alt_pkey_index"] = check_range(what, "alt_path's pkey_index", pkey_index, 0, _U32_MAX)
            fields["alt_timeout"] = check_range(what, "alt_path's timeout", timeout, 0, _U32_MAX)
        elif keyword == "en_sqd_async_notify":
            fields[keyword] = bool(value)
        elif keyword == "path_mtu" and not isinstance(value, MTU):
            if value not in MTU_BY_BYTES:
                raise TransitionError(what, f"path_mtu is {value!r}", "use 256, 512, 1024, 2048 or 4096")
            fields[keyword] = MTU_BY_BYTES[value]
        elif not isinstance(value, int) or not 0 <= value <= _U32_MAX:
            fields[keyword] = check_range(what, keyword, value, 0, _U32_MAX)
    return ffi.new("struct hca_qp_attr *", fields), mask


def create_in_engine(device: Node, what: str, fields: dict[str, Any]) -> int:
    """`fields` are those of struct hca_qp_init."""
    return require_room(lib.hca_qp_create(device.engine.actor, device.ref, [fields]), what)


class BaseQP(Resource):
    type: QPType
    qp_num: int
    closing_verb = "destroy_qp"

    def __str__(self) -> str:
        return f"{self.type} QP {self.qp_num:#x}"

    def _summary(self) -> str:
        return f", {self.state}"

    def _facts(self) -> dict[str, object]:
        attributes = self.query()._asdict()
        rules = (transition_keywords(self.type, _STATES[step], _STATES[step + 1]) for step in range(QPState.RTS))
        settable = [name for rule in rules if rule for name in rule[0]]
        return self.status()._asdict() | {name: attributes[name] for name in settable}

    def _repr_html_(self) -> str:
        from ..render.states import qp_machine, to_svg

        diagram = "" if self.closed else to_svg([qp_machine(self.type)], self.state.name, bare=True)
        return diagram + super()._repr_html_()

    @property
    def state(self) -> QPState:
        """The QP's current state."""
        if self.closed:
            raise self.closed_error("query a QP")
        state: QPState = _STATES[lib.hca_qp_state(self.engine.actor, self.ref)]
        return state

    def modify(self, **changes: Unpack[QPChanges]) -> None:
        """Change the QP's state or attributes.

        The keywords given are the attribute mask, and the move's target is `state`.

        RESET to INIT needs `pkey_index`, `port_num`, and `qkey` on UD or `access` on the others.

        INIT to RTR needs nothing on UD. UC needs `av`, `path_mtu`, `dest_qp_num` and `rq_psn`. RC also needs
        `max_dest_rd_atomic` and `min_rnr_timer`.

        RTR to RTS needs `sq_psn`. RC also needs `timeout`, `retry_cnt`, `rnr_retry` and `max_rd_atomic`.

        Any state may go to RESET, which discards requests and completions. Any but RESET may go to ERR, which flushes
        the requests. `transition_keywords` lists what each move needs and accepts. The other keywords are `cur_state`,
        `en_sqd_async_notify`, `alt_path` and `path_mig_state`.

        `av` is an `AddressVector` or a LID, and `path_mtu` an `MTU` or a number of bytes.

        Raises:
            TransitionError: There is no such move, an attribute is missing, forbidden or invalid, or on RoCE the
                address cannot be resolved (see `ProtectionDomain.create_ah`). Nothing has changed.
            Refusal: A number does not fit its field.
            TypeError: A keyword is unknown.
        """
        self.modify_struct(*_to_struct(f"modify {self}", changes))

    @verb("modify_qp")
    def modify_struct(self, attributes: Any, mask: int) -> None:
        """modify, given a struct hca_qp_attr and a mask.

        :meta private:
        """
        engine = self.engine
        self.require_open("modify a QP")
        start = self.state
        end = attributes.state if mask & lib.HCA_QP_STATE else start
        code = 0
        if engine.is_ethernet and mask & (lib.HCA_QP_AV | lib.HCA_QP_ALT_PATH):
            attributes = self._resolved(start, end, attributes, mask)
        if (
            self.device.quirks.checks_modifies
            and end not in (QPState.RESET, QPState.ERR)
            and not self.context.from_boot
        ):
            code = lib.hca_qp_check(engine.actor, self.ref, attributes, mask, engine.why)
            if not code:
                port_num = attributes.port_num if mask & lib.HCA_QP_PORT else self.query_struct().port_num
                self.device.quirks.check_modify(self._move(start, end), self.qp_num, port_num)
        if code := code or lib.hca_qp_modify(engine.actor, self.ref, attributes, mask, engine.why):
            note = f"Nothing changed: the QP is still in {start}"
            raise refusal_from(TransitionError, engine, self._move(start, end), code, Cause.read(engine.why), note)
        self.registry.auditor.paths.modified(self, attributes, mask)
        if engine.is_ethernet and mask & lib.HCA_QP_AV:
            self.gid_slot = self.device.ports[attributes.av.port_num], attributes.av.sgid_index
        if end == QPState.RESET:
            self._discard_completions()
        self.context.scheduler.take_reports()

    def _resolved(self, start: QPState, end: int, attributes: Any, mask: int) -> Any:
        """A copy whose address leads to an Ethernet id. A port that does not exist is left for the engine to refuse."""
        what, copy = self._move(start, end), ffi.new("struct hca_qp_attr *", attributes[0])
        try:
            if mask & lib.HCA_QP_ALT_PATH:
                raise Refusal(what, "the link layer is Ethernet, and RoCE has no alternate paths", "leave alt_path out")
            if (port := self.device.ports.get(copy.av.port_num)) and port.netdev:
                resolve(what, port.netdev, copy.av)
        except Refusal as refusal:
            note = f"Nothing changed: the QP is still in {start}"
            raise TransitionError(what, refusal.why, refusal.fix, errno=refusal.errno, note=note) from None
        return copy

    def _move(self, start: QPState, end: int) -> str:
        return f"modify {self} in {start}" if start == end else f"move {self} from {start} to {name_in(QPState, end)}"

    def _discard_completions(self) -> None:
        """Take its completions off its CQs, if it has any."""

    def query_struct(self) -> Any:
        """query, as a struct hca_qp_attr.

        :meta private:
        """
        self.require_open("query a QP")
        attributes = ffi.new("struct hca_qp_attr *")
        lib.hca_qp_query(self.engine.actor, self.ref, attributes)
        return attributes

    @verb("query_qp")
    def query(self) -> QPAttributes:
        """Return the QP's attributes, in any state."""
        raw = self.query_struct()
        return QPAttributes(
            QPState(raw.state),
            Access(raw.access),
            MTU(raw.path_mtu) if raw.path_mtu else None,
            MigrationState(raw.path_mig_state),
            AddressVector.from_struct(raw.av),
            AlternatePath(AddressVector.from_struct(raw.alt_av), raw.alt_pkey_index, raw.alt_timeout),
            *(getattr(raw, name) for name in QPAttributes._fields[6:]),
        )

    def status_struct(self) -> Any:
        """:meta private:"""
        if self.closed:
            raise self.closed_error("query a QP")
        status = ffi.new("struct hca_qp_status *")
        lib.hca_qp_status(self.engine.actor, self.ref, status)
        return status

    def status(self) -> QPStatus:
        """Return the QP's queue depths, its counts of retries and drops, and their reasons.

        Hardware has no such query.
        """
        raw = self.status_struct()
        return QPStatus(
            raw.sends_queued,
            raw.sends_unfinished,
            raw.receives_queued,
            raw.retransmissions,
            raw.rnr_naks_received,
            raw.requests_dropped,
            raw.duplicates_received,
            _why(self.engine, raw.last_drop),
            _why(self.engine, raw.first_error),
        )

    def trouble(self) -> str | None:
        """Why it may be keeping someone waiting.

        :meta private:
        """
        status = self.status()
        if status.first_error and self.state in (QPState.ERR, QPState.SQE):
            return f"{self} at {self.device} is in {self.state}: {status.first_error}."
        if not status.sends_unfinished:
            return status.last_drop and f"The last drop of a packet from {self} at {self.device}: {status.last_drop}."
        stuck = f"{self} at {self.device} has {status.sends_unfinished} unfinished send(s)"
        if self.state is not QPState.RTS or not status.last_drop:
            return f"{stuck}, and is in {self.state}."
        if self.status_struct().last_drop.code != lib.HCA_WHY_NO_RECEIVE:
            return f"{stuck} and timeout={self.query_struct().timeout}: {status.last_drop}."
        endless = ", and rnr_retry=7 retries for ever" if self.query_struct().rnr_retry == _ENDLESS_RNR else ""
        return f"{stuck} after {status.rnr_naks} RNR NAKs{endless}: {status.last_drop}."

    def backlog(self) -> tuple[int, int, bool] | None:
        """If the engine is working for it: unfinished sends, RNR NAKs so far, and whether it retries those for ever.

        :meta private:
        """
        status = self.status_struct()
        if not status.sends_unfinished or self.state not in (QPState.RTS, QPState.SQD):
            return None
        attributes = self.query_struct()
        if attributes.state == QPState.SQD and not attributes.sq_draining:
            return None
        if not attributes.timeout and status.last_drop.code not in (lib.HCA_WHY_NOTHING, lib.HCA_WHY_NO_RECEIVE):
            return None
        return status.sends_unfinished, status.rnr_naks_received, attributes.rnr_retry == _ENDLESS_RNR

    def device_failed(self, cause: Cause) -> None:
        enter_error(self, cause, raise_fatal=False)

    def _destroy(self) -> None:
        lib.hca_qp_destroy(self.engine.actor, self._hand_over())


def enter_error(qp: BaseQP, cause: Cause, *, raise_fatal: bool) -> None:
    """Go to ERR as the device would take it there, with or without QP_FATAL. Nothing happens in RESET or ERR."""
    lib.hca_qp_fail(qp.engine.actor, qp.ref, [cause], raise_fatal)
