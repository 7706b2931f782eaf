"""Test `--group-by` across jobs, and declared files, on a real node."""

LANES = [{"sample": sample, "lane": lane} for sample, lane in ("a1", "b1", "a2")]


def test_group_waits_for_its_rows_of_existing_job(one_node, tmp_path):
    client = one_node.client
    line = "test {sample} = a && echo {lane} > {sample}.{lane}"
    upstream = client.submit(shell=line, each=LANES, cwd=tmp_path, hold=True)
    options = {"after_each": upstream, "cwd": tmp_path}
    job = client.submit(shell="cat {sample}.{lane} > {sample}.all", group_by="sample", **options)
    partial_job = client.submit(["true"], grid="sample=a", **options)
    upstream.release()
    job.wait(timeout=60)
    assert [(task.params["sample"], task.state) for task in job.tasks()] == [
        ("a", "succeeded"),
        ("b", "skipped"),
    ]
    assert (tmp_path / "a.all").read_text() == "1\n2\n"
    assert not job.warnings
    assert f"1 of 3 tasks, such as sample='b', of job {upstream.id}" in partial_job.warnings[0]


def test_missing_declared_file_fails_task(one_node, tmp_path):
    (tmp_path / "1.in").touch()
    (tmp_path / "2.in").touch()
    job = one_node.client.submit(
        ["touch", "1.out"], array="1-3", cwd=tmp_path, input_file="{index}.in", output_file="{index}.out"
    )
    job.wait(timeout=60)
    assert [(task.state, task.reason, task.attempts[0].message) for task in job.tasks()] == [
        ("succeeded", None, None),
        ("failed", "missing_output", f"{tmp_path}/2.out"),
        ("failed", "launch", f"{tmp_path}/3.in: No such file or directory"),
    ]
    assert [task.index for task in job.filter(reason="missing_output").tasks()] == [2]


def test_declared_files_decide_skip_done(one_node, tmp_path):
    (tmp_path / "copy.sh").write_text('cp "$1.in" "$1.out"\n')
    for index in "123":
        (tmp_path / f"{index}.in").touch()

    def run_job(*extra_outputs):
        job = one_node.client.submit(
            ["sh", "copy.sh", "{index}"],
            array="1-3",
            cwd=tmp_path,
            skip_done=True,
            input_file="{index}.in",
            output_file=["{index}.out", *extra_outputs],
        )
        job.wait(timeout=60)
        return [task.index for task in job.tasks() if not task.attempts[0].reused_from]

    assert run_job() == [1, 2, 3]
    (tmp_path / "1.in").write_text("edited")
    (tmp_path / "2.out").unlink()
    assert run_job() == [1, 2]
    assert run_job("never-written") == [1, 2, 3]
