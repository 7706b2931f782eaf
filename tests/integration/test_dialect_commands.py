"""Messages, columns and exit codes of the dialect commands, with a real store and simulated nodes."""

import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from farm.store.connection import StoreConnection


def get_states(client, job):
    return [task.state for task in client.job(job).tasks()]


def test_grid_engine_lists_and_deletes(call, client, simulate):
    node, user = simulate("n1", 2), client.owner
    assert call("qstat") == ""
    assert call("qsub", "-N", "a long name", "a.sh") == 'Your job 1 ("a long name") has been submitted\n'
    running = [node.claim()]
    assert call("qsub", "-t", "1-10", "a.sh") == 'Your job-array 2.1-10:1 ("a.sh") has been submitted\n'
    assert call("qsub", "-terse", "-h", "-t", "1-10:4", "a.sh") == "3.1-10:4\n"
    running.append(node.claim())
    assert call("qdel", "2.9") == f"{user} has deleted job-array task 2.9\n"
    assert call("qdel", "2", "-t", "2-3") == f"{user} has deleted job-array tasks 2,3 of job 2\n"
    assert call("qhold", "2.4") == "modified hold of job-array task 2.4\n"
    header, rule, *lines = call("qstat").splitlines()
    assert header.startswith("job-ID  prior   name       user         state submit/") and set(rule) == {"-"}
    assert [(row[0], row[2], row[4], *row[7:]) for row in map(str.split, lines)] == [
        ("1", "a_long_nam", "r", "all.q@n1", "1"),
        ("2", "a.sh", "r", "all.q@n1", "1", "1"),
        ("2", "a.sh", "qw", "1", "5-8:1,10"),
        ("2", "a.sh", "hqw", "1", "4"),
        ("3", "a.sh", "hqw", "1", "1-9:4"),
    ]
    assert lines[0].index("all.q") == header.index("queue")
    assert len(call("qstat", "-s", "p", "-g", "d").splitlines()) == 2 + 9
    assert re.search(r"all.q@n1 +BIP +0/2/2.*PENDING JOBS", call("qstat", "-f"), re.DOTALL)
    tree = ElementTree.fromstring(call("qstat", "-xml", "-u", "*"))
    assert [each.text for each in tree.findall("queue_info/job_list/JB_name")] == ["a long name", "a.sh"]
    assert "job-array tasks:            1-10:4\n" in call("qstat", "-j", 3)
    assert call("qstat", "-j", 99, code=1) == "Following jobs do not exist: \n99\n"
    assert ElementTree.fromstring(call("qstat", "-xml", "-j", 1)).findtext(".//JB_job_name") == "a long name"
    assert "<ST_name>99<" in call("qstat", "-xml", "-j", 99)
    assert call("qhost").splitlines()[3].split()[::2][:2] == ["n1", "2"]
    assert call("qconf", "-sql") == "all.q\n"
    assert call("qdel", "99,3", code=1) == f'denied: job "99" does not exist\n{user} has deleted job 3\n'
    assert call("qdel", "2.0", code=1) == 'job "2" task "0" does not exist\n'
    assert call("qdel", "zz*", code=1) == f"The job zz* of user(s) {user} does not exist\n"
    running[0].commit("exit")
    record = dict(line.split(None, 1) for line in call("qacct", "-j", 1).splitlines()[1:])
    assert [record[key] for key in ("hostname", "exit_status", "maxvmem")] == ["n1", "1", "unknown"]
    assert call("qacct", "-j", 3, code=1) == "error: job id 3 not found\n"
    assert "Following jobs" in call("qstat", "-j", 1, code=1)


def test_qalter_changes_scheduling_or_reports_error(call, client, simulate):
    simulate("n1", groups=["fast"])
    call("qsub", "-q", "fast.q", "-h", "-pe", "smp", 2, "-t", "1-3", "a.sh")
    assert "modified hard resource list of job 1" in call(
        "qalter", "-l", "h_vmem=1G", "-tc", 2, "-q", "all.q", 1
    )
    call("qalter", "-h", "U", "-p", "-5", 1)
    scheduling = client.job(1).steps()[0].terms
    assert (scheduling.mem, scheduling.max_running, scheduling.priority, scheduling.groups) == (
        2**31,
        2,
        -5,
        (("all",),),
    )
    assert get_states(client, 1) == ["queued"] * 3
    assert "submit the job again" in call("qalter", "-N", "x", 1, code=1)
    assert call("qrls", 99, code=3) == 'denied: job "99" does not exist\n'


