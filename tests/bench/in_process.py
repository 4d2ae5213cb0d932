"""Figures from pyverbs in virtual time."""

import sys
import timeit
from pathlib import Path

import hca_emu as hca

hca.load_shim()
sys.path.append(str(Path(__file__).parent.parent))

from pyverbs.enums import IBV_WR_RDMA_WRITE  # noqa: E402
from pyverbs_endpoint import connected_pair  # noqa: E402

MESSAGES = 20_000
MIB = 1 << 20


def two_tasks():
    def play(end, serves):
        end.post_recv()
        for _ in range(MESSAGES // 2):
            if serves:
                end.post(8)
            end.wait()
            end.post_recv()
            if not serves:
                end.post(8)
            end.wait()

    with hca.Fabric() as fabric:
        for serves, end in enumerate(connected_pair(fabric)):
            end.host.spawn(play, end, serves)
        return MESSAGES / timeit.timeit(fabric.run, number=1) / 1e3


def write():
    def once():
        end.post(MIB, IBV_WR_RDMA_WRITE)
        end.wait()

    with hca.Fabric() as fabric:
        end, _peer = connected_pair(fabric, size=MIB)
        return 1000 / end.host.run(lambda: timeit.timeit(once, number=1000))
