"""kubectl weft policy suggest, with real controllers and kubelets."""

import pytest
import yaml

from packaging_tools import BUSYBOX, pods, sandbox
from traffic import blocked, reaches, serve
from weftlab import manifests, plan, programs, wait_for

pytestmark = [pytest.mark.lab(control="kubelet"), pytest.mark.slow]

SERVER = "exec httpd -f -p 8080 -h /bin"


def template(labels, script="exec sleep 600", **container):
    container |= {"name": "main", "image": BUSYBOX, "command": ["sh", "-c", script]}
    spec = {"terminationGracePeriodSeconds": 0, "containers": [container]}
    return {"metadata": {"labels": labels}, "spec": spec}


def running(lab, selector):
    def find():
        found = pods(lab, selector, "default")
        return [pod for pod in found if pod["status"]["phase"] == "Running"]

    return wait_for(find, f"a pod with {selector}", 120)[0]


def release(lab, name, sprint, **more):
    made = template({"app": name, "sprint": sprint}, **more)
    spec = {"selector": {"matchLabels": {"app": name}}, "template": made}
    lab.apply(manifests.new("Deployment", f"default/{name}", spec=spec))
    return running(lab, f"app={name},sprint={sprint}")


def test_suggestions_admit_no_stranger_and_survive_a_rollout(lab, tmp_path):
    probe = {"httpGet": {"port": 8080, "path": "/sh"}, "periodSeconds": 1}
    server = release(lab, "db", "otter", script=SERVER, readinessProbe=probe)
    serve(lab, sandbox(lab, server), 80)
    db = server["status"]["podIP"]
    web = sandbox(lab, release(lab, "web", "otter"))
    sleeper = (f"--image={BUSYBOX}", "--", "sleep", "600")
    lab.kubectl("create", "cronjob", "backup", "--schedule=0 0 1 1 *", *sleeper)
    lab.kubectl("create", "job", "by-hand", "--from=cronjob/backup")
    lab.kubelets.wait_for_deployment("default/db")
    reaches(lab, sandbox(lab, running(lab, "job-name=by-hand")), db, 80)
    reaches(lab, web, db, 80)
    with lab.socket(web) as connection:
        connection.settimeout(30)
        connection.connect((plan.KUBERNETES_SERVICE, 443))

    (tmp_path / "kubectl-weft").symlink_to(programs.BUILD / "weft")
    argv = (tmp_path / "kubectl-weft", "policy", "suggest", "--kubeconfig", lab.control.kubeconfig)
    text = lab.run("control", *argv).stdout
    assert "CronJob default/backup: it has no label" in text and "# the API server" in text
    assert "guessed" not in text
    policies = {item["metadata"]["name"]: item["spec"] for item in yaml.safe_load_all(text)}
    assert list(policies) == ["db-observed", "web-observed"]
    [rule] = policies["db-observed"]["ingress"]
    assert rule["from"] == [{"podSelector": {"matchLabels": {"app": "web"}}}]
    assert policies["db-observed"]["egress"] == []

    lab.kubectl("apply", "--validate=strict", "-f", "-", input=text)
    lab.kubectl("run", "stranger", *sleeper)
    reaches(lab, sandbox(lab, release(lab, "web", "puffin")), db, 80)
    blocked(lab, sandbox(lab, running(lab, "run=stranger")), db, 80)
