#!/bin/sh
# One echo between a server on node0 and a client on node1. The run ends the server if it is still there.
hca_emu=${1:-hca-emu}

./server &
server=$!
"$hca_emu" ctl wait listener 7471 --while $server &&
    HCA_EMU_HOST=node1 ./client 127.0.10.1 &&
    wait $server
