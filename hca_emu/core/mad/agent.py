"""Agents, and the sends that they have under way."""

import dataclasses
import errno
import itertools
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

from ..._engine import PERMISSIVE_LID, ClosedError
from ..._engine.enums import PortState
from ...errors import Refusal, Timeout, check_function, check_range, check_type
from ...errors.causes import counted
from ...host.closing import ClosesOnExit
from ...sim import Condition, Timer, to_ns
from ...verbs import AddressVector
from .datagram import RMPP_CLASSES, Mad, MadAddress, Method, Status, VendorHeader, name_of
from .record import Record

if TYPE_CHECKING:
    from .port import MadPort
    from .rmpp import Transfer

Target = MadAddress | AddressVector | int
MadHandler = Callable[[Mad], object]
OnDone = Callable[["Send"], object]
_LOW_HALF = 0xFFFF_FFFF


class MadError(Refusal):
    """A response came with an error status.

    Attributes:
        status: The response's status, which is usually a `Status`.
    """

    status: int = 0

    @classmethod
    def from_response(cls, what: str, response: Mad, hint: str = "") -> Self:
        """Make the error for a response.

        :meta private:
        """
        error = cls(what, f"the answer has status {name_of(Status, response.error)}{hint}")
        error.status = response.error
        return error


class Send:
    """A MAD that is under way, made by `Agent.send`.

    Attributes:
        done: Whether it has ended. One that had no timeout ends with neither a response nor an error.
        response: The response, once it has come.
        error: Why it failed, if it did.
        tries: How often the MAD has been sent.
    """

    def __init__(
        self, agent: "Agent", mad: Mad, to: MadAddress, timeout: float | None, retries: int, on_done: OnDone | None
    ) -> None:
        self.agent, self.mad, self.to = agent, mad, to
        self.done = False
        self.response: Mad | None = None
        self.error: OSError | None = None
        self.tries = 0
        self._timeout, self._retries, self._on_done = timeout, retries, on_done
        self._scheduler = agent.port.scheduler
        self._started_ns = self._scheduler.now_ns
        self._timer: Timer | None = None
        self._transfer: Transfer | None = None
        self._ended = Condition(self._scheduler)

    def __str__(self) -> str:
        return f"{self.mad} from {self.agent.port.port} to {self.to.av.destination}"

    def transmit(self) -> None:
        """Make one try.

        :meta private:
        """
        self.tries += 1
        mad, port = self.mad, self.agent.port
        if self.agent.rmpp and (mad.uses_rmpp or len(mad.data) > mad.capacity):
            self._transfer = port.rmpp.send(mad, self.to, self._sent)
        else:
            port.post(mad, self.to)
            self.wait_longer()

    def _sent(self, failure: str | None) -> None:
        self._transfer = None
        if failure is None:
            self.wait_longer()
        else:
            self.finish(error=Timeout(f"{self} failed: {failure}."))

    def wait_longer(self, timeout: float | None = None) -> None:
        """Restart the timer, like `ib_modify_mad`. A new `timeout` holds for the remaining retries too."""
        if self._timer is not None:
            self._timer.cancel()
        self._timeout = timeout or self._timeout
        if not self.done and self._transfer is None:
            self._timer = self._scheduler.call_later(self._timeout or 0, self._time_out)

    def _time_out(self) -> None:
        if self._timeout is None:
            self.finish()
        elif self.tries <= self._retries:
            self.transmit()
        else:
            waited, port = (self._scheduler.now_ns - self._started_ns) / 1e9, self.agent.port.port
            state = "" if port.state is PortState.ACTIVE else f", and the port is {port.state}"
            tries = counted("time", self.tries)
            self.finish(error=Timeout(f"{self} went unanswered: sent {tries} in {waited:.3g} s{state}."))

    def finish(self, response: Mad | None = None, error: OSError | None = None) -> None:
        """End it, and call `on_done`.

        :meta private:
        """
        if self.done:
            return
        self.done, self.response, self.error = True, response, error
        for running in (self._timer, self._transfer):
            if running is not None:
                running.cancel()
        self.agent.forget(self)
        self._ended.notify_all()
        if self._on_done is not None:
            self._on_done(self)

    def cancel(self) -> None:
        """End it with ECANCELED, without calling `on_done`. A response that still comes counts as late."""
        self._on_done = None
        if not self.done:
            self.finish(error=Refusal(f"finish {self}", "it was cancelled", errno=errno.ECANCELED))

    def wait(self) -> Mad | None:
        """Block until it ends, and return the response, or None if it expected none.

        Raises:
            Timeout: Every try went unanswered, or an RMPP transfer failed.
            Refusal: It was cancelled (ECANCELED), or its device has failed or been closed.
        """
        self._ended.wait_for(lambda: self.done, self)
        if self.error is not None:
            raise self.error
        return self.response


