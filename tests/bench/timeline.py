"""Time the making of timeline pages, and their loading, scrolling and stepping in Chromium."""

import sys
import tempfile
import time
from pathlib import Path

import hca_emu as hca

sys.path.insert(0, str(Path(__file__).parents[1]))
from browser import chromium

ROUNDS = 50
PRESS = "document.body.dispatchEvent(new KeyboardEvent('keydown', {key: %s, bubbles: true}))"
ACTIONS = {
    "scroll": "scroller.scrollTop = scroller.scrollHeight * (round * 0.618 % 1); scroller.onscroll()",
    "step": PRESS % "'k'",
    "fold or unfold all": PRESS % "'32'[round % 2]",
}


def traffic(events, hosts):
    """Each host writes to another, and one packet in a hundred is lost."""
    with hca.Fabric() as fabric:
        fabric.trace.start(keep=2 * events)
        fabric.add_topology(hca.Topology.fat_tree(hosts))
        pds = [host.open().alloc_pd() for host in fabric.hosts.values()]
        qps = [pd.create_qp(hca.QPType.RC, send_cq=pd.context.create_cq(16)) for pd in pds]
        flows = []
        for qp, peer in zip(qps[: hosts // 2], qps[hosts // 2 :], strict=True):
            fabric.connect(qp, peer)
            flows.append((qp, peer.pd.reg_mr(8, hca.Access.ALL).remote()))
        fabric.faults.drop(chance=0.01)
        for turn in range((events - len(fabric.trace.recorded())) // 7):
            qp, remote = flows[turn % len(flows)]
            qp.post_write(b"hello", remote)
            qp.send_cq.wait()
    return list(fabric.trace)


def page_seconds(driver):
    """CPU time of the page's main thread, which a busy machine disturbs less than the clock."""
    metrics = driver.execute_cdp_cmd("Performance.getMetrics", {})["metrics"]
    return next(metric["value"] for metric in metrics if metric["name"] == "ThreadTime")


def measure(page):
    with chromium() as browser:
        driver = browser.driver
        driver.execute_cdp_cmd("Performance.enable", {"timeDomain": "threadTicks"})
        browser.open(page)
        yield page_seconds(driver)
        for action in ACTIONS.values():
            before = page_seconds(driver)
            frame = f"{action}; await new Promise(requestAnimationFrame)"
            loop = f"for (let round = 0; round < {ROUNDS}; round++) {{{frame}}}"
            driver.execute_script(f"return (async () => {{{loop}}})()")
            yield (page_seconds(driver) - before) / ROUNDS


def main():
    print("| Events | Hosts | File |", " | ".join(["write", "load", *ACTIONS]), "|\n" + "|---" * 8 + "|")
    for count, hosts in ((10_000, 2), (100_000, 2), (100_000, 648)):
        events = traffic(count, hosts)
        with tempfile.NamedTemporaryFile(suffix=".html") as file:
            started = time.process_time()
            hca.write_timeline(events, file.name)
            figures = [time.process_time() - started, *measure(file.name)]
            cells = [f"{len(events):,}", str(hosts), f"{Path(file.name).stat().st_size / 1e6:.2f} MB"]
        print("|", " | ".join([*cells, *(f"{seconds * 1e3:,.0f} ms" for seconds in figures)]), "|", flush=True)


if __name__ == "__main__":
    main()
