"""weftd's and weft's command lines, the probes, weft doctor, and the docs that describe them."""

import json
import re
import runpy
import tarfile
from pathlib import Path

import pytest

from overlay import connected, populate, problems
from traffic import http_get
from weftlab import programs, wait_for

pytestmark = pytest.mark.lab(control="files", dual_stack=True)

ROOT = Path(__file__).resolve().parents[3]
VERSION = (ROOT / "VERSION").read_text().strip()
WEFTD = programs.BUILD / "weftd"


@pytest.fixture(scope="module")
def pods(lab):
    return populate(lab)


def run(lab, *argv, host="node1"):
    return lab.run(host, *argv, check=False)


def test_the_docs_list_every_key_and_command(lab):
    for page, wanted in runpy.run_path(str(ROOT / "tools/reference.py"))["pages"]().items():
        assert wanted.count("\n| `") > 10
        assert page.read_text() == wanted, "run `make docs`"


def test_every_command_has_help(lab):
    assert lab.run("node1", "weft", "--version").stdout == f"weft {VERSION}\n"
    assert lab.run("node1", WEFTD, "--version").stdout == f"weftd {VERSION}\n"
    assert "--manifests DIR" in lab.run("node1", WEFTD, "--help").stdout
    for name in ("status", "endpoints", "services", "nodes", "ipam", "connections", "flows"):
        assert f"\n  {name} " in lab.run("node1", "weft", "--help").stdout
        assert lab.run("node1", "weft", name, "--help").stdout.startswith(f"Usage: weft {name} ")
        assert lab.run("node1", "weft", name).stderr == ""


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("stats", 2, 'did you mean "status"?'),
        ("status --wiat 1s", 2, "did you mean --wait?"),
        ("status --wait", 2, "--wait needs a value"),
        ("status --wait=5", 2, "expected a duration"),
        ("status -oyaml", 2, 'expected text or json, not "yaml"'),
        ("nodes extra", 2, 'unexpected argument "extra"'),
        ("doctor --preflight=no", 2, "takes no value"),
        ("nodes --socket /run/absent", 1, "no agent is listening on /run/absent"),
    ],
)
def test_a_mistaken_command_says_what_is_wrong(lab, words, status, message):
    done = run(lab, "weft", *words.split())
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr


def test_set_overrides_the_file_wherever_it_stands(lab, tmp_path):
    config = tmp_path / "weft.yaml"
    config.write_text("log: {level: debug, format: json}\n")
    argv = [WEFTD, "--set", "log.level=warn", "--config", config, "--print-config"]
    printed = lab.run("node1", *argv).stdout
    assert '\nlog.level: "warn"\n' in printed
    assert '\nlog.format: "json"\n' in printed


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"podCIDR": "10.0.0.0/8"}, "did you mean podCIDRs?"),
        ({"podCIDRs": "10.0.0.0/8"}, "10.0.0.0/8 holds the node's own address"),
        ({"uplinks": "eth7"}, "eth7 is missing"),
        ({"mtu": 100}, "mtu: expected 0, or at least"),
        ({"metrics.address": "9760"}, "expected ADDRESS:PORT"),
    ],
)
def test_a_bad_setting_stops_the_agent_and_leaves_traffic_alone(lab, pods, settings, message):
    lab.stop_agent("node1")
    done = run(lab, *lab.agents.command("node1", settings))
    assert done.returncode
    assert message in done.stderr.splitlines()[-1]
    connected(lab, pods.a, pods.far)
    connected(lab, "node1", pods.far)


def test_a_second_agent_is_refused(lab):
    done = run(lab, *lab.agents.command("node1"))
    assert done.returncode == 1
    assert "another weftd is running" in done.stderr
    lab.run("node1", "weft", "status")


def test_logs_can_be_json(lab):
    lab.restart_agent("node1", {"log.format": "json"})
    _, text = lab.agent_request("node1", "GET", "/v1/logs")
    lines = [json.loads(line) for line in text.splitlines()]
    assert lines[0]["msg"] == f"weftd {VERSION} starting on node node1"
    assert {tuple(line) for line in lines} == {("time", "level", "msg")}


def test_probes_and_metrics_are_served_and_nothing_else(lab, family):
    def get(path):
        return http_get(lab, "outside", lab.address("node1", family), 9760, path, timeout=10)

    assert get("/livez") == get("/readyz") == (200, "ok\n")
    assert get("/v1/flows")[0] == get("/v1/status")[0] == 404
    status, text = get("/metrics")
    assert status == 200
    assert "\nweft_ready 1\n" in text
    families = re.findall(r"^# TYPE (\S+)", text, re.MULTILINE)
    assert len(families) == len(set(families))


def test_an_unready_agent_is_alive(make_lab):
    lab = make_lab(control="files", nodes=1, install=False)
    lab.start_agent("node1", {"nodeName": "stranger"}, wait=False)
    text = wait_for(lambda: run(lab, "weft", "status").stdout, "the agent to answer")
    assert "stranger is NOT READY" in text
    assert http_get(lab, "outside", lab.address("node1"), 9760, "/readyz", timeout=10)[0] == 503
    assert http_get(lab, "outside", lab.address("node1"), 9760, "/livez", timeout=10)[0] == 200
    wait_for(lambda: "no Node named stranger" in problems(lab, "node1"), "the cause")


