"""Weft compared with the host network and real kube-proxy. See docs/reference/performance.md."""
