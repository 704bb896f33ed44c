"""The relay, turned on by its one value, on real kubelets with no kube-proxy and no pod network."""

import json

import pytest

from packaging_tools import AGENTS, pods
from weftlab import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.lab(control="kubelet", install=False)]


def test_one_value_sends_every_watch_through_the_relay(lab):
    def all_use_it(pod):
        command = ("exec", pod["metadata"]["name"], "--", "weft", "status", "-o", "json")
        status = json.loads(lab.kubectl("-n", "kube-system", *command))
        return all(watch["viaRelay"] for watch in status["modules"]["cluster"]["watches"].values())

    lab.kubelets.install("--set", "apiRelay.enabled=true", "--set", "apiRelay.minReadySeconds=1")
    lab.kubelets.wait_for_deployment("kube-system/weft-api-relay")
    for pod in pods(lab, AGENTS):
        wait_for(lambda pod=pod: all_use_it(pod), "the agent to use the relay", 150)
    lab.kubelets.install("--set", "apiRelay.enabled=true", "--set", "apiRelay.minReadySeconds=2")
    assert len(lab.get("ConfigMap", "kube-system/weft-api-relay")["data"]) == 2
