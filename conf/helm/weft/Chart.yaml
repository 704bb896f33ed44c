apiVersion: v2
name: weft
description: An eBPF network plugin, kube-proxy replacement and policy engine for AKS
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.31.0-0"
