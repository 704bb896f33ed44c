"""kubectl weft ui, through a real API server, kubelets and containerd."""

import pytest
import yaml

from laptop import call, start_cluster
from map_tools import LivePage, link
from packaging_tools import AGENTS, deploy, pods, sandbox
from traffic import blocked, probe, reaches
from weftlab import manifests, plan, wait_for

pytestmark = [pytest.mark.lab(control="kubelet", install=False), pytest.mark.slow]

CLIENT, WEB = "default/client", "default/web"


@pytest.fixture(scope="module")
def cluster(lab):
    return start_cluster(lab)


def live_page(lab, laptop, user):
    return LivePage(lab, "control", *laptop.argv(user, "weft", "ui"))


def test_a_reader_starts_full_and_hears_agents_restart_and_join(lab, cluster):
    laptop, client, web = cluster
    for _ in range(3):
        call(lab, client, web)
    with lab.socket(sandbox(lab, client)) as connection:
        connection.settimeout(30)
        connection.connect((plan.KUBERNETES_SERVICE, 443))
    with live_page(lab, laptop, "reader") as page:
        page.open(f"{page.url}#from={CLIENT}&to={WEB}&edge=FORWARDED")
        page.shows("#heard", "Hearing 2 of 2 nodes")
        page.shows(link(CLIENT, "API server"))
        page.shows("#rows", "3 connections")

        [agent] = (pod for pod in pods(lab, AGENTS) if pod["spec"]["nodeName"] == "node2")
        lab.kubectl("-n", "kube-system", "delete", "pod", agent["metadata"]["name"])
        wait_for(lambda: "its agent restarted" in page.texts("#nodes")[0], "the gap", 180)
        page.shows("#heard", "Hearing 2 of 2 nodes, with gaps")
        call(lab, client, web)
        page.shows("#rows", "4 connections")

        newcomer = sandbox(lab, deploy(lab, "newcomer", lab.add_node()))
        reaches(lab, newcomer, web["status"]["podIP"], 7)
        wait_for(lambda: "3 of 3 nodes" in page.texts("#heard")[0], "the new node", 180)
        page.shows(link("default/newcomer", WEB))
    lab.kubectl("delete", "deployment", "newcomer", "--wait=false")


def test_the_policy_for_a_denied_edge_passes_kubectl_and_works(lab, cluster):
    laptop, client, web = cluster
    host, address = sandbox(lab, client), web["status"]["podIP"]
    both = ["Ingress", "Egress"]
    lab.apply(manifests.network_policy("default/nothing", podSelector={}, policyTypes=both))
    blocked(lab, host, address, 7, timeout=0.5)
    texts = []
    for user in ("reader", "admin"):
        with live_page(lab, laptop, user) as page:
            page.open(page.url)
            page.shows(".label.DROPPED", ":7 denied")
            page.click(".label.DROPPED")
            page.shows("#policy")
            assert ("guessed" in page.texts("#explanation")[0]) == (user == "reader")
            texts += page.texts("#policy")
    assert [it["spec"]["policyTypes"] for it in yaml.safe_load_all(texts[1])] == [
        ["Egress"],
        ["Ingress"],
    ]
    assert texts[0] == texts[1]
    lab.kubectl("apply", "--validate=strict", "-f", "-", input=texts[1])
    reaches(lab, host, address, 7)
    assert not probe(lab, host, address, 8, timeout=0.5)
