"""The docs' `az` commands have the options without which they fail for some readers."""

import re

import pytest

from weftlab.programs import ROOT

PAGES = {
    path.relative_to(ROOT): path.read_text().replace("\\\n", " ")
    for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
}


@pytest.mark.parametrize(
    ("command", "option"),
    [
        # It would need a Docker daemon.
        ("az acr login", "--expose-token"),
        # It would need ~/.ssh/id_rsa.pub.
        ("az aks create", "--no-ssh-key"),
        # It would look the identity up in Entra, where a new one takes a while to appear.
        ("az role assignment create", "--assignee-principal-type ServicePrincipal"),
    ],
)
def test_a_command_has_its_option(command, option):
    lines = [line for text in PAGES.values() for line in re.findall(f"{command} .*", text)]
    assert lines and [line for line in lines if option not in line] == []


def test_a_page_that_attaches_a_registry_also_grants_the_role_for_abac():
    pages = [page for page, text in PAGES.items() if "--attach-acr $ACR" in text]
    role = '--role "Container Registry Repository Reader"'
    assert pages and [page for page in pages if role not in PAGES[page]] == []
