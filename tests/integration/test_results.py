"""Results, failure groups, reuse and canaries on the real store."""

import csv
import json
import shlex

import pytest

import farm
from farm.model.limits import RESULT_BYTES
from farm.service.selection_reader import read_selected_steps
from farm.store import attempts
from farm.store.attempts import AttemptRecord

TRUE = {"command": ["true"]}


@pytest.fixture
def node(simulate):
    return simulate(slots=2)


def run_job(node, job, get_outcome=lambda params: None, max_tasks=None):
    """Run a job and list its executed tasks. `get_outcome` returns a result, or (outcome, message)."""
    executed, details_by_spec = (
        [],
        {
            step_selection.step.spec: step_selection.detail
            for step_selection in read_selected_steps(job.transport.connection, job.query)
        },
    )
    while len(executed) != max_tasks and (runner := node.claim()):
        claim = runner.claim
        index, params = details_by_spec[claim.spec].sweep.get_point(claim.ordinals[0])
        outcome_or_result = get_outcome({"index": index, **params})
        outcome, message = outcome_or_result if isinstance(outcome_or_result, tuple) else ("succeeded", None)
        exit_code, kib = int(outcome == "exit"), 1024 * index
        record = AttemptRecord(
            claim.ordinals[0], claim.numbers[0], outcome, exit_code, None, 0, 10, 1, kib, 0, 0, message
        )
        report = attempts.build_report(
            record, outcome_or_result if isinstance(outcome_or_result, bytes) else None
        )
        runner.claimant.commit_and_claim(claim.serial, [report], serial=claim.serial + 1, claim_next=False)
        executed.append(" ".join([details_by_spec[claim.spec].name, *params.values()]).removeprefix("main "))
    return executed


def test_rows_are_flattened_and_colliding_names_are_prefixed(client, node):
    job = client.submit(["true"], grid=["lr=1e-4", "state=ohio"])
    run_job(
        node, job, lambda _: b'{"lr": 2, "job": 3, "test": {"loss": 0.5}, "test.loss": 4, "curve": [1, 2]}'
    )
    (row,) = job.results()
    assert row == {
        "job": 1,
        "step": "main",
        "index": 1,
        "lr": "1e-4",
        "param.state": "ohio",
        "state": "succeeded",
        "reason": None,
        "seconds": 1e-5,
        "max_rss_bytes": 2**20,
        "usage.cpu_seconds": 1e-6,
        "result.lr": 2,
        "result.job": 3,
        "test.loss": 0.5,
        "result.test.loss": 4,
        "curve": [1, 2],
    }
    # The CPU time is exported only if `--columns` names it.
    del row["usage.cpu_seconds"]
    assert job.results().columns == [*row, "result_error"]
    job.filter(state="succeeded").retry()
    assert "curve" not in next(iter(job.results()))


def test_a_malformed_result_is_reported_on_its_task(client, node):
    payloads = [
        b'{"a":',
        b"[1]",
        b"\xff{}",
        b"[" * 50_000,
        b" " * RESULT_BYTES + b"{",
        b'\xef\xbb\xbf{"a": 1}\r\n',
        b"",
    ]
    job = client.submit(["true"], array=f"1-{len(payloads)}")
    run_job(node, job, lambda params: payloads[params["index"] - 1])
    errors = [row.get("result_error", "")[:10] for row in job.results()]
    assert errors == ["not JSON (", "not a JSON", "not JSON (", "not JSON (", "the result", "", ""]


