"""The one table that words the engine's causes: why it happened, and what to do.

Fields are those of hca_cause, with `node` and `qp` already named. A format spec such as `state` is one of
causes.FORMATS, and `{b:yes|no}` chooses by truth.
"""

WORDING: dict[str, tuple[str, str]] = {
    "NOTHING": ("the device recorded no reason", ""),
    "ARENA_FULL": ("the emulator's memory for queues and tables is full", "close objects, or ask for smaller queues"),
    "ILLEGAL_MOVE": (
        "no transition leads from {a:state} to {b:state}",
        "go RESET, INIT, RTR, RTS in that order; any state may go to RESET, and any but RESET to ERR",
    ),
    "WRONG_ATTRIBUTES": (
        "{wrong_attributes}",
        "{mend_attributes}",
    ),
    "BAD_VALUE": ("{a:mask} is {b}, and only {c} to {d} is allowed", "keep {a:mask} between {c} and {d}"),
    "BAD_AV_PORT": ("{a:mask} names port {b}, and the device has {c:port}", "set its port_num to the QP's port"),
    "BAD_GID_INDEX": (
        "{a:mask} has sgid_index {b}, and of this InfiniBand port's {c} GID slots only slot 0 is filled",
        "use sgid_index 0",
    ),
    "WRONG_CUR_STATE": ("cur_state says {a:state}, but the QP is in {b:state}", "leave cur_state out"),
    "NO_SQD": ("this device has no SQD state", "wait for the sends to complete instead"),
    "STILL_DRAINING": (
        "the send queue is still draining, with {a:request} in flight",
        "wait for the SQ_DRAINED event",
    ),
    "NO_ALT_PATH": ("no alternate path is loaded and armed", "set alt_path with path_mig_state REARM first"),
    "POST_IN_STATE": ("the QP is in {a:state}", "post receives from INIT onwards, and sends once the QP is in RTS"),
    "SQ_FULL": (
        "all {a} send slots are in use: {b} unfinished, {c} completed but not polled, {d} finished but unsignalled",
        "a slot is freed only when its completion or a later one is polled, so signal at least one request in every "
        "{a} and poll the send CQ, or raise max_send_wr",
    ),
    "RQ_FULL": ("all {a} receive slots are in use", "poll completed receives first, or make the queue deeper"),
    "TOO_MANY_SGES": (
        "the request has {a} SGEs, and the queue was created for {b}",
        "ask for {a} SGEs when creating the queue",
    ),
    "INLINE_TOO_LONG": (
        "the request has {a:byte} of inline data, and the QP's max_inline_data is {b}",
        "send from a registered region, or raise max_inline_data",
    ),
    "UNKNOWN_OPCODE": ("the device does not know the opcode {a:opcode}", "check the device's capabilities first"),
    "NO_SUCH_QUEUE": (
        "this {a:type} QP {b:takes its receives from an SRQ|has no such queue}",
        "{b:post to the SRQ|post sends to an XRC_SEND QP and receives to an XRC SRQ}",
    ),
    "NO_ADDRESS": ("a datagram needs an address handle", "give the request an AH, a remote QP number and a Q_Key"),
    "ATOMIC_LENGTH": ("an atomic operation moves 8 bytes, and the request has {a}", "give it one SGE of 8 bytes"),
    "CQ_TOO_SMALL": ("the CQ holds {b:completion}, more than the {a} asked for", "poll it first"),
    "WINDOWS_BOUND": ("it is still behind {a:window}", "unbind or close the memory windows first"),
    "KEY_UNKNOWN": (
        "{node} has no region with the {b:rkey|lkey} {a:#x}",
        "use the key of a region that is registered there, and keep it registered until the request completes",
    ),
    "KEY_STALE": (
        "the key {a:#x} is out of date at {node}: its table entry now has the key {b:#x}",
        "use the key from the latest registration or binding",
    ),
    "KEY_WRONG_KIND": (
        "{a:#x} is the region's {c:lkey|rkey} at {node}, and this access needs its {c:rkey|lkey}, {b:#x}",
        "use the lkey in SGEs and give peers the rkey; they are equal only on some devices",
    ),
    "KEY_INVALIDATED": (
        "the key {a:#x} at {node} was invalidated, or never made valid",
        "bind or register it before use",
    ),
    "KEY_WRONG_PD": (
        "the key {a:#x} at {node} belongs to PD {b}, and {qp} to PD {c}",
        "register the memory in the PD of the QP, or of its SRQ",
    ),
    "KEY_WRONG_QP": (
        "the window {a:#x} at {node} is bound to QP {b:#x}, not to {qp}",
        "reach a type 2 window through the QP that bound it",
    ),
    "KEY_FORBIDS": (
        "the access needs {b:access}, and the key {a:#x} at {node} grants {c:access}",
        "register the region with {b:access}",
    ),
    "KEY_RANGE": (
        "the access covers {c:byte} at {b:#x}, offset {d:signed} of the region {a:#x} at {node}, "
        "which is {region_length:byte} long",
        "keep the address and length inside the region",
    ),
    "NOT_MAPPED": (
        "no memory is mapped at {b:#x}, reached through the key {a:#x} at {node}",
        "keep the memory mapped until the request completes",
    ),
    "NOT_INVALIDABLE": (
        "the key {a:#x} at {node} belongs to {b:kind}, which a request cannot invalidate",
        "invalidate only type 2 windows and fast-registration regions",
    ),
    "KEY_STILL_VALID": ("the key {a:#x} is still valid", "invalidate it before binding or registering it again"),
    "BAD_BINDING": (
        "{b:kind} cannot be bound like this under the key {a:#x}",
        "change only the key's low byte, and give a range that the region or page list covers",
    ),
    "WRONG_TRANSPORT": ("a {b:type} QP cannot carry this {a:opcode} request", "use an RC QP, or another operation"),
    "MESSAGE_TOO_LONG": (
        "the message has {a:byte}, and {c:a datagram must fit the MTU of|the device's limit is} {b}",
        "split the message",
    ),
    "NO_READ_DEPTH": (
        "max_rd_atomic is 0, so the QP may have no READ or atomic in flight",
        "set max_rd_atomic to 1 or more on the move to RTS",
    ),
    "BAD_RESPONSE": (
        "the response with PSN {a} had {b:byte} where {c} were due",
        "give both QPs the same path_mtu",
    ),
    "NO_RECEIVE": (
        "{qp} at {node} had no receive posted{b: on its SRQ|}",
        "post receives before the peer can send",
    ),
    "RECEIVE_SHORT": (
        "a message of {a:byte} met a receive of {b:byte} on {qp} at {node}"
        "{c:, and a UD receive needs payload + 40 bytes for the GRH|}",
        "post a larger receive",
    ),
    "QP_FORBIDS": (
        "the request needs {a:access}, and the access flags of {qp} at {node} are {b:access}",
        "add {a:access} to that QP's access flags",
    ),
    "MISALIGNED": ("the atomic's address {a:#x} at {node} is not a multiple of 8", "align the target to 8 bytes"),
    "TOO_MANY_READS": (
        "{qp} at {node} got READ or atomic number {a} in flight, and its max_dest_rd_atomic is {b}",
        "make the responder's max_dest_rd_atomic at least 1, and at least the requester's max_rd_atomic",
    ),
    "MTU_MISMATCH": (
        "the sender's path MTU is {a}, and that of {qp} at {node} is {b}",
        "give both QPs the same path_mtu",
    ),
    "OUT_OF_SEQUENCE": (
        "the packet with PSN {a} did not fit the message that {qp} at {node} was receiving",
        "reset both QPs before reconnecting either",
    ),
    "NO_SUCH_SRQ": (
        "the XRC domain of {qp} at {node} has no SRQ {a:#x}",
        "name an XRC SRQ of the same domain as the receiving QP",
    ),
    "PORT_STATE": (
        "port {a} of {node} was {b:port_state}, so the packet could not {c:leave|enter}",
        "wait for PORT_ACTIVE, and read LIDs only after it",
    ),
    "NO_ROUTE": (
        "{node} had no route to LID {a}{a:|, which is what a LID reads as before the SM has assigned one}",
        "use the LID that the peer's port has once it is ACTIVE",
    ),
    "WRONG_DLID": ("the packet was for LID {a}, and reached {node}, whose LID is {b}", "read the peer's LID again"),
    "WRONG_DGID": (
        "the packet's DGID ends in {a:#018x}, and the port GUID of {node} is {b:#018x}",
        "use the GID of the port that has this LID",
    ),
    "WRONG_SLID": (
        "the packet came from LID {a}, and {qp} at {node} is connected to LID {b}"
        "{b:|, which is what a LID reads as before the SM has assigned one}",
        "connect each QP to the present LID of the other's port",
    ),
    "WRONG_PORT": (
        "the packet reached port {a} of {node}, and {qp} is on port {b}",
        "address the port that the QP uses",
    ),
    "NO_SUCH_QP": (
        "{node} has no {qp}",
        "check the destination QP number, and that the peer has not closed its QP or exited",
    ),
    "QP_NOT_READY": (
        "{qp} at {node} was in {a:state}",
        "a QP receives from RTR onwards and not in ERR, so send only once the peer has said that it is ready",
    ),
    "QP_TYPE_MISMATCH": ("the sender is {a:type}, and {qp} at {node} is {b:type}", "connect QPs of matching types"),
    "PKEY_MISMATCH": (
        "the packet's P_Key is {a:pkey}, and that of {qp} at {node} is {b:pkey}",
        "choose pkey_index so that both are in one partition and at least one is a full member",
    ),
    "QKEY_MISMATCH": (
        "the packet's Q_Key is {a:#x}, and that of {qp} at {node} is {b:#x}",
        "send with the receiver's Q_Key",
    ),
    "PSN_AHEAD": (
        "the packet had PSN {a}, and {qp} at {node} was still expecting {b}",
        "make the receiver's rq_psn equal the sender's sq_psn",
    ),
    "PSN_BEHIND": (
        "the packet had PSN {a}, which {qp} at {node}, expecting {b}, took for a duplicate",
        "make the receiver's rq_psn equal the sender's sq_psn",
    ),
    "MISDIRECTED": (
        "{qp} at {node} sends its answers to QP {a:#x} at LID {b}",
        "set that QP's dest_qp_num and av to this one's",
    ),
    "RESPONDER_BUSY": ("{qp} at {node} was held by another thread or process", "let that process run"),
    "PROCESS_GONE": ("the process that owned {qp} at {node} has gone", "find out why the peer exited"),
    "LINK_LOSS": ("the link lost the packet with PSN {a}", "raise retry_cnt, or lower the loss"),
    "FRAME_TOO_LONG": (
        "a packet of {b:byte} did not fit the Ethernet MTU of port {a} of {node}, whose active MTU is {c}",
        "keep path_mtu within the active MTU of both ports, or raise the Ethernet MTU of both",
    ),
    "NO_SUCH_GID": (
        "the packet was for {gid_ab}, which was not in the GID table of port {c} of {node}",
        "after a GID_CHANGE, look the GIDs up again and reconnect",
    ),
    "WRONG_SGID": (
        "the packet came from {gid_ab}, and {qp} at {node} is connected to {gid_cd}",
        "give each QP, as its dgid, the GID in the slot that the other has as sgid_index",
    ),
    "WRONG_ROCE_VERSION": (
        "the packet was RoCE {a:v2|v1}, and {qp} at {node} uses RoCE {a:v1|v2}",
        "choose an sgid_index of the same GID type at both ends",
    ),
    "DROPPED_BY_RULE": ("the fault `{fault}` dropped it", ""),
    "BAD_CRC": ("the fault `{fault}` corrupted it, so it failed its CRC check", ""),
    "HELD": ("the fault `{fault}` held it", "release it before the retries run out"),
    "FAILED_BY_RULE": ("the fault `{fault}` caused it", ""),
    "MOVED_TO_ERR": ("the QP was moved from {a:state} to ERR by a modify", "reset and reconnect it to use it again"),
    "CQ_OVERRUN": (
        "CQ {b:#x} at {node} overran its {a} entries",
        "make a CQ as large as all the queues that complete on it, or poll it sooner",
    ),
    "DEVICE_FAILED": ("the device at {node} failed or was removed", "close the context and open a working device"),
    "SRQ_FAILED": ("SRQ {a:#x} at {node} failed", "close its QPs and the SRQ, and create them anew"),
}

# In place of those that speak of LIDs.
ON_ETHERNET: dict[str, tuple[str, str]] = {
    "PORT_STATE": (WORDING["PORT_STATE"][0], "wait for PORT_ACTIVE, and then for the GIDs to return"),
    "NO_ROUTE": ("{node} had no way to {eth_port_a}", "check the dgid, and that the links to it are up"),
    "WRONG_DLID": ("the frame was for {eth_port_a}, and reached {node}", "check the dgid"),
    "WRONG_SLID": (
        "the frame came from {eth_port_a}, and {qp} at {node} found its peer's address at {eth_port_b}",
        "reconnect the QPs after an address has moved",
    ),
    "MISDIRECTED": ("{qp} at {node} sends its answers to QP {a:#x} at {eth_port_b}", WORDING["MISDIRECTED"][1]),
}
