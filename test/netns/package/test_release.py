"""One release's life, in order: applied by OpenTofu from a registry, used, upgraded and removed."""

import contextlib
import itertools
import json
import re
import socket
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import packaging_tools as tools
from packaging_tools import AGENTS, REGISTRY, VERSION
from traffic import Stream, http_get, probe, reaches, serve
from weftlab import manifests, plan, programs, wait_for
from weftlab.agents import exchange
from weftlab.kubelet import CHART, IMAGES
from weftlab.relay import join_sockets

pytestmark = [pytest.mark.slow, pytest.mark.lab(control="kubelet", install=False)]

NEXT_VERSION = "99.0.0"
SLOW_REGISTRY = f"{plan.CONTROL[0]}:5001"
PULL_SECONDS = 60
ROOT_MODULE = """
variable "image" { type = any }
variable "values" { type = any }
provider "helm" { kubernetes = { config_path = "%s" } }
module "weft" {
  source   = "../modules/release"
  pod_cidr = "10.244.0.0/16"
  ingress  = true
  image    = var.image
  values   = [yamlencode(var.values)]
}
"""


def publish(lab):
    programs.install("deploy", "push")
    programs.make("image")
    programs.make(f"{programs.BUILD.relative_to(programs.ROOT)}/images/traefik.tar")
    tools.start_registry(lab)
    tools.copy_to_registry(lab, IMAGES / "traefik.tar", "traefik:1")
    push = (programs.ROOT / "tools/image/push.py", "--plain-http", REGISTRY, IMAGES / "weft.tar")
    output = lab.run("control", *push, env=lab.control.client_environment(), timeout=300).stdout
    return dict(line.split("@") for line in output.splitlines())


@pytest.fixture(scope="module")
def release(lab, tmp_path_factory):
    digests = publish(lab)
    lab.kubectl("apply", "--server-side", "-f", tools.gateway_api_crds())
    lab.kubelets.add_dns()
    states = {node: tools.node_state(lab, node) for node in lab.nodes}
    assert [lab.kubelets.readiness(node)["status"] for node in lab.nodes] == ["False", "False"]

    tofu = tools.Tofu(lab, tmp_path_factory.mktemp("tofu"))
    (tofu.root / "lab").mkdir()
    (tofu.root / "lab/main.tf").write_text(ROOT_MODULE % lab.control.kubeconfig)
    traefik = {"repository": f"{REGISTRY}/traefik", "tag": "1"}
    variables = {
        "image": {
            "repository": f"{REGISTRY}/weft",
            "digest": digests[f"{REGISTRY}/weft:{VERSION}"],
        },
        "values": {
            "apiServer": f"{plan.CONTROL[0]}:{plan.API_PORT}",
            "ingress": {"image": traefik, "nginxClassName": "nginx"},
            "readers": {"enabled": True, "subjects": [{"kind": "User", "name": "reader"}]},
        },
    }
    (tofu.root / "lab/terraform.tfvars.json").write_text(json.dumps(variables))
    tofu.init("lab")
    with ThreadPoolExecutor() as pool:
        applying = pool.submit(tofu, "lab", "apply", "-auto-approve")
        service = "kube-system/weft-ingress"
        wait_for(lambda: applying.done() or lab.find("Service", service), service, 300)
        balancer = None if applying.done() else lab.load_balancer(service)
        applying.result()
    lab.kubelets.wait_for_deployment("kube-system/coredns")
    web, client = tools.deploy_web(lab, "node2"), tools.deploy(lab, "client", "node1")
    return SimpleNamespace(
        tofu=tofu, digests=digests, states=states, balancer=balancer, web=web, client=client
    )


def test_one_apply_ends_in_a_passing_helm_test_and_an_empty_plan(lab, release):
    lab.kubelets.helm("test", "weft")
    assert "No changes." in release.tofu("lab", "plan", "-detailed-exitcode").stdout


