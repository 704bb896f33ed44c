#!/usr/bin/python3
"""Looks for uses of Linux in a program: tools/portable/lint.py PROGRAM COMPILER FLAG... SOURCE...

It refuses a header of Linux that one of Weft's own files includes, and a call to a function that
is named after a Linux system call and is not in POSIX. `make lint` runs it.
"""

import re
import subprocess
import sys
from collections.abc import Iterator

LINUX_HEADER = re.compile(
    r'#include [<"](linux/|asm/|bpf/|libmnl/|lib/linux/'
    r"|sys/(auxv|epoll|eventfd|inotify|mount|prctl|signalfd|syscall|timerfd|vfs)\.h)"
)

# The system calls that any Unix has. Add one here if POSIX has it.
POSIX_CALLS = """
    accept access bind chmod clock_gettime close connect dup dup2 execve exit fchmod fcntl fork
    fstat fsync ftruncate getpid getrlimit getsockopt ioctl kill listen lseek lstat mkdir mmap
    munmap nanosleep open pipe poll read readlink rename setrlimit setsockopt shutdown socket stat
    time unlink write
"""


def output(*command: str, text: str = "") -> str:
    return subprocess.check_output(command, input=text, text=True)


def linux_headers(compile_command: list[str]) -> Iterator[str]:
    file = ""
    for line in output(*compile_command, "-E", "-dI").splitlines():
        if line.startswith("# "):
            file = line.split('"')[1]
        # The C library's own headers, whose paths are absolute, may include what they like.
        elif LINUX_HEADER.match(line) and not file.startswith("/"):
            yield f"{file} has {line}"


def linux_calls(program: str, compiler: list[str]) -> Iterator[str]:
    macros = output(*compiler, "-E", "-dM", "-", text="#include <sys/syscall.h>")
    system_calls = {"syscall", *re.findall(r"#define SYS_(\w+)", macros)}
    used = re.findall(r" U (\w+)", output("nm", "--undefined-only", program))
    for name in system_calls.intersection(used).difference(POSIX_CALLS.split()):
        yield f"{program} calls {name}(), which is not known to be in POSIX"


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    command = sys.argv[2:]
    compiler = [word for word in command if not word.endswith(".c")]
    problems = {*linux_headers(command), *linux_calls(sys.argv[1], compiler)}
    sys.exit("\n".join(sorted(problems)) or None)
