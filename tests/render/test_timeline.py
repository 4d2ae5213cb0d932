"""The ways to get a page, and what a reader can do with it in a real browser."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from browser import chromium
from click.testing import CliRunner
from selenium.webdriver.common.keys import Keys

import hca_emu as hca
from hca_emu.cli import main
from hca_emu.render.timeline import writer
from hca_emu.testing import Pair

SELECTED = '.row[aria-selected="true"]'
CURRENT_STATE = "#states .current"
MARKUP = "</script><img src=x onerror=alert(1)><!--{{7*7}}\"'"


@pytest.fixture(scope="module")
def session():
    with chromium() as browser:
        yield browser


@pytest.fixture
def browser(session):
    yield session
    assert session.complaints() == []


@pytest.fixture
def page(tmp_path):
    return tmp_path / "page.html"


def hca_emu(*words, status=0):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def fields(browser):
    return dict(zip(browser.texts("#details dt"), browser.texts("#details dd"), strict=True))


def write(pair, count=1):
    for _ in range(count):
        pair.client.qp.post_write(b"hello", pair.server.mr.remote(), wr_id=2**64 - 1)
        pair.client.cq.wait()


@pytest.fixture
def lost_ack(browser, page):
    with hca.Fabric(timeline=page) as fabric:
        pair = Pair(fabric)
        fabric.faults.drop(kind="ack", nth=1)
        write(pair)
    return browser.open(page)


@pytest.mark.parametrize(
    ("incident", "selected", "in_sight"),
    [
        ("ehca-port-race", "create_qp refused", ["was not ACTIVE", "20 s later", "SM starts", "has no QP1"]),
        ("srp-order4-qp", "create_qp refused", ["CM REQ", "64 KiB (order 4", "CM REJ"]),
        ("lustre-qp-enomem", "create_qp refused", ["CM REQ", "__GFP_NORETRY", "CM REJ"]),
        ("mthca-xen-oom", "invoked oom-killer", ["CM REP", "Xen cannot translate"]),
        ("rds-refill-fmr", "Unable to handle", ["loses an error", "alloc_fmr"]),
    ],
)
def test_an_incident_opens_with_its_cause_in_sight(browser, page, incident, selected, in_sight):
    printed = " ".join(hca_emu("repro", incident, "--timeline", page).split())
    browser.open(page)
    assert selected in browser.text(SELECTED)
    assert [words for words in in_sight if words not in browser.text("#rows")] == []
    assert browser.texts("#story li")[-1] in printed
    assert browser.texts(".pool.full span:first-child") == (["MTT entries"] if incident == "rds-refill-fmr" else [])


def test_a_fixed_incident_shows_no_error(browser, page):
    hca_emu("repro", "srp-order4-qp", "--fixed", "--set", "logins=1", "--timeline", page)
    assert browser.open(page).count("#counts .error") == 0
    assert browser.text("h1") == "srp-order4-qp --fixed logins=1"


def test_a_loss_is_drawn_as_a_drop_a_wait_a_retry_and_a_resend(lost_ack):
    assert lost_ack.texts(".head b") == ["SM and switches", "client", "server"]
    assert lost_ack.texts(".label, .wait")[-8:] == [
        "post RDMA_WRITE, 5 B",
        "WRITE PSN 0, 5 B",
        "dropped ACK PSN 0",
        "67.1 ms later",
        "retry 1 from PSN 0 (timeout)",
        "WRITE PSN 0, 5 B again",
        "ACK PSN 0",
        "polled RDMA_WRITE",
    ]
    assert "`drop kind=ack nth=1` dropped it" in lost_ack.text(SELECTED)
    _, client, server = lost_ack.each(".lifeline", "Math.floor(it.getBBox().x)")
    ends = "[0, it.getTotalLength()].map((at) => Math.round(it.getPointAtLength(at).x))"
    request, lost, again, answer = lost_ack.each(".packet .shaft", ends)
    assert (request, again, answer) == ([client, server], [client, server], [server, client])
    assert client < lost[1] < lost[0] == server


def test_a_click_shows_exact_fields(lost_ack):
    lost_ack.click(".label", "post RDMA_WRITE")
    assert fields(lost_ack).items() >= {"qp": "0xc4", "wr_id": "0xffffffffffffffff", "length": "5"}.items()
    assert fields(lost_ack)["place"].startswith("test_timeline.py:")
    lost_ack.click(".label", "QP 0xc4 INIT → RTR")
    assert fields(lost_ack).items() >= {"verb": "modify_qp", "dest_qp_num": "0x104"}.items()


def test_the_diagram_and_the_bands_follow_the_steps(lost_ack):
    lost_ack.click(".label", "create_qp → RC QP 0xc4")
    lost_ack.press("q")
    seen = [lost_ack.text(CURRENT_STATE)]
    for key in (Keys.DOWN, "j", Keys.DOWN, Keys.UP, "k"):
        lost_ack.press(key)
        seen.append(lost_ack.text(CURRENT_STATE))
    assert seen == ["RESET", "INIT", "RTR", "RTS", "RTR", "INIT"]
    lost_ack.click("#forward")
    assert lost_ack.text(CURRENT_STATE) == "RTR"
    assert "0xc4 RTR" in lost_ack.texts(".chips i")
    bands = [title for title in lost_ack.texts(".band title") if "QP 0xc4" in title]
    assert bands == [f"RC QP 0xc4: {state}" for state in ("RESET", "INIT", "RTR", "RTS")]


def test_the_filter_keeps_one_qp_and_its_packets(lost_ack):
    everything = lost_ack.texts(".label")
    lost_ack.choose("#qp", "server: RC QP 0x104")
    shown = lost_ack.texts(".label")
    assert {"QP 0x104 INIT → RTR", "WRITE PSN 0, 5 B", "dropped ACK PSN 0"} <= set(shown)
    assert not [label for label in shown if "0xc4" in label or "post" in label]
    lost_ack.click(".label", "dropped")
    lost_ack.press(Keys.ESCAPE)
    assert lost_ack.texts(".label") == everything


def test_keys_reach_trouble_and_folded_events(lost_ack):
    lost_ack.press("n")
    assert "retry 1" in lost_ack.text(SELECTED)
    lost_ack.press("p", "1")
    assert lost_ack.texts(".label") == ["dropped ACK PSN 0", "retry 1 from PSN 0 (timeout)"]
    lost_ack.press("2", Keys.END)
    assert "completed RDMA_WRITE" not in lost_ack.texts(".label")
    lost_ack.press(Keys.ENTER, Keys.UP)
    assert lost_ack.text("#details h2") == "completed RDMA_WRITE"
    lost_ack.press("/", "pds in use", Keys.ENTER, Keys.ESCAPE)
    assert fields(lost_ack)["pool"] == "PDs"
    use = dict(zip(lost_ack.texts(".pool span:first-child"), lost_ack.texts(".pool .use"), strict=True))
    assert (use["PDs"], use["QPs"]) == ("1 of 262,144", "0 of 262,076")
    lost_ack.press("3", Keys.HOME)
    assert lost_ack.count(".fold") == 0


def test_a_mad_shows_its_decoded_fields(browser, page):
    hca_emu("repro", "lustre-qp-enomem", "--timeline", page)
    browser.open(page).click(".label", "SA GetResp(PathRecord)")
    assert fields(browser)["pkey"] == "0xffff"
    assert fields(browser)["dgid"].startswith("fe80")
    assert fields(browser)["arrived"].startswith("at client0, 50.0")


def test_it_follows_the_systems_theme_until_told_otherwise(lost_ack, page):
    def brightness():
        return int(re.search(r"\d+", lost_ack.each("body", "getComputedStyle(it).backgroundColor")[0])[0])

    assert brightness() > 200
    lost_ack.open(page, "dark")
    assert brightness() < 50
    lost_ack.press("t")
    assert brightness() > 200


def test_users_text_stays_text_and_nothing_else_may_load(browser, page):
    with hca.Fabric(trace=True) as fabric:
        host = fabric.add_host(MARKUP)
        host.open().alloc_pd()
        fabric.trace.note(f"{MARKUP}\udc80")
        host.log.write(MARKUP)
    hca.write_timeline(fabric.trace, page, title=MARKUP, story=[MARKUP])
    browser.open(page)
    places = ("h1", "#story li", ".head b", ".log .label", "#details pre")
    assert [browser.texts(place)[-1] for place in places] == [MARKUP] * len(places)
    assert browser.count("img") == 0
    assert browser.driver.execute_script("return performance.getEntriesByType('resource')") == []
    browser.driver.execute_script("new Image().src = 'data:image/gif,'")
    browser.wait_until_drawn()
    assert "default-src 'none'" in "".join(browser.complaints())


def test_a_long_trace_keeps_its_first_error_and_draws_only_what_is_in_sight(browser, page, monkeypatch):
    monkeypatch.setattr(writer, "LATEST_EVENTS", 5000)
    with hca.Fabric(timeline=page) as fabric:
        pair = Pair(fabric)
        with pytest.raises(hca.TransitionError):
            pair.client.qp.modify(state=hca.QPState.RTR)
        write(pair, 1000)
    assert "modify_qp refused" in browser.open(page).text(SELECTED)
    assert re.search(r"\d+ events are missing", browser.text(".note"))
    browser.driver.execute_script("document.getElementById('scroller').scrollTop = 1e9")
    browser.wait_until_drawn()
    assert "WRITE PSN 999, 5 B" in browser.texts(".label")
    assert browser.count(".row") < 50
    assert "RC QP 0xc4: RTS" in browser.texts(".band title")


def test_a_big_fabric_scrolls_to_the_host_in_trouble(browser, page):
    with hca.Fabric(timeline=page) as fabric:
        fabric.add_topology(hca.Topology.fat_tree(200))
        for host in list(fabric.hosts.values())[::2]:
            host.open().alloc_pd().reg_mr(8)
        fabric.sleep(1)
        host.link.down()
        fabric.sleep(1)
    heads = browser.open(page).texts(".head b")
    assert host.name in heads
    assert len(heads) < 10
    assert browser.text(CURRENT_STATE) == "DOWN"
    assert browser.text("#subject").startswith(f"port 1 at {host}")


def test_a_failed_request_opens_on_its_advice_with_the_qp_in_err(browser, page):
    with hca.Fabric(timeline=page) as fabric:
        pair = Pair(fabric)
        pair.server.host.link.down()
        write(pair)
    assert "RETRY_EXC_ERR" in browser.open(page).text(SELECTED)
    assert "Fix:" in browser.text("#details")
    assert browser.text(CURRENT_STATE) == "ERR"


def test_an_empty_trace_says_so(browser, page):
    hca.write_timeline([], page)
    browser.open(page).press("j", "k", "n", "q", "3", Keys.ENTER, Keys.END, Keys.PAGE_DOWN, "/", "x", Keys.ENTER)
    assert browser.text("#rows") == "No events to show."


def test_the_example_draws_a_lossy_ping_pong(browser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[2] / "examples/lossy_timeline.py"))
    assert "dropped SEND" in browser.open("lossy.html").text(SELECTED)


def test_real_programs_and_their_saved_trace_give_the_same_chart(browser, page, tmp_path):
    command = [sys.executable, "-m", "hca_emu"]
    wait = f"{' '.join(command)} ctl wait listener 7471"
    script = f"rdma_server -s 0.0.0.0 & {wait}; HCA_EMU_HOST=node1 rdma_client -s 127.0.10.1 && wait $!"
    options = ["--timeline", page, "--trace", tmp_path / "t.jsonl", "--fault", "drop mad=cm.RTU nth=1"]
    subprocess.run([*command, "run", *options, "--", "sh", "-c", script], check=True, capture_output=True)
    browser.open(page).press("1")
    assert "dropped CM RTU" in browser.texts(".label")
    hca_emu("timeline", tmp_path / "t.jsonl")
    charts = {re.search(r'text/plain">(.+?)<', path.read_text())[1] for path in (page, tmp_path / "t.html")}
    assert len(charts) == 1


TESTS = """
import pytest

