"""Sandboxes over time: policy from the first packet, leaks, restarts, repairs and the conflist."""

import ipaddress
import json
import shutil

import pytest

from sandboxes import (
    RECORDS,
    Sandbox,
    ask,
    assert_error,
    at_once,
    blocks,
    endpoints,
    leftovers,
    many_sandboxes,
    output,
    pinned_map,
    pod_object,
    wait_until_empty,
)
from traffic import TIMEOUT, Stream, ping, probe, reaches, serve
from weftlab import manifests, wait_for

pytestmark = pytest.mark.lab(
    control="files", nodes=1, dual_stack=True, settings={"repairInterval": "1s"}
)

CONFLIST = "/etc/cni/net.d/05-weft.conflist"
STATUS = {"cniVersion": "1.1.0", "name": "weft"}
SMALL_BLOCK = "10.244.200.0/29"
SMALL_POOL = [str(address) for address in ipaddress.ip_network(SMALL_BLOCK).hosts()]


def only_port(port):
    """Pods labelled app=strict may send to this port alone."""
    egress = [{"ports": [{"port": port, "protocol": name} for name in ("TCP", "UDP")]}]
    selector = {"matchLabels": {"app": "strict"}}
    return manifests.network_policy(
        "shop/only-port", podSelector=selector, policyTypes=["Egress"], egress=egress
    )


def set_blocks(lab, cidrs):
    lab.patch("Node", "node1", {"spec": {"podCIDR": cidrs[0], "podCIDRs": cidrs}})
    wait_for(lambda: blocks(lab) == cidrs, "the blocks")


@pytest.fixture
def small(lab):
    """The lab, with an agent that has never used any of its pool of six addresses."""
    wait_until_empty(lab)
    usual = lab.get("Node", "node1")["spec"]["podCIDRs"]
    lab.stop_agent("node1")
    lab.path("node1", "/run/weft/ipam.json").unlink(missing_ok=True)
    lab.start_agent("node1")
    set_blocks(lab, [SMALL_BLOCK])
    yield lab
    lab.patch("Node", "node1", {"spec": {"podCIDR": usual[0], "podCIDRs": usual}})
    if lab.agent_pid("node1"):
        set_blocks(lab, usual)


def lose_kernel_state(lab):
    """Removes the pins. Programs that are attached run on with the maps that they have."""
    lab.run("node1", "rm", "-r", "/sys/fs/bpf/weft")


def problems(lab):
    return lab.run("node1", "weft", "doctor", check=False).stdout


def test_policy_is_in_force_when_add_returns(lab, family):
    server = serve(lab, "outside", 7001, 7002)
    lab.apply(only_port(7001))
    pod = lab.add_pod("shop/strict", "node1", labels={"app": "strict"}, publish=False)
    outside = lab.address("outside", family)
    assert probe(lab, pod, outside, 7002, "udp", timeout=0.3).outcome == TIMEOUT
    assert probe(lab, pod, outside, 7001, "udp", timeout=10)
    assert len(server.seen) == 1


def test_a_full_pool_is_named_and_a_freed_address_is_reused_last(small):
    boxes = [Sandbox(small).add() for _ in range(3)]
    boxes[1].delete()
    boxes[0].delete()
    small.restart_agent("node1")
    later = [Sandbox(small).add().address() for _ in range(5)]
    assert later == [*SMALL_POOL[3:], SMALL_POOL[1], SMALL_POOL[0]]

    extra = Sandbox(small)
    assert_error(extra.call("ADD"), 11, "pool is full", "6 IPv4 addresses")
    assert extra.links() == ["lo"]
    assert_error(small.cni("node1", "STATUS", config=STATUS), 50, "pool is full")
    assert small.metrics("node1").value("weft_cni_adds_total", result="pool_full") == 1
    assert "all 6 IPv4 addresses are in use" in problems(small)
    assert small.run("node1", "weft", "ipam").stdout.split()[4:] == [
        SMALL_BLOCK,
        "podCIDRs",
        "6",
        "6",
    ]

    boxes[2].delete()
    assert extra.add().address() == SMALL_POOL[2]


def test_a_pod_gets_an_address_of_both_families_or_of_neither(small):
    set_blocks(small, [SMALL_BLOCK, "fd00:244:0:f0::/126"])
    for _ in range(2):
        Sandbox(small).add()
    assert_error(Sandbox(small).call("ADD"), 11, "2 IPv6 addresses")
    assert [block["used"] for block in small.weft("node1", "ipam")["blocks"]] == [2, 2]


