import re
from pathlib import Path

import pytest
from fabric.networks import can_write
from hypothesis import given, settings
from hypothesis import strategies as st

import hca_emu as hca
from hca_emu import PortState, Topology, TopologyError, mad

CLUSTER = Path(__file__).with_name("cluster.net")
TEXT = CLUSTER.read_text()
IBSIM_EXAMPLES = Path("/usr/share/doc/ibsim-utils/net-examples")
SMALL = 'Switch 8 "s"\n[1] "a"[1]\n[2] "b"[1]\n\nHca 1 "a"\n[1] "s"[1]\n\nHca 2 "b"\n[1] "s"[2]\n'


@pytest.fixture
def saved(tmp_path):
    def saved(text, name="my.net"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return saved


def test_every_example_of_ibsim_loads_and_comes_up():
    examples = list(IBSIM_EXAMPLES.glob("net*"))
    assert len(examples) >= 5
    for path in examples:
        with hca.Fabric(sm=False) as fabric:
            hosts = fabric.add_topology(path)
            assert 2 * len(fabric.links) == len(re.findall(r"^\[", path.read_text(), re.MULTILINE))
            fabric.sm.start()
            fabric.run()
            assert {end.state for link in fabric.links for end in link.ends} == {PortState.ACTIVE}
            assert all(can_write(hosts[0], host) for host in hosts[1:])


def test_a_cluster_keeps_its_names_guids_lids_and_rates(fabric):
    login, store, nameless = fabric.add_topology(CLUSTER)
    assert list(fabric.hosts) == ["login", "store", "H-02aa000000000d00"]
    assert [device.name for device in login.devices] == ["mlx5_0", "mlx5_1"]
    assert (login.port.lid, login.port.guid, login.link.width, login.link.speed) == (8, 0x2AA000000000B00, 2, "HDR")
    assert (store.port.number, store.port.lid, store.port.query().lmc, store.link.speed) == (2, 12, 2, "FDR10")
    assert store.device.port(1).state is PortState.DOWN
    assert fabric.find_links("MF0;rack1:SW36/U1:35") == fabric.find_links("old switch", to="MF0;rack1:SW36/U1")
    info = login.mad.get(mad.NodeInfo, 4)
    assert (info.node_guid, info.num_ports, info.vendor_id, info.device_id) == (0x2AA000000000200, 24, 0x2AA00, 0x1235)
    assert nameless.device.description == "Vendor's Card #2 Technologies"
    assert can_write(login, store)


def plan(topology):
    return topology.nodes, topology.cables


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("\t", "\u00a0 ").replace("\n", " \n\n  ").rstrip(),
        "Switch layout, March\n[root@login ~]# ibnetdiscover\n" + TEXT,
        TEXT.replace("Switch\t", "SWITCH ").replace("Ca\t", "ca ").replace("xHDR", "Xhdr").replace("guid=", "GUID = "),
        "Chassis 1 (guid 0x1)\n" + TEXT.replace("[35]", "[35][ext 7]").replace("\nCa", "\nNon-Chassis Nodes\nCa", 1),
        TEXT.replace("xDDR", "xDDR s=2 w=2 v=4"),
        TEXT + "ibwarn: [77] mad_rpc: _do_madrpc failed\nsrc/query_smp.c:195; umad (DR path slid 0) bad status 110\n",
    ],
    ids=["windows", "old mac", "pasted", "title", "case", "grouped", "full", "warnings"],
)
def test_a_file_reads_the_same_however_it_was_saved(saved, text):
    assert plan(Topology.read(saved(text))) == plan(Topology.read(CLUSTER))


def test_nodes_that_share_a_description_are_named_by_their_ids(fabric, saved):
    fabric.add_topology(saved(re.sub(r"login mlx5_\d", "localhost HCA-1", TEXT)))
    assert list(fabric.hosts)[:3] == ["H-02aa000000000a00", "H-02aa000000000b00", "store"]


def test_ibsims_includes_options_and_commands(fabric, saved):
    saved("hcaguids=0x100\n" + SMALL.replace('"a"[1]', '"a"[1] w=12 s=2'), "part.net")
    a, b = fabric.add_topology(saved('include "part.net"\ndo Link "b"[2] "s"[3]\ndo Unlink "b"[1]\ndo Start network'))
    assert (a.link.width, a.link.speed, a.device.guid, b.device.guid) == (12, "DDR", 0x100, 0x102)
    assert [port.state for port in b.device.ports.values()] == [PortState.DOWN, PortState.ACTIVE]


