"""The listings that client programs parse, and the checks that run before a submission."""

import json
from pathlib import Path

import pytest

from farm.dialects.slurm.fields import STATES
from farm.model.config import Config


def get_job_states(client):
    return [job.state for job in client.select().jobs()]


def test_squeue_accepts_every_state_and_field_and_sorts(call, simulate):
    node = simulate("n1", 2)
    call("sbatch", "-J", "b", "-c", 2, "--mem-per-cpu=1G", "-t", 600, "a.sh")
    node.claim()
    call("sbatch", "-J", "a", "--mem=500M", "-t", 59, "--qos=normal", "a.sh")
    assert len(STATES) == 24
    assert call("squeue", "-ho%i", "--states=R,S,CG,RS,SI,SO,ST") == "1\n"
    assert call("squeue", "-ho%i", "--states", ",".join(STATES.values())) == "2\n1\n"
    assert call("squeue", "-ho%m", "--sort=i") == "1G\n500M\n"
    for key, expected in {"j": "21", "-j": "12", "l": "21", "-m": "12", "P,-t": "12"}.items():
        assert "".join(call("squeue", "-ho%i", "-S", key).split()) == expected
    header, *lines = call("squeue", "-o", "%all").splitlines()
    assert [line.count("|") for line in lines] == [header.count("|")] * 2 and header.count("|") == 51
    assert call("squeue", "-hO", "JobID:|,StdOut:", "-j", 1) == f"1|{Path.cwd()}/slurm-1.out\n"
    assert call("squeue", "--start", "-h").split()[0] == "2" and call("squeue", "-hq", "high") == ""


def test_sacct_applies_the_time_window_and_units(call, simulate):
    node = simulate("n1", 1)
    call("sbatch", "--mem=1536M", "a.sh")
    node.claim().commit("exit")
    call("sbatch", "a.sh")
    node.claim()

    def list_ids(*options):
        return call("sacct", "-XnPo", "jobid", *options).split()

    assert list_ids("-j", 1, "-S", "now+1hour", "-E", "now+2hour") == []
    assert list_ids("-j", 1, "-S", "01/02/20-10:00") == list_ids("-j", 1, "-S", "12:00AM") == ["1"]
    assert list_ids("-E", "010220") == list_ids("-s", "F") == list_ids("-s", "F", "-S", "now-1hour") == []
    assert list_ids("-s", "R") == ["2"]
    assert list_ids("-s", "R", "-S", "now-1hour", "-E", "now") == ["1", "2"]
    for unit, expected in {"G": "1.50G", "M": "1536M", "K": "1572864K"}.items():
        assert call("sacct", "-XnPo", "reqmem", "-j", 1, f"--units={unit}") == f"{expected}\n"
    assert call("sacct", "-XnPo", "ALL", "-j", 1).count("|") + 1 == len(call("sacct", "-e").split()) > 100


def test_sinfo_fields_filters_and_order(call, simulate):
    simulate("n10", 2, gpus=["0"])
    simulate("n9", 4)
    assert call("sinfo", "-aho", "%P %G %l %p %c %m", "-S", "-c").splitlines() == [
        "all* (null) infinite 1 4 16384",
        "all* gpu:1 infinite 1 2 16384",
    ]
    assert call("sinfo", "-NhO", "NodeList:|,CPUs:", "-S", "N") == "n9|4\nn10|2\n"
    assert call("sinfo", "-hR") == call("sinfo", "-hd") == ""
    assert "S:C:T" in call("sinfo", "-Nl") and len(call("sinfo", "-o", "%all").splitlines()) == 3


