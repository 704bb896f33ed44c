"""`tools/setup` and `make demo`: what a newcomer meets first."""

import hashlib
import platform
import re
import subprocess
from pathlib import Path

import pytest

from weftlab import cgroups, programs

PROGRAM = b"#!/bin/sh\necho kube-proxy\n"


@pytest.fixture
def release(tmp_path):
    """A folder that stands in for the Kubernetes project's downloads."""
    version = re.search(r"^KUBERNETES=(.*)", programs.SETUP.read_text(), re.MULTILINE)[1]
    architecture = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
    folder = tmp_path / f"release/v{version}/bin/linux/{architecture}"
    folder.mkdir(parents=True)
    (folder / "kube-proxy").write_bytes(PROGRAM)
    (folder / "kube-proxy.sha256").write_text(hashlib.sha256(PROGRAM).hexdigest())
    return folder


def run_setup(tmp_path, *argv):
    """Runs it where there is no conda and no Kubernetes."""
    path = tmp_path / "path"
    if not path.exists():
        path.mkdir()
        for program in Path("/usr/bin").iterdir():
            if not re.search("kube|conda|mamba", program.name):
                (path / program.name).symlink_to(program)
    env = {
        "PATH": str(path),
        "WEFT_TOOLS": str(tmp_path / "tools"),
        "WEFT_KUBERNETES_RELEASE": (tmp_path / "release").as_uri(),
    }
    return subprocess.run([programs.SETUP, *argv], env=env, capture_output=True, text=True)


def test_a_download_is_announced_and_made_once(tmp_path, release):
    assert "kube-proxy is not installed" in run_setup(tmp_path, "path", "kube-proxy").stderr
    first = run_setup(tmp_path, "kube-proxy")
    assert (first.returncode, first.stderr) == (
        0,
        f"setup: downloading {release.as_uri()}/kube-proxy\n",
    )
    installed = run_setup(tmp_path, "path", "kube-proxy").stdout.strip()
    assert subprocess.check_output([installed]) == b"kube-proxy\n"
    assert run_setup(tmp_path, "kube-proxy").stderr == ""


@pytest.mark.parametrize("damaged", ["kube-proxy", "kube-proxy.sha256"])
def test_a_download_that_fails_its_checksum_is_not_kept(tmp_path, release, damaged):
    (release / damaged).write_bytes(b"")
    done = run_setup(tmp_path, "kube-proxy")
    assert done.returncode == 1
    assert "does not match its published checksum" in done.stderr
    assert list((tmp_path / "tools/bin").iterdir()) == []


def test_an_unknown_group_is_named(tmp_path):
    done = run_setup(tmp_path, "biuld")
    assert done.returncode == 1
    assert "no group 'biuld'" in done.stderr


def test_without_root_the_demo_says_so():
    script = (programs.ROOT / "tools/preflight").read_text()
    done = subprocess.run(["sh"], input=script, user=65534, capture_output=True, text=True)
    assert done.returncode == 1
    assert "run it as root" in done.stderr


def test_on_an_old_kernel_the_demo_says_so():
    argv = ["setarch", "--uname-2.6", programs.ROOT / "tools/demo"]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 1
    assert "needs kernel 5.15 or newer, and this is 2.6" in done.stderr


def test_the_demo_shows_both_verdicts_and_cleans_up():
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([programs.ROOT / "tools/demo"], **streams) as demo:
        output = demo.communicate(timeout=600)[0]
    assert demo.returncode == 0, output
    assert output.count("Hello from shop/web on node2") == 3
    lines = output.splitlines()
    for words in (("shop/frontend", "shop/web", "FORWARDED"), ("shop/stranger", "DROPPED")):
        assert any(all(word in line for word in words) for line in lines), output
    assert not (cgroups.mount_point() / f"weft-lab-demo{demo.pid}").exists()
