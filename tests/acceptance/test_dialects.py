"""Other schedulers' scripts on real nodes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from farm.cli.dialects import write_shims
from tests.support.dialects import make_command_caller
from tests.support.waiting import wait_until


@pytest.fixture
def call(cluster, capfd, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    cluster.start_node("n1", 3, groups=["test.q"])
    return make_command_caller(capfd)


@pytest.fixture
def shell(call, cluster, monkeypatch):
    """Return a function that runs a bash script with the shims on PATH."""
    cluster.run_cli("shims", "bin")
    monkeypatch.setenv("PATH", f"{cluster.directory}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("USER", cluster.client.owner)
    return lambda text: (
        subprocess.run(["bash", "-ec", text], check=True, stdout=subprocess.PIPE, text=True).stdout
    )


def write_script(text, name="job.sh"):
    Path(name).write_bytes(text.encode())
    return name


def read_file(name):
    return Path(name).read_text()


def test_deleting_chained_arrays_starts_nothing(cluster, shell):
    write_script(
        f"#!/bin/sh\n{cluster.execution_log.make_append_command('$1 $SGE_TASK_ID')}\nsleep 600\n", "trial.job"
    )
    shell(
        "qsub -q test.q -N tempjob-first -t 1-9 trial.job first\n"
        "qsub -q test.q -hold_jid_ad tempjob-first -N tempjob-second -t 1-9 trial.job second"
    )
    cluster.execution_log.wait_for(3)
    assert [line.partition(" has ")[2] for line in shell("""qdel -u "$USER" 'tempjob-*'""").splitlines()] == [
        *(f"registered the job-array task 1.{index} for deletion" for index in (1, 2, 3)),
        *("deleted job 1", "deleted job 2"),
    ]
    assert cluster.client.select().wait().counts == {"cancelled": 18}
    assert sorted(cluster.execution_log.read_lines()) == ["first 1", "first 2", "first 3"]
    assert not any(task.attempts for task in cluster.client.job(2).tasks())


def test_grid_engine_jobs(call, cluster, monkeypatch):
    write_script("module() { LOADED=$2; }\n", ".bash_profile")
    monkeypatch.setenv("MINE", "mine")
    text = (
        "#!/bin/sh\n#$ -N x -pe smp 2 -j y -o new/$JOB_NAME.$HOSTNAME.$TASK_ID\nmodule load gcc\n"
        'echo "$JOB_ID $SGE_TASK_ID $SGE_TASK_LAST $NSLOTS $LOADED $1 ${MINE-unset}"\n'
        'cat "$PE_HOSTFILE"; echo "$TMPDIR" >&2\n'
    )
    output = call("qsub", "-sync", "y", "-t", "2-9:30", write_script(text.replace("\n", "\r\n")), "{a} $b")
    assert output.endswith("Job 1.2 exited with exit code 0.\n")
    *lines, tmpdir = read_file("new/x.n1.2").splitlines()
    assert lines == ["1 2 9 2 gcc {a} $b unset", "n1 2 all.q@n1 UNDEFINED"]
    assert "farm-task" in tmpdir and not Path(tmpdir).exists()
    line = "echo $SGE_TASK_ID $MINE $SGE_STDOUT_PATH; exit 3"
    assert "exit code 3." in call("qsub", "-sync", "y", "-V", "-b", "y", line, code=3)
    assert (read_file("echo.o2"), read_file("echo.e2")) == (f"undefined mine {Path.cwd()}/echo.o2\n", "")
    assert "signal SIGTERM" in call("qsub", "-sync", "y", write_script("kill $$"), code=1)


def test_exit_99_reruns_and_exit_100_holds(call, cluster):
    call("qsub", write_script("echo $RESTARTED; exit $((FARM_ATTEMPT < 3 ? 98 + FARM_ATTEMPT : 0))"))
    call("qsub", "-hold_jid", 1, "-b", "y", "true")
    wait_until(lambda: " Eqw " in call("qstat"))
    assert cluster.client.job(2).status().state == "waiting"
    assert "cleared error state of job 1" in call("qmod", "-cj", 1)
    assert cluster.client.select().wait().succeeded
    assert read_file("job.sh.o1") == "0\n1\n1\n"
    assert [line.split()[1] for line in call("qacct", "-j", 1).splitlines() if "failed" in line] == [
        "25",
        "30",
        "0",
    ]


def test_qmod_reschedules_a_running_job(call, cluster):
    call(
        "qsub",
        write_script(
            f"{cluster.execution_log.make_append_command('$RESTARTED')}; ((RESTARTED)) || sleep 600"
        ),
    )
    cluster.execution_log.wait_for(1)
    assert call("qmod", "-rj", 1) == "Pushed rescheduling of job 1 on host n1\n"
    assert cluster.client.job(1).wait().succeeded and cluster.execution_log.read_lines() == ["0", "1"]


def test_notify_signal_and_waiting_for_cancelled_job(call, cluster, shell):
    write_script(
        f"trap 'echo warned; exit' USR2; {cluster.execution_log.make_append_command()}; sleep 600 & wait"
    )
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(["qsub", "-notify", "-sync", "y", "job.sh"], **options) as syncing:
        cluster.execution_log.wait_for(1)
        call("qdel", 1)
        assert syncing.communicate()[0].endswith("Unable to run job 1\n") and syncing.returncode == 1
    assert read_file("job.sh.o1") == "warned\n"
    with subprocess.Popen(["sbatch", "--wait", "--hold", "--wrap", "true"], **options) as waiting:
        call("scancel", waiting.stdout.readline().split()[-1])
    assert waiting.returncode == 1


def test_pbs_jobs(call, cluster):
    Path("sub").mkdir()
    os.chdir("sub")
    text = "#PBS -l nodes=n1:ppn=2,pmem=100mb -t 3 -joe\n"
    text += "echo $PBS_JOBID $PBS_ARRAYID $PWD $PBS_O_WORKDIR $(<$PBS_NODEFILE)"
    assert call("qsub", "-W", "block=true", write_script(text)) == "1[].farm\n"
    assert read_file("job.sh.o1-3") == f"1[3].farm 3 {cluster.directory} {cluster.directory}/sub n1 n1\n"


def test_slurm_job_runs_steps_and_submits_jobs(call, cluster):
    write_script("#!/bin/sh\necho $SLURM_JOB_ID ${SLURM_ARRAY_TASK_ID-none} ${SLURM_NTASKS-none}", "inner.sh")
    text = """#!/bin/bash
