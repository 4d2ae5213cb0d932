"""Completion queues and channels."""

import errno
from collections.abc import Callable
from typing import TYPE_CHECKING

from .._engine import NEVER, Cause
from .._engine.raw import ffi, lib
from ..device import Lease, take_queue_memory
from ..device.node import require_room
from ..device.sizing import completion_ring
from ..errors import ExhaustedError, Refusal, check_range, refusal_from
from ..errors.causes import counted
from ..sim import Condition
from .calls import verb
from .completion import STATUS_FIELD, WorkCompletion, failed_completion, unpack_wc
from .resource import Resource

if TYPE_CHECKING:
    from .context import Context

_BATCH = 16
_CHANNEL_SLOTS = 1 << 16
_new_tuple = tuple.__new__
_WC_SIZE: int = ffi.sizeof("struct hca_wc")
_await_cq, _poll_cq, _watch = lib.hca_await_cq, lib.hca_poll_cq, lib.hca_cq_watch


class CompletionChannel(Resource):
    """Delivers the events of armed CQs. `Context.create_comp_channel` makes one."""

    closing_verb = "destroy_comp_channel"

    def __init__(self, context: "Context") -> None:
        super().__init__(context)
        what = "create a completion channel"
        self._begin(what)
        channels = self.registry.channels
        slots = (slot % _CHANNEL_SLOTS for slot in range(len(channels), len(channels) + _CHANNEL_SLOTS))
        slot = next((slot for slot in slots if slot not in channels), None)
        if slot is None:
            raise ExhaustedError(what, f"the fabric has {_CHANNEL_SLOTS} already", "close some", errno=errno.EMFILE)
        self.id = (self.handle % 0x7FFF + 1) * _CHANNEL_SLOTS + slot
        self.ref = require_room(lib.hca_channel_create(self.engine.actor, self.id), what)
        self.arrived = Condition(context.scheduler)
        channels[slot] = self
        self._publish()

    def __str__(self) -> str:
        return f"completion channel {self.id % _CHANNEL_SLOTS}"

    @verb("get_cq_event")
    def get_event(self, timeout: float | None = None) -> "CompletionQueue":
        """Block until an armed CQ gets a completion, and return that CQ.

        Then call the CQ's `ack_events`, arm it again and poll it.

        Raises:
            Timeout: No event came within `timeout` seconds.
            DeviceError: The device was removed.
        """
        cookie = ffi.new("uint64_t *")

        def taken() -> bool:
            if self.closed:
                raise self.closed_error("get a completion event")
            found: bool = lib.hca_channel_take(self.engine.actor, self.ref, cookie)
            if not found and self.device.removed:
                raise self.device.failure("get a completion event")
            return found

        if not self.closed and timeout != 0 and lib.hca_channel_has_unnotified_cqes(self.engine.actor, self.ref):
            self._note_sleep()
        self.arrived.wait_for(taken, _EventWait(self), timeout)
        cq = self.registry.objects[cookie[0]]
        assert isinstance(cq, CompletionQueue)
        cq.unacknowledged += 1
        cq.events_to_ack += 1
        return cq

    def _note_sleep(self) -> None:
        self.registry.callers.note()
        for cq in self.users:
            if isinstance(cq, CompletionQueue):
                cq.was_slept_on = True
        self.registry.callers.next.thread = id(self.context.scheduler.current)
        lib.hca_channel_note_sleep(self.engine.actor, self.ref)
        self.registry.callers.next.thread = 0

    def device_failed(self, cause: Cause) -> None:
        self.arrived.notify_all()

    def _destroy(self) -> None:
        lib.hca_channel_destroy(self.engine.actor, self._hand_over())
        del self.registry.channels[self.id % _CHANNEL_SLOTS]

    def abandon(self) -> None:
        super().abandon()
        self.arrived.notify_all()


