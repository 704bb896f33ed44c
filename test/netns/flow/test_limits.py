"""Floods, slow readers, the export, and the readers' socket."""

import itertools
import json
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from flow_tools import flows, wait_for_flow
from releases import status as agent_status
from releases import unreachable_api_server
from traffic import blocked, reaches, serve
from weftlab import manifests, programs, wait_for

SETTINGS = {
    "flows.historyMiB": 1,
    "connections.datagramTimeout": "10m",
}
SOURCE_PORTS = itertools.count(20000)
pytestmark = pytest.mark.lab(control="files", nodes=1, settings=SETTINGS)


@pytest.fixture(scope="module")
def pods(lab):
    client, web = lab.add_pod("shop/client", "node1"), lab.add_pod("shop/web", "node1")
    vault = lab.add_pod("bank/vault", "node1")
    serve(lab, web, 80)
    lab.apply(manifests.network_policy("bank/nothing", podSelector={}))
    blocked(lab, client, vault.address(), 80)
    return client, web, vault


def status(lab):
    return lab.weft("node1", "status")["modules"]["flows"]


def problems(lab):
    return str(lab.weft("node1", "status")["problems"])


def flood(lab, source, target, ports):
    """One datagram, and so one event, for each port."""
    with lab.socket(source, 4, socket.SOCK_DGRAM) as sender:
        sender.bind(("", next(SOURCE_PORTS)))
        for port in ports:
            sender.sendto(b"x", (target.address(), port))


def flood_without_loss(lab, source, target, count):
    for first in range(1000, 1000 + count, 2000):
        flood(lab, source, target, range(first, first + 2000))
        lab.flows("node1", "--last", "0")


def accounted(lines):
    """How many records these lines hold or say were lost."""
    return sum(line.get("lost_events", {}).get("num_events_lost", "flow" in line) for line in lines)


def test_each_drop_is_either_recorded_or_shown_as_lost(lab, pods):
    client, _, vault = pods
    lab.restart_agent("node1", {"flows.historyMiB": 8})
    before = lab.metrics("node1").value("weft_dropped_packets_total", reason="POLICY_DENIED")
    flood(lab, client, vault, range(1, 20001))
    done = lab.run("node1", "weft", "flows", "--all", "--to-pod", "bank/vault")
    metrics = lab.metrics("node1")
    lost = metrics.value("hubble_lost_events_total", source="perf_event_ring_buffer")
    assert metrics.value("weft_dropped_packets_total", reason="POLICY_DENIED") - before == 20000
    assert lost > 0 and len(done.stdout.splitlines()) + lost == 20000
    assert sum(int(line.split()[2]) for line in done.stderr.splitlines()) == lost
    assert status(lab)["lostInKernel"] == lost


def test_a_sweep_that_ends_many_flows_waits_for_their_events_to_be_read(lab, pods):
    _, web, _ = pods
    client = lab.add_pod("shop/brief", "node1")
    lab.restart_agent("node1", {"flows.enabled": False})
    flood(lab, client, web, range(1000, 31000))
    lab.stop_agent("node1")
    lab.delete_pod(client)

    def seen_or_lost():
        answer = agent_status(lab, "node1")
        return answer and answer["modules"]["flows"]["seen"] + lost_in_kernel()

    def lost_in_kernel():
        return lab.metrics("node1").value(
            "hubble_lost_events_total", source="perf_event_ring_buffer"
        )

    # Without the cluster's objects, the agent leaves the events unread for its first seconds.
    lab.start_agent("node1", unreachable_api_server(lab), wait=False)
    try:
        wait_for(lambda: (seen_or_lost() or 0) >= 30000, "the sweep", 60)
        assert lost_in_kernel() == 0
    finally:
        lab.restart_agent("node1")


