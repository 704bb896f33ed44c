"""The VMs, NICs and security groups behind the lab's ARM, and their effect on the fabric."""

import copy
import ipaddress
import itertools

from . import fabric, plan
from .cluster import Cluster
from .manifests import Object

GROUP = "/subscriptions/0000/resourceGroups/MC_lab"
NETWORK = f"{GROUP}/providers/Microsoft.Network"
SUBNETS = {
    "eth0": f"{NETWORK}/virtualNetworks/lab/subnets/nodes",
    "eth1": f"{NETWORK}/virtualNetworks/lab/subnets/pods",
}
ADDRESSES_MAX = 256


class Refusal(Exception):
    """A code and a message."""


class Machine:
    def __init__(self, cluster: Cluster, node: str, standalone: bool) -> None:
        self.node, self.standalone = node, standalone
        kind = "virtualMachines" if standalone else "virtualMachineScaleSets/pool/virtualMachines"
        self.id = f"{GROUP}/providers/Microsoft.Compute/{kind}/{plan.node_number(node)}"
        self.version, self.state, self.paid_until = 1, "Succeeded", 0.0
        self.assigned: dict[tuple[str, str], str] = {}
        self.own = {"eth0": cluster.address(node), "eth1": plan.pod_nic_addresses(node)[0]}
        names = sorted(path.stem for path in (cluster.directory / node).glob("*.nic"))
        self.nics = {name: self._new_nic(name, cluster.families) for name in names}

    @staticmethod
    def _new_nic(name: str, families: list[int]) -> Object:
        def config(family: int) -> Object:
            properties = {
                "primary": family == 4,
                "privateIPAddressVersion": f"IPv{family}",
                "subnet": {"id": SUBNETS[name]},
                "applicationSecurityGroups": [{"id": f"{NETWORK}/applicationSecurityGroups/aks"}],
                "loadBalancerBackendAddressPools": [{"id": "kubernetes"}],
            }
            return {"name": f"ipconfig{family}", "properties": properties}

        return {"primary": name == "eth0", "ipConfigurations": list(map(config, families))}

    @property
    def etag(self) -> str:
        return f'W/"{self.version}"' if self.standalone else f'"{self.version}"'

    def nic_id(self, name: str) -> str:
        return f"{NETWORK}/networkInterfaces/{self.node}-{name}"

    def _with_addresses(self, name: str) -> Object:
        """A NIC as the network provider has it. The compute provider's has no addresses."""
        nic = copy.deepcopy(self.nics[name])
        for config in nic["ipConfigurations"]:
            own = self.own[name] if config["properties"].get("primary") else None
            if address := self.assigned.get((name, config["name"]), own):
                config["properties"]["privateIPAddress"] = address
        return nic

    def describe(self, path: str) -> Object | None:
        properties: Object = {"provisioningState": self.state}
        resource: Object = {"id": path, "location": "lab", "properties": properties}
        # The order of NICs is not promised.
        nics = list(reversed(self.nics.items()))
        for name, _ in nics if self.standalone else []:
            if path == self.nic_id(name):
                shown = self._with_addresses(name) | properties
                return {**resource, "etag": self.etag, "properties": shown}
        if path == f"{self.id}/networkInterfaces" and not self.standalone:
            return {"value": [{"name": n, "properties": self._with_addresses(n)} for n, _ in nics]}
        if path != self.id:
            return None
        properties["storageProfile"] = {"imageReference": {"id": "/subscriptions/azures-own"}}
        if self.standalone:
            links = [
                {"id": self.nic_id(n), "properties": {"primary": n == "eth0"}} for n, _ in nics
            ]
            properties["networkProfile"] = {"networkInterfaces": links}
        else:
            listed = [{"name": name, "properties": nic} for name, nic in nics]
            properties["networkProfileConfiguration"] = {"networkInterfaceConfigurations": listed}
        return resource

    def replace(self, path: str, body: Object) -> None:
        """A PUT replaces: what it leaves out is gone."""
        if self.standalone:
            nics = self.nics | {path.rpartition("-")[2]: body["properties"]}
        else:
            profile = body["properties"]["networkProfileConfiguration"]
            nics = {n["name"]: n["properties"] for n in profile["networkInterfaceConfigurations"]}
        for nic in nics.values():
            configs = nic["ipConfigurations"]
            if len(configs) > ADDRESSES_MAX:
                raise Refusal("NicIpConfigurationLimitReached", "Too many ipconfigs.")
            if len({config["name"] for config in configs}) < len(configs):
                raise Refusal("DuplicateResourceName", "Two ipconfigs have one name.")
            if sum(c["properties"]["privateIPAddressVersion"] == "IPv6" for c in configs) > 1:
                raise Refusal("InvalidIpConfiguration", "A NIC has at most one IPv6 address.")
            if not self.standalone and any("privateIPAddress" in c["properties"] for c in configs):
                raise Refusal("BadRequest", "Could not find member 'privateIPAddress'.")
            for key in ("subnet", "applicationSecurityGroups"):
                if len({str(config["properties"].get(key)) for config in configs}) > 1:
                    raise Refusal("InvalidIpConfiguration", f"The ipconfigs differ in {key}.")
        self.nics = nics
        self.version += 1

    def secondaries(self) -> dict[tuple[str, str], int]:
        """The family of each, by its NIC and its name."""
        return {
            (name, config["name"]): int(config["properties"]["privateIPAddressVersion"][-1])
            for name, nic in self.nics.items()
            for config in nic["ipConfigurations"]
            if not config["name"].startswith("ipconfig")
        }

    def static_addresses(self) -> dict[tuple[str, str], str]:
        return {
            (name, config["name"]): config["properties"]["privateIPAddress"]
            for name, nic in self.nics.items()
            for config in nic["ipConfigurations"]
            if config["properties"].get("privateIPAllocationMethod") == "Static"
        }


