"""The release archives of kubectl weft, run under Wine, in an empty root and under QEMU."""

import base64
import contextlib
import hashlib
import json
import os
import shutil
import signal
import ssl
import stat
import struct
import subprocess
import tarfile
from pathlib import Path

import pytest
import yaml
from scapy.all import PcapReader

from packaging_tools import deploy, sandbox
from traffic import reaches, serve
from weftlab import plan, programs, wait_for
from weftlab.control_plane import SERVER

pytestmark = [pytest.mark.slow, pytest.mark.lab(control="kubelet", install=False)]

DIST = programs.BUILD / "dist"
PLATFORMS = ["darwin-amd64", "darwin-arm64", "linux-amd64", "linux-arm64", "windows-amd64"]
FOLDER = "Zoë's 設定"
EXEC_VERSION = "client.authentication.k8s.io/v1beta1"


@pytest.fixture(scope="module")
def archives():
    programs.install("cli", "emulators")
    programs.make("dist-cli")
    manifest = yaml.safe_load((DIST / "weft.yaml").read_text())
    return {
        "{os}-{arch}".format(**entry["selector"]["matchLabels"]): entry
        for entry in manifest["spec"]["platforms"]
    }


def unpack(entry, folder):
    shutil.unpack_archive(DIST / entry["uri"].split("/")[-1], folder)
    return folder / entry["bin"]


def test_the_manifest_and_the_checksums_describe_the_archives(archives, tmp_path):
    assert list(archives) == PLATFORMS
    subprocess.run(["sha256sum", "--check", "--strict", "SHA256SUMS"], cwd=DIST, check=True)
    for platform, entry in archives.items():
        content = (DIST / entry["uri"].split("/")[-1]).read_bytes()
        assert hashlib.sha256(content).hexdigest() == entry["sha256"]
        assert unpack(entry, tmp_path / platform).is_file()
        notices = (tmp_path / platform / "LIBRARIES.txt").read_text()
        assert "==== curl (" in notices and "Daniel Stenberg" in notices


def describe(program, *options):
    return subprocess.check_output(["llvm-objdump-16", *options, program], text=True)


@pytest.mark.parametrize(("architecture", "processor"), [("amd64", 7), ("arm64", 12)])
def test_macos_needs_only_its_own_library(archives, tmp_path, architecture, processor):
    program = unpack(archives[f"darwin-{architecture}"], tmp_path)
    assert struct.unpack("<IB", program.read_bytes()[:5]) == (0xFEEDFACF, processor)
    libraries = describe(program, "--macho", "--dylibs-used").splitlines()[1:]
    assert [line.split()[0] for line in libraries] == ["/usr/lib/libSystem.B.dylib"]
    # Apple's processors run no program that lacks a signature.
    assert architecture == "amd64" or "LC_CODE_SIGNATURE" in describe(program, "--private-headers")


def test_windows_needs_only_its_own_libraries(archives, tmp_path):
    headers = describe(unpack(archives["windows-amd64"], tmp_path), "--private-headers")
    names = {line.split()[-1].lower() for line in headers.splitlines() if "DLL Name" in line}
    own = {"advapi32", "bcrypt", "crypt32", "iphlpapi", "kernel32", "ws2_32"}
    assert "kernel32.dll" in names
    assert {name for name in names if not name.startswith("api-ms-win-")} <= {
        f"{name}.dll" for name in own
    }


class Laptop:
    """Runs one build on the lab's control host. `work` is the current folder."""

    def __init__(self, lab, platform, work):
        self.lab, self.work, self.windows = lab, work, platform.startswith("windows")
        self.home, self.env, self.start = work, {}, []
        self.absolute = f"Z:{work}" if self.windows else str(work)

    def argv(self, *argv):
        return ["env", "-C", self.work, *self.start, *argv]

    def weft(self, *argv, env=None, **options):
        env = {"SSL_CERT_FILE": "", **self.env, **(env or {})}
        return self.lab.run("control", *self.argv(*argv), env=env, timeout=180, **options)

    def path(self, *names):
        return ("\\" if self.windows else "/").join(names)

    def write(self, name, text, encoding="utf-8-sig"):
        """Saves a file as Notepad does."""
        (self.work / name).parent.mkdir(parents=True, exist_ok=True)
        (self.work / name).write_text(text, encoding, newline="\r\n")

    def configure(self, user=None, name=None, **cluster):
        """By default, it writes the kubeconfig in the home as `az aks get-credentials` does."""
        user = user or {
            "client-certificate-data": self.pem("admin.crt"),
            "client-key-data": self.pem("admin.key"),
        }
        cluster = {"server": SERVER, "certificate-authority-data": self.pem("ca.crt"), **cluster}
        config = {
            "clusters": [{"name": "k", "cluster": {k: v for k, v in cluster.items() if v}}],
            "users": [{"name": "u", "user": user}],
            "contexts": [{"name": "c", "context": {"cluster": "k", "user": "u"}}],
            "current-context": "c",
        }
        self.write(name or self.home / ".kube/config", yaml.safe_dump(config))

    def pem(self, name):
        return base64.b64encode((self.lab.control.pki / name).read_bytes()).decode()

    def is_let_in(self, *argv, **options):
        return "2 of 2 nodes are ready" in self.weft("status", *argv, **options).stdout