def test_rows_are_sorted_and_filtered_by_value(client, node):
    losses = {"10": "0.5", "9": "NaN", "1e-1": "2", "007": "null", "-3": '"n/a"'}
    job = client.submit(["true"], grid={"x": list(losses)})
    run_job(node, job, lambda params: b'{"loss": %s}' % losses[params["x"]].encode())

    def join_x_values(**options):
        return " ".join(row["x"] for row in job.results(**options))

    assert join_x_values(sort="x") == "-3 1e-1 007 9 10"
    assert join_x_values(sort="-loss,x") == "1e-1 10 -3 007 9"
    assert (
        join_x_values(sort="loss", limit=1)
        == join_x_values(filter="loss < 1")
        == join_x_values(limit=1)
        == "10"
    )
    assert join_x_values(filter=["x>=7", "x!=9.0", "state=succeeded"]) == "10 007"
    with pytest.raises(farm.InputError, match="did you mean 'loss'"):
        join_x_values(sort="los")
    with pytest.raises(farm.InputError, match="no comparison"):
        join_x_values(filter="loss")
    assert join_x_values(filter="loss<inf") == "10 1e-1"
    assert join_x_values(filter="loss=n/a") == "-3"
    assert join_x_values(filter="state>failed") == join_x_values()
    for text, message in (
        ("loss<0,5", "loss holds numbers, and '0,5' is none"),
        ("x>1G", "x holds numbers"),
        ("loss=<1", "no comparison"),
        ("state=succeeded and loss<1", "several tests"),
    ):
        with pytest.raises(farm.InputError, match=message):
            join_x_values(filter=text)


def test_boolean_filter_accepts_json_and_csv_spellings(client, node):
    job = client.submit(["true"], grid={"x": ["false", "true"]})
    run_job(node, job, lambda params: b'{"ok": %s}' % params["x"].encode())
    for text in "ok=true", "ok=True", "ok!=False":
        assert [row["index"] for row in job.results(filter=text)] == [2]


def test_exports_stay_text_and_valid_json(cluster, node):
    job = cluster.client.submit(["true"], grid={"x": ["=1+1", "-5"]})
    run_job(
        node, job, lambda params: b'{"@key": "+a\\n,b", "loss": NaN}' if params["index"] == 1 else b"oops"
    )
    process = cluster.run_cli("results", job.id, "--csv")
    first, second = csv.DictReader(process.stdout.splitlines(keepends=True))
    assert (first["x"], first["'@key"], second["x"]) == ("'=1+1", "'+a\n,b", "-5")
    assert "oops" in second["result_error"]
    assert "1 task left a malformed result" in process.stderr
    assert "the column PROBLEM" in cluster.run_cli("results", job.id).stderr
    line = cluster.run_cli("results", job.id, "--json", "--where", "x==1+1", "--columns", "x,loss").stdout
    assert json.loads(line) == {"x": "=1+1", "loss": "NaN"}


def test_a_header_does_not_depend_on_which_rows_are_kept(cluster, node):
    job = cluster.client.submit(["true"], array="1-2")
    run_job(node, job, lambda params: b'{"loss": 1}' if params["index"] == 1 else b'{"loss": 2, "note": "a"}')
    for arguments in (["--filter", "loss>9"], ["--sort", "loss", "--limit", "1"], ["--limit", "0"]):
        assert ",loss,note," in cluster.run_cli("results", job.id, "--csv", *arguments).stdout.splitlines()[0]


def test_export_accepts_surrogates_and_long_text(cluster, node):
    job = cluster.client.submit(["true"], array="1-2")
    long_text = "-" + "1" * 60_000 + "x"
    run_job(
        node, job, lambda params: json.dumps({"\ud83d": ["", "a\ud83d", long_text][params["index"]]}).encode()
    )
    rows = csv.DictReader(cluster.run_cli("results", job.id, "--csv").stdout.splitlines())
    assert [row[r"\ud83d"] for row in rows] == [r"a\ud83d", "'" + long_text]


def test_large_integers_are_compared_exactly(client, node):
    seeds = [str(2**63 + n) for n in (2, 1, 3)]
    job = client.submit(["true"], grid={"seed": seeds})
    run_job(node, job, lambda params: b'{"used": %s}' % params["seed"].encode())
    for name in "seed", "used":
        assert [row["index"] for row in job.results(filter=f"{name}={seeds[1]}")] == [2]
        assert [row["index"] for row in job.results(sort=name)] == [2, 1, 3]


@pytest.mark.parametrize(
    "values", ["0.1,0.2,0.3", "0.1..0.9:0.1", ",".join(f"{n / 10}" for n in range(1, 999))]
)
def test_filters_on_one_parameter_intersect(client, values):
    selection = client.submit(["true"], grid=f"lr={values}").filter(where="lr=0.1,0.2")
    for text, expected in ("0.1", ["0.1"]), ("1e-1,0.3", ["0.1"]), ("0.3", []):
        assert [task.params["lr"] for task in selection.filter(where=f"lr={text}").tasks()] == expected


