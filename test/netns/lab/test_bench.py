"""The benchmarks' arithmetic and outputs. No test here depends on how fast anything is."""

import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from bench import report
from bench.results import Figure, Section, paired
from weftlab import programs


def test_ratios_are_taken_round_by_round():
    figure = Figure("ratio", "times", paired([8, 2, 9, 400, 5], [10, 4, 10, 1000, 5]))
    assert (figure.value, figure.quartiles) == (0.8, (0.5, 0.9))


@pytest.mark.parametrize(
    ("bound", "verdict"),
    [
        ({"at_least": 1.4}, ">= 1.4: met"),
        ({"at_least": 1.6}, ">= 1.6: MISSED"),
        ({"at_most": 1.4}, "<= 1.4: MISSED"),
        ({"at_most": 1.5}, "<= 1.5: met"),
    ],
)
def test_the_table_says_whether_a_target_is_met(bound, verdict):
    table = report.to_markdown(Section("key", "Title", [Figure("a", "times", [1.5], **bound)]))
    cells = [cell.strip() for cell in table.splitlines()[-1].split("|")[1:-1]]
    assert cells == ["a", "1.50 times", "", verdict]


def test_the_chart_draws_shares_of_the_host_to_scale():
    figures = [Figure("Weft <&>", report.OF_HOST, [0.5]), Figure("other", "ms", [3])]
    chart = ElementTree.fromstring(report.to_svg([Section("key", "Title", figures)]))
    _, track, bar = chart.iterfind("{*}rect")
    assert float(bar.get("width")) == float(track.get("width")) / 2
    assert "Weft <&>" in [text.text for text in chart.iterfind("{*}text")]


@pytest.mark.slow
def test_a_short_run_measures_every_dataplane(tmp_path):
    for program in programs.BUILD.glob("weft*"):
        (tmp_path / program.name).symlink_to(program)
    env = {**os.environ, "WEFT_BUILD": str(tmp_path), "WEFT_NO_BUILD": "1", "WEFT_LAB": ""}
    sections = ("requests", "stream-apart", "many-flows", "latency", "node-port")
    argv = [sys.executable, "-m", "bench", "--rounds", "2", *sections]
    subprocess.run(argv, env=env, cwd=programs.ROOT / "tools", check=True)
    figures = json.loads((tmp_path / "bench.json").read_text())["figures"]
    names = {figure["name"] for figure in figures if len(figure["samples"]) == 2}
    assert names >= {"host network", "Weft, overlay, XDP", "iptables-legacy, kernel VXLAN"}
    assert "Weft, overlay" in (tmp_path / "bench.svg").read_text()
