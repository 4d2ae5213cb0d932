"""A race forced by hand: the SA's answer to a path query is overtaken by a change of the peer's LID."""

import hca_emu as hca
from hca_emu.ulp import ipoib

with hca.Fabric() as fabric:
    a, b = fabric.add_host("a"), fabric.add_host("b")
    with ipoib.Interface(a, "10.0.0.1") as near, ipoib.Interface(b, "10.0.0.2") as far:
        for interface in (near, far):
            interface.up()
            interface.wait_carrier()
        sender, receiver = near.udp(), far.udp(7)

        answers = fabric.faults.hold(mad="sa.PathRecord", dst=a)
        for number in range(5):
            sender.sendto(bytes([number]), (far.ip, 7))
        answers.wait()
        print(f"while the answer is held, 3 datagrams wait for it and {near.stats.tx_dropped} dropped")

        fabric.sm.set_lid(b, 99)
        fabric.sleep(0.01)
        answers.release()
        fabric.sleep(1)
        print(f"b now has LID {b.port.lid}, and received {[receiver.recvfrom() for _ in range(receiver.pending)]}")

        try:
            near.ping(far.ip, timeout=5)
        except hca.Timeout as error:
            print(error)
        near.ping(far.ip, timeout=60)
        print(f"once ARP has asked again, a ping is answered at {fabric.now:.0f} s")
