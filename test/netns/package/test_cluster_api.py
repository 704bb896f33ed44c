"""The Cluster API template against the real CRDs. No controller or webhook runs."""

import json
import re

import pytest

from packaging_tools import VERSION, by_name, go_module
from weftlab import LabError, programs

pytestmark = [pytest.mark.slow, pytest.mark.lab(control="api", nodes=0, dataplane="none")]

TEMPLATE = (programs.ROOT / "conf/capz/cluster-template.yaml").read_text()
CRDS = {
    "cluster-api": ["core/config/crd/bases/*_clusters", "core/config/crd/bases/*_machinepools"],
    "cluster-api-provider-azure": ["config/crd/bases/*_azureasomanaged*"],
    "cluster-api-addon-provider-helm": ["config/crd/bases/*_helmchartproxies"],
}
VARIABLES = {
    "CLUSTER_NAME": "shop",
    "KUBERNETES_VERSION": "v1.35.0",
    "AZURE_LOCATION": "westeurope",
    "ASO_CREDENTIAL_SECRET_NAME": "aso",
    "WEFT_REGISTRY": "registry.test",
    "WEFT_VERSION": VERSION,
}


def generate(**variables):
    """Fills in the template, as `clusterctl generate cluster` does."""

    def value(match):
        given = VARIABLES | variables
        return given[match[1]] if match[2] is None else given.get(match[1], match[2])

    return re.sub(r"\$\{(\w+)(?::=([^}]*))?\}", value, TEMPLATE)


@pytest.fixture(scope="module")
def create(lab):
    """What the API server would store. An unknown field or a deprecated version is an error."""
    for module, patterns in CRDS.items():
        folder = go_module("test/upstream/crds", f"sigs.k8s.io/{module}")
        files = [path for pattern in patterns for path in folder.glob(f"{pattern}.yaml")]
        lab.kubectl("create", *(f"--filename={path}" for path in files))
    lab.kubectl("wait", "--for=condition=Established", "--timeout=120s", "crd", "--all")

    def create(text):
        strict = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")
        return json.loads(lab.kubectl("apply", *strict, "-o", "json", "-f", "-", input=text))

    return lambda text: {item["kind"]: item for item in create(text)["items"]}


def test_the_template_is_valid_and_each_reference_names_one_of_its_objects(create):
    items = create(generate())
    assert len(items) == len(by_name(generate())) == 6
    cluster, pool = items["Cluster"]["spec"], items["MachinePool"]["spec"]["template"]["spec"]
    references = cluster["controlPlaneRef"], cluster["infrastructureRef"], pool["infrastructureRef"]
    for reference in references:
        target = items[reference["kind"]]
        assert reference["apiGroup"] == target["apiVersion"].split("/")[0]
        assert reference["name"] == target["metadata"]["name"]


def test_the_chart_is_pulled_with_credentials_if_a_secret_is_named(create):
    def credentials(**variables):
        return create(generate(**variables))["HelmChartProxy"]["spec"]["credentials"]

    assert credentials(WEFT_REGISTRY_SECRET="acr") == {
        "secret": {"name": "acr"},
        "key": "config.json",
    }
    assert credentials()["secret"] == {"name": ""}


def test_the_check_notices_an_unknown_field(create):
    with pytest.raises(LabError, match="unknown field"):
        create(generate().replace("chartName:", "chart: weft\n  chartName:"))


def test_the_check_notices_the_deprecated_version(create):
    old = {"apiVersion": "cluster.x-k8s.io/v1beta1", "kind": "Cluster", "metadata": {"name": "a"}}
    with pytest.raises(LabError, match="deprecated"):
        create(json.dumps(old))
