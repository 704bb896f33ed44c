"""What the tests of policy by DNS name share: resolvers, and the C libraries' clients."""

import ipaddress
import subprocess

from policy_tools import cluster_policy
from weftlab import manifests, programs, wait_for

PORT = 8080
KUBE_DNS = "kube-system/kube-dns"

# The fabric answers on every address of these, as the internet would.
INTERNET = {4: ipaddress.ip_network("198.18.0.0/15"), 6: ipaddress.ip_network("2001:db8::/64")}

GETADDRINFO = r"""
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
    struct addrinfo hints = { .ai_family = atoi(argv[2]), .ai_socktype = SOCK_STREAM }, *found;
    int error = getaddrinfo(argv[1], NULL, &hints, &found);
    char text[64];

    if (error)
        return error == EAI_NONAME ? 1 : 2;
    for (; found; found = found->ai_next) {
        getnameinfo(found->ai_addr, found->ai_addrlen, text, sizeof(text), NULL, 0, NI_NUMERICHOST);
        puts(text);
    }
    return 0;
}
"""


def internet(number, family=4):
    return str(INTERNET[family][number])


def open_internet(lab):
    for family in lab.families:
        lab.configure("fabric", [f"route replace local {INTERNET[family]} dev lo"], family)


def allow_names(name, *names, tier="Admin", priority=10, **rule):
    rule = {"action": "Accept", "to": [{"domainNames": list(names)}], **rule}
    return cluster_policy(name, tier, priority, egress=[rule])


def only_dns(namespace="shop"):
    """Isolates the namespace's pods but for port 53, to any server."""
    ports = [{"port": 53, "protocol": protocol} for protocol in ("UDP", "TCP")]
    return manifests.network_policy(
        f"{namespace}/only-dns", policyTypes=["Egress"], egress=[{"ports": ports}]
    )


def add_kube_dns(lab, node="node2"):
    pod = lab.add_pod("kube-system/coredns", node, {"k8s-app": "kube-dns"})
    ports = [(53, 53, "UDP"), (53, 53, "TCP")]
    policy = "PreferDualStack"
    lab.apply(manifests.service(KUBE_DNS, {"k8s-app": "kube-dns"}, ports, ipFamilyPolicy=policy))
    return pod


def start_coredns(lab, host, corefile, text):
    corefile.write_text(text)
    child = lab.spawn(host, programs.find("coredns"), "-conf", corefile, stdout=subprocess.PIPE)
    wait_for(lambda: "CoreDNS" in child.stdout.readline(), "CoreDNS to start")
    return child


class Libc:
    """getaddrinfo() of glibc or musl, in a pod that has its own resolv.conf."""

    def __init__(self, folder, compiler):
        self.folder, self.program = folder, folder / f"getaddrinfo-{compiler}"
        command = [compiler, "-x", "c", "-o", self.program, "-"]
        subprocess.run(command, input=GETADDRINFO, text=True, check=True)

    def run(self, lab, pod, server, name, family=0, options=""):
        conf = self.folder / "resolv.conf"
        search = "search shop.svc.cluster.local svc.cluster.local cluster.local"
        conf.write_text(f"nameserver {server}\n{search}\noptions ndots:5 timeout:30 {options}\n")
        # A pod's commands have a mount namespace of their own.
        script = f'mount --bind {conf} /etc/resolv.conf && exec "$@"'
        argv = self.program, name, {0: 0, 4: 2, 6: 10}[family]
        return lab.run(pod, "sh", "-c", script, "sh", *argv, check=False, timeout=12)

    def resolve(self, *arguments, **options):
        done = self.run(*arguments, **options)
        assert done.returncode == 0, done
        return done.stdout.split()
