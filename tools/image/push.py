#!/usr/bin/python3
"""Publishes Weft's image, its SBOM and its chart, and prints their digests."""

import argparse
import email
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import yaml

ROOT = Path(__file__).resolve().parents[2]
VERSION = (ROOT / "VERSION").read_text().strip()
OCI = "application/vnd.oci.image"
# The user name that goes with a token of Azure Container Registry.
ACR_USER = "00000000-0000-0000-0000-000000000000"

Object = dict[str, Any]


class Layout:
    """An OCI image layout in a folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tags: list[Object] = []
        (folder / "blobs/sha256").mkdir(parents=True)
        (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')

    def path(self, descriptor: Object) -> Path:
        return self.folder / "blobs" / str(descriptor["digest"]).replace(":", "/")

    def read(self, descriptor: Object) -> Any:
        return json.loads(self.path(descriptor).read_bytes())

    def add(self, media_type: str, data: bytes) -> Object:
        digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
        descriptor = {"mediaType": media_type, "digest": digest, "size": len(data)}
        self.path(descriptor).write_bytes(data)
        return descriptor

    def add_manifest(self, kind: str, **fields: Any) -> Object:
        media_type = f"{OCI}.{kind}.v1+json"
        body = {"schemaVersion": 2, "mediaType": media_type, **fields}
        return self.add(media_type, json.dumps(body).encode())

    def add_archive(self, path: Path) -> Object:
        with tarfile.open(path) as archive:
            files = {m.name: file.read() for m in archive if (file := archive.extractfile(m))}
        for data in files.values():
            self.add("", data)
        image: Object = json.loads(files["./index.json"])["manifests"][0]
        config = self.read(self.read(image)["config"])
        del image["annotations"]
        return {**image, "platform": {key: config[key] for key in ("architecture", "os")}}

    def tag(self, descriptor: Object, tag: str) -> None:
        self.tags.append({**descriptor, "annotations": {"org.opencontainers.image.ref.name": tag}})
        index = {"schemaVersion": 2, "manifests": self.tags}
        (self.folder / "index.json").write_text(json.dumps(index))


def debian_packages(layer: Path) -> list[Object]:
    with tarfile.open(layer) as files:
        records = [
            email.message_from_bytes(file.read())
            for member in files
            if "/dpkg/status.d/" in member.name and (file := files.extractfile(member))
        ]
    return [
        package(record["Package"], record["Version"], f"deb/debian/{record['Package']}")
        for record in records
    ]


def package(name: str, version: str, purl_path: str) -> Object:
    purl = {"referenceCategory": "PACKAGE-MANAGER", "referenceType": "purl"}
    return {
        "SPDXID": "SPDXRef-" + re.sub(r"[^A-Za-z0-9.]", "-", name),
        "name": name,
        "versionInfo": version,
        "downloadLocation": "NOASSERTION",
        "filesAnalyzed": False,
        "externalRefs": [{**purl, "referenceLocator": f"pkg:{purl_path}@{version}"}],
    }


def add_sbom(layout: Layout, image: Object) -> Object:
    manifest = layout.read(image)
    packages = [package("weft", VERSION, "generic/weft")]
    packages += debian_packages(layout.path(manifest["layers"][0]))
    document = {
        "spdxVersion": "SPDX-2.3",
        "dataLicense": "CC0-1.0",
        "SPDXID": "SPDXRef-DOCUMENT",
        "name": f"weft-{VERSION}-{image['platform']['architecture']}",
        "documentNamespace": f"urn:weft:{image['digest']}",
        "creationInfo": {
            "created": layout.read(manifest["config"])["created"],
            "creators": ["Tool: weft-push"],
        },
        "documentDescribes": [item["SPDXID"] for item in packages],
        "packages": packages,
    }
    return layout.add_manifest(
        "manifest",
        config=layout.add(f"{OCI}.config.v1+json", b"{}"),
        layers=[layout.add("text/spdx+json", json.dumps(document).encode())],
    )


def run(*argv: str | Path, stdin: str = "") -> subprocess.CompletedProcess[str]:
    name = Path(argv[0]).name
    try:
        done = subprocess.run(argv, input=stdin, capture_output=True, text=True)
    except FileNotFoundError:
        sys.exit(f"push: {name} is not installed")
    if done.returncode:
        sys.exit(f"push: {name} failed:\n{done.stdout}{done.stderr}")
    return done


def helm(*argv: str | Path, stdin: str = "") -> str:
    program = run(ROOT / "tools/setup", "path", "helm").stdout.strip()
    done = run(program, *argv, stdin=stdin)
    return done.stdout + done.stderr


def sign_in_to_acr(work: Path, name: str, plain_http: bool) -> str:
    """Returns the registry's host. Helm stays signed in, for the install that follows."""
    # Without --expose-token, az would need a Docker daemon.
    login = run("az", "acr", "login", "--name", name, "--expose-token", "--output", "json")
    reply = json.loads(login.stdout)
    host, token = str(reply["loginServer"]), reply["accessToken"]
    account = ("--username", ACR_USER, "--password-stdin", host)
    os.environ["REGISTRY_AUTH_FILE"] = str(work / "auth.json")
    run("skopeo", "login", f"--tls-verify={not plain_http}", *account, stdin=token)
    helm("registry", "login", *(["--plain-http"] if plain_http else []), *account, stdin=token)
    return host


