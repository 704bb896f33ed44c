"""The commands that read flows, on records from a file. The map is opened in Chromium."""

import html
import itertools
import json
import random
import re
import subprocess

import pytest

from flow_tools import offline, pod_end, record
from map_tools import lines_under
from weftlab import programs
from weftlab.browser import Browser

WEB, DB = pod_end("shop/web", app="web"), pod_end("data/db", app="db")
REMOTE = {"node_name": "node2", "traffic_direction": "INGRESS"}
DENIED = {
    "verdict": "DROPPED",
    "drop_reason_desc": "POLICY_DENIED",
    "ingress_denied_by": [{"name": "wall", "namespace": "data", "kind": "NetworkPolicy"}],
}


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--verdict DROPED", "did you mean DROPPED?"),
        ("--form-pod a", "did you mean --from-pod?"),
        ("--protocol kafka", "expected one of tcp, udp"),
        ("--drop-reason-desc POLICY_DENID", "did you mean POLICY_DENIED?"),
        ("--to-ip 10.0.0.256", "expected an address or a CIDR"),
        ("--port 65536", "expected a port"),
        ("--label app=(web", "expected a selector"),
        ("--pod shop/Web", "in lower case"),
        ("--namespace=", "in lower case"),
        ("--since yesterday", "expected an age"),
        ("--last 5 --first 5", "only one of"),
        ("--not", "must be followed by a filter"),
        ("--not --last 5", "must be followed by a filter"),
        ("--node-label a=b", "needs an agent"),
        ("-o json --field-mask source.podname", "did you mean pod_name?"),
        ("--field-mask time", "needs -o json"),
        ("--color purple", "expected auto"),
    ],
)
def test_a_mistyped_filter_is_an_error(arguments, complaint):
    done = offline("flows", *arguments.split(), check=False)
    assert (done.returncode, done.stdout) == (2, "") and complaint in done.stderr


def test_files_are_read_as_people_save_them(tmp_path):
    lines = [json.dumps(record(WEB, DB, at, (40000 + at, 80))) for at in range(3)]
    path = tmp_path / "flows.json"
    path.write_bytes(("\ufeff" + "\r\n\r\n# a note\r\n".join(lines)).encode())
    argv = [programs.BUILD / "weft", "flows", "--input-file", path, "--last", "2", "-o", "json"]
    output = subprocess.run(argv, capture_output=True, text=True, check=True).stdout
    query = '.flow | select(.verdict == "FORWARDED") | .l4.TCP.source_port'
    ports = subprocess.run(["jq", query], input=output, capture_output=True, text=True).stdout
    assert ports.split() == ["40001", "40002"]

    path.write_text(lines[0] + "\n{\n")
    assert f"{path}:2: " in subprocess.run(argv, capture_output=True, text=True).stderr


def test_a_field_mask_keeps_only_its_fields():
    mask = "verdict,source.pod_name,source.namespace,l4.UDP.source_port,IP,IP.source"
    done = offline("flows", "-o", "json", "--field-mask", mask, lines=[record(WEB, DB)])
    assert json.loads(done.stdout)["flow"] == {
        "verdict": "FORWARDED",
        "source": {"pod_name": "web-0", "namespace": "shop"},
        "IP": {"source": "10.0.0.1", "destination": "10.0.0.2"},
    }


def test_json_keeps_a_name_whole_but_gives_the_terminal_no_control_character():
    name = "a\x1b\x7f\x9b\u202e\t"
    done = offline("flows", "-o", "json", lines=[record(WEB, DB, node_name=name)])
    assert re.fullmatch(r"[ -~]+\n", done.stdout)
    assert json.loads(done.stdout)["flow"]["node_name"] == name


def top(*lines):
    return json.loads(offline("top", "-o", "json", lines=lines).stdout)


def totals(report):
    return [(row["connections"], row["bytes"], row["replyBytes"]) for row in report["talkers"]]


