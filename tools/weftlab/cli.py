"""The `tools/lab` command."""

import argparse
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from . import control_plane, programs
from .errors import LabError
from .hosts import Hosts
from .lab import Lab, require_root
from .options import CONTROLS, DATAPLANES, IPAMS, PROXY_MODES, Options

USAGE = """\
HOST is a pod (NAMESPACE/NAME), a node, or `outside`, a VNet host that is not in the cluster.
WEFT_LAB names the lab, so that several can run at once. See docs/internals/lab.md."""


def pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"{text!r}: expected KEY=VALUE")
    return key, value


def up(args: argparse.Namespace) -> None:
    fields = {key: value for key, value in vars(args).items() if key != "run"}
    fields["settings"] = dict(args.settings)
    lab = Lab(Options(**fields))
    lab.up()
    print(f"lab {lab.name} is up: {' '.join(lab.nodes)}", file=sys.stderr)


def down(_: argparse.Namespace) -> None:
    hosts = Hosts()
    if hosts.directory.exists():
        require_root()
    hosts.down()


def running() -> Lab:
    require_root()
    return Lab()


def pod_add(args: argparse.Namespace) -> None:
    pod = running().add_pod(args.pod, args.node, dict(args.label), args.port, dict(args.annotation))
    print(*pod.addresses, sep="\n")


def become(lab: Lab, host: str, argv: list[str], env: dict[str, str] | None = None) -> NoReturn:
    command = lab.command(host, argv)
    # Python ignores these two, and a new program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], command, lab.environment(env))


def execute(args: argparse.Namespace) -> None:
    if not args.command:
        raise LabError("exec: expected HOST -- COMMAND...")
    become(running(), args.host, args.command)


def client(program: str, argv: list[str]) -> None:
    lab = running()
    if lab.options.control == "files":
        raise LabError(f"{program} needs an API server, and this lab has --control files")
    env = lab.control.client_environment()
    become(lab, control_plane.HOST, [programs.find(program), *argv], env)


def read(name: str) -> str:
    try:
        return (sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()).decode()
    except UnicodeDecodeError:
        raise LabError(f"{name} is not UTF-8 text") from None


def agent(args: argparse.Namespace) -> None:
    lab = running()
    if args.node not in lab.nodes:
        raise LabError(f"no node {args.node!r}: expected one of {', '.join(lab.nodes)}")
    if args.action == "start":
        lab.start_agent(args.node, dict(args.settings))
    elif args.action == "stop":
        lab.stop_agent(args.node)
    else:
        lab.kill_agent(args.node)


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        dest="settings",
        type=pair,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a setting of the agent",
    )


def add_up_options(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("--nodes", type=int, default=Options.nodes, metavar="N", help="default: %(default)s")
    for name, choices in (("control", CONTROLS), ("ipam", IPAMS), ("dataplane", DATAPLANES)):
        option(f"--{name}", choices=choices, default=choices[0], help="default: %(default)s")
    option("--dual-stack", action="store_true", help="IPv6 as well as IPv4")
    option("--kube-proxy", choices=PROXY_MODES, help="run kube-proxy alongside Weft")
    option("--pod-cidrs", action="store_true", help="give Nodes their podCIDRs")
    option("--cilium-crds", action="store_true", help="define the Cilium kinds that Weft reads")
    option("--no-install", dest="install", action="store_false", help="do not start Weft")
    option("--mtu", type=int, default=Options.mtu, help="of every NIC; default: %(default)s")
    add_settings(parser)


def add_pod_commands(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    add = actions.add_parser("add", help="create a pod and print its addresses")
    add.add_argument("pod", metavar="NS/NAME")
    add.add_argument("--node", required=True)
    add.add_argument("--label", type=pair, action="append", default=[], metavar="K=V")
    add.add_argument("--annotation", type=pair, action="append", default=[], metavar="K=V")
    add.add_argument("--port", action="append", default=[], metavar="NAME=NUMBER/PROTOCOL")
    add.set_defaults(run=pod_add)
    delete = actions.add_parser("del", help="delete a pod")
    delete.add_argument("pod", metavar="NS/NAME")
    delete.set_defaults(run=lambda args: running().delete_pod(args.pod))


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lab", description="Sealed clusters made of namespaces.", epilog=USAGE
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, summary: str, run: object = None) -> argparse.ArgumentParser:
        child = commands.add_parser(name, help=summary, description=summary)
        child.set_defaults(run=run)
        return child

    add_up_options(command("up", "start a cluster and wait until it is ready", up))
    add_pod_commands(command("pod", "add or delete a pod"))
    command(
        "addr",
        "print a host's addresses",
        lambda args: print(*running().addresses(args.host), sep="\n"),
    ).add_argument("host", metavar="HOST")
    child = command("exec", "run a command on a host", execute)
    child.add_argument("host", metavar="HOST")
    child.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    for name, summary, run in (
        ("apply", "create or update objects", lambda args: running().apply(read(args.file))),
        ("delete", "delete objects", lambda args: running().delete(read(args.file))),
    ):
        command(name, summary, run).add_argument("file", metavar="FILE|-")
    command("kubectl", "run kubectl against the lab")
    command("helm", "run helm against the lab")
    child = command("agent", "start, stop or kill a node's agent", agent)
    child.add_argument("action", choices=("start", "stop", "kill"))
    child.add_argument("node", metavar="NODE")
    add_settings(child)
    command("down", "end the lab and remove all of it", down)
    return parser


def main() -> int:
    argv = sys.argv[1:]
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        if argv and argv[0] in ("kubectl", "helm"):
            client(argv[0], argv[1:])
        args = make_parser().parse_args(argv)
        args.run(args)
    except (LabError, OSError) as error:
        print(f"lab: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
