"""usage: pair.py PROGRAM [OPTION]...

Runs inside `hca-emu run`: PROGRAM as a server on node0 and, once that listens, as a client on node1.
"""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

PAIR = (sys.executable, "-S", __file__)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _listening(port):
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()]
    return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)


def await_listening(server, port):
    while not _listening(port):
        if server.poll() is not None:
            sys.exit("the server ended before it listened")
        time.sleep(0.005)


if __name__ == "__main__":
    port = free_port()
    command = [*sys.argv[1:], "-p", str(port)]
    server = subprocess.Popen(command, stdout=sys.stderr)
    await_listening(server, port)
    subprocess.run([*command, "127.0.0.1"], env=os.environ | {"HCA_EMU_HOST": "node1"}, check=True)
    sys.exit(server.wait())
