"""A real Slurm for one test: its own key, settings, state and daemons, on the namespaces of `Hosts`.

    with Slurm() as slurm:
        job = slurm.submit("srun hostname", "--nodes=2")
        slurm.wait(job, "COMPLETED")
        assert "node1" in slurm.output(job)

The controller and the commands run in the switch's namespace, so a node can be cut off without them.
"""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from tests.cluster.namespaces import Hosts, ip

NOBODY = 65534
_CONTROLLER = "192.0.2.254"
_PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin"
_ENDS = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL"}
_SETTINGS = {
    "ClusterName": "test",
    "SlurmUser": "root",
    "AuthType": "auth/munge",
    "ProctrackType": "proctrack/linuxproc",
    "TaskPlugin": "task/none",
    "MpiDefault": "none",
    "MailProg": "/bin/true",
    "SelectType": "select/cons_tres",
    "SelectTypeParameters": "CR_CPU",
    "SlurmdParameters": "config_overrides",
    "SchedulerType": "sched/builtin",
    "SchedulerParameters": "batch_sched_delay=0,sched_interval=1,sched_min_interval=0",
    "PreemptType": "preempt/partition_prio",
    "PreemptMode": "REQUEUE",
    "ReturnToService": "2",
    "KillWait": "30",
}
_PARTITIONS = (
    "normal Default=YES PriorityTier=1",
    "graceful PriorityTier=1 GraceTime=300 PreemptMode=CANCEL",
    "urgent PriorityTier=2 PreemptMode=OFF",
)