def test_holds_are_released_however_the_predecessor_ends(call, client, simulate):
    node = simulate("n1", 1)
    call("qsub", "-N", "up", "-t", "1-4", "a.sh")
    call("qsub", "-hold_jid_ad", "u*", "-t", "1-4:2", "a.sh")
    call("qsub", "-hold_jid", "1,gone", "-hold_jid", 99, "a.sh")
    for _ in range(2):
        node.claim().commit("exit")
    assert (get_states(client, 2), get_states(client, 3)) == (["queued", "waiting"], ["waiting"])
    call("qdel", "up")
    assert get_states(client, 2) + get_states(client, 3) == ["queued"] * 3
    assert "-hold_jid gone" in client.job(3).status().labels["ignored"]
    assert "same range" in call("qsub", "-hold_jid_ad", 2, "-t", "1-3:2", "a.sh", code=1)
    assert "with an array job" in call("qsub", "-hold_jid_ad", 2, "a.sh", code=1)


@pytest.mark.parametrize("value", ["1, 2", "1 2", "1\n2\n", "1.farm,2 ", "a, b c"])
def test_hold_jid_list_may_contain_whitespace(call, client, value):
    for name in ("a", "b c"):
        call("qsub", "-N", name, "a.sh")
    call("qsub", "-hold_jid", value, "a.sh")
    assert "jid_predecessor_list:       1,2\n" in call("qstat", "-j", 3)


def test_qsub_errors_use_grid_engine_exit_codes(call, client, simulate):
    simulate("n1")
    assert call("qsub", "-q", "noq", "a.sh", code=1).startswith('Unable to run job: unknown queue "noq"')
    assert call("qsub", "-cwd", "-bogus", "a.sh", code=2).startswith('qsub: invalid option argument "-bogus"')
    assert "error opening x.sh" in call("qsub", "x.sh", code=14)
    assert '"-j maybe"' in call("qsub", "-j", "maybe", "a.sh", code=7)
    assert "no suitable queues" in call("qsub", "-w", "e", "-pe", "smp", 9, "a.sh", code=1)
    assert "-js 5" in call("qsub", "-verify", "-js", "5", "a.sh")
    assert call("qstat", "-help").startswith("SGE 8.1.9")
    assert client.select().job_ids == []


def test_qsub_detects_dialect(call, client, monkeypatch):
    Path("p.sge").write_text("#PBS -N x\n")
    Path("g.pbs").write_text("#$ -N x\n")

    def submit_and_get_dialect(*args):
        call("qsub", *args)
        return client.job("last").status().labels["dialect"]

    for setting in ("pbs", "gridengine"):
        client.set_config("qsub", setting)
        assert submit_and_get_dialect("-N", "x", "a.sh") == setting
        for args in ("p.sge", "-j oe a.sh", "-l walltime=5 a.sh", "-J 1-2 a.sh", "-Nx a.sh", "-- /bin/true"):
            assert submit_and_get_dialect(*args.split()) == "pbs"
        for args in ("g.pbs", "-cwd a.sh", "-j y a.sh", "-l h_rt=5 a.sh", "-b y true"):
            assert submit_and_get_dialect(*args.split()) == "gridengine"
        assert (submit_and_get_dialect("-w", ".", "a.sh"), submit_and_get_dialect("-R", "oe", "a.sh")) == (
            "pbs",
            "pbs",
        )
        assert (submit_and_get_dialect("-w", "n", "a.sh"), submit_and_get_dialect("-R", "y", "a.sh")) == (
            "gridengine",
            "gridengine",
        )
    assert "-cwd is Grid Engine's" in call("qsub", "-cwd", "p.sge", code=1)
    monkeypatch.setenv("FARM_QSUB", "pbs")
    assert call("qstat").startswith("Job ID")


