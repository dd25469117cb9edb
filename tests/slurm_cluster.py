"""`make test-slurm`: a tiny grid on a real one-node Slurm, pre-empted and then requeued.

Needs Debian's slurm-wlm and munge, and root. The daemons read and write a temporary folder only.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from spdlib.store import read_checkpoint

ROOT = Path(__file__).resolve().parents[1]
CONFIG = """
ClusterName=spdlib
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
TaskPluginParam=threads
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,bf_interval=2
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=3
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=4000
PartitionName=grid Nodes=ALL PriorityTier=1 Default=YES GraceTime=5
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""
EPOCHS = 60
SMALL = "pretrained=false image_size=64 batch_size=8"
COUNTS_CORES = """
import os, pathlib, torch

class Mean(torch.nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.out_features = dim

    def forward(self, x):
        if "SLURM_JOB_ID" in os.environ:
            pathlib.Path("cores").write_text(str(len(os.sched_getaffinity(0))))
        return x.mean((2, 3))
"""


def output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return value


def start(stack, *command, **options):
    process = stack.enter_context(subprocess.Popen(command, **options))
    stack.callback(process.terminate)
    return process


@pytest.fixture
def cluster(monkeypatch):
    assert shutil.which("slurmctld") and shutil.which("munged"), "apt-get install slurm-wlm munge"
    assert os.geteuid() == 0, "slurmd must be started by root"
    host = socket.gethostname().partition(".")[0]
    # Slurm listens on the address of the machine's name.
    assert socket.gethostbyname(host).startswith("127."), f"{host} must resolve to loopback"
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        ports = [a.getsockname()[1], b.getsockname()[1]]
    with ExitStack() as stack:
        # munged wants a socket that all may reach, which pytest's own folders are not.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)
        (folder / "slurm.conf").write_text(CONFIG.format(host=host, ports=ports, folder=folder))
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        subprocess.run(["mungekey", f"--keyfile={folder}/munge.key"], check=True)
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start(stack, "munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists, 30)
        start(stack, "slurmctld", "-D")
        start(stack, "slurmd", "-D")
        wait_for(lambda: "idle" in output("sinfo", "--noheader", "--format=%T"), 60)
        yield stack
        output("scancel", "--me")
        wait_for(lambda: not output("squeue", "--noheader"), 60)


@pytest.fixture(autouse=True)
def workbook(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MAKEFLAGS", raising=False)
    Path("notebooks").mkdir()
    for name in ("06_train.py", "07_accuracy_tables.py"):
        shutil.copy(ROOT / "notebooks" / name, "notebooks")
    shutil.copy(ROOT / "Makefile", ".")


def submit(cluster, *variables, epochs):
    command = [
        "make",
        f"PYTHON={sys.executable}",
        "runs",
        "PROFILE=demo",
        "TABLES=main",
        *variables,
    ]
    command += [f"SET=fit=gradient learning_rate=0.01 epochs={epochs} {SMALL}"]
    command += ["SLURM=partition=grid gpus_per_node=null cpus_per_task=2 mem=3G time=30"]
    return start(cluster, *command)


def test_a_grid_survives_preemption_and_its_time_limit(cluster):
    grid = submit(cluster, "HEADS=gap,bcnn", epochs=EPOCHS)

    def training(head):
        """Wait for the run's first checkpoint, and return its folder and its job."""
        (checkpoint,) = wait_for(lambda: list(Path("runs").glob(f"*-{head}-*/checkpoint.pt")))
        return checkpoint.parent, output("squeue", "--noheader", "--states=R", "--format=%i")

    def epochs_when_requeued(folder, job):
        wait_for(lambda: "Restarts=1" in output("scontrol", "show", "job", job), 120)
        return read_checkpoint(folder / "checkpoint.pt")["history"]

    before = {}
    folder, job = training("gap")
    subprocess.run(["sbatch", "--partition=urgent", "--mem=10M", "--wrap=true"], check=True)
    before[folder] = epochs_when_requeued(folder, job)

    # Slurm sends this signal shortly before a job's time limit.
    folder, job = training("bcnn")
    subprocess.run(["scancel", "--signal=USR2", job], check=True)
    before[folder] = epochs_when_requeued(folder, job)

    assert grid.wait(900) == 0
    for folder, epochs in before.items():
        history = json.loads((folder / "result.json").read_text())["history"]
        assert 0 < len(epochs) < len(history) == EPOCHS
        # An epoch that was trained again would not have taken the very same time.
        assert history[: len(epochs)] == epochs


def test_a_job_trains_with_two_processes_on_all_its_cores(cluster):
    Path("mean.py").write_text(COUNTS_CORES)
    assert submit(cluster, "HEADS=mean.py:Mean", "GPUS_PER_RUN=2", epochs=1).wait(900) == 0
    (result,) = Path("runs").glob("*/result.json")
    assert json.loads(result.read_text())["processes"] == 2
    assert Path("cores").read_text() == "2"
