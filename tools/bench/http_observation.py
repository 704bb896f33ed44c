"""What observing HTTP costs a pod: wrk and nginx on one core, with the agent's CPU time counted."""

import functools
import re
import subprocess
import time
from pathlib import Path

from weftlab import Lab, LabError, wait_for

from .results import Section, paired
from .session import Session, cpu_ns, on_one_core, say

OPT_IN = {"weft.io/observe-http": "true"}
SETTINGS = {"flows.http.enabled": "true"}
CONNECTIONS = 16
DRAIN_S = 0.15

# For each workload: the path, and more arguments of wrk.
WORKLOADS = {
    "615-byte page, keep-alive": ("/page", ()),
    "615-byte page, a connection each": ("/page", ("-H", "Connection: close")),
    "100 kB file, keep-alive": ("/file", ()),
}

NGINX = """
daemon off; master_process off; pid {root}/nginx.pid; error_log {root}/error.log;
events {{}}
http {{
    access_log off; sendfile on; tcp_nopush on; keepalive_requests 1000000; root {root};
    client_body_temp_path {root}/tmp; proxy_temp_path {root}/tmp; fastcgi_temp_path {root}/tmp;
    uwsgi_temp_path {root}/tmp; scgi_temp_path {root}/tmp;
    server {{ listen 80; listen [::]:80; {more} }}
}}
"""


def start_nginx(lab: Lab, pod: object, more: str = "", pinned: bool = False) -> tuple[int, Path]:
    """Gives its process id, and the folder that it serves. `more` goes into the server block."""
    root = lab.directory / f"nginx-{str(pod).replace('/', '-')}"
    root.mkdir(exist_ok=True)
    (root / "page").write_text("x" * 615)
    (root / "file").write_text("x" * 100_000)
    (root / "nginx.conf").write_text(NGINX.format(root=root, more=more))
    argv = ("nginx", "-e", root / "error.log", "-c", root / "nginx.conf")
    server = lab.spawn(pod, *(on_one_core() if pinned else ()), *argv)
    wait_for(lambda: lab.run(pod, "ss", "-Hltn", "sport = :80").stdout, "nginx to listen")
    return server.pid, root


def _process_ns(pid: int) -> int:
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks)


def _sample(lab: Lab, server: int, pod: str, workload: str) -> tuple[int, int, int]:
    """Requests, and the CPU time of the two ends and of the agent."""
    path, more = WORKLOADS[workload]
    wrk = ("wrk", "-t1", f"-c{CONNECTIONS}", "-d1s", *more, f"http://{lab.address(pod)}{path}")
    before = _process_ns(server), cpu_ns(lab, "node1")
    timed = ("bash", "-c", 'TIMEFORMAT="%3U %3S"; time "$@"', "-", *on_one_core(), *wrk)
    done: subprocess.CompletedProcess[str] = lab.run("bench/client", *timed)
    time.sleep(DRAIN_S)
    if not (requests := re.search(r"(\d+) requests in", done.stdout)):
        raise LabError(f"wrk printed {done.stdout!r}")
    ends = int(1e9 * sum(map(float, done.stderr.split()))) + _process_ns(server) - before[0]
    return int(requests[1]), ends, cpu_ns(lab, "node1") - before[1]


def run(session: Session) -> Section:
    section = Section("http", "Observing HTTP: wrk and nginx in pods of one node")
    # Closed connections are swept at once, so that the agent's work falls into their own sample.
    quick = {"connections.tcpClosedTimeout": "1s", "connections.sweepInterval": "200ms"}
    with session.lab("http", control="files", nodes=1, settings=SETTINGS | quick) as lab:
        lab.add_pod("bench/client", "node1")
        servers = {}
        for name, annotations in (("bench/plain", None), ("bench/observed", OPT_IN)):
            pod = lab.add_pod(name, "node1", annotations=annotations)
            servers[name] = start_nginx(lab, pod, pinned=True)[0]
        for workload in sorted(WORKLOADS, key=lambda name: bool(WORKLOADS[name][1])):
            say(f"measuring a {workload}")
            counted = lab.metrics("node1").value("hubble_http_requests_total")
            samples = session.shuffled_rounds(
                {
                    pod: functools.partial(_sample, lab, pid, pod, workload)
                    for pod, pid in servers.items()
                }
            )
            counted = lab.metrics("node1").value("hubble_http_requests_total") - counted
            plain, observed = (
                [1e9 * work / (ends + agent) for work, ends, agent in samples[pod]]
                for pod in servers
            )
            sent = sum(work for work, _, _ in samples["bench/observed"])
            agent_ns = [agent / work for work, _, agent in samples["bench/observed"]]
            section.add(f"{workload}: not observed", "per CPU-second", plain)
            section.add(f"{workload}: observed", "times", paired(observed, plain), at_least=0.9)
            section.add(f"{workload}: the agent's part", "ns a request", agent_ns)
            section.add(f"{workload}: counted", "of requests", [counted / sent], at_least=0.99)
    return section
