"""What Helm makes of the chart on a real API server: reused values, and the kinds that it finds."""

import json
import shutil

import pytest
import yaml

from packaging_tools import VERSION, gateway_api_crds
from weftlab import LabError, manifests
from weftlab.kubelet import CHART

pytestmark = pytest.mark.lab(control="api", nodes=0, dataplane="none")

OLD, NEW = (f"sha256:{digit * 64}" for digit in "12")
REPOSITORY = "registry.test/weft"


def edit(path, change):
    document = yaml.safe_load(path.read_text())
    change(document)
    path.write_text(yaml.safe_dump(document))


def published(folder, digest):
    """The chart as `make push` publishes it."""
    chart = shutil.copytree(CHART, folder)
    image = {"weft.io/image-repository": REPOSITORY, "weft.io/image-digest": digest}
    edit(chart / "Chart.yaml", lambda metadata: metadata.update(annotations=image))
    return chart


def first_release(folder, digest):
    """A chart with the defaults of release 0.1.0, which named the images in its values."""

    def change(values):
        del values["valuesFormat"]
        values["image"].update(repository=REPOSITORY, digest=digest)
        values["ingress"]["image"]["tag"] = "v3.7.1"

    chart = shutil.copytree(CHART, folder, ignore=shutil.ignore_patterns("templates"))
    edit(chart / "values.yaml", change)
    return chart


@pytest.fixture
def upgrade(lab):
    yield lambda *argv: lab.helm("upgrade", "--install", "-n", "kube-system", "weft", *argv)
    lab.helm("uninstall", "-n", "kube-system", "weft")


def image_of(lab, workload):
    path = "jsonpath={.spec.template.spec.containers[0].image}"
    return lab.kubectl("-n", "kube-system", "get", workload, "-o", path)


def test_reused_values_get_the_new_charts_image(lab, upgrade, tmp_path):
    upgrade(published(tmp_path / "old", OLD), "--set", "config.policy.reject=true")
    assert image_of(lab, "daemonset/weft") == f"{REPOSITORY}@{OLD}"
    notes = upgrade(published(tmp_path / "new", NEW), "--reuse-values")
    assert image_of(lab, "daemonset/weft") == f"{REPOSITORY}@{NEW}"
    assert "Your values hold" not in notes
    assert "reject: true" in lab.helm("get", "values", "-n", "kube-system", "weft")


def test_a_users_own_image_is_kept_and_pointed_out(lab, upgrade, tmp_path):
    upgrade(published(tmp_path / "old", OLD), "--set", "image.repository=mirror.test/a,image.tag=x")
    new = published(tmp_path / "new", NEW)
    assert "Your values hold Weft's image at x," in upgrade(new, "--reuse-values")
    assert image_of(lab, "daemonset/weft") == "mirror.test/a:x"
    upgrade(new, "--reuse-values", "--set", "image.tag=,image.digest=")
    assert image_of(lab, "daemonset/weft") == f"mirror.test/a@{NEW}"


@pytest.mark.parametrize(("digest", "ingress"), [(OLD, "false"), ("", "true")])
def test_the_first_releases_images_are_not_reused(lab, upgrade, tmp_path, digest, ingress):
    upgrade(first_release(tmp_path / "old", digest), "--set", f"ingress.enabled={ingress}")
    new = published(tmp_path / "new", NEW)
    with pytest.raises(LabError, match="use --reset-then-reuse-values"):
        upgrade(new, "--reuse-values")
    upgrade(new, "--reset-then-reuse-values")
    assert image_of(lab, "daemonset/weft") == f"{REPOSITORY}@{NEW}"


def test_the_first_releases_values_are_reused_if_they_pin_no_image(lab, upgrade, tmp_path):
    upgrade(first_release(tmp_path / "old", ""))
    upgrade(CHART, "--reuse-values")
    assert image_of(lab, "daemonset/weft") == f"{REPOSITORY}:{VERSION}"


def test_shared_settings_are_compared_with_the_ready_agents(lab, upgrade):
    def set_ranges(*ranges):
        upgrade(CHART, f"--set=image.repository=weft,podCIDRs={{{','.join(ranges)}}}")

    def start_agent(name, ready):
        found = lab.kubectl("-n", "kube-system", "get", "daemonset/weft", "-o", "json")
        spec = {"containers": [{"name": "agent", "image": "weft"}]}
        pod = manifests.new("Pod", f"kube-system/{name}", spec=spec)
        pod["metadata"] |= json.loads(found)["spec"]["template"]["metadata"]
        lab.apply({**pod, "status": {"conditions": [{"type": "Ready", "status": ready}]}})

    with lab.scope():
        set_ranges("10.224.0.0/16")
        start_agent("broken", "False")
        set_ranges("10.244.0.0/16")
        start_agent("working", "True")
        with pytest.raises(LabError, match=r"podCIDRs cannot lose 10\.244\.0\.0/16"):
            set_ranges("10.224.0.0/16")
        set_ranges("10.244.0.0/16", "fd00:bad::/64")
        start_agent("stuck", "False")
        set_ranges("10.244.0.0/16", "fd00:244::/64")


def test_uninstalling_on_request_leaves_no_admission_policy(lab):
    install = ("upgrade", "--install", "-n", "kube-system", "weft", CHART)
    for wanted, left in (("false", 2), ("true", 0)):
        lab.helm(*install, "--set", "image.repository=weft")
        lab.helm(*install, "--reuse-values", "--set", f"uninstall={wanted}")
        lab.helm("uninstall", "-n", "kube-system", "weft")
        kinds = "validatingadmissionpolicies,validatingadmissionpolicybindings"
        assert lab.kubectl("get", kinds, "-o", "name").count("/weft") == left


@pytest.mark.slow
def test_gateways_are_served_once_the_last_crd_is_there(lab, upgrade, tmp_path):
    def install(crds):
        lab.kubectl("create", *(f"--filename={path}" for path in crds))
        lab.kubectl("wait", "--for=condition=Established", "--timeout=120s", "crd", "--all")
        return upgrade(chart, "--set", "ingress.enabled=true")

    chart = published(tmp_path / "chart", NEW)
    crds = [path for path in gateway_api_crds().iterdir() if "_vap_" not in path.name]
    (tls_routes,) = (path for path in crds if "tlsroutes" in path.name)
    assert "Gateway API:\nv1/TLSRoute.\n" in install(set(crds) - {tls_routes})
    assert lab.kubectl("get", "gatewayclasses", "-o", "name") == ""
    assert "Gateways are not served" not in install([tls_routes])
    assert lab.kubectl("get", "gatewayclasses", "-o", "name").endswith("/weft\n")
