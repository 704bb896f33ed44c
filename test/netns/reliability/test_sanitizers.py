"""The agent's whole life under ASan, LeakSanitizer and UBSan. Unit tests see only parts of it."""

import re
import signal

import pytest

from service_helpers import TARGET
from traffic import blocked, reaches
from weftlab import manifests, programs, wait_for
from workload import SETTINGS, Workload

SANITIZED = programs.BUILD / "san"
REPORT = re.compile(r"ERROR: \w+Sanitizer|runtime error:")


@pytest.fixture(scope="module", autouse=True)
def _built():
    programs.make("sanitized")


def stop_cleanly(lab, node, number=signal.SIGTERM):
    """Leaks are found only at exit. Any other report has already ended the agent."""
    status = lab.stop_agent(node, number)
    log = lab.agent_log(node)
    if report := REPORT.search(log):
        raise AssertionError(f"weftd on {node}: {log[report.start() :]}")
    assert status == 0, log


def add_and_remove_objects(lab, workload):
    web = workload.webs["node2"]
    pod = lab.add_pod("shop/late", "node1", {"app": "client"})
    service = manifests.service("shop/late", {"app": "web"}, [(80, TARGET)])
    lab.apply(service)
    reaches(lab, pod, lab.cluster_ip("shop/late"), 80)

    lab.patch("Pod", pod.name, {"metadata": {"labels": {"app": "stranger"}}})
    blocked(lab, pod, web.address(), TARGET)
    policy = manifests.network_policy("shop/late", ingress=[{"ports": [{"port": TARGET}]}])
    lab.apply(policy)
    reaches(lab, pod, web.address(), TARGET)
    lab.delete([policy, service])
    blocked(lab, pod, web.address(), TARGET)
    lab.delete_pod(pod)


def query_the_agent(lab, node):
    for verdict in ("FORWARDED", "DROPPED"):
        wait_for(lambda v=verdict: lab.flows(node, "--verdict", v), f"a {verdict} flow on {node}")
    for command in ("status", "endpoints", "services", "connections"):
        assert lab.weft(node, command)
    ends = "--from", f"shop/client-{node}", "--to", f"shop/web-{node}"
    assert lab.weft(node, "explain", *ends, "--port", str(TARGET))
    assert lab.metrics(node).value("weft_endpoints") == 3


def test_pods_services_policy_flows_and_a_restart_leave_no_report(make_lab):
    lab = make_lab(control="api", dual_stack=True, install=False, settings=SETTINGS)
    for node in lab.nodes:
        lab.start_agent(node, build=SANITIZED)
    workload = Workload(lab)
    add_and_remove_objects(lab, workload)

    with workload.undisturbed():
        stop_cleanly(lab, "node1")
        lab.start_agent("node1", build=SANITIZED)
    add_and_remove_objects(lab, workload)

    for node in lab.nodes:
        query_the_agent(lab, node)
    for node in lab.nodes:
        stop_cleanly(lab, node)


@pytest.mark.parametrize(
    ("under", "number", "report"),
    [
        # Without these roots, memory that only a global variable points to counts as leaked.
        (["env", "LSAN_OPTIONS=use_globals=0"], signal.SIGTERM, "LeakSanitizer"),
        ([], signal.SIGSEGV, "AddressSanitizer"),
    ],
    ids=["leak", "crash"],
)
def test_a_report_fails_the_check(make_lab, under, number, report):
    lab = make_lab(nodes=1, control="files", install=False)
    lab.start_agent("node1", build=SANITIZED, under=under)
    with pytest.raises(AssertionError, match=f"ERROR: {report}"):
        stop_cleanly(lab, "node1", number)
