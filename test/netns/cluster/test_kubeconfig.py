"""kubectl weft chooses its server and its proxy as the real kubectl does beside it."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from weftlab import programs

pytestmark = pytest.mark.lab(control="api", nodes=1)

NODE = "node1"
ACCOUNT = "/run/secrets/kubernetes.io/serviceaccount"
IN_POD = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": "1"}


@pytest.fixture(params=["kubectl", "kubectl-weft"])
def ask(lab, tmp_path, request):
    """Runs one of the two with a home of its own, and returns its complaint."""
    (tmp_path / "kubectl-weft").symlink_to(programs.BUILD / "weft")
    argv = [tmp_path / "kubectl-weft", "status"]
    if request.param == "kubectl":
        argv = [programs.find("kubectl"), "get", "--raw", "/"]

    def run(cluster, **env):
        config = {"apiVersion": "v1", "kind": "Config"}
        if cluster:
            config["current-context"] = "c"
            config["contexts"] = [{"name": "c", "context": {"cluster": "k", "user": "u"}}]
            config["clusters"] = [{"name": "k", "cluster": cluster}]
            config["users"] = [{"name": "u", "user": {"token": "none"}}]
        (tmp_path / ".kube").mkdir(exist_ok=True)
        (tmp_path / ".kube/config").write_text(json.dumps(config))
        return lab.run(NODE, *argv, env={"HOME": str(tmp_path), **env}, check=False).stderr

    return run


def test_the_service_account_comes_last(lab, ask):
    lab.path(NODE, ACCOUNT).mkdir(parents=True, exist_ok=True)
    lab.path(NODE, f"{ACCOUNT}/token").write_text("none")
    lab.path(NODE, f"{ACCOUNT}/ca.crt").write_text((lab.control.pki / "ca.crt").read_text())
    assert "127.0.0.2:1" in ask({"server": "https://127.0.0.2:1"}, **IN_POD)
    assert "127.0.0.1:1" in ask(None, **IN_POD)
    assert "127.0.0.1:1" in ask({"server": "https://127.0.0.2:1"}, KUBECONFIG="/none", **IN_POD)


def test_a_socks_proxy_gets_the_name_whatever_no_proxy_says(lab, ask):
    def read_request(listener):
        with listener.accept()[0] as client:
            listener.close()
            client.recv(64)
            client.sendall(b"\x05\x00")
            return client.recv(300)

    with lab.socket(NODE) as listener, ThreadPoolExecutor() as pool:
        listener.bind(("127.0.0.1", 0))
        listener.listen(socket.SOMAXCONN)
        listener.settimeout(30)
        proxy = f"socks5://127.0.0.1:{listener.getsockname()[1]}"
        request = pool.submit(read_request, listener)
        ask({"server": "https://api.lab.test", "proxy-url": proxy}, NO_PROXY="*")
        assert b"api.lab.test" in request.result()
