"""Runs weft-traffic in a lab, and tells loss in the dataplane from loss in the hosts' queues."""

import collections
import itertools
import json
import os
import subprocess
from pathlib import Path

from service_helpers import node_port, service, slices
from traffic import ping, reaches, serve
from weftlab import plan, programs, wait_for

TRAFFIC = programs.BUILD / "weft-traffic"
PORT = 9000
MARKER_PORT = 8999

# Without a duration the tests take their short form: a small table and lower rates.
FULL_LENGTH = "WEFT_LOAD_SECONDS" in os.environ
SECONDS = int(os.environ.get("WEFT_LOAD_SECONDS", 2))
SLOWDOWN = 1 if FULL_LENGTH else 2
SMALL_TABLE = {"tables.connections": 8192, "connections.sweepInterval": "500ms"}
DATAPLANE = os.environ.get("WEFT_LOAD_DATAPLANE", "weft")
MODES = os.environ.get("WEFT_LOAD_MODES", os.environ.get("WEFT_IPAM", "overlay")).split()
FAMILIES = os.environ.get("WEFT_LOAD_FAMILIES", "dual").split()

# The most flows that await a reply. It is far less than a table holds, so that a server which is
# slow to answer does not have its clients' entries evicted.
WINDOW = 2048 if FULL_LENGTH else 120
TIME_LIMIT = SECONDS + 60

# More addresses for `outside`. It answers at the first, and discards what comes to the second.
CLIENTS = {4: "10.225.1.0/24", 6: "fd00:225::100/120"}
SILENT_CLIENTS = {4: "10.225.128.0/17", 6: "fd00:225::8000/113"}

QUEUE_DROPS = {
    *("UdpRcvbufErrors", "UdpSndbufErrors", "Udp6RcvbufErrors", "Udp6SndbufErrors"),
    *("TcpExtListenOverflows", "TcpExtTCPBacklogDrop", "TcpExtTCPReqQFullDrop"),
}


def lab_options(mode):
    if DATAPLANE != "weft":
        return {"control": "api", "dataplane": DATAPLANE, "dual_stack": True, "ipam": mode}
    settings = {} if FULL_LENGTH else dict(SMALL_TABLE)
    if mode == "vnet":
        settings["vnet.ranges"] = plan.NODE_SUBNET[0]
    return {"control": "files", "dual_stack": True, "ipam": mode, "settings": settings}


def add_outside_clients(lab):
    lab.fabric.assign("outside", *CLIENTS.values(), *SILENT_CLIENTS.values())
    routes = [f"route add local {prefix} dev lo" for prefix in CLIENTS.values()]
    routes += [f"route add blackhole {prefix}" for prefix in SILENT_CLIENTS.values()]
    lab.configure("outside", routes)


def warm_up(lab, clients, servers):
    """The kernel queues few packets for a neighbour whose address it has yet to resolve."""
    for client, server, family in itertools.product(clients, servers, lab.families):
        address = lab.address(server, family)
        wait_for(lambda c=client, a=address: ping(lab, c, a, timeout=0.5), f"a ping to {address}")


class Traffic:
    """One process of weft-traffic."""

    def __init__(self, lab, host, command, **options):
        self.host = host
        options = {"seconds": TIME_LIMIT, **options}
        words = [f"{name.replace('_', '-')}={value}" for name, value in options.items()]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = lab.spawn(host, TRAFFIC, command, *words, **pipes)

    def report(self):
        line = self.process.stdout.readline()
        assert line, f"weft-traffic on {self.host} ended with status {self.process.wait()}"
        return json.loads(line)

    def stop(self):
        self.process.stdin.close()
        return self.report()


def start_server(lab, host, protocol, port=PORT, **options):
    lab.sysctl(host, {"core/somaxconn": 8192})
    server = Traffic(lab, host, f"serve-{protocol}", port=port, seconds=3 * TIME_LIMIT, **options)
    assert server.report()["listening"]
    return server


