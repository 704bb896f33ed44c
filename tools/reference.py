#!/usr/bin/python3
"""Rewrites the tables of keys and commands in docs/ from what the built programs declare."""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
REFERENCE = ROOT / "docs/reference"
GENERATED = re.compile(r"(<!-- make docs -->\n).*?(<!-- end -->)", re.DOTALL)


def output(program: str, option: str) -> str:
    return subprocess.check_output([ROOT / "build" / program, option], text=True)


def table(headings: list[str], rows: list[list[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(c.replace('|', '&#124;') for c in line)} |\n" for line in lines)


def keys() -> str:
    found = re.findall(r"# (.*)\n# Takes (.*)\.\n(\S+): (.*)\n", output("weftd", "--print-config"))
    rows = []
    for meaning, takes, name, value in found:
        default = (
            "empty" if value in ('""', "[]", "null") else "`{}`".format(value.replace('"', ""))
        )
        rows.append([f"`{name}`", default, takes, meaning])
    return table(["Key", "Default", "Takes", "Meaning"], rows)


def commands() -> str:
    found = re.findall(r"^  (\S+(?: [a-z]+)?) +([A-Z].*)$", output("weft", "--help"), re.MULTILINE)
    return table(["Command", "What it does"], [[f"`{name}`", summary] for name, summary in found])


def pages() -> dict[Path, str]:
    """Each page as it should be."""

    def filled(path: Path, text: str) -> str:
        return GENERATED.sub(lambda match: match[1] + text + match[2], path.read_text())

    tables = {REFERENCE / "configuration.md": keys(), REFERENCE / "cli.md": commands()}
    return {path: filled(path, text) for path, text in tables.items()}


if __name__ == "__main__":
    for page, content in pages().items():
        page.write_text(content)
