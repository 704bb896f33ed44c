"""Following one agent through its restarts, and what it says of dry runs."""

import json
import subprocess

import pytest

from traffic import reaches, serve
from weftlab import manifests, wait_for

pytestmark = pytest.mark.lab(control="files", nodes=1, settings={"policy.auditAnnotations": "true"})


def test_a_follower_outlasts_its_agent_and_names_the_gap(lab):
    client, web = lab.add_pod("shop/client", "node1"), lab.add_pod("shop/web", "node1")
    serve(lab, web, 80)
    argv = ("weft", "flows", "--all", "--for", "5m", "-o", "json", "--to-port", "80", "-t", "start")
    follower = lab.spawn("node1", *argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE)

    def next_port():
        return json.loads(follower.stdout.readline())["flow"]["l4"]["TCP"]["source_port"]

    assert reaches(lab, client, web.address(), 80).local_port == next_port()
    lab.restart_agent("node1")
    assert reaches(lab, client, web.address(), 80).local_port == next_port()
    follower.terminate()
    assert follower.wait(30) == 0 and follower.stdout.read() == ""
    assert follower.stderr.read().count("its agent restarted") == 1


def test_status_names_the_dry_runs(lab):
    policy = manifests.network_policy("shop/trial", podSelector={})
    policy["metadata"]["annotations"] = {"weft.io/audit": "true"}
    lab.apply(policy)
    note = "NetworkPolicy shop/trial: a dry run"
    wait_for(lambda: note in lab.run("node1", "weft", "status").stdout, "the note")
    assert lab.weft("node1", "status")["problems"] == []
