"""API Server VNet Integration: an API server in another subnet calls a webhook on a pod."""

import base64
import http.server
import json
import socketserver
import ssl
import threading

import pytest

from weftlab import LabError, manifests, plan, wait_for
from weftlab.relay import join_sockets

PORT = 8443


class Webhook(http.server.BaseHTTPRequestHandler):
    """Refuses everything, and says whom it saw."""

    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = {"message": f"called by {self.client_address[0]}."}
        review["response"] = {
            "uid": review.pop("request")["uid"],
            "allowed": False,
            "status": status,
        }
        body = json.dumps(review).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Tunnel(http.server.BaseHTTPRequestHandler):
    """Does konnectivity's work: opens the API server's connections from a node."""

    def do_CONNECT(self):
        address, _, port = self.path.rpartition(":")
        with self.server.lab.socket("node1") as far:
            far.settimeout(10)
            far.connect((address, int(port)))
            self.send_response(200)
            self.end_headers()
            join_sockets(far, self.connection)

    def log_message(self, *_):
        pass


def start(server):
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    return server


def serve_webhook(lab, pod, context):
    server = socketserver.ThreadingTCPServer(None, Webhook, bind_and_activate=False)
    server.socket.close()
    server.socket = context.wrap_socket(lab.socket(pod), server_side=True)
    server.socket.bind(("", PORT))
    server.server_activate()
    return start(server)


def install_webhook(lab, pod):
    pki = lab.control.pki
    lab.control.issue("webhook", "/CN=webhook", "DNS:guard.hooks.svc")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pki / "webhook.crt", pki / "webhook.key")
    lab.apply(manifests.service("hooks/guard", {"app": "guard"}, [(443, PORT)]))
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"]}
    webhook = {
        "name": "guard.example.com",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "rules": [{**rule, "resources": ["podtemplates"]}],
        "clientConfig": {
            "service": {"namespace": "hooks", "name": "guard"},
            "caBundle": base64.b64encode((pki / "ca.crt").read_bytes()).decode(),
        },
    }
    path = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"
    lab.api.request("POST", path, {"metadata": {"name": "guard"}, "webhooks": [webhook]})
    return serve_webhook(lab, pod, context)


def wait_for_call_by(lab, caller):
    def attempt():
        template = {"spec": {"containers": [{"name": "app", "image": "app"}]}}
        body = {"metadata": {"name": "trial"}, "template": template}
        try:
            lab.api.request("POST", "/api/v1/namespaces/hooks/podtemplates?dryRun=All", body)
        except LabError as error:
            assert f"called by {lab.address(caller)}." in str(error)
            return True
        return False

    wait_for(attempt, "the webhook's answer", timeout=60)


def egress_flag(folder):
    transport = {"uds": {"udsName": str(folder / "tunnel")}}
    connection = {"proxyProtocol": "HTTPConnect", "transport": transport}
    config = {
        "apiVersion": "apiserver.k8s.io/v1beta1",
        "kind": "EgressSelectorConfiguration",
        "egressSelections": [{"name": "cluster", "connection": connection}],
    }
    (folder / "egress.json").write_text(json.dumps(config))
    return f"--egress-selector-config-file={folder / 'egress.json'}"


@pytest.mark.parametrize("ipam", ["vnet", "overlay"])
def test_the_api_server_and_pods_reach_each_other(make_lab, tmp_path, ipam):
    direct = ipam == "vnet"
    flag = "--enable-aggregator-routing" if direct else egress_flag(tmp_path)
    lab = make_lab(control="api", ipam=ipam, api_server_flags=[flag])
    pod = lab.add_pod("hooks/guard", "node2", labels={"app": "guard"})
    tunnel = start(socketserver.ThreadingUnixStreamServer(str(tmp_path / "tunnel"), Tunnel))
    tunnel.lab = lab
    webhook = install_webhook(lab, pod)
    try:
        wait_for_call_by(lab, "control" if direct else "node1")
    finally:
        for server in (tunnel, webhook):
            server.shutdown()
            server.server_close()

    context = ssl.create_default_context(cafile=lab.control.pki / "ca.crt")
    with lab.socket(pod) as plain:
        plain.settimeout(30)
        plain.connect((plan.KUBERNETES_SERVICE, 443))
        with context.wrap_socket(plain, server_hostname="kubernetes.default.svc"):
            peers = lab.run("control", "ss", "-Htn", f"sport = {plan.API_PORT}").stdout
    assert (pod.address() in peers) == direct
