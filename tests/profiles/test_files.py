import pytest
from click.testing import CliRunner

import hca_emu as hca
from hca_emu.cli import main
from hca_emu.device import parse_settings

LISTING = """\
hca_id:	mlx5_3
	transport:			InfiniBand (0)
	fw_ver:				20.31.1014
	vendor_id:			0x02c9
	vendor_part_id:			4123
	phys_port_cnt:			1
	max_qp:				131072
	max_qp_wr:			8192
	device_cap_flags:		0x00321c36
	max_cqe:			4194303
	max_mr:				33554432
	atomic_cap:			ATOMIC_NONE (0)
	max_srq:			1024
	max_pkeys:			32
	general_odp_caps:
					ODP_SUPPORT
	Maximum available device memory:	65536Bytes
		port:	1
			max_mtu:		2048 (4)
			gid_tbl_len:		8
			active_width:		4X (2)
			active_speed:		50.0 Gbps (64)
"""


def run(*args, stdin=None):
    return CliRunner().invoke(main, ["profile", *args], input=stdin)


def load(tmp_path, text):
    (tmp_path / "mine.toml").write_text(text)
    return hca.load_profile(tmp_path / "mine.toml")


def test_a_file_extends_another_and_keywords_come_last(tmp_path, fabric):
    (tmp_path / "base.toml").write_bytes(b'\xef\xbb\xbfformat = 1\r\nextends = "mlx4"\r\nmax_qp = 9\r\nmax_sge = 2')
    load(tmp_path, 'format = 1\nextends = "base.toml"\nmax_sge = 3')
    profile = fabric.add_host(profile=tmp_path / "mine.toml", max_cq=5).device.profile
    assert (profile.name, profile.vendor_part_id, profile.max_qp, profile.max_sge, profile.max_cq) == (
        ("mine", 4099, 9, 3, 5)
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("max_qp = 1", "no format line"),
        ("format = 2", "has format 2"),
        ("format = 1\nmax_qp =", "line 2|end of document"),
        ("format = 1\nmax_qps = 1", "did you mean max_qp"),
        ("format = 1\nmax_sge = 65", "between 1 and 64"),
        ("format = 1\nxrc = 1", "true or false"),
        ("format = 1\nmax_mtu = 1500", "one of 256"),
        ('format = 1\nextends = "mine.toml"', "extends itself"),
        ('format = 1\nextends = "mlx9"', "neither a file nor a built-in"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, words):
    with pytest.raises(hca.ProfileError, match=words):
        load(tmp_path, text)


def test_settings_from_a_command_line_get_their_types():
    settings = parse_settings(["max_qp=0x10", "xrc = False", "fw_ver=2"])
    assert settings == {"max_qp": 16, "xrc": False, "fw_ver": "2"}
    with pytest.raises(hca.ProfileError, match="whole number"):
        parse_settings(["max_qp=many"])


@pytest.mark.parametrize("name", hca.profile_names())
def test_what_show_prints_loads_as_the_same_profile(tmp_path, name):
    assert name in run().output
    assert load(tmp_path, run("show", name).output) == hca.load_profile(name)


@pytest.mark.parametrize(
    "listing",
    [
        LISTING,
        "$ ibv_devinfo -v\n\n" + LISTING.expandtabs(),
        "\ufeff> " + LISTING.replace("\n", "\r\n> "),
        LISTING.upper(),
    ],
)
def test_a_listing_gives_its_cards_limits(tmp_path, fabric, listing):
    text = run("from-devinfo", stdin=listing.encode()).output
    card = fabric.add_host(profile=load(tmp_path, text)).device.profile
    assert (card.max_qp_wr, card.max_mtu, card.max_dm_size, card.lane_speed) == (8192, 2048, 65536, "HDR")
    assert (card.atomics, card.xrc, card.odp, card.timestamps, card.key_format) == (False, True, True, False, "tagged")
    assert "# The card's max_mr is 33554432" in text


@pytest.mark.parametrize(
    ("listing", "words"),
    [
        ("No IB devices found", "no hca_id"),
        (LISTING[:150], "lacks max_cqe"),
        (LISTING + LISTING.replace("mlx5_3", "mlx5_4"), "mlx5_3, mlx5_4: choose one"),
    ],
)
def test_an_unusable_listing_is_refused_with_its_cause(listing, words):
    result = run("from-devinfo", stdin=listing)
    assert result.exit_code == 1
    assert words in result.output


def card(tmp_path, listing):
    result = run("from-devinfo", stdin=listing.encode())
    assert result.exit_code == 0, result.output
    return load(tmp_path, result.output)


@pytest.mark.parametrize(
    ("speed", "name"), [("200.0 Gbps (256)", "XDR"), ("invalid speed (128)", "NDR"), ("10.0 Gbps (8)", "FDR10")]
)
def test_a_listings_speed_is_read_from_its_code(tmp_path, speed, name):
    assert card(tmp_path, LISTING.replace("50.0 Gbps (64)", speed)).lane_speed == name


@pytest.mark.parametrize(
    ("old", "new"),
    [(" ", "\xa0"), (" ", "  "), ("\t", "\u2003"), ("_", "_\u200b"), ("available ", "available\n"), ("\n", "\r")],
)
def test_a_pasted_listing_gives_the_same_profile(tmp_path, old, new):
    assert card(tmp_path, LISTING.replace(old, new)) == card(tmp_path, LISTING)


def test_a_port_that_is_down_gives_way_to_one_that_is_up(tmp_path):
    down = "port: 1\nstate: PORT_DOWN (1)\nmax_mtu: 2048 (4)\ngid_tbl_len: 8\n"
    down += "active_width: invalid widthX (0)\nactive_speed: 2.5 Gbps (1)\n"
    assert card(tmp_path, LISTING.replace("port:\t1", down + "port: 2")).lane_speed == "HDR"
    notes = run("from-devinfo", stdin=LISTING.partition("\t\tport:")[0] + down).output
    assert "# The port was down" in notes
    assert "# The port reports no active_width" in notes


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("50.0 Gbps (64)", "400.0 Gbps (512)", "active_speed is '400.0 gbps (512)'"),
        ("50.0 Gbps (64)", "50.0", "active_speed is '50.0'"),
        ("4X (2)", "16X (32)", "active_width is '16x (32)'"),
        ("131072", "131,072", "max_qp is '131,072'"),
        ("65536Bytes", "64 KiB", "memory is '64 kib'"),
        ("ATOMIC_NONE (0)", "invalid atomic capability (9)", "atomic_cap is"),
        ("gid_tbl_len:", "link_layer: Omni-Path\ngid_tbl_len:", "link_layer is 'omni-path'"),
        ("active_speed:", "", "lacks active_speed"),
        ("(64)\n", "(64)\n" + LISTING.replace("4123", "4129"), "gives vendor_part_id as '4129'"),
    ],
)
def test_an_unknown_value_in_a_listing_is_refused_by_name(old, new, words):
    result = run("from-devinfo", stdin=LISTING.replace(old, new))
    assert result.exit_code == 1
    assert words in result.output