def push_image(work: Path, repository: str, archives: list[Path], plain_http: bool) -> str:
    """An image's SBOM is tagged after its digest, where cosign looks for it."""
    layout = Layout(work / "layout")
    images = [layout.add_archive(path) for path in archives]
    tagged = {f"{i['digest'].replace(':', '-')}.sbom": add_sbom(layout, i) for i in images}
    tagged[VERSION] = layout.add_manifest("index", manifests=images)
    for tag, descriptor in tagged.items():
        layout.tag(descriptor, tag)
        run(
            *("skopeo", "copy", "--all", "--preserve-digests"),
            f"--dest-tls-verify={not plain_http}",
            *(f"oci:{layout.folder}:{tag}", f"docker://{repository}:{tag}"),
        )
        print(f"{repository}:{tag}@{descriptor['digest']}")
    return str(tagged[VERSION]["digest"])


def push_chart(work: Path, registry: str, digest: str, plain_http: bool) -> None:
    """The image is named in Chart.yaml, since `helm upgrade --reuse-values` ignores new values."""
    folder = shutil.copytree(ROOT / "conf/helm/weft", work / "weft")
    metadata = yaml.safe_load((folder / "Chart.yaml").read_text())
    image = {"weft.io/image-repository": f"{registry}/weft", "weft.io/image-digest": digest}
    metadata.setdefault("annotations", {}).update(image)
    (folder / "Chart.yaml").write_text(yaml.safe_dump(metadata))
    helm("package", folder, "--version", VERSION, "--app-version", VERSION, "-d", work)
    chart, target = work / f"weft-{VERSION}.tgz", f"oci://{registry}/charts"
    report = helm("push", chart, target, f"--plain-http={plain_http}")
    print(f"{registry}/charts/weft:{VERSION}@{re.findall('sha256:[0-9a-f]+', report)[-1]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plain-http", action="store_true", help="the registry has no TLS")
    parser.add_argument("--acr", metavar="NAME", help="sign in to this Azure registry with az")
    parser.add_argument("registry", help="HOST[/PATH], or with --acr '' for that registry's host")
    parser.add_argument("archives", nargs="+", type=Path, help="one for each architecture")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        host = sign_in_to_acr(work, args.acr, args.plain_http) if args.acr else ""
        registry = args.registry.rstrip("/") or host
        if args.acr and registry.split("/")[0] != host:
            sys.exit(f"push: {registry} is not in the registry {args.acr}, which is at {host}")
        digest = push_image(work, f"{registry}/weft", args.archives, args.plain_http)
        push_chart(work, registry, digest, args.plain_http)


if __name__ == "__main__":
    main()
