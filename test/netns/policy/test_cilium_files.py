"""What Cilium's policies mean, by `weft explain -f` and `weft policy check`. It needs no lab."""

import json
import subprocess
from pathlib import Path

import pytest

WEFT = Path(__file__).parents[3] / "build/weft"
CLUSTER = """
{kind: Namespace, metadata: {name: far, labels: {team: red}}}
---
{kind: Node, metadata: {name: n1}, status: {addresses: [{type: InternalIP, address: 10.0.0.1}]}}
---
{kind: Node, metadata: {name: n2}, status: {addresses: [{type: InternalIP, address: 10.0.0.2}]}}
---
kind: Pod
metadata: {name: me, labels: {app: me}}
spec: {nodeName: n1}
status: {podIP: 10.1.0.1}
---
{kind: Pod, metadata: {name: near, labels: {app: a}}, status: {podIP: 10.1.0.2}}
---
kind: Pod
metadata: {namespace: far, name: far, labels: {app: a}}
spec: {serviceAccountName: robot}
status: {podIP: 10.1.0.3}
---
{kind: Service, metadata: {namespace: far, name: svc}, spec: {selector: {app: a}}}
---
kind: EndpointSlice
metadata: {name: kubernetes, labels: {kubernetes.io/service-name: kubernetes}}
addressType: IPv4
endpoints: [{addresses: [198.51.100.1]}]
---
{kind: CiliumCIDRGroup, metadata: {name: g, labels: {a: b}}, spec: {externalCIDRs: [0.0.0.0/0]}}
---
"""
TARGETS = {
    "host": "10.0.0.1",
    "node": "10.0.0.2",
    "near": "10.1.0.2",
    "far": "10.1.0.3",
    "api": "198.51.100.1",
    "world": "192.0.2.1",
}
ALL = " ".join(TARGETS)
PORT = "toPorts: [{ports: [{port: '80'}]}]"
HTTP = "toPorts: [{ports: [{port: '80', protocol: TCP}], rules: {http: [{path: /}]}}]"
OPEN = "enableDefaultDeny: {egress: false}"


def weft(*argv, text):
    return subprocess.run([WEFT, *argv], input=text, capture_output=True, text=True, check=False)


def policy(rules, kind="CiliumNetworkPolicy", subject="endpointSelector: {matchLabels: {app: me}}"):
    head = f"apiVersion: cilium.io/v2, kind: {kind}, metadata: {{name: p}}"
    return f"{{{head}, spec: {{{subject}, {rules}}}}}\n"


def explained(text, to):
    question = "--from", "default/me", "--to", to, "--port", "80"
    return weft("explain", "-f", "-", *question, text=CLUSTER + text)


def reached(text):
    done = {name: explained(text, address) for name, address in TARGETS.items()}
    assert not any(each.stderr for each in done.values()), done
    return " ".join(name for name, each in done.items() if each.returncode == 0)


