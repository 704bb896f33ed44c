# Copy this, and set your registry and the cluster's pod range.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
images: [{name: weft, newName: registry.example/weft}]
patches:
  - patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: weft, namespace: kube-system}
      spec:
        template:
          metadata:
            annotations:
              weft.io/config: '{"podCIDRs":["100.64.0.0/16"]}'
  # Agents may claim blocks only of the ranges that are repeated here.
  - target: {kind: ValidatingAdmissionPolicy, name: weft-leases}
    patch: |
      - op: replace
        path: /spec/variables/0/expression
        value: '["100.64.0.0/16"]'
