"""A resolver gives up on a path query without cancelling it, and takes its late answer for that of the next."""

import hca_emu as hca


class Resolver:
    def __init__(self, fabric, host, fixed):
        self.fabric, self.host, self.fixed = fabric, host, fixed
        self.answers = fabric.queue("answers")

    def resolve(self, gid):
        record = hca.sa.PathRecord(sgid=self.host.port.gid, dgid=gid, num_paths=1)
        query = self.host.sa.query(hca.mad.Method.GET, record, timeout=30, on_done=self.answers.put)
        try:
            return self.answers.get(timeout=1).records[0].dlid
        except hca.Timeout:
            if self.fixed:
                query.cancel()
            return None


def run(fabric, fixed):
    host, *peers = (fabric.add_host(name) for name in "abc")
    fabric.sa.slow(hca.Between(0, 2))
    resolver = Resolver(fabric, host, fixed)
    for peer in peers:
        assert resolver.resolve(peer.port.gid) in (peer.port.lid, None)
