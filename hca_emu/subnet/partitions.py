"""Partitions, and the P_Key tables that follow from them."""

from collections.abc import Collection, Mapping

from ..device import Port

FULL_MEMBER = 0x8000
DEFAULT_PARTITION = 0x7FFF

# For each partition that the SM has been told of, its members, and whether each is a full one.
Partitions = Mapping[int, Mapping[Port, bool]]


def pkey_table(port: Port, partitions: Partitions, *, is_sm: bool) -> list[int]:
    """The table that the port should have, which may be too long for it.

    As with OpenSM, a key keeps its index, and no port is left out of the default partition, in which the SM is a full
    member. Keys of other partitions than these stay as they are.
    """
    wanted = {number: members[port] for number, members in partitions.items() if port in members}
    if DEFAULT_PARTITION in partitions:
        wanted[DEFAULT_PARTITION] = is_sm or port.node.is_switch or wanted.get(DEFAULT_PARTITION, False)
    keys = {number: number | FULL_MEMBER if is_full else number for number, is_full in wanted.items()}
    table = port.raw_pkeys
    for index, key in enumerate(table):
        if key and key & ~FULL_MEMBER in partitions:
            table[index] = keys.pop(key & ~FULL_MEMBER, 0)
    for key in keys.values():
        if 0 in table:
            table[table.index(0)] = key
        else:
            table.append(key)
    return table


def usable_pkeys(ours: Collection[int], theirs: Collection[int]) -> tuple[int, ...]:
    """Those of our keys that one of theirs would let in. Two limited members cannot talk."""
    others = set(theirs)
    return tuple(
        key
        for key in ours
        if key & ~FULL_MEMBER and (key | FULL_MEMBER in others or (key & FULL_MEMBER and key ^ FULL_MEMBER in others))
    )
