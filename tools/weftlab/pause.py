"""The process that makes a host's namespaces and keeps them alive, as a pod's pause does.

Usage: pause NAME CGROUP SOCKET [DIRECTORY]. With a directory the host is a node, and keeps its own
files there. Nothing is mounted on the machine, so a host is gone once its processes are.

It also makes sockets for others: a socket belongs for life to the cgroup of its maker, and so
meets the node's socket programs as one of the node's own would.
"""

import contextlib
import os
import socket
import struct
import sys
import threading

from . import linux

MACHINE = "/run/machine"

# Folders that mix the machine's entries with the node's, and the entries that are the node's.
SHADOWED = {
    "/etc": ("cni", "containerd", "kubernetes", "machine-id", "resolv.conf", "weft"),
    "/opt": ("cni", "containerd"),
    "/var/lib": ("cni", "containerd", "kubelet", "weft"),
}


def write(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)


def link_entries(source: str, target: str, link_prefix: str, skip: tuple[str, ...]) -> None:
    os.makedirs(target, exist_ok=True)
    for entry in os.listdir(source):
        if entry not in skip and not os.path.lexists(f"{target}/{entry}"):
            os.symlink(f"{link_prefix}/{entry}", f"{target}/{entry}")


def shadow(folder: str, directory: str) -> None:
    """Covers a folder with links to its entries. Unlike overlayfs, this works on any root."""
    os.makedirs(folder, exist_ok=True)
    os.makedirs(MACHINE + folder)
    linux.mount(folder, MACHINE + folder, flags=linux.MS_BIND | linux.MS_REC)
    link_entries(folder, directory + folder, MACHINE + folder, SHADOWED[folder])
    linux.mount(directory + folder, folder, flags=linux.MS_BIND)


def mount_node_files(directory: str) -> None:
    linux.mount("none", "/", flags=linux.MS_REC | linux.MS_PRIVATE)
    linux.mount("tmpfs", "/run", "tmpfs", data="mode=755")
    linux.detach("/sys")
    linux.mount("sysfs", "/sys", "sysfs")
    linux.mount("cgroup2", "/sys/fs/cgroup", "cgroup2")
    linux.mount("bpf", "/sys/fs/bpf", "bpf")

    for folder in SHADOWED:
        shadow(folder, directory)
    # Relative links that lead out of a shadowed folder must still resolve.
    link_entries("/", MACHINE, "", ())
    for folder in (directory + "/var/log", "/var/log", "/etc/cni/net.d", "/opt/cni/bin"):
        os.makedirs(folder, exist_ok=True)
    linux.mount(directory + "/var/log", "/var/log", flags=linux.MS_BIND)
    write("/etc/machine-id", os.urandom(16).hex() + "\n")
    write("/etc/resolv.conf", "nameserver 168.63.129.16\n")

    os.mkdir("/run/netns")
    linux.mount("/run/netns", "/run/netns", flags=linux.MS_BIND)
    linux.mount("none", "/", flags=linux.MS_REC | linux.MS_SHARED)


def make_socket(client: socket.socket) -> None:
    """Takes a family, type and protocol with a network namespace. Returns an errno or a socket."""
    request, (netns,), _, _ = socket.recv_fds(client, 12, 1)
    try:
        linux.setns(netns, linux.CLONE_NEWNET)
        with socket.socket(*struct.unpack("3i", request)) as made:
            socket.send_fds(client, [b"0"], [made.fileno()])
    except OSError as error:
        client.send(str(error.errno).encode())
    finally:
        os.close(netns)


def serve_sockets(listener: socket.socket) -> None:
    home = os.open("/proc/self/ns/net", os.O_RDONLY)
    while True:
        with contextlib.suppress(OSError, ValueError), listener.accept()[0] as client:
            make_socket(client)
        linux.setns(home, linux.CLONE_NEWNET)


def main(name: str, cgroup: str, path: str, directory: str = "") -> None:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen(1024)
    pause_cgroup = os.open(f"{cgroup}/pause/cgroup.procs", os.O_WRONLY)
    linux.unshare(linux.CLONE_NEWNET)
    if directory:
        # The cgroup that a process is in when it unshares becomes the namespace's root.
        write(f"{cgroup}/cgroup.procs", "0")
        linux.unshare(linux.CLONE_NEWNS | linux.CLONE_NEWUTS | linux.CLONE_NEWCGROUP)
        linux.sethostname(name)
        mount_node_files(directory)
    # Others find the namespaces through this cgroup, so it is joined only once they are ready.
    os.write(pause_cgroup, b"0")
    os.chdir("/")
    # The first thread stays in the host's network namespace, where others look for it.
    threading.Thread(target=serve_sockets, args=(listener,)).start()
    threading.Event().wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
