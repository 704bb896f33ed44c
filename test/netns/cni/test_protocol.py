"""The plugin against the CNI specification: operations, result shapes, error codes, chaining."""

import json
import re
import shutil
import subprocess

import pytest

from sandboxes import Sandbox, assert_error, endpoints, frozen, leftovers, output, wait_until_empty
from traffic import ping
from weftlab import programs

pytestmark = pytest.mark.lab(control="files", nodes=1, dual_stack=True)

VERSIONS = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"]
GATEWAYS = {4: "169.254.1.1", 6: "fe80::1"}
CONFIG = {"cniVersion": "1.1.0", "name": "weft", "type": "weft-cni"}
VALID = "cni.dev/valid-attachments"


@pytest.fixture
def box(lab):
    wait_until_empty(lab)
    return Sandbox(lab)


def call_by_script(lab, script, command, netns, **config):
    """Runs a script that starts the plugin, in a mount namespace of its own."""
    env = {"CNI_COMMAND": command, "CNI_CONTAINERID": "c", "CNI_NETNS": netns, "CNI_IFNAME": "eth0"}
    argv = "unshare", "--mount", "sh", "-ec", script
    return lab.run("node1", *argv, input=json.dumps(CONFIG | config), env=env, check=False)


def reference_plugin(lab, name):
    shutil.copy(f"/usr/lib/cni/{name}", lab.path("node1", "/opt/cni/bin"))


@pytest.mark.parametrize(
    ("given", "echoed"),
    [('{"cniVersion": "0.4.0"}', "0.4.0"), ('{"cniVersion": "9.0.0"}', "9.0.0"), ("", "1.1.0")],
)
def test_version_lists_what_is_supported(lab, given, echoed):
    reply = output(lab.cni("node1", "VERSION", ifname="", config=given))
    assert reply == {"cniVersion": echoed, "supportedVersions": VERSIONS}


@pytest.mark.parametrize("version", VERSIONS)
def test_each_version_has_its_result_shape(lab, box, version):
    box.add(cniVersion=version)
    host = lab.ip("node1", f"link show {box.veth}")[0]
    pod = lab.ip(box, "address show eth0")[0]
    v4, v6 = (entry["local"] for entry in pod["addr_info"])
    mtu = {"mtu": 1450} if version == "1.1.0" else {}
    tags = [{"version": "4"}, {"version": "6"}] if version < "1.0.0" else [{}, {}]
    assert (host["mtu"], pod["mtu"]) == (1450, 1450)
    assert box.result == {
        "cniVersion": version,
        "interfaces": [
            {"name": host["ifname"], "mac": host["address"], **mtu},
            {"name": "eth0", "mac": pod["address"], "sandbox": box.netns, **mtu},
        ],
        "ips": [
            {"address": f"{v4}/32", "gateway": GATEWAYS[4], "interface": 1, **tags[0]},
            {"address": f"{v6}/128", "gateway": GATEWAYS[6], "interface": 1, **tags[1]},
        ],
        "routes": [{"dst": "0.0.0.0/0", "gw": GATEWAYS[4]}, {"dst": "::/0", "gw": GATEWAYS[6]}],
    }
    if version >= "0.4.0":
        assert output(box.check(cniVersion=version)) is None
    else:
        assert_error(box.check(cniVersion=version), 1, "CHECK", "0.4.0")
    box.delete(cniVersion=version)
    assert box.links() == ["lo"]
    assert leftovers(lab) == {}


def test_the_first_packet_after_add_is_answered(lab, box, family):
    box.add()
    assert ping(lab, box, lab.address("node1", family), timeout=10)
    assert ping(lab, "node1", box.address(family), timeout=10)


def test_ipv6_works_in_a_namespace_that_starts_without_it(lab, box):
    lab.sysctl(box, {"ipv6/conf/default/disable_ipv6": 1})
    box.add()
    assert ping(lab, "node1", box.address(6), timeout=10)


@pytest.mark.parametrize(
    ("text", "code", "word"),
    [
        ("", 6, "JSON"),
        ('{"cniVersion": "1.0.0",', 6, "JSON"),
        ('{\n"cniVersion": "1.0.0",\n// a comment\n}', 6, "line 3"),
        ("[]", 6, "not a JSON object"),
        ("[" * 100_000, 6, "nested"),
        ('{"cniVersion": 1}', 6, "cniVersion"),
        (" " * (5 << 20), 7, "4 MiB"),
    ],
    ids=["empty", "cut short", "comment", "list", "deep", "numeric version", "huge"],
)
def test_bad_json_is_named(lab, box, text, code, word):
    assert_error(lab.cni("node1", "ADD", box.container_id, box.netns, config=text), code, word)


