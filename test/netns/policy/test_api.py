"""Policy from a real API server."""

import pytest

from policy_tools import EVERY_POD, check, cluster_policy, pods, policy_status
from traffic import blocked, reaches, serve
from weftlab import wait_for
from weftlab.manifests import network_policy

pytestmark = pytest.mark.lab(control="api")

# Enough of a definition for the server to store the objects. The upstream suite uses the real one.
DEFINITION = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusternetworkpolicies.policy.networking.k8s.io
  annotations: {api-approved.kubernetes.io: "unapproved, for a test"}
spec:
  group: policy.networking.k8s.io
  scope: Cluster
  names: {plural: clusternetworkpolicies, kind: ClusterNetworkPolicy}
  versions:
    - name: v1alpha2
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
"""


def test_a_policy_binds_a_pod_from_its_first_packet(lab):
    web = lab.add_pod("shop/web", "node2", labels={"app": "web"})
    server = serve(lab, web, 8080, 8081)
    lab.apply(network_policy("shop/out", **pods(app="job"), egress=[{"ports": [{"port": 8080}]}]))
    wait_for(lambda: policy_status(lab)["networkPolicies"] == 1, "the policy")
    for number in range(3):
        job = lab.add_pod(f"shop/job{number}", "node1", labels={"app": "job"}, publish=False)
        check(lab, denied=[(job, web.address(), 8081), (job, web.address(), 8081, "udp")])
        check(lab, allowed=[(job, web.address(), 8080)])
    assert len(server.seen) == 3


def test_cluster_policies_work_once_their_definition_appears(lab):
    client = lab.add_pod("shop/client", "node1")
    outside = lab.address("outside")
    serve(lab, "outside", 8080)
    reaches(lab, client, outside, 8080)

    lab.apply(DEFINITION)
    rules = [
        {"action": "Deny", "to": [{"domainNames": ["example.com"]}]},
        {"action": "Deny", "to": [{"networks": ["0.0.0.0/0"]}, EVERY_POD]},
    ]
    policy = cluster_policy("names", egress=rules)
    lab.apply(policy)
    blocked(lab, client, outside, 8080)

    def event():
        events = lab.api.request("GET", "/api/v1/events")["items"]
        return next((item for item in events if item["reason"] == "UnsupportedPeer"), None)

    found = wait_for(event, "an Event about the policy")
    assert found["involvedObject"]["name"] == "names"
    assert "egress[0] has domainNames" in found["message"]

    lab.delete(policy)
    reaches(lab, client, outside, 8080)