class Network:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.room_per_machine = 2 * ADDRESSES_MAX
        self.taken: set[str] = set()  # Other resources in the subnet have these.
        self.closed_ports: dict[str, list[int]] = {}
        self.guarded: dict[str, list[int]] = {}

    def security_group(self, name: str, deny_tcp: list[int]) -> str:
        """Defines a group that denies inbound connections to these ports, and returns its id."""
        group = f"{NETWORK}/networkSecurityGroups/{name}"
        self.closed_ports[group] = deny_tcp
        return group

    def fits(self, machine: Machine) -> bool:
        return len(machine.secondaries()) <= self.room_per_machine

    def _choose(self, machine: Machine, nic: str, family: int) -> str:
        first = ipaddress.ip_address(plan.vnet_pod_addresses(machine.node, family, 1, nic)[0])
        first += (100 + plan.node_number(machine.node)) * 256
        candidates = (str(first + offset) for offset in itertools.count())
        used = {*machine.assigned.values(), *machine.static_addresses().values(), *self.taken}
        return next(address for address in candidates if address not in used)

    def realise(self, machine: Machine) -> None:
        wanted, links = machine.secondaries(), self.cluster.fabric
        for name, nic in machine.nics.items():
            gone = [key for key in machine.assigned if key[0] == name and key not in wanted]
            if gone:
                links.unassign(machine.node, *map(machine.assigned.pop, gone), nic=name)
            new = [key for key in wanted if key[0] == name and key not in machine.assigned]
            for key in new:
                static = machine.static_addresses().get(key)
                machine.assigned[key] = static or self._choose(machine, name, wanted[key])
            if new:
                links.assign(machine.node, *map(machine.assigned.__getitem__, new), nic=name)
            group = nic.get("networkSecurityGroup", {}).get("id")
            self._guard(fabric.port_name(machine.node, name), self.closed_ports.get(group, []))

    def _guard(self, port: str, closed: list[int]) -> None:
        if self.guarded.get(port, []) == closed:
            return
        self.guarded[port] = closed
        rules = [
            f'oifname "{name}" tcp dport {number} tcp flags & (syn | ack) == syn drop'
            for name, numbers in self.guarded.items()
            for number in numbers
        ]
        chain = ["chain inbound {", "type filter hook forward priority 0", *rules, "}"]
        lines = ["table inet nsg", "delete table inet nsg", "table inet nsg {", *chain, "}", ""]
        self.cluster.run(fabric.HOST, "nft", "-f", "-", input="\n".join(lines))

    def clear(self, machines: list[Machine]) -> None:
        for machine in machines:
            machine.nics = {name: {"ipConfigurations": []} for name in machine.nics}
            if self.cluster.has_host(machine.node):
                self.realise(machine)
