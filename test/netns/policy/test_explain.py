"""`weft explain -f`, as a team runs it in its own CI: no cluster, and no root."""

import json
import os
import subprocess
from pathlib import Path

import pytest

WEFT = Path(__file__).parents[3] / "build/weft"
NOBODY = 65534

SHOP = """
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: shop}
spec: {template: {metadata: {labels: {app: web}}}}
---
apiVersion: v1
kind: Pod
metadata: {name: db-0, namespace: shop, labels: {app: db, role: primary}}
spec: {nodeName: node1, containers: [{name: db, ports: [{name: sql, containerPort: 5432}]}]}
status: {podIPs: [{ip: 10.244.1.5}, {ip: "fd00::5"}]}
---
apiVersion: v1
kind: Pod
metadata: {name: db-1, namespace: shop, labels: {app: db}}
spec: {nodeName: node2, containers: [{name: db, ports: [{name: sql, containerPort: 5433}]}]}
---
apiVersion: v1
kind: Pod
metadata: {name: scanner, namespace: tools}
---
apiVersion: v1
kind: Pod
metadata: {name: exporter, namespace: tools}
spec: {nodeName: node1, hostNetwork: true}
---
apiVersion: v1
kind: Node
metadata: {name: node1}
status: {addresses: [{type: InternalIP, address: 10.224.0.1}]}
---
apiVersion: v1
kind: Service
metadata: {name: db, namespace: shop}
spec:
  type: LoadBalancer
  clusterIP: 10.96.0.5
  selector: {app: db}
  ports: [{port: 5000, targetPort: sql, nodePort: 30500}]
  loadBalancerSourceRanges: [192.0.2.0/24]
status: {loadBalancer: {ingress: [{ip: 203.0.113.5}]}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: closed, namespace: shop}
spec: {podSelector: {}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: primary, namespace: shop}
spec:
  podSelector: {matchLabels: {role: primary}}
  ingress:
    - from: [{ipBlock: {cidr: 0.0.0.0/0, except: [10.0.0.0/8]}}]
    - from: [{podSelector: {matchLabels: {app: web}}}]
      ports: [{port: sql}]
---
apiVersion: policy.networking.k8s.io/v1alpha2
kind: ClusterNetworkPolicy
metadata: {name: guard}
spec:
  tier: Admin
  priority: 5
  subject: {namespaces: {}}
  ingress:
    - name: no-tools
      action: Deny
      from: [{namespaces: {matchLabels: {kubernetes.io/metadata.name: tools}}}]
"""


def run(source, target, port, *more, manifests=SHOP):
    """By descriptor, since the build folder may be closed to other users."""
    arguments = ["weft", "explain", "-f", "-", "--from", source, "--to", target, "--port", port]
    with WEFT.open("rb") as program:
        return subprocess.run(
            [*arguments, *more],
            executable=f"/proc/self/fd/{program.fileno()}",
            pass_fds=[program.fileno()],
            input=manifests,
            user=NOBODY if os.geteuid() == 0 else None,
            capture_output=True,
            text=True,
            check=False,
        )


def answer(*question):
    return json.loads(run(*question, "-o", "json").stdout)


@pytest.mark.parametrize(
    ("source", "target", "port", "reason"),
    [
        ("shop/web", "shop/db-0", "5432", None),
        ("shop/web", "fd00::5", "5432/TCP", None),
        ("shop/web", "shop/db-0", "5432/udp", "POLICY_DENIED"),
        ("shop/web", "shop/db-0", "icmp", "POLICY_DENIED"),
        ("192.0.2.1", "shop/db-0", "icmp", None),
        ("tools/scanner", "shop/db-0", "5432", "POLICY_DENY"),
        ("tools/exporter", "shop/db-0", "22", None),
        ("tools/exporter", "shop/db-1", "22", "POLICY_DENIED"),
        ("shop/db-1", "shop/db-1", "22", None),
        ("shop/web", "svc/shop/db", "5001", "SERVICE_BACKEND_NOT_FOUND"),
        ("198.51.100.1", "203.0.113.5", "5000", "DENIED_BY_LB_SRC_RANGE_CHECK"),
        ("shop/web", "168.63.129.16", "80", "WIRESERVER_BLOCKED"),
        ("shop/web", "168.63.129.16", "53/udp", None),
    ],
)
def test_the_exit_status_is_the_verdict(source, target, port, reason):
    done = run(source, target, port, "-o", "json")
    found = json.loads(done.stdout)
    expected = (1, "DROPPED", reason) if reason else (0, "FORWARDED", None)
    assert (done.returncode, found["verdict"], found.get("reason")) == expected


