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


def policy(kind="NetworkPolicy", version="networking.k8s.io/v1", **spec):
    spec = {"podSelector": {}, "policyTypes": ["Ingress", "Egress"], **spec}
    return json.dumps(
        {"apiVersion": version, "kind": kind, "metadata": {"name": "p"}, "spec": spec}
    )


def workload(kind, name, **spec):
    spec["template"] = {"metadata": {"labels": {"app": name}}}
    if kind == "CronJob":
        spec = {"jobTemplate": {"spec": spec}}
    return json.dumps({"kind": kind, "metadata": {"name": name}, "spec": spec})


def in_shop(source, target, *documents, more=()):
    manifests = "\n---\n".join((workload("Deployment", "web"), *documents))
    return run(source, target, "80", "-n", "shop", *more, manifests=manifests)


def test_a_folder_without_manifests_gives_no_answer(tmp_path):
    (tmp_path / "closed.yaml.tpl").write_text(policy())
    question = ("--from", "192.0.2.2", "--to", "192.0.2.1", "--port", "80")
    command = [WEFT, "explain", "-f", tmp_path, *question]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, "no .yaml, .yml or .json file" in done.stderr) == (2, True)


def test_policies_in_subfolders_count(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "web.yaml").write_text(workload("Deployment", "web"))
    (tmp_path / "a/b/closed.yaml").write_text(policy())
    question = ("--from", "default/web", "--to", "192.0.2.1", "--port", "80")
    command = [WEFT, "explain", "-f", tmp_path, *question]
    assert subprocess.run(command, capture_output=True).returncode == 1
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert b"loop?" in subprocess.run(command, capture_output=True).stderr


@pytest.mark.parametrize(
    ("kind", "version"),
    [
        ("AdminNetworkPolicy", "policy.networking.k8s.io/v1alpha1"),
        ("BaselineAdminNetworkPolicy", "policy.networking.k8s.io/v1alpha1"),
        ("NetworkPolicy", "projectcalico.org/v3"),
        ("GlobalNetworkPolicy", "crd.projectcalico.org/v1"),
        ("NetworkPolicy", "networking.k8s.oi/v1"),
    ],
)
def test_a_policy_that_is_not_enforced_is_named(kind, version):
    done = in_shop("web", "192.0.2.1", policy(kind, version))
    assert done.returncode == 0
    assert f"Note: standard input:3: {kind} p ({version}) was left out" in done.stdout


@pytest.mark.parametrize(
    ("kind", "version", "meant"),
    [
        ("NetworkPolicies", "networking.k8s.io/v1", "NetworkPolicy"),
        ("NetwrokPolicy", "", "NetworkPolicy"),
        ("ClusterNetworkPolcy", "policy.networking.k8s.io/v1alpha2", "ClusterNetworkPolicy"),
        ("Namespce", "v1", "Namespace"),
        ("statefulset", "apps/v1", "StatefulSet"),
    ],
)
def test_a_misspelt_kind_is_an_error(kind, version, meant):
    done = in_shop("web", "192.0.2.1", policy(kind, version))
    assert done.returncode == 2
    assert f"standard input:3: there is no kind {kind}; did you mean {meant}?" in done.stderr


def test_other_kinds_are_skipped_quietly():
    kinds = ("Secret", "ServiceAccount", "Endpoints", "Role", "Ingress", "PodTemplate", "ConfigMap")
    done = in_shop("web", "192.0.2.1", *(f"kind: {kind}" for kind in kinds))
    assert done.returncode == 0 and "Note" not in done.stdout


@pytest.mark.parametrize(
    ("kind", "spec", "labels"),
    [
        ("Deployment", {}, {"pod-template-hash": None}),
        ("DaemonSet", {}, {"controller-revision-hash": None, "pod-template-generation": None}),
        (
            "StatefulSet",
            {"ordinals": {"start": 5}},
            {
                "statefulset.kubernetes.io/pod-name": "x-5",
                "apps.kubernetes.io/pod-index": "5",
                "controller-revision-hash": None,
            },
        ),
        ("Job", {}, {"job-name": "x", "batch.kubernetes.io/job-name": "x", "controller-uid": None}),
        ("Job", {"completionMode": "Indexed"}, {"batch.kubernetes.io/job-completion-index": "0"}),
        ("CronJob", {}, {"job-name": None, "batch.kubernetes.io/controller-uid": None}),
    ],
)
def test_a_workloads_pod_has_its_controllers_labels(kind, spec, labels):
    terms = [
        {"key": key, "operator": "In", "values": [value]}
        if value
        else {"key": key, "operator": "Exists"}
        for key, value in labels.items()
    ]
    rule = {"from": [{"podSelector": {"matchExpressions": terms}}]}
    admits = policy(policyTypes=["Ingress"], ingress=[rule])
    assert in_shop("x", "web", workload(kind, "x", **spec), admits).returncode == 0


def test_every_pod_of_a_stateful_set_is_judged():
    first = {"matchLabels": {"statefulset.kubernetes.io/pod-name": "db-0"}}
    rule = {"from": [{"podSelector": first}]}
    admits = policy(policyTypes=["Ingress"], ingress=[rule])
    db = workload("StatefulSet", "db", replicas=3)
    assert in_shop("db-0", "web", db, admits).returncode == 0
    done = in_shop("sts/db", "web", db, admits)
    assert done.returncode == 1
    assert (
        "Of 3 pods of sts/shop/db, 2 are dropped. This is the answer for shop/db-1" in done.stdout
    )
    assert "DROPPED for 1 of 3 pods" in in_shop("web", "db", db, policy(podSelector=first)).stdout


def test_workloads_of_one_name_are_told_apart_by_kind():
    job = workload("CronJob", "web")
    jobs = {"matchExpressions": [{"key": "job-name", "operator": "Exists"}]}
    assert "write KIND/NAMESPACE/NAME" in in_shop("web", "192.0.2.1", job).stderr
    for source, status in (("deploy/web", 0), ("cronjob/shop/web", 1)):
        assert in_shop(source, "192.0.2.1", job, policy(podSelector=jobs)).returncode == status
