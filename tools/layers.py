#!/usr/bin/python3
"""Checks the direction of the product's dependencies: tools/layers.py OBJECT_FOLDER

A file depends on the headers that it includes and on the files whose symbols it uses. Folders may
depend only as LAYERS says, and there may be no cycle between the files or subfolders of a folder.
"""

import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

# A folder may use those before it in its row. Every row may also use the first, the libraries.
LAYERS = [
    "include lib/base lib/config lib/http lib/kube lib/azure lib/linux lib/service lib/policy"
    " lib/flow",
    "bpf",
    "agent/core agent/cluster agent/datapath agent/host agent/ipam agent/fabric agent/policy"
    " agent/endpoint agent/egress agent/names agent/service agent/flow agent/conflist agent",
    "plugin",
    "controller",
    "api-relay",
    "tools/cli tools/node",
]

# These are for macOS and Windows too, so they may not use the Linux library.
PORTABLE = ("lib/kube", "lib/service", "lib/policy", "lib/flow", "tools/cli")
LINUX = "lib/linux"

ROWS = [row.split() for row in LAYERS]
FOLDERS = [folder for row in ROWS for folder in row]

Edge = tuple[Path, Path]


def layer_of(file: Path) -> str:
    """The longest folder of LAYERS that holds the file, or its own folder if none does."""
    holders = [folder for folder in FOLDERS if file.is_relative_to(folder)]
    return max(holders, key=len, default=str(file.parent))


def may_use(user: str, used: str) -> bool:
    if used == LINUX and user in PORTABLE:
        return False
    row = next((row for row in ROWS if user in row), [user])
    usable = row[: row.index(user) + 1]
    return used in usable or (row is not ROWS[0] and used in ROWS[0])


def includes(files: list[Path]) -> Iterator[Edge]:
    for file in files:
        for name in re.findall(r'^#include "(.+)"', file.read_text(), re.MULTILINE):
            # A header that is in none of these places is generated.
            places = (folder / name for folder in (Path(), Path("include"), file.parent))
            if header := next(filter(Path.exists, places), None):
                yield file, header


def symbol_uses(files: list[Path], object_folder: Path) -> Iterator[Edge]:
    compiled = [file for file in files if file.suffix == ".c" and layer_of(file) != "bpf"]
    sources = {str(object_folder / file.with_suffix(".o")): file for file in compiled}
    command = ["nm", "--extern-only", "--portability", "--print-file-name", *sources]
    definitions, uses = defaultdict(list), []
    for line in subprocess.check_output(command, text=True).splitlines():
        name, symbol, kind, *_ = line.split()
        file = sources[name.removesuffix(":")]
        if kind == "U":
            uses.append((file, symbol))
        else:
            definitions[symbol].append(file)
    for file, symbol in uses:
        # Two programs may each define one name.
        usable = [f for f in definitions[symbol] if may_use(layer_of(file), layer_of(f))]
        yield from ((file, used) for used in usable or definitions[symbol])


def cycles(edges: set[Edge]) -> Iterator[str]:
    """One cycle for each folder that has any among its files and subfolders."""
    graphs: dict[Path, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for user, used in edges:
        for depth, (one, other) in enumerate(zip(user.parts, used.parts, strict=False)):
            if one != other:
                graphs[Path(*user.parts[:depth])][one].add(other)
                break
    for folder, graph in sorted(graphs.items()):
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            yield f"{folder}/ has a cycle: {' -> '.join(reversed(error.args[1]))}"


def problems(object_folder: Path) -> Iterator[str]:
    files = sorted({file for folder in FOLDERS for file in Path(folder).rglob("*.[ch]")})
    for file in files:
        if "<uthash.h>" in file.read_text():
            yield f"{file} uses uthash, but the one hash table is lib/base/hash_index.h"
    edges = {*includes(files), *symbol_uses(files, object_folder)}
    for user, used in sorted(edges):
        if not may_use(layer_of(user), layer_of(used)):
            edges.remove((user, used))
            yield f"{user} uses {used}, but {layer_of(user)}/ may not use {layer_of(used)}/"
    yield from cycles(edges)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    sys.exit("\n".join(problems(Path(sys.argv[1]))) or None)
