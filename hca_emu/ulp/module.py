"""What every ULP here starts from: a PD on one device, and a work queue that runs its handlers one at a time."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING

from .. import AsyncEvent, ClosedError, Device, Event, Fabric, Host, Port, Process, Timeout, cm
from ..host.closing import ClosesOnExit

if TYPE_CHECKING:
    from .channel import Channel


class WorkQueue:
    """Callbacks must not block and may come in the middle of a verb, so they only queue work.

    Each item runs under `lock`, in a task that lasts as long as there is work.
    """

    def __init__(self, fabric: Fabric, name: str) -> None:
        self.lock = fabric.lock(name)
        self.closed = False
        self._fabric, self._name = fabric, name
        self._items: deque[Callable[[], object]] = deque()
        self._running = False

    def queue(self, work: Callable[..., object], *args: object) -> None:
        self._items.append(functools.partial(work, *args))
        if not self._running:
            self._running = True
            with contextlib.suppress(ClosedError):
                self._fabric.scheduler.spawn(self._drain, self._name, incidental=True)

    def deferred(self, work: Callable[..., object]) -> Callable[..., None]:
        """A callback that queues `work` with its arguments."""
        return functools.partial(self.queue, work)

    def later(self, seconds: float, work: Callable[[], object], *, background: bool = False) -> "DelayedWork":
        """Nothing waits for `background` work, so it may repeat for ever."""
        return DelayedWork(self, seconds, work, background)

    def _drain(self) -> None:
        try:
            while self._items:
                with self.lock:
                    work = self._items.popleft()
                    if not self.closed:
                        work()
        finally:
            self._running = False


class DelayedWork:
    """It can be cancelled even after its time has come, up to the moment that it runs."""

    def __init__(self, queue: WorkQueue, seconds: float, work: Callable[[], object], background: bool) -> None:
        self._work: Callable[[], object] | None = work
        self._timer = queue._fabric.scheduler.call_later(seconds, queue.deferred(self._run), background=background)

    def _run(self) -> None:
        if self._work is not None:
            self._work()

    def cancel(self) -> None:
        self._work = None
        self._timer.cancel()


class Module(ClosesOnExit):
    """A ULP that is loaded on one port. `held` has all that it must give back when it is closed."""

    def __init__(self, host: Host, name: str, port: Port | None = None, process: Process | None = None) -> None:
        if not isinstance(host, Host):
            raise TypeError(f"cannot load {name}: expected a Host, not {type(host).__name__}")
        self.host, self.name, self.fabric = host, name, host.fabric
        self.port = host.mad.choose(port)
        assert isinstance(self.port.node, Device)
        self.device = self.port.node
        self.work = WorkQueue(self.fabric, str(self))
        self.held = contextlib.ExitStack()
        self._requests: deque[cm.Connection | cm.SIDRExchange] = deque()
        with self.loading():
            self.context = self.held.enter_context(host.open(self.device, process=process or host.kernel))
            self.context.on_event = lambda _: self.work.queue(self._take_events)
            self.pd = self.context.alloc_pd()
            self.lkey = self.pd.get_dma_mr().lkey

    def __str__(self) -> str:
        return f"{self.name} of {self.host}"

    @property
    def closed(self) -> bool:
        """Whether it has been closed, or its device context has."""
        return self.work.closed or self.context.closed

    def log(self, text: str, level: str = "error") -> None:
        """Write a line to the host's kernel log.

        :meta private:
        """
        self.host.log.write(f"{self.name}: {text}", level)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Unload the ULP if the block fails.

        :meta private:
        """
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            with self.work.lock:
                yield
            undo.pop_all()

    @contextlib.contextmanager
    def entered(self, what: str) -> Iterator[None]:
        """Hold the work queue's lock for a user's call, so that no handler runs meanwhile.

        :meta private:
        """
        with self.work.lock:
            self.require_open(what)
            yield

    def require_open(self, what: str) -> None:
        """Raise ClosedError if it is closed.

        :meta private:
        """
        if self.closed:
            raise ClosedError(f"cannot {what}: {self} is closed")

    def wait(self, event: Event, seconds: float) -> bool:
        """Say whether the event is set within that time. The Timeout of a `with fabric.timeout` passes through.

        :meta private:
        """
        started_ns = self.fabric.now_ns
        try:
            event.wait(seconds)
        except Timeout:
            if self.fabric.now_ns - started_ns < round(seconds * 1e9):
                raise
        return event.is_set()

    def _take_events(self) -> None:
        self.handle_events(self.context.take_async_events())

    def handle_events(self, events: list[AsyncEvent]) -> None:
        """Handle the device's asynchronous events.

        :meta private:
        """

    def listen(self, service_id: int, take: Callable[[cm.Notification], object]) -> cm.Listener:
        """Listen on a service id. `take` gets each request that is still pending when its work item runs.

        :meta private:
        """

        def offer(request: cm.Notification) -> None:
            source = self._requests.popleft()
            if isinstance(source, cm.Connection) and source.state is cm.State.REQ_RECEIVED:
                take(request)
            else:
                source.close()

        def cm_handler(event: cm.Notification) -> None:
            if event.type is cm.IBCMEventType.REQ_RECEIVED:
                self._requests.append(event.source)
                self.work.queue(offer, event)

        return self.host.cm.listen(service_id, cm_handler, port=self.port)

    def close_with_module(self, channels: Collection["Channel"]) -> None:
        """Have `close` also close whatever the collection holds at that time.

        :meta private:
        """

        def close_all() -> None:
            for channel in list(channels):
                channel.close()

        self.held.callback(close_all)

    def close(self) -> None:
        """Unload it: end its connections, and free all that it holds. Closing again does nothing."""
        with self.work.lock:
            self.work.closed = True
            self.held.close()
            while self._requests:
                self._requests.pop().close()
