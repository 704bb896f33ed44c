#!/usr/bin/python3
"""Packs each platform's kubectl-weft, and writes their checksums and a krew manifest."""

import argparse
import gzip
import hashlib
import io
import re
import shutil
import subprocess
import tarfile
import zipfile
from pathlib import Path

import yaml

ROOT = Path(__file__).resolve().parents[2]
VERSION = (ROOT / "VERSION").read_text().strip()

# The part of Zig's C libraries that is linked in. A macOS program uses the system's own.
C_LIBRARY = {"linux": "musl/COPYRIGHT", "windows": "mingw/COPYING"}

Files = dict[str, bytes]


def notices(sources: Path, zig: str, system: str) -> bytes:
    """The licence of each library, under the version that tells which fixes it has."""
    files = {}
    for folder in sorted(sources.iterdir()):
        version = (folder / "debian/changelog").read_text().split()[1]
        [licence] = (f for f in folder.iterdir() if f.name.upper() in ("LICENSE", "COPYING"))
        files[f"{folder.name} {version}, from Debian's source package"] = licence
    if system in C_LIBRARY:
        [library] = re.findall(
            r'lib_dir = "(.*)"', subprocess.check_output([zig, "env"], text=True)
        )
        files[f"{Path(C_LIBRARY[system]).parent}, from Zig"] = Path(
            library, "libc", C_LIBRARY[system]
        )
    text = "kubectl-weft contains these libraries. It uses Mbed TLS under the Apache licence.\n"
    for title, licence in files.items():
        text += f"\n==== {title} ====\n\n{licence.read_text()}"
    layout = (sources.parents[1] / "gen/dagre-licences.txt").read_text()
    return f"{text}\n{layout}".encode()


def mode(name: str) -> int:
    return 0o755 if name.startswith("kubectl-") else 0o644


# Neither kind of archive records the time, so the same programs give the same checksums.
def write_tar(path: Path, files: Files) -> None:
    plain = io.BytesIO()
    with tarfile.open(fileobj=plain, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), mode(name)
            archive.addfile(entry, io.BytesIO(content))
    path.write_bytes(gzip.compress(plain.getvalue(), mtime=0))


def write_zip(path: Path, files: Files) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o100000 | mode(name)) << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)


def krew_manifest(platforms: list[dict[str, object]]) -> str:
    spec = {
        "version": f"v{VERSION}",
        "shortDescription": "See the flows and policy verdicts of a Weft network",
        "description": "Asks the Weft agent on every node for its status and flows, explains "
        "why a connection is allowed or denied, and suggests network policies.",
        "platforms": platforms,
    }
    head = {"apiVersion": "krew.googlecontainertools.github.com/v1alpha2", "kind": "Plugin"}
    return str(
        yaml.safe_dump({**head, "metadata": {"name": "weft"}, "spec": spec}, sort_keys=False)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="of the folder that will serve the archives")
    parser.add_argument("--zig", required=True, help="the compiler")
    parser.add_argument("build", type=Path, help="holds sources/ and a folder for each platform")
    parser.add_argument("out", type=Path, help="a folder to replace")
    parser.add_argument("platforms", nargs="+", metavar="SYSTEM-ARCHITECTURE")
    args = parser.parse_args()

    shutil.rmtree(args.out, ignore_errors=True)
    args.out.mkdir(parents=True)
    checksums = ""
    platforms: list[dict[str, object]] = []
    for platform in args.platforms:
        system, architecture = platform.split("-")
        windows = system == "windows"
        program = "kubectl-weft.exe" if windows else "kubectl-weft"
        files = {
            program: (args.build / platform / program).read_bytes(),
            "LICENSE": (ROOT / "LICENSE").read_bytes(),
            "LIBRARIES.txt": notices(args.build / "sources", args.zig, system),
        }
        archive = args.out / f"kubectl-weft-{VERSION}-{platform}.{'zip' if windows else 'tar.gz'}"
        (write_zip if windows else write_tar)(archive, files)
        digest = hashlib.sha256(archive.read_bytes()).hexdigest()
        checksums += f"{digest}  {archive.name}\n"
        selector = {"matchLabels": {"os": system, "arch": architecture}}
        uri = f"{args.url.rstrip('/')}/{archive.name}" if args.url else archive.name
        platforms.append({"selector": selector, "uri": uri, "sha256": digest, "bin": program})
    (args.out / "SHA256SUMS").write_text(checksums)
    (args.out / "weft.yaml").write_text(krew_manifest(platforms))


if __name__ == "__main__":
    main()
