"""Linux 3.2 with mlx4 and SCST: after 63 days, an SRP target can take no more logins."""

import itertools
from collections import Counter
from collections.abc import Iterator

from .. import Fabric, Host, Refusal
from ..host.pages import MemoryState, PageAllocationError
from ..ulp import srp
from .incident import Incident, Knob, Outcome, kernel_logs
from .memory_states import FRAGMENTED

_UPTIME = 5_416_523
_REPORTED_MIN_FREE = 67584
_IO_SECONDS = 0.0002  # before and after the new login


def _keep_busy(initiator: srp.Initiator, block: int, done: Counter[int]) -> None:
    for turn in itertools.count():
        data = (block << 32 | turn).to_bytes(srp.BLOCK_SIZE)
        initiator.write(block, data)
        done[block] += initiator.read(block) == data
        initiator.fabric.sleep(_IO_SECONDS / 2)


def _explain(refusal: Refusal, host: Host) -> Iterator[str]:
    yield f"The target could not {refusal.what}: {refusal.why}."
    if isinstance(refusal, PageAllocationError):
        blocks = sum(sum(zone.free_blocks[refusal.order :]) for zone in host.memory.state.zones)
        verdicts = "; ".join(f"{verdict.zone}: {verdict.reason}" for verdict in refusal.zones)
        yield f"{blocks} blocks of that size or more are free. The watermarks kept them: {verdicts}."


def _try_login(host: Host, target: srp.Target, story: list[str]) -> bool:
    initiator = srp.Initiator(host, target.address)
    try:
        initiator.login()
    except srp.LoginRejected as rejection:
        assert target.last_refusal is not None
        story += _explain(target.last_refusal, target.host)
        story.append(f"It gave back what it had built, and the initiator got reason {rejection.reason:#x}.")
        return False
    initiator.read(0)
    story.append("The new initiator logged in and read the disk.")
    return True


def _scenario(srpt_sq_size: int, logins: int, vmalloc: bool, compact: bool, min_free_kbytes: int) -> Outcome:
    with Fabric() as fabric:
        at_boot = MemoryState.fresh(16 << 30, kernel=FRAGMENTED.kernel)
        host = fabric.add_host("target", profile="mlx4", memory=at_boot, wrid_vmalloc="always" if vmalloc else "never")
        regulars, newcomer = (fabric.add_host(name, profile="mlx4") for name in ("initiators", "newcomer"))
        target = srp.Target(host, sq_size=srpt_sq_size)
        initiators = [srp.Initiator(regulars, target.address) for _ in range(logins)]
        for initiator in initiators:
            initiator.login()
        story = [f"{logins} initiators logged in after boot. 63 days later, the target has the report's free lists."]

        fabric.sleep(_UPTIME)
        same = min_free_kbytes == _REPORTED_MIN_FREE
        host.set_memory(FRAGMENTED if same else FRAGMENTED.with_min_free_kbytes(min_free_kbytes))
        if compact:
            host.memory.compact()
        done: Counter[int] = Counter()
        for block, initiator in enumerate(initiators):
            fabric.spawn(_keep_busy, initiator, block, done, daemon=True)
        fabric.sleep(_IO_SECONDS)
        logged_in = _try_login(newcomer, target, story)
        done.clear()
        fabric.sleep(_IO_SECONDS)
        story.append(f"{len(+done)} of the {logins} earlier channels went on writing and reading back their blocks.")
        return Outcome(kernel_logs(host, newcomer), not logged_in, story)


SRP_ORDER4_QP = Incident(
    name="srp-order4-qp",
    summary="An SRP target with 14 GB of page cache cannot get 64 KiB for a QP, and rejects the login",
    knobs={
        "srpt_sq_size": Knob(4096, "send queue depth of each channel", (16, 16000)),
        "logins": Knob(8, "initiators that logged in before memory became fragmented", (0, 256)),
        "vmalloc": Knob(False, "whether mlx4 falls back to vmalloc for its arrays of work request ids"),
        "compact": Knob(False, "whether the administrator compacts memory first"),
        "min_free_kbytes": Knob(_REPORTED_MIN_FREE, "watermarks to lay over the same free lists", (128, 262144)),
    },
    fixes={"vmalloc": True},
    scenario=_scenario,
    established=(
        "A login led to an order-4 kmalloc in mlx4's create_qp_common, which failed, and was rejected with 0x10001.",
        "The host had been up for 63 days, 14 of its 16 GB were cache, and 20 blocks of order 4 or more were free.",
    ),
    inferred=(
        "4096 send slots and 5 spare ones round up to 8192, whose work request ids take 64 KiB in one piece.",
        "The watermark of each order refused the request, not a lack of blocks.",
        "Its one round of reclaim gained nothing. The dump cannot tell why.",
    ),
)
