"""usage: pinned_pair.py SERVER_PORT_OPTION CLIENT_PORT_OPTION PROGRAM [OPTION]...

Run PROGRAM as a server on one CPU and, once that listens, as its client on another. Only the client's output is kept.
"""

import os
import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from live.pair import await_listening, free_port

server_option, client_option, *command = sys.argv[1:]
server_cpu, client_cpu = sorted(os.sched_getaffinity(0))[:2]
port = free_port()
server = subprocess.Popen(
    ["taskset", "-c", str(server_cpu), *command, server_option, str(port)], stdout=subprocess.DEVNULL
)
try:
    await_listening(server, port)
    client = ["taskset", "-c", str(client_cpu), *command, client_option, str(port), "127.0.0.1"]
    subprocess.run(client, env=os.environ | {"HCA_EMU_HOST": "node1"}, check=True)
    server.wait(10)
finally:
    server.kill()
