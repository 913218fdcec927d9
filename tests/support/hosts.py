"""Two hosts on this machine: network, mount and host-name namespaces, joined only by a veth pair.
Each has its own FUSE mount of one folder at the same path, and caches names and attributes as a
network file system does."""

import contextlib
import dataclasses
import shutil
import subprocess
from pathlib import Path

import pytest

ADDRESSES = "10.77.0.1", "10.77.0.2"
CACHING = "attr_timeout=60,entry_timeout=60,negative_timeout=60"
# It holds the namespaces, and unmounts when its input closes. Its arguments: name, folder, mount.
HOST = f"""
hostname "$1" && ip link set lo up && bindfs --no-allow-other -o {CACHING} "$2" "$3" || exit
echo ready
read -r _
umount -l "$3"
"""


@dataclasses.dataclass
class Hosts:
    backing: Path  # what the file server would see
    mount: Path
    pids: list
    agent: Path  # for mpirun, in place of ssh

    def on(self, host):
        """The words that run a command there."""
        return ["nsenter", "--target", str(self.pids[host]), "--net", "--mount", "--uts"]

    def mpirun(self, ranks_each):
        settings = {
            "plm": "rsh",
            "plm_rsh_agent": self.agent,
            "pml": "ob1",
            "btl": "self,tcp",
            "btl_tcp_if_include": "cable",
            "oob_tcp_if_include": "cable",
            "mpi_yield_when_idle": 1,
        }
        words = [*self.on(0), "mpirun", "--allow-run-as-root", "--bind-to", "none", "--wdir", "/"]
        for name, value in settings.items():
            words += ["--mca", name, str(value)]
        return [*words, "--host", ",".join(f"{address}:{ranks_each}" for address in ADDRESSES)]


def start_host(stack, name, backing, mount):
    command = ["unshare", "--net", "--mount", "--uts", "sh", "-c", HOST, "sh", name, backing, mount]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    holder = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
    if holder.stdout.readline() != "ready\n":
        pytest.skip(f"cannot make namespaces with a FUSE mount: {holder.stderr.read().strip()}")
    return holder.pid


def connect(hosts):
    pair = f"ip link add name cable type veth peer name cable netns {hosts.pids[1]}"
    made = subprocess.run(hosts.on(0) + pair.split(), capture_output=True, text=True, check=False)
    if made.returncode != 0:
        pytest.skip(f"cannot make a veth pair: {made.stderr.strip()}")
    for host, address in enumerate(ADDRESSES):
        script = f"ip address add {address}/24 dev cable && ip link set dev cable up"
        subprocess.run([*hosts.on(host), "sh", "-c", script], check=True)
    hosts.agent.write_text(f'#!/bin/sh\nshift\nexec {" ".join(hosts.on(1))} sh -c "$*"\n')
    hosts.agent.chmod(0o755)


@contextlib.contextmanager
def two_hosts(folder):
    """Gives the Hosts, or skips the test. The namespaces end with their last process."""
    missing = [t for t in ("unshare", "nsenter", "ip", "bindfs", "mpirun") if not shutil.which(t)]
    if missing:
        pytest.skip(f"needs {', '.join(missing)}")
    backing, mount = folder / "backing", folder / "mount"
    backing.mkdir()
    mount.mkdir()
    with contextlib.ExitStack() as stack:
        pids = [start_host(stack, name, backing, mount) for name in ("first", "second")]
        hosts = Hosts(backing, mount, pids, folder / "agent")
        connect(hosts)
        yield hosts
