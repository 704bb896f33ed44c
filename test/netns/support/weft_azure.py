"""Running weft-azure in a lab, and reading what it says."""

import itertools
import signal

from traffic import http_get
from weftlab import LabError, azure, manifests, programs, wait_for
from weftlab.metrics import Metrics

COUNT, PROBLEM = "weft.io/addresses", "weft.io/address-error"
SECRET = {
    "AZURE_TENANT_ID": azure.TENANT,
    "AZURE_CLIENT_ID": azure.CLIENT,
    "AZURE_CLIENT_SECRET": azure.SECRET,
}
PATIENCE = 120
numbers = itertools.count()


def command(lab, settings):
    values = {
        "kubeconfig": lab.control.kubeconfig,
        "azure.resourceManager": azure.URL,
        "azure.authorityHost": f"{azure.URL}/",
        "azure.caFile": lab.control.pki / "ca.crt",
        "leaseDuration": "60s",
        "spareAddresses": 4,
        "batchSize": 8,
        **settings,
    }
    return [
        programs.BUILD / "weft-azure",
        *(f"--set={key}={value}" for key, value in values.items()),
    ]


def start(lab, host="node1", env=SECRET, **settings):
    unit = f"weft-azure-{next(numbers)}"
    lab.start_daemon(host, unit, *command(lab, settings), env=env)
    lab.defer(lambda: print(lab.log(host, unit)))
    lab.defer(lambda: lab.stop_daemon(host, unit, signal.SIGTERM))
    return unit


def note(lab, node, key):
    return lab.get("Node", node)["metadata"].get("annotations", {}).get(key, "")


def stocked(lab, node, count):
    wait_for(lambda: note(lab, node, COUNT) == str(count), f"{count} addresses", PATIENCE)


def metric(lab, name, host="node1", **labels):
    try:
        return Metrics(http_get(lab, host, "127.0.0.1", 9761, "/metrics", timeout=30)[1]).value(
            name, **labels
        )
    except OSError as error:
        raise AssertionError(error) from None


def reported(lab, node, reason, words, nodes=1):
    """A problem is an annotation for the agent, a metric and an Event."""
    wait_for(lambda: words in note(lab, node, PROBLEM), words, PATIENCE)
    wait_for(lambda: metric(lab, "weft_azure_failing_nodes", reason=reason) == nodes, "the metric")
    path = f"/api/v1/events?fieldSelector=reason={reason},involvedObject.name={node}"
    wait_for(lambda: lab.api.request("GET", path)["items"], "the Event", PATIENCE)


def bind(lab, node, count):
    spec = {"nodeName": node, "containers": [{"name": "main", "image": "lab.test/pause:1"}]}
    lab.apply(
        [manifests.new("Pod", f"default/bound-{next(numbers)}", spec=spec) for _ in range(count)]
    )


def add_pod(lab, name, node):
    """Tries again, as the kubelet does, while the node has no address."""

    def attempt():
        try:
            return lab.add_pod(name, node)
        except LabError as error:
            raise AssertionError(error) from None

    return wait_for(attempt, f"an address for {name}", PATIENCE)


def run_agent(lab, node, **settings):
    lab.start_agent(node, settings, wait=False)
    lab.defer(lambda: lab.stop_daemon(node, "weftd", signal.SIGTERM))
