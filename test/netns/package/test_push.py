"""`make push` by a user who is not root, to a registry on loopback that asks for a password."""

import json
import os
import shutil
import socket
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest

from packaging_tools import VERSION, by_name
from weftlab import programs, wait_for

NOBODY = 65534
ACR_USER = "00000000-0000-0000-0000-000000000000"
TOKEN = "token-from-az"
TOKEN_BCRYPT = "$2b$04$gtu.dvGSyZ31IzD22KS37etV4JcyhzPBv1U50bDEXUxTbu6nPySQq"

# Answers only the command line that needs no Docker daemon, and warns as the real one does.
AZ = """#!/bin/sh
[ "$*" = "acr login --name shop --expose-token --output json" ] || exit 2
echo "WARNING: You can perform manual login using the provided access token" >&2
echo '%s'
"""


class User:
    """Has a home with a copy of the sources, and a folder of programs first on its PATH."""

    def __init__(self, home):
        self.home = home
        (home / "bin").mkdir()
        listing = ("git", "ls-files", "--cached", "--others", "--exclude-standard")
        for name in subprocess.check_output(listing, cwd=programs.ROOT, text=True).splitlines():
            (home / "weft" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(programs.ROOT / name, home / "weft" / name)
        subprocess.run(["chown", "-R", f"{NOBODY}:{NOBODY}", home], check=True)

    def add_program(self, name, script):
        (self.home / "bin" / name).write_text(script)
        (self.home / "bin" / name).chmod(0o755)

    def run(self, *argv, check=True):
        env = {key: value for key, value in os.environ.items() if key.lower().endswith("_proxy")}
        env |= {"HOME": str(self.home), "PATH": f"{self.home}/bin:/usr/bin:/bin"}
        account = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
        done = subprocess.run(
            argv, cwd=self.home / "weft", env=env, capture_output=True, text=True, **account
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done


@pytest.fixture
def user():
    with tempfile.TemporaryDirectory() as home:
        yield User(Path(home))


@pytest.fixture
def registry(tmp_path):
    programs.install("build", "image", "cross", "push", "deploy")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    passwords, config, log = (tmp_path / name for name in ("htpasswd", "registry.json", "log"))
    passwords.write_text(f"{ACR_USER}:{TOKEN_BCRYPT}\n")
    settings = {
        "version": 0.1,
        "storage": {"filesystem": {"rootdirectory": str(tmp_path / "registry")}},
        "http": {"addr": address},
        "auth": {"htpasswd": {"realm": "test", "path": str(passwords)}},
    }
    config.write_text(json.dumps(settings))
    with log.open("w") as output:
        server = subprocess.Popen(
            ["docker-registry", "serve", config], stdout=output, stderr=output
        )
    try:
        wait_for(lambda: "listening" in log.read_text(), "the registry", 60)
        yield address
    finally:
        server.terminate()
        server.wait()


def pull(image, architecture, folder):
    """Unpacks what a node of that architecture would be given."""
    options = ("--src-tls-verify=false", f"--src-creds={ACR_USER}:{TOKEN}")
    copy = ("skopeo", f"--override-arch={architecture}", "copy", *options)
    subprocess.run([*copy, f"docker://{image}", f"dir:{folder}"], check=True, capture_output=True)
    (layer,) = json.loads((folder / "manifest.json").read_text())["layers"]
    with tarfile.open(folder / layer["digest"].split(":")[1]) as files:
        files.extractall(folder / "root")
    return folder / "root"


def run_in(root, machine, program, *arguments, **env):
    """Runs a program of an image. No library of this machine can stand in for a missing one."""
    if machine == os.uname().machine:
        command = ("chroot", root, f"/{program}")
    else:
        command = (f"qemu-{machine}", "-L", root, root / program)
    env = os.environ | env
    return subprocess.check_output([*command, *arguments], env=env, input="{}", text=True)


@pytest.mark.slow
def test_one_command_publishes_what_runs_on_both_architectures(user, registry, tmp_path):
    shutil.copy(programs.find("helm"), user.home / "bin")
    user.add_program("az", AZ % json.dumps({"loginServer": registry, "accessToken": TOKEN}))
    user.run("make", "push", "ACR=shop", "PUSH_FLAGS=--plain-http", "CFLAGS=-O0")

    chart = (f"oci://{registry}/charts/weft", "--plain-http", "--skip-tests")
    manifests = user.run("helm", "template", "weft", *chart).stdout
    items = by_name(manifests[manifests.index("---") :])
    image = items["DaemonSet/weft"]["spec"]["template"]["spec"]["containers"][0]["image"]
    assert image.startswith(f"{registry}/weft@sha256:")

    packages = []
    for architecture, machine in (("amd64", "x86_64"), ("arm64", "aarch64")):
        root = pull(image, architecture, tmp_path / architecture)
        packages.append({path.name for path in (root / "var/lib/dpkg/status.d").iterdir()})
        for program in ("weft", "weftd", "weft-azure"):
            output = run_in(root, machine, f"usr/bin/{program}", "--version")
            assert VERSION in output
        reply = run_in(root, machine, "usr/lib/weft/weft-cni", CNI_COMMAND="VERSION")
        assert "1.0.0" in json.loads(reply)["supportedVersions"]
    assert packages[0] == packages[1] >= {"libc6", "libbpf1", "libssl3"}


def test_missing_packages_are_asked_of_sudo_before_anything_is_built(user):
    user.add_program("dpkg-query", "#!/bin/sh\n")
    user.add_program("sudo", '#!/bin/sh\necho "$@" >"$HOME/asked"\nexit 1\n')
    done = user.run("make", "push", "REGISTRY=127.0.0.1:1", check=False)
    script, verb, *packages = (user.home / "asked").read_text().split()
    assert (script, verb) == ("tools/setup", "apt")
    assert {"gcc", "clang-16", "libbpf-dev", "umoci", "skopeo"} <= set(packages)
    assert any(name.endswith("-cross") for name in packages)
    assert done.returncode and "as root, first run: apt-get install" in done.stderr
    assert not (user.home / "weft/build").exists()
