"""`weft explain` on a cluster: workloads by name, and manifests laid over what is there."""

import json

import pytest

from flow_tools import own, wait_until_known
from weftlab import manifests, wait_for

pytestmark = pytest.mark.lab(control="api", nodes=1)


@pytest.fixture(scope="module", autouse=True)
def shop(lab):
    pods = [lab.add_pod(f"shop/{name}", "node1", {"app": name[:-2]}) for name in ("web-a", "web-b")]
    for pod in pods:
        own(lab, pod, "web")
    db = lab.add_pod("shop/db", "node1", {"app": "db"})
    lab.apply(manifests.service("shop/db", {"app": "db"}, [80]))
    lab.apply(admit({"podSelector": {"matchLabels": {"app": "web"}}}))
    wait_until_known(lab, *pods, db)


def admit(peer):
    selector = {"matchLabels": {"app": "db"}}
    return manifests.network_policy("shop/db", podSelector=selector, ingress=[{"from": [peer]}])


def explain(lab, source, target, *more, files=None):
    argv = [
        "weft",
        "explain",
        "-n",
        "shop",
        "--from",
        source,
        "--to",
        target,
        "--port",
        "80",
        *more,
    ]
    if files is None:
        return lab.run("node1", *argv, check=False)
    env = {"KUBECONFIG": str(lab.control.kubeconfig)}
    text = json.dumps(files)
    return lab.run("control", *argv, "--live", "-f", "-", input=text, env=env, check=False)


def test_an_agent_takes_a_workloads_name(lab):
    wait_for(lambda: "Of 2 pods" in explain(lab, "deploy/web", "db").stdout, "both pods")
    paths = json.loads(explain(lab, "db", "web", "-o", "json").stdout)["paths"]
    assert [path["destination"]["pod"] for path in paths] == ["shop/web-a", "shop/web-b"]
    assert "there is no StatefulSet shop/web" in explain(lab, "sts/web", "db").stderr


def test_a_policy_in_a_file_replaces_the_clusters(lab):
    assert "allowed by shop/db" in explain(lab, "web", "db", files=[]).stdout
    other = admit({"podSelector": {"matchLabels": {"app": "other"}}})
    assert explain(lab, "web", "db", files=[other]).returncode == 1


def test_a_manifest_without_a_namespace_is_in_that_of_the_context(lab, tmp_path):
    current = lab.kubectl("config", "view", "--raw", "--minify", "--flatten", "-o", "json")
    config = json.loads(current)
    config["contexts"][0]["context"]["namespace"] = "shop"
    (tmp_path / "config").write_text(json.dumps(config))
    other = admit({"podSelector": {"matchLabels": {"app": "other"}}})
    del other["metadata"]["namespace"]
    question = ("--from", "shop/web", "--to", "shop/db", "--port", "80")
    argv = ["weft", "explain", "--live", "-f", "-", *question]
    env = {"KUBECONFIG": str(tmp_path / "config")}
    done = lab.run("control", *argv, input=json.dumps(other), env=env, check=False)
    assert (done.returncode, "not allowed, by shop/db" in done.stdout) == (1, True)


def test_a_workload_in_a_file_replaces_its_pods(lab):
    template = {"metadata": {"labels": {"app": "renamed"}}}
    web = manifests.new("Deployment", "shop/web", spec={"template": template})
    assert explain(lab, "web", "svc/db", files=[web]).returncode == 1


def test_a_service_in_a_file_keeps_its_address_and_gets_new_backends(lab):
    address = lab.kubectl("get", "-n", "shop", "svc/db", "-o", "jsonpath={.spec.clusterIP}")
    moved = manifests.service("shop/db", {"app": "web"}, [80])
    assert "svc/shop/db -> shop/web-b" in explain(lab, "db", address, files=[moved]).stdout


def test_a_namespace_in_a_file_keeps_the_labels_that_others_set(lab):
    lab.kubectl("label", "namespace", "shop", "team=a")
    team = admit({"namespaceSelector": {"matchLabels": {"team": "a"}}})
    for labels, status in (({}, 0), ({"team": "b"}, 1)):
        files = [team, manifests.new("Namespace", "shop", labels)]
        assert explain(lab, "web", "db", files=files).returncode == status


def test_a_cron_job_can_be_asked_about_between_its_runs(lab):
    lab.kubectl("create", "-n", "shop", "cronjob", "backup", "--image=x", "--schedule=0 0 * * *")
    assert explain(lab, "backup", "db", files=[]).returncode == 1


def test_the_agents_settings_apply(lab):
    assert "default settings are assumed" in explain(lab, "web", "db", files=[]).stdout
    labels = {"app.kubernetes.io/name": "weft", "app.kubernetes.io/component": "agent"}
    spec = {"hostNetwork": True, "containers": [{"name": "agent", "image": "weft"}]}
    agent = manifests.new("Pod", "kube-system/weft-a", labels, spec=spec)
    config = {"policy": {"auditAll": True, "blockIMDS": True}}
    agent["metadata"]["annotations"] = {"weft.io/config": json.dumps(config)}
    lab.apply(agent)
    other = admit({"podSelector": {"matchLabels": {"app": "other"}}})
    assert "only because of a dry run" in explain(lab, "web", "db", files=[other]).stdout
    assert "IMDS_BLOCKED" in explain(lab, "web", "169.254.169.254", files=[]).stdout
