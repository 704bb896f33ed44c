"""Seeded faults and churn under steady traffic.

node1 and node2 hold the pods of the steady traffic. node3 is the one that reboots. node2's agent is
never killed, so that its memory and descriptors can be watched. With the relay, node2 and node3
each run a replica, so those suffer the partitions and the reboots too.
"""

import contextlib
import itertools
import json
import os
import random
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from egress_tools import apply_everywhere, egress_policy, gateway, leaves_from
from encrypted import Tap, devices, rotate, state
from overlay import PORT, uplink_down
from sandboxes import Sandbox, ask, endpoints
from service_helpers import node_port, service
from traffic import TIMEOUT, Stream, blocked, reaches, serve
from weftlab import manifests, plan, wait_for
from weftlab.agents import exchange
from weftlab.api_relay import ApiRelays
from weftlab.cni import BIN

MORTAL = ("node1", "node3")
REPLICAS = ("node2", "node3")
PORTS = [(80, PORT, "TCP"), (80, PORT, "UDP")]
PATIENCE = 60


def selector(**labels):
    return {"matchLabels": labels}


class Chaos:
    def __init__(self, lab, seed, encryption="off", relay=False):
        self.lab, self.random = lab, random.Random(seed)
        self.numbers = itertools.count()
        self.pods, self.objects = [], {}
        self.token_file = lab.directory / "chaos.token"
        self.account = None
        self.new_token()
        kubeconfig = lab.control.write_kubeconfig("chaos", {"tokenFile": str(self.token_file)})
        self.settings = {"kubeconfig": str(kubeconfig), "flows.historyMiB": 1}
        self.settings["encryption"] = encryption
        self.relays = ApiRelays(lab) if relay else None
        if self.relays:
            self.settings |= self.relays.agent_settings
            for node in REPLICAS:
                self.relays.start(node)
        for node in lab.nodes:
            lab.start_agent(node, self.settings, wait=False)
        for node in lab.nodes:
            lab.agents.wait_until_ready(node)
        self.tap = Tap(lab, "node1", "node2") if encryption == "wireguard" else None
        self.streams = self.open_streams() + self.open_egress_streams()
        self.stopping = threading.Event()
        self.vault = self.start_intruders()

    # ---- Traffic ----

    def open_streams(self):
        lab = self.lab
        self.client = client = lab.add_pod("steady/client", "node1", {"role": "client"})
        web = lab.add_pod("steady/web", "node2", {"app": "web"})
        for host in (web, "node2", "outside"):
            serve(lab, host, PORT)
        lab.apply(service("steady/web", PORTS, {"app": "web"}, type="NodePort"))
        lab.apply(service("churn/pool", PORTS, {"pool": "yes"}))

        streams = []
        for family, protocol in itertools.product(lab.families, ("tcp", "udp")):
            cluster_ip = lab.cluster_ip("steady/web", family)
            for target in [
                (client, web.address(family), PORT),
                (client, cluster_ip, 80),
                (client, lab.address("node2", family), PORT),
                (client, lab.address("outside", family), PORT),
                ("node1", web.address(family), PORT),
                ("node1", cluster_ip, 80),
                ("outside", lab.address("node1", family), node_port(lab, "steady/web", protocol)),
            ]:
                reaches(lab, *target, protocol)
                streams.append(Stream(lab, *target, protocol).start(0.1, PATIENCE))
        return streams

    def open_egress_streams(self):
        """From a pod with bandwidth limits, by an egress gateway."""
        lab, labels = self.lab, {"role": "billing"}
        limits = {f"kubernetes.io/{side}-bandwidth": "10M" for side in ("ingress", "egress")}
        apply_everywhere(lab, egress_policy("steady", labels, gateway("node2")))
        pod = lab.add_pod("steady/billing", "node1", labels, annotations=limits)
        self.egress_server = serve(lab, "outside", PORT + 1)
        streams = []
        for family, protocol in itertools.product(lab.families, ("tcp", "udp")):
            target = pod, lab.address("outside", family), PORT + 1
            leaves_from(lab, *target, lab.address("node2", family), protocol)
            streams.append(Stream(lab, *target, protocol).start(0.1, PATIENCE))
        return streams

    def start_intruders(self):
        """Returns the server that they must never reach."""
        lab = self.lab
        self.vault_pod = vault = lab.add_pod("steady/vault", "node1", {"app": "vault"})
        rule = {"from": [{"podSelector": selector(role="client")}]}
        lab.apply(
            manifests.network_policy(
                "steady/vault", podSelector=selector(app="vault"), ingress=[rule]
            )
        )
        server = serve(lab, vault, PORT)
        intruders = [lab.add_pod(f"steady/intruder-{node}", node) for node in ("node1", "node2")]
        targets = list(itertools.product([*intruders, "node2"], vault.addresses))
        for host, address in targets:
            blocked(lab, host, address, PORT, "udp")
        for address in vault.addresses:
            reaches(lab, self.client, address, PORT, "udp")
        server.seen.clear()
        sockets = [(lab.socket(h, plan.family_of(a), socket.SOCK_DGRAM), a) for h, a in targets]

        def intrude():
            while not self.stopping.wait(0.01):
                for sender, address in sockets:
                    with contextlib.suppress(OSError):
                        sender.sendto(b"denied\n", (address, PORT))
            for sender, _ in sockets:
                sender.close()

        threading.Thread(target=intrude, daemon=True).start()
        lab.defer(self.stopping.set)
        return server

    def check_traffic(self):
        assert self.vault.seen == [], "a denied packet was delivered"
        sources = {source for _, source, _ in self.egress_server.seen}
        assert sources == set(self.lab.addresses("node2")), "a packet bypassed its gateway"
        assert not self.tap or self.tap.cleartext() == set()
        for stream in self.streams:
            lost = [reply.outcome for reply in stream.replies if not reply]
            assert not lost, f"{stream.protocol} to {stream.peer}"

    def pause_streams(self):
        for stream in self.streams:
            stream.stopping.set()
        for stream in self.streams:
            stream.stop()
        self.check_traffic()

    @contextlib.contextmanager
    def physically_cut(self):
        """Packets may be lost inside the block, but every connection must carry on after it."""
        self.pause_streams()
        yield

        def recover(stream):
            def answered():
                reply = stream.exchange(0.5)
                if stream.protocol == "tcp" and not reply and reply.outcome != TIMEOUT:
                    raise RuntimeError(f"{stream.peer}: {reply.outcome}")
                return reply

            wait_for(answered, f"{stream.protocol} to {stream.peer} to recover", PATIENCE)
            stream.start(0.1, PATIENCE)

        with ThreadPoolExecutor(len(self.streams)) as pool:
            list(pool.map(recover, self.streams))

    def send_into_the_cut(self):
        for stream in self.streams:
            stream.exchange(0.001)

    # ---- Churn ----

    def churn(self, without=None):
        """A few changes. No pod is added on the node named."""
        for _ in range(2):
            nodes = [node for node in self.lab.nodes if node != without]
            if len(self.pods) < self.random.randint(1, 10):
                self.add_pod(self.random.choice(nodes))
            else:
                self.lab.delete_pod(self.pods.pop(self.random.randrange(len(self.pods))))
        if self.pods:
            self.lab.set_ready(self.random.choice(self.pods), self.random.random() < 0.7)
        self.toggle_object()

    def add_pod(self, node):
        labels = {"pool": "yes", "group": f"g{self.random.randrange(3)}"}
        pod = self.lab.add_pod(f"churn/pod{next(self.numbers)}", node, labels)
        self.pods.append(pod)
        addresses = [address for each in self.all_pods() for address in each.addresses]
        assert len(addresses) == len(set(addresses)), "an address was given twice"
        for address in self.vault_pod.addresses:
            with self.lab.socket(pod, plan.family_of(address), socket.SOCK_DGRAM) as sender:
                sender.sendto(b"denied\n", (address, PORT))

    def all_pods(self):
        return [pod for node in self.lab.nodes for pod in self.lab.pods.on_node(node)]

    def toggle_object(self):
        number = self.random.randrange(3)
        group = selector(group=f"g{number}")
        rule = {
            "from": [{"namespaceSelector": {}, "podSelector": group}],
            "ports": [{"port": 8000 + number, "protocol": "UDP"}],
        }
        item = self.random.choice(
            [
                service(f"churn/group{number}", PORTS, group["matchLabels"], type="NodePort"),
                manifests.network_policy(f"churn/group{number}", podSelector=group, ingress=[rule]),
                manifests.network_policy(
                    f"steady/more{number}", podSelector=selector(app="vault"), ingress=[rule]
                ),
            ]
        )
        key = item["kind"], manifests.name_of(item)
        if self.objects.pop(key, None):
            self.lab.delete(item)
        else:
            self.objects[key] = item
            self.lab.apply(item)

    # ---- Faults ----

    def kill_agent(self):
        node = self.random.choice(MORTAL)
        self.toggle_object()
        time.sleep(self.random.random() * 0.01)
        self.lab.kill_agent(node)
        self.churn(without=node)
        self.lab.start_agent(node, self.settings)

    def kill_agent_as_it_starts(self):
        node = self.random.choice(MORTAL)
        self.lab.kill_agent(node)
        self.churn(without=node)
        logged = len(self.lab.agent_log(node))
        self.lab.start_agent(node, self.settings, wait=False)
        wait_for(lambda: len(self.lab.agent_log(node)) != logged, "the agent to start")
        time.sleep(self.random.random() * 1.2)
        self.lab.kill_agent(node)
        self.lab.start_agent(node, self.settings)

    def kill_agent_during_add(self):
        node = self.random.choice(MORTAL)
        boxes = [Sandbox(self.lab, node) for _ in range(4)]
        with ThreadPoolExecutor(len(boxes)) as pool:
            calls = [pool.submit(box.call, "ADD") for box in boxes]
            time.sleep(self.random.random() * 0.1)
            self.lab.kill_agent(node)
            self.lab.start_agent(node, self.settings)
        for box, call in zip(boxes, calls, strict=True):
            if not call.result().returncode:
                box.result = json.loads(call.result().stdout)
                assert box.check().returncode == 0, "an ADD that succeeded was forgotten"
            self.discard(box)

    def kill_plugin(self):
        node = self.random.choice(self.lab.nodes)
        for command in ("ADD", "ADD", "DEL"):
            box = Sandbox(self.lab, node)
            if command == "DEL":
                box.add()
            env = {"CNI_COMMAND": command, "CNI_CONTAINERID": box.container_id}
            env |= {"CNI_NETNS": box.netns, "CNI_IFNAME": "eth0", "CNI_PATH": BIN}
            limit = f"{self.random.uniform(0.0005, 0.012):.4f}"
            config = json.dumps(self.lab.runtime.plugins(node)[0])
            argv = ["timeout", "-s", "KILL", limit, f"{BIN}/weft-cni"]
            self.lab.run(node, *argv, input=config, env=env, check=False)
            self.discard(box)

    def discard(self, box):
        """Runtimes do not always send a DEL."""
        if self.random.random() < 0.5:
            box.delete()
        box.destroy()

    def restart_and_compact_api_server(self):
        self.lab.control.stop_api_server()
        revision = self.etcd("range", {"key": "AA=="})["header"]["revision"]
        self.etcd("compaction", {"revision": revision})
        self.lab.control.start_api_server()
        self.churn()

    def etcd(self, call, body):
        with self.lab.socket("control") as stream:
            stream.connect(("127.0.0.1", 2379))
            return json.loads(exchange(stream, "POST", f"/v3/kv/{call}", json.dumps(body))[1])

    @contextlib.contextmanager
    def fabric_drops(self, *matches):
        self.lab.configure("fabric", [f"rule add priority 5 {m} blackhole" for m in matches])
        yield
        self.lab.configure("fabric", ["rule del priority 5"] * len(matches))

    def black_hole_api_server(self):
        node = self.random.choice(self.lab.nodes)
        address, control = self.lab.address(node), plan.CONTROL[0]
        with self.fabric_drops(f"from {address} to {control}", f"from {control} to {address}"):
            self.churn(without=node)
            time.sleep(self.random.random())

    def new_token(self):
        name, old = f"chaos{next(self.numbers)}", self.account
        accounts = "/api/v1/namespaces/kube-system/serviceaccounts"
        request = self.lab.api.request
        if not old:
            binding = ["clusterrolebinding", "chaos", "--clusterrole=cluster-admin"]
            self.lab.kubectl("create", *binding, "--group=system:serviceaccounts:kube-system")
        request("POST", accounts, {"metadata": {"name": name}})
        issued = request("POST", f"{accounts}/{name}/token", {"spec": {"expirationSeconds": 86400}})
        scratch = self.token_file.with_suffix(".new")
        scratch.write_text(issued["status"]["token"])
        scratch.replace(self.token_file)
        self.account = name
        if old:
            request("DELETE", f"{accounts}/{old}")

    def rotate_token(self):
        self.new_token()
        if self.relays:
            self.relays.write_token(self.relays.token_file)
        self.churn()

    def kill_replicas(self, nodes):
        """The churn goes on as they come back, so that agents move in the middle of changes."""
        self.toggle_object()
        time.sleep(self.random.random() * 0.01)
        for node in nodes:
            self.relays.stop(node)
        self.toggle_object()
        for node in nodes:
            self.relays.start(node, wait=False)
        self.churn()

    def kill_replica(self):
        self.kill_replicas([self.random.choice(REPLICAS)])

    def kill_every_replica(self):
        self.kill_replicas(REPLICAS)

    def freeze_replica(self):
        """It falls behind, and then catches up."""
        pid = self.relays.pid(self.random.choice(REPLICAS))
        os.kill(pid, signal.SIGSTOP)
        try:
            self.churn()
        finally:
            os.kill(pid, signal.SIGCONT)

    def partition_node(self):
        node = self.random.choice(self.lab.nodes)
        address = self.lab.address(node)
        with self.physically_cut(), self.fabric_drops(f"from {address}", f"to {address}"):
            self.send_into_the_cut()
            self.churn(without=node)

    def flap_uplink(self):
        node = self.random.choice(self.lab.nodes)
        with self.physically_cut(), uplink_down(self.lab, node):
            self.send_into_the_cut()
            self.churn(without=node)

    def reboot_node(self):
        self.pods = [pod for pod in self.pods if pod.node != "node3"]
        # The Node object and its Leases stay; everything on the machine goes.
        for pod in self.lab.pods.on_node("node3"):
            self.lab.pods.forget(pod)
        self.lab._unplug("node3")
        self.lab._create_node("node3", {})
        if self.relays:
            self.relays.start("node3", wait=False)
        self.lab.start_agent("node3", self.settings)
        self.add_pod("node3")

    def fill_state_folder(self):
        node = self.random.choice(MORTAL)
        box = Sandbox(self.lab, node)
        self.lab.run(node, "mount", "-o", "remount,size=2m", "/run")
        self.lab.run(node, "sh", "-c", "! cat /dev/zero > /run/weft/filler")
        refused = box.call("ADD")
        assert "No space left" in refused.stdout, refused.stdout
        self.churn(without=node)
        self.lab.restart_agent(node, self.settings)
        self.lab.path(node, "/run/weft/filler").unlink()
        self.discard(box.add())

    def rotate_key(self):
        """The rotation is still under way when the next fault comes."""
        node = self.random.choice(self.lab.nodes)
        wait_for(lambda: not state(self.lab, node)["rotating"], "the last rotation", PATIENCE)
        old = state(self.lab, node)["publicKey"]
        rotate(self.lab, node)
        self.churn()
        wait_for(lambda: state(self.lab, node)["publicKey"] != old, "a new key", PATIENCE)

    def delete_wireguard_device(self):
        node = self.random.choice(self.lab.nodes)
        with self.physically_cut():
            device = self.random.choice(devices(self.lab, node))
            self.lab.run(node, "ip", "link", "delete", device, check=False)
            self.send_into_the_cut()

    def faults(self, count):
        """Every kind once in each round, in a seeded order."""
        kinds = [
            self.kill_agent,
            self.kill_agent_as_it_starts,
            self.kill_agent_during_add,
            self.kill_plugin,
            self.restart_and_compact_api_server,
            self.black_hole_api_server,
            self.rotate_token,
            self.partition_node,
            self.flap_uplink,
            self.reboot_node,
            self.fill_state_folder,
        ]
        if self.tap:
            kinds += [self.rotate_key, self.delete_wireguard_device]
        if self.relays:
            kinds += [self.kill_replica, self.kill_every_replica, self.freeze_replica]
        rounds = (self.random.sample(kinds, len(kinds)) for _ in itertools.count())
        return itertools.islice(itertools.chain.from_iterable(rounds), count)

    # ---- The end ----

    def check_addresses(self):
        def exact(node):
            wanted = sorted(a for pod in self.lab.pods.on_node(node) for a in pod.addresses)
            held = sorted(a for item in endpoints(self.lab, node) for a in item["addresses"])
            assert held == wanted, (node, held, wanted)
            assert sorted(ask(self.lab, node, "/v1/ipam")["allocated"]) == wanted
            return True

        wait_for(lambda: all(map(exact, self.lab.nodes)), "leaked addresses to be reclaimed", 90)