def start_clients(lab, command, routes, rate, **options):
    """Shares a rate among routes, each a host and the options that say where it sends."""
    share = -(-rate // len(routes))
    options = {"rate": share, "flows": share * SECONDS, "window": WINDOW // len(routes), **options}
    return [Traffic(lab, host, command, **options, **route) for host, route in routes]


def total(reports):
    sums = collections.Counter()
    for report in reports:
        for name, value in report.items():
            if not isinstance(value, str):
                sums[name] += value
            elif value:
                sums[value] += report["failed"]
    return sums


def finish(clients):
    return total(client.report() for client in clients)


def expose(lab, name, pod, protocol, backends=1, ports=1):
    """A NodePort Service. Each backend is another port of the one pod, so one server has them all.

    One more port, in the slice that is written last, shows when node1 has learnt of them all.
    """

    def entry(number, target):
        names = {"name": f"p{number}", "protocol": protocol.upper()}
        return {**names, "port": PORT + number, "targetPort": target}

    items = []
    for backend in range(backends):
        targets = [entry(number, PORT + number + backend) for number in range(ports)]
        items += slices(lab, name, [pod], targets, suffix=f"-{backend}")
    entries = [entry(number, PORT) for number in range(ports)]
    marker = {"name": "marker", "protocol": "UDP", "port": MARKER_PORT}
    items += slices(lab, name, [pod], [marker], suffix="-marker")
    lab.apply([service(name, [*entries, marker], type="NodePort"), *items])
    serve(lab, pod, MARKER_PORT, protocols=["udp"])
    for family in lab.families:
        reaches(lab, "node1", lab.cluster_ip(name, family), MARKER_PORT, "udp")
    warm_up(lab, ["outside"], ["node1"])
    return node_port(lab, name, protocol)


def queue_drops(lab, host):
    """The kernel's counts of packets that reached a host, but found a socket's queue full."""
    with lab.netns(host):
        folder = Path("/proc/thread-self/net")
        counts = dict(line.split() for line in (folder / "snmp6").read_text().splitlines())
        lines = ((folder / "snmp").read_text() + (folder / "netstat").read_text()).splitlines()
    for names, values in zip(lines[::2], lines[1::2], strict=True):
        group, *columns = names.replace(":", "").split()
        counts |= {group + c: value for c, value in zip(columns, values.split()[1:], strict=True)}
    return {f"{host} {name}": int(counts[name]) for name in QUEUE_DROPS if int(counts[name])}


def backlog_drops():
    """Packets that found a CPU's input queue full. The count is the whole machine's."""
    lines = Path("/proc/net/softnet_stat").read_text().splitlines()
    return sum(int(line.split()[1], 16) for line in lines)


def dataplane_drops(lab):
    return {
        f"{node} {labels['reason']}": int(value)
        for node in (lab.nodes if DATAPLANE == "weft" else [])
        for name, labels, value in lab.metrics(node).samples
        if name == "weft_dropped_packets_total" and value
    }


class Losses:
    """Counts the packets dropped since its creation, by where they were dropped."""

    def __init__(self, lab):
        self.lab = lab
        self.backlog = backlog_drops()
        self.before = collections.Counter(dataplane_drops(lab))

    def explain(self, hosts, **counts):
        """Prints the counts, and returns the dataplane's drops. Full queues void the test."""
        queues = {}
        for host in set(hosts):
            queues |= queue_drops(self.lab, host)
        drops = dict(collections.Counter(dataplane_drops(self.lab)) - self.before)
        for name, values in counts.items():
            print(f"{name}:", ", ".join(f"{key} {value:.0f}" for key, value in values.items()))
        print(f"dropped by the dataplane: {drops}")
        print(f"dropped by the machine's backlog queues: {backlog_drops() - self.backlog}")
        assert not queues, "sockets' queues overflowed, which is no fault of the dataplane"
        return drops


def assert_offered(counts, rate):
    """Checks that every flow was sent and, in a run at full length, at the rate asked for."""
    assert counts["sent"] >= rate * SECONDS
    if FULL_LENGTH:
        assert counts["rate"] >= 0.97 * rate, "the machine was too busy to offer the load"
