"""Nodes on one machine, each with its own name and network namespace, and a bridge between them. It needs root."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.commands import ROOT, Run

ADDRESSES = {"node1": "10.0.0.1", "node2": "10.0.0.2", "node3": "10.0.0.3"}


def network_of(pid):
    return Path(f"/proc/{pid}/ns/net").readlink()


class Nodes:
    def __init__(self, folder):
        self.folder, self.holders, self.started = folder, {}, []

    def add(self, name):
        """The namespaces last as long as their holder, which ends with the tests at the latest."""
        words = ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo; exec cat"]
        self.holders[name] = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.holders[name].stdout.readline()

    def on(self, name):
        return ["nsenter", f"--target={self.holders[name].pid}", "--net", "--uts", "--mount", f"--wd={ROOT}"]

    def shell(self, name, commands):
        subprocess.run([*self.on(name), "sh", "-ec", commands], check=True)

    def start(self, name, *command, run_dir=None, **environment):
        log = self.folder / f"{len(self.started)}-{name}.log"
        environment = os.environ | {"PYTHON": sys.executable, "TMPDIR": str(self.folder)} | environment
        with log.open("a") as output:
            process = subprocess.Popen(
                [*self.on(name), *map(str, command)],
                env=environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.started.append(process)
        return Run(process.pid, process.poll, log, run_dir)

    def unplug(self, name):
        """Its packets vanish, and no connection is closed."""
        self.shell("switch", f"ip link set {name} nomaster")

    def processes(self, name):
        """All that runs on the node. torchrun gives each rank a session of its own, so this goes by the namespace."""
        holder, found = self.holders[name].pid, []
        namespace = network_of(holder)
        assert namespace != network_of(os.getpid())
        for process in psutil.process_iter():
            with suppress(OSError):
                if process.pid != holder and network_of(process.pid) == namespace:
                    found.append(process)
        return found

    def kill(self, name):
        while processes := self.processes(name):
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


@contextmanager
def running_nodes(folder):
    hosts = "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n{hosts}")
    (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
    nodes = Nodes(folder)
    try:
        nodes.add("switch")
        nodes.shell("switch", "ip link add name bridge0 up type bridge")
        for name, address in ADDRESSES.items():
            nodes.add(name)
            cable = f"type veth peer name eth0 netns {nodes.holders[name].pid}"
            nodes.shell("switch", f"ip link add name {name} master bridge0 up {cable}")
            nodes.shell(name, f"hostname {name}; ip address add {address}/24 dev eth0")
            nodes.shell(name, "ip link set eth0 up; ip link set lo up")
            for file in ("hosts", "nsswitch.conf"):
                nodes.shell(name, f"mount --bind {folder / file} /etc/{file}")
        yield nodes
    finally:
        for name, holder in nodes.holders.items():
            nodes.kill(name)
            holder.communicate()
        for process in nodes.started:
            process.wait()
