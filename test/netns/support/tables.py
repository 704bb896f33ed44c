"""What a node's BPF tables mean, free of the ids that an agent happens to choose."""

import collections
import json
import struct

PINS = "/sys/fs/bpf/weft"
WRITTEN = ("routes", "endpoints", "frontends", "backends", "sources", "peers", "prefixes", "rules")
VERDICT_SHIFT = 30


def dump(lab, node, table):
    """Keys and values, as bytes."""
    text = lab.run(node, "bpftool", "-j", "map", "dump", "pinned", f"{PINS}/weft_{table}").stdout

    def raw(words):
        return bytes(int(word, 16) for word in words)

    # An entry that goes while it is being read has an error in place of its value.
    entries = [entry for entry in json.loads(text) if isinstance(entry["value"], list)]
    return {raw(entry["key"]): raw(entry["value"]) for entry in entries}


def _services(tables):
    def backends(number, count):
        return [tables["backends"].get(struct.pack("II", number, slot)) for slot in range(count)]

    def sources(number):
        return {key[:4] + key[8:] for key in tables["sources"] if key[4:8] == number}

    meant = {}
    for key, value in tables["frontends"].items():
        inside, outside = struct.unpack("II", value[:8]), struct.unpack("II", value[8:16])
        rest = value[16:24] + value[28:]
        meant[key] = backends(*inside), backends(*outside), sources(value[24:28]), rest
    return meant


def _pods(tables):
    rules = collections.defaultdict(set)
    for key, value in tables["rules"].items():
        verdict = struct.unpack("I", value)[0] >> VERDICT_SHIFT
        rules[key[4:8], key[8:12]].add((key[:4], key[12:], verdict))
    classes = {"any": bytes(4), **tables["peers"], **tables["prefixes"]}

    def policy(rule_set):
        found = {peer: rules.get((rule_set, number)) for peer, number in classes.items()}
        return any(rule_set), {peer: entries for peer, entries in found.items() if entries}

    return {
        address: (value[:4] + value[12:], policy(value[4:8]), policy(value[8:12]))
        for address, value in tables["endpoints"].items()
    }


def meaning(lab, node):
    """The sizes are there too, so that entries which nothing refers to are noticed."""
    tables = {name: dump(lab, node, name) for name in WRITTEN}
    return {
        "routes": tables["routes"],
        "services": _services(tables),
        "pods": _pods(tables),
        "sizes": {name: len(entries) for name, entries in tables.items()},
    }
