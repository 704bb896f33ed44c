"""A stand-in for the CRD of ClusterNetworkPolicy, which accepts any fields."""

GROUP = "policy.networking.k8s.io"


def definition(version):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"clusternetworkpolicies.{GROUP}",
            "annotations": {"api-approved.kubernetes.io": "unapproved, a test's own"},
        },
        "spec": {
            "group": GROUP,
            "scope": "Cluster",
            "names": {"kind": "ClusterNetworkPolicy", "plural": "clusternetworkpolicies"},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }
