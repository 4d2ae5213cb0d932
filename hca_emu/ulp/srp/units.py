"""SRP's information units. Each begins with its `opcode`."""

import enum
from typing import NamedTuple

from ...core.mad import Bits, Octets, Record, Reserved

BLOCK_SIZE = 512
READ_10, WRITE_10 = 0x28, 0x2A
GOOD, CHECK_CONDITION = 0, 2
DIRECT_FORMAT = 1 << 1
REQUEST_LIMIT = 63  # commands that an initiator may have outstanding


class TargetAddress(NamedTuple):
    """Where a target is: its port's GID, its service id and its target port identifier."""

    gid: bytes
    service_id: int
    port_id: bytes


class Unit(enum.IntEnum):
    LOGIN_REQ = 0x00
    CMD = 0x02
    LOGIN_RSP = 0xC0
    RSP = 0xC1
    LOGIN_REJ = 0xC2


class Rejection(enum.IntEnum):
    """The reason in an SRP_LOGIN_REJ."""

    INSUFFICIENT_RESOURCES = 0x10001
    IU_LENGTH_TOO_LARGE = 0x10002
    UNABLE_TO_ASSOCIATE_CHANNEL = 0x10003


class LoginRequest(Record):
    opcode = Bits(8)
    _1 = Reserved(56)
    tag = Bits(64)
    max_unit_length = Bits(32)
    _2 = Reserved(32)
    buffer_formats = Bits(16)
    flags = Bits(8)
    _3 = Reserved(40)
    initiator_port_id = Octets(16)
    target_port_id = Octets(16)


class LoginResponse(Record):
    opcode = Bits(8)
    _1 = Reserved(24)
    request_limit_delta = Bits(32)
    tag = Bits(64)
    max_command_length = Bits(32)
    max_response_length = Bits(32)
    buffer_formats = Bits(16)
    flags = Bits(8)
    _2 = Reserved(200)


class LoginReject(Record):
    opcode = Bits(8)
    _1 = Reserved(24)
    reason = Bits(32)
    tag = Bits(64)
    _2 = Reserved(64)
    buffer_formats = Bits(16)
    _3 = Reserved(48)


class SRPCommand(Record):
    """An SRP_CMD with a ten-byte CDB and one direct buffer descriptor."""

    opcode = Bits(8)
    _1 = Reserved(32)
    data_out_format = Bits(4)
    data_in_format = Bits(4)
    _2 = Reserved(16)
    tag = Bits(64)
    _3 = Reserved(32)
    lun = Bits(64)
    _4 = Reserved(32)
    operation = Bits(8)
    _5 = Reserved(8)
    block = Bits(32)
    _6 = Reserved(8)
    blocks = Bits(16)
    _7 = Reserved(56)
    address = Bits(64)
    rkey = Bits(32)
    length = Bits(32)


class Response(Record):
    opcode = Bits(8)
    _1 = Reserved(24)
    request_limit_delta = Bits(32)
    tag = Bits(64)
    _2 = Reserved(24)
    status = Bits(8)
    _3 = Reserved(128)
