"""The other ways to install: kustomize, from a tarball or git, and over another network plugin."""

import subprocess
import time

import pytest

import packaging_tools as tools
from packaging_tools import REGISTRY, VERSION
from traffic import reaches, serve
from weftlab import plan, programs, wait_for
from weftlab.kube_proxy import TUNNEL
from weftlab.kubelet import IMAGES

pytestmark = pytest.mark.slow


def test_kustomize_takes_nodes_from_not_ready_to_passing_the_charts_tests(make_lab):
    programs.install("deploy")
    programs.make("image")
    lab = make_lab(control="kubelet", dual_stack=True, install=False)
    tools.start_registry(lab)
    tools.copy_to_registry(lab, IMAGES / "weft.tar", f"weft:{VERSION}")
    lab.kubelets.add_dns()
    assert [lab.kubelets.readiness(node)["status"] for node in lab.nodes] == ["False", "False"]

    text = lab.kubectl("kustomize", programs.ROOT / "conf/kustomize/overlays/dual-stack")
    text = text.replace("registry.example", REGISTRY).replace("api.example", plan.CONTROL[0])
    lab.kubectl("apply", "-f", "-", input=text)
    lab.kubelets.wait_until_ready()
    lab.kubelets.wait_for_deployment("kube-system/coredns")

    values = {"image": {"repository": f"{REGISTRY}/weft"}, "podCIDRs": plan.POD_RANGES}
    hooks = {key: item for key, item in tools.render(values).items() if "/weft-test" in key}
    lab.apply([item for item in hooks.values() if item["kind"] != "Pod"])
    for name in ("weft-test-allowed", "weft-test-denied"):
        lab.apply(hooks[f"Pod/{name}"])
        succeeded = ("--for=jsonpath={.status.phase}=Succeeded", "--timeout=240s")
        lab.kubectl("-n", "kube-system", "wait", f"pod/{name}", *succeeded)


def tarball(folder):
    subprocess.run(["make", "-s", "-C", programs.ROOT, f"BUILD={folder}", "dist"], check=True)
    subprocess.run(["tar", "-xf", f"weft-{VERSION}.tar.gz"], cwd=folder, check=True)
    return folder / f"weft-{VERSION}"


def git_url(folder):
    clone = ("git", "clone", "--quiet", "--depth=1", programs.ROOT.as_uri(), folder / "weft")
    subprocess.run(clone, check=True)
    return folder / "weft"


@pytest.mark.parametrize("get_source", [tarball, git_url])
def test_the_source_installs_elsewhere_and_connects_pods(make_lab, tmp_path, get_source):
    source, prefix = get_source(tmp_path), tmp_path / "staged/usr"
    install = ("install", f"DESTDIR={prefix.parent}", "PREFIX=/usr")
    subprocess.run(["make", "-s", "-C", source, *install], check=True)
    subprocess.run(["rm", "-rf", source], check=True)
    for page, text in (("man1/weft.1", "weft uninstall"), ("man8/weftd.8", "--print-config")):
        man = ("man", "--warnings", "-E", "ascii", "-l", prefix / "share/man" / page)
        done = subprocess.run(man, capture_output=True, text=True, check=True)
        assert text in done.stdout and not done.stderr

    lab = make_lab(control="files", install=False)
    for node in lab.nodes:
        lab.run(node, "sh", "-c", "rm -rf /opt/cni/bin/weft*")
        lab.run(node, prefix / "bin/weft", "prepare-node")
        lab.start_daemon(node, "weftd", prefix / "bin/weftd", *lab.agents.command(node)[1:])
        lab.agents.wait_until_ready(node)
    client, web = lab.add_pod("a/client", "node1"), lab.add_pod("a/web", "node2")
    serve(lab, web, 8080)
    reaches(lab, client, web.address(), 8080)


def test_moving_in_from_the_reference_plugins_and_out_again(make_lab):
    lab = make_lab(control="kubelet", dataplane="iptables")
    tools.deploy_web(lab, "node2")
    tools.deploy(lab, "client", "node1")

    def served():
        return lab.kubectl("get", "pods").count("1/1") == 2 and tools.fetch_from(
            lab, "client", "web"
        )

    def unmanaged():
        return {pod["name"].split("-")[0] for pod in lab.weft("node2", "endpoints")["unmanaged"]}

    def restart_pods():
        lab.kubectl("delete", "pods", "--all", "--now")
        lab.kubectl("-n", "kube-system", "delete", "pods", "-l", "k8s-app=kube-dns", "--now")
        wait_for(served, "the Service to answer", 300)

    wait_for(served, "the Service to answer", 120)
    start = time.monotonic()
    for node in lab.nodes:
        lab.run(node, "ip", "link", "delete", TUNNEL)
    lab.kubelets.install()
    assert "web" in unmanaged()
    restart_pods()
    print(f"moving in: {time.monotonic() - start:.0f} s")
    wait_for(lambda: not unmanaged(), "the old pods to be forgotten")
    assert lab.weft("node2", "endpoints")["endpoints"]

    start = time.monotonic()
    lab.kubelets.install("--set", "uninstall=true")
    lab.kubectl("-n", "kube-system", "rollout", "status", "daemonset/weft-uninstall")
    lab.kubelets.helm("uninstall", "weft")
    for node in lab.nodes:
        lab.kube_proxy.install_network(node)
    lab.kube_proxy.join_tunnels()
    restart_pods()
    print(f"moving out: {time.monotonic() - start:.0f} s")
