"""Input at and beyond the stated limits, given to the real programs under caps on memory and CPU.

A program that passes a cap is killed or runs out of memory, and so fails to name the limit.
"""

import subprocess

import pytest

from weftlab import programs

MIB = 1 << 20
CPU_SECONDS = 20
MEMORY_MIB = 128  # of address space, libraries included
LARGEST_OBJECT = 3 * MIB  # the API server's limit on a request
POD = "{apiVersion: v1, kind: Pod, metadata: {name: web}}\n---\n"


def capped(program, *arguments, memory_mib=MEMORY_MIB, **options):
    limits = [f"--as={memory_mib * MIB}", f"--cpu={CPU_SECONDS}", "--core=0"]
    argv = ["prlimit", *limits, programs.BUILD / program, *arguments]
    return subprocess.run(argv, capture_output=True, text=True, check=False, **options)


def explain(path, **options):
    question = "--from", "default/web", "--to", "192.0.2.1", "--port", "80"
    return capped("weft", "explain", "-f", path, *question, **options)


def read_config(path):
    return capped("weftd", "--config", path, "--print-config")


def laughs(line):
    """Each of forty levels holds the one before it twice."""
    return "a0: &a0 {k: x}\n" + "".join(line.format(new=n + 1, old=n) for n in range(40))


BOMBS = {
    "json lists": ("[" * 500_000, "nested more than 100"),
    "json objects": ('{"a":' * 100_000, "nested more than 100"),
    "flow mappings": ("{a: " * 100_000, "nested more than 100"),
    "block lists": ("- " * 400_000, "nested more than 100"),
    "explicit keys": ("? " * 400_000, "nested more than 100"),
    "indentation": ("".join(" " * n + "a:\n" for n in range(1000)), "nested more than 100"),
    "a chain of aliases": (
        "- &a0 x\n" + "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(30_000)),
        "nested more than 100",
    ),
    "doubling aliases": (laughs("a{new}: &a{new} [*a{old}, *a{old}]\n"), "more than 16 MiB"),
    "doubling merges": (
        laughs("a{new}: &a{new} {{l: {{<<: *a{old}}}, r: {{<<: *a{old}}}}}\n"),
        "more than 16 MiB",
    ),
    "aliases of a long string": (
        f"- &a {'x' * 400_000}\n" + "- *a\n" * 100_000,
        "more than 16 MiB",
    ),
    "many directives": (
        "".join(f"%TAG !{n:x}! t\n" for n in range(70_000)) + "---\na: 1\n",
        "more than 1 KiB of %TAG",
    ),
    "tags with a long prefix": (
        f"%TAG ! {'x' * 500_000}\n---\n" + "- !a\n" * 100_000,
        "more than 1 KiB of %TAG",
    ),
}


@pytest.mark.parametrize("read", [explain, read_config])
@pytest.mark.parametrize("bomb", BOMBS)
def test_nesting_aliases_and_directives_are_refused_by_name(tmp_path, read, bomb):
    text, message = BOMBS[bomb]
    (path := tmp_path / "input.yaml").write_text(text)
    done = read(path)
    assert done.returncode == 2
    assert message in done.stderr


def test_the_documents_of_a_file_share_one_allowance_for_aliases(tmp_path):
    document = f"{{apiVersion: v1, kind: ConfigMap, a: &a {'x' * 1000}, b: [{'*a, ' * 1000}]}}\n"
    (path := tmp_path / "input.yaml").write_text(POD + f"{document}---\n" * 100)
    assert "more than 16 MiB" in explain(path).stderr


@pytest.mark.parametrize(("read", "limit_mib"), [(explain, 256), (read_config, 1)])
def test_a_file_that_is_too_large_is_not_read(tmp_path, read, limit_mib):
    with (path := tmp_path / "input.yaml").open("wb") as sparse:
        sparse.truncate(limit_mib * MIB + 1)
    done = read(path)
    assert done.returncode == 2
    assert f" {limit_mib} MiB" in done.stderr


def test_endless_input_is_cut_off():
    assert " 256 MiB" in explain("/dev/zero", memory_mib=640).stderr
    assert " 1 MiB" in read_config("/dev/zero").stderr
    with open("/dev/zero", "rb") as endless:
        assert " 4 MiB" in capped("weft-cni", stdin=endless, env={"CNI_COMMAND": "ADD"}).stdout


def test_a_document_of_too_many_values_is_refused(tmp_path):
    (path := tmp_path / "input.json").write_text('{"a": [' + "0," * 4_000_000 + "0]}")
    assert "more than 4000000 values" in explain(path, memory_mib=512).stderr


def numbered(item):
    """As many as the largest object holds."""
    return "".join(item.format(n=n) for n in range(LARGEST_OBJECT // len(item.format(n=100_000))))


WIDE = {
    "json keys": ('{"apiVersion": "v1", "kind": "ConfigMap", ', '"k{n}":0,', '"z":0}'),
    "yaml keys": ("apiVersion: v1\nkind: ConfigMap\n", "k{n}: 0\n", ""),
    "anchors": ("apiVersion: v1\nkind: ConfigMap\nlist:\n", "- &a{n} 0\n", ""),
    "aliases": ("apiVersion: v1\nkind: ConfigMap\nlist:\n", "- [&a{n} 0, *a{n}]\n", ""),
    "merge keys": ("apiVersion: v1\nkind: ConfigMap\n", "<<: {{k{n}: 0}}\n", ""),
    "deep flow lists": (
        "apiVersion: v1\nkind: ConfigMap\nlist: " + "[" * 98,
        "{n},",
        "]" * 98,
    ),
    "documents with directives": ("", "%TAG !t{n}! t\n---\n...\n", ""),
    "labels": ("apiVersion: v1\nkind: Pod\nmetadata:\n name: a\n labels:\n", "  k{n}: v\n", ""),
    "one string": ("apiVersion: v1\nkind: ConfigMap\ntext: |\n", " line {n}\n", ""),
    "documents": ("", '{{"apiVersion": "v1", "kind": "ConfigMap", "n": {n}}}\n', ""),
}


@pytest.mark.parametrize("shape", WIDE)
def test_the_largest_object_of_kubernetes_is_read_whatever_its_shape(tmp_path, shape):
    head, item, tail = WIDE[shape]
    (tmp_path / "pod.yaml").write_text(POD)
    (tmp_path / "wide.yaml").write_text(head + numbered(item) + tail)
    done = explain(tmp_path, memory_mib=256)
    assert done.returncode == 0, done.stderr