def test_a_stuck_reader_holds_nothing_up_and_learns_what_it_missed(lab, pods):
    client, web, _ = pods
    with socket.socket(socket.AF_UNIX) as reader:
        reader.settimeout(30)
        reader.connect(str(lab.path("node1", "/run/weft/weftd.sock")))
        reader.sendall(b"GET /v1/flows?follow HTTP/1.1\r\nHost: weft\r\n\r\n")
        stream = reader.makefile()
        next(line for line in stream if line.startswith('{"time"'))
        before = status(lab)
        flood_without_loss(lab, client, web, 12000)

        late = lab.add_pod("shop/late", "node1")
        port = reaches(lab, late, web.address(), 80).local_port
        wait_for_flow(lab, "node1", "--from-pod", "shop/late", "--from-port", str(port))
        after = status(lab)
        assert after["records"] <= after["capacity"] < 6000

        lines = []
        while "late" not in str(lines[-1:]):
            lines.append(json.loads(stream.readline()))
    lost = accounted(line for line in lines if "lost_events" in line)
    assert lost > 0 and status(lab)["lostByReaders"] == lost
    assert 12000 < accounted(lines) <= after["seen"] - before["seen"]
    notice = lab.run("node1", "weft", "flows", "--since", "1h", "--port", "1").stderr
    assert "goes back only to" in notice


def test_many_costly_queries_are_served_in_short_turns(lab, pods):
    client, web, _ = pods
    lab.restart_agent("node1", {"flows.historyMiB": 8})
    flood_without_loss(lab, client, web, 20000)
    query = "/v1/flows?all&" + "&".join(f"to-port={port}" for port in range(1, 65))

    def turns_over(*limits):
        metrics = lab.metrics("node1")
        total = metrics.value("weft_loop_turn_seconds_count")
        return [total - metrics.value("weft_loop_turn_seconds_bucket", le=le) for le in limits]

    before = turns_over("0.001", "0.025")
    with ThreadPoolExecutor(32) as pool:
        answers = list(pool.map(lambda _: lab.agent_request("node1", "GET", query), range(32)))
    busy, long = (now - old for now, old in zip(turns_over("0.001", "0.025"), before, strict=True))
    assert answers == [(200, '{"end":true}\n')] * 32
    # A loaded machine may preempt the agent in the middle of a few turns.
    assert long < busy / 10


def test_metrics_stay_bounded_under_a_port_scan(lab, pods):
    client, web, _ = pods
    lab.restart_agent("node1")
    flood_without_loss(lab, client, web, 2000)
    metrics = lab.metrics("node1")
    series = [sample for sample in metrics.samples if sample[0] == "hubble_port_distribution_total"]
    assert len(series) == 501 and sum(value for _, _, value in series) == 2000
    assert metrics.value("hubble_port_distribution_total", port="other") == 1500


def read_lines(*paths):
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def test_the_export_filters_and_rotates(lab, pods, tmp_path):
    client, web, vault = pods
    path = tmp_path / "new/flows.log"
    export = {"path": str(path), "maxSizeMiB": 1, "maxBackups": 2}
    export["filters"] = "type=start,not-to-port=1001"
    lab.restart_agent("node1", {f"flows.export.{key}": value for key, value in export.items()})
    blocked(lab, client, vault.address(), 80)
    for first in range(1000, 6000, 1000):
        flood(lab, client, web, range(first, first + 1000))
        exported = lambda: lab.metrics("node1").value("weft_flow_exported_lines_total")  # noqa: E731
        wait_for(lambda: exported() == first - 1, "the lines to be written")  # noqa: B023

    files = sorted(path.parent.iterdir(), reverse=True)
    assert [file.name for file in files] == ["flows.log.2", "flows.log.1", "flows.log"]
    assert all(1_000_000 < file.stat().st_size <= 1 << 20 for file in files[:2])
    ports = [line["flow"]["l4"]["UDP"]["destination_port"] for line in read_lines(*files)]
    assert ports == list(range(ports[0], 6000))
    read_back = lab.flows("node1", "--input-file", path, "--to-port", "5999")
    assert read_back == lab.flows("node1", "--to-port", "5999", "-t", "start", "--last", "1")

    path.unlink()
    wait_for(path.exists, "the file to be made again")


def test_an_export_that_is_stuck_counts_what_it_loses(lab, pods, tmp_path):
    client, web, _ = pods
    os.mkfifo(tmp_path / "pipe")
    lab.restart_agent("node1", {"flows.export.path": str(tmp_path / "pipe")})
    wait_for(lambda: "cannot export flows to" in problems(lab), "the complaint")

    with open(tmp_path / "pipe") as pipe:
        flood_without_loss(lab, client, web, 6000)
        reaches(lab, lab.add_pod("shop/late", "node1"), web.address(), 80)
        wait_for(lambda: status(lab)["lostByExport"], "losses")
        wait_for(lambda: "a write does not finish" in problems(lab), "the complaint")
        lines = []
        while '"late"' not in (text := pipe.readline()):
            lines.append(json.loads(text))
        lost = accounted(line for line in lines if "lost_events" in line)
        assert lost == lab.metrics("node1").value("hubble_lost_events_total", source="export") > 0
        assert accounted(lines) >= 6000