def endpoints(labels):
    return f"egress: [{{toEndpoints: [{{matchLabels: {{{labels}}}}}]}}]"


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ("egress: [{}]", ""),
        ("egress: [], enableDefaultDeny: {egress: true}", ALL),
        (f"egress: [{{{PORT}}}]", ALL),
        ("egress: [{toPorts: [{ports: [{port: '0'}]}]}]", ALL),
        ("egress: [{toPorts: [{ports: [{port: '80', protocol: UDP}]}]}]", ""),
        ("egress: [{toPorts: [{ports: []}]}]", ""),
        ("egress: [{icmps: [{fields: [{type: 80}]}]}]", ""),
        (f"egress: [{{toEndpoints: [], {PORT}}}]", ""),
        (f"egress: [{{toEntities: [], {PORT}}}]", ""),
        (f"egress: [{{toCIDR: [], {PORT}}}]", ""),
        (endpoints(""), "near"),
        (endpoints("'any:app': a"), "near"),
        (endpoints("'k8s:app': a, 'k8s:io.kubernetes.pod.namespace': far"), "far"),
        (endpoints("io.cilium.k8s.namespace.labels.team: red"), "far"),
        (endpoints("io.cilium.k8s.policy.serviceaccount: robot"), ""),
        (endpoints("io.cilium.k8s.policy.serviceaccount: default"), "near"),
        (endpoints("io.cilium.k8s.policy.cluster: default"), "near"),
        (endpoints("io.cilium.k8s.policy.cluster: other"), ""),
        (endpoints("'reserved:host': ''"), "host"),
        (
            "egress: [{toEndpoints: [{matchExpressions: "
            "[{key: io.kubernetes.pod.namespace, operator: NotIn, values: [x]}]}]}]",
            "near far",
        ),
        ("egress: [{toEntities: [all]}]", ALL),
        ("egress: [{toEntities: [cluster]}]", "host node near far api"),
        ("egress: [{toEntities: [world]}]", "api world"),
        ("egress: [{toEntities: [remote-node, kube-apiserver]}]", "node api"),
        (f"egress: [{{toEntities: [none, init, health, ingress, world-ipv6], {PORT}}}]", ""),
        ("egress: [{toNodes: [{}]}]", "node"),
        ("egress: [{toCIDR: [0.0.0.0/0]}]", "api world"),
        ("egress: [{toCIDR: [192.0.2.1]}]", "world"),
        ("egress: [{toCIDRSet: [{cidrGroupRef: g, except: [192.0.2.0/24]}]}]", "api"),
        ("egress: [{toCIDRSet: [{cidrGroupSelector: {matchLabels: {a: b}}}]}]", "api world"),
        (f"egress: [{{toCIDRSet: [{{cidrGroupRef: missing}}], {PORT}}}]", ""),
        ("egress: [{toServices: [{k8sService: {serviceName: svc}}]}]", "far"),
        (f"egress: [{{toServices: [{{k8sService: {{serviceName: missing}}}}], {PORT}}}]", ""),
        ("egressDeny: [{toEntities: [world]}]", ""),
        (f"egressDeny: [{{toCIDR: [10.0.0.0/8]}}], {OPEN}", ALL),
        (f"egressDeny: [{{}}], {OPEN}", ALL),
        ("egress: [{toEntities: [all]}], egressDeny: [{toEntities: [cluster]}]", "world"),
        (f"egress: [{{{HTTP}}}]", ""),
        (f"egress: [{{{HTTP}}}, {{toEntities: [host]}}]", "host"),
        (f"egress: [{{toEntities: [cluster], {HTTP}}}], {OPEN}", "world"),
        ("egress: [{toEntities: [all], authentication: {mode: required}}]", ""),
        (f"egress: [{{toGroups: [{{aws: {{region: x}}}}], {PORT}}}]", ""),
    ],
)
def test_what_a_policy_allows(rules, expected):
    assert reached(policy(rules)) == expected


def test_a_cluster_wide_selector_takes_every_pod_and_nothing_else():
    assert reached(policy(endpoints(""), "CiliumClusterwideNetworkPolicy")) == "near far"


def test_a_subject_stays_in_its_namespace():
    subject = "endpointSelector: {matchLabels: {'k8s:io.kubernetes.pod.namespace': far}}"
    assert reached(policy("egress: [{}]", subject=subject)) == ""