def test_sandboxes_that_get_no_del_leak_nothing(small):
    for _ in range(49):
        Sandbox(small, pod="shop/crashing").add().destroy()
    last = Sandbox(small, pod="shop/crashing").add()
    wait_for(lambda: ask(small, "node1", "/v1/ipam")["allocated"] == last.addresses, "one lease")


def test_addresses_do_not_outlive_a_reboot(small):
    old = [Sandbox(small, pod=f"shop/old-{n}").add() for n in range(6)]
    small.apply([pod_object(f"shop/old-{n}", address=old[n].address()) for n in range(6)])
    small.kill_agent("node1")
    for box in old:
        small.run("node1", "ip", "link", "delete", box.veth)
        box.destroy()
    lose_kernel_state(small)
    small.start_agent("node1")
    assert leftovers(small) == {}

    new = [Sandbox(small, pod=f"shop/new-{n}").add() for n in range(6)]
    for box in old[:3]:
        box.delete()
    assert sorted(box.address() for box in new) == SMALL_POOL
    assert all(output(box.check()) is None for box in new)


def test_pods_from_before_a_reboot_can_all_start_again(small):
    names = [f"shop/old-{n}" for n in range(6)]
    small.apply([pod_object(name, address=SMALL_POOL[n]) for n, name in enumerate(names)])
    addresses = [Sandbox(small, pod=name).add().address() for name in reversed(names)]
    assert sorted(addresses) == SMALL_POOL
    assert ask(small, "node1", "/v1/endpoints")["unmanaged"] == []


def test_an_earlier_cnis_pod_keeps_its_address_and_is_reported(small):
    for plugin in ("ptp", "static"):
        shutil.copy(f"/usr/lib/cni/{plugin}", small.path("node1", "/opt/cni/bin"))
    gateway, address = SMALL_POOL[:2]
    small.stop_agent("node1")
    ipam = {"type": "static", "addresses": [{"address": f"{address}/29", "gateway": gateway}]}
    legacy = Sandbox(small).add(type="ptp", ipam=ipam, cniVersion="1.0.0")
    small.apply(pod_object("kube-system/legacy", address=address))
    small.start_agent("node1")

    assert [Sandbox(small).add().address() for _ in range(4)] == SMALL_POOL[2:]
    assert_error(Sandbox(small).call("ADD"), 11, "pool is full")
    assert ping(small, legacy, gateway, timeout=10)
    assert small.ip(legacy, "link show eth0")[0]["mtu"] == 1500
    row = small.run("node1", "weft", "endpoints").stdout.splitlines()[-1]
    assert row.split()[:3] == ["kube-system/legacy", address, "unmanaged"]
    assert small.metrics("node1").value("weft_unmanaged_pods") == 1
    assert "kube-system/legacy" in problems(small)

    small.restart_agent("node1", {"mtu": 1400})
    (inner,) = small.ip(legacy, "link show eth0")
    (outer,) = (
        link for link in small.ip("node1", "link") if link["ifindex"] == inner["link_index"]
    )
    assert (inner["mtu"], outer["mtu"]) == (1500, 1500)


def test_a_burst_of_250_adds_and_dels_has_no_failure(lab):
    wait_until_empty(lab)
    names = [f"shop/burst-{n}" for n in range(250)]
    lab.apply([only_port(7001), *(pod_object(name, labels={"app": "strict"}) for name in names)])
    boxes = many_sandboxes(lab, "node1", names)

    at_once(Sandbox.add, boxes)
    assert len({address for box in boxes for address in box.addresses}) == 500
    assert [entry["egressPolicy"] for entry in endpoints(lab)] == [True] * 250
    at_once(Sandbox.delete, boxes)
    wait_until_empty(lab)


def damage_nothing(lab):
    pass


def lose_records(lab):
    shutil.rmtree(lab.path("node1", RECORDS))


def garble_records(lab):
    for path in lab.path("node1", RECORDS).iterdir():
        path.write_bytes(path.read_bytes()[:40])


