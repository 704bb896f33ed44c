"""Runs the benchmarks, and writes bench.json, bench.md and bench.svg in the build folder.

Without a SECTION it runs all but api-load, whose figures do not depend on Weft's code, and
api-largest, which needs 8 GB of memory.
"""

import argparse
import functools
import json
import signal
import sys
from collections.abc import Callable, Iterator

from weftlab import LabError, programs
from weftlab.cli import add_settings
from weftlab.lab import require_root

from . import (
    api_load,
    api_relay,
    api_scale,
    bandwidth,
    dataplane,
    encryption,
    http_observation,
    large_cluster,
    live_map,
    names,
    node_port,
    policy_scale,
    report,
    small_cluster,
)
from .clusters import Clusters
from .results import Section
from .session import Session, say

# These share their clusters, which are gone before the others start.
TRAFFIC: dict[str, Callable[[Session, Clusters], Section]] = {
    **{name: functools.partial(dataplane.compare, name) for name in dataplane.WORKLOADS},
    **{f"{name}-apart": functools.partial(dataplane.apart, name) for name in dataplane.WORKLOADS},
    "jumbo": dataplane.jumbo,
    "many-flows": dataplane.many_flows,
    "latency": dataplane.latency,
    "many-services": dataplane.many_services,
    "node-port": node_port.run,
    "programs": dataplane.programs,
}
CONTROL: dict[str, Callable[[Session], Section]] = {
    "encryption": encryption.run,
    "small-cluster": small_cluster.run,
    "bandwidth": bandwidth.run,
    "names": names.run,
    "live-map": live_map.run,
    "http": http_observation.run,
    "api-scale": api_scale.run,
    "large-cluster": large_cluster.run,
    "policy-scale": policy_scale.run,
    "api-load": api_load.run,
    "api-relay": api_relay.run,
    "api-largest": api_relay.run_largest,
}
ONLY_BY_NAME = (
    "api-load",
    "api-largest",
)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    sections = [*TRAFFIC, *CONTROL]
    parser = argparse.ArgumentParser(prog="make bench BENCH=", description=__doc__)
    option = parser.add_argument
    option("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(sections)}")
    option("--rounds", type=positive, default=15, help="default: %(default)s")
    option("--duration-ms", type=positive, default=80, help="of a sample; default: %(default)s")
    option("--api-nodes", type=positive, default=200, help="in api-relay; default: %(default)s")
    add_settings(parser)
    args = parser.parse_args()
    if unknown := set(args.sections) - set(sections):
        parser.error(f"no section {unknown.pop()}: expected some of {', '.join(sections)}")
    chosen = args.sections or set(sections) - set(ONLY_BY_NAME)
    args.sections = [name for name in sections if name in chosen]
    return args


def measure(session: Session, sections: list[str], failed: list[str]) -> Iterator[Section]:
    """A section that fails does not stop the others."""
    with Clusters(session) as clusters:
        for name in sections:
            try:
                if name in TRAFFIC:
                    yield TRAFFIC[name](session, clusters)
                else:
                    clusters.close()
                    yield CONTROL[name](session)
            except (LabError, TimeoutError) as error:
                say(f"{name} failed: {error}")
                failed.append(name)
                clusters.close()


def main() -> int:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    require_root()
    session = Session(args.rounds, args.duration_ms, dict(args.settings))
    session.api_nodes = args.api_nodes
    machine = report.machine()
    sections: list[Section] = []
    failed: list[str] = []
    for section in measure(session, args.sections, failed):
        print(report.to_markdown(section), flush=True)
        sections.append(section)
    outputs = {
        "bench.json": json.dumps({**report.to_json(sections, machine), "failed": failed}, indent=1),
        "bench.md": "\n".join(map(report.to_markdown, sections)),
        "bench.svg": report.to_svg(sections),
    }
    for name, content in outputs.items():
        (programs.BUILD / name).unlink(missing_ok=True)
        if content:
            (programs.BUILD / name).write_text(content)
            say(f"wrote {programs.BUILD / name}")
    return 1 if failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except LabError as problem:
        sys.exit(f"bench: {problem}")
