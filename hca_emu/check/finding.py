"""The one type for whatever a run did wrong: misuse, a crash, a sanitizer's report, a hang or a leak."""

from typing import NamedTuple

from ..trace.callsites import CallSite

# The names of misuse, each with its fix.
NAMES = {
    "buffer-changed": "leave a buffer alone until its completion, or a later one, has been polled; or send it inline",
    "buffer-deregistered": "poll the completion first, or destroy the QP or move it to ERR",
    "send-before-rtr": "send only once the peer has said that its QP is in RTR",
    "lid-unassigned": "wait for the port to be ACTIVE, and read its LID then",
    "lid-stale": "after LID_CHANGE, read the LID again, tell the peers, and renew address handles and connections",
    "mtu-mismatch": "give both QPs the lower of the two ports' active_mtu",
    "psn-mismatch": "exchange PSNs, and make each rq_psn equal the other end's sq_psn",
    "read-depth-mismatch": "make each max_rd_atomic no more than the other end's max_dest_rd_atomic",
    "cq-too-small": "make a CQ as large as all the queues that complete on it",
    "asleep-on-cq": "after arming a CQ, poll it until it is empty, and only then wait",
    "events-unacknowledged": "acknowledge every event that you get, or destroying its object will block for ever",
    "region-unmapped": "register new memory anew, even at an old address; a cache must drop what is freed or unmapped",
    "no-device-opened": "check that the program was built with RDMA, chooses it, and links libibverbs dynamically",
}


class Finding(NamedTuple):
    """One mistake, however often it showed.

    Attributes:
        name: A misuse such as "buffer-changed", or else "crash", "sanitizer", "hang" or "leak".
        text: What happened.
        identity: The same in every run that shows the same mistake, so that it is reported once.
        place: The line of the misuse, or that created what was leaked. In a function's sweep it is the line of the
            call that was failed. None if it is not known, or if `text` has a program's stack instead.
        host: Where the misuse happened.
        time: When the misuse was first seen, in seconds since the fabric began.
        times: How often the misuse was seen, or how many objects were leaked.
        fault: The fault with which a sweep brought it about, for `sweep(only=...)`. None if no call was failed.
    """

    name: str
    text: str
    identity: str = ""
    place: CallSite | None = None
    host: str = ""
    time: float = 0
    times: int = 1
    fault: str | None = None

    @property
    def kind(self) -> str:
        """One of "misuse", "crash", "sanitizer", "hang" and "leak"."""
        return "misuse" if self.name in NAMES else self.name

    def __str__(self) -> str:
        if self.kind != "misuse":
            return f"{self.name}: {self.text}"
        lines = [f"{self.name}: {self.text}" + (f" (seen {self.times} times)." if self.times > 1 else ".")]
        if self.place is not None:
            lines.append(f"At: {self.place}" + (f": {self.place.source}" if self.place.source else ""))
        return "\n  ".join([*lines, f"Fix: {NAMES[self.name]}."])