def test_a_connection_counts_once_however_often_and_wherever_it_is_reported():
    report = top(
        record(WEB, DB, 0),
        record(WEB, DB, 0.001, **REMOTE),
        record(WEB, DB, 5, start=0, sent=(100, 1000)),
        record(WEB, DB, 6, start=0.001, sent=(120, 1200), **REMOTE),
        record(WEB, DB, 7, start=0, sent=(150, 1500), event="END"),
        record(WEB, DB, 8),
        record(WEB, DB, 9, start=0.001, sent=(150, 1500), event="END", **REMOTE),
        record(WEB, DB, 10, start=8, sent=(50, 300), event="END"),
    )
    assert totals(report) == [(2, 200, 1800)]
    assert report["talkers"][0]["bytesPerSecond"] == 200


def test_an_older_connection_counts_for_its_share_of_the_span():
    first = record(WEB, DB, 90, (1, 81), **DENIED)
    assert totals(top(first, record(WEB, DB, 100, start=0, sent=(1000, 0)))) == [(1, 100, 0)]


@pytest.mark.parametrize("order", [1, -1], ids=["in order", "with skewed clocks"])
def test_a_connection_that_the_other_node_dropped_is_only_a_drop(order):
    report = top(
        *[record(WEB, DB, 0, sent=(74, 0)), record(WEB, DB, 0, **DENIED, **REMOTE)][::order]
    )
    assert report["talkers"] == []
    assert [(row["packets"], row["deniedBy"]) for row in report["drops"]] == [(1, ["data/wall"])]


