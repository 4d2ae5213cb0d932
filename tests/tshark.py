import subprocess


def tshark(path, *fields, only="frame"):
    """Its RPC-over-RDMA dissector takes any short SEND for its own, and then finds it malformed."""
    options = ["--disable-protocol", "rpcordma", "-o", "ip.check_checksum:TRUE", "-T", "fields", "-Y", only]
    options += ["-o", "udp.ignore_ipv6_zero_checksum:TRUE"]  # as RoCE v2 has it
    columns = [word for field in (*fields, "_ws.malformed", "_ws.expert.severity") for word in ("-e", field)]
    output = subprocess.run(["tshark", "-nr", path, *options, *columns], capture_output=True, text=True, check=True)
    rows = [line.split("\t") for line in output.stdout.splitlines()]
    assert [row for row in rows if any(row[-2:])] == []
    return [
        tuple(int(cell, 0) if cell.removeprefix("0x").isalnum() and cell[0].isdigit() else cell for cell in row[:-2])
        for row in rows
    ]
