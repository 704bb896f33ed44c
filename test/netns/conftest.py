"""Fixtures that give tests a lab. docs/internals/lab.md describes them."""

import contextlib
import itertools
import os
import resource

import pytest

from weftlab import Lab, Options, plan

pytest.register_assert_rewrite("traffic")

LOG_LINES = 40

_running = []
_numbers = itertools.count(1)


def pytest_configure():
    """Servers and clients run in this process, and some tests hold thousands of sockets."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def _name():
    """$WEFT_LAB while that is free, so that `tools/lab` finds a lab that WEFT_KEEP left up."""
    name = os.environ.get("WEFT_LAB") or f"test{os.getpid()}"
    if worker := os.environ.get("PYTEST_XDIST_WORKER"):
        name += f"-{worker}"
    return f"{name}-{next(_numbers)}" if any(lab.name == name for lab in _running) else name


def _in_address_mode(options):
    """$WEFT_IPAM=vnet changes the default. `outside` stays beyond the pods' own addresses."""
    if os.environ.get("WEFT_IPAM", "overlay") == "overlay" or "ipam" in options:
        return options
    settings = {"vnet.ranges": plan.NODE_SUBNET[0], **options.get("settings", {})}
    return {"vnet_addresses": 100, **options, "ipam": os.environ["WEFT_IPAM"], "settings": settings}


@contextlib.contextmanager
def _lab(**options):
    lab = Lab(Options(**_in_address_mode(options)), _name())
    if os.environ.get("WEFT_KEEP"):
        lab.down()
    lab.up()
    _running.append(lab)
    try:
        yield lab
    finally:
        _running.remove(lab)
        if not os.environ.get("WEFT_KEEP"):
            lab.down()


@pytest.fixture(scope="module")
def module_lab():
    """Makes a lab that lasts for the module, or until this is called again."""
    with contextlib.ExitStack() as stack:

        def make(**options):
            stack.close()
            return stack.enter_context(_lab(**options))

        yield make


@pytest.fixture(scope="module")
def lab(request):
    """The module's lab, with the options of its `lab` mark."""
    mark = request.node.get_closest_marker("lab")
    with _lab(**(mark.kwargs if mark else {})) as made:
        yield made


@pytest.fixture
def make_lab():
    """Makes labs that last for one test."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(_lab(**options))


@pytest.fixture(autouse=True)
def _undo_what_the_test_makes():
    with contextlib.ExitStack() as stack:
        if not os.environ.get("WEFT_KEEP"):
            for running in _running:
                stack.enter_context(running.scope())
        yield


@pytest.fixture(params=[4, 6], ids=["ipv4", "ipv6"])
def family(request):
    return request.param


@pytest.fixture(params=["tcp", "udp"])
def protocol(request):
    return request.param


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    report = (yield).get_result()
    for running in _running if report.failed else []:
        for node in running.nodes:
            if lines := running.agent_log(node).splitlines()[-LOG_LINES:]:
                report.sections.append((f"weftd on {node}", "\n".join(lines)))