def test_failures_are_grouped_and_each_retry_command_selects_its_group(cluster, simulate):
    def get_outcome(params):
        user_name = params["who"]
        if params["batch"] == "512":
            return (
                "exit",
                f"\x1b[31mno room for {params['index'] * 37} bytes of {user_name} in /tmp/{user_name}",
            )
        if params["index"] in (1, 3):
            return "exit", "bad luck"
        return ("memory", "too much") if params["index"] == 5 else None

    node, _ = simulate("calc3"), simulate("calc4", groups=["unused"])
    names = [f"{letter}x" for letter in "abcdefghi"]
    job = cluster.client.submit(
        ["true"], grid={"fixed": ["1"], "who": names, "batch": ["64", "512"]}, mem="1G"
    )
    run_job(node, job, get_outcome)
    groups = job.failures()
    assert [(group.count, group.how, group.message, group.common) for group in groups] == [
        (9, "exit 1", "no room for * bytes of * in *", "all 9 have batch=512 and ran on calc3"),
        (2, "exit 1", "bad luck", "both have batch=64 and ran on calc3"),
        (1, "memory", "too much", ""),
    ]
    assert [group.retry for group in groups[1:]] == [
        "farm retry 1.1,3",
        "farm retry 1 --reason memory --mem 2G",
    ]
    assert job.filter(where="who=bx").failures()[0].retry == "farm retry 1.3"
    assert groups[0].retry in cluster.run_cli("failures", job.id).stdout
    assert groups[0].retry in job.why()[-1]
    cluster.run_cli(*shlex.split(groups[0].retry)[1:])
    assert [task.index for task in job.filter(state="queued").tasks()] == list(range(2, 19, 2))


def test_skip_done_matches_parameter_values_regardless_of_row_order(client, node, tmp_path):
    def submit_job(*rows):
        (tmp_path / "sheet.csv").write_text("\n".join(["who,n", *rows]))
        return client.submit(["echo", "{who}"], each="sheet.csv", skip_done=True)

    def get_outcome(params):
        return ("exit", "") if params["who"] == "cy" else json.dumps({"by": params["who"]}).encode()

    first = submit_job("al,1", "bo,1", "cy,1")
    run_job(node, first, get_outcome)
    second = submit_job("di,1", "cy,1", "bo,1", "bo,1", "al,2", "al,1")
    assert "reused 2 of 6" in second.warnings[0]
    assert run_job(node, second) == ["di 1", "cy 1", "bo 1", "al 2"]
    assert [row.get("by") for row in second.results()] == [None, None, "bo", None, None, "al"]
    source_task, reusing_task = next(first.tasks()), list(second.tasks())[-1]
    assert (reusing_task.started_at, reusing_task.ended_at, reusing_task.node) == (
        source_task.started_at,
        source_task.ended_at,
        source_task.node,
    )
    assert submit_job("bo,1", "di,1", "bo,1").status().state == "succeeded"
    assert client.purge(1, 2).needed == [1, 2]
    assert client.purge(1, 2, 3).jobs == [1, 2, 3]


@pytest.mark.parametrize(
    ("change", "reused"),
    [
        ({"array": "2-5", "cpus": 2}, 1),
        ({"name": "other"}, 0),
        ({"script_text": "echo new"}, 0),
        ({"command": ["{job}"]}, 0),
        ({"env": {"A": "1"}}, 0),
        ({"cwd": "/"}, 0),
        ({"stdout": "elsewhere/{index}"}, 0),
        ({"stdout": None, "stderr": "{job}/{index}"}, 0),
        ({"merge_stderr": True}, 0),
        ({"clean_env": True}, 0),
    ],
)
def test_skip_done_compares_the_options_that_affect_results(client, node, change, reused):
    options = {
        "script_text": "echo",
        "array": "1-2",
        "name": "n",
        "stdout": "{job}/{index}",
        "skip_done": True,
    }
    run_job(node, client.submit(**options))
    spec = farm.JobSpec.single(**options | change)
    assert client.preview(spec)[0].reused == reused
    assert client.submit_spec(spec).status().counts.get("succeeded", 0) == reused