class Slurm:
    """Nodes node0, node1... with 4 CPUs each. Keywords replace lines of slurm.conf.

    A job in the partition `urgent` pre-empts one in `normal`, which is requeued at once, and one in `graceful`, which
    gets 300 s of GraceTime.
    """

    def __init__(self, nodes=3, **settings):
        programs = ("slurmctld", "slurmd", "sbatch", "munged")
        if missing := [name for name in programs if not shutil.which(name, path=_PATH)]:
            pytest.skip(f"needs Debian's slurmctld, slurmd, slurm-client and munge; missing: {', '.join(missing)}")
        self._cleanup = contextlib.ExitStack()
        try:
            self.hosts = Hosts(nodes)
            self._cleanup.callback(self.hosts.close)
            # Short enough for a socket's name, and open to a job of another user, unlike pytest's directories.
            self.folder = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))
            self._cleanup.callback(shutil.rmtree, self.folder)
            self._daemons = []
            self._cleanup.callback(self._end_processes)
            self._start({**_SETTINGS, **settings})
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._cleanup.close()

    def command(self, *words, env=None, user=None, check=True, **options):
        """Run a command such as scontrol, squeue or srun to its end, and return what it printed."""
        become = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"] if user else []
        done = subprocess.run(
            self._at_controller([*become, *map(str, words)]),
            env=self._environment(env),
            **{"cwd": self.work, "capture_output": True, "text": True, "timeout": 120, "input": "", **options},
        )
        assert not (check and done.returncode), f"{words}: {done.stderr}"
        return done.stdout

    def submit(self, script, *options, env=None, user=None, cwd=None):
        """Submit a script's text with sbatch, and return the job's id. `env` adds to this process's environment."""
        script = script if script.startswith("#!") else f"#!/bin/bash\n{script}"
        fixed = ["--parsable", "--open-mode=append", f"--output={self.work}/%j.out"]
        return self.command("sbatch", *fixed, *options, input=script, env=env, user=user, cwd=cwd or self.work).strip()

    def show(self, job):
        """The fields of `scontrol show job`, such as JobState, Restarts, NodeList and ExcNodeList."""
        return dict(re.findall(r"(\S+?)=(\S*)", self.command("scontrol", "show", "job", job)))

    def output(self, job):
        """What the job has printed, in all its runs."""
        file = self.work / f"{job}.out"
        return file.read_text(errors="replace") if file.exists() else ""

    def wait(self, job, *states, timeout=120):
        """Wait for one of these states, by default for any end, and return the job's fields."""

        def reached():
            fields = self.show(job)
            if fields["JobState"] in (states or _ENDS):
                return fields
            assert fields["JobState"] not in _ENDS, f"{fields['JobState']}, not {states}:\n{self.output(job)}"
            return None

        return self.until(reached, job, timeout)

    def wait_for_output(self, job, text, timeout=120):
        self.until(lambda: text in self.output(job), job, timeout, pause=0.05)
        return self.output(job)

    def until(self, condition, job=None, timeout=120, pause=0.25):
        deadline = time.monotonic() + timeout
        while not (result := condition()):
            if time.monotonic() > deadline:
                logs = [f"{log.name}:\n{log.read_text()[-2000:]}" for log in sorted(self.folder.glob("*.log"))]
                pytest.fail("\n".join([f"waited {timeout} s in vain", self.output(job), *logs]))
            time.sleep(pause)
        return result

    def time_out(self, job):
        """Move the job's end to now. Slurm looks at time limits every 30 s."""
        self.command("scontrol", "update", f"JobId={job}", "EndTime=now+1")

    def preempt(self):
        """Submit an urgent job that needs every node for a moment."""
        return self.submit("true", "--partition=urgent", "--exclusive", f"--nodes={len(self.hosts.names)}")

    def _at_controller(self, command):
        return ["nsenter", f"--net=/run/netns/{self.hosts.switch}", *command]

    def _environment(self, more=None):
        own = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH", "SRUN"))}
        return {**own, "PATH": _PATH, **(more or {}), "SLURM_CONF": str(self.folder / "slurm.conf")}

    def _start(self, settings):
        folder, hosts = self.folder, self.hosts
        folder.chmod(0o755)
        self.work = folder / "work"
        self.work.mkdir()
        self.work.chmod(0o1777)
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(os.urandom(128))
        ip("-n", hosts.switch, "address", "add", f"{_CONTROLLER}/24", "dev", "bridge0")
        lines = [
            f"SlurmctldHost=localhost({_CONTROLLER})",
            f"AuthInfo=socket={folder}/munge,cred_expire=5",  # the least; a requeued job waits for so long
            f"StateSaveLocation={folder}/state",
            f"SlurmdSpoolDir={folder}/%n",
            f"SlurmctldPidFile={folder}/slurmctld.pid",
            f"SlurmdPidFile={folder}/%n.pid",
            f"SlurmdLogFile={folder}/%n-steps.log",
            *(f"{name}={value}" for name, value in settings.items()),
            *(f"NodeName={name} NodeAddr={hosts.address(index)} CPUs=4" for index, name in enumerate(hosts.names)),
            *(f"PartitionName={partition} Nodes=ALL" for partition in _PARTITIONS),
        ]
        (folder / "slurm.conf").write_text("\n".join(lines) + "\n")
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # unused, but slurmd would look for one
        files = {"socket": "munge", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
        options = [f"--{option}={folder / name}" for option, name in files.items()]
        self._daemon("munged", self._at_controller(["munged", "--foreground", f"--origin={_CONTROLLER}", *options]))
        self.until((folder / "munge.pid").exists, timeout=30, pause=0.02)
        self._daemon("slurmctld", self._at_controller(["slurmctld", "-D", "-c"]))
        self.until(lambda: "Running as primary" in (folder / "slurmctld.log").read_text(), timeout=30, pause=0.02)
        for index, name in enumerate(hosts.names):
            self._daemon(name, hosts.on(index, ["slurmd", "-D", "-N", name]))
        idle = ["sinfo", "--noheader", "--Node", "--partition=normal", "--format=%t"]
        self.until(lambda: self.command(*idle).split() == ["idle"] * len(hosts.names), timeout=40, pause=0.2)

    def _daemon(self, name, command):
        with (self.folder / f"{name}.log").open("w") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "cwd": self.folder}
            self._daemons.append(subprocess.Popen(command, env=self._environment(), start_new_session=True, **options))

    def _end_processes(self):
        """slurmstepd leaves its parent, but nothing leaves the namespaces, and only this cluster is in them."""
        namespaces = [self.hosts.switch, *map(self.hosts.namespace, range(len(self.hosts.names)))]
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()

        def none_left():
            listings = [subprocess.check_output(["ip", "netns", "pids", name]) for name in namespaces]
            pids = [int(pid) for listing in listings for pid in listing.split()]
            for pid in pids:
                with contextlib.suppress(psutil.NoSuchProcess):
                    psutil.Process(pid).kill()
            return not pids

        self.until(none_left, timeout=30, pause=0.05)
