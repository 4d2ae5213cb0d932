"""Linux 2.6.22 with mthca: a Lustre server that hovers at its watermark cannot accept connections."""

import dataclasses
import random

from .. import Fabric, Refusal
from ..host.pages import Consumer, Reclaim
from ..ulp import o2ib
from .incident import Incident, Knob, Outcome, kernel_logs
from .memory_states import HOVERING

_SWING = 80  # pages either way
_RECONNECT_SECONDS = 50


def _compete(fabric: Fabric, load: Consumer, headroom: int, chance: random.Random) -> None:
    """The server's other work: it takes memory down to the watermark, and lets some go."""
    while True:
        load.snatch()
        load.shrink(max(headroom + chance.randint(-_SWING, _SWING), 0))
        fabric.sleep(_RECONNECT_SECONDS / 4)


def _mount(client: o2ib.Network, server: o2ib.Network, attempts: int, story: list[str]) -> None:
    fabric = client.fabric
    for attempt in range(1, attempts + 1):
        fabric.sleep(_RECONNECT_SECONDS)
        try:
            client.send(b"connect", server.address)
        except Refusal:
            _, cause = server.refusals[-1]
            story.append(f"At {fabric.now:.0f} s the server could not {cause.what}: {cause.why}.")
        else:
            server.receive()
            story.append(f"At {fabric.now:.0f} s, on attempt {attempt}, the client connected and its message arrived.")
            return
    story.append(f"The client is still not connected after {attempts} attempts.")


def _scenario(
    headroom: int, reclaim_gains: bool, concurrent_sends: int, noretry: bool, attempts: int, seed: int
) -> Outcome:
    story: list[str] = []
    with Fabric(seed=seed) as fabric:
        memory = dataclasses.replace(HOVERING, reclaim=Reclaim(futile_rounds=0 if reclaim_gains else 1))
        host = fabric.add_host("server", profile="mthca", memory=memory, dma_noretry="always" if noretry else "never")
        peer = fabric.add_host("client", profile="mthca")
        server, client = (o2ib.Network(one, concurrent_sends=concurrent_sends) for one in (host, peer))
        load = host.memory.add_consumer("ll_ost_io")
        load.grow(headroom + _SWING)
        fabric.spawn(_compete, fabric, load, headroom, random.Random(seed), daemon=True)
        _mount(client, server, attempts, story)
        if server.refusals:
            story.append("Each time the server freed what it had built and rejected the request. Nothing was killed.")
        return Outcome(kernel_logs(host, peer), bool(server.refusals), story)


LUSTRE_QP_ENOMEM = Incident(
    name="lustre-qp-enomem",
    summary="A Lustre server near its watermark cannot get single pages for a CQ or a QP, and rejects its client",
    knobs={
        "headroom": Knob(80, f"pages above the watermark, give or take {_SWING}", (0, 10_000)),
        "reclaim_gains": Knob(False, "whether the first round of reclaim gains any pages"),
        "concurrent_sends": Knob(8, "messages in flight on a connection, which sizes its queues", (1, 16)),
        "noretry": Knob(True, "whether dma_alloc_coherent adds __GFP_NORETRY"),
        "attempts": Knob(10, "how often the client tries to connect", (1, 100)),
        "seed": Knob(183, "for the swings of the server's free memory", (0, 2**64 - 1)),
    },
    fixes={"noretry": False},
    scenario=_scenario,
    established=(
        "Three single pages were refused in mthca_buf_alloc during passive connects: for a QP, a CQ and a QP.",
        "Free memory was within 55 pages of the threshold. Swap was untouched, and no OOM kill was logged.",
    ),
    inferred=(
        "Rings are built page by page, and __GFP_NORETRY lets one fruitless round of reclaim fail a whole ring.",
        "Whether the CQ or the QP fails depends only on where the headroom ends.",
        "Other work kept the server at its watermark, and one round of reclaim gained nothing. "
        "The report does not show what held the memory.",
    ),
)