def start_wine(laptop, prefix):
    laptop.env = {
        "WINEPREFIX": str(prefix),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe=",
        "WINEPATH": f"Z:{laptop.work}/bin".replace("/", "\\"),
        "LC_ALL": "C.UTF-8",
    }
    # The server makes every socket, so it must be in the lab too. It ends with the lab.
    quiet = {"env": laptop.env, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    prefix.mkdir()
    assert laptop.lab.spawn("control", "wineserver", "--persistent", **quiet).wait(60) == 0
    assert laptop.lab.spawn("control", "wine", "wineboot", "--init", **quiet).wait(600) == 0
    laptop.home = prefix / "drive_c/users/root"
    laptop.start = ["wine", "bin/kubectl-weft.exe"]


def furnish_root(laptop):
    (laptop.work / "dev").mkdir()
    os.mknod(laptop.work / "dev/null", stat.S_IFCHR | 0o666, os.makedev(1, 3))
    laptop.env, laptop.absolute = {"HOME": "/"}, ""
    laptop.start = ["chroot", ".", "/bin/kubectl-weft"]


def emulate_arm64(laptop):
    laptop.env = {"HOME": str(laptop.work)}
    qemu = (shutil.which("qemu-aarch64"), "-L", laptop.work)
    laptop.start = [f"PATH={laptop.work}/bin", *qemu, "bin/kubectl-weft"]


@pytest.fixture(scope="module")
def web(lab):
    lab.kubelets.install()
    web, client = deploy(lab, "web", "node2"), deploy(lab, "client", "node1")
    serve(lab, sandbox(lab, web), 7)
    reaches(lab, sandbox(lab, client), web["status"]["podIP"], 7)
    return web


@pytest.fixture(scope="module", params=["windows-amd64", "linux-amd64", "linux-arm64"])
def installed(lab, web, archives, tmp_path_factory, request):
    laptop = Laptop(lab, request.param, tmp_path_factory.mktemp("laptop"))
    unpack(archives[request.param], laptop.work / "bin")
    source, login = Path(__file__).with_name("login.c"), laptop.work / "bin/kubelogin"
    if laptop.windows:
        start_wine(laptop, tmp_path_factory.mktemp("wine") / "prefix")
        compiler = [programs.find("zig"), "cc", "-target", "x86_64-windows-gnu", "-O2", "-s"]
        subprocess.run([*compiler, source, "-o", f"{login}.exe"], check=True)
    else:
        (furnish_root if request.param == "linux-amd64" else emulate_arm64)(laptop)
        subprocess.run(["cc", "-static", source, "-o", login], check=True)
    return laptop


@pytest.fixture
def laptop(installed):
    installed.configure()
    return installed


def test_status_with_the_kubeconfig_in_the_home(laptop):
    assert laptop.is_let_in()


def test_kubeconfigs_are_merged_and_name_files_beside_them(lab, laptop):
    for name in ("ca.crt", "admin.crt", "admin.key"):
        laptop.write(f"{FOLDER}/keys/{name}", (lab.control.pki / name).read_text(), "ascii")
    user = {
        "client-certificate": laptop.path("keys", "admin.crt"),
        "client-key": "keys/admin.key",
    }
    absolute = laptop.absolute
    authority = {
        "certificate-authority": laptop.path(absolute, FOLDER, "keys", "ca.crt"),
        "certificate-authority-data": None,
    }
    laptop.configure(user, f"{FOLDER}/config", **authority)
    laptop.configure(server="https://127.0.0.1:1")
    paths = [laptop.path(absolute, "none"), laptop.path(absolute, FOLDER, "config")]
    assert laptop.is_let_in(env={"KUBECONFIG": (";" if laptop.windows else ":").join(paths)})
    assert laptop.is_let_in("--kubeconfig", laptop.path(FOLDER, "config"))


def test_an_rsa_key_as_aks_issues_them(lab, laptop):
    subject = ("-subj", "/O=system:masters/CN=masterclient", "-CA", "ca.crt", "-CAkey", "ca.key")
    for command in (
        ("genrsa", "-traditional", "-out", "rsa.key", "4096"),
        ("req", "-x509", "-key", "rsa.key", *subject, "-out", "rsa.crt"),
    ):
        subprocess.run(["openssl", *command], cwd=lab.control.pki, check=True)
    pems = {"client-certificate-data": "rsa.crt", "client-key-data": "rsa.key"}
    laptop.configure({key: laptop.pem(name) for key, name in pems.items()})
    assert laptop.is_let_in()


def sign_in_with(lab, laptop, command, *args, file="credential.json"):
    token = lab.kubectl("create", "token", "default").strip()
    role = ("clusterrolebinding", "login", "--clusterrole=cluster-admin")
    if not lab.kubectl("get", *role[:2], "--ignore-not-found"):
        lab.kubectl("create", *role, "--serviceaccount=default:default")
    status = {"token": token, "expirationTimestamp": "2999-01-01T01:00:00+01:00"}
    laptop.write("credential.json", json.dumps({"status": status}, indent=1), "ascii")
    variables = [{"name": "CREDENTIAL", "value": file}]
    login = {"apiVersion": EXEC_VERSION, "command": command, "args": list(args), "env": variables}
    laptop.configure({"exec": {**login, "installHint": "Run az aks install-cli."}})


def test_a_credential_plugin_gets_its_words_unchanged(lab, laptop):
    words = ["get-token", "--login", "a b", "", 'say "hi"', "C:\\a b\\", '\\"', "%PATH% & x"]
    sign_in_with(lab, laptop, "kubelogin", *words)
    assert laptop.is_let_in(env={"INHERITED": "yes", "CREDENTIAL": "overridden"})
    *given, inherited, info, _ = (laptop.work / "asked").read_text().split("\0")
    assert (given, inherited) == (words, "yes")
    assert json.loads(info)["apiVersion"] == EXEC_VERSION


def test_a_credential_plugin_may_be_a_script_or_beside_the_kubeconfig(lab, laptop):
    folder = laptop.home / ".kube/my tools"
    folder.mkdir(exist_ok=True)
    if laptop.windows:
        laptop.write(folder / "login.cmd", "@kubelogin %*\n", "ascii")
    else:
        shutil.copy(laptop.work / "bin/kubelogin", folder / "login")
    sign_in_with(lab, laptop, "./my tools/login", "get-token")
    assert laptop.is_let_in()


def test_a_credential_plugins_failure_is_explained(lab, laptop):
    sign_in_with(lab, laptop, "kubelogin", file="none")
    error = laptop.weft("status", check=False).stderr
    assert "please sign in" in error and "kubelogin failed with status 3" in error

    # A program in the current folder does not count.
    [login] = (laptop.work / "bin").glob("kubelogin*")
    shutil.copy(login, laptop.work / f"planted{login.suffix}")
    sign_in_with(lab, laptop, "planted")
    error = laptop.weft("status", check=False).stderr
    assert "planted was not found. Run az aks install-cli." in error


@pytest.mark.parametrize(
    "fault", ["another authority", "no authority", "another name", "another address"]
)
def test_a_server_that_cannot_prove_itself_is_refused(laptop, fault):
    cluster = {
        "another authority": {"certificate-authority-data": laptop.pem("tokens.crt")},
        "no authority": {"certificate-authority-data": None},
        "another name": {"tls-server-name": "other.lab.test"},
        "another address": {"tls-server-name": plan.CONTROL[0] + "1"},
    }
    laptop.configure(**cluster[fault])
    done = laptop.weft("status", check=False)
    assert (done.returncode, done.stdout) == (1, "") and "certificate" in done.stderr.lower()


def test_without_an_authority_the_systems_are_trusted(lab, laptop):
    laptop.configure(**{"certificate-authority-data": None, "insecure-skip-tls-verify": True})
    assert laptop.is_let_in()
    laptop.configure(**{"certificate-authority-data": None})
    authority = (lab.control.pki / "ca.crt").read_text()
    laptop.write("chosen.pem", authority, "ascii")
    assert laptop.is_let_in(env={"SSL_CERT_FILE": "chosen.pem"})
    with trusted(laptop, authority):
        assert laptop.is_let_in()


@contextlib.contextmanager
def trusted(laptop, authority):
    """Adds an authority to the system's: a file on Linux, and a registry key on Windows."""
    if not laptop.windows:
        laptop.write("etc/ssl/certs/ca-certificates.crt", authority, "ascii")
        yield
        shutil.rmtree(laptop.work / "etc")
        return
    der = ssl.PEM_cert_to_DER_cert(authority)
    blob = struct.pack("<3I", 32, 1, len(der)) + der
    name = hashlib.sha1(der).hexdigest().upper()
    key = f"HKLM\\Software\\Microsoft\\SystemCertificates\\Root\\Certificates\\{name}"
    add = ("add", key, "/v", "Blob", "/t", "REG_BINARY", "/d", blob.hex())
    laptop.lab.run("control", "wine", "reg", *add, "/f", env=laptop.env)
    yield
    laptop.lab.run("control", "wine", "reg", "delete", key, "/f", env=laptop.env)


def native(laptop, *argv, **options):
    """What the build for nodes prints as a plugin, in the same folder."""
    plugin = laptop.work / "kubectl-weft-native"
    if not plugin.exists():
        plugin.symlink_to(programs.BUILD / "weft")
    argv = ("env", "-C", laptop.work, plugin, *argv)
    return laptop.lab.run("control", *argv, **options)


def test_flows_read_as_with_glibc(laptop):
    saved = laptop.weft("flows", "--last", "1000", "-o", "json").stdout
    flows = [json.loads(line)["flow"] for line in saved.splitlines()]
    to_web = [flow for flow in flows if flow["l4"].get("TCP", {}).get("destination_port") == 7]
    assert {flow["node_name"] for flow in to_web} == {"node1", "node2"}

    laptop.write("flows.json", saved, "utf-8")
    patterns = ("NODE*", "*2", "n*d*1", "*o**e*2*")
    for argv in (
        *(("flows", "--node-name", pattern, "-o", "json") for pattern in patterns),
        ("flows", "--since", "2001-02-03T04:05:06+07:00"),
        ("top",),
        ("map",),
    ):
        argv = (*argv, "--input-file", "flows.json")
        expected = native(laptop, *argv).stdout
        assert "web" in expected and laptop.weft(*argv).stdout == expected


def test_following_prints_a_new_flow_at_once(lab, web, laptop):
    argv = laptop.argv("flows", "-f", "--last", "1", "--port", "7", "--node", "node2")
    follower = lab.spawn("control", "timeout", "120", *argv, env=laptop.env, stdout=subprocess.PIPE)
    assert follower.stdout.readline()
    with lab.socket("node2") as connection:
        connection.connect((web["status"]["podIP"], 7))
        port = connection.getsockname()[1]
    assert any(f":{port} " in line for line in follower.stdout)
    follower.send_signal(signal.SIGINT)
    assert follower.wait(60) == 0


def test_the_live_map_is_served(lab, laptop):
    argv = laptop.argv("ui", "--no-browser")
    server = lab.spawn("control", "timeout", "120", *argv, env=laptop.env, stdout=subprocess.PIPE)
    url = server.stdout.readline().strip()

    def get(name):
        return lab.run("control", "curl", "-sf", url + name).stdout

    assert get("").endswith("poll();\n</script>\n")
    wait_for(lambda: "default/web" in get("map"), "the totals")
    query = "source=default/client&destination=default/web&port=7/TCP&verdict=FORWARDED"
    assert json.loads(get(f"explain?{query}"))["explain"]["verdict"] == "FORWARDED"
    assert "default/web" in get("flows?search=WEB")
    server.send_signal(signal.SIGINT)
    assert server.wait(60) == 0


def test_a_command_for_one_node_prints_its_output(web, laptop):
    assert web["status"]["podIP"] in laptop.weft("endpoints", "--node", "node2").stdout


def test_binary_files_arrive_whole(web, laptop):
    pod = f"default/{web['metadata']['name']}"
    laptop.weft("capture", pod, "--for", "100ms", "-w", "web.pcap")
    assert PcapReader(str(laptop.work / "web.pcap")).linktype == 1
    laptop.weft("doctor", "--bundle", "bundle.tar.gz")
    with tarfile.open(laptop.work / "bundle.tar.gz") as bundle:
        assert any("node2" in entry.name and entry.size for entry in bundle)


PODS = """\
# Two pods.
kind: Pod
apiVersion: v1
metadata: {name: a, labels: {app: a}}
spec: {containers: [{name: main}]}
---
kind: Pod
apiVersion: v1
metadata: {name: b, labels: {app: b}}
spec: {containers: [{name: main}]}
"""
POLICY = """\
kind: NetworkPolicy
apiVersion: networking.k8s.io/v1
metadata: {name: only-80}
spec:
  podSelector: {matchLabels: {app: b}}
  ingress:
    - ports:
        - port: 80
"""


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_explain_reads_files_as_windows_saves_them(laptop, encoding):
    laptop.write(f"{FOLDER}/app/pods.yaml", PODS, encoding)
    laptop.write(f"{FOLDER}/app/policies/b.yaml", POLICY, encoding)

    def verdict(port, *files, **options):
        argv = ("explain", *files, "--from", "default/a", "--to", "default/b", "--port", port)
        return json.loads(laptop.weft(*argv, "-o", "json", check=False, **options).stdout)[
            "verdict"
        ]

    folder = ("-f", laptop.path(FOLDER, "app", ""))
    assert (verdict("80", *folder), verdict("81", *folder)) == ("FORWARDED", "DROPPED")
    piped = ("-f", laptop.path(FOLDER, "app", "pods.yaml"), "-f", "-")
    assert verdict("81", *piped, input=POLICY.replace("\n", "\r\n")) == "DROPPED"