def test_a_taken_metrics_port_is_only_a_problem(lab):
    with lab.socket("node1") as holder:
        holder.bind(("", 9761))
        holder.listen()
        lab.restart_agent("node1", {"metrics.address": ":9761"})
        assert "cannot serve metrics" in problems(lab, "node1")
    wait_for(lambda: not problems(lab, "node1"), "the port to be taken over")


def failures(lab, *options):
    done = run(lab, "weft", "doctor", *options, "-o", "json")
    report = json.loads(done.stdout)
    failed = [check for check in report["checks"] if check["result"] == "failed"]
    assert (done.returncode, report["healthy"]) == (int(bool(failed)), not failed)
    assert all(check["remedy"] for check in failed)
    return {check["name"]: check["message"] for check in failed}


def test_doctor_finds_nothing_on_a_healthy_node(lab, pods):
    assert failures(lab) == {}
    text = lab.run("node1", "weft", "doctor").stdout
    assert re.search(r"^ok +peers +1 of 1 answer 1500-byte packets", text, re.MULTILINE)


def test_doctor_finds_a_blocked_tunnel_port(lab):
    rule = "priority 5 ipproto udp dport 8472 blackhole"
    lab.configure("fabric", [f"rule add {rule}"])
    lab.defer(lambda: lab.configure("fabric", [f"rule del {rule}"]))
    assert "node2 (10.224.0.12) does not answer through the tunnel" in failures(lab)["peers"]


def test_doctor_finds_a_black_hole_for_large_packets(lab):
    lab.fabric.set_mtu(1400, icmp=False)
    lab.defer(lambda: lab.fabric.set_mtu(None))
    assert "not those of 1500 bytes" in failures(lab)["mtu"]
    lab.restart_agent("node1", {"mtu": 1400})
    assert failures(lab) == {}


def test_doctor_finds_forwarding_off_and_the_agent_down(lab):
    lab.sysctl("node1", {"ipv4/ip_forward": 0})
    lab.defer(lambda: lab.sysctl("node1", {"ipv4/ip_forward": 1}))
    lab.stop_agent("node1")
    assert set(failures(lab)) == {"forwarding", "agent"}


def test_doctor_sees_missing_programs_with_the_agent_down(lab, pods):
    lab.stop_agent("node1")
    lab.run("node1", "tc", "filter", "del", "dev", pods.a.veth, "egress")
    assert failures(lab)["attachments"] == f"{pods.a.veth} lacks Weft's programs"


def test_doctor_finds_an_uplink_that_cannot_take_the_programs(make_lab):
    lab = make_lab(control="files", nodes=1, install=False)
    lab.run("node1", "tc", "qdisc", "add", "dev", "eth0", "ingress")
    lab.start_agent("node1", wait=False)
    wait_for(lambda: "cannot attach programs to eth0" in failures(lab).get("uplinks", ""), "it")
    assert lab.run("node1", "tc", "filter", "show", "dev", "eth0", "ingress").stdout == ""

    lab.run("node1", "tc", "qdisc", "del", "dev", "eth0", "ingress")
    wait_for(lambda: not failures(lab), "the agent to recover")


def test_doctor_finds_a_full_table(make_lab):
    lab = make_lab(control="files", nodes=1, settings={"tables.endpoints": 1})
    lab.add_pod("net/only", "node1")
    assert "endpoints table holds 1 of 1" in failures(lab)["datapath"]


def test_preflight_loads_programs_and_changes_nothing(make_lab):
    lab = make_lab(control="files", nodes=1, install=False)

    def state():
        script = "ip -d link; ip route; bpftool net show; ls -R /sys/fs/bpf /run"
        return lab.run("node1", "sh", "-c", script).stdout

    before = state()
    assert "accepted every program" in lab.run("node1", "weft", "doctor", "--preflight").stdout
    assert state() == before

    powerless = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
    done = run(lab, *powerless, "weft", "doctor", "--preflight")
    assert done.returncode == 1
    assert "CAP_BPF" in done.stdout


def test_a_bundle_has_no_credential_and_doctor_sees_dead_watches(make_lab, tmp_path):
    lab = make_lab(control="api", nodes=1)
    lab.add_pod("shop/web", "node1")
    token = lab.kubectl("create", "token", "default", "-n", "shop").strip()
    kubeconfig = lab.control.write_kubeconfig("bundle", {"token": token})
    binding = ["clusterrolebinding", "bundle", "--clusterrole=cluster-admin"]
    lab.kubectl("create", *binding, "--serviceaccount=shop:default")
    lab.restart_agent("node1", {"kubeconfig": str(kubeconfig), "log.level": "debug"})

    path = tmp_path / "bundle.tar.gz"
    lab.run("node1", "weft", "doctor", "--bundle", path, env={"SECRET": token})
    assert path.stat().st_mode & 0o777 == 0o600
    with tarfile.open(path) as archive:
        files = {Path(item.name).name: archive.extractfile(item).read() for item in archive}

    assert json.loads(files["doctor.json"])["healthy"]
    assert b"web" in files["endpoints.json"]
    assert b"route 10.244.0.0/16" in files["host.txt"]
    assert b"starting on node" in files["weftd.log"]
    for name, content in files.items():
        assert token.rpartition(".")[2].encode() not in content, name
        assert not name.endswith(".json") or "error" not in json.loads(content), name
    assert "File exists" in run(lab, "weft", "doctor", "--bundle", path).stderr

    lab.control.stop_api_server()
    wait_for(lambda: "cluster" in failures(lab), "doctor to notice the dead watches", 120)