def test_ibsims_modules_aliases_guids_and_lids(fabric, saved):
    saved(SMALL.replace('[2] "b"[1]', '[2] "b"[1]\n@[8] "up"'), "rack.net")
    lines = [f'module="{rack}"\ninclude "rack.net"' for rack in ("left", "right")]
    lines += ['module=""', 'Switch 4 "top"', '[1] "left@up"', 'do Link "top"[2] "right@up"']
    lines += ['do Guid "left#a" 0x500', 'do Guid "right#b"[1] 0x777', 'do Baselid "left#a"[1] 40 1']
    first, *_, last = fabric.add_topology(saved("\n".join(lines)))
    assert list(fabric.hosts) == ["left#a", "left#b", "right#a", "right#b"]
    assert (first.device.guid, first.port.lid, first.port.query().lmc, last.port.guid) == (0x500, 40, 1, 0x777)
    assert fabric.find_links("left#s:8") == fabric.find_links("top:1")
    assert can_write(first, last)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('[2] "b"[1]', '[2] "b"[1', r":3: a port line is"),
        ('[2] "b"[1]', '[9] "b"[2]', r':3: "s" has ports 1 to 8 .* no port 9'),
        ('[2] "b"[1]', '[3] "B"[2]', r':3: "B" is not described .* Did you mean "b"'),
        ('[1] "s"[2]', '[1] "s"[3]', r':9: this cables "b"\[1\] to "s"\[3\], but .*:3 cables it to "s"\[2\]'),
        ('[2] "b"[1]', '[2] "s"[2]', ":3: .* cabled to itself"),
        ('[2] "b"[1]', '[2] "b"[1] # "b" lid 1 3xQDR', ":3: .* lanes, not 3"),
        ('[2] "b"[1]', '[2] "b"[1] # "b" lid 1 4xZDR', ":3: the speed 'ZDR'"),
        ('[2] "b"[1]', '[2] "b"[1] w=wide', ":3: width is 'wide'"),
        ('Hca 2 "b"', 'Hca 2 "a"', ":8: .* twice; the first is at .*:5"),
        ('Hca 2 "b"', 'Hca 0 "b"', ":8: a node has 1 to 255 ports"),
        ('Hca 2 "b"', "Hca 2 'b'", ":8: a node line is"),
        ("Switch", "Swich", ":1: .* not a Swich"),
        ('Switch 8 "s"', "", ":2: a port line must follow a node line"),
        ("\nHca", "caguid=0x1\nHca", ":8: the node GUID 0x0+1 is also that of .*:5"),
        ("\nHca 2", "caguid=0xg\nHca 2", ":7: '0xg' is not a GUID"),
        ("\nHca 2", "spare cable\nHca 2", ":7: this is not a node"),
        ("\nHca 2", 'include "my.net"\nHca 2', ":7: my.net includes itself"),
        ("\nHca 2", 'include "gone"\nHca 2', ":7: there is no file"),
        ("\nHca 2", 'do Error "s" 50\nHca 2', ":7: Error acts on a running ibsim"),
        ("\nHca 2", 'do Link "s"\nHca 2', ":7: .* takes Link"),
        ('[2] "b"[1]', '[2] "rack@up"', ':3: no earlier line defines the alias "rack@up"'),
        (SMALL, "", " describes no node"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(fabric, saved, old, new, message):
    with pytest.raises(TopologyError, match=r"my\.net" + message):
        fabric.add_topology(saved(SMALL.replace(old, new)))
    assert (fabric.hosts, fabric.switches) == ({}, {})


def test_utf_16_is_refused_by_name(saved):
    with pytest.raises(TopologyError, match="save it again as UTF-8"):
        Topology.read(saved(TEXT.encode("utf-16")))


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.integers(0, len(TEXT)), st.integers(0, 40), st.text('0179f"[]#=\n x', max_size=5) | st.just("9" * 20))
def test_a_damaged_file_is_refused_or_loads(tmp_path_factory, start, length, noise):
    path = tmp_path_factory.getbasetemp() / "damaged.net"
    path.write_text(TEXT[:start] + noise + TEXT[start + length :])
    with hca.Fabric() as fabric:
        try:
            fabric.add_topology(path)
        except TopologyError:
            assert not fabric.hosts
        else:
            lids = [port.lid for port in fabric.sm.ports()]
            assert len(set(lids) - {0}) == len(lids) > 0


@pytest.mark.parametrize(("rate", "mode"), [("2xXDR", (2, "XDR")), ("??xHDR", (4, "HDR"))])
def test_a_link_has_the_rate_in_its_comment(fabric, saved, rate, mode):
    _, b = fabric.add_topology(saved(SMALL.replace('[2] "b"[1]', f'[2] "b"[1] # "b" lid 1 {rate}')))
    assert (b.link.width, b.link.speed) == mode


@pytest.mark.parametrize(
    ("line", "count", "message"),
    [
        ('Switch 2 "s{}"', 9000, ":8193: a fabric has at most 8192 switches"),
        ('Ca 254 "h{}"', 3000, ":2057: a fabric has at most 524288 ports"),
        ("", 1_000_002, " is too long: a topology has at most 1,000,000 lines"),
    ],
)
def test_reading_stops_at_a_limit(saved, line, count, message):
    with pytest.raises(TopologyError, match=r"my\.net" + message):
        Topology.read(saved("\n".join(map(line.format, range(count)))))


def test_included_files_count_towards_the_limit(saved):
    saved("\n" * 1_000_000, "blank.net")
    with pytest.raises(TopologyError, match=r"blank\.net is too long"):
        Topology.read(saved('include "blank.net"\n' + SMALL))


def test_latin_1_passes_in_a_comment_but_not_in_a_name(saved):
    assert len(Topology.read(saved(("# Zürich\n" + SMALL).encode("latin-1"))).nodes) == 3
    with pytest.raises(TopologyError, match=":1: the node's name or description is not UTF-8"):
        Topology.read(saved(SMALL.replace('"s"', '"Zürich"').encode("latin-1")))