#SBATCH -n 2 --array=4 -o logs/%A_%a.out
echo $SLURM_JOB_ID $SLURM_ARRAY_JOB_ID $SLURM_ARRAY_TASK_ID $SLURM_JOB_NODELIST $SLURM_CPUS_ON_NODE
echo in | srun -l sh -c 'echo $SLURM_PROCID $SLURM_STEP_ID $(cat)' | sort
for _ in 1 2; do srun sh -c 'mkdir busy$SLURM_PROCID && sleep 0.2 && rmdir busy$SLURM_PROCID' & done; wait
srun -n3 true
sbatch -Q -d afterany:$SLURM_ARRAY_JOB_ID inner.sh
srun -n1 -o step%s.%t sh -c 'echo out; exit 4'
"""
    call("sbatch", "--wait", write_script(text), code=4)
    assert read_file("logs/1_4.out").splitlines() == [
        "1000000004 1 4 n1 2",
        *("0: 0 0 in", "1: 1 0 in"),
        "srun: error: Unable to create step for job 1000000004: More processors requested than permitted",
        "srun: error: n1: task 0: Exited with exit code 4",
    ]
    assert read_file("step3.0") == "out\n"
    cluster.client.job(2).wait()
    assert read_file("slurm-2.out") == "2 none none\n"


def test_an_exported_module_function_and_srun_reach_an_sh_job(cluster, shell):
    shell(
        "module() { echo loaded $2; }; export -f module\n"
        "PATH=/usr/bin:/bin bin/sbatch --wait --wrap 'module load gcc; srun echo step'"
    )
    assert read_file("slurm-1.out") == "loaded gcc\nstep\n"


def test_commands_work_inside_job_without_installed_shims(call, monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    call(
        "sbatch",
        "-W",
        "--wrap",
        "srun sh -c 'echo $PPID' & wait; echo $!; timeout 60 srun echo a; exec srun echo b",
    )
    step, job, *rest = read_file("slurm-1.out").split()
    assert (step, rest) == (job, ["a", "b"])
    for number, text in enumerate(["#!/bin/bash -l\n", "#!/bin/sh\nPATH=/usr/bin:/bin\n"], 2):
        call("sbatch", "-W", write_script(text + "srun echo c"))
        assert read_file(f"slurm-{number}.out") == "c\n"
    write_script("#!/bin/sh\necho $PATH | grep -o farm-shims; [ $1 ] || sbatch -QW job.sh last")
    call("sbatch", "-W", "job.sh")
    assert read_file("slurm-4.out") == read_file("slurm-5.out") == "farm-shims\n"


def test_profiles_do_not_override_slurm_job_environment(call, cluster):
    write_script("cd /; export FOO=profile BAR=profile; set -- x; module() { echo $2; }\n", ".bash_profile")
    call("sbatch", "-W", "--export=ALL,FOO=mine", "--wrap", "module load gcc; echo $PWD $FOO $BAR")
    assert read_file("slurm-1.out") == f"gcc\n{cluster.directory} mine profile\n"


def test_slurms_variables_follow_farms_options(call, cluster):
    text = "#!/bin/sh\n#SBATCH -n 4 -c 2 -N 1 --mem=32G\n"
    text += "srun printenv SLURM_NTASKS; echo $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE"
    cluster.run_cli("submit", "--wait", "--cpus", 2, "--mem", "400M", write_script(text))
    assert read_file("slurm-1.out") == "2\n2\n1 400\n"


def test_srun_shares_threads_input_and_signals(call, cluster):
    write_script(
        "if [ $SLURM_PROCID = 0 ]; then wc -c; touch d; else until [ -e d ]; do sleep 0.05; done; wc -c; fi",
        "in.sh",
    )
    write_script(
        f"trap 'echo alarm; exit' ALRM; {cluster.execution_log.make_append_command()}; "
        "while :; do sleep 0.05; done",
        "step.sh",
    )
    line = """srun printenv OMP_NUM_THREADS; head -c 1M /dev/zero | srun sh in.sh
    srun -K sh -c '[ $SLURM_PROCID = 0 ] || exec sleep 600; exit 3' 2>/dev/null; srun -n1 bash step.sh"""
    call("sbatch", "-n", 2, "--wrap", line)
    cluster.execution_log.wait_for(1)
    assert "--full" in call("scancel", "-s", "STOP", 1, code=1)
    call("scancel", "-s", "ALRM", 1)
    assert cluster.client.job(1).wait().succeeded
    assert read_file("slurm-1.out").split() == ["1", "1", "1048576", "1048576", "alarm"]


def test_node_path_is_truncated_only_if_not_shared(call, cluster):
    for word in "ab":
        call("sbatch", "-W", "-o", "out.%N", "--wrap", f"echo {word}")
    call("sbatch", "-W", "-a", "1-2", "-o", "all.%N", "--wrap", "echo c")
    assert (read_file("out.n1"), read_file("all.n1")) == ("b\n", "c\nc\n")
    assert f"StdOut={cluster.directory}/out.n1\n" in call("scontrol", "show", "job", 1)


def test_slurms_memory_follows_a_retry(call, cluster):
    line = "echo ${SLURM_MEM_PER_CPU:--} ${SLURM_MEM_PER_NODE:--}; false"
    call("sbatch", "-W", "-c", 2, "--mem-per-cpu=100M", "--open-mode=append", "--wrap", line, code=1)
    for size in ("300M", 0):
        cluster.client.job(1).retry(mem=size)
        cluster.client.job(1).wait()
    assert read_file("slurm-1.out") == "100 -\n- 300\n- 0\n"


def test_signals_reach_target_and_requeue_overrides_exit_code(call, cluster):
    log = cluster.execution_log.make_append_command
    write_script(
        f"trap '{log('step')}' USR1; {log('ready')}; while :; do sleep 0.05; done",
        "step.sh",
    )
    text = f"""#!/bin/bash
