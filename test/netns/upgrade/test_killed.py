"""An agent that is killed in the middle of a migration finishes it at its next start.

strace first lists the system calls of a whole migration. It then delivers SIGKILL in place of a
chosen one, on other nodes that are set up alike.
"""

import collections
import dataclasses
import re

import pytest

from releases import (
    PREVIOUS,
    filter_counts,
    lab_on_previous_release,
    pins,
    wait_until_migrated,
)
from service_helpers import TARGET
from traffic import reaches
from weftlab import wait_for
from workload import Workload

TRACED = "bpf,sendto,/^(rename|unlink|mkdir|rmdir|symlink)"

# The calls whose effect outlives the agent. A map is updated too often for each to be a step.
LASTING = re.compile(
    r"BPF_OBJ_PIN|BPF_LINK_(CREATE|UPDATE|DETACH)|RTM_(NEW|DEL)TFILTER"
    r"|^(rename|unlink|mkdir|rmdir|symlink)\w*\(.*(/sys/fs/bpf|prepared.json|supervisors)"
)
COMMIT = re.compile(r"rename.*/weft_node")
DRAINED = re.compile(r"unlink.*/weft_conns_old")


@dataclasses.dataclass
class Step:
    call: str
    number: int
    line: str
    after_commit: bool


@dataclasses.dataclass
class Migration:
    steps: list
    pins: list
    filter_counts: set


def read_steps(trace):
    """Each lasting call that succeeded, and each batch of the drain."""
    counts, steps, last_command = collections.Counter(), [], None
    for line in trace.splitlines():
        if not (match := re.match(r"(\w+)\((BPF_\w+)?", line)):
            continue
        call, command = match.groups()
        counts[call] += 1
        runs_program = command == "BPF_PROG_TEST_RUN" and command != last_command
        if (LASTING.search(line) and " = -1 " not in line) or runs_program:
            after_commit = any(COMMIT.match(step.line) for step in steps)
            steps.append(Step(call, counts[call], line[:200], after_commit))
        if DRAINED.match(line):
            break
        last_command = command or last_command
    return steps


def start_traced(lab, node, *options):
    trace = lab.directory / node / "trace"
    lab.stop_agent(node)
    lab.start_agent(node, wait=False, under=("strace", "-o", trace, f"--trace={TRACED}", *options))
    return trace


@pytest.fixture(scope="module")
def whole(module_lab):
    lab = lab_on_previous_release(module_lab)
    with lab.scope(), Workload(lab).busy():
        trace = start_traced(lab, "node1")
        wait_until_migrated(lab, "node1")
        steps = read_steps(trace.read_text())
        return Migration(steps, pins(lab, "node1"), filter_counts(lab, "node1"))


def resume_previous_release(lab, workload, node):
    """As its supervisor would. It must serve a new pod past whatever the killed agent left."""
    lab.stop_agent(node)
    lab.start_agent(node, build=PREVIOUS)
    late = lab.add_pod("shop/late", node, {"app": "client"})
    reaches(lab, late, workload.webs["node2"].address(), TARGET)


def kill_and_finish(lab, workload, node, step, whole):
    with workload.idle():
        trace = start_traced(lab, node, f"--inject={step.call}:signal=KILL:when={step.number}")
        wait_for(lambda: not lab.agent_pid(node), f"the agent to be killed at {step.line}", 120)
        assert trace.read_text().endswith("+++ killed by SIGKILL +++\n")
        print(f"{node} was killed at {trace.read_text().splitlines()[-2][:200]}")
        workload.advance()
        if node == "node1" and not step.after_commit:
            resume_previous_release(lab, workload, node)
        lab.restart_agent(node)
        wait_until_migrated(lab, node)
    assert pins(lab, node) == whole.pins
    assert filter_counts(lab, node) == whole.filter_counts


def kill_at_each(module_lab, whole, steps):
    """A node migrates only once, so each pair of steps takes a new lab."""
    for first in range(0, len(steps), 2):
        lab = lab_on_previous_release(module_lab)
        with lab.scope():
            workload = Workload(lab)
            with workload.busy():
                for node, step in zip(lab.nodes, steps[first : first + 2], strict=False):
                    kill_and_finish(lab, workload, node, step, whole)
            workload.check_affinities()


def test_an_agent_killed_on_either_side_of_the_commit_finishes_at_its_next_start(module_lab, whole):
    """After the commit, some of the new maps have been given their names and some have not."""
    renames = [step for step in whole.steps if step.call.startswith("rename")]
    assert COMMIT.match(renames[0].line), renames
    kill_at_each(module_lab, whole, [renames[0], renames[2]])


PARTS = 8


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_an_agent_killed_at_any_step_finishes_at_its_next_start(module_lab, whole, part):
    kill_at_each(module_lab, whole, whole.steps[part::PARTS])
