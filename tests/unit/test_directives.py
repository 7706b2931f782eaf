"""Translation of scheduler directives, both realistic and malformed."""

import re
from contextlib import suppress
from datetime import datetime
from importlib import import_module
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import farm.dialects
from farm.dialects import submission
from farm.dialects.gridengine import submit as gridengine
from farm.dialects.pbs import submit as pbs
from farm.dialects.script import PREFIXES, Script
from farm.dialects.slurm import submit as slurm
from farm.dialects.syntax import ParsedOptions, Syntax
from farm.errors import InputError
from farm.model.command.placeholders import escape_placeholders, split_placeholders
from farm.model.job.scheduling import resolve_scheduling
from tests.support.dialects import make_fixed_site
from tests.support.manual import ROOT

GIB, MIB = 2**30, 2**20
MODULES = {"gridengine": gridengine, "pbs": pbs, "slurm": slurm}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "h"))
    for name in ("h", "log"):
        (tmp_path / name).mkdir()


def translate_script(dialect, text, *args):
    """Translate a script, and return its scheduling options and its first task's invocation as job 7."""
    Path("job.sh").write_bytes(text.encode())
    site, module = make_fixed_site(), MODULES[dialect]
    spec, _ = module.translate_job(module.SYNTAX.parse([*args, "job.sh"]), Script.read("job.sh"), site)
    step = spec.steps[0]
    task = step.launch.compile_invocation(7)(*step.sweep.get_point(0))
    paths = {name: getattr(task, name) for name in ("cwd", "stdout", "stderr")}
    actual = {name: path and path.replace(str(Path.cwd()), ".") for name, path in paths.items()}
    actual |= {
        "name": spec.name,
        "array": str(step.sweep.array),
        "umask": spec.umask,
        "shell": task.argv[4:-1],
    }
    actual |= {"clean": step.launch.clean_env, "script": step.launch.script, "ignored": None}
    return resolve_scheduling(step.requested, site.config).to_dict() | actual | task.env | spec.labels


def assert_is_short(error):
    """Check that `error` has a bounded number of problems, each on one short line."""
    lines = str(error).split("\n")
    assert len(lines) <= 21 and all(0 < len(line) < 500 for line in lines), lines[0][:80]


def make_script(dialect, lines):
    return "#!/bin/bash\n" + "".join(f"{PREFIXES[dialect]} {line}\n" for line in lines.split("\n")) + "true\n"