class Agent(ClosesOnExit):
    """Sends and receives the MADs of one class on one port, like `ib_mad_agent`.

    `host.mad.register` makes it. Requests go to its handler or, if it has none, wait for `receive`.

    Attributes:
        late_responses: How many responses were dropped because their requests had ended.
        on_late: A function that is shown each of those, or None.
    """

    def __init__(
        self, port: "MadPort", number: int, mgmt_class: int, oui: int, rmpp: bool, handler: MadHandler | None
    ) -> None:
        self.port, self.number, self.mgmt_class, self.oui, self.rmpp = port, number, mgmt_class, oui, rmpp
        self.handler = handler
        self.closed = False
        self.late_responses = 0
        self.on_late: MadHandler | None = None
        self.sends: dict[Send, None] = {}
        self._expecting: dict[int, Send] = {}
        self._tids = itertools.count(1)
        self._inbox: deque[Mad] = deque()
        self._arrived = Condition(port.scheduler)

    def __repr__(self) -> str:
        closed = ", closed" if self.closed else ""
        return f"<Agent {self.number} for class {self.mgmt_class:#x} on {self.port.port}{closed}>"

    def _require_open(self, what: str) -> None:
        self.port.device.require_working(what)
        if self.closed or self.port.device.engine.closed:
            raise ClosedError(f"cannot {what}: the agent is closed")

    def new_tid(self, low: int = 0) -> int:
        """Return a transaction id. Its upper half is the agent's number, by which the response finds it.

        :meta private:
        """
        return self.number << 32 | (low or next(self._tids)) & _LOW_HALF

    def send(
        self,
        mad: Mad,
        to: Target = PERMISSIVE_LID,
        *,
        timeout: float | None = None,
        retries: int = 0,
        on_done: OnDone | None = None,
        keep_tid: bool = False,
        is_sent: bool = False,
    ) -> Send:
        """Send a MAD without blocking, like `ib_post_send_mad`.

        Retries read `mad` again, so leave it and its data unchanged until the `Send` is done.

        Args:
            mad: What to send. Data that is too long for one datagram travels by RMPP.
            to: A LID, an `AddressVector` or a `MadAddress`.
            timeout: The seconds to wait for a response to each try. With None, it is sent once and expects no response.
            retries: How often it is repeated.
            on_done: Gets the `Send` when that ends, and must not block.
            keep_tid: Use the MAD's transaction id as it is. Otherwise a request gets one of this agent's.
            is_sent: The first try has already been made by other means.

        Raises:
            Refusal: The data is too long for a class without RMPP, a field is out of range, the transaction is still
                under way, or the device has failed.
            ClosedError: The agent is closed.
        """
        what = "send a MAD"
        self._require_open(what)
        check_type(what, "mad", mad, Mad)
        if on_done is not None:
            check_function(what, "on_done", on_done)
        if not isinstance(to, MadAddress):
            to = MadAddress(to if isinstance(to, AddressVector) else AddressVector(to))
        if not (keep_tid or mad.is_response):
            mad = dataclasses.replace(mad, tid=self.new_tid(mad.tid & _LOW_HALF))
        if self.oui and not mad.oui:
            header = VendorHeader.unpack(mad.class_header).replace(oui=self.oui)
            mad = dataclasses.replace(mad, class_header=bytes(header))
        self._check(what, mad, to, timeout, retries)
        send = Send(self, mad, to, timeout, retries, on_done)
        if timeout is not None and mad.method != Method.SEND and not mad.is_response:
            if mad.tid in self._expecting:
                raise Refusal(what, f"transaction {mad.tid:#x} is still under way", "leave tid at 0 to get a new one")
            self._expecting[mad.tid] = send
        self.sends[send] = None
        if is_sent:
            send.tries = 1
            send.wait_longer()
        else:
            send.transmit()
        return send

    def _check(self, what: str, mad: Mad, to: MadAddress, timeout: float | None, retries: int) -> None:
        """Refuse now what would otherwise fail in a timer."""
        if not isinstance(mad.data, bytes | bytearray):
            raise TypeError(f"cannot {what}: data must be bytes, not {type(mad.data).__name__}; Mad.of takes a record")
        if len(mad.data) > mad.capacity and not (self.rmpp and mad.mgmt_class in RMPP_CLASSES):
            why = f"it has {len(mad.data)} bytes of data, and one datagram of its class holds {mad.capacity}"
            raise Refusal(what, why, "use a class that has RMPP, such as the vendor classes 0x30 to 0x4f")
        bytes(mad)
        to_ns(timeout or 0)
        check_range(what, "retries", retries, 0, 1 << 31)
        check_range(what, "qp_num", to.qp_num or 0, 0, 0xFFFFFF)
        check_range(what, "pkey_index", to.pkey_index, 0, self.port.device.pkey_table_size - 1)
        self.port.open_for(mad.mgmt_class)
        self.port.queues.handle_for(to.av)

    def request(self, mad: Mad, to: Target = PERMISSIVE_LID, *, timeout: float = 1, retries: int = 3) -> Mad:
        """Send a request, and block until its response comes. `timeout` is in seconds, for each try.

        Raises:
            Timeout: Every try went unanswered.
            MadError: The response's status is not 0.
            Refusal: The method has no response, or `send` refuses the MAD.
        """
        check_type("send a MAD", "mad", mad, Mad)
        if mad.is_response or mad.method == Method.SEND:
            raise Refusal(f"wait for an answer to {mad}", "that method has no response", "use send")
        send = self.send(mad, to, timeout=timeout, retries=retries)
        try:
            response = send.wait()
        finally:
            send.cancel()
        assert response is not None
        if response.error:
            raise MadError.from_response(f"complete {send}", response)
        return response

    def reply(self, request: Mad, data: Record | bytes = b"", status: int = Status.OK) -> Send:
        """Send the response to a request that was received. It does not block.

        Raises:
            Refusal: `request` was not received from anywhere, or `send` refuses the response.
        """
        check_type("reply", "request", request, Mad)
        if request.sender is None:
            raise Refusal(f"reply to {request}", "it did not arrive from anywhere", "pass a MAD that was received")
        return self.send(request.response(data, status), request.sender)

    def receive(self, timeout: float | None = None) -> Mad:
        """Block until a request arrives, and return it. An agent with a handler gets none this way.

        Raises:
            Timeout: None came within `timeout` seconds.
            ClosedError: The agent is closed.
        """
        what = f"a MAD of class {self.mgmt_class:#x} on {self.port.port}"
        self._arrived.wait_for(lambda: self._inbox or self.closed, what, timeout)
        self._require_open("receive a MAD")
        return self._inbox.popleft()

    def awaiting(self, response: Mad) -> Send | None:
        """Return the send that a response answers, if it is still under way.

        :meta private:
        """
        send = self._expecting.get(response.tid)
        return send if send is not None and send.mad.mgmt_class == response.mgmt_class else None

    def deliver(self, mad: Mad) -> None:
        """Pass an arriving MAD to its send, the handler or the inbox.

        :meta private:
        """
        if mad.is_response and (send := self.awaiting(mad)):
            send.finish(mad)
        elif mad.is_response and (self.rmpp or not mad.uses_rmpp):
            self.late_responses += 1
            if self.on_late is not None:
                self.on_late(mad)
        elif self.handler is not None:
            self.handler(mad)
        else:
            self._inbox.append(mad)
            self._arrived.notify_all()

    def forget(self, send: Send) -> None:
        """Drop a send that has ended.

        :meta private:
        """
        del self.sends[send]
        if self._expecting.get(send.mad.tid) is send:
            del self._expecting[send.mad.tid]

    def close(self, error: OSError | None = None) -> None:
        """Unregister it. Its sends are cancelled or, given an `error`, end with that. Closing again does nothing."""
        if self.closed:
            return
        self.closed = True
        self.port.unregister(self)
        self._arrived.notify_all()
        for send in list(self.sends):
            if error is None:
                send.cancel()
            else:
                send.finish(error=error)