def test_input_that_cannot_be_read_is_an_io_failure(lab, box):
    done = call_by_script(lab, "exec /opt/cni/bin/weft-cni < /", "ADD", box.netns)
    assert_error(done, 5, "cannot read")


FAULTS = {
    "unknown version": ({"cniVersion": "2.0.0"}, 1, "2.0.0"),
    "old version": ({"cniVersion": "0.2.0"}, 1, "0.2.0"),
    "no version": ({"cniVersion": None}, 1, "missing"),
    "delegated ipam": ({"ipam": {"type": "host-local"}}, 2, "ipam.type"),
    "no namespace": ({"env": {"CNI_NETNS": "/run/netns/gone"}}, 3, "/run/netns/gone"),
    "no command": ({"env": {"CNI_COMMAND": ""}}, 4, "CNI_COMMAND"),
    "unknown command": ({"env": {"CNI_COMMAND": "MOVE"}}, 4, "CNI_COMMAND"),
    "two missing": ({"env": {"CNI_CONTAINERID": "", "CNI_NETNS": ""}}, 4, "ID CNI_NETNS"),
    "no interface": ({"ifname": ""}, 4, "CNI_IFNAME"),
    "long interface": ({"ifname": "e" * 16}, 4, "CNI_IFNAME"),
    "interface pattern": ({"ifname": "eth%d"}, 4, "CNI_IFNAME"),
    "interface in use": ({"ifname": "lo"}, 4, "lo (CNI_IFNAME) is in use"),
    "bad container id": ({"env": {"CNI_CONTAINERID": '../"x"\n'}}, 4, "CNI_CONTAINERID"),
    "not a namespace": ({"env": {"CNI_NETNS": "/etc/passwd"}}, 4, "not a network namespace"),
    "the host's namespace": ({"env": {"CNI_NETNS": "/proc/self/ns/net"}}, 4, "host's own"),
    "bad arguments": ({"env": {"CNI_ARGS": "A=1;oops"}}, 4, "CNI_ARGS"),
    "bad pod name": ({"env": {"CNI_ARGS": "K8S_POD_NAME=a/../b"}}, 4, "K8S_POD_NAME"),
    "bad prevResult": ({"prevResult": {"ips": 3}}, 6, "prevResult.ips"),
    "no name": ({"name": None}, 7, "name"),
    "relative socket": ({"socket": "weftd.sock"}, 7, "socket"),
    "multicast mac": ({"runtimeConfig": {"mac": "01:00:00:00:00:01"}}, 7, "unicast"),
    "bad port": ({"runtimeConfig": {"portMappings": [{"hostPort": 70000}]}}, 7, "hostPort"),
}


def test_each_fault_has_its_code_and_leaves_nothing(lab, box):
    for options, code, word in FAULTS.values():
        assert_error(box.call("ADD", **options), code, word)
    assert box.links() == ["lo"]
    assert leftovers(lab) == {}


def test_an_error_carries_the_callers_version(box):
    assert (
        json.loads(box.call("ADD", ifname="", cniVersion="0.3.1").stdout)["cniVersion"] == "0.3.1"
    )


def test_a_second_add_fails_and_spares_the_first(lab, box):
    box.add()
    assert_error(box.call("ADD"), 4, "eth0", "in use")
    intruder = Sandbox(lab, netns=box.netns)
    assert_error(intruder.call("ADD"), 4, "eth0", "in use")
    intruder.delete()
    assert output(box.check()) is None


def test_an_add_that_fails_halfway_leaves_nothing(lab, box):
    # The agent has done its part by the time that IPv6 turns out to be off for good.
    lab.sysctl(box, {"ipv6/conf/default/disable_ipv6": 1})
    script = "mount -t tmpfs hidden /proc/sys && exec /opt/cni/bin/weft-cni"
    assert_error(call_by_script(lab, script, "ADD", box.netns), 101, "cannot give eth0 the address")
    assert box.links() == ["lo"]
    assert leftovers(lab) == {}