def test_race(fabric):
    log = fabric.add_host("a").log
    for name in "xy":
        fabric.spawn(log.write, name, name=name)
    fabric.run()
    assert [line.text for line in log] == ["x", "y"]

def test_passing(fabric):
    pass

@pytest.mark.parametrize("name", ["../a", "..:a"])
def test_names(fabric, name):
    assert not fabric.trace.on
    pytest.fail("on purpose")
"""


def test_pytest_draws_each_failure_under_its_shrunk_schedule(browser, pytester):
    pytester.makepyfile(TESTS)
    result = pytester.runpytest("--hca-explore=50", "--hca-timeline=out/pages")
    result.assert_outcomes(passed=1, failed=3)
    pages = sorted((pytester.path / "out/pages").iterdir())
    assert [str(page) in result.stdout.str() for page in pages] == [True] * 3
    assert "on purpose" in browser.open(pages[0]).text("#story")
    assert "1 deviation from the plain schedule" in browser.open(pages[-1]).text("#story")
    assert "".join(browser.texts(".log .label")).startswith("y")


def test_pytest_keeps_the_page_of_a_live_test_only_if_it_fails(pytester):
    pytester.makepyfile("def test_good(live_fabric): pass\ndef test_bad(live_fabric): live_fabric.run('false')")
    result = pytester.runpytest("--hca-timeline=pages")
    (page,) = (pytester.path / "pages").iterdir()
    assert "test_bad" in page.name
    assert f"timeline: {page}" in result.stdout.str()
    assert page.read_text().endswith("</html>")


def test_bad_input_is_refused_and_nothing_is_overwritten(page, tmp_path):
    trace = tmp_path / "t.jsonl"
    hca_emu("repro", "ehca-port-race", "--trace", trace)
    assert "would overwrite" in hca_emu("timeline", trace, "-o", trace, status=2)
    assert "same file" in hca_emu("repro", "ehca-port-race", "--trace", page, "--timeline", page, status=2)
    assert "cannot write the timeline" in hca_emu("repro", "ehca-port-race", "--timeline", tmp_path, status=1)
    page.write_text("an earlier page")
    trace.write_text(trace.read_text().replace('"port":1', '"port":"one"'))
    assert "cannot have 'one' as its port" in hca_emu("timeline", trace, "-o", page, status=1)
    with pytest.raises(TypeError, match="read_trace"):
        hca.write_timeline(str(trace), page)
    assert page.read_text() == "an earlier page"