def test_a_deny_in_specs_beats_a_network_policy_and_explain_names_it():
    text = """
kind: CiliumNetworkPolicy
metadata: {name: z}
specs:
  - {endpointSelector: {matchLabels: {app: other}}, egressDeny: [{toEntities: [all]}]}
  - {endpointSelector: {}, egressDeny: [{toEntities: [host]}, {toEntities: [world]}]}
---
kind: NetworkPolicy
metadata: {name: a}
spec: {podSelector: {}, policyTypes: [Egress], egress: [{}]}
"""
    assert reached(text) == "node near far"
    said = "denied by CiliumNetworkPolicy default/z, specs[1].egressDeny[1]"
    assert said in explained(text, TARGETS["world"]).stdout


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (policy(f"egress: [{{{HTTP}}}]"), "egress[0]: rules.http needs a proxy"),
        (policy("egress: [{toPorts: [{serverNames: [a.b]}]}]"), "serverNames needs a proxy"),
        (policy("ingress: [{authentication: {mode: required}}]"), "no mutual authentication"),
        (policy("ingress: [{fromRequires: [{}]}]"), "denies every pod"),
        (policy("ingress: [{}]", subject="nodeSelector: {}"), "no host firewall"),
        (policy(endpoints("pod-template-hash: x")), "Cilium ignores by default"),
        (policy(endpoints("kubernetes.io/cluster-service: 'true'")), "Cilium ignores by default"),
        (policy("egress: [{toEntities: [host], toCIDR: [10.0.0.0/8]}]"), "an item of its own"),
        (policy("egress: [{toEntities: [host], toPort: []}]"), 'did you mean "toPorts"'),
        ("{apiVersion: projectcalico.org/v3, kind: NetworkPolicy}", "does not enforce this kind"),
    ],
)
def test_check_says_why_a_policy_differs(text, why):
    done = weft("policy", "check", "-f", "-", "-o", "json", text=f"{text}\n---\n{policy(OPEN)}")
    report = json.loads(done.stdout)
    assert (done.returncode, report["same"], report["differing"]) == (1, 1, 1)
    assert why in report["policies"][0]["differences"][0]


@pytest.mark.parametrize(
    "rules",
    [
        "ingress: [{fromEntities: [world]}]",
        "ingress: [{fromEntities: [host]}, {fromCIDR: [192.0.2.0/24]}, {fromEndpoints: [{}]}]",
        endpoints("app.kubernetes.io/name: a"),
    ],
)
def test_check_finds_no_difference_where_there_is_none(rules):
    assert weft("policy", "check", "-", text=policy(rules)).returncode == 0


DOOR = """
kind: Service
metadata: {name: door}
spec: {type: NodePort, selector: {app: me}, ports: [{port: 80, nodePort: 30080}]}
---
"""
BY_NODE_ADDRESS = """
kind: NetworkPolicy
metadata: {name: p}
spec: {podSelector: {}, ingress: [{from: [{ipBlock: {cidr: 10.0.0.2/32}}]}]}
"""


@pytest.mark.parametrize(
    ("text", "status"),
    [
        (policy("ingress: [{fromEntities: [world]}]"), 0),
        (policy("ingress: [{fromCIDR: [0.0.0.0/0]}]"), 0),
        (policy("ingress: [{fromEntities: [world-ipv6]}]"), 1),
        (policy("ingress: [{fromEntities: [cluster]}]"), 1),
        (policy("ingress: [{fromCIDR: [192.0.2.0/24, 10.0.0.0/8]}]"), 1),
        (policy("ingress: [{fromEntities: [all]}], ingressDeny: [{fromEntities: [world]}]"), 1),
        (BY_NODE_ADDRESS, 0),
    ],
)
def test_a_forwarded_client_is_the_world_to_ciliums_kinds_alone(text, status):
    question = "--from", "192.0.2.1", "--to", "10.0.0.2", "--port", "30080"
    done = weft("explain", "-f", "-", *question, text=CLUSTER + DOOR + text)
    assert (done.returncode, done.stderr) == (status, ""), done.stdout
    assert "see the address of n2" in done.stdout


def test_check_exits_0_if_all_are_the_same_and_2_without_an_answer():
    same = weft("policy", "check", "-", text=CLUSTER + policy("egress: [{toEntities: [world]}]"))
    assert (same.returncode, same.stdout.split()[0]) == (0, "SAME")
    for text in (CLUSTER, "{", policy(OPEN, "CiliumNetworkPolicies")):
        assert weft("policy", "check", "-", text=text).returncode == 2