def many_workloads():
    """100 workloads in tiers, with calls mostly to the next tier, a few cycles and some denials."""
    dice, ports = random.Random(5), itertools.count(1024)
    teams = ["shop", "billing", "search", "accounts", "media", "data"]
    words = ["api", "gateway", "worker", "cache", "indexer", "ledger", "recommender", "store"]
    tiers = [
        [pod_end(f"{teams[i * 6 // size]}/{dice.choice(words)}-{depth}{i}") for i in range(size)]
        for depth, size in enumerate([6, 16, 22, 22, 20, 14])
    ]
    calls = []
    for upper, lower in itertools.pairwise(tiers):
        calls += [(upper[i * len(upper) // len(lower)], end) for i, end in enumerate(lower)]
        calls += [(end, dice.choice(lower)) for end in upper if dice.random() < 0.5]
    calls += [(dice.choice(tiers[1]), tiers[5][3]) for _ in range(5)]
    calls += [(tiers[3][2], tiers[2][2]), (tiers[2][9], tiers[2][9])]
    lines = [
        record(*call, at, (next(ports), 8080), sent=(int(10 ** dice.uniform(3, 8)), 1))
        for at, call in enumerate(calls)
    ]
    denials = [(dice.choice(tiers[2]), dice.choice(tiers[4])) for _ in range(4)]
    return lines + [record(*call, 200, (next(ports), 22), **DENIED) for call in denials]


@pytest.fixture(scope="module")
def browser():
    with Browser() as opened:
        opened.resize(1920, 1200)
        yield opened
    assert opened.errors == []


def open_map(browser, tmp_path, lines):
    page = tmp_path / "map.html"
    page.write_text(offline("map", lines=lines).stdout)
    browser.open(page.as_uri())


def test_a_map_of_a_hundred_workloads_can_be_read(browser, tmp_path):
    open_map(browser, tmp_path, many_workloads())
    page = {
        name: browser.texts(selector, "getBoundingClientRect().toJSON()")
        for name, selector in (("cards", ".box"), ("names", ".name"), ("frame", "#map"))
    }
    assert (len(page["cards"]), len(browser.texts(".link.DROPPED"))) == (100, 4)
    assert lines_under(browser, ".box") == lines_under(browser, ".label rect") == []
    assert browser.run("sizes.font * view.scale") >= 10

    def within(inner, outer):
        return all(inner[side] >= outer[side] for side in ("left", "top")) and all(
            inner[side] <= outer[side] for side in ("right", "bottom")
        )

    assert all(within(card, page["frame"][0]) for card in page["cards"])
    assert all(map(within, page["names"], page["cards"]))
    for a, b in itertools.combinations(page["cards"], 2):
        assert abs(a["x"] - b["x"]) > a["width"] or abs(a["y"] - b["y"]) > a["height"]


HOSTILE = '</script><img src=x onerror=document.title="run">"\\&lt;'
SMALL = [
    record(WEB, DB, 0, sent=(1000, 19000), destination_service={"namespace": "data", "name": "db"}),
    record(WEB, {}, 5, (40001, 443), destination_names=[HOSTILE]),
    record(pod_end("lab/probe"), DB, 10, (40002, 5432), **DENIED),
]


def test_the_map_answers_the_pointer_and_keeps_names_as_text(browser, tmp_path):
    def ids(selector):
        return browser.texts(selector, "ariaLabel")

    open_map(browser, tmp_path, SMALL)
    assert sorted(ids(".card")) == [HOSTILE, "data/db", "lab/probe", "shop/web"]
    assert {":80 · 2.0 kB/s", ":5432 denied"} <= set(browser.texts(".label"))
    browser.click('[aria-label="data/db"]')
    [panel] = browser.texts("#panel")
    assert "denied by data/wall" in panel and "via data/db" in panel
    assert sorted(ids(".card.lit")) == ["data/db", "lab/probe", "shop/web"]
    browser.run("void (window.first = $('cards').firstChild)")
    browser.press("Escape", *"/PROBE")
    assert browser.run("!worker && first.isConnected"), "a search lays nothing out again"
    assert sorted(ids(".card.lit")) == ["data/db", "lab/probe"]
    browser.run("location.hash = 'verdict=DROPPED'")
    browser.until("document.querySelectorAll('.link').length === 1 && !worker")
    assert sorted(ids(".card")) == ["data/db", "lab/probe"]
    assert browser.run("[document.title, document.images.length]") == ["Weft service map", 0]
    assert {url.partition(":")[0] for url in browser.requests} <= {"file", "blob", "data"}


@pytest.mark.parametrize("seed", range(2))
def test_names_are_whole_and_no_label_lies_on_another_line(browser, tmp_path, seed):
    dice, ports = random.Random(seed), itertools.count(1024)
    names = [f"{'payments-reconciliation-' * dice.randrange(3)}{i}" for i in range(12)]
    calls = [[pod_end(f"shop/{name}") for name in dice.sample(names, 2)] for _ in range(24)]
    lines = [record(*call, 1, (next(ports), 80), sent=(1, 1)) for call in calls[:20]]
    lines += [record(*call, 2, (next(ports), 22), **DENIED) for call in calls[16:]]
    open_map(browser, tmp_path, lines)
    assert set(browser.texts(".name")) == {end["workloads"][0]["name"] for c in calls for end in c}
    assert len(browser.texts(".label.DROPPED")) == len(browser.texts(".link.DROPPED")) > 4
    assert lines_under(browser, ".box") == lines_under(browser, ".label rect") == []


def test_the_map_names_the_api_server_and_shows_tcps_trouble(browser, tmp_path):
    service = {"destination_service": {"namespace": "default", "name": "kubernetes"}}
    lossy = record(WEB, DB, 9, start=0, sent=(1000, 1000))
    lossy["flow"]["connection"] |= {
        "retransmits": 7,
        "handshake_rtt_us": 1500,
        "nearest_to": "BOTH",
    }
    lines = [record(WEB, {}, 0, (1, 443), **service), record(DB, {}, 1, (2, 443)), lossy]
    open_map(browser, tmp_path, lines)
    assert sorted(browser.texts(".name")) == ["API server", "db", "web"]
    assert browser.texts(".label.troubled") == [":80 · 7 retransmits"]
    browser.click(".label.troubled")
    assert "handshake 1.5 ms" in browser.texts("#rows")[0]


def test_graphviz_draws_the_dot():
    text = offline("map", "-o", "dot", lines=SMALL).stdout
    svg = subprocess.run(["dot", "-Tsvg"], input=text, capture_output=True, text=True, check=True)
    words = [html.unescape(word) for word in re.findall(r"<text[^>]*>([^<]*)<", svg.stdout)]
    assert {HOSTILE, "shop", "web", "2.0 kB/s", "POLICY_DENIED", "5432/TCP"} <= set(words)
    assert svg.stdout.count('class="edge"') == 3 and svg.stderr == ""
