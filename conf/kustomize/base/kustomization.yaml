# weft.yaml is the chart with its default values, written by `make chart`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [weft.yaml]
