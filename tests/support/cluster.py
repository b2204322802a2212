"""A real SLURM cluster of two nodes, on loopback in a private namespace. It needs root."""

import os
import socket
import stat
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.commands import ROOT, wait_for

NODES = {"node1": "127.0.0.11", "node2": "127.0.0.12"}
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.sock,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
NodeName=node1 NodeAddr=127.0.0.11 Port=16818 CPUs=32 RealMemory=256000 Gres=gpu:4
NodeName=node2 NodeAddr=127.0.0.12 Port=16819 CPUs=32 RealMemory=256000 Gres=gpu:4
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""


class Cluster:
    def __init__(self, folder, holder):
        self.folder = folder
        self.enter = ["nsenter", f"--target={holder}", "--net", "--mount"]
        self.environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}

    def __call__(self, *command, cwd=ROOT, check=True, **environment):
        words = [*self.enter, f"--wd={cwd}", *map(str, command)]
        result = subprocess.run(words, env=self.environment | environment, capture_output=True, text=True)
        assert not (check and result.returncode), result.stderr
        return result.stdout.strip()

    def start(self, *command, cwd, log, **environment):
        """Start a command that submits jobs and waits for them."""
        words = [*self.enter, f"--wd={cwd}", *map(str, command)]
        with log.open("w") as output:
            return subprocess.Popen(
                words, env=self.environment | environment, stdout=output, stderr=output, start_new_session=True
            )

    def daemon(self, *command):
        return subprocess.Popen([*self.enter, *command], env=self.environment, stderr=subprocess.DEVNULL)

    def wait(self, job):
        """The final state of the job, or of each job of an array."""
        wait_for(lambda: not self("squeue", "--noheader", f"--jobs={job}"), f"job {job}")
        return self("squeue", "--noheader", "--states=all", "--array", "--format=%T", f"--jobs={job}").split()


def _write_files(folder):
    host = socket.gethostname()
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, host=host.partition(".")[0]))
    (folder / "hosts").write_text(
        f"127.0.0.1 localhost {host}\n" + "".join(f"{ip} {name}\n" for name, ip in NODES.items())
    )
    (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
    for gpu in range(4):  # SLURM wants a device file per GPU; these are copies of /dev/null
        os.mknod(folder / f"gpu{gpu}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
    subprocess.run(["mungekey", "--create", f"--keyfile={folder}/munge.key"], check=True)


@contextmanager
def running_cluster():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        _write_files(folder)
        holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-c", "echo; exec sleep 3600"], stdout=subprocess.PIPE
        )
        started, cluster = [holder], Cluster(folder, holder.pid)
        try:
            holder.stdout.readline()
            cluster("ip", "link", "set", "lo", "up")
            for address in NODES.values():
                cluster("ip", "address", "add", f"{address}/8", "dev", "lo")
            for file in ("hosts", "nsswitch.conf"):
                cluster("mount", "--bind", folder / file, f"/etc/{file}")
            places = {"socket": "sock", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
            started.append(
                cluster.daemon("munged", "--foreground", *(f"--{k}={folder}/munge.{v}" for k, v in places.items()))
            )
            wait_for((folder / "munge.sock").exists, "munged")
            started.append(cluster.daemon("slurmctld", "-D", "-c"))
            for node in NODES:
                started.append(
                    cluster.daemon("unshare", "--uts", "sh", "-c", f"hostname {node}; exec slurmd -D -N {node}")
                )
            wait_for(
                lambda: cluster("sinfo", "--noheader", "--states=idle", "--format=%D", check=False) == "2", "the nodes"
            )
            yield cluster
            cluster("scancel", "--partition=main")
            wait_for(lambda: not cluster("squeue", "--noheader"), "the jobs to end")
        finally:
            for process in reversed(started):
                with suppress(psutil.Error):
                    for child in psutil.Process(process.pid).children(recursive=True):
                        child.kill()
                process.kill()
                process.wait()