def test_pbs_listings_of_client_programs(call, client, simulate):
    node, user = simulate("n1", 2), client.owner
    call("qsub", "-N", "x", "-l", "select=1:ncpus=2", "a.sh")
    runner = node.claim()
    call("qsub", "-J", "1-2", "a.sh")
    assert call("qselect", "-u", user, "-s", "EHRT") == call("qselect", "-N", "x") == "1.farm\n"
    assert call("qselect", "-s", "QW") == "2[1].farm\n2[2].farm\n" and call("qselect", "-J") == "2[].farm\n"
    assert call("qstat", 1).splitlines()[2].split()[3:5] == ["0", "R"]
    assert "n1\n     state = job-exclusive\n     np = 2\n" in call("pbsnodes", "-a")
    assert json.loads(call("pbsnodes", "-aF", "json"))["nodes"]["n1"]["resources_available"]["ncpus"] == 2
    assert call("pbsnodes", "-l") == "" and call("pbsnodes", "-l", "up").split() == ["n1", "job-exclusive"]
    assert "pbs_version" in call("pbsnodes", "--version") and "Unknown node" in call("pbsnodes", "x", code=1)
    runner.commit("succeeded")
    node.claim()
    jobs = json.loads(call("qstat", "-x", "-f", "-F", "json", "1.farm", "2[].farm"))["Jobs"]
    assert {name: job["job_state"] for name, job in jobs.items()} == {"1.farm": "F", "2[].farm": "B"}
    assert (jobs["1.farm"]["Exit_status"], jobs["1.farm"]["Resource_List"]["ncpus"]) == (0, 2)
    assert "job_state = C" in call("qstat", "-f", 1) and call("qselect", "-xs", "F") == "1.farm\n"
    assert "|job_state=F|" in call("qstat", "-xfF", "dsv", 1)
    assert call("qdel", call("qsub", "-l", "ncpus=1", "a.sh")) == ""
    assert client.job(3).status().state == "cancelled"


@pytest.mark.parametrize(
    ("runs", "expected"), [(True, ["queued"] * 3), (False, ["skipped", "skipped", "queued"])]
)
def test_dependencies_on_a_job_that_fails_or_never_runs(call, client, simulate, runs, expected):
    call("sbatch", "a.sh")
    call("qsub", "-W", "depend=afterany:1", "a.sh")
    call("qsub", "-W", "depend=after:1", "a.sh")
    call("sbatch", "-d", "after:1", "a.sh")
    assert call("squeue", "-ho%E", "-j", 4) == "after:1(unfulfilled)\n"
    runner = simulate("n1", 1).claim() if runs else None
    assert get_job_states(client)[1:] == ["waiting", *["queued" if runs else "waiting"] * 2]
    if runner:
        runner.commit("exit")
    else:
        call("scancel", 1)
    assert get_job_states(client)[1:] == expected


@pytest.mark.parametrize(
    ("command", "directives"),
    [
        ("qsub", "#$ -q long -l tape=1,disk=2\n#$ -ar 5"),
        ("qsub", "#PBS -q long -l tape=1,nodes=1:disk\n#PBS -I"),
        ("sbatch", "#SBATCH -p long --gres=tape:1 -C disk\n#SBATCH --reboot"),
    ],
)
def test_every_problem_is_reported_and_patterns_resolve_them(call, client, command, directives):
    Path("b.sh").write_text(f"#!/bin/sh\n{directives}\n")
    message = call(command, "b.sh", code=1)
    for text in (
        "4 problems",
        "does not support",
        "queues.long all",
        "requests.tape ignore",
        "requests.disk",
    ):
        assert text in message
    client.apply_config(
        Config.from_document({"queues": {"*": "all", "l*": "big"}, "requests": {"*": "ignore"}})
    )
    Path("b.sh").write_text(f"#!/bin/sh\n{directives.splitlines()[0]}\n")
    call(command, "b.sh")
    assert client.job(1).steps()[0].terms.groups == (("big",),)
    assert call("squeue", "-ho%P") == "long\n" and call("sinfo", "-ho%R") == "all\n"


def test_verification_rejects_what_no_single_node_offers(call, client, simulate):
    simulate("n1", 8)
    simulate("n2", 2, gpus=["0"], groups=["small"])
    for options in ("-c 9", "--mem=1T", "-G 2", "-G 1 -c 4", "-p small -c 4", "-x n1 -c 4", "-w n1 -G 1"):
        assert "not available" in call("sbatch", "--test-only", *options.split(), "a.sh", code=1)
    for options in ("-pe smp 9", "-l gpu=2", "-l mem_free=1T", "-q small -pe smp 4"):
        assert "no suitable queues" in call("qsub", "-verify", *options.split(), "a.sh", code=1)
    call("sbatch", "--test-only", "-G", 1, "-c", 2, "a.sh")
    assert client.select().job_ids == []
