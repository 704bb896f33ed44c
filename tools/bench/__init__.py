"""Weft measured beside the host network and real kube-proxy. See docs/performance.md."""