[ "$SLURM_RESTART_COUNT" = 1 ] && exit
trap '{log("script")}; trap "" TERM; scontrol requeue $SLURM_JOB_ID; {log("code $?")}; exit 7' USR1
srun bash step.sh & wait
"""
    call("sbatch", "-a", 5, write_script(text))
    cluster.execution_log.wait_for(1)
    call("scancel", "1_5", "--signal", "USR1")
    cluster.execution_log.wait_for(2)
    call("scancel", "-b", "-s", "SIGUSR1", 1)
    assert cluster.client.job(1).wait().succeeded
    assert cluster.execution_log.read_lines() == ["ready", "step", "script", "code 0"]
    assert call("sacct", "-DXnP", "-o", "state", "-j", 1).split()[1:] == ["COMPLETED"]


def test_farm_submit_reads_directives(call, cluster):
    write_script("#!/bin/bash\n#SBATCH -c 3 --wckey=a -o %x.%a\necho $SLURM_CPUS_ON_NODE $1", "job.pbs")
    assert "--wckey a" in cluster.run_cli("submit", "--dry-run", "job.pbs").stdout
    cluster.run_cli("submit", "--wait", "--cpus", 2, "--name", "n", "--array", 6, "job.pbs", "i{index}")
    assert read_file("n.6") == "2 i6\n"
    assert "--wckey a" in cluster.run_cli("show", 1).stdout


def test_hpc_pack_jobs(call, cluster):
    text = """<Job Name="var" NodeGroups="test.q" JobValidExitCodes="0,3..5">
      <EnvironmentVariables><Variable><Name>BOOK</Name><Value>f x</Value></Variable></EnvironmentVariables>
      <Tasks>
        <Task Type="NodeRelease" CommandLine="echo release %CCP_JOBID%" StdOutFilePath="execution_log"/>
        <Task Name="sum" DependsOn="sim"
          CommandLine="yes | head -1 &amp;&amp; cat out/* >> execution_log; exit 4"/>
        <Task Name="sim" Type="ParametricSweep" StartValue="9" EndValue="11" IncrementValue="2"
          CommandLine="echo *** %BOOK% $CCP_TASKID.$CCP_TASKINSTANCEID $CCP_NODES" StdOutFilePath="out/**"/>
        <Task Type="NodePrep" CommandLine="echo prepare ** $BOOK >> execution_log"/>
      </Tasks></Job>"""
    cluster.run_cli("submit", "--wait", write_script(text, "job.xml"))
    assert cluster.execution_log.read_lines() == [
        "prepare 01 f x",
        "009 f x 3.1 1 n1 1",
        "011 f x 3.2 1 n1 1",
        "release 1",
    ]


def test_shims_work_with_space_in_python_path(client, monkeypatch):
    Path("my env").symlink_to(sys.prefix)
    monkeypatch.setattr(sys, "executable", str(Path("my env/bin/python").absolute()))
    write_shims(Path("bin"))
    assert subprocess.check_output(["bin/sinfo", "-ho", "%P x"], text=True) == "all* x\n"


def test_shims_keep_foreign_files_and_do_not_import_typer(cluster, monkeypatch):
    Path("bin").mkdir()
    Path("bin/sbatch").write_text("the real one")
    assert "not farm's" in cluster.run_cli("shims", "bin", check=2).stderr
    assert [path.name for path in Path("bin").iterdir()] == ["sbatch"]
    assert not Path(sys.executable).with_name("qsub").exists()
    for _ in range(2):
        cluster.run_cli("shims", "own")
    command = [sys.executable, "-X", "importtime", "own/squeue"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "farm.store" in imports and "typer" not in imports