def test_del_cleans_up_after_a_plugin_that_was_killed(lab, box):
    script = f"""
        exec 3<&0
        /opt/cni/bin/weft-cni <&3 &
        until nsenter --net={box.netns} ip link show eth0; do sleep 0.01; done
        kill -KILL $!
    """
    with frozen(lab, "node1"):
        assert call_by_script(lab, script, "ADD", box.netns).returncode == 0
    assert box.links() == ["lo", "eth0"]
    output(call_by_script(lab, "exec /opt/cni/bin/weft-cni", "DEL", box.netns))
    assert box.links() == ["lo"]
    wait_until_empty(lab)


def test_del_succeeds_twice_and_for_a_stranger(lab, box):
    box.delete()
    box.add()
    box.delete()
    box.delete()
    assert leftovers(lab) == {}


@pytest.mark.parametrize("variables", [{}, {"CNI_NETNS": ""}], ids=["dangling", "unset"])
def test_del_succeeds_with_the_namespace_gone(lab, box, variables):
    box.add().destroy()
    box.delete(env=variables)
    assert leftovers(lab) == {}


def test_del_succeeds_with_a_stuck_agent(lab, box):
    box.add()
    with frozen(lab, "node1"):
        box.delete()
    assert box.links() == ["lo"]
    wait_until_empty(lab)


def test_with_the_agent_down_del_succeeds_and_add_says_to_try_again(lab, box):
    box.add()
    lab.kill_agent("node1")
    assert output(box.check()) is None
    box.delete()
    assert_error(box.call("ADD"), 11, "weftd", "try again")
    assert box.links() == ["lo"]
    assert_error(lab.cni("node1", "STATUS", config=CONFIG), 50, "weftd")
    assert_error(lab.cni("node1", "GC", config={**CONFIG, VALID: []}), 11, "weftd")

    lab.start_agent("node1")
    assert leftovers(lab) == {}
    assert output(lab.cni("node1", "STATUS", ifname="", config=CONFIG)) is None


def test_a_name_can_be_used_again_as_soon_as_del_returns(lab, box):
    for _ in range(10):
        box.add().delete()
    assert leftovers(lab) == {}


LOSSES = {
    "address": ("pod", "ip address del {v6}/128 dev eth0", "address"),
    "route": ("pod", "ip route del default", "route to 0.0.0.0/0"),
    "ipv6 route": ("pod", "ip -6 route del default", "route to ::/0"),
    "link": ("pod", "ip link del eth0", "link eth0 is missing"),
    "link down": ("pod", "ip link set eth0 down", "link eth0 is down"),
    "host link down": ("host", "ip link set {veth} down", "is down in the host"),
    "host route": ("host", "ip route del {v4}", "host's route"),
    "program": ("host", "tc filter del dev {veth} ingress", "BPF program"),
}


def test_check_notices_each_loss(lab):
    boxes = {loss: Sandbox(lab).add() for loss in LOSSES}
    # A running agent would put the host's side right before CHECK could see it.
    lab.stop_agent("node1")
    for loss, (side, command, word) in LOSSES.items():
        box = boxes[loss]
        assert output(box.check()) is None
        command = command.format(v4=box.address(4), v6=box.address(6), veth=box.veth)
        lab.run(box if side == "pod" else "node1", *command.split())
        assert_error(box.check(), 100, word)


def test_check_needs_a_result_a_namespace_and_the_same_mac(box):
    box.add()
    assert_error(box.call("CHECK"), 7, "prevResult")
    box.ip("link set eth0 address 02:00:00:00:00:99")
    assert_error(box.check(), 100, "MAC address", "02:00:00:00:00:99")
    box.destroy()
    assert_error(box.check(), 3, box.netns)


@pytest.mark.parametrize("command", ["GC", "STATUS"])
def test_newer_operations_need_their_version(lab, command):
    assert_error(lab.cni("node1", command, config={**CONFIG, "cniVersion": "1.0.0"}), 1, "1.1.0")


def test_gc_removes_only_this_networks_unlisted_attachments(lab, box):
    def collect(**config):
        return lab.cni("node1", "GC", ifname="", config={**CONFIG, **config})

    def survivors():
        return [entry["containerID"] for entry in endpoints(lab)]

    kept, stale, foreign = box.add(), Sandbox(lab).add(), Sandbox(lab).add(name="other")
    assert output(collect()) is None
    assert_error(collect(**{VALID: [{"id": "x"}]}), 7, VALID)
    assert len(survivors()) == 3

    valid = [
        {"containerID": kept.container_id, "ifname": "eth0"},
        {"containerID": stale.container_id, "ifname": "net1"},
    ]
    assert output(collect(**{VALID: valid})) is None
    assert survivors() == [kept.container_id, foreign.container_id]
    assert stale.links() == ["lo"]

    assert output(collect(**{VALID: None})) is None
    assert survivors() == [foreign.container_id]


