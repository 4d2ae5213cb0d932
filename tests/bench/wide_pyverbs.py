"""usage: wide_pyverbs.py WORK SIZE

Work for the wide table that runs both in virtual time and as a program under `hca-emu run`.
"""

import ctypes
import mmap
import sys

from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.enums import IBV_ACCESS_LOCAL_WRITE, IBV_QPT_RC
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPInitAttr


def queue_pairs(count):
    with Context(name="hca0") as context:
        pd, cq = PD(context), CQ(context, 1)
        for qp in [QP(pd, QPInitAttr(IBV_QPT_RC, scq=cq, rcq=cq)) for _ in range(count)]:
            qp.close()


def regions_and_cqs(count):
    with Context(name="hca0") as context:
        pd = PD(context)
        for cq, mr in [(CQ(context, 1), MR(pd, 64, IBV_ACCESS_LOCAL_WRITE)) for _ in range(count)]:
            mr.close()
            cq.close()


def registrations(kibibytes):
    memory = mmap.mmap(-1, kibibytes << 10, mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    with Context(name="hca0") as context:
        pd = PD(context)
        for _ in range(10):
            MR(pd, len(memory), IBV_ACCESS_LOCAL_WRITE, address=address).close()


if __name__ == "__main__":
    globals()[sys.argv[1]](int(sys.argv[2]))