@pytest.mark.parametrize(
    "damage", [damage_nothing, lose_records, garble_records, lose_kernel_state]
)
def test_pods_keep_their_addresses_and_policy_across_a_crash(lab, damage):
    wait_until_empty(lab)
    lab.apply(only_port(7001))
    client = lab.add_pod("shop/client", "node1", labels={"app": "strict"})
    web = lab.add_pod("shop/web", "node1")
    server = serve(lab, web, 7001, 7002)
    stream = Stream(lab, client, web.address(), 7001, "udp")
    assert stream.exchange(timeout=10)

    lab.kill_agent("node1")
    damage(lab)
    denied = Stream(lab, client, web.address(), 7002, "udp")
    assert not denied.exchange(timeout=0.1)
    lab.start_agent("node1")

    wait_for(lambda: [entry["state"] for entry in endpoints(lab)] == ["connected"] * 2, "both pods")
    seen = [(entry["name"], entry["addresses"], entry["egressPolicy"]) for entry in endpoints(lab)]
    assert seen == [("client", client.addresses, True), ("web", web.addresses, False)]
    assert stream.exchange(timeout=10)
    assert not denied.exchange(timeout=0.3)
    assert denied.socket.getsockname()[1] not in [port for _, _, port in server.seen]
    assert not {*lab.add_pod("shop/new", "node1").addresses} & {*client.addresses, *web.addresses}

    for name in ("client", "web", "new"):
        lab.delete_pod(f"shop/{name}")
    assert leftovers(lab) == {}


@pytest.mark.parametrize("damage", [damage_nothing, lose_records, lose_kernel_state])
def test_a_sandbox_whose_pod_was_deleted_keeps_its_policy_across_a_crash(lab, damage):
    wait_until_empty(lab)
    serve(lab, "outside", 7001, 7002)
    lab.apply([only_port(7001), pod_object("shop/doomed", labels={"app": "lax"})])
    box = Sandbox(lab, pod="shop/doomed").add()
    doomed = pod_object("shop/doomed", labels={"app": "strict"})
    doomed["spec"]["containers"][0]["ports"] = [
        {"name": "dns", "containerPort": 53, "protocol": "UDP"}
    ]
    lab.apply(doomed)
    wait_for(lambda: endpoints(lab)[0]["egressPolicy"], "the new label")

    lab.kill_agent("node1")
    lab.delete(doomed)
    damage(lab)
    lab.start_agent("node1")
    wait_for(lambda: endpoints(lab)[0]["state"] == "connected", "the sandbox")
    reaches(lab, box, lab.address("outside"), 7001)
    assert probe(lab, box, lab.address("outside"), 7002, timeout=0.3).outcome == TIMEOUT
    if damage is not lose_records:
        lab.apply(only_port(7002))
        reaches(lab, box, lab.address("outside"), 7002)
    box.delete()


def test_a_pod_that_cannot_be_identified_after_a_crash_is_not_freed_of_its_policy(lab):
    wait_until_empty(lab)
    name = "shop/" + "n" * 253
    lab.apply(manifests.network_policy("shop/all", podSelector={}, policyTypes=["Ingress"]))
    box = Sandbox(lab, pod=name).add()
    lab.kill_agent("node1")
    lose_records(lab)
    lab.start_agent("node1")
    assert [entry["state"] for entry in endpoints(lab)] == ["disconnected"]
    assert not ping(lab, box, lab.address("node1"), timeout=0.3)
    box.delete()
    assert leftovers(lab) == {}


def test_a_mistyped_node_name_disconnects_no_pod(lab):
    box = Sandbox(lab).add()
    lab.restart_agent("node1", {"nodeName": "stranger"}, wait=False)
    wait_for(lambda: "addresses: the Node stranger" in lab.agent_log("node1"), "the agent to look")
    lab.restart_agent("node1")
    assert output(box.check()) is None


def test_add_waits_for_an_agent_that_is_starting(lab):
    box = Sandbox(lab)
    socket = lab.path("node1", "/run/weft/weftd.sock")
    away = socket.rename(socket.with_name("away"))

    def come_back():
        try:
            wait_for(lambda: "eth0" in box.links(), "the plugin to make its pair")
        finally:
            away.rename(socket)

    at_once(lambda step: step(), [box.add, come_back])
    assert output(box.check()) is None