# Stands in for a disk that hangs: write() on a file named hung.log waits until hung.log.go exists.
HANGING_DISK = """
#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
ssize_t write(int fd, const void *data, size_t size)
{
    char link[64], path[4096] = "";
    sprintf(link, "/proc/self/fd/%d", fd);
    if (readlink(link, path, 4000) > 0 && strstr(path, "hung.log"))
        for (strcat(path, ".go"); access(path, F_OK); usleep(50000));
    return syscall(SYS_write, fd, data, size);
}
"""


def test_a_disk_that_hangs_holds_up_no_pod(lab, pods, tmp_path):
    client, web, _ = pods
    shim, path = tmp_path / "disk.so", tmp_path / "hung.log"
    compile_shim = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", shim]
    subprocess.run(compile_shim, input=HANGING_DISK, text=True, check=True)
    lab.stop_agent("node1")
    argv = (*lab.agents.command("node1"), "--set", f"flows.export.path={path}")
    agent = lab.spawn("node1", "env", f"LD_PRELOAD={shim}", *argv)
    try:
        lab.run("node1", "weft", "status", "--wait", "60s")
        flood(lab, client, web, range(1000, 1500))
        wait_for(lambda: "a write does not finish" in problems(lab), "the complaint")
        reaches(lab, lab.add_pod("shop/late", "node1"), web.address(), 80)
        assert path.read_text() == ""

        (tmp_path / "hung.log.go").touch()
        wait_for(lambda: '"late"' in path.read_text(), "the lines to be written")
        assert status(lab)["lostByExport"] == 0
    finally:
        (tmp_path / "hung.log.go").touch()
        agent.terminate()
        agent.wait(30)


def test_the_export_can_go_to_standard_output(lab, pods):
    client, web, _ = pods
    lab.restart_agent("node1", {"flows.export.path": "-"})
    port = reaches(lab, client, web.address(), 80).local_port
    line = json.dumps(lab.flows("node1", "--from-port", str(port))[0], separators=(",", ":"))
    wait_for(lambda: line in lab.agent_log("node1").splitlines(), "the line")


def test_a_bad_export_filter_is_refused(lab, pods):
    lab.stop_agent("node1")
    settings = {"flows.export.path": "-", "flows.export.filters": "verdict=DROPED"}
    lab.start_agent("node1", settings, wait=False)
    wait_for(lambda: "did you mean DROPPED?" in lab.agent_log("node1"), "the complaint")


def test_only_drops_are_recorded_when_flows_are_off(lab, pods):
    client, web, vault = pods
    lab.restart_agent("node1", {"flows.enabled": False})
    port = reaches(lab, client, web.address(), 80).local_port
    blocked(lab, client, vault.address(), 80)
    assert flows(lab, "node1", "--verdict", "DROPPED")
    assert flows(lab, "node1", "--from-port", str(port), "--to-pod", "shop/web") == []


def test_the_readers_socket_only_reads(lab, pods):
    client, web, _ = pods
    reaches(lab, client, web.address(), 80)

    def as_nobody(*argv):
        """From inside the socket's folder, which a reader's pod has mounted."""
        script = 'cd /run/weft/reader; exec 9<"$0"; exec setpriv --reuid=65534 /dev/fd/9 "$@"'
        argv = ("sh", "-c", script, programs.BUILD / "weft", *argv)
        return lab.run("node1", *argv, check=False)

    reader = ("--socket", "weftd.sock")
    assert "shop/web:80" in as_nobody("flows", *reader).stdout
    assert "is ready" in as_nobody("status", *reader).stdout
    question = ("--from", client.name, "--to", web.name, "--port", "80")
    assert "FORWARDED" in as_nobody("explain", *question, *reader).stdout
    for argv in (("capture", client.name), ("endpoints",), ("connections",)):
        assert "has no /v1/" in as_nobody(*argv, *reader).stderr
    assert "only root" in as_nobody("flows", "--socket", "../weftd.sock").stderr


def test_a_relay_ends_with_its_input(lab, pods):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    relay = lab.spawn("node1", "weft", "relay", "/v1/flows?follow", **pipes)
    assert relay.stdout.readline()
    relay.stdin.close()
    assert relay.wait(10) != 0