class _EventWait:
    def __init__(self, channel: CompletionChannel) -> None:
        self._channel = channel

    def __str__(self) -> str:
        text = f"an event on {self._channel} at {self._channel.device}"
        for cq in self._channel.users:
            if isinstance(cq, CompletionQueue) and cq.pending:
                text += (
                    f", asleep on {cq} holding {counted('completion', cq.pending)}"
                    " (only a completion that arrives after req_notify() raises an event, so poll again after arming)"
                )
        return text


class CompletionQueue(Resource):
    """A queue of work completions, made by `Context.create_cq`.

    Attributes:
        cqe: How many completions it holds. One more overruns it, which raises CQ_ERR and fails its QPs.
        channel: Its completion channel, or None.
    """

    closing_verb = "destroy_cq"

    def __init__(
        self,
        context: "Context",
        cqe: int,
        channel: CompletionChannel | None,
        comp_vector: int,
        timestamps: bool,
        ignore_overrun: bool,
    ) -> None:
        super().__init__(context)
        what, device = "create a CQ", self.device
        with self._begin(what) as lease, Lease(context.process, what) as self._buffer:
            self.cqe = self._take_buffer(self._buffer, cqe)
            check_range(what, "comp_vector", comp_vector, 0, device.profile.num_comp_vectors - 1, "last vector")
            if timestamps:
                device.require_feature(f"{what} with timestamps", "timestamps")
            self.channel = None if channel is None else self.sibling(what, "channel", channel, CompletionChannel)
            self.number = lease.take(device.pools.cq)
            fields = (self.number, self.cqe, channel.ref if channel else 0, self.handle, timestamps, ignore_overrun)
            attributes = ffi.new("struct hca_cq_attr *", fields)
            self.ref = require_room(lib.hca_cq_create(self.engine.actor, device.ref, attributes), what)
        self.events_to_ack = 0
        self.was_slept_on = False  # a task slept while it held completions, so the audit needs its next poller
        self.arrived = Condition(context.scheduler)
        self._watcher: Callable[[], object] | None = None
        self._actor = self.engine.actor
        self._scheduler = context.scheduler
        self._never_direct = not self.engine.virtual_time or context.scheduler.exploring
        self._bytes = memoryview(ffi.buffer(wcs := ffi.new("struct hca_wc[]", _BATCH)))
        self._wcs = wcs + 0  # a pointer is passed more quickly than an array
        self._held: list[WorkCompletion] = []  # taken by a wait that then ended early
        self._waiting_for = f"a completion on {self} at {device}"
        self._publish(channel)
        self.registry.auditor.created(self)

    def __str__(self) -> str:
        return f"CQ {self.number:#x}"

    def _summary(self) -> str:
        return f", {self.cqe} entries"

    def _facts(self) -> dict[str, object]:
        return {"cqe": self.cqe, "pending": self.pending, "events to acknowledge": self.events_to_ack}

    def _take_buffer(self, lease: Lease, cqe: int) -> int:
        profile = self.device.profile
        ring = completion_ring(profile, check_range(lease.what, "cqe", cqe, 1, profile.max_cqe, "max_cqe"))
        take_queue_memory(self.device, lease, "cq", () if self.context.from_boot else [ring])
        self.context.require_open(lease.what)  # other tasks may have run during reclaim
        return ring.depth

    def load(self) -> str:
        """:meta private:"""
        slots = sum(user.slots_on(self) for user in self.users)
        return f", and the queues that complete on it have {slots} slots"

    @property
    def pending(self) -> int:
        """How many completions a poll could take now. Hardware has no such query."""
        if self.closed:
            raise self.closed_error("look into a CQ")
        return len(self._held) + int(lib.hca_cq_pending(self._actor, self.ref))

    @verb("poll_cq")
    def poll(self, limit: int | None = None) -> list[WorkCompletion]:
        """Take up to `limit` completions, or all of them, oldest first.

        A completion gives its request's buffers back to the caller. Polling a send's completion also frees its slot in
        the send queue, and the slots of the unsignalled sends before it.

        In virtual time an empty poll lets other tasks run and the clock advance, so that a spin loop works. The nth
        empty poll in a row takes 50 + n² ns, or less if this CQ gets a completion.
        """
        if self.closed:
            raise self.closed_error("poll")
        found: list[WorkCompletion] = []
        self._take(found, 1 << 31 if limit is None else check_range("poll", "limit", limit, 1, 1 << 31))
        scheduler = self._scheduler
        task = scheduler.current
        if found:
            task.empty_polls = 0
        elif not scheduler.in_callback and self.engine.virtual_time:
            self.idle(self._waiting_for)
        return found

    def idle(self, what: object, longer_ns: int = 0) -> None:
        """Let others run after an empty poll, until there is a completion or it is time for the next.

        :meta private:
        """
        self._park(what, self._scheduler.current.back_off() + longer_ns, spinning=True)

    def wait(self, n: int = 1, timeout: float | None = None) -> list[WorkCompletion]:
        """Block until there are `n` completions, and take exactly that many, as `poll` would. Failed ones count too.

        Raises:
            Timeout: Fewer came within `timeout` seconds. None is lost: the next poll or wait gets them.
            Deadlock: In the main flow, if nothing that could complete is left.
        """
        is_usual = n == 1 or (type(n) is int and 0 < n <= _BATCH)
        if not is_usual or self._held or self.closed or self.was_slept_on or self.registry.call_hooks:
            return self._wait_in_full(n, timeout)
        return self._gather([], n, timeout)

    @verb("wait_cq")
    def _wait_in_full(self, n: int, timeout: float | None) -> list[WorkCompletion]:
        if self.closed:
            raise self.closed_error("wait")
        found: list[WorkCompletion] = []
        self._take(found, check_range("wait", "n", n, 0, 1 << 31))
        return self._gather(found, n - len(found), timeout)

    def _gather(self, found: list[WorkCompletion], missing: int, timeout: float | None) -> list[WorkCompletion]:
        scheduler = self._scheduler
        try:
            deadline_ns = None if timeout is None else scheduler.deadline(timeout)
            while missing > 0:
                if scheduler.ready or scheduler.in_callback or self._never_direct:
                    got = _poll_cq(self._actor, self.ref, 1, self._wcs)
                else:  # nobody else can run, so the engine may be advanced from here
                    until = scheduler.timers[0][0] if scheduler.timers else NEVER
                    if deadline_ns is not None and deadline_ns < until:
                        until = deadline_ns
                    got = _await_cq(self._actor, self.ref, self._wcs, until)
                if got:
                    scheduler.current.empty_polls = 0
                    missing -= 1
                    wc = unpack_wc(self._bytes)
                    found.append(self._failed(wc, 0) if wc[STATUS_FIELD] else _new_tuple(WorkCompletion, wc))
                elif deadline_ns is not None and scheduler.now_ns >= deadline_ns:
                    progress = f"with {len(found)} of {len(found) + missing} in hand"
                    raise scheduler.timed_out(f"{self._waiting_for}, {progress}", timeout)
                else:
                    self._park(self._waiting_for, deadline_ns)
        except BaseException:
            self._held[:0] = found
            raise
        return found

    def _park(self, what: object, deadline_ns: int | None, spinning: bool = False) -> None:
        _watch(self._actor, self.ref, True)
        if self.engine.shared and self.pending:  # another process got in before the watch
            return
        self.arrived.wait(what, deadline_ns, spinning)
        if self.closed:
            raise self.closed_error("wait")

    def _take(self, found: list[WorkCompletion], limit: int) -> int:
        """Add to `found` until it has `limit` or the queue is empty."""
        while self._held and len(found) < limit:
            found.append(self._held.pop(0))
        wanted = limit - len(found)
        if self.was_slept_on:
            self._name_poller()
        while wanted:
            count = _poll_cq(self._actor, self.ref, wanted if wanted < _BATCH else _BATCH, self._wcs)
            for index in range(count):
                fields = unpack_wc(self._bytes, index * _WC_SIZE)
                found.append(
                    self._failed(fields, index) if fields[STATUS_FIELD] else _new_tuple(WorkCompletion, fields)
                )
            wanted = wanted - count if count == _BATCH else 0
        return len(found)

    def _name_poller(self) -> None:
        self.was_slept_on = False
        self.registry.callers.next.thread = id(self._scheduler.current)
        _poll_cq(self._actor, self.ref, 0, self._wcs)
        self.registry.callers.next.thread = 0

    def _failed(self, fields: tuple[int, ...], index: int) -> WorkCompletion:
        return failed_completion(fields, self.engine, str(self.device), self._wcs[index].cause)

    @verb("req_notify_cq")
    def req_notify(self, *, solicited_only: bool = False) -> None:
        """Arm the CQ for one event on its channel, at the next completion.

        Completions that are already queued raise no event, unless the profile has `notifies_for_old`, so poll again
        after arming. With `solicited_only`, only a failure or the receive of a solicited message raises it.
        """
        self.require_open("arm a CQ")
        if self.registry.trace.recorder:
            self.registry.callers.note()
        lib.hca_req_notify_cq(self._actor, self.ref, bool(solicited_only))

    def watch(self, callback: Callable[[], object]) -> None:
        """Call `callback` once, at the next completion, as the kernel calls a completion handler. It must not block."""
        self._watcher = callback
        _watch(self._actor, self.ref, True)

    def wake(self) -> None:
        """:meta private:"""
        self.arrived.notify_all()
        if (watcher := self._watcher) is not None:
            self._watcher = None
            watcher()

    def ack_events(self, count: int = 1) -> None:
        """Acknowledge `count` events from `CompletionChannel.get_event`. `close` blocks until all are acknowledged.

        Raises:
            Refusal: Fewer than `count` are unacknowledged.
        """
        count = check_range(f"acknowledge events of {self}", "count", count, 0, self.events_to_ack)
        if count and not self.closed:
            lib.hca_cq_note_ack(self._actor, self.ref)
        self.events_to_ack -= count
        self.unacknowledged -= count
        self.context.acknowledged.notify_all()

    @verb("resize_cq")
    def resize(self, cqe: int) -> None:
        """Make the CQ hold at least `cqe` completions. It keeps those that it has.

        Raises:
            Refusal: It holds more than would fit, or `cqe` is above the profile's `max_cqe` (EINVAL).
        """
        what, engine = f"resize {self}", self.engine
        self.require_open(what)
        with Lease(self.context.process, what) as buffer:
            depth = self._take_buffer(buffer, cqe)
            if code := lib.hca_cq_resize(engine.actor, self.ref, depth, engine.why):
                raise refusal_from(Refusal, engine, what, code, Cause.read(engine.why))
        self._buffer.release()
        self._buffer, self.cqe = buffer, depth

    def discard_stale(self, qp_num: int) -> None:
        """Drop the completions of a QP that was reset or destroyed. A live program does this for itself.

        :meta private:
        """
        if self.ref and not self.engine.shared:
            self._held[:] = [wc for wc in self._held if wc.qp_num != qp_num]
            lib.hca_cq_clean(self._actor, self.ref)

    def _destroy(self) -> None:
        self._watcher = None
        lib.hca_cq_destroy(self._actor, self._hand_over())
        self._buffer.release()

    def abandon(self) -> None:
        super().abandon()
        self.arrived.notify_all()


def finish_audit(cq: CompletionQueue) -> int:
    """Report a thread that still sleeps on it. Returns how many events were taken, if none was acknowledged."""
    return int(lib.hca_cq_audit_destroy(cq.engine.actor, cq.ref))
