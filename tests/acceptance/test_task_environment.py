"""A task runs as the same command would if its submitter typed it on the node."""

import os
import resource
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from farm.embedded import lifecycle, settings
from farm.embedded.processes import Process
from farm.model.job.context import Submitter, get_submitter
from farm.model.job.spec import JobSpec
from farm.store import submission
from farm.store.packing import pack
from tests.support.cluster import FARM
from tests.support.manual import ROOT
from tests.support.tools import require_tool
from tests.support.waiting import wait_until
from workers.runner.process_limits import ProcessLimits

HOST = os.uname().nodename
PRINT_LIMITS = "ulimit -Sa; nice"


@pytest.fixture
def node(shared_cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FARM_URL", shared_cluster.client.url)
    return shared_cluster


@pytest.fixture
def embedded_farm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    lifecycle.stop_farm("now")


def run_shell(line, **variables):
    environment = os.environ | {"PATH": f"{Path(FARM).parent}:{os.environ['PATH']}"} | variables
    return subprocess.check_output(["bash", "-ec", line], env=environment, text=True)


def get_output(job):
    assert job.wait(60).succeeded
    return b"".join(chunk.data for chunk in job.output()).decode()


def get_task_environment(cluster, variables, submitter=None, **options):
    spec = JobSpec.single(["env"], **options)
    spec = replace(spec, environment=variables, submitter=submitter or spec.submitter)
    return dict(line.split("=", 1) for line in get_output(cluster.client.submit_spec(spec)).splitlines())


@pytest.mark.parametrize(
    "prefix",
    [
        "ulimit -Ss 16384; ulimit -Sn 512; ulimit -Sc 7;",
        "ulimit -St 100; ulimit -Sf 1000; ulimit -Sv 4000000; ulimit -Sn 50; nice -n 7",
    ],
)
def test_task_has_the_limits_of_its_own_submitter(node, prefix):
    # Each runner runs a task with the limits, and then a task of a submitter without them.
    for limits in (prefix, ""):
        expected = run_shell(f"{limits} bash -c '{PRINT_LIMITS}'")
        assert run_shell(f"{limits} farm run --array 1-2 --shell '{PRINT_LIMITS}'") == expected * 2


def test_soft_limit_is_capped_at_the_hard_limit_of_the_node(node):
    spec = JobSpec.single(shell="ulimit -Sn; nice")
    submitter = Submitter(HOST, -20, {"nofile": 2**40, "unknown": 1})
    job = node.client.submit_spec(replace(spec, submitter=submitter))
    assert get_output(job).split() == [str(resource.getrlimit(resource.RLIMIT_NOFILE)[1]), str(os.nice(0))]


def test_step_stored_without_a_submitter_has_the_limits_of_the_node(node, monkeypatch):
    def pack_without_submitter(value):
        return pack({name: field for name, field in value.items() if name != "submitter"})

    run_shell("ulimit -Sn 512; farm run --array 1-2 -- true")
    monkeypatch.setattr(submission, "pack", pack_without_submitter)
    assert get_output(node.client.submit(shell=PRINT_LIMITS)) == run_shell(PRINT_LIMITS)


def test_runner_inherits_ordinary_limits_without_a_fork():
    soft_limits = get_submitter().soft_limits | {"nofile": 1024, "stack": 16 << 20, "core": 0, "nproc": 4096}
    assert ProcessLimits().get_preexec(Submitter("login", os.nice(0), soft_limits)) is None


def test_missing_program_of_a_niced_submitter_is_a_launch_failure(node):
    job = node.client.submit_spec(replace(JobSpec.single(["no-such-program"]), submitter=Submitter(HOST, 19)))
    job.wait(60)
    assert [task.reason for task in job.tasks()] == ["launch"]


def test_variables_of_another_host_are_replaced(node, tmp_path):
    preserved = {"EDITOR": "vi", "TMP": str(tmp_path)}
    local = {"SSH_AUTH_SOCK": "/tmp/agent", "DISPLAY": "localhost:10.0", "CUDA_VISIBLE_DEVICES": "7"}
    submitted = preserved | local | {"HOSTNAME": "login", "HOST": "login", "TMPDIR": "/no/such/directory"}
    actual = get_task_environment(node, submitted, Submitter("login.example.org"))
    assert actual["HOSTNAME"] == actual["HOST"] == HOST
    assert os.access(actual["TMPDIR"], os.W_OK)
    assert preserved.items() <= actual.items() and not local.keys() & actual.keys()
    assert local.items() <= get_task_environment(node, submitted).items()


def test_host_variable_of_a_compiler_and_explicit_values_are_kept(node):
    explicit = {"HOSTNAME": "mine", "TMPDIR": "/made/by/the/task"}
    actual = get_task_environment(node, {"HOST": "x86_64-conda-linux-gnu"}, Submitter("login"), env=explicit)
    assert (explicit | {"HOST": "x86_64-conda-linux-gnu"}).items() <= actual.items()


def test_temporary_directory_that_is_deleted_during_a_job_is_replaced(node, tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    line = 'mktemp -u; rm "$(mktemp)" || exit; rm -rf scratch; sleep 0.1'
    paths = get_output(node.client.submit(shell=line, array="1-3", max_running=1)).split()
    assert [Path(path).parent == tmp_path / "scratch" for path in paths] == [True, False, False]


@pytest.mark.parametrize("extra", [{}, {"LC_CTYPE": "C"}, {"LC_CTYPE": "C.UTF-8"}, {"PYTHONPATH": "/x"}])
def test_interpreter_of_farm_adds_no_variable(node, extra):
    submitted = {"PATH": "/usr/bin:/bin", "FARM_URL": node.client.url} | extra
    lines = subprocess.check_output([FARM, "run", "--", "env"], env=submitted, text=True).splitlines()
    farm_prefixes = ("FARM_", "PWD=", "OMP_NUM_THREADS=", "OMPI_MCA_", "PRTE_MCA_")
    actual = dict(line.split("=", 1) for line in lines if not line.startswith(farm_prefixes))
    assert actual == {"PATH": "/usr/bin:/bin"} | extra


def test_checkout_script_passes_on_exported_functions(node):
    line = f"greet() {{ echo hello; }}; export -f greet; {ROOT}/scripts/farm run --shell greet"
    assert run_shell(line) == "hello\n"


def test_python_path_reaches_the_task_and_not_farm(embedded_farm, tmp_path):
    site = tmp_path / "site"
    (site / "redis-1.0.dist-info").mkdir(parents=True)
    for module in ("redis", "msgpack", "typer", "celery", "workers", "typing", "contextlib", "json"):
        (site / f"{module}.py").write_text("raise SystemExit('imported a module of the job')")
    assert run_shell("farm run -- printenv PYTHONPATH", PYTHONPATH=str(site)) == f"{site}\n"
    (site / "farm.py").write_text("raise SystemExit('imported a module of the job')")
    wrapped = "squeue >/dev/null && srun printenv PYTHONPATH"
    run_shell(f"farm shims bin; PYTHONPATH={site} bin/sbatch --wait -o out --wrap '{wrapped}'")
    assert Path("out").read_text() == f"{site}\n"


def test_script_finds_the_files_beside_it_and_ignores_later_edits(node, tmp_path):
    code = tmp_path / "code"
    code.mkdir()
    (code / "helper.py").write_text("VALUE = 1")
    (code / "main.py").write_text(f"#!{sys.executable} -B\nimport helper\nprint(helper.VALUE)\n")
    (code / "job.sh").write_text('cd "$(dirname "$0")" && cat ../input && touch output\n')
    (tmp_path / "input").write_text("data\n")
    (tmp_path / "link.py").symlink_to(code / "main.py")
    names = ("code/main.py", "link.py", "code/job.sh")
    jobs = [node.client.submit(script=name, cwd="/", hold=True) for name in names]
    (code / "main.py").write_text("print('edited')")
    (code / "job.sh").unlink()
    node.client.select(*jobs).release()
    assert [get_output(job) for job in jobs] == ["1\n", "1\n", "data\n"]
    assert sorted(os.listdir(code)) == ["helper.py", "main.py", "output"]
    assert sorted(os.listdir(tmp_path)) == ["code", "input", "link.py"]


def test_script_runs_when_its_directory_is_missing_on_the_node(node, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/job.sh").write_text("echo ran\n")
    job = node.client.submit(script="code/job.sh", hold=True)
    shutil.rmtree(tmp_path / "code")
    job.release()
    assert get_output(job) == "ran\n"


def test_script_copy_of_a_killed_runner_is_removed(one_node, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/job.sh").write_text("ls -A code > listing; kill -KILL $PPID\n")
    one_node.client.submit(script="code/job.sh", no_rerun=True).wait(60)
    assert len(Path("listing").read_text().split()) == 2
    wait_until(lambda: os.listdir("code") == ["job.sh"], "the copy to be removed")


def test_mpirun_keeps_the_affinity_of_the_node(node):
    require_tool(shutil.which("mpirun"), "Open MPI")
    command = ["grep", "Cpus_allowed_list", "/proc/self/status"]
    job = node.client.submit(["mpirun", "--allow-run-as-root", "-n", "1", *command])
    assert subprocess.check_output(command, text=True) in get_output(job)


def test_gpu_variables_and_record_name_the_same_devices(cluster, monkeypatch):
    cluster.start_node(gpus=["2", "5"])
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "FASTEST_FIRST")
    names = ["CUDA_DEVICE_ORDER", *(f"{api}_VISIBLE_DEVICES" for api in ("CUDA", "ROCR", "HIP"))]
    job = cluster.client.submit(["printenv", *names], gpus=2, env={"CUDA_DEVICE_ORDER": "FASTEST_FIRST"})
    assert get_output(job).split() == ["PCI_BUS_ID", "2,5", "2,5", "0,1"]
    [task] = job.tasks()
    assert [(attempt.gpus, attempt.reused_from) for attempt in task.attempts] == [(("2", "5"), None)]
    assert "2,5" in cluster.run_cli("show", f"{job.id}.1").stdout
    assert get_output(cluster.client.submit(["printenv", *names])) == "PCI_BUS_ID\n\n\n\n"


def test_first_caller_does_not_limit_later_jobs(embedded_farm):
    waiting = "echo >> starts; until [ -e go ]; do sleep 0.05; done"
    restricted = f"ulimit -t 100 -n 500; nice -n 15 taskset -c {min(os.sched_getaffinity(0))}"
    run_shell(f"{restricted} farm submit --shell '{waiting}'", CUDA_VISIBLE_DEVICES="0")
    wait_until(Path("starts").exists, "the first task to start")
    line = f"{PRINT_LIMITS}; grep Cpus_allowed_list /proc/self/status; echo ${{CUDA_DEVICE_ORDER-}}"
    job = run_shell(f"farm submit --shell '{line}'; touch go").strip()
    supervisor = Process.from_pid_file(settings.get_host_home(), "supervisor")
    expected = run_shell(line, **{"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if shutil.which("nvidia-smi") else {})
    assert run_shell(f"farm wait 1 {job} >&2; farm logs {job}") == expected
    assert Path("starts").read_text() == "\n"
    run_shell(f"{restricted} farm run -- true")
    assert supervisor.alive


def test_restart_keeps_the_capacity_that_farm_up_was_given(embedded_farm):
    cpu = min(os.sched_getaffinity(0))
    run_shell(f"nice taskset -c {cpu} farm up", CUDA_VISIBLE_DEVICES="3")
    line = "nice; taskset -cp $$ | cut -d: -f2; printenv CUDA_VISIBLE_DEVICES"
    assert run_shell(f"farm run --gpus 1 --shell '{line}'").split() == [str(os.nice(0)), str(cpu), "3"]
