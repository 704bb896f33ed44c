"""An operator's machine with kubectl weft, and a cluster with readers for it to ask."""

import json
import os

from packaging_tools import deploy, pods, sandbox
from traffic import reaches, serve
from weftlab import programs, wait_for

READERS = "app.kubernetes.io/component=reader"


class Laptop:
    def __init__(self, lab):
        self.lab = lab
        folder = lab.directory / "plugins"
        folder.mkdir()
        (folder / "kubectl-weft").symlink_to(programs.BUILD / "weft")
        self.path = f"{folder}:{os.environ['PATH']}"

        # As with kubelogin, the reader's credential comes from a program.
        lab.control.issue("reader", "/CN=reader")
        status = {
            "clientCertificateData": (lab.control.pki / "reader.crt").read_text(),
            "clientKeyData": (lab.control.pki / "reader.key").read_text(),
        }
        version = "client.authentication.k8s.io/v1beta1"
        credential = {"apiVersion": version, "kind": "ExecCredential", "status": status}
        (folder / "credential").write_text(json.dumps(credential))
        login = {"apiVersion": version, "command": "cat", "args": [str(folder / "credential")]}
        self.kubeconfigs = {
            "admin": lab.control.kubeconfig,
            "reader": lab.control.write_kubeconfig("login", {"exec": login}),
            "stranger": lab.control.issue("stranger", "/CN=stranger"),
        }

    def argv(self, user, *argv):
        variables = (f"PATH={self.path}", f"KUBECONFIG={self.kubeconfigs[user]}")
        return ("env", f"HOME={self.lab.directory}", *variables, programs.find("kubectl"), *argv)

    def kubectl(self, user, *argv, check=True):
        return self.lab.run("control", *self.argv(user, *argv), check=check)

    def flows(self, *argv):
        lines = self.kubectl("reader", "weft", "flows", "-o", "json", *argv).stdout.splitlines()
        return [json.loads(line)["flow"] for line in lines]

    def status(self, user, *argv):
        """Each node's entry, by name."""
        done = self.kubectl(user, "weft", "status", "-o", "json", *argv, check=False)
        report = json.loads(done.stdout)
        assert done.returncode == (0 if report["ready"] else 1)
        return {node["node"]: node for node in report["nodes"]}


def start_cluster(lab):
    """Returns a laptop, a client on node1 and a server on node2."""
    subjects = "readers.subjects[0].kind=User,readers.subjects[0].name=reader"
    lab.kubelets.install("--set", f"readers.enabled=true,{subjects}")
    web, client = deploy(lab, "web", "node2"), deploy(lab, "client", "node1")
    serve(lab, sandbox(lab, web), 7, 8)
    reaches(lab, sandbox(lab, client), web["status"]["podIP"], 8)

    def readers_run():
        phases = [pod["status"]["phase"] for pod in pods(lab, READERS, "weft-readers")]
        return phases == ["Running"] * 2

    wait_for(readers_run, "the readers' pods", 120)
    return Laptop(lab), client, web


def call(lab, client, web):
    """Opens and closes a connection, and returns its source port."""
    with lab.socket(sandbox(lab, client)) as connection:
        connection.settimeout(30)
        connection.connect((web["status"]["podIP"], 7))
        return connection.getsockname()[1]
