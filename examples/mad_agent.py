"""A management service of your own: declare an attribute, serve it on one host, and get it from another."""

import hca_emu as hca
from hca_emu import mad

VENDOR_CLASS = 0x09


class Temperature(mad.Record, mgmt_class=VENDOR_CLASS, attribute=0x10):
    sensor = mad.Bits(8)
    celsius = mad.Bits(16)


def serve(host):
    with host.mad.register(VENDOR_CLASS, [mad.Method.GET]) as agent:
        while True:
            request = agent.receive()
            agent.reply(request, request.record.replace(celsius=41 + request.record.sensor))


with hca.Fabric() as fabric:
    a, b = fabric.add_host("a"), fabric.add_host("b")
    server = fabric.spawn(serve, b)
    fabric.faults.drop(mad=Temperature, method="GetResp", nth=1)  # so the request is repeated
    print(a.mad.get(Temperature(sensor=2), b.port.lid), f"at {fabric.now:.1f} s")

    server.cancel()
    try:
        a.mad.get(Temperature, b.port.lid)
    except mad.MadError as error:
        print(error)
