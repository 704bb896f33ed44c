#!/usr/bin/python3
"""Prints the chart's values schema, with `config` described by the given weftd's own keys."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

SCHEMA = Path(__file__).resolve().parents[2] / "conf/helm/weft/values.schema.json"

# The chart sets these itself, or mounts the node's folders where their defaults point.
FIXED = {
    "apiRelay.tokenFile",
    "apiServer",
    "cni.confDir",
    "kubeconfig",
    "manifests",
    "nodeName",
    "podCIDRs",
    "runDir",
}

TYPES: dict[str, dict[str, Any]] = {
    "true or false": {"type": "boolean"},
    "text": {"type": "string"},
    "a whole number": {"type": "integer", "minimum": 0},
    "a list": {"type": ["array", "string"], "items": {"type": "string"}},
    "a list of CIDRs": {"type": ["array", "string"], "items": {"$ref": "#/definitions/prefix"}},
    "YAML": {},
}


def describe(takes: str) -> dict[str, Any]:
    if takes in TYPES:
        return TYPES[takes]
    if bounds := re.fullmatch(r"a whole number from (-?\d+) to (\d+)", takes):
        return {"type": "integer", "minimum": int(bounds[1]), "maximum": int(bounds[2])}
    if takes.startswith("a duration"):
        return {
            "type": ["string", "integer"],
            "maximum": 0,
            "pattern": "^(0|([0-9.]+(ms|[smhd]))+)$",
        }
    choices: list[str | bool] = [*re.split(", | or ", takes)]
    # Helm reads a bare off as false, which the agent takes for the same.
    return {"enum": [*choices, False] if "off" in choices else choices}


def section() -> dict[str, Any]:
    return {"type": "object", "additionalProperties": False, "properties": {}}


def main(weftd: str) -> None:
    listing = subprocess.check_output([weftd, "--print-config"], text=True)
    config = section()
    for takes, key in sorted(re.findall(r"^# Takes (.*)\.\n([\w.]+):", listing, re.MULTILINE)):
        if key in FIXED:
            continue
        *sections, name = key.split(".")
        properties = config["properties"]
        for word in sections:
            properties = properties.setdefault(word, section())["properties"]
        properties[name] = describe(takes)
    schema = json.loads(SCHEMA.read_text())
    schema["definitions"]["config"] = config
    print(json.dumps(schema, indent=2, sort_keys=True))


if __name__ == "__main__":
    main(sys.argv[1])
