"""A real Prometheus scrapes the agents, and evaluates the dashboard and the alerts."""

import contextlib
import json
import re
import ssl
import subprocess
from urllib.parse import urlencode

import pytest
import yaml

from flow_tools import QUICK_ENDS, connect, lose
from traffic import blocked, http_get, ping, probe, reaches, resolve, serve
from weftlab import manifests, plan, programs, wait_for

SETTINGS = {**QUICK_ENDS, "flows.http.enabled": "true"}
pytestmark = pytest.mark.lab(control="api", settings=SETTINGS)

FOLDER = programs.ROOT / "conf/dashboards"
ALERTS = FOLDER / "alerts.yaml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
PANELS = json.loads((FOLDER / "weft.json").read_text())["panels"]
PORT = 9090


def ask(lab, path, **query):
    try:
        target = f"/api/v1/{path}?{urlencode(query)}"
        status, body = http_get(lab, "outside", "127.0.0.1", PORT, target, timeout=20)
    except OSError as error:
        raise AssertionError(error) from error
    assert status == 200, body
    return json.loads(body)["data"]


@pytest.fixture(scope="module")
def pods(lab):
    client = lab.add_pod("shop/client", "node1")
    web = lab.add_pod("store/web", "node2", labels={"app": "web"})
    serve(lab, web, 80)
    serve(lab, "outside", 80)
    lab.apply(
        manifests.network_policy("store/web", podSelector={}, ingress=[{"ports": [{"port": 80}]}])
    )
    blocked(lab, client, web.address(), 81)
    return client, web


@pytest.fixture(scope="module")
def prometheus(lab, pods):
    targets = [f"{lab.address(node)}:9760" for node in lab.nodes]
    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "1s"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [{"job_name": "weft", "static_configs": [{"targets": targets}]}],
    }
    (lab.directory / "prometheus.json").write_text(json.dumps(config))
    lab.start_daemon(
        "outside",
        "prometheus",
        "prometheus",
        f"--config.file={lab.directory}/prometheus.json",
        f"--storage.tsdb.path={lab.directory}/prometheus",
        f"--web.listen-address=127.0.0.1:{PORT}",
    )
    wait_for(lambda: len(ask(lab, "query", query="up == 1")["result"]) == 2, "scrapes", 90)


def test_the_panels_tile_the_dashboard():
    assert len({panel["id"] for panel in PANELS}) == len(PANELS)
    cells = [
        (y, x)
        for place in (panel["gridPos"] for panel in PANELS)
        for y in range(place["y"], place["y"] + place["h"])
        for x in range(place["x"], place["x"] + place["w"])
    ]
    assert sorted(cells) == [divmod(number, 24) for number in range(len(cells))]


def misbehave(lab, client, server):
    """A failed request, a TLS hello, and then data that is never read, and so a reset."""
    near, far = connect(lab, client, server, server.address())
    near.sendall(b"GET / HTTP/1.1\r\nHost: slow\r\n\r\n")
    far.recv(100)
    far.sendall(b"HTTP/1.1 503 No\r\nContent-Length: 0\r\n\r\n")
    near.recv(100)
    hello = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), hello, False, "slow").do_handshake()
    near, far = connect(lab, client, server, server.address(), 443, 443, buffer=1)
    near.sendall(hello.read() + bytes(10_000))
    wait_for(lambda: "persist" in lab.run(client, "ss", "-Htno").stdout, "a zero window")
    far.close()
    probe(lab, client, server.address(), 81)


def test_every_dashboard_query_gives_numbers_and_the_labels_of_its_legend(lab, pods, prometheus):
    client, web = pods
    targets = [target for panel in PANELS for target in panel.get("targets", [])]
    assert len(targets) > 30
    reaches(lab, client, web.address(), 80)
    slow = lab.add_pod("shop/slow", "node1", annotations={"weft.io/observe-http": "true"})
    lose(lab, slow, "input", "tcp dport 443 meta length > 200 numgen inc mod 4 0")
    lab.apply(manifests.service("store/web", {"app": "web"}, [80]))

    def answered(target):
        text = target["expr"].replace("$instance", ".*").replace("$__rate_interval", "5m")
        result = ask(lab, "query", query=text)["result"]
        # Workloads are labels only with flows.metricsContext=workload.
        wanted = set(re.findall(r"\{\{(?!\w+_workload)(\w+)", target["legendFormat"]))
        labelled = any(wanted <= set(series["metric"]) for series in result)
        return labelled and "NaN" not in [series["value"][1] for series in result]

    def all_answered():
        reaches(lab, client, plan.OUTSIDE[0], 80)
        resolve(lab, client, plan.WIRESERVER, "example.test")
        probe(lab, client, web.address(), 81, timeout=0.1)
        misbehave(lab, client, slow)
        targets[:] = [target for target in targets if not answered(target)]
        assert not [target["expr"] for target in targets]
        return True

    wait_for(all_answered, "every query to have a result", 60)


def selectors(expression):
    """The series selectors in an expression: the names in it that look like metrics."""
    return re.findall(r"\b((?:weft|hubble)_\w+(?:\{[^}]*\})?)", expression)


