"""The public enums spell out their values, and the engine must agree with each."""

import pytest

import hca_emu as hca
from hca_emu._engine.raw import lib

PREFIXES = {
    hca.QPType: "QPT",
    hca.QPState: "QPS",
    hca.MigrationState: "MIG",
    hca.Opcode: "WR",
    hca.WCStatus: "WC",
    hca.WCOpcode: "OP",
    hca.EventType: "EVENT",
    hca.PortState: "PORT",
    hca.PhysState: "PHYS",
}


@pytest.mark.parametrize("kind", PREFIXES)
def test_an_enum_has_the_values_of_the_engines(kind):
    assert {member: getattr(lib, f"HCA_{PREFIXES[kind]}_{member.name}") for member in kind} == {m: m for m in kind}
