"""One client port that reaches a backend on a node's own network both directly and by a Service."""

import itertools

import pytest

from service_helpers import TARGET, expose, node_port
from traffic import Stream, serve

pytestmark = pytest.mark.lab(control="files", dual_stack=True)

_ports = itertools.count(20000)


@pytest.mark.parametrize("step", [1, -1], ids=["service_first", "direct_first"])
def test_both_flows_get_their_own_replies(lab, family, protocol, step):
    source_port = next(_ports)
    name, address = f"shop/web{source_port}", lab.address("node1", family)
    serve(lab, "node1", TARGET)
    expose(lab, name, ["node1"], type="NodePort")
    streams = [
        Stream(lab, "outside", address, port, protocol, source_port=source_port)
        for port in [node_port(lab, name, protocol), TARGET][::step]
    ]
    assert all(stream.exchange(10) for stream in streams * 2)
