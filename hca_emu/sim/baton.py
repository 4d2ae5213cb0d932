"""Stacks that are threads, for tasks that call C libraries.

Greenlets share one C stack, so a parked greenlet's stack buffers are not where a device would look for them. Threads
keep theirs in place. They still take turns: only the one that holds the baton runs. The baton's owner is the thread of
the main flow and the greenlets, which keeps watch while it waits.
"""

import queue
import threading
from collections.abc import Callable

from .._engine import Engine
from .stack import Stack

LOOK_SECONDS = 0.05


class Baton:
    """The owner calls `look` now and then while it waits, and `interrupted` with what a signal handler raised."""

    def __init__(self, engine: Engine, look: Callable[[], None], interrupted: Callable[[BaseException], None]) -> None:
        self.engine = engine
        self.owner = threading.get_ident()
        self.holder: ThreadStack | None = None  # None for the owner
        self._look, self._interrupted = look, interrupted
        self._heir: Stack | None = None
        self._ended: ThreadStack | None = None
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()

    def is_held_here(self) -> bool:
        holder = self.holder or self._ended
        return threading.get_ident() == (self.owner if holder is None else holder.thread.ident)

    def hand_to(self, stack: Stack | None) -> None:
        """None stands for the main flow's stack."""
        if isinstance(stack, ThreadStack):
            self.holder = stack
            stack.bell.put(None)
        else:
            self._heir, self.holder = stack, None
            self._bell.put(None)

    def give_up(self, ending: "ThreadStack") -> None:
        self._ended = ending
        self.hand_to(None)

    def lend(self, stack: "ThreadStack") -> Stack | None:
        """Wait, as the owner, until a greenlet's turn has come. Returns its stack."""
        self.hand_to(stack)
        while self.holder is not None or self._ended is not None:
            try:
                self._wait()
            except BaseException as error:
                self._interrupted(error)
        self.engine.claim()
        return self._heir

    def _wait(self) -> None:
        if self.holder is None and self._ended is not None:
            self._ended.thread.join()  # its thread-local data may hold verbs objects
            self._ended = None
            return
        try:
            self._bell.get(timeout=LOOK_SECONDS)
        except queue.Empty:
            self._look()


class ThreadStack(Stack):
    def __init__(self, baton: Baton, name: str) -> None:
        super().__init__()
        self.turns = 0
        self.bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._baton = baton
        self.thread = threading.Thread(target=self._run, name=name, daemon=True)
        self.thread.start()

    def _run(self) -> None:
        self.bell.get()
        if self.body is not None:
            self._baton.engine.claim()
            self.body()
            self.body = None  # free what it refers to while this thread still holds the baton
        if self._baton.holder is self:  # False if the owner has abandoned this thread as stuck
            self._baton.give_up(self)

    def discard(self) -> None:
        """End a thread that was given no body."""
        self.bell.put(None)

    def switch_to(self, other: Stack, main: Stack) -> None:
        self._baton.hand_to(other)
        self.bell.get()
        self._baton.engine.claim()
        self.turns += 1

    def enter(self, main: Stack) -> Stack:
        heir = self._baton.lend(self) or main
        return heir.enter(main)
