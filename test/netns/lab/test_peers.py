"""The kube-proxy dataplanes that Weft is compared with really carry traffic."""

import pytest

from traffic import probe, reaches, serve
from weftlab import manifests, plan

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("dataplane", "ipam"),
    [("iptables", "overlay"), ("iptables-legacy", "vnet"), ("nftables", "overlay")],
)
def test_kube_proxy_serves(make_lab, dataplane, ipam):
    lab = make_lab(dataplane=dataplane, ipam=ipam, dual_stack=True)
    port = {"containerPort": 8080, "hostPort": 8000}
    web = lab.add_pod("shop/web", "node2", {"app": "web"}, [port])
    client = lab.add_pod("shop/client", "node1")
    serve(lab, web, 8080)
    serve(lab, "outside", 80)
    spec = {"type": "LoadBalancer", "ipFamilyPolicy": "RequireDualStack"}
    lab.apply(manifests.service("shop/web", {"app": "web"}, [(80, 8080)], **spec))
    balancer = lab.load_balancer("shop/web")
    balancer.use("node1")
    for family in lab.families:
        service = lab.cluster_ip("shop/web", family)
        assert reaches(lab, client, service, 80, backend=web).source == client.address(family)
        reaches(lab, "node1", service, 80, backend=web)
        reaches(lab, "outside", balancer.address(family), 80, backend=web)
        reaches(lab, "outside", lab.address("node2", family), 8000, backend=web)
        masqueraded = probe(lab, client, lab.address("outside", family), 80)
        assert masqueraded.source == lab.address("node1", family)
    with lab.socket(client) as api:
        api.connect((plan.KUBERNETES_SERVICE, 443))

    has_nft_rules = "KUBE-SERVICES" in (rules := lab.run("node1", "nft", "list ruleset").stdout)
    assert has_nft_rules == (dataplane == "iptables")
    assert ("table ip kube-proxy" in rules) == (dataplane == "nftables")
