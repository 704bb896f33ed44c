"""Follows docs/get-started/tutorial.md on real kubelets, and compares the output that it shows.

A `yaml` block is saved under the name in its first line. A `console` block holds commands, each
after "$ ", and their output, in which a line of "..." stands for any lines. Of the `sh` blocks only
the one that points kubectl at the lab is run: the others need Azure, or start the lab.
"""

import re
import shutil
import subprocess

import pytest
import yaml

from weftlab import programs, wait_for
from weftlab.kubelet import CHART, IMAGES

pytestmark = pytest.mark.lab(control="kubelet", install=False)

TUTORIAL = programs.ROOT / "docs/get-started/tutorial.md"
CHANGES_THE_CLUSTER = re.compile(r"^\$ (helm install|kubectl apply|kubectl delete) ", re.MULTILINE)

# What differs between two runs, and the word that replaces it.
VARYING = {
    r"\w{3} +\d+ \d\d:\d\d:\d\d\.\d+": "TIME",
    r"\b10\.244\.\d+\.\d+": "ADDRESS",
    r":\d{5} ->": ":PORT ->",
    r"\bv?\d+\.\d+\.\d+\b": "VERSION",
    r"(?<= )(\d+[ms])+(?= )": "AGE",
    r"\bnode\d\b": "NODE",
    r"coredns-\w+-\w+": "COREDNS",
    r" +": " ",
}


def normalise(text):
    for pattern, word in VARYING.items():
        text = re.sub(pattern, word, text)
    return text


def matches(shown, printed):
    pattern = ".*".join(map(re.escape, normalise(shown).split("...\n")))
    return re.fullmatch(pattern, normalise(printed), re.DOTALL)


def publish_chart(lab, folder):
    """Stands in for `make push` and AKS, which supply the image and the API server's address."""
    programs.make("image")
    lab.kubelets.load_image(IMAGES / "weft.tar", "lab.test/weft")
    chart = shutil.copytree(CHART, folder / "chart")
    values = yaml.safe_load((chart / "values.yaml").read_text())
    for key, value in lab.kubelets.values().items():
        values[key] = values[key] | value if isinstance(value, dict) else value
    (chart / "values.yaml").write_text(yaml.safe_dump(values))
    return chart


class Terminal:
    """The reader's shell, in a folder that has the clone's tools and programs."""

    def __init__(self, lab, folder):
        (folder / "tools").symlink_to(programs.ROOT / "tools")
        (folder / "build").symlink_to(programs.BUILD)
        self.folder = folder
        chart = publish_chart(lab, folder)
        self.env = lab.environment({"WEFT_LAB": lab.name, "CHART": str(chart)})
        self.functions = ['helm() { tools/lab helm "$@"; }']

    def run(self, script):
        argv = ("bash", "-ec", "\n".join([*self.functions, "exec 2>&1", script]))
        return subprocess.run(
            argv, cwd=self.folder, env=self.env, stdout=subprocess.PIPE, text=True, timeout=400
        )

    def set_up(self, block):
        done = self.run(block)
        assert done.returncode == 0, done.stdout
        self.functions += re.findall(r"^\w+\(\) \{.*\}$", block, re.MULTILINE)

    def check(self, block):
        for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            command, shown = step.split("\n", 1)
            printed = self.run(command).stdout
            assert matches(shown, printed), f"$ {command}\n{printed}but the page shows:\n{shown}"
        return True


def test_every_command_prints_what_the_page_shows(lab, tmp_path):
    lab.kubelets.add_dns()
    terminal = Terminal(lab, tmp_path)
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", TUTORIAL.read_text(), re.DOTALL | re.MULTILINE)
    assert {language for language, _ in blocks} == {"sh", "yaml", "console"}

    for language, block in blocks:
        if language == "yaml":
            (tmp_path / re.match(r"# (\S+)\n", block)[1]).write_text(block)
        elif language == "sh":
            if block.startswith("kubectl()"):
                terminal.set_up(block)
        elif CHANGES_THE_CLUSTER.search(block):
            terminal.check(block)
        else:
            # A reader is slower than this test, which has to wait for a change to take effect.
            wait_for(lambda block=block: terminal.check(block), "the page's output", 120)
