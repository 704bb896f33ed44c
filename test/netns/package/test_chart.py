"""The chart, its copies and the image, without a cluster."""

import json
import re
import subprocess
import tarfile

import pytest
import yaml

from packaging_tools import VERSION, by_name, helm_template, render
from weftlab import programs
from weftlab.kubelet import CHART, IMAGES

EVERYTHING = {
    "ingress": {"enabled": True, "gatewayAPI": True},
    "readers": {"enabled": True},
    "podMonitor": {"enabled": True},
}


@pytest.fixture(scope="module", autouse=True)
def _tools():
    programs.install("build", "kubernetes", "kubelet")


def agent_pod(values=None):
    return render(values)["DaemonSet/weft"]["spec"]["template"]


def kustomize(folder):
    command = (programs.find("kubectl"), "kustomize", programs.ROOT / "conf/kustomize" / folder)
    return by_name(subprocess.check_output(command, text=True))


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"image": {"repository": ""}}, "set image.repository"),
        ({"podCidrs": ["10.0.0.0/8"]}, "podCidrs"),
        ({"podCIDRs": ["10.256.0.0/16"]}, "10.256.0.0/16"),
        ({"podCIDRs": ["10.1.0.0/16", "10.2.0.0/16"]}, "one prefix of each family"),
        ({"podCIDRs": ["fd00::/64"], "config": {"ipam": "vnet"}}, "only one IPv6 address"),
        ({"apiServer": "http://api.test"}, "apiServer"),
        ({"agent": {"maxSurge": 0}}, "maxSurge"),
        ({"config": {"policy": {"rejects": True}}}, "rejects"),
        ({"config": {"log": {"level": "loud"}}}, "/config/log/level"),
        ({"config": {"tunnel": {"port": 70000}}}, "/config/tunnel/port"),
        ({"uninstall": "false"}, "uninstall"),
        ({"config": {"metrics": {"address": ""}}}, "needs a port"),
        ({"readers": {"enabled": True, "namespace": "kube-system"}}, "must not be the agent's"),
    ],
)
def test_a_wrong_value_fails_and_is_named(values, cause):
    done = helm_template(values)
    assert done.returncode and cause in done.stderr


def test_the_schema_knows_the_agents_keys():
    programs.make("all")
    generate = (programs.ROOT / "tools/image/chart_schema.py", programs.BUILD / "weftd")
    current = json.loads(subprocess.check_output(generate))
    assert json.loads((CHART / "values.schema.json").read_text()) == current, "run `make chart`"


def test_the_mtu_reaches_the_agent():
    pod = agent_pod({"mtu": 3900})
    assert json.loads(pod["metadata"]["annotations"]["weft.io/config"])["mtu"] == 3900


def test_vnet_mode_takes_several_subnets():
    subnets = ["10.1.0.0/16", "10.2.0.0/16"]
    pod = agent_pod({"podCIDRs": subnets, "config": {"ipam": "vnet"}})
    assert json.loads(pod["metadata"]["annotations"]["weft.io/config"])["podCIDRs"] == subnets


@pytest.mark.parametrize(
    ("identity", "given", "expected"),
    [
        ("workload", {}, {}),
        ("managed", {"reject": True}, {"blockIMDS": True, "imdsExemptNamespaces": []}),
        ("managed", {"blockIMDS": False}, {"imdsExemptNamespaces": []}),
    ],
)
def test_a_managed_identity_changes_only_the_defaults_of_imds(identity, given, expected):
    azure = {"enabled": True, "identity": identity, "tenantID": "t", "clientID": "c"}
    pod = agent_pod({"azure": azure, "config": {"ipam": "vnet", "policy": given}})
    config = json.loads(pod["metadata"]["annotations"]["weft.io/config"])
    assert config["policy"] == given | expected


def test_the_chart_has_the_projects_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == VERSION


def test_no_selector_matches_another_components_pods():
    items = [*render(EVERYTHING).values(), *render({"uninstall": True}).values()]
    workloads = [item for item in items if item["kind"] in ("DaemonSet", "Deployment")]
    labels = [item["spec"]["template"]["metadata"]["labels"] for item in workloads]
    labels += [item["metadata"]["labels"] for item in items if item["kind"] == "Pod"]
    selectors = [item["spec"]["selector"] for item in items if "selector" in item.get("spec", {})]
    assert len(selectors) == 10
    for selector in selectors:
        wanted = selector.get("matchLabels", selector).items()
        assert sum(wanted <= candidate.items() for candidate in labels) == 1, selector


def test_only_init_containers_are_privileged():
    items = [*render(EVERYTHING).values(), *render({"uninstall": True}).values()]
    added = {}
    for item in (item for item in items if item["kind"] in ("DaemonSet", "Deployment")):
        for container in item["spec"]["template"]["spec"]["containers"]:
            context = container["securityContext"]
            assert not context.get("privileged") and context["capabilities"]["drop"] == ["ALL"]
            if "add" in context["capabilities"]:
                added[container["name"]] = context["capabilities"]["add"]
    assert added == {"agent": ["BPF", "NET_ADMIN", "NET_RAW", "PERFMON"]}


def test_no_container_that_listens_can_write_the_nodes_programs():
    writers = [
        container["command"][1]
        for container in agent_pod({})["spec"]["containers"]
        if {"opt", "cni-bin"} & {mount["name"] for mount in container["volumeMounts"]}
    ]
    assert writers == ["keep-plugin"]