def test_the_sbom_lists_the_images_libraries(lab, release):
    (digest,) = (digest for name, digest in release.digests.items() if name.endswith(".sbom"))

    def get(path):
        accept = {"Accept": "application/vnd.oci.image.manifest.v1+json"}
        reply = http_get(lab, "outside", plan.CONTROL[0], 5000, f"/v2/weft/{path}", accept, 30)
        return json.loads(reply[1])

    sbom = get(f"blobs/{get(f'manifests/{digest}')['layers'][0]['digest']}")
    assert {"weft", "libc6", "libbpf1", "libssl3"} <= {item["name"] for item in sbom["packages"]}


ROUTES = """
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: web, namespace: default}
spec:
  ingressClassName: weft
  tls: [{hosts: [ingress.test], secretName: web}]
  rules:
    - host: ingress.test
      http:
        paths: [{path: /, pathType: Prefix, backend: {service: {name: web, port: {number: 80}}}}]
---
apiVersion: networking.k8s.io/v1
kind: IngressClass
metadata: {name: nginx}
spec: {controller: k8s.io/ingress-nginx}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: old, namespace: default}
spec:
  ingressClassName: nginx
  tls: [{hosts: [nginx.test], secretName: web}]
  rules:
    - host: nginx.test
      http:
        paths: [{path: /, pathType: Prefix, backend: {service: {name: web, port: {number: 80}}}}]
---
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata: {name: web, namespace: default}
spec:
  gatewayClassName: weft
  listeners:
    - {name: http, protocol: HTTP, port: 80}
    - {name: https, protocol: HTTPS, port: 443, tls: {certificateRefs: [{name: web}]}}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {name: web, namespace: default}
spec:
  parentRefs: [{name: web}]
  hostnames: [gateway.test]
  rules: [{backendRefs: [{name: web, port: 80}]}]
"""


