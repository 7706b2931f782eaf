"""Dialect commands change only what they select, even while tasks change state."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farm import Selection
from farm.dialects import commands, rows
from farm.model.config import Config
from tests.support.waiting import wait_until

GIB = 2**30


def get_state_initials(client, job):
    return "".join(task.state[0] for task in client.job(job).tasks())


def get_scheduling(client, job=1):
    return client.job(job).steps()[0].terms


@pytest.mark.parametrize("job", ["1", "1[]", "1.farm", "arr", "a*"])
def test_task_range_applies_to_every_job_identifier(call, client, job):
    call("qsub", "-N", "arr", "-t", "1-5", "a.sh")
    call("qhold", job, "-t", 5)
    call("qdel", "-t", "2-3", job)
    call("qdel", "-t", 9, job, code=1)
    assert "give one -t" in call("qdel", job, "-t", 1, job, "-t", 4, code=2)
    assert get_state_initials(client, 1) == "qccqh"


def test_an_unset_variable_cancels_nothing(call, client):
    call("sbatch", "a.sh")
    for flag in ("-n", "-p", "-A", "-t", "-w", "-u", "--me"):
        for blank in ("", " ", ","):
            assert "is empty" in call("scancel", "--me", flag, blank, code=1)
    for args in (["-u", client.owner, ""], ["-t", "", 1], ["-u", "", "*"]):
        assert "is empty" in call("qdel", *args, code=2)
    assert get_state_initials(client, 1) == "q"


@pytest.mark.parametrize("ids", [[], [1, 2]])
def test_scancel_does_not_split_name_at_commas(call, client, ids):
    for name in ("lr=1,bs=2", "lr=1"):
        call("sbatch", "-J", name, "a.sh")
    call("scancel", "-n", "lr=1,bs=2", *ids)
    assert get_state_initials(client, 1) + get_state_initials(client, 2) == "cq"


def test_truncated_name_still_matches_job(call, client):
    name = "n" * 300
    call("qsub", "-N", name, "a.sh")
    call("qsub", "-hold_jid", name, "a.sh")
    call("sbatch", "-J", "s" + name, "a.sh")
    call("scancel", "-n", "s" + name)
    assert get_state_initials(client, 2) + get_state_initials(client, 3) == "wc"


def test_name_starting_with_digit_is_not_an_id(call, client):
    call("qsub", "a.sh")
    call("qsub", "-N", "01.align.sh", "a.sh")
    call("qdel", "01.align.sh")
    call("qdel", "01.align.sh", code=1)
    assert get_state_initials(client, 1) + get_state_initials(client, 2) == "qc"


def test_placement_change_keeps_other_constraints(call, client, simulate):
    simulate("n1", groups=["fast", "ib", "a", "b"])
    client.set_config("requests.model", "group")
    call("qsub", "-q", "fast@n1", "-l", "model=a", "a.sh")
    call("qalter", "-l", "ib=true,model=b", 1)
    assert (get_scheduling(client).groups, get_scheduling(client).nodes) == (
        (("b",), ("fast",), ("ib",)),
        ("n1",),
    )
    call("qalter", "-q", "all.q", 1)
    assert (get_scheduling(client).groups, get_scheduling(client).nodes) == ((("b",), ("ib",)), ())
    call("sbatch", "-p", "a,fast", "-C", "ib", "a.sh")
    assert call("squeue", "-ho%i", "-p", "fast") == "2\n"
    call("scontrol", "update", "JobId=2", "Partition=b")
    assert get_scheduling(client, 2).groups == (("b",), ("ib",))
    call("scancel", "-p", "a")
    assert call("squeue", "-ho%P", "-j", 2) == "b\n"
    client.select(2).alter(group="fast")
    call("scancel", "-p", "fast")
    assert get_state_initials(client, 1) + get_state_initials(client, 2) == "qc"


def test_resource_change_is_computed_per_step(call, client):
    client.submit_steps({"a": {"shell": "x"}, "b": {"shell": "x", "cpus": 8}})
    call("qalter", "-p", 5, "-l", "h_vmem=1G", 1)
    actual = [(step.terms.cpus, step.terms.mem, step.terms.priority) for step in client.job(1).steps()]
    assert actual == [(1, GIB, 5), (8, 8 * GIB, 5)]
    call("qsub", "-pe", "smp", 2, "-l", "h_vmem=1G,h_rt=9", "-t", "1-2", "-tc", 1, "a.sh")
    call("qalter", "-pe", "smp", 8, 2)
    assert get_scheduling(client, 2).mem == 8 * GIB
    client.select(2).alter(mem="3G")
    call("qalter", "-pe", "smp", 4, 2)
    assert get_scheduling(client, 2).mem == 3 * GIB
    call("qalter", "-l", "h_vmem=INFINITY", 2)
    assert get_scheduling(client, 2).mem == 0
    for line in (
        "qalter -tc 0 2",
        "qalter -l h_rt=INFINITY 2",
        "scontrol update JobId=2 TimeLimit=UNLIMITED",
    ):
        assert "not removed" in call(*line.split(), code=1)
    call("scontrol", "update", "JobId=1", "TimeLimit=UNLIMITED", "ArrayTaskThrottle=0")


def test_queues_that_are_templates(call, client, simulate):
    simulate("n1", groups=["a", "b"])
    simulate("n2", groups=["a"])
    rules = {"limit": {"time": "10m"}, "require": {"exclude": ["n2"]}}
    client.apply_config(Config.from_document({"templates": {"a": rules}}))
    assert "cannot be one of several" in call("sbatch", "-p", "a,b", "-t", 600, "a.sh", code=1)
    assert call("sinfo", "-ho%N", "-p", "a") == "n1\n"
    assert "MaxTime=00:10:00\n   Nodes=n1\n" in call("scontrol", "show", "partition", "a")
    assert call("qstat", "-g", "c").splitlines()[3].split()[::5] == ["a", "2"]
    call("sbatch", "-p", "a", "a.sh")
    assert "template" in call("scontrol", "update", "JobId=1", "Partition=b", code=1)


def test_rows_agree_with_tasks_across_pages(call, client, simulate):
    call("qsub", "-t", "3-4000:2", "a.sh")
    simulate("n1", 1).claim().commit("exit")
    call("qhold", "1.400-1100")
    call("qdel", "1.3000-3002")
    for selector in ("1", "1.1-700,1490-3600", "1.2001-2999"):
        selection = client.select(selector)
        actual = [
            (task_row.indices[0][0], task_row.state)
            for row in rows.list_rows(selection, rows.ALL)
            for task_row in row.split_by_task()
        ]
        assert sorted(actual) == [(task.index, task.state) for task in selection.tasks()]


def test_requeue_does_not_kill_retried_task(call, client, simulate, monkeypatch):
    node, retry, started = simulate("n1", 1), Selection.retry, []
    call("sbatch", "a.sh")
    node.claim().commit("succeeded")
    monkeypatch.setattr(Selection, "retry", lambda self: (retry(self), started.append(node.claim())))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    call("scontrol", "requeue", 1)
    started[0].commit("succeeded")
    assert get_state_initials(client, 1) == "s"
    call("scontrol", "requeuehold", 1)
    assert get_state_initials(client, 1) == "h"
    call("scontrol", "release", 1)
    assert get_state_initials(client, 1) == "q"
    call("scontrol", "hold", 1)
    assert get_state_initials(client, 1) == "h"


def test_recent_jobs_are_found_regardless_of_event_history(call, client, server):
    for name in "abc":
        call("sbatch", "-J", name, "a.sh")
    call("scancel", 1, 2)
    now = datetime.now(UTC)
    assert client.find_jobs(since=now + timedelta(hours=1)).job_ids == [3]
    assert client.find_jobs(since=now - timedelta(hours=1)).job_ids == [1, 2, 3]
    assert call("sacct", "-nPo", "jobid", "--name", "b,c") == "2\n3\n"


def test_cluster_queries_of_client_programs(call, client, simulate):
    simulate("n1")
    assert "ClusterName             = farm" in call("scontrol", "show", "config")
    assert call("sacctmgr", "-n", "show", "user") == ""
    assert "a.sh" in call("sbatch", "--test-only", "a.sh") and client.select().job_ids == []
    assert call("sacct", "-Po", "ALL").startswith("JobID|JobIDRaw|JobName|")


EXIT_CODES = {
    "qsub": {0, 1, 2, 7, 14},
    "qstat": {0, 1, 2, 153, 170},
    "sbatch": {0, 1, 255},
    **{name: {0, 1, 2, 3} for name in ("qhold", "qrls")},
    **{
        name: {0, 1, 2}
        for name in ("qdel", "qalter", "qmod", "qacct", "qhost", "qconf", "qselect", "pbsnodes")
    },
    **{name: {0, 1} for name in ("squeue", "sacct", "scancel", "scontrol", "sinfo", "sacctmgr", "sshare")},
}
MODIFYING_COMMANDS = {"qdel", "qhold", "qrls", "qalter", "qmod", "scancel", "scontrol"}


def test_arbitrary_arguments_have_only_the_reported_effect(call, client, capfd, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert EXIT_CODES.keys() == commands.COMMANDS.keys() - {"srun"}
    flags = "-t -u -l -q -p -j -o -n -s -w -d -pe -tc -cj -rj -f -S -hold_jid -hold_jid_ad"
    # N is replaced with the id of a new held array.
    values = "N N.2 N[2] N[] N_2 0 N.0 N.9-2 N.- N[,] 2-3 * [ , %i%9 h_rt=1 mem=x afterok:N afterok: 1:0"
    values += " update show job hold JobId=N Nice=x numcpus=0 Partition= ²"
    arguments = st.lists(st.sampled_from([*flags.split(), *values.split(), "", "9" * 30]), max_size=4)

    def read_state(job):
        return get_state_initials(client, job), get_scheduling(client, job)

    @settings(max_examples=300)
    @given(st.sampled_from(sorted(EXIT_CODES)), arguments)
    def check(name, arguments):
        target, other = (client.submit(["x"], array="1-3", hold=True).id for _ in range(2))
        initial_state = read_state(target)
        is_submission = name in ("qsub", "sbatch")
        args = [re.sub(r"N\b|N(?=_)", str(target), argument) for argument in arguments]
        try:
            exit_code = commands.run_command(name, [*args, *["a.sh"] * 2 * is_submission])
            stdout, stderr = capfd.readouterr()
            assert exit_code in EXIT_CODES[name]
            # A failure has a diagnostic. Grid Engine prints those for missing jobs on stdout.
            if exit_code:
                assert stderr or re.search("does not exist|There is no job|not in error state", stdout)
            # A job is created exactly when a submission succeeds, and its id is printed.
            new_jobs = [job for job in client.select(live=True).job_ids if job > other]
            if is_submission and not exit_code and "verification:" not in stdout:
                assert len(new_jobs) == 1 and re.search(rf"\b{new_jobs[0]}\b", stdout)
            else:
                assert new_jobs == []
            # Listings, submissions and rejected command lines change no existing job.
            if name not in MODIFYING_COMMANDS or "--help" in stderr:
                assert read_state(target) == initial_state
            # Only a wildcard reaches a job whose id is not among the arguments.
            if "*" not in args:
                assert read_state(other) == initial_state
        finally:
            client.select(live=True).cancel()

    check()


def test_exit_code_99_requeues_after_delay(call, client, simulate):
    node = simulate(slots=1)
    call("qsub", "-t", "1-4", "a.sh")
    call("qsub", "-t", "1-4", "-hold_jid_ad", 1, "a.sh")
    assert node.run_all(lambda claim, ordinal: "deferred" if ordinal < 3 else "succeeded") == [
        *((1, ordinal) for ordinal in range(4)),
        (2, 3),
    ]
    assert " qw " in call("qstat") and "exit code 99" in call("qstat", "-j", 1)
    call("qhold", "1.2")
    call("qdel", "1.3")
    wait_until(lambda: node.send_heartbeat() and get_state_initials(client, 1) == "qhcs")
    assert [attempt.state for attempt in next(iter(client.job(1).tasks())).attempts] == ["requeued"]
    call("qrls", "1.2")
    wait_until(lambda: node.send_heartbeat() and get_state_initials(client, 1) == "qqcs")
    node.run_all()
    assert (get_state_initials(client, 1), get_state_initials(client, 2)) == ("sscs", "ssss")


def test_other_reruns_start_at_once(call, client, simulate):
    call("qsub", "a.sh")
    outcomes = iter(["requeued", "lost"] * 3 + ["succeeded"])
    assert len(simulate().run_all(lambda claim, ordinal: next(outcomes))) == 7


@pytest.mark.parametrize("name", ["sbatch", "srun", "sinfo", "squeue", "sacct", "scancel", "scontrol"])
def test_slurm_commands_print_version(call, name):
    assert call(name, "--version") == call(name, "-V") == "slurm 22.05.8\n"