def test_alerts_read_real_series_and_a_healthy_cluster_raises_none(lab, pods, prometheus):
    resolve(lab, pods[0], plan.WIRESERVER, "example.test")
    for rule in RULES:
        for selector in selectors(rule["expr"]):
            wait_for(lambda s=selector: ask(lab, "query", query=s)["result"], selector)

    def quiet():
        rules = ask(lab, "rules")["groups"][0]["rules"]
        assert [(r["name"], r["health"], r["state"]) for r in rules] == [
            (rule["alert"], "ok", "inactive") for rule in RULES
        ]
        return True

    wait_for(quiet, "every rule to be evaluated")
    lab.stop_agent("node2")

    def raised():
        alerts = ask(lab, "alerts")["alerts"]
        return [alert for alert in alerts if alert["labels"]["alertname"] == "WeftAgentDown"]

    [alert] = wait_for(raised, "the alert")
    assert lab.address("node2") in alert["annotations"]["summary"]


# For each alert: series, with values that must raise it and values that must not.
CASES = {
    "WeftAgentDown": [("up{}", "0x30", "1x30"), ("weft_ready{}", "1", "1x30")],
    "WeftAgentNotReady": [("weft_ready{}", "0x30", "0 0 1x28")],
    "WeftWatchDown": [('weft_watch_up{resource="pods",}', "0x30", "1x30")],
    "WeftTableNearlyFull": [
        ("weft_table_entries{}", "90x30", "80x30"),
        ("weft_table_capacity{}", "100x30", "100x30"),
    ],
    "WeftConnectionTableNearlyFull": [
        ('weft_conntrack_flows{state="established",}', "45x30", "40x30"),
        ('weft_table_entries{table="connections",}', "94x30", "94x30"),
        ('weft_table_capacity{table="connections",}', "100x30", "100x30"),
    ],
    "WeftConnectionsRefused": [
        ('weft_dropped_packets_total{reason="CT_MAP_INSERTION_FAILED",}', "0+1x30", "5x30")
    ],
    "WeftUnexpectedDrops": [
        ('weft_dropped_packets_total{reason="FIB_LOOKUP_FAILED",}', "0+600x30", "0+6x30")
    ],
    "WeftPodsCannotStart": [('weft_cni_adds_total{result="pool_full",}', "0+1x30", "0 1x29")],
    "WeftPodsDisconnected": [("weft_unmanaged_pods{}", "1x30", "0x30")],
    "WeftPolicyStale": [
        ("weft_policy_stale_pods{}", "0x30", "0x30"),
        ("weft_policy_stale_peers{}", "2x30", "0x30"),
    ],
    "WeftServicesNotProgrammed": [("weft_services_not_programmed{}", "1x30", "0x30")],
    "WeftDNSFailing": [
        ("hubble_dns_queries_total{}", "0+100x30", "0+100x30"),
        ('hubble_dns_responses_total{rcode="Non-Existent Domain",}', "_", "0+95x30"),
    ],
    "WeftFlowExportLosing": [('hubble_lost_events_total{source="export",}', "0+9x30", "9x30")],
}


def test_each_alert_fires_on_its_fault_alone(tmp_path):
    assert list(CASES) == [rule["alert"] for rule in RULES]
    tests = [
        {
            "interval": "1m",
            "input_series": [
                {"series": name.replace("}", f'job="weft",instance="{node}"}}'), "values": values}
                for name, bad, good in series
                for node, values in (("bad", bad), ("good", good))
            ],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname, instance) (ALERTS{alertstate="firing"})',
                    "eval_time": "25m",
                    "exp_samples": [
                        {"labels": f'{{alertname="{alert}",instance="bad"}}', "value": 1}
                    ],
                }
            ],
        }
        for alert, series in CASES.items()
    ]
    (tmp_path / "test.json").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": tests}))
    subprocess.run(["promtool", "test", "rules", tmp_path / "test.json"], check=True)


def test_counters_match_the_traffic(lab, pods):
    client, web = pods
    ends = {"source_namespace": "shop", "destination_namespace": "store"}
    expected = [
        ("node2", "hubble_drop_total", {"reason": "POLICY_DENIED", "protocol": "UDP", **ends}, 7),
        ("node1", "hubble_port_distribution_total", {"protocol": "UDP", "port": "82"}, 7),
        ("node1", "hubble_dns_queries_total", {"qtypes": "AAAA", "source_namespace": "shop"}, 1),
        ("node1", "hubble_dns_responses_total", {"qtypes": "AAAA", "ips_returned": "1"}, 1),
        ("node1", "hubble_icmp_total", {"family": "IPv4", "type": "EchoRequest"}, 1),
        ("node1", "hubble_flows_to_world_total", {"protocol": "ICMPv4"}, 1),
    ]
    before = lab.metrics("node2").value("weft_dropped_packets_total", reason="POLICY_DENIED")
    for port in range(7):
        probe(lab, client, web.address(), 82, "udp", timeout=0.01, source_port=5000 + port)
    resolve(lab, client, plan.WIRESERVER, "example.test", 6)
    assert ping(lab, client, plan.OUTSIDE[0])
    for node, name, labels, value in expected:
        wait_for(lambda: lab.metrics(node).value(name, **labels) == value, name)  # noqa: B023
    metrics = lab.metrics("node2")
    assert metrics.value("weft_dropped_packets_total", reason="POLICY_DENIED") == before + 7
    subprocess.run(["promtool", "check", "metrics"], input=metrics.text, text=True, check=True)
