"""The contract of `farm.protocol.resubmission`."""

import pytest

import farm
from farm.protocol.resubmission import GetJobSpec
from tests.contract.transports import covers


def list_points(selection):
    return [(task.index, task.params) for task in selection.tasks()]


@covers(GetJobSpec)
def test_new_job_keeps_the_script_environment_and_hooks(api, tmp_path, monkeypatch):
    (tmp_path / "job.sh").write_text("echo first\n")
    monkeypatch.setenv("SETTING", "old")
    old = api.submit(script="job.sh", array="1-3", mem="1G", time="1h", hold=True, node_prepare="true")
    old.cancel()
    (tmp_path / "job.sh").unlink()
    monkeypatch.setenv("SETTING", "new")
    spec = old.build_spec(time="2h")
    assert (spec.steps[0].launch.script, spec.environment["SETTING"]) == (b"echo first\n", "old")
    assert spec.node_prepare.shell == "true"
    new = api.submit_spec(spec)
    assert new.progress().counts == {"queued": 3}
    assert [(step.terms.mem, step.terms.time) for step in new.steps()] == [(2**30, 7200)]
    with pytest.raises(farm.InputError, match="keeps its array"):
        api.resubmit(old, array="1-9")


@pytest.mark.parametrize(
    ("sweep", "indices", "where"),
    [
        ({"array": "1-20:2"}, ".3,7,9", {}),
        ({"grid": ["a=1..3", "b=x,y"]}, "", {"b": "y"}),
        ({"array": "5-8", "grid": "b=x,y,z"}, ".6-7", {"b": "z"}),
    ],
)
def test_subset_keeps_its_indices_and_parameters(api, sweep, indices, where):
    selection = api.select(f"{api.submit(['true'], **sweep).id}{indices}", where=where)
    points, new = list_points(selection), api.resubmit(selection)
    assert list_points(new) == points
    assert list_points(api.resubmit(f"{new.id}.{points[-1][0]}")) == points[-1:]


def test_dependencies_refer_to_the_new_steps_or_else_to_the_old_job(api, simulate):
    steps = {
        "first": {"command": ["true"], "grid": "a=1,2"},
        "second": {"command": ["true"], "grid": "b=1,2", "after_each": "first", "match": "index"},
    }
    old = api.submit_steps(steps)
    simulate().run_all(lambda _, ordinal: "exit" if ordinal else "succeeded")
    assert api.resubmit(old).status().steps[1].after == (("after_each", "2:first"),)
    assert api.resubmit("1:second").progress().counts == {"queued": 1, "skipped": 1}
    with pytest.raises(farm.InputError, match="--skip-done"):
        api.resubmit(old.filter(state=["failed", "skipped"]))
    with pytest.raises(farm.InputError, match="one at a time"):
        api.resubmit("1-2")