def test_dependents_of_new_tasks_run_again(client, node):
    def submit_job(samples):
        steps = {
            "align": TRUE | {"grid": [f"s={samples}", "lane=1,2"]},
            "call": TRUE | {"grid": f"s={samples}", "after_each": "align"},
            "merge": TRUE | {"after": "call"},
        }
        return client.submit_steps(steps, skip_done=True)

    run_job(node, submit_job("a"))
    second = submit_job("b,a")
    fail_merge_step = lambda params: None if "s" in params else ("exit", "")  # noqa: E731
    assert run_job(node, second, fail_merge_step) == ["align b 1", "align b 2", "call b", "merge"]
    # The only merge that succeeded is older than sample b.
    assert run_job(node, submit_job("a,b")) == ["merge"]
    assert submit_job("a,b").status().state == "succeeded"


def test_reverting_a_command_reuses_the_tasks_of_that_version(client, node):
    def submit_job(version, report="report"):
        steps = {
            "train": {"command": [version], "grid": "x=1,2"},
            "report": {"command": [report], "grid": "x=1,2", "after_each": "train"},
            "merge": TRUE | {"after": "report"},
        }
        return client.submit_steps(steps, name="n", skip_done=True)

    for version in "v1", "v2":
        assert len(run_job(node, submit_job(version))) == 5
    assert [task.attempts[0].reused_from for task in submit_job("v1").tasks()] == [1] * 5
    # The files that a new report would read are those of v2.
    assert len(run_job(node, submit_job("v1", "new report"))) == 5
    assert submit_job("v1", "new report").status().state == "succeeded"


def test_task_with_different_upstream_tasks_is_not_reused(client, node):
    def submit_job(rate):
        upstream = client.submit(["true"], grid=f"rate={rate}", name="train", skip_done=True)
        run_job(node, upstream)
        return client.submit(["true"], name="report", after=upstream, skip_done=True)

    first = submit_job("1")
    run_job(node, first)
    assert run_job(node, submit_job("2")) == ["main"]
    assert next(submit_job("1").tasks()).attempts[0].reused_from == first.id
    assert run_job(node, submit_job("1,2")) == ["main"]


@pytest.mark.parametrize("failing", ["new job", "reused task", "older job"])
def test_latest_attempt_determines_reuse(client, node, failing):
    def submit_job(**options):
        return client.submit(["true"], grid="x=a,b", **options)

    run_job(node, first := submit_job())
    second = submit_job(skip_done=failing == "reused task")
    if failing != "new job":
        run_job(node, second)
        (first if failing == "older job" else second).filter(state="succeeded").retry()
    run_job(node, second, lambda params: ("exit", "") if params["x"] == "a" else None)
    assert run_job(node, submit_job(skip_done=True)) == ["a"]
    assert submit_job(skip_done=True).status().state == "succeeded"


@pytest.mark.parametrize(
    ("stdout", "expected_reruns"), [("{x}.txt", ["a"]), ("{job}/{x}.txt", []), (None, [])]
)
def test_another_command_prevents_reuse_only_by_truncating_the_output_file(
    client, node, stdout, expected_reruns
):
    def submit_job(word, values):
        return client.submit(["echo", word], grid=f"x={values}", stdout=stdout, skip_done=True)

    run_job(node, submit_job("one", "a,b"))
    assert run_job(node, submit_job("two", "a,c")) == ["a", "c"]
    assert run_job(node, submit_job("one", "a,b")) == expected_reruns


def test_index_affects_reuse_if_the_command_uses_it(client, node):
    run_job(node, client.submit(["echo", "{index}"], grid="x=a,b,c"))
    assert run_job(node, client.submit(["echo", "{index}"], grid="x=c,b,a", skip_done=True)) == ["c", "a"]


@pytest.mark.parametrize("option", ["after", "after_any"])
def test_skipped_after_fail_step_does_not_prevent_downstream_reuse(client, node, option):
    upstream = client.submit_steps({"work": TRUE, "alarm": TRUE | {"after_fail": "work"}})
    assert run_job(node, upstream) == ["work"]
    assert run_job(node, client.submit(["true"], name="z", skip_done=True, **{option: upstream})) == ["main"]
    assert (
        client.submit(["true"], name="z", skip_done=True, **{option: upstream}).status().state == "succeeded"
    )