GRID_ENGINE = {
    "": {"cwd": "./h", "stdout": "./h/job.sh.o7", "stderr": "./h/job.sh.e7", "clean": True},
    "-cwd -j y -N x": {"cwd": ".", "stdout": "./x.o7", "stderr": None},
    "-cwd\n-wd log": {"cwd": "./log"},
    "-l h_vmem=8G\n-pe smp 2": {"mem": 16 * GIB, "cpus": 2},
    "-l mem=4096m": {"mem": 4096 * 10**6},
    "-l mem_free=2G,ram_free=2G -pe smp 4": {"mem": 0, "reserved_mem": 2 * GIB},
    "-l s_vmem=1.5g,mem_req=1G": {"mem": 15 * 10**8},
    "-l h_rt=0:20:0": {"time": 1200},
    "-l h_rt=:20:": {"time": 1200},
    "-l h_rt=160:00:00": {"time": 576_000},
    "-l time=1::": {"time": 3600},
    "-l s_rt=3,h_rt=8": {"time": 8, "warn_signal": [10, 5]},
    "-l h_rt=5,mem=1G\n-l h_rt=9": {"time": 9, "mem": GIB},
    "-pe *mpi 8": {"cpus": 8},
    "-pe openmpi* 4-16": {"cpus": 4, "max_cpus": 16},
    "-l slots=3": {"cpus": 3},
    "-l num_proc=1 -pe mpi 8": {"cpus": 8},
    "-pe smp 2\n-l slots=3": {"cpus": 3},
    "-l h_rt=5\n-l time=60": {"time": 60},
    "-l time=60,h_rt=5\n-l time=90,s_rt=80": {"time": 90, "warn_signal": [10, 10]},
    "-l time=60\n-l h_rt=INFINITY": {"time": None},
    "-l gpu=1,cuda=2\n-l gpu=4": {"gpus": 4},
    "-l h_cpu=60 -pe smp 2": {"cpu_time": 120},
    "-l exclusive=TRUE": {"exclusive": True},
    "-q short*": {"groups": [["short"]]},
    "-q long.q": {"groups": [["IB", "short"]]},
    "-q '*.q' -l gpu=2": {"groups": [], "gpus": 2},
    "-q all.q@exec7": {"nodes": ["exec7"]},
    "-q debug": {"time": 600},
    "-l h=!exec6": {"exclude": ["exec6"]},
    "-l hostname=!*picture*": {"exclude": ["bigpicture1"]},
    "-l h=exec*&!exec7": {"nodes": ["exec6"]},
    "-l cuda=1,cuda_cores=2000,nv_mem_free=1G": {"gpus": 1, "ignored": "cuda_cores=2000; nv_mem_free=1G"},
    "-l coproc_v100=2,idl,arch=*64*": {"gpus": 2, "resources": {"matlab": 1}},
    "-soft -l nothing=1 -hard -l h_rt=1": {"ignored": "-soft -l nothing=1", "time": 1},
    "-q 's*.q'": {"QUEUE": "short"},
    "-t 1:38": {"array": "1-38", "stdout": "./h/job.sh.o7.1"},
    "-t 2-9:3 -tc 2": {"array": "2-8:3", "SGE_TASK_LAST": "9", "max_running": 2},
    "-t 5-1": {"tasks": "1-5:1"},
    "-t 1,3,5": {"tasks": "1-5:2"},
    "-m base -M a@b -R y": {"ignored": "-R y; mail on s"},
    "-N n -t 3 -o $HOME/$JOB_NAME.$JOB_ID.$TASK_ID": {"stdout": "./h/n.7.3"},
    "-cwd -o :$TASK_ID.$SGE_TASK_ID.${JOB_ID}{index}": {"stdout": "./0.$SGE_TASK_ID.${JOB_ID}{index}"},
    "-cwd -o log -e new/": {"stdout": "./log/job.sh.o7", "stderr": "./new/job.sh.e7"},
    '-cwd -o "a b" -N nf-x_(1)': {"stdout": "./a b", "name": "nf-x_(1)"},
    "-N x#y": {"name": "x"},
    "-N x  # it's a comment": {"name": "x"},
    "-V -t 1 -v P=$HOME,B=x={y}": {"clean": False, "P": "$HOME", "B": "x={y}"},
    "-p -10 -r n": {"priority": -10, "rerun": False},
    "-notify": {"stop_signal": 12, "grace": 60},
    "-N x\n-clear": {"name": "job.sh"},
}
PBS = {
    "": {"cwd": "./h", "stdout": "./job.sh.o7", "stderr": "./job.sh.e7", "clean": True},
    "-l mem=64gb": {"mem": 64 * GIB},
    "-l mem=128GB": {"mem": 128 * GIB},
    "-l nodes=exec6:ppn=2,pmem=3500mb": {"mem": 7000 * MIB, "nodes": ["exec6"], "cpus": 2},
    "-l walltime=7:00:00:00": {"time": 7 * 86_400},
    "-l select=1:ncpus=4:mem=954MB,walltime=00:30:00": {"cpus": 4, "mem": 954 * MIB, "time": 1800},
    "-l select=ncpus=2:ngpus=1:gpu_model=v100:interconnect=IB": {"gpus": 1, "groups": [["IB"], ["v100"]]},
    "-l nodes=1:ncpus=16": {"cpus": 16},
    "-l nodes=1:ppn=1:gpus=1": {"gpus": 1},
    "-l nodes=1:ppn=8:IB": {"groups": [["IB"]]},
    "-l ncpus=3,hostlist=exec7": {"cpus": 3, "nodes": ["exec7"]},
    "-Pw85\n-qnormal\n-joe\n-lstorage=a/b+c/d": {"stderr": None, "ignored": "-P w85; storage=a/b+c/d"},
    "-l wd\n-l jobfs=1GB,other=x,qos=y": {"cwd": ".", "ignored": "jobfs=1GB; other=x; qos=y"},
    '-l "nodes=1:ppn=2,walltime=10:00"': {"cpus": 2, "time": 600},
    "-t 1-25%25": {"array": "1-25", "max_running": 25, "stdout": "./job.sh.o7-1"},
    "-t 0-3 -o out -e /dev/null": {"stdout": "./out-0", "stderr": "/dev/null"},
    "-J 2-8:2 -e e.^array_index^": {"stdout": "./job.sh.o7.2", "stderr": "./e.2"},
    "-j n -d .": {"stderr": "./job.sh.e7", "cwd": "."},
    "-w /tmp -o out": {"cwd": "/tmp", "PBS_O_WORKDIR": "/tmp", "stdout": "./out"},
    "-w /tmp -o $PBS_O_WORKDIR/out": {"stdout": "/tmp/out"},
    "-l nodes=1:ppn=4,ncpus=4,cput=1:00": {"cpus": 4, "cpu_time": 60},
    "-l naccesspolicy=SINGLEJOB": {"exclusive": True},
    "-l naccesspolicy=singletask": {"exclusive": True},
    "-n -l place=pack": {"exclusive": True},
    "-j eo": {"stdout": "./job.sh.e7"},
    "-W umask=0027\n-W group_list=g": {"umask": 0o27, "ignored": "-W group_list=g"},
    "-N a+b=c -o ${PBS_JOBNAME}.$PBS_JOBID -e host:log": {
        "stdout": "./a+b=c.7.farm",
        "stderr": "./log/a+b=c.e7",
    },
    "-m abe -M a@b -A x -V -r n -n -p 5": {"clean": False, "rerun": False, "exclusive": True, "priority": 5},
    "-S /bin/zsh": {"shell": ["/bin/zsh"]},
}
SLURM = {
    "": {"cwd": ".", "stdout": "./slurm-7.out", "stderr": None, "clean": False},
    "--mem=30G": {"mem": 30 * GIB, "SLURM_MEM_PER_NODE": "30720"},
    "--mem 64GB": {"mem": 64 * GIB},
    "--mem=128000": {"mem": 128_000 * MIB},
    "--mem=1K": {"mem": MIB},
    "--mem-per-cpu=2g -n2 --cpus-per-task 2": {"mem": 8 * GIB, "cpus": 4, "SLURM_MEM_PER_CPU": "2048"},
    "--time=0-24:00:00": {"time": 86_400},
    "--time 4-00:00:00": {"time": 4 * 86_400},
    "-t 5": {"time": 300},
    "-t 5:30": {"time": 360},
    "-t 1-2": {"time": 26 * 3600},
    "-t UNLIMITED --signal B:USR2@30": {"time": None, "warn_signal": None},
    "-t 5 --signal=B:USR1": {"warn_signal": [10, 60], "warn_only": "command"},
    "--out=o --job=x -e logs/%x-%5j.%z": {"stdout": "./o", "stderr": "./logs/x-00007.%z"},
    "--nodes=1 --tasks-per-node=4": {"cpus": 4, "SLURM_NTASKS": "4"},
    "-N 1 -n 20": {"cpus": 20},
    '-a 0,4-8:2,11%2 -o x."%A"."%a".out': {"stdout": "./x.7.0.out", "max_running": 2},
    "-a 3 -o %j_%t -e %3a%%": {"stdout": "./7000000003_0", "stderr": "./003%"},
    "-o %A_%a.out -e x\\%j.err": {"stdout": "./7_4294967294.out", "stderr": "./x%j.err"},
    "-J $USER  # don't change": {"name": "$USER"},
    "-J 'a #b'": {"name": "a #b"},
    "--gres=gpu": {"gpus": 1},
    "--gres=gpu:v100:2 --cpus-per-gpu=3": {"gpus": 2, "cpus": 6, "groups": [["v100"]]},
    "--gres=gpu:v100:1,gpu:gpu6gb:2 --gpus=3": {"gpus": 3},
    "--gres=gpu:v100:1,gpu:gpu6gb:1": {"gpus": 2},
    "--gpus=2": {"gpus": 2},
    "--gpus-per-node=v100:1": {"gpus": 1, "groups": [["v100"]]},
    "--licenses=matlab --constraint=gpu6gb": {"resources": {"matlab": 1}, "groups": [["gpu6gb"]]},
    "-C (IB|short)&v100": {"groups": [["IB", "short"], ["v100"]]},
    "-p normal --qos=high --wckey=a": {"groups": [], "ignored": "--wckey a; qos=high"},
    """'--export=ALL,A="x,none,y"'""": {"clean": False, "A": "x,none,y"},
    """'--export=A="x,all,y"'""": {"clean": True, "A": "x,all,y"},
    "--export=\"A=5',B=3'\"": {"A": "5'", "B": "3'"},
    "--export=NONE": {"clean": True},
    "--export=ALL,FOO=x": {"clean": False, "FOO": "x"},
    "-D log --exclusive --no-requeue": {"stdout": "./log/slurm-7.out", "exclusive": True, "rerun": False},
    "-w exec6 -x exec[7-8] --nice": {"nodes": ["exec6"], "exclude": ["exec7", "exec8"], "priority": -100},
}
SPELLINGS = [
    (dialect, *case)
    for dialect, table in (("gridengine", GRID_ENGINE), ("pbs", PBS), ("slurm", SLURM))
    for case in table.items()
]