@pytest.mark.parametrize(
    ("target", "port"), [("svc/shop/db", "5000"), ("10.96.0.5", "5000"), ("10.224.0.1", "30500")]
)
def test_each_backend_of_a_service_is_judged_at_its_own_port(target, port):
    found = answer("shop/web", target, port)
    paths = [
        (p["destination"]["pod"], p["destination"]["port"], p["verdict"]) for p in found["paths"]
    ]
    assert paths == [("shop/db-0", 5432, "FORWARDED"), ("shop/db-1", 5433, "DROPPED")]
    assert (found["verdict"], found["service"]) == ("DROPPED", "shop/db")


def test_it_names_the_deciding_rule_or_every_isolating_policy():
    def deciders(port):
        ingress = answer("shop/web", "shop/db-0", port)["paths"][0]["ingress"]
        return [(policy["name"], policy.get("rule")) for policy in ingress["decidedBy"]]

    assert deciders("5432") == [("primary", 1)]
    assert deciders("22") == [("closed", None), ("primary", None)]


def test_the_text_walks_through_the_tiers():
    assert run("tools/scanner", "shop/db-0", "5432").stdout == (
        "tools/scanner -> shop/db-0 (10.244.1.5) 5432/TCP\n"
        "  egress: FORWARDED\n"
        "    Admin          no policy selects the pod\n"
        "    NetworkPolicy  no policy selects the pod\n"
        "    Baseline       no policy selects the pod\n"
        "  ingress: DROPPED\n"
        '    Admin          denied by guard, ingress[0] "no-tools"\n'
        "    NetworkPolicy  not reached\n"
        "    Baseline       not reached\n"
        "\n"
        "DROPPED: a policy rule denies this (POLICY_DENY)\n"
    )


@pytest.mark.parametrize(
    ("source", "target", "port", "cause"),
    [
        ("shop/wbe", "shop/db-0", "80", "did you mean shop/web?"),
        ("web", "shop/db-0", "80", "expected NAMESPACE/NAME"),
        ("shop/web", "svc/shop/none", "80", "there is no Service shop/none"),
        ("svc/shop/db", "shop/web", "80", "name one of its pods"),
        ("192.0.2.1", "fd00::5", "80", "no address family in common"),
        *(
            ("shop/web", "shop/db-0", port, "expected 1 to 65535")
            for port in ("0", "65536", "80x", "80/", "80/icmp", "", "9" * 40)
        ),
    ],
)
def test_a_bad_question_is_not_taken_for_a_verdict(source, target, port, cause):
    done = run(source, target, port)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr


def test_a_mistyped_policy_is_an_error_with_its_line():
    text = SHOP.replace("ports: [{port: sql}]", "port: sql")
    done = run("shop/web", "shop/db-0", "80", manifests=text)
    line = text.splitlines().index("      port: sql") + 1
    assert done.returncode == 2
    assert f"standard input:{line}:" in done.stderr


def test_files_from_windows_read_alike():
    text = "\ufeff# saved by Notepad\n---\n" + SHOP.replace("\n", "\r\n") + "---\r\n"
    assert run("shop/web", "shop/db-0", "5432", manifests=text).returncode == 0
