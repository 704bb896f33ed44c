"""The pool while IMDS misbehaves, lags or changes. The IMDS here runs on the node's loopback."""

import contextlib
import http.server
import json
import threading
import time

import pytest

from sandboxes import Sandbox
from traffic import Stream, reaches, serve
from weftlab import plan, wait_for
from weftlab.platform_services import describe_nic

FAST = {"vnet.refreshInterval": "250ms"}
ADDRESSES = plan.vnet_pod_addresses("node1", 4, 3)
PORT = 8080

pytestmark = pytest.mark.lab(control="files", ipam="vnet", nodes=1, vnet_addresses=3, install=False)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        status, body, headers = self.server.reply
        self.server.requests.append((time.monotonic(), self.path, self.headers["Metadata"]))
        if status is None:
            return
        self.send_response(status)
        for header in {"Content-Length": len(body), **headers}.items():
            self.send_header(*header)
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


class Imds(http.server.ThreadingHTTPServer):
    def __init__(self, lab):
        lab.configure("node1", [f"address add {plan.IMDS}/32 dev lo scope host"])
        super().__init__((plan.IMDS, 80), Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = lab.socket("node1")
        self.socket.bind(self.server_address)
        self.server_activate()
        self.nic, self.requests = lab.fabric.nic("node1"), []
        self.answer(200, self.listing(ADDRESSES))

    def listing(self, addresses, others=()):
        nic = describe_nic({**self.nic, "addresses": addresses})
        return json.dumps({"interface": [*others, nic]})

    def answer(self, status, body="", **headers):
        self.reply = status, body, {name.replace("_", "-"): text for name, text in headers.items()}

    def wait_for_requests(self, count):
        wanted = len(self.requests) + count
        wait_for(lambda: len(self.requests) >= wanted, "the agent to ask")


@pytest.fixture(scope="module")
def server(lab):
    with Imds(lab) as made:
        threading.Thread(target=made.serve_forever, args=(0.05,)).start()
        try:
            lab.start_agent("node1", FAST)
            lab.agents.overridden.clear()
            yield made
        finally:
            made.shutdown()


@pytest.fixture(scope="module")
def pod(lab, server):
    made = lab.add_pod("shop/web", "node1")
    serve(lab, made, PORT)
    return made


@pytest.fixture
def imds(lab, server, pod):
    server.answer(200, server.listing(ADDRESSES))
    if lab.agent_request("node1", "GET", "/v1/config")[1]["vnet.refreshInterval"] != "250ms":
        lab.restart_agent("node1", FAST)
    wait_for(lambda: (blocks(lab), problems(lab)) == (ADDRESSES, []), "the usual pool")
    return server


def blocks(lab):
    found = lab.agent_request("node1", "GET", "/v1/ipam")[1]["blocks"]
    return sorted(block["cidr"].removesuffix("/32") for block in found)


def problems(lab):
    return lab.agent_request("node1", "GET", "/v1/ipam")[1]["problems"]


def refusal(lab):
    done = Sandbox(lab).call("ADD")
    assert done.returncode != 0
    return done.stdout


def fill_pool(lab):
    return [lab.add_pod(f"shop/filler{n}", "node1") for n in range(len(ADDRESSES) - 1)]


FAULTS = {
    "throttled": (429, "", "status 429"),
    "updating": (410, "", "status 410"),
    "broken": (500, "{}", "status 500"),
    "cut off": (200, '{"interface": [{"ipv4"', "its reply is unusable"),
    "no NIC": (200, '{"interface": []}', "it lists no NIC"),
    "hangs up": (None, "", "cannot read the NIC's addresses from IMDS"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_reply_changes_nothing_and_is_reported(lab, imds, pod, fault):
    status, body, message = FAULTS[fault]
    stream = Stream(lab, "outside", pod.address(), PORT)
    stream.start()
    imds.answer(status, body)
    assert message in wait_for(lambda: problems(lab), "the report")[0]
    assert blocks(lab) == ADDRESSES
    assert lab.add_pod("shop/new", "node1").address() in ADDRESSES
    assert all(stream.stop())


def test_a_reply_without_the_hosts_address_is_ignored(lab, imds):
    imds.answer(200, imds.listing([]).replace(lab.address("node1"), ADDRESSES[1]))
    assert "lacks the host's own address" in wait_for(lambda: problems(lab), "the report")[0]
    assert blocks(lab) == ADDRESSES
    assert lab.metrics("node1").value("weft_imds_requests_total", result="partial") >= 3


def test_an_address_that_goes_missing_keeps_its_pod_but_gets_no_other(lab, imds, pod):
    imds.answer(200, imds.listing([]))
    wait_for(lambda: blocks(lab) == [pod.address()], "the pool to shrink")
    assert "eth0 has no secondary IPv4 address" in refusal(lab)
    assert lab.agent_request("node1", "GET", "/v1/status")[1]["ready"]
    for host in ("outside", "node1"):
        assert reaches(lab, host, pod.address(), PORT)

    imds.answer(200, imds.listing([a for a in ADDRESSES if a != pod.address()]))
    message = f"a pod has the address {pod.address()}, which IMDS no longer lists"
    wait_for(lambda: problems(lab) == [message], "the report")


def test_a_withdrawn_address_is_not_reused(lab, imds):
    gone, _ = fill_pool(lab)
    imds.answer(200, imds.listing([a for a in ADDRESSES if a != gone.address()]))
    imds.wait_for_requests(2)
    lab.delete_pod(gone)
    assert "the address pool is full" in refusal(lab)


def test_the_nic_is_found_by_its_mac(lab, imds):
    other = describe_nic({"mac": "00:00:00:00:00:01", "primary": ["10.228.0.9"], "addresses": []})
    other["ipv4"]["ipAddress"].append({"privateIpAddress": "10.228.0.10"})
    imds.answer(200, imds.listing([*ADDRESSES, "10.224.1.99"], [other]))
    wait_for(lambda: blocks(lab) == [*ADDRESSES, "10.224.1.99"], "the new address")
    assert imds.requests[-1][1:] == ("/metadata/instance/network?api-version=2021-01-01", "true")


def test_retry_after_is_obeyed(lab, imds):
    imds.answer(429, Retry_After="2")
    imds.wait_for_requests(1)
    imds.answer(429)
    imds.wait_for_requests(1)
    assert imds.requests[-1][0] - imds.requests[-2][0] > 1.9


def test_an_agent_restarts_without_imds(lab, imds, pod):
    imds.answer(500)
    lab.restart_agent("node1", FAST)
    assert blocks(lab) == ADDRESSES
    assert reaches(lab, lab.add_pod("shop/new", "node1"), pod.address(), PORT)


def test_a_new_node_waits_for_imds(lab, imds, pod):
    imds.answer(500)
    lab.stop_agent("node1")
    lab.path("node1", "/run/weft/imds.json").write_text('{"version": 2}')
    lab.start_agent("node1", FAST, wait=False)
    wait_for(lambda: "status 500" in lab.run("node1", "weft", "status", check=False).stdout, "why")
    assert blocks(lab) == [pod.address()]
    imds.answer(200, imds.listing(ADDRESSES))
    wait_for(lambda: blocks(lab) == ADDRESSES, "the pool")


def test_a_full_pool_looks_for_more_and_passes_on_the_controllers_error(lab, imds):
    def annotate(key, value):
        lab.patch("Node", "node1", {"metadata": {"annotations": {f"weft.io/{key}": value}}})

    lab.restart_agent("node1", {"vnet.refreshInterval": "1h"})
    fill_pool(lab)
    try:
        annotate("address-error", "the subnet is full")
        wait_for(lambda: problems(lab), "the report")
        assert "weft-azure cannot add addresses: the subnet is full" in refusal(lab)

        annotate("addresses", "3")
        annotate("address-error", None)
        wait_for(lambda: not problems(lab), "the report to go")
        threading.Timer(1, imds.answer, (200, imds.listing([*ADDRESSES, "10.224.1.99"]))).start()
        assert lab.add_pod("shop/waiting", "node1").address() == "10.224.1.99"
    finally:
        annotate("addresses", None)
        annotate("address-error", None)


def test_a_subnet_that_podcidrs_lacks_is_reported(lab, imds):
    lab.restart_agent("node1", {"podCIDRs": None})
    assert (
        "podCIDRs lacks the IPv4 subnet of eth0"
        in lab.run("node1", "weft", "doctor", check=False).stdout
    )


def test_a_family_that_the_nic_lacks_is_reported(lab, imds):
    lab.restart_agent("node1", {"podCIDRs": ",".join(plan.NODE_SUBNET)}, wait=False)
    message = "eth0 holds none of the IPv6 addresses that IMDS lists for it"
    wait_for(lambda: message in lab.agent_log("node1"), "the report")
    assert message in refusal(lab)
