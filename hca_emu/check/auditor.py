"""What the verbs and the engine tell the audits. Fabric.auditor is one of these."""

import functools
import itertools
from collections import Counter
from typing import Any

from .._engine import SUPERVISOR_SPACE, Cause, Engine
from .._engine.enums import FindingKind, QPState, WCStatus
from ..errors import word
from ..errors.causes import counted
from ..trace.callers import Site, callsite_of
from ..trace.callsites import is_test_runners
from ..verbs import BaseQP, CompletionQueue, Context, Keyed, QueuePair, Resource, SharedReceiveQueue
from ..verbs.cq import finish_audit
from ..verbs.qp import find_key_use
from .paths import PathAudit
from .report import Findings

_QUEUES_SEARCHED = 16  # for a key that is being deregistered, unless strict


class Auditor:
    """Watches a fabric's verbs and the engine's reports for misuse, and adds that to its findings."""

    def __init__(self, engine: Engine, findings: Findings) -> None:
        self.findings = findings
        self.paths = PathAudit(findings)
        self.events_owed: Counter[Resource] = Counter()  # async events that programs have not acknowledged
        self.awaits_own_acks: Resource | None = None  # a program is destroying it, and will report if that blocks
        self._engine = engine
        self._sites: dict[Resource, Site] = {}  # where each queue was created
        self._queues: dict[tuple[int, int], dict[QueuePair | SharedReceiveQueue, None]] = {}  # by device and PD

    def created(self, queue: QueuePair | SharedReceiveQueue | CompletionQueue) -> None:
        """Remember where a queue was created, for findings that have no better call site."""
        if queue.context.is_users:
            self._sites[queue] = self.findings.callers.here()
            if not isinstance(queue, CompletionQueue):
                self._queues.setdefault((queue.device.id, queue.pd.number), {})[queue] = None

    def closing(self, thing: Resource) -> None:
        """Forget an object that is being destroyed, and report events of it that were never acknowledged."""
        if isinstance(thing, BaseQP):
            self.paths.forget(thing)
        if thing not in self._sites:
            return
        self._check_acknowledgements(thing)
        del self._sites[thing]
        if isinstance(thing, QueuePair | SharedReceiveQueue):
            del self._queues[thing.device.id, thing.pd.number][thing]

    def conclude(self) -> None:
        """Check the queues that are still open as the fabric closes."""
        self.findings.flush()
        for queue in list(self._sites):
            self._check_acknowledgements(queue)
        self._sites.clear()

    def destroy_blocked(self, context: Context | None, program: str, events: int) -> None:
        text = f"a destroy in {program} is blocked by {counted('event', events)} that nothing has acknowledged"
        self.findings.add("events-unacknowledged", context, self.findings.callers.here(), text)

    def _check_acknowledgements(self, queue: Resource) -> None:
        """Completion events may be acknowledged in batches, so they count only if none ever was."""
        owed = self.events_owed.pop(queue, 0) + queue.unacknowledged
        if isinstance(queue, CompletionQueue):
            owed += finish_audit(queue) - queue.events_to_ack
        queue.context.scheduler.take_reports()
        if owed > 0 and queue is not self.awaits_own_acks and not self._was_killed(queue.context.process.space):
            text = f"{counted('event', owed)} of {queue} at {queue.device}, created here, never got acknowledged"
            self.findings.add("events-unacknowledged", queue.context, self._sites[queue], text)

    def _was_killed(self, space: int) -> bool:
        engine = self._engine
        is_gone = engine.shared and space != SUPERVISOR_SPACE and not self.findings.callers.requests
        return is_gone and not engine.has_exited(space)

    def deregistering(self, region: Keyed) -> None:
        """Report a region that a posted request still needs.

        If the device is not working on that request, the finding is provisional: see `destroying`.
        """
        queues = self._queues.get((region.device.id, region.pd.number))
        if not queues or region.closed or region.device.failed:
            return
        newest = itertools.islice(reversed(queues), None if self.findings.strict else _QUEUES_SEARCHED)
        in_use = (queue for queue in newest if isinstance(queue, QueuePair) or self._is_receiving(queue))
        if found := next(((queue, use) for queue in in_use if (use := find_key_use(queue, region.lkey))), None):
            queue, use = found
            request = f"{'send' if use.is_send else 'receive'}{self._numbered(use.wr_id)}"
            text = f"{region} at {region.device} was deregistered while the {request} on {queue} still needed it"
            site = self.findings.callers.here()
            if not self._engine.shared and (callsite := callsite_of(site)) and is_test_runners(callsite.file):
                site = self._sites[queue]
                text += ". Python freed it as the test returned; the queue was made here"
            report = functools.partial(self.findings.add, "buffer-deregistered", region.context, site, text)
            if use.is_unfinished:
                report()
            else:
                self.findings.provisional.setdefault((queue, use.is_send), report)

    def destroying(self, queue: Resource) -> None:
        """Withdraw a queue's provisional findings if it turns out to be in teardown.

        Code may deregister its memory first and destroy the queue next. That is harmless as long as no message arrives
        for the memory in between, and no send from it is polled.
        """
        provisional = self.findings.provisional
        if not provisional or queue.closed:
            return
        status = queue.status_struct() if isinstance(queue, QueuePair) else None
        if not status or status.first_error.status != WCStatus.LOC_PROT_ERR:
            provisional.pop((queue, False), None)
        if status and status.sends_queued:
            provisional.pop((queue, True), None)

    def _is_receiving(self, srq: SharedReceiveQueue) -> bool:
        """An SRQ cannot be flushed, and is harmless once nothing can take from it."""
        newest = itertools.islice(reversed(srq.users), _QUEUES_SEARCHED)
        return any(isinstance(qp, BaseQP) and QPState.RESET < qp.state < QPState.ERR for qp in newest)

    def _numbered(self, wr_id: int) -> str:
        return "" if self.findings.callers.may_be_address(wr_id) else f" with wr_id {wr_id}"

    def take_report(self, report: Any, queue: object) -> None:
        """Word misuse that the engine has seen on the data path."""
        if not isinstance(queue, Resource) or queue not in self._sites:
            return
        cause, add = Cause.read(report.cause), self.findings.add
        site = self.findings.callers.site(report.object)
        site = site or (isinstance(queue, BaseQP) and self.paths.site_of(queue)) or self._sites[queue]
        where, send = f"{queue} at {queue.device}", f"the send{self._numbered(report.wr_id)}"
        if report.code == FindingKind.BUFFER_CHANGED:
            moment = "the device had read it" if cause.a else "its completion was polled"
            add("buffer-changed", queue.context, site, f"the buffer of {send} on {where} changed before {moment}")
        elif report.code == FindingKind.SENT_EARLY:
            text = f"{send} on {where} was dropped, because {word(self._engine, cause)[0]}"
            add("send-before-rtr", queue.context, site, text)
        elif report.code == FindingKind.LID_UNKNOWN:
            self.paths.sent_to_unknown_lid(queue, cause.a, cause.b, site)
        elif report.code == FindingKind.POLLED_LATE:
            text = (
                f"the receive{self._numbered(report.wr_id)} on {where} was polled after its region was deregistered, "
                f"so the {counted('byte', cause.a)} that came in its CQE never reached the buffer"
            )
            add("buffer-deregistered", queue.context, site, text)
        elif report.code == FindingKind.STALE_REGION:
            text = (
                f"{where} {'wrote to' if cause.d else 'read'} MR {cause.a:#x} after its memory was freed or unmapped"
                "{}. The region still has the pages that were there when it was registered{}"
            )
            add("region-unmapped", queue.context, site, text, *map(self.findings.callers.site, (cause.c, cause.b)))
        elif report.code == FindingKind.CQ_TOO_SMALL and isinstance(queue, CompletionQueue):
            posted = f"{counted('receive', cause.a)} and {counted('signalled send', cause.b)}"
            text = f"{where}, created here, holds {counted('completion', queue.cqe)}, and had {posted} posted at once"
            add("cq-too-small", queue.context, site, text)
        elif report.code == FindingKind.ASLEEP:
            held = counted("completion", cause.a)
            text = f"a wait for an event began while {where} held {held} from before it was armed"
            add("asleep-on-cq", queue.context, site, text)
        else:
            raise AssertionError(f"no wording for finding {report.code} on {queue}")