def test_a_sandbox_is_its_container_and_interface_not_its_pod(lab):
    wait_until_empty(lab)
    old, new = (Sandbox(lab, pod="shop/web").add() for _ in range(2))
    second = Sandbox(lab, container_id=new.container_id, netns=new.netns).add(ifname="net1")
    assert len({old.address(), new.address(), second.address()}) == 3
    for family in (4, 6):
        route = lab.ip(new, f"route get {lab.address('outside', family)}")
        assert route[0]["dev"] == "eth0"
    assert output(second.check(ifname="net1")) is None

    old.delete()
    second.delete(ifname="net1")
    assert [entry["addresses"] for entry in endpoints(lab)] == [new.addresses]
    assert output(new.check()) is None


def test_a_container_that_returns_in_a_new_namespace_replaces_its_pair(lab, box):
    box.add()
    again = Sandbox(lab, container_id=box.container_id).add()
    assert box.links() == ["lo"]
    assert [entry["addresses"] for entry in endpoints(lab)] == [again.addresses]


@pytest.mark.parametrize("version", ["0.4.0", "1.0.0"])
def test_an_earlier_plugins_result_is_extended(lab, box, version):
    reference_plugin(lab, "ptp")
    reference_plugin(lab, "static")
    ipam = {"type": "static", "addresses": [{"address": "192.0.2.2/24", "gateway": "192.0.2.1"}]}
    dns = {"nameservers": ["192.0.2.53"]}
    first = output(box.call("ADD", "net0", type="ptp", ipam=ipam, dns=dns, cniVersion=version))

    box.add(prevResult=first, cniVersion=version)
    assert box.result["interfaces"][:2] == first["interfaces"]
    assert box.result["ips"][0] == first["ips"][0]
    assert [entry["interface"] for entry in box.result["ips"]] == [1, 3, 3]
    assert box.result["dns"] == dns
    assert output(box.check(cniVersion=version)) is None


@pytest.mark.parametrize("version", ["0.3.1", "1.0.0"])
def test_a_later_plugin_reads_the_result(lab, box, version):
    reference_plugin(lab, "tuning")
    box.args["MAC"] = "02:00:00:00:00:42"
    box.add(cniVersion=version)
    tuning = {"sysctl": {"net.core.somaxconn": "777"}, "dataDir": "/run/tuning"}
    box.add(type="tuning", prevResult=box.result, cniVersion=version, **tuning)

    assert lab.run(box, "cat", "/proc/sys/net/core/somaxconn").stdout == "777\n"
    assert lab.ip(box, "link show eth0")[0]["address"] == box.args["MAC"]
    assert output(box.check()) is None
    assert ping(lab, box, lab.address("node1"), timeout=10)


def test_the_installed_plugin_runs_in_a_chroot_with_only_glibc(lab, box):
    root = lab.path("node1", "/run/glibc-only")
    shutil.copytree(lab.path("node1", "/opt/cni/bin"), root / "opt/cni/bin")
    listing = subprocess.check_output(["ldd", programs.BUILD / "weft-cni"], text=True)
    for library in re.findall(r"\s(/\S*/(?:libc\.so|ld-linux)\S*)", listing):
        (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, root / library[1:])

    script = f"""
        cd /run/glibc-only && mkdir -p run/weft && touch netns
        mount --bind /run/weft run/weft && mount --bind {box.netns} netns
        exec chroot . /opt/cni/bin/weft-cni
    """

    def call(command, **config):
        return output(call_by_script(lab, script, command, "/netns", **config))

    box.result = call("ADD")
    assert ping(lab, "node1", box.address(), timeout=10)
    call("CHECK", prevResult=box.result)
    call("DEL")
    assert leftovers(lab) == {}


def test_the_plugin_needs_no_newer_glibc_than_ubuntu_22_04_has():
    files = [programs.BUILD / "weft-cni", *programs.BUILD.glob("weft-cni-lib-*/*")]
    headers = subprocess.check_output(["objdump", "-p", *files], text=True)
    needed = set(re.findall(r"NEEDED\s+(lib\S+)", headers))
    assert needed == {"libc.so.6", "libmnl.so.0", "libcjson.so.1"}
    assert max(int(minor) for minor in re.findall(r"GLIBC_2\.(\d+)", headers)) <= 35