def test_users_text_stays_text_and_imds_is_never_proxied():
    text = 'a"\n{{ .x }}: $(NODE_NAME)'
    pod = agent_pod(
        {
            "proxy": {"https": "http://me:$(x)@proxy.test", "noProxy": ["10.0.0.0/8"]},
            "config": {"flows": {"export": {"path": text}}},
            "agent": {"podLabels": {"app.kubernetes.io/component": "other"}},
        }
    )
    env = {entry["name"]: entry.get("value") for entry in pod["spec"]["containers"][0]["env"]}
    assert env["HTTPS_PROXY"] == "http://me:$$(x)@proxy.test"
    assert env["NO_PROXY"] == "169.254.169.254,168.63.129.16,10.0.0.0/8"
    config = json.loads(pod["metadata"]["annotations"]["weft.io/config"])
    assert config["flows"]["export"]["path"] == text
    assert pod["metadata"]["labels"]["app.kubernetes.io/component"] == "agent"


def test_probes_follow_the_metrics_address():
    pod = agent_pod({"config": {"metrics": {"address": "[::1]:9000"}}})
    probe = pod["spec"]["containers"][0]["readinessProbe"]["httpGet"]
    assert probe == {"host": "::1", "port": 9000, "path": "/readyz"}


# From WatchAll in Traefik 3.7's pkg/provider/kubernetes/gateway/client.go.
TRAEFIK_WATCHES = [
    "v1/GatewayClass",
    "v1/Gateway",
    "v1/HTTPRoute",
    "v1/GRPCRoute",
    "v1beta1/ReferenceGrant",
    "v1/BackendTLSPolicy",
    "v1/TLSRoute",
]


def serving(kinds):
    return [f"--api-versions=gateway.networking.k8s.io/{kind}" for kind in kinds]


@pytest.mark.parametrize("kind", TRAEFIK_WATCHES)
def test_gateways_stay_off_while_a_kind_is_served_only_at_another_version(kind):
    kinds = {*TRAEFIK_WATCHES, f"v1alpha2/{kind.split('/')[1]}"} - {kind}
    items = render({"ingress": {"enabled": True}}, *serving(kinds))
    assert "gateway" not in json.dumps(items).lower().replace("egressgateway", "")


def test_traefik_is_the_patched_release_unless_another_is_asked_for():
    def image(**fields):
        items = render({"ingress": {"enabled": True, "image": fields}})
        return items["Deployment/weft-ingress"]["spec"]["template"]["spec"]["containers"][0][
            "image"
        ]

    assert image() == "traefik:v3.7.23"
    assert image(repository="mirror.test/traefik") == "mirror.test/traefik:v3.7.23"
    assert image(tag="v3.7.1") == "traefik:v3.7.1"


def test_ingress_classes_are_added_only_when_wanted():
    plain = render({"ingress": {"enabled": True}})
    assert "annotations" not in plain["IngressClass/weft"]["metadata"]
    assert "GatewayClass/weft" not in plain
    full = render({"ingress": {"enabled": True, "defaultClass": True}}, *serving(TRAEFIK_WATCHES))
    assert list(full["IngressClass/weft"]["metadata"]["annotations"].values()) == ["true"]
    assert "GatewayClass/weft" in full


@pytest.mark.parametrize(
    ("folder", "values"),
    [
        ("base", {}),
        ("overlays/aks", {"podCIDRs": ["100.64.0.0/16"]}),
        (
            "overlays/dual-stack",
            {"podCIDRs": ["10.244.0.0/16", "fd00:244::/56"], "apiServer": "api.example:6443"},
        ),
    ],
)
def test_kustomize_equals_the_chart(folder, values):
    image = {"image": {"repository": "registry.example/weft"}} if values else {}
    assert kustomize(folder) == render(values | image, "--skip-tests"), "run `make chart`"


def test_cluster_api_gives_aks_and_weft_the_same_range():
    text = (programs.ROOT / "conf/capz/cluster-template.yaml").read_text()
    items = by_name(re.sub(r"\$\{(\w+)[^}]*\}", r"\1", text))
    pods = items["Cluster/CLUSTER_NAME"]["spec"]["clusterNetwork"]["pods"]
    aks = items["AzureASOManagedControlPlane/CLUSTER_NAME"]["spec"]["resources"][0]["spec"]
    assert aks["networkProfile"] == {"networkPlugin": "none", "podCidr": pods["cidrBlocks"][0]}
    proxy = items["HelmChartProxy/CLUSTER_NAME-weft"]["spec"]
    labels = items["Cluster/CLUSTER_NAME"]["metadata"]["labels"]
    assert proxy["clusterSelector"]["matchLabels"] == labels


def test_the_image_is_small_and_holds_no_program_but_wefts():
    programs.make("image")
    with tarfile.open(IMAGES / "weft.tar") as archive:
        layer = archive.extractfile(max(archive, key=lambda member: member.size))
        with tarfile.open(fileobj=layer) as root:
            files = [member for member in root if member.isfile()]
    assert sum(member.size for member in files) <= 28_000_000
    runnable = {member.name for member in files if member.mode & 0o100 and ".so" not in member.name}
    assert runnable == {
        "./usr/bin/weft",
        "./usr/bin/weftd",
        "./usr/bin/weft-api-relay",
        "./usr/bin/weft-azure",
        "./usr/lib/weft/weft-cni",
    }


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("weft unin", ["uninstall"]),
        ("weft probe ''", ["connect", "serve", "started"]),
        ("weft probe connect --d", ["--denied"]),
        ("weft status --so", ["--socket"]),
        ("weft uninstall --root ''", []),
    ],
)
def test_bash_completes_commands_and_options(line, expected):
    programs.make("all")
    script = f"""source <("$0" completion bash); COMP_WORDS=({line})
        COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); _weft; echo "${{COMPREPLY[@]}}" """
    words = subprocess.check_output(["bash", "-c", script, programs.BUILD / "weft"], text=True)
    assert sorted(words.split()) == expected
