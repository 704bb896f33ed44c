"""An agent that has lost its records adopts the running pods from the kernel and their Pods."""

import json
import shutil
import threading

import pytest

from api_proxy import PORT, ApiProxy
from sandboxes import (
    RECORDS,
    Sandbox,
    ask,
    assert_error,
    endpoints,
    leftovers,
    pod_object,
    wait_until_empty,
)
from tables import PINS
from traffic import TIMEOUT, probe, reaches, serve
from weftlab import manifests, wait_for
from workload import SETTINGS, Workload

pytestmark = pytest.mark.lab(control="files", dual_stack=True, settings=SETTINGS)

CLOSED = manifests.network_policy("shop/closed", policyTypes=["Egress"])


def lose_records(lab):
    lab.kill_agent("node1")
    shutil.rmtree(lab.path("node1", RECORDS))


def lose_records_and_table(lab):
    lose_records(lab)
    lab.run("node1", "rm", f"{PINS}/weft_endpoints")


def described(lab):
    keys = ("name", "addresses", "mac", "portMappings", "state", "ingressPolicy", "egressPolicy")
    return sorted(([entry[key] for key in keys] for entry in endpoints(lab)), key=str)


def wait_for_states(lab, *states):
    wait_for(lambda: [entry["state"] for entry in endpoints(lab)] == list(states), str(states))


@pytest.mark.parametrize("lose", [lose_records, lose_records_and_table])
def test_running_pods_are_adopted_with_their_policy_and_host_ports(lab, lose):
    workload = Workload(lab)
    before, addresses = described(lab), ask(lab, "node1", "/v1/ipam")["allocated"]
    with workload.undisturbed():
        lose(lab)
        lab.start_agent("node1")
        assert described(lab) == before
    assert sorted(ask(lab, "node1", "/v1/ipam")["allocated"]) == sorted(addresses)

    records = [json.loads(path.read_text()) for path in lab.path("node1", RECORDS).iterdir()]
    assert sorted(len(record["portMappings"]) for record in records) == [0, 0, 2]


def test_a_name_too_long_for_an_alias_is_found_by_its_address(lab):
    wait_until_empty(lab)
    name = "shop/" + "n" * 253
    serve(lab, "outside", 7001)
    box = Sandbox(lab, pod=name).add()
    pod = lab.manifest_folder / "long.json"
    pod.write_text(json.dumps(pod_object(name, address=box.address())))
    lab.defer(pod.unlink)
    lab.apply(CLOSED)
    lose_records_and_table(lab)
    lab.start_agent("node1")

    assert [(entry["name"], entry["egressPolicy"]) for entry in endpoints(lab)] == [
        (name[5:], True)
    ]
    lab.delete(CLOSED)
    reaches(lab, box, lab.address("outside"), 7001)
    box.delete()


def test_a_sandbox_without_a_pod_is_adopted_only_where_no_policy_might_select_it(lab):
    wait_until_empty(lab)
    serve(lab, "outside", 7001)
    strict = {"matchLabels": {"app": "strict"}}
    lab.apply(manifests.network_policy("shop/strict", podSelector=strict, policyTypes=["Egress"]))
    lab.apply(pod_object("shop/moved", labels={"app": "strict"}))
    free, moved = Sandbox(lab, pod="default/free").add(), Sandbox(lab, pod="shop/moved").add()
    lose_records_and_table(lab)
    lab.apply(pod_object("shop/moved", node="node2"))
    lab.start_agent("node1")

    wait_for_states(lab, "connected", "disconnected")
    assert "shop/moved was disconnected, because its record is lost" in lab.agent_log("node1")
    reaches(lab, free, lab.address("outside"), 7001)
    assert not probe(lab, moved, lab.address("outside"), 7001, timeout=0.3)
    free.delete()
    moved.delete()
    assert leftovers(lab) == {}


def test_a_sandbox_whose_mac_is_lost_too_is_reported(lab):
    wait_until_empty(lab)
    pod = lab.add_pod("default/web", "node1")
    lose_records_and_table(lab)
    lab.run("node1", "ip", "neighbour", "flush", "dev", pod.veth, "nud", "permanent")
    lab.start_agent("node1")
    wait_for_states(lab, "disconnected")
    assert "its MAC is unknown" in lab.agent_log("node1")


def test_the_agent_is_not_ready_while_a_pods_policy_does_not_fit(lab):
    wait_until_empty(lab)
    serve(lab, "outside", 7001, 7002)
    pod = lab.add_pod("shop/strict", "node1")
    lose_records_and_table(lab)
    ports = [{"port": port} for port in range(7001, 7101, 2)]
    lab.apply(
        manifests.network_policy("shop/many", policyTypes=["Egress"], egress=[{"ports": ports}])
    )
    lab.start_agent("node1", {"tables.rules": 16}, wait=False)

    wait_for(lambda: "cannot connect shop/strict again" in lab.agent_log("node1"), "the failure")
    assert_error(Sandbox(lab).call("ADD"), 11, "has not taken over")
    assert not ask(lab, "node1", "/v1/status")["ready"]
    assert probe(lab, pod, lab.address("outside"), 7001, timeout=10)

    lab.restart_agent("node1")
    assert probe(lab, pod, lab.address("outside"), 7001, timeout=10)
    assert probe(lab, pod, lab.address("outside"), 7002, timeout=0.3).outcome == TIMEOUT


def test_host_ports_outlast_a_list_of_pods_that_comes_after_the_services(make_lab):
    lab = make_lab(nodes=1)
    web = lab.add_pod("shop/web", "node1", ports=[{"containerPort": 80, "hostPort": 7070}])
    serve(lab, web, 80)
    binding = ("create", "clusterrolebinding", "proxied", "--clusterrole=cluster-admin")
    lab.kubectl(*binding, "--serviceaccount=default:default")
    token = lab.kubectl("create", "token", "default").strip()
    proxy, pods = ApiProxy(lab), threading.Event()

    def hook(request):
        request.headers["Authorization"] = f"Bearer {token}"
        if request.resource == "pods":
            pods.wait(120)

    proxy.hook = hook
    lose_records(lab)
    lab.start_agent("node1", {"apiServer": f"{proxy.address}:{PORT}"}, wait=False)
    for kind in ("nodes", "services", "endpointslices"):
        wait_for(lambda kind=kind: proxy.seen(lambda r: r.watches(kind)), f"the watch of {kind}")
    wait_for(lambda: "recovered shop/web" in lab.agent_log("node1"), "the agent to open")
    for _ in range(20):
        assert not lab.weft("node1", "status")["ready"]
        assert probe(lab, "outside", lab.address("node1"), 7070, timeout=10)
    pods.set()
    lab.agents.wait_until_ready("node1")
    assert probe(lab, "outside", lab.address("node1"), 7070, timeout=10)