def test_a_choice_may_be_in_either_case():
    assert parse_settings(["lane_speed=xdr", "numbering=Lowest"]) == {"lane_speed": "XDR", "numbering": "lowest"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        pytest.param("a." * 15_000 + "a = 1", ":2: a dotted key may have at most 4 parts", id="dotted"),
        pytest.param("[" + '"=#" . ' * 15_000 + "a]", ":2: a dotted key", id="quoted"),
        pytest.param("".join(f"[t{n}]\n" for n in range(2000)), "more than the 1000 keys", id="tables"),
        pytest.param("max_qp = " + "9" * 5000, "a number may have at most 1000 characters", id="digits"),
        ("max_qp =\xa01", "Line 2 has a NO-BREAK SPACE"),
        ("extends = \u201cmlx5\u201d", "Line 2 has a LEFT DOUBLE QUOTATION MARK"),
    ],
)
def test_toml_that_is_costly_or_pasted_is_refused_with_its_cause(tmp_path, text, words):
    with pytest.raises(hca.ProfileError, match=words):
        load(tmp_path, "format = 1\n" + text)


@pytest.mark.parametrize("quote", ['"', "'", '"""', "'''"])
def test_dots_in_strings_and_comments_are_no_keys(tmp_path, quote):
    assert load(tmp_path, f"format = 1 # a.b.c.d.e.f\nfw_ver = {quote}1.2.3.4.5.6{quote}").fw_ver == "1.2.3.4.5.6"
