"""What a lab is made of."""

from dataclasses import dataclass, field

from . import plan
from .errors import LabError

CONTROLS = ("api", "files", "kubelet")
IPAMS = ("overlay", "vnet")
PROXY_MODES = ("iptables", "iptables-legacy", "nftables")
DATAPLANES = ("weft", *PROXY_MODES, "none")


@dataclass
class Options:
    nodes: int = 2
    control: str = "api"
    ipam: str = "overlay"
    dual_stack: bool = False
    dataplane: str = "weft"
    settings: dict[str, str] = field(default_factory=dict)
    kube_proxy: str | None = None
    pod_cidrs: bool = False
    cilium_crds: bool = False
    install: bool = True
    # The reference plugins wait two seconds in each ADD for IPv6 duplicate address detection.
    pod_dad: bool = True
    mtu: int = 1500
    vnet_addresses: int = plan.VNET_ADDRESSES_PER_NODE
    api_server_flags: list[str] = field(default_factory=list)

    @property
    def proxy_mode(self) -> str | None:
        """The mode in which kube-proxy runs, as the dataplane or alongside Weft."""
        return self.dataplane if self.dataplane in PROXY_MODES else self.kube_proxy

    def families(self, pair: tuple[str, str]) -> list[str]:
        """The half or halves of an IPv4 and IPv6 pair that this lab uses."""
        return list(pair if self.dual_stack else pair[:1])

    @property
    def pod_ranges(self) -> list[str]:
        """Weft's podCIDRs."""
        return self.families(plan.POD_RANGES if self.ipam == "overlay" else plan.NODE_SUBNET)

    def validate(self) -> None:
        for what, value, choices in (
            ("control", self.control, CONTROLS),
            ("ipam", self.ipam, IPAMS),
            ("dataplane", self.dataplane, DATAPLANES),
            ("kube-proxy mode", self.kube_proxy or PROXY_MODES[0], PROXY_MODES),
        ):
            if value not in choices:
                raise LabError(f"{what} {value!r}: expected one of {', '.join(choices)}")
        if not 0 <= self.nodes <= plan.MAX_NODES:
            raise LabError(f"{self.nodes} nodes: expected 0 to {plan.MAX_NODES}")
        if not 0 <= self.vnet_addresses <= plan.VNET_ADDRESSES_MAX:
            raise LabError(f"vnet_addresses: expected 0 to {plan.VNET_ADDRESSES_MAX}")
        if not 1280 <= self.mtu <= 9000:
            raise LabError(f"MTU {self.mtu}: expected 1280 to 9000")
        if self.proxy_mode and self.control == "files":
            raise LabError("kube-proxy needs an API server: use --control api or kubelet")
