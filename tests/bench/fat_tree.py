"""OpenSM and ibnetdiscover on a 648-host fat tree, here and on ibsim. Neither fabric's own start is counted."""

import functools
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from subprocess import PIPE, STDOUT

RUN = [Path(sys.executable).with_name("hca-emu"), "run", "--topology", "fat-tree", "--hosts", "648"]
RUN += ["--sm", "none", "--"]
OPENSM = [str(Path(sys.executable).with_name("opensm")), "-o", "-f", "log"]
IBNETDISCOVER = ["/usr/sbin/ibnetdiscover"]


def milliseconds(prefix, command, **environment):
    """This file, run inside the fabric, holds the stopwatch."""
    with tempfile.TemporaryDirectory() as directory:
        environment |= os.environ | {"OSM_CACHE_DIR": directory, "OSM_TMP_DIR": directory}
        argv = [*prefix, sys.executable, "-S", Path(__file__).resolve(), *command]
        figure = float(subprocess.check_output(argv, cwd=directory, env=environment, timeout=300))
        done = Path(directory, "log").read_text().count("SUBNET UP") == 1 if OPENSM[0] in command else None
        assert done or Path(directory, "output").read_text().count("\nCa\t") == 648
        return figure


def ours(command):
    return milliseconds(RUN, command)


@functools.cache
def description():
    return subprocess.check_output([*RUN, *IBNETDISCOVER], text=True)


def on_ibsim(command):
    """The same fabric, with no LIDs yet, from the same host."""
    host = re.search(r"Initiated from node (\w+)", description())[1]
    settings = {"IBSIM_SOCKNAME": f"hca-emu-bench-{os.getpid()}", "SIM_HOST": f"H-{host}"}
    with tempfile.NamedTemporaryFile("w") as topology:
        print(description(), file=topology, flush=True)
        argv = ["stdbuf", "-oL", "ibsim", "-s", "-n", topology.name]
        with subprocess.Popen(argv, env=os.environ | settings, stdout=PIPE, stderr=STDOUT, text=True) as ibsim:
            try:
                assert any("simulator ready" in line for line in ibsim.stdout)
                return milliseconds([], ["ibsim-run", *command], **settings)
            finally:
                ibsim.kill()


if __name__ == "__main__":
    with open("output", "w") as output:
        start = time.perf_counter()
        subprocess.run(sys.argv[1:], stdout=output, stderr=output, check=True)
        print((time.perf_counter() - start) * 1e3)
