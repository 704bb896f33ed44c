"""Runs the commands of docs/guides/runbook.md, as they are written, on real kubelets."""

import os
import re
from pathlib import Path

import pytest

from packaging_tools import deploy, deploy_web, fetch_from
from weftlab import manifests, programs, wait_for
from weftlab.kubelet import CHART

pytestmark = [pytest.mark.slow, pytest.mark.lab(control="kubelet")]

RUNBOOK = programs.ROOT / "docs/guides/runbook.md"


def test_every_command_does_what_the_page_says(lab):
    blocks = re.findall(r"```sh\n(.*?)```", RUNBOOK.read_text(), re.DOTALL)
    cluster, node, kernel, switch, rollback, restart = blocks
    folders = [str(Path(programs.find(name)).parent) for name in ("kubectl", "helm")]
    env = {**lab.control.client_environment(), "CHART": str(CHART)}
    env["VERSION"] = (programs.ROOT / "VERSION").read_text().strip()
    env["PATH"] = os.pathsep.join([*folders, os.environ["PATH"], "/usr/sbin"])

    def run(host, block):
        return lab.run(host, "sh", "-ec", block, env=env, timeout=600).stdout

    def answered():
        return bool(fetch_from(lab, "client", f"{web['status']['podIP']}:8080"))

    web = deploy_web(lab, "node1")
    deploy(lab, "client", "node2")
    wait_for(answered, "an answer", 120)
    lab.apply(manifests.network_policy("default/deny", policyTypes=["Ingress"]))
    wait_for(lambda: not answered(), "the policy", 120)

    assert "node2" in run("control", cluster)
    on_node = run("node1", node)
    assert "No check failed" in on_node
    assert "DROPPED" in on_node
    assert lab.path("node1", "/run/weft-bundle.tar.gz").stat().st_size
    assert "weft_from_pod" in run("node1", kernel)

    run("control", switch)
    wait_for(answered, "policy to be off", 120)
    run("control", rollback)
    wait_for(lambda: not answered(), "policy to be back", 120)
    assert "successfully rolled out" in run("control", restart)