def test_skip_done_can_wait_for_an_executor_without_calls(client, node):
    run_job(node, client.submit(["true"], name="z"))
    with farm.Executor() as pool:
        waiting = client.submit(["true"], name="z", after=pool.job, skip_done=True)
        assert waiting.cancel().tasks == 1
    assert "reused 1 of 1" in client.submit(["true"], name="z", after=pool.job, skip_done=True).warnings[0]


def test_no_task_starts_until_all_reused_tasks_are_recorded(client, node, monkeypatch):
    client.submit(["true"], array="1-6000")
    runner = node.claim()
    while runner.claim:
        runner.commit(*["succeeded"] * len(runner.claim.ordinals), claim_next=True, task_duration=1)
    with monkeypatch.context() as patch:
        patch.setattr("farm.store.connection.StoreConnection.drain_work_list", lambda *_: None)
        job = client.submit(["true"], array="0-6000", skip_done=True)
    assert job.status().counts["waiting"] > 1
    assert node.claim() is None
    node.connection.drain_work_list({"backlog": True})
    assert node.run_all() == [(2, 0)]


def test_reused_tasks_keep_their_logs(one_node):
    def submit_job(values):
        job = one_node.client.submit(shell="echo out {x}; echo err {x} >&2", grid=f"x={values}", **options)
        assert job.wait(30).succeeded
        return b"".join(each.data for each in job.output(("stdout", "stderr"))).decode().split("\n")[:-1]

    options = {"skip_done": True, "stdout": "{job}/{x}.txt"}
    submit_job("a,b")
    assert submit_job("c,b,a") == [f"{stream} {x}" for x in "cba" for stream in ("err", "out")]
    assert sum(usage.attempts for usage in one_node.client.select().usage()) == 3


def test_canaries_that_succeed_release_the_rest_with_a_forecast(client, node):
    job = client.submit(["true"], array="1-103", canary=3, hold=True)
    assert job.release().tasks == 3
    assert [task.index for task in job.filter(state="queued").tasks()] == [1, 52, 103]
    with pytest.raises(farm.RefusedError, match="canaries"):
        client.select("1.7").hold()
    run_job(node, job, max_tasks=2)
    assert job.forecasts() == []
    run_job(node, job, max_tasks=1)
    assert job.status().counts == {"queued": 100, "succeeded": 3}
    (forecast,) = job.forecasts()
    assert (forecast.tasks, forecast.at_once, forecast.max_rss_bytes) == (100, 2, 103 * 2**20)
    assert forecast.seconds_for(100) == pytest.approx(50 * 1e-5)


@pytest.mark.parametrize(
    ("action", "counts"),
    [
        ("retry", {"succeeded": 9}),
        ("release", {"succeeded": 8, "failed": 1}),
        ("cancel", {"succeeded": 1, "failed": 1, "cancelled": 7}),
    ],
)
def test_a_failed_canary_holds_the_rest_and_ends_the_wait(client, node, action, counts):
    job = client.submit(["true"], array="1-9", canary=2)
    run_job(node, job, lambda params: ("exit", "") if params["index"] == 9 else None)
    progress = job.wait(30)
    assert (progress.counts, progress.succeeded) == ({"held": 7, "succeeded": 1, "failed": 1}, False)
    assert "a canary of job 1 failed" in progress.news
    getattr(job, action)()
    run_job(node, job)
    assert job.wait(30).counts == counts


def test_a_failed_canary_that_skips_the_rest_does_not_end_the_wait(client, simulate):
    job, node = client.submit(["true"], array="1-6", canary=2, max_failures=1), simulate(slots=2)
    first, second = node.claim(), node.claim()
    first.commit("exit")
    assert (job.progress().ended, job.progress().news) == (False, None)
    second.commit("succeeded")
    assert job.wait(30).counts == {"succeeded": 1, "failed": 1, "skipped": 4}


def test_a_failed_canary_ends_farm_run(one_node):
    line = "test {index} != 50 || { echo too big >&2; exit 4; }"
    process = one_node.run_cli("run", "--array", "1-50", "--canary", "2", "--shell", line, check=1)
    assert all(
        arguments in process.stderr
        for arguments in ("48 held", "a canary of job 1 failed", "exit 4: too big")
    )