def test_pbs_lists_and_deletes(call, client, simulate):
    node = simulate("n1", 1)
    assert call("qsub", "-l", "nodes=n1:ppn=1", "a.sh") == "1.farm\n"
    assert call("qsub", "-t", "0-2", "-W", "depend=afterok:1.farm", "a.sh") == "2[].farm\n"
    assert "no job 9" in call("qsub", "-W", "depend=afterok:9", "a.sh", code=1)
    runner = node.claim()
    *table, error = call("qstat", "1.farm", "9.farm", "2[]", code=153).splitlines()
    assert [(row[0], row[4]) for row in map(str.split, table[2:])] == [("1.farm", "R"), ("2[].farm", "H")]
    assert error == "qstat: Unknown Job Id 9.farm"
    runner.commit("succeeded")
    assert re.search(r"^Job Id: 1.farm$.*job_state = C.*exit_status = 0", call("qstat", "-f", 1), re.S | re.M)
    assert call("qdel", "2[1].farm") == ""
    assert re.findall("Job Id: (.*)", call("qstat", "-f", "-1", "-t", "all")) == ["2[0].farm", "2[2].farm"]
    assert "2[].farm" in call("qstat", "-a") and "Server: farm" in call("qstat", "-B", "-f")
    assert call("qdel", 2) == ""
    assert get_states(client, 2) == ["cancelled"] * 3


def test_slurm_lists_and_cancels(call, client, simulate):
    node, user = simulate("n1", 2, groups=["fast"]), client.owner
    assert call("sbatch", "-J", "a_very_long_name", "-t", 10, "--mem=1G", "a.sh") == "Submitted batch job 1\n"
    running = [node.claim()]
    assert call("sbatch", "--parsable", "-p", "fast", "-a", "1-5%1", "--wrap", "true") == "2\n"
    running.append(node.claim())
    assert re.sub(r"0:\d\d", "0:00", call("squeue")).splitlines() == [
        "             JOBID PARTITION     NAME     USER ST       TIME  NODES NODELIST(REASON)",
        f"         2_[2-5%1]      fast     wrap {user:>8.8} PD       0:00      1 (JobArrayTaskLimit)",
        f"                 1       all a_very_l {user:>8.8}  R       0:00      1 n1",
        f"               2_1      fast     wrap {user:>8.8}  R       0:00      1 n1",
    ]
    assert call("squeue", "--noheader", "-o", "%i %t %l %m", "--job", 1) == "1 R 10:00 1G\n"
    assert call("squeue", "-h", "-O", "JobID:12,State", "-j", "2_1").split() == ["2000000001", "RUNNING"]
    assert call("squeue", "-j", 99, code=1) == "slurm_load_jobs error: Invalid job id specified\n"
    assert "JobState=RUNNING Reason=None" in call("scontrol", "show", "job", 1)
    assert call("scontrol", "show", "hostnames", "n[01-02],x") == "n01\nn02\nx\n"
    assert call("sinfo").splitlines()[1].split() == ["all*", "up", "infinite", "1", "alloc", "n1"]
    assert call("sinfo", "-h", "-o", "%P") == "all*\nfast\n"
    assert "CPUAlloc=2" in call("scontrol", "show", "node", "n1")
    call("scontrol", "update", "JobId=2", "ArrayTaskThrottle=2")
    assert call("scancel", "2_[4-5]", 99, "--clusters=all") == ""
    assert call("squeue", "-ho%i", "-tPD") == "2_[2-3%2]\n"
    call("scancel", "-t", "PENDING", "-n", "wrap")
    running[0].commit("timeout")
    assert call("scancel", 1) == ""
    assert call("sacct", "-o", "JobID,State,NodeList", "--parsable2", "-j", 1, "-j", 2).splitlines() == [
        "JobID|State|NodeList",
        *("1|TIMEOUT|n1", "1.batch|TIMEOUT|n1", "2_1|RUNNING|n1", "2_1.batch|RUNNING|n1"),
        "2_[2-5]|CANCELLED|None assigned",
    ]
    assert call("sacct", "-X").splitlines()[2].startswith("1            a_very_lo+        all ")
    by_name = "-XPn --format=JobIdRaw,State -S 2020-01-01T00:00 --endtime now --name a_very_long_name"
    assert call("sacct", *by_name.split()) == "1|TIMEOUT\n"
    assert call("squeue", "-h", "-t", "all", "-n", "a_very_long_name", "--format=%i|%T") == "1|TIMEOUT\n"
    assert "Unknown arguments" in call("sacct", "-nu", user, "-o", "Account%256", "|", "tail", code=1)
    assert "unrecognized option '--bogus'" in call("sbatch", "--bogus", "a.sh", code=255)
    assert "No job identification" in call("scancel", code=1)


