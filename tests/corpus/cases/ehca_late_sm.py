"""The eHCA race: ib_mad opens the port once, and the driver waits only so long for the SM to activate it."""

import contextlib

import hca_emu as hca

FABRIC = {"sm": False}


def load_ib_mad(host):
    with contextlib.suppress(hca.Refusal):  # A module's init only logs it.
        host.mad.open()


def ifconfig_up(host):
    with host.open() as ctx:
        qp = ctx.alloc_pd().create_qp(hca.QPType.UD, send_cq=ctx.create_cq(256))
        qp.modify(state=hca.QPState.INIT, port_num=1, pkey_index=0, qkey=0)


def run(fabric, fixed):
    host = fabric.add_host("a", profile="ehca", nr_ports=-1 if fixed else 2)
    fabric.sm.start(after=hca.Between(0, 60))
    loading = fabric.spawn(load_ib_mad, host)
    host.port.wait_active()
    loading.join()
    ifconfig_up(host)
