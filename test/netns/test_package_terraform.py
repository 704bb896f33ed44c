"""The Terraform module against the real providers' schemas. Nothing reaches Azure."""

import pytest

from packaging_tools import Tofu

pytestmark = [pytest.mark.slow, pytest.mark.lab(control="files", nodes=0, dataplane="none")]


@pytest.fixture(scope="module")
def tofu(lab, tmp_path_factory):
    return Tofu(lab, tmp_path_factory.mktemp("tofu"))


def test_the_modules_own_tests_pass(tofu):
    tofu(".", "fmt", "-check", "-recursive")
    tofu.init(".")
    assert "10 passed, 0 failed" in tofu(".", "test").stdout


@pytest.mark.parametrize(
    "example",
    ["minimal", "existing-vnet", "private", "environments/staging", "environments/production"],
)
def test_an_example_is_valid(tofu, example):
    tofu.init(f"examples/{example}")
    assert "The configuration is valid." in tofu(f"examples/{example}", "validate").stdout
