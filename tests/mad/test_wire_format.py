"""Wireshark, which knows nothing of our layouts, must read the values that the two ends used."""

import subprocess

from management import PORT, established

import hca_emu as hca
from hca_emu import sa


def test_tshark_reads_a_connection_and_a_join(tmp_path):
    capture = tmp_path / "mads.pcap"
    with hca.Fabric(pcap=capture) as fabric:
        a, b = fabric.add_host(), fabric.add_host()
        client, server = established(a, b)
        group = a.sa.join(sa.MCMemberRecord(mgid=sa.broadcast_mgid())).wait()
        client.disconnect()
        server.expect(hca.rdmacm.CMEventType.DISCONNECTED)
        expected = {
            "pathrecord.dlid": b.port.lid,
            "pathrecord.mtu": hca.MTU.MTU_4096,
            "cm.req.serviceid.dport": PORT,
            "cm.req.localqpn": client.qp.qp_num,
            "cm.req.startpsn": client.qp.query().rq_psn,
            "cm.req.prim_remotelid": b.port.lid,
            "cm.req.ip_cm.sport": client.local.port,
            "cm.rep.localqpn": server.qp.qp_num,
            "cm.rep.localcaguid": b.device.guid,
            "cm.rtu.remotecommid": server.exchange.local_id,
            "cm.dreq.localcommid": client.exchange.local_id,
            "mcmemberrecord.q_key": 0x0B1B,
            "mcmemberrecord.mlid": group.mlid,
        }
    command = ["tshark", "-r", capture, "-Tfields", *(f"-einfiniband.{name}" for name in expected)]
    rows = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    last = {name: int(cell, 0) for row in rows for name, cell in zip(expected, row.split("\t"), strict=True) if cell}
    assert last == expected
