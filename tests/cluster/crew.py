"""The supervisors of one job, each with its own output and report."""

import contextlib
import json
import signal
import sys
from pathlib import Path

import psutil

from tests.support.supervised import STALLWART, Outcome, free_port, wait_until

JOB = Path(__file__).with_name("job.py")


class Crew:
    def __init__(self, bench, hosts=None):
        self.bench, self.hosts = bench, hosts
        self.folder = bench.folder / "shared"
        self.port = free_port()
        self.supervisors = {}

    def start(self, index, job, options="", env=None, before=()):
        files = f"--job-dir {self.folder} --report report{index}.json {options}".split()
        command = [*before, *STALLWART, "run", *files, "--", *job]
        command = self.hosts.on(index, command) if self.hosts else command
        with (self.bench.folder / f"output{index}").open("wb") as output:
            self.supervisors[index] = self.bench.start(command, env, stdout=output, stderr=output)

    def torchrun(self, *scenes, options="", env=None, ranks=1, nodes=None):
        """One launcher on each host."""
        count = len(self.hosts.names)
        for index in nodes or range(count):
            place = f"--nnodes {count} --node-rank {index} --nproc-per-node {ranks} --master-addr node0"
            self.start(
                index, [sys.executable, "-m", "torch.distributed.run", *place.split(), JOB, *scenes], options, env
            )

    def tasks(self, count, job, options="", env=None, only=None):
        """One supervisor for each rank."""
        for index in only or range(count):
            master = "node0" if self.hosts else "127.0.0.1"
            place = {"RANK": index, "WORLD_SIZE": count, "MASTER_ADDR": master, "MASTER_PORT": self.port}
            place |= {"SLURMD_NODENAME": f"node{index}"}
            self.start(index, job, options, {name: str(value) for name, value in place.items()} | (env or {}))

    def output(self, index=None):
        return "".join(self.bench.read(f"output{each}") for each in self.supervisors if index in (None, each))

    def wait_for(self, *names):
        wait_until(lambda: all((self.bench.folder / name).exists() for name in names))

    def wait_to_meet(self):
        def have_met():
            leads = [json.loads(file.read_bytes()) for file in self.folder.glob(".board/lead-*")]
            own = [file for each in self.supervisors.values() for file in self.folder.glob(f".board/*/*-{each.pid}-*")]
            jobs = [json.loads(file.read_bytes()).get("job") for file in own]
            count = len(self.supervisors)
            return any(lead.get("members", 1) == count and jobs == [lead.get("job")] * count for lead in leads)

        def check():
            with contextlib.suppress(FileNotFoundError):
                return have_met()

        wait_until(check)

    def wait_to_train(self):
        """A node that falls silent while its last heartbeat shows its start-up counts as at work, and is waited for."""
        self.wait_for(*(f"training{index}" for index in self.supervisors))
        self.wait_to_meet()
        files = list(self.folder.glob(".board/nodes/[!.]*"))

        def trains(file):
            status = json.loads(file.read_bytes())["status"]
            return status.get("ranks") and status["worked_at"] <= status["progress_at"]

        wait_until(lambda: all(map(trains, files)))

    def coordinator(self):
        name = json.loads(max(self.folder.glob(".board/lead-*")).read_bytes())["leader"]
        return next(index for index, process in self.supervisors.items() if f"-{process.pid}-" in name)

    def signal_node(self, index, number=signal.SIGKILL):
        """As if the whole machine had."""
        top = psutil.Process(self.supervisors[index].pid)
        processes = [top, *top.children(recursive=True)]
        for sent in (signal.SIGSTOP, number) if number == signal.SIGKILL else (number,):
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(sent)

    def finish(self, *indices):
        outcomes = []
        for index in indices or self.supervisors:
            status = self.supervisors[index].wait(90)
            report = json.loads(self.bench.read(f"report{index}.json"))
            outcomes.append(Outcome(status, "", self.output(index), report, []))
        return outcomes

    def agreed(self, outcomes):
        """Return the verdict, which every node must have and exactly one must have printed."""
        assert self.output().count("--- stallwart") == 1, self.output()
        shared = [[each.verdict, each.incident["headline"], each.incident["culprit"]] for each in outcomes]
        assert all(each == shared[0] for each in shared)
        return (*outcomes[0].verdict, (outcomes[0].incident["culprit"] or {}).get("host"))