@pytest.mark.parametrize(("dialect", "lines", "expected"), SPELLINGS)
def test_directive_translates_with_lf_and_crlf(dialect, lines, expected):
    actual = translate_script(dialect, make_script(dialect, lines))
    assert {key: actual[key] for key in expected} == expected
    assert translate_script(dialect, "\ufeff" + make_script(dialect, lines).replace("\n", "\r\n")) == actual


@pytest.mark.parametrize(
    ("dialect", "text", "expected"),
    [
        ("gridengine", "#!/bin/sh\n#$ -S /bin/bash\n", {"shell": ["/bin/bash"]}),
        ("gridengine", "#!/bin/csh -f\n#$ -cwd\n", {"shell": ["/bin/csh", "-f"]}),
        (
            "gridengine",
            "!/bin/bash\n#$-N late\n##$ -N no\n# $ -N no\n#$\n",
            {"name": "late", "shell": ["bash"]},
        ),
        ("pbs", "#PBS -N x\n##PBS -N no\n", {"name": "x", "shell": ["bash"]}),
        ("pbs", "  #!/bin/bash\n  #PBS -N x\n\t#PBS -l walltime=9\n", {"name": "x", "time": 9}),
        ("slurm", "#!/bin/sh\n #SBATCH -c 2\n", {"cpus": 1, "ignored": "#SBATCH -c 2 (indented)"}),
        ("gridengine", "  #$ -N x\n  #$old a\n", {"name": "job.sh", "ignored": "#$ -N x (indented)"}),
        ("pbs", "  #PBS_O_WORKDIR is where we were\n  #PBS -N x\n", {"name": "x"}),
        ("pbs", "#!/usr/bin/env python3\n#PBS -N x\n", {"shell": ["/usr/bin/env", "python3"]}),
        ("slurm", "#!/bin/tcsh\n#BATCH -J no\n\n #SBATCH -J no\n#SBATCH-J x\n", {"name": "x"}),
        ("slurm", "#!/bin/bash --login\n", {"shell": ["/bin/bash", "--login"]}),
        ("slurm", "#!/usr/bin/env -i /bin/zsh\n", {"shell": ["/usr/bin/env", "-i", "/bin/zsh"]}),
        ("slurm", "#!/bin/sh\n#SBATCH -c 2\n#$ -N x\n", {"cpus": 2, "ignored": "#$ lines"}),
        ("slurm", "#!/bin/sh\nls\n#SBATCH -c 2\n", {"ignored": "#SBATCH -c 2 (after the first command)"}),
    ],
)
def test_whole_scripts(dialect, text, expected):
    actual = translate_script(dialect, text)
    assert {key: actual[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("dialect", "lines", "message"),
    [
        ("gridengine", "-p myproject.p", "-P a project"),
        ("gridengine", "-N my job", "line 2: 'job' is not an option"),
        ("gridengine", "-bogus", 'invalid option argument "-bogus"'),
        ("gridengine", "-q noq", "farm config set queues.noq"),
        ("gridengine", "-l foo=1", "farm config set requests.foo"),
        ("gridengine", "-l h_rt=1:30", "not a time value"),
        ("gridengine", "-l h_vmem=1GB", "not a memory value"),
        ("gridengine", "-l h=nowhere", "no node 'nowhere'"),
        ("gridengine", "-l h=!@IB", "ask for a group with -q"),
        ("gridengine", "-l exclusive=yes", "not true or false"),
        ("gridengine", "-l arch=sol*", "in a group"),
        ("gridengine", "-pe mpi 64", "several nodes"),
        ("gridengine", "-t 0-3", "0 is an invalid task id"),
        ("gridengine", "-t 1,2,7", "one range"),
        ("gridengine", "-tc 2", "needs -t"),
        ("gridengine", "-ar 5", "does not support -ar"),
        ("gridengine", "-N 'x", "quote is not closed"),
        ("pbs", "-l nodes=2:ppn=4", "several nodes"),
        ("pbs", "-l nodes=exec6+exec7", "several nodes"),
        ("pbs", "-l select=4:ncpus=1", "several nodes"),
        ("pbs", "-l nodes=1:fast", "unknown node feature 'fast'"),
        ("pbs", "-l walltime=9,\\", "cannot continue on the next line"),
        ("slurm", "--hold\\", "cannot continue on the next line"),
        ("slurm", "-J x \\ ", "cannot continue on the next line"),
        ("pbs", "-r N", "not y or n"),
        ("pbs", "-W block=yes", "not true or false"),
        ("pbs", "-q workq", "unknown queue"),
        ("pbs", "-W depend=before:3", "does not support depend"),
        ("pbs", "-W stagein=a@b:c", "does not support -W"),
        ("gridengine", "-w /tmp", "use -wd"),
        ("slurm", "-o {%j}.out", "stands in braces"),
        ("slurm", "-o a$%j", "follows $"),
        ("slurm", "-N 2", "several nodes"),
        ("slurm", "-n 64", "several nodes"),
        ("slurm", "-n 8 --ntasks-per-node=4", "several nodes"),
        ("slurm", "-p nop", "invalid partition specified"),
        ("slurm", "--reservation=r1", "requests.reservation"),
        ("slurm", "--mem=1.5G", "Invalid --mem specification"),
        ("slurm", "--time=1h", "Invalid --time specification"),
        ("slurm", "--mem=1G --mem-per-cpu=1G", "mutually exclusive"),
        ("slurm", "-c 0", 'Invalid numeric value "0" for --cpus-per-task'),
        ("slurm", "-a 5-1", "Invalid job array specification"),
        ("slurm", "--n=1", "ambiguous"),
        ("slurm", "hello", "'hello' is not an option"),
    ],
)
def test_unsupported_directive_is_rejected(dialect, lines, message):
    with pytest.raises(InputError, match=re.escape(message)):
        translate_script(dialect, make_script(dialect, lines))


def test_precedence(monkeypatch):
    Path("h/.sge_request").write_text("-N a -l h_rt=1,mem=1G -p -1 # mine\n-A a")
    Path(".sge_request").write_text("-N b -l h_rt=2 -p -2")
    Path("more").write_text("-pe smp 2")
    actual = translate_script("gridengine", "#$ -N c -l h_rt=3 -@ more\n", "-N", "d")
    assert [actual[key] for key in ("name", "time", "priority", "mem")] == ["d", 3, -2, 2 * GIB]
    assert translate_script("gridengine", "#$ -N c\n#X -N x\n", "-C", "#X")["name"] == "x"
    monkeypatch.setenv("SBATCH_JOB_NAME", "b")
    monkeypatch.setenv("SBATCH_TIMELIMIT", "2")
    actual = translate_script("slurm", "#SBATCH -J a -t 1\n", "-J", "c")
    assert (actual["name"], actual["time"]) == ("c", 120)


def test_sbatch_variables_set_resources_and_wait(monkeypatch):
    for name, value in {"CPUS_PER_GPU": "3", "MEM_PER_GPU": "1G", "INPUT": "job.sh", "WAIT": "1"}.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    actual = translate_script("slurm", "#SBATCH --gpus=2 --cpus-per-gpu=1\n")
    assert (actual["cpus"], actual["mem"]) == (6, 2 * GIB)
    options = slurm.translate_job(ParsedOptions(), Script(b"true"), make_fixed_site())[1]
    assert "--wait" in options and options.get("--input") == "job.sh"


def test_unset_variable_is_exported_empty_only_by_qsub(monkeypatch):
    monkeypatch.setenv("HERE", "1")
    actual = translate_script("slurm", "", "--export=NONE,HERE,ABSENT")
    assert {name: actual[name] for name in ("NONE", "HERE", "ABSENT") if name in actual} == {"HERE": "1"}
    assert translate_script("gridengine", "", "-v", "ABSENT")["ABSENT"] == ""


def test_soft_applies_only_within_its_source():
    Path("h/.sge_request").write_text("-soft -l a=1")
    Path("more").write_text("-l mem=1G -soft -l b=1")
    actual = translate_script(
        "gridengine", "#$ -@ more -l gpu=1\n#$ -soft -l c=1\n", "-q", "short", "-l", "h_rt=60"
    )
    assert [actual[key] for key in ("groups", "time", "mem", "gpus")] == [[["short"]], 60, GIB, 1]
    assert sorted(actual["ignored"].split("; ")) == [f"-soft -l {name}=1" for name in "abc"]


@pytest.mark.parametrize(
    ("directive", "argument"),
    [("ncpus=2", "nodes=1:ppn=8"), ("nodes=1:ppn=4", "select=1:ncpus=8"), ("procs=99", "ncpus=8")],
)
def test_command_line_overrides_pbs_cpu_directive(directive, argument):
    assert translate_script("pbs", f"#PBS -l {directive}\n", "-l", argument)["cpus"] == 8


@pytest.mark.parametrize("line", ["#PBS -N x", "#SBATCH -J x", "#$ -N x"])
def test_directives_in_here_document_are_not_detected(line):
    assert Script(f"#!/bin/bash\npwd\ncat >j <<EOF\n{line}\nEOF\n".encode()).detect_dialects() == []
    assert len(Script(f"#!/bin/bash\n\n  # note\n{line}\ncat <<EOF\nEOF\n".encode()).detect_dialects()) == 1


@pytest.mark.parametrize(
    ("line", "dialects"),
    [
        ("  #PBS -N x", ["pbs"]),
        ("#PBS \N{EN DASH}N x", ["pbs"]),
        ("#SBATCH\N{NO-BREAK SPACE}--hold", ["slurm"]),
        ("  #SBATCH -J x", []),
    ],
)
def test_pasted_directives_are_detected(line, dialects):
    assert Script(f"#!/bin/bash\n{line}\n".encode()).detect_dialects() == dialects


def test_module_counts_only_as_a_command():
    calls = "module load a", " ml gcc", "x && ml a", "if module -t list; then :; fi", "sh -c 'module add a'"
    non_calls = "# module load a", "pwd # the ml run", "conda activate ml", "module = 1", "python -m x --ml 3"
    assert [text for text in calls + non_calls if Script(text.encode()).calls_module()] == list(calls)


def test_day_without_month_means_next_occurrence(monkeypatch):
    class Frozen(datetime):
        @classmethod
        def now(cls):
            return cls(2030, 1, 31, 15)

    monkeypatch.setattr(submission, "datetime", Frozen)
    days = [
        f"{submission.parse_date_time(text):%m-%d}" for text in ("011200", "301200", "311200", "01011200")
    ]
    assert days == ["02-01", "03-30", "01-31", "01-01"]


def test_limits_on_cpu_time_and_files_become_ulimits():
    prologue = translate_script("gridengine", "#$ -l h_cpu=1:0:0,h_fsize=1G\n")["FARM_PROLOGUE"]
    assert "ulimit -t $((3600*FARM_CPUS))\nulimit -f $((1048576))" in prologue
    prologue = translate_script("gridengine", "#$ -l s_cpu=5,h_cpu=10\n")["FARM_PROLOGUE"]
    assert "ulimit -t $((10*FARM_CPUS))\nulimit -S -t $((5*FARM_CPUS))" in prologue


@given(st.text("{}$a.:0index ", max_size=16))
def test_placeholder_escaping_round_trips(text):
    assert "".join(split_placeholders(escape_placeholders(text), ["a"])) == text


@pytest.mark.parametrize("dialect", MODULES)
@settings(max_examples=250, phases=[Phase.generate])
@given(data=st.data())
def test_arbitrary_directives_yield_job_or_short_error(dialect, data):
    # Dependency options need a store, so the integration tests cover them.
    names = [name for name in MODULES[dialect].SYNTAX.entries if not re.match("-hold_j|--dep|-d$", name)]
    known = [word for name, lines, _ in SPELLINGS if name == dialect for word in lines.split()]
    atoms = st.sampled_from(sorted({atom for word in known for atom in re.split("([=,:])", word)} - {"-d"}))
    noise = st.text("019-:,=%@[]{}()|&!*$\\'\"#. /²\0\r\udcff", max_size=4) | st.just("9" * 5000)
    value = st.lists(atoms | noise, max_size=5).map("".join) | st.sampled_from(known).filter("-d".__ne__)
    lines = data.draw(
        st.lists(st.tuples(st.sampled_from(names), value).map(" ".join), min_size=1, max_size=2)
    )
    script = Script(make_script(dialect, "\n".join(lines)).encode(errors="surrogateescape"), "job.sh")
    try:
        spec, _ = MODULES[dialect].translate_job(ParsedOptions(), script, make_fixed_site())
    except InputError as error:
        assert_is_short(error)
    else:
        assert (
            spec.steps[0].launch.compile_invocation(1)(*spec.steps[0].sweep.get_point(0)).argv[-1] == "job.sh"
        )


@pytest.mark.parametrize("dialect", MODULES)
def test_error_message_truncates_huge_value(dialect):
    names = {entry.name for entry in MODULES[dialect].SYNTAX.entries.values() if entry.arity}
    for name in sorted(name for name in names if not re.match("-hold_j|--dep", name)):
        for value in ("9" * 5000, "x" * 5000, "x " + "9" * 5000, "nodes=" + "9" * 5000, "a,b" * 2000):
            try:
                translate_script(dialect, make_script(dialect, f"{name} {value}"))
            except InputError as error:
                assert_is_short(error)


@pytest.mark.parametrize("dialect", MODULES)
@given(content=st.binary(max_size=60))
def test_arbitrary_bytes_yield_job_or_input_error(dialect, content):
    script = Script(PREFIXES[dialect].encode() + content)
    with suppress(InputError):
        assert (
            MODULES[dialect]
            .translate_job(ParsedOptions(), script, make_fixed_site())[0]
            .steps[0]
            .launch.script
            == script.content
        )


def test_the_manual_lists_every_option():
    listed = set(re.findall(r"(?<![\w-])--?[\w@-]+", (ROOT / "docs/migrating.md").read_text()))
    root = Path(farm.dialects.__file__).parent
    modules = [
        import_module(f"farm.dialects.{path.parent.name}.{path.stem}") for path in root.glob("*/[a-z]*.py")
    ]
    tables = [value for module in modules for value in vars(module).values() if isinstance(value, Syntax)]
    assert len(tables) > 10
    assert {entry.name for table in tables for entry in table.entries.values()} - listed == set()