def test_slurm_dependencies(call, client, simulate):
    node = simulate("n1", 1)
    call("sbatch", "-a", "1-2", "a.sh")
    for dependency in ("afterok:1", "afternotok:1", "1", "afterok:1_2", "singleton"):
        call("sbatch", "-d", dependency, "a.sh")
    call("sbatch", "-a", "1-2", "-d", "aftercorr:1", "a.sh")
    assert call("squeue", "-h", "-j", 2, "-o", "%r %E") == "Dependency afterok:1(unfulfilled)\n"
    node.run_all(lambda claim, ordinal: "exit" if (claim.job, ordinal) == (1, 0) else "succeeded")
    assert [task.state for task in client.select("2-7").tasks()] == [
        "skipped",
        *["succeeded"] * 4,
        "skipped",
        "succeeded",
    ]
    for dependency in ("afterok:99", "afterok:name", "afterok:1?afterok:2", "after:1+5"):
        assert "Job dependency problem" in call("sbatch", "-d", dependency, "a.sh", code=1)


def test_listing_filters_are_parsed_strictly(call, client, simulate):
    call("sbatch", "--wrap", "true")
    simulate("n1").claim().commit("exit")
    call("sbatch", "--hold", "--wrap", "true")
    failed = ("sacct", "-XnP", "-o", "jobid", "-s", "F,DL,BOOT_FAIL")
    for window in (("-S", "midnight", "-E", "now"), ("-S", "00:00", "-E", "now"), ("-j", 1)):
        assert call(*failed, *window) == "1\n"
    assert call(*failed, "-j", 1, "-u", "another") == ""
    assert "Invalid format specification: %-" in call("squeue", "-o", "%-9i", code=1)
    assert "use -s p" in call("qstat", "-s", "qw", code=2)
    assert "Invalid job id JobName=2" in call("scontrol", "release", "JobName=2", code=1)
    assert "job id 2_7:" in call("scancel", "-v", "2_7")
    assert get_states(client, 2) == ["held"]


def test_qalter_fails_for_running_pbs_job(call, simulate):
    call("qsub", "-l", "walltime=60", "a.sh")
    call("qalter", "-l", "walltime=90", "1.farm")
    simulate("n1").claim()
    assert "cannot be modified" in call("qalter", "-l", "mem=1gb", "1.farm", code=1)


def test_a_huge_array_is_one_row(call, simulate, monkeypatch):
    call("sbatch", "-a", "1-50000000", "a.sh")
    assert call("squeue", "-ho", "%i") == "1_[1-50000000]\n"
    assert call("qstat").split()[-1] == "1-50000000:1"
    node, calls, read = simulate("n1", 1), [], StoreConnection.call_script_with_blobs
    node.claim().commit("succeeded")
    call("qhold", 1)
    assert call("qstat").split()[-1] == "2-50000000:1"
    call("qrls", 1)
    runner = node.claim()
    monkeypatch.setattr(
        StoreConnection, "call_script_with_blobs", lambda *args: calls.append(args[1]) or read(*args)
    )
    assert call("squeue", "-ho", "%i") == "1_[3-50000000]\n1_2\n"
    assert call("qstat", "1[]").split()[-2] == "R"
    runner.commit("succeeded")
    call("qdel", 1)
    assert call("sacct", "-XnPo", "jobid").split() == ["1_1", "1_2", "1_[3-50000000]"]
    assert 0 < sum(name.startswith("read_task") for name in calls) < 20


def test_an_unreachable_farm_is_an_error(call, monkeypatch, tmp_path):
    monkeypatch.setenv("FARM_URL", f"unix://{tmp_path}/none")
    for line in ("qstat", "qstat -j 1", "qstat 1", "qsub a.sh", "qdel 1", "qacct -j 1", "qhost"):
        assert "qmaster" in call(*line.split(), code=3)
    for line in ("squeue", "sacct", "sinfo", "scancel 1", "sbatch a.sh", "scontrol show job 1"):
        assert "Unable to contact slurm controller" in call(*line.split(), code=3)