@pytest.fixture(scope="module")
def request_site(lab, release):
    lab.control.issue("web", "/CN=web", "DNS:ingress.test", "DNS:gateway.test", "DNS:nginx.test")
    pki = lab.control.pki
    lab.kubectl("create", "secret", "tls", "web", f"--cert={pki}/web.crt", f"--key={pki}/web.key")
    lab.kubectl("apply", "-f", "-", input=ROUTES)
    wait_for(release.balancer.probe, "a node to pass the balancer's probe")
    context = ssl.create_default_context(cafile=pki / "ca.crt")

    def request(host, tls):
        """The status and the body's words, or None if there is no reply."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stream = stack.enter_context(lab.socket("outside"))
            stream.settimeout(3)
            stream.connect((release.balancer.address(), 443 if tls else 80))
            if tls:
                stream = stack.enter_context(context.wrap_socket(stream, server_hostname=host))
            response, body = exchange(stream, "GET", "/cgi-bin/who", headers={"Host": host})
            return response.status, body.decode().split()
        return None

    return request


@pytest.mark.parametrize(
    ("host", "tls"),
    [
        ("ingress.test", False),
        ("ingress.test", True),
        ("gateway.test", False),
        ("gateway.test", True),
        ("nginx.test", True),
    ],
)
def test_outside_reaches_a_pod_which_sees_its_address(lab, request_site, host, tls):
    def answered():
        reply = request_site(host, tls)
        assert reply and reply[0] == 200, reply
        return reply[1]

    server, _, forwarded_for = wait_for(answered, f"{host} to answer", 60)
    assert (server, forwarded_for) == ("web", lab.address("outside"))


def test_flows_show_both_legs_and_policy_applies_to_the_proxy(lab, request_site):
    def seen(*filters):
        return any(lab.flows(node, *filters) for node in lab.nodes)

    wait_for(lambda: request_site("ingress.test", False), "an answer")
    proxy = "kube-system/weft-ingress"
    wait_for(lambda: seen("--from-ip", lab.address("outside"), "--to-pod", proxy), "the first leg")
    wait_for(lambda: seen("--from-pod", proxy, "--to-pod", "default/web"), "the second leg")
    lab.apply(manifests.network_policy("default/closed", podSelector={}))
    wait_for(lambda: not request_site("ingress.test", False), "the policy to apply")
    wait_for(lambda: seen("--from-pod", proxy, "--verdict", "DROPPED"), "the drop")


def test_a_reader_sees_flows_and_cannot_enter_the_agent(lab, release):
    env = {"KUBECONFIG": str(lab.control.issue("reader", "/CN=reader"))}
    plugin = lab.directory / "kubectl-weft"
    plugin.symlink_to(programs.BUILD / "weft")
    wait_for(lambda: tools.fetch_from(lab, "client", "web"), "traffic")
    command = ("control", plugin, "flows", "--from-pod", "default/client")
    wait_for(lambda: "default/web" in lab.run(*command, env=env).stdout, "a flow")
    agent = tools.pods(lab, AGENTS)[0]["metadata"]["name"]
    enter = (programs.find("kubectl"), "-n", "kube-system", "exec", agent, "--", "weft", "status")
    env = lab.control.client_environment() | env
    assert "Forbidden" in lab.run("control", *enter, env=env, check=False).stderr


def start_slow_registry(lab):
    """Relays to the registry, but keeps each node waiting for a minute first."""
    listener = lab.socket("control")
    listener.bind((plan.CONTROL[0], 5001))
    listener.listen()
    lab.defer(listener.close)
    opens_at = {}

    def relay(client, address):
        opens_at.setdefault(address, time.monotonic() + PULL_SECONDS)
        time.sleep(max(opens_at[address] - time.monotonic(), 0))
        with client, lab.socket("control") as server, contextlib.suppress(OSError):
            server.connect((plan.CONTROL[0], 5000))
            join_sockets(client, server)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                client, (address, _) = listener.accept()
                threading.Thread(target=relay, args=(client, address), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    lab.defer(lambda: listener.shutdown(socket.SHUT_RDWR))
    for node in lab.nodes:
        tools.allow_plain_http(lab, node, SLOW_REGISTRY)
    return opens_at


@contextlib.contextmanager
def nothing_is_lost(lab, release):
    """Keeps open and new connections going, from a pod and through a balancer that probes."""
    client = tools.sandbox(lab, release.client)
    serve(lab, tools.sandbox(lab, release.web), 9000)
    ports = [(9000, 9000, "TCP"), (9000, 9000, "UDP")]
    lab.apply(manifests.service("default/load", {"app": "web"}, ports, type="LoadBalancer"))
    balancer = lab.load_balancer("default/load")
    paths = [(client, lab.cluster_ip("default/load")), ("outside", balancer.address())]
    wait_for(lambda: all(probe(lab, *path, 9000) for path in paths * 4), "both paths, both nodes")
    streams = [Stream(lab, *path, 9000, kind) for path in paths for kind in ("tcp", "udp")]
    done, fresh, health = threading.Event(), [], []

    def repeat(seconds, action):
        while not done.wait(seconds):
            action()

    with ThreadPoolExecutor() as pool:
        for stream in streams:
            stream.start(timeout=10)
        connect = lambda: fresh.extend(probe(lab, *p, 9000, timeout=10) for p in paths)  # noqa: E731
        jobs = [
            pool.submit(repeat, 0.02, connect),
            pool.submit(repeat, 5, lambda: health.append({*filter(is_healthy(lab), lab.nodes)})),
        ]
        try:
            yield
        finally:
            done.set()
    for job in jobs:
        job.result()
    kept = [reply for stream in streams for reply in stream.stop()]
    print(f"{len(fresh)} new connections, {len(kept)} exchanges on open ones")
    assert fresh and [reply for reply in fresh + kept if not reply] == []
    for first, second in itertools.pairwise(health):
        assert first | second == set(lab.nodes), "a node failed two probes in a row"


def is_healthy(lab):
    def check(node):
        with contextlib.suppress(OSError):
            return (
                http_get(lab, "outside", lab.address(node), 10256, "/healthz", timeout=5)[0] == 200
            )
        return False

    return check


def agent_versions(lab):
    return {lab.weft(node, "status")["version"] for node in lab.nodes}


def finish_rollout(lab):
    lab.kubectl("-n", "kube-system", "rollout", "status", "daemonset/weft")
    wait_for(lambda: len(tools.pods(lab, AGENTS)) == len(lab.nodes), "old agents to go", 120)


def test_an_upgrade_with_a_slow_pull_and_a_rollback_lose_nothing(lab, release):
    build = programs.BUILD / "next"
    settings = (f"BUILD={build}", f"VERSION={NEXT_VERSION}", "CFLAGS=-O1")
    subprocess.run(["make", "-s", "-C", programs.ROOT, *settings, "image"], check=True)
    tools.copy_to_registry(lab, build / "images/weft.tar", f"weft:{NEXT_VERSION}")
    pulls = start_slow_registry(lab)
    image = f"image.repository={SLOW_REGISTRY}/weft,image.tag={NEXT_VERSION},image.digest="
    published = (f"oci://{REGISTRY}/charts/weft", "--version", VERSION, "--plain-http")

    with nothing_is_lost(lab, release):
        lab.kubelets.helm(
            *("upgrade", "weft", *published, "--reuse-values", "--set", image),
            *("--set", "readers.enabled=false,config.tables.frontends=5000"),
        )
        finish_rollout(lab)
        assert agent_versions(lab) == {NEXT_VERSION} and len(pulls) == 2
        lab.kubelets.helm("rollback", "weft")
        finish_rollout(lab)
        assert agent_versions(lab) == {VERSION}


def test_a_bad_upgrade_shows_its_cause_and_the_old_agent_carries_on(lab, release):
    lab.kubelets.helm("upgrade", "weft", CHART, "--reuse-values", "--set", "config.uplinks={nic9}")
    describe = ("-n", "kube-system", "describe", "pods", "-l", AGENTS)
    cause = re.compile(r"Last State:.*Message:.*nic9.*Exit Code", re.DOTALL)
    wait_for(lambda: cause.search(lab.kubectl(*describe)), "the cause to show", 120)
    for node in lab.nodes:
        tools.deploy(lab, f"on-{node}", node)
    lab.kubelets.helm("rollback", "weft")
    finish_rollout(lab)


def test_an_agent_that_never_gets_ready_does_not_cost_the_old_one_its_pod(lab, release):
    """The new pod must not turn Ready by probing the old agent while it waits."""

    def agents():
        return {pod["metadata"]["name"]: pod for pod in tools.pods(lab, AGENTS)}

    def hands_back():
        pods = agents()
        for name in old:
            if name not in pods or "deletionTimestamp" in pods[name]["metadata"]:
                pytest.fail(f"the old pod {name} was deleted")
        statuses = (pods[name]["status"].get("containerStatuses", []) for name in pods.keys() - old)
        return any(status["restartCount"] for each in statuses for status in each)

    old = set(agents())
    nowhere = f"apiServer={plan.CONTROL[0]}:1"
    lab.kubelets.helm("upgrade", "weft", CHART, "--reuse-values", "--set", nowhere)
    wait_for(hands_back, "the new agent to give up", 300)
    lab.kubelets.helm("rollback", "weft")
    finish_rollout(lab)
    assert set(agents()) == old
    for node in lab.nodes:
        tools.deploy(lab, f"after-{node}", node)


def test_helm_uninstall_leaves_traffic_flowing(lab, release):
    lab.kubelets.helm("uninstall", "weft")
    wait_for(lambda: not tools.pods(lab, AGENTS), "the agents to go", 120)
    serve(lab, tools.sandbox(lab, release.web), 9000)
    reaches(lab, tools.sandbox(lab, release.client), release.web["status"]["podIP"], 9000)
    assert tools.fetch_from(lab, "client", "web")[0] == "web"


def test_uninstalling_on_request_restores_the_nodes(lab, release):
    published = (f"oci://{REGISTRY}/charts/weft", "--version", VERSION, "--plain-http", "--wait")
    server = f"apiServer={plan.CONTROL[0]}:{plan.API_PORT}"
    lab.kubelets.helm("upgrade", "--install", "weft", *published, "--set", server)
    lab.kubelets.helm("upgrade", "weft", *published, "--set", "uninstall=true")
    lab.kubectl("-n", "kube-system", "rollout", "status", "daemonset/weft-uninstall")
    lab.kubelets.helm("uninstall", "weft", "--wait")
    for node, state in release.states.items():
        tools.wait_for_state(lab, node, state)