def test_add_fails_cleanly_when_its_record_cannot_be_written(lab):
    wait_until_empty(lab)
    box = Sandbox(lab)
    lab.run(
        "node1", "sh", "-c", 'mkdir -p "$0" && mount -t tmpfs -o nr_inodes=1 full "$0"', RECORDS
    )
    try:
        assert_error(box.call("ADD"), 101, "No space left")
        assert leftovers(lab) == {}
    finally:
        lab.run("node1", "umount", RECORDS)
    box.add()


DAMAGE = {
    "filter": "tc qdisc del dev {veth} clsact",
    "route": "ip -6 route del {v6}",
    "neighbour": "ip neighbour replace {v4} dev {veth} lladdr 02:00:00:00:00:01",
    "link": "ip link set {veth} down",
    "table": "bpftool map delete pinned {table} key 0 0 0 0 0 0 0 0 0 0 255 255 {key}",
}


@pytest.mark.parametrize("what", DAMAGE)
def test_the_hosts_side_of_a_sandbox_is_repaired(lab, what):
    def repairs():
        samples = lab.metrics("node1").samples
        return sum(
            n for name, labels, n in samples if "repairs" in name and what in labels.values()
        )

    box = Sandbox(lab).add()
    before = repairs()
    command = DAMAGE[what].format(
        veth=box.veth,
        v4=box.address(4),
        v6=box.address(6),
        table=pinned_map(lab, "node1", "weft_endpoints"),
        key=box.address(4).replace(".", " "),
    )
    lab.run("node1", *command.split())
    wait_for(lambda: repairs() > before, "the repair")
    assert output(box.check()) is None
    for family in lab.families:
        assert ping(lab, "node1", box.address(family), timeout=10)


def test_a_pod_can_opt_out_of_service_translation(lab):
    key = "weft.io/service-translation"
    web = lab.add_pod("shop/web", "node1", labels={"app": "web"})
    serve(lab, web, 8080)
    lab.apply(manifests.service("shop/web", {"app": "web"}, [(80, 8080)]))
    service = lab.cluster_ip("shop/web")
    reaches(lab, web, service, 80)

    meshed = lab.add_pod("shop/meshed", "node1", annotations={key: "false"})
    assert not probe(lab, meshed, service, 80, timeout=0.5)
    assert probe(lab, meshed, web.address(), 8080, timeout=10)
    lab.patch("Pod", meshed.name, {"metadata": {"annotations": {key: "true"}}})
    reaches(lab, meshed, service, 80)
    lab.patch("Pod", meshed.name, {"metadata": {"annotations": {key: "false"}}})
    wait_for(lambda: not probe(lab, meshed, service, 80, timeout=0.3), "the opt-out")


def test_the_conflist_appears_only_once_add_can_be_served(lab):
    node, conflist = lab.get("Node", "node1"), lab.path("node1", CONFLIST)
    lab.stop_agent("node1")
    conflist.unlink()
    lab.patch("Node", "node1", {"spec": {"podCIDR": None, "podCIDRs": None}})
    try:
        lab.start_agent("node1", wait=False)
        wait_for(lambda: "has no podCIDRs" in lab.agent_log("node1"), "the agent to look")
        assert_error(Sandbox(lab).call("ADD"), 11, "has no podCIDRs")
        assert not conflist.exists()
    finally:
        lab.patch("Node", "node1", {"spec": node["spec"]})
    wait_for(conflist.exists, "the conflist")
    Sandbox(lab).add()


def test_the_conflist_is_repaired_and_keeps_chained_plugins(lab):
    def content():
        return conflist.exists() and conflist.read_text().endswith("\n") and conflist.read_text()

    conflist = lab.path("node1", CONFLIST)
    plain = json.loads(content())
    chained = {**plain, "plugins": [*plain["plugins"], {"type": "istio-cni", "log_level": "info"}]}
    conflist.write_text(json.dumps(chained))
    try:
        lab.restart_agent("node1")
        assert conflist.read_text() == json.dumps(chained)
        for damage in (conflist.unlink, lambda: conflist.write_text("{")):
            damage()
            assert json.loads(wait_for(content, "the repair")) == chained
    finally:
        conflist.write_text(json.dumps(plain) + "\n")


def test_a_conflist_that_outranks_wefts_is_reported(lab):
    rival = lab.path("node1", "/etc/cni/net.d/00-other.conf")
    rival.write_text("{}")
    try:
        wait_for(lambda: "00-other.conf outranks" in problems(lab), "the report")
    finally:
        rival.unlink()
