"""Core claims, with real locks, on a described machine: 2 sockets of 16 cores, 2 threads each."""

import os
import subprocess
import sys

import pytest

from foveate.workers.memory import cores

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux pins processes")


class Machine:
    """Each claim stands for a new process."""

    def __init__(self):
        self.allowed = set(range(64))
        self.quota = None
        self.pinned = None
        self.claims = []

    def claim(self, threads):
        self.pinned = None
        self.claims.append(claim := cores.claim_cores(threads))
        assert self.pinned == (claim and claim.cpus)
        return claim


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine()
    for cpu in range(64):
        core = cpu % 32
        (tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/node{core % 2}").mkdir()  # sockets alternate, as on many servers
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(f"{core},{core + 32}\n")
    monkeypatch.setattr(cores, "_CPUS", tmp_path)
    monkeypatch.setattr(cores, "cpu_quota", lambda: machine.quota)
    monkeypatch.setattr(cores, "usable_cores", lambda: min(len(machine.allowed), 32))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: machine.allowed)
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: setattr(machine, "pinned", cpus))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    yield machine
    for claim in filter(None, machine.claims):
        claim.release()


def sockets(claim):
    return {cpu % 2 for cpu in claim.cpus}


def test_workers_get_whole_cores_of_their_own_on_one_socket(machine):
    claims = [machine.claim(8) for _ in range(4)]
    assert sorted(cpu for claim in claims for cpu in claim.cpus) == list(range(64))
    assert all({(cpu + 32) % 64 for cpu in claim.cpus} == claim.cpus for claim in claims)
    assert [sockets(claim) for claim in claims] == [{0}, {1}, {0}, {1}]
    assert machine.claim(8) is None  # none are free, so it runs unpinned
    claims[1].release()
    assert machine.pinned == machine.allowed
    assert machine.claim(8).cpus == claims[1].cpus


def test_a_worker_spans_sockets_only_if_it_must(machine):
    assert sockets(machine.claim(20)) == {0, 1}
    assert sockets(machine.claim(12)) == {1}


def test_a_cpuset_is_divided_as_its_thread_counts_are(machine):
    machine.allowed = {*range(4, 20), *range(36, 52)}  # 16 cores, which count as 32
    machine.quota = 32
    claims = [machine.claim(8) for _ in range(4)]
    assert sorted(cpu for claim in claims for cpu in claim.cpus) == sorted(machine.allowed)


def test_nothing_is_pinned_where_it_could_do_harm(machine, monkeypatch, tmp_path):
    assert machine.claim(32) is None  # it has the whole machine
    machine.quota = 16  # other containers would choose the same cores
    assert machine.claim(4) is None
    machine.quota = None
    with monkeypatch.context() as pod:
        pod.setenv("KUBERNETES_SERVICE_HOST", "set in every pod")
        assert machine.claim(4) is None
    machine.allowed = {0, 1}
    assert machine.claim(1) is None
    machine.allowed = set(range(64))
    assert machine.claim(4) is not None
    (tmp_path / "cpu5/topology/thread_siblings_list").unlink()
    assert machine.claim(4) is None


def test_a_killed_process_leaves_no_core_reserved(machine, tmp_path):
    script = (
        "import fcntl, os, sys\n"
        "for n in range(20): fcntl.flock(os.open(f'cpu{n}', os.O_RDONLY), fcntl.LOCK_EX)\n"
        "print(flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-S", "-c", script], cwd=tmp_path, **pipes) as holder:
        holder.stdout.readline()
        assert machine.claim(16) is None
        holder.kill()
    assert len(machine.claim(16).cpus) == 32
