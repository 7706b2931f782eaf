"""The contracts of the requests for output, results and reuse, on a real node."""

from pathlib import Path

import pytest

import farm
from farm.client.submission import prepare_submission
from farm.protocol.output import ReadOutput
from farm.protocol.results import GetResultLayout, ListResultColumns, ListResultRows
from farm.protocol.reuse import FindReuseCandidates
from farm.protocol.submission import SubmitJobs
from tests.contract.transports import covers


@covers(ReadOutput, GetResultLayout, ListResultColumns, ListResultRows)
def test_output_and_results_arrive_and_the_client_opens_output_files(api, one_node):
    line = f"""echo out; echo err >&2; echo '{{"seed": {2**70}}}' > $FARM_RESULT"""
    job = api.submit(shell=line, grid={"rate": ["0.1"]}, stdout="out-{index}")
    assert job.wait().succeeded
    assert {each.stream: each.data for each in job.output(("stdout", "stderr"))} == {
        "stdout": b"out\n",
        "stderr": b"err\n",
    }
    [item] = api.transport.stream(ReadOutput(job.query))
    assert (item.data, item.file.path) == (b"", str(Path("out-1").absolute()))
    Path("out-1").unlink()
    with pytest.raises(farm.MissingOutputError, match="moved or deleted"):
        list(job.output())
    results = job.results(sort="seed")
    assert (results.parameters, results.values) == (["rate"], ["seed"])
    assert [row["seed"] for row in results] == [2**70]


@covers(FindReuseCandidates)
def test_the_service_reuses_only_checked_attempts_that_it_finds_itself(api, connect, one_node):
    for index in 1, 2:
        Path(f"in-{index}").write_text("first")
    spec = farm.JobSpec.single(["cat", "in-{index}"], array="1-2", name="copy", skip_done=True)
    assert api.submit_spec(spec).wait().succeeded
    Path("in-2").write_text("second")
    [preview] = api.preview(spec)
    assert (preview.reused, list(preview.run_reasons.values())) == (1, [[1]])
    submission = prepare_submission(api.transport, spec)
    [foreign] = connect("bob").transport.send(SubmitJobs([submission]))
    submission.reuse_inputs[0].file_checks[0] = 1, None
    [unchecked] = api.transport.send(SubmitJobs([submission]))
    assert all(job.warnings[0].startswith("reused 0 of 2") for job in (foreign, unchecked))
