"""Linux 2.6.22 with mthca: a Lustre server that hovers at its watermark cannot accept connections."""

import contextlib
import dataclasses
import random
from collections import defaultdict
from collections.abc import Iterator

from .. import Fabric, Refusal
from ..errors.causes import counted, listed
from ..host.pages import Consumer, PageAllocationError, Reclaim
from ..ulp import o2ib
from .incident import Incident, Knob, Outcome, kernel_logs
from .memory_states import HOVERING

_SWING = 48  # pages either way
_RECONNECT_SECONDS = 50


def _compete(fabric: Fabric, load: Consumer, headroom: int, chance: random.Random) -> None:
    """The server's other work: it takes memory down to the watermark, and lets some go."""
    while True:
        spare = max(headroom + chance.randint(-_SWING, _SWING), 0)
        load.snatch()
        load.grow(max(spare - load.pages, 0))
        load.snatch()
        load.shrink(spare)
        fabric.sleep(_RECONNECT_SECONDS / 4)


def _mount(client: o2ib.Network, server: o2ib.Network, attempts: int) -> str:
    for attempt in range(1, attempts + 1):
        client.fabric.sleep(_RECONNECT_SECONDS)
        with contextlib.suppress(Refusal):
            client.send(b"connect", server.address)
            server.receive()
            return f"{client.host} connected on attempt {attempt}"
    return f"{client.host} is still not connected after {counted('attempt', attempts)}"


def _explain(refusals: list[tuple[float, Refusal]]) -> Iterator[str]:
    times: defaultdict[str, list[str]] = defaultdict(list)
    for when, cause in refusals:
        times[f"{cause.what}: {cause.why}"].append(f"{when:.0f}")
    for cause_text, moments in times.items():
        yield f"At {listed(moments)} s the server could not {cause_text}."
    if any(isinstance(cause, PageAllocationError) and cause.order for _, cause in refusals):
        yield "A mem-free card rounds that array up to order 4. Dropping __GFP_NORETRY from the rings cannot help it."
    if refusals:
        yield "Each time the server freed what it had built and rejected the request. Nothing was killed."


def _scenario(
    headroom: int,
    reclaim_gains: bool,
    concurrent_sends: int,
    noretry: bool,
    tavor: bool,
    clients: int,
    attempts: int,
    seed: int,
) -> Outcome:
    with Fabric(seed=seed) as fabric:
        profile = "mthca-tavor" if tavor else "mthca"
        memory = dataclasses.replace(HOVERING, reclaim=Reclaim(futile_rounds=0 if reclaim_gains else 1))
        host = fabric.add_host("server", profile=profile, memory=memory, dma_noretry="always" if noretry else "never")
        hosts = [host, *(fabric.add_host(f"client{number}", profile=profile) for number in range(clients))]
        server, *peers = (o2ib.Network(one, concurrent_sends=concurrent_sends) for one in hosts)
        load = host.memory.add_consumer("ll_ost_io")
        fabric.spawn(_compete, fabric, load, headroom, random.Random(seed), daemon=True)
        mounts = [_mount(peer, server, attempts) for peer in peers]
        return Outcome(kernel_logs(*hosts), bool(server.refusals), [*_explain(server.refusals), f"{listed(mounts)}."])


LUSTRE_QP_ENOMEM = Incident(
    name="lustre-qp-enomem",
    summary="A Lustre server near its watermark cannot get single pages for a CQ or a QP, and rejects its clients",
    knobs={
        "headroom": Knob(64, f"pages above the watermark, give or take {_SWING}", (0, 10_000)),
        "reclaim_gains": Knob(False, "whether the first round of reclaim gains any pages"),
        "concurrent_sends": Knob(8, "messages in flight on a connection, which sizes its queues", (1, 16)),
        "noretry": Knob(True, "whether dma_alloc_coherent adds __GFP_NORETRY"),
        "tavor": Knob(True, "whether the cards keep their tables on board; mem-free ones have larger QPs"),
        "clients": Knob(4, "how many mount, one after another", (1, 100)),
        "attempts": Knob(20, "how often each client tries to connect", (1, 100)),
        "seed": Knob(0, "for the swings of the server's free memory", (0, 2**64 - 1)),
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
        "The card was in Tavor mode. A mem-free one also needs an order-4 array, and the report has no such failure.",
        "Other work kept the server at its watermark, and one round of reclaim gained nothing. "
        "The report does not show what held the memory.",
    ),
)
