# Both families, on a cluster that does not tell pods where its API server is.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
images: [{name: weft, newName: registry.example/weft}]
patches:
  - target: {kind: DaemonSet, name: weft}
    patch: |
      - op: add
        path: /spec/template/spec/initContainers/0/command/-
        value: --ipv6
      - op: replace
        path: /spec/template/metadata/annotations/weft.io~1config
        value: '{"apiServer":"api.example:6443","podCIDRs":["10.244.0.0/16","fd00:244::/56"]}'
  # Agents may claim blocks only of the ranges that are repeated here.
  - target: {kind: ValidatingAdmissionPolicy, name: weft-leases}
    patch: |
      - op: replace
        path: /spec/variables/0/expression
        value: '["10.244.0.0/16","fd00:244::/56"]'
