"""Which LIDs belong to which port."""

from .._engine import FIRST_MULTICAST_LID
from ..device import Port

UNICAST_LIDS = FIRST_MULTICAST_LID - 1
MAX_LMC = 7


def lid_block(lid: int, lmc: int) -> range:
    return range(lid, lid + (1 << lmc))


class LidTable:
    """A port keeps its LIDs while it is down and across restarts, as with OpenSM's guid2lid file."""

    def __init__(self) -> None:
        self.of: dict[Port, tuple[int, int]] = {}  # the base LID and the LMC
        self.owners: dict[int, Port] = {}
        self.released: list[tuple[int, int]] = []  # those that switches may still have routes to
        self._next = 1

    @property
    def extra(self) -> int:
        """How many are taken besides one for each port."""
        return len(self.owners) - len(self.of)

    def conflict(self, port: Port, lid: int, lmc: int) -> str:
        """Why the port cannot have these LIDs, if it cannot."""
        if not (0 <= lmc <= MAX_LMC and 1 <= lid <= UNICAST_LIDS):
            return f"a unicast LID is between 1 and {UNICAST_LIDS}, and an LMC between 0 and {MAX_LMC}"
        if lid % (1 << lmc):
            return f"with an LMC of {lmc}, the LID must be a multiple of {1 << lmc}"
        for one in lid_block(lid, lmc):
            if self.owners.get(one, port) is not port:
                return f"LID {one} belongs to {self.owners[one]}"
        return ""

    def give(self, port: Port, lid: int, lmc: int) -> None:
        if old := self.of.get(port):
            self.released.append(old)
            for one in lid_block(*old):
                del self.owners[one]
        self.of[port] = lid, lmc
        for one in lid_block(lid, lmc):
            self.owners[one] = port

    def offer(self, port: Port, lid: int, lmc: int) -> None:
        """Let a port have the LIDs that it had elsewhere, if they are free."""
        if lid and not self.conflict(port, lid, lmc):
            self.give(port, lid, lmc)

    def renew(self, port: Port) -> None:
        """Give it the next free LIDs. One that was just released thus stays unused for long."""
        lmc = self.of[port][1] if port in self.of else 0
        size = 1 << lmc
        for _ in range(UNICAST_LIDS // size + 1):
            lid = self._next + -self._next % size
            lid = lid if lid <= UNICAST_LIDS else size
            self._next = lid + size
            if self.owners.keys().isdisjoint(lid_block(lid, lmc)):
                self.give(port, lid, lmc)
                return
