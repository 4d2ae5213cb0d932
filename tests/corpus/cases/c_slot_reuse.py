"""In C: a sender stops waiting for a completion after a few polls, and reuses the buffer of a send still queued."""

from pathlib import Path

import c_library

SOURCE = Path(__file__).with_suffix(".c")


def run(fabric, fixed):
    library = c_library.load(SOURCE)
    hosts = fabric.add_host("client"), fabric.add_host("server")
    for side, host in enumerate(hosts):
        host.run(library.open_side, side)
    try:
        library.connect_sides()
        server = hosts[1].spawn(library.serve)
        assert hosts[0].run(library.stream, fixed) == 0
        assert server.join() == 0, "the server got a record twice"
    finally:
        library.close_sides()
