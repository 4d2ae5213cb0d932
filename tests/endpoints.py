"""Fixtures for tests of the Python API."""

import pytest

import hca_emu as hca

EVERYTHING = hca.Access.ALL | hca.Access.MW_BIND


class OpenHost:
    def __init__(self, host):
        self.host, self.fabric = host, host.fabric
        self.ctx = host.open()
        self.pd = self.ctx.alloc_pd()
        self.channel = self.ctx.create_comp_channel()

    def events(self):
        return [(event.type, event.element) for event in self.ctx.take_async_events()]


class End(OpenHost):
    """A new host with one of everything."""

    def __init__(self, fabric, name, qp_type=hca.QPType.RC, profile="generic", qp=None, **settings):
        super().__init__(fabric.add_host(name, profile=profile, **settings))
        self.cq = self.ctx.create_cq(64, channel=self.channel)
        self.mr = self.pd.reg_mr(8192, EVERYTHING)
        self.buffer = self.mr.buffer
        self.qp = self.pd.create_qp(qp_type, send_cq=self.cq, **(qp or {}))

    def statuses(self, n=1):
        return [wc.status for wc in self.cq.wait(n)]


def connected(fabric, qp_type=hca.QPType.RC, profile="generic", **overrides):
    a, b = End(fabric, "a", qp_type, profile), End(fabric, "b", qp_type, profile)
    fabric.connect(a.qp, b.qp, **overrides)
    return a, b


@pytest.fixture
def pair(fabric):
    return connected(fabric)


@pytest.fixture
def end(fabric):
    return End(fabric, "solo")
