import os
import re
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farm.dialects.hpcpack import document, job
from farm.errors import InputError
from farm.model.job.scheduling import resolve_scheduling
from tests.support.dialects import make_fixed_site

TASK = '<Task CommandLine="true"/>'


def load_job(attributes="", tasks=TASK, extra_elements="", encoding="utf-8", **overrides):
    text = f"<Job {attributes}>{extra_elements}<Tasks>{tasks}</Tasks></Job>"
    return job.translate_job(
        document.parse_document(text.encode(encoding)), "file", make_fixed_site(), overrides
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("schema", ["HPCS2008R2/scheduler/", "HPCS2008/scheduler/", "ComputeCluster/"])
def test_export_loads_with_any_namespace(schema, encoding):
    spec = load_job(
        f'xmlns="urn:{schema}" Version="3.000" Id="9" State="Finished" SubmitTime="1/2/2011 3:04:05 PM" '
        'Name="né" JobTemplate="Default" RunUntilCanceled="false" Project="p" Odd="1"',
        '<Task CommandLine="ls *" StartValue="1" EndValue="5" IncrementValue="1" NiceId="1"/>',
        "<Dependencies/>",
        encoding,
    )
    assert (spec.name, spec.labels["ignored"]) == ("né", "Project=p; Odd=1")
    assert len(spec.steps[0].sweep) == 1 and spec.steps[0].launch.shell.endswith("; ls *")


@pytest.mark.parametrize(
    ("attributes", "task", "expected"),
    [
        ('NodeGroups="ib,V100"', "", {"groups": [["IB"], ["v100"]]}),
        ('nodegroups="IB,short" NodeGroupOp="Union"', "", {"groups": [["IB", "short"]]}),
        ('RequestedNodes="EXEC6,exec7"', 'RequiredNodes="exec7"', {"nodes": ["exec7"]}),
        ('ExcludedNodes="EXEC6,Later"', "", {"exclude": ["Later", "exec6"]}),
        ('MinMemory="100000"', "", {"nodes": ["exec7"]}),
        ('JobTemplate="Debug"', "", {"time": 600}),
        ('UnitType="Node" MaxNodes="3"', 'MinNodes="1" MaxNodes="1"', {"exclusive": True, "max_running": 3}),
        ('MaxCores="8"', 'MinCores="2" MaxCores="4"', {"cpus": 2, "max_running": 4}),
        (
            'MaxCores="1" AutoCalculateMax="True"',
            'MinimumNumberOfProcessors="3"',
            {"cpus": 3, "max_running": None},
        ),
        ('SoftwareLicense="matlab:2"', "", {"resources": {"matlab": 2}}),
        ('SoftwareLicense="matlab:*"', 'MinCores="2"', {"resources": {"matlab": 2}}),
        (
            'Priority="Highest" Runtime="1:30"',
            'IsRerunnable="0"',
            {"priority": 1000, "time": 5400, "rerun": False},
        ),
        ('FailOnTaskFailure="true"', 'RuntimeSeconds="9"', {"max_failures": 1, "time": 9}),
    ],
)
def test_attributes_set_scheduling_options(attributes, task, expected):
    step = load_job(attributes, f'<Task CommandLine="true" {task}/>').steps[0]
    scheduling = resolve_scheduling(step.requested, make_fixed_site().config).to_dict()
    assert {key: scheduling[key] for key in expected} == expected


@pytest.mark.parametrize("kind", ['Type="ParametricSweep"', 'IsParametric="true"'])
def test_asterisks_expand_to_index(kind):
    task = f"""<Task {kind} StartValue="7" EndValue="1234" IncrementValue="1227"
        StdOutFilePath="out\\%CCP_JOBID%-**.txt" CommandLine="f in***.dat \\* %Y%m {{a}}"/>"""
    step = load_job(tasks=task).steps[0]
    first = step.launch.compile_invocation(5)(*step.sweep.get_point(0))
    assert list(step.sweep.iter_indices()) == [7, 1234]
    assert first.stdout.endswith("/out/5-07.txt") and first.argv[-1].endswith(".dat * %Y%m {a}")


def test_variable_expands_in_any_quoting():
    variable = "<Variable><Name>V</Name><Value>a;'b</Value></Variable>"
    task = """<Task CommandLine="echo %V% '&lt;%V%>' &quot;'%V%'&quot; $'%V%\\x21' '%Y%m'"/>"""
    step = load_job("", task, f"<EnvironmentVariables>{variable}</EnvironmentVariables>").steps[0]
    invocation = step.launch.compile_invocation(1)(1, {})
    output = subprocess.check_output(invocation.argv, env=os.environ | invocation.env, text=True)
    assert output == "a;'b <a;'b> 'a;'b' a;'b! %Y%m\n"


def test_node_prepare_argv_omits_variable_values():
    variable = "<Variable><Name>TOKEN</Name><Value>s3c{ret}</Value></Variable>"
    tasks = TASK + '<Task Type="NodePrep" CommandLine="login %TOKEN%"/>'
    spec = load_job("", tasks, f"<EnvironmentVariables>{variable}</EnvironmentVariables>")
    prepare = spec.node_prepare.compile_invocation(1)(1, {})
    assert "s3c" not in " ".join(prepare.argv) and prepare.env["TOKEN"] == "s3c{ret}"


def test_dependencies_by_name_and_by_group():
    tasks = (
        '<Task Name="a" CommandLine="x" GroupId="1"/>' * 2 + '<Task Name="b" DependsOn="A" CommandLine="x"/>'
    )
    graph = '<Dependencies><Parent GroupId="1"><Child GroupId="2"/></Parent></Dependencies>'
    spec = load_job("", tasks + '<Task CommandLine="x" GroupId="2"/>', graph, cpus="2")
    after = {step.name: [each.target for each in step.dependencies] for step in spec.steps}
    assert after == {"a": [], "a-2": [], "b": ["a", "a-2"], "task4": ["a", "a-2"]}
    assert {step.requested["cpus"] for step in spec.steps} == {2}


@pytest.mark.parametrize(
    ("attributes", "tasks", "message"),
    [
        ('RunUntilCanceled="True"', TASK, "remove it"),
        ('NodeGroups="nope"', TASK, "unknown node feature"),
        ('RequestedNodes="exec6"', '<Task CommandLine="x" RequiredNodes="exec7"/>', "no node in common"),
        ('SingleNode="true"', TASK * 2, "RequestedNodes"),
        ("", '<Task CommandLine="mpiexec a" MinNodes="2"/>', "several nodes"),
        ("", r'<Task CommandLine="\\head\share\a.exe"/>', "Windows path"),
        ("", '<Task CommandLine="x" Type="Service"/>', "no Service tasks"),
        ("", '<Task CommandLine="x" Type="Basic" IsParametric="true"/>', "contradicts"),
        ("", '<Task CommandLine="x" Type="NodePrep"/>', "no basic or sweep task"),
        ("", '<Task Name="a" CommandLine="x" DependsOn="a"/>', "cycle"),
        ("", '<Task CommandLine="x" DependsOn="b"/>', "DependsOn"),
        ("", '<Task CommandLine="echo $*" Type="ParametricSweep"/>', "follows $"),
        ("", '<Task CommandLine="x" StdOutFilePath="{*}" Type="ParametricSweep"/>', "stands in braces"),
        ("", "<Task", "not valid XML"),
        ("", "<a>" * 1000, "too deeply"),
    ],
)
def test_invalid_job_is_rejected(attributes, tasks, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_job(attributes, tasks)


@pytest.mark.parametrize("entity", ['"aaaa"', 'SYSTEM "secret.txt"'])
def test_entities_are_never_expanded(entity):
    with pytest.raises(InputError, match="DOCTYPE"):
        document.parse_document(f"<!DOCTYPE Job [<!ENTITY e {entity}>]><Job>&e;</Job>".encode())


_NAMES = (
    "Name Type StartValue EndValue IncrementValue StdOutFilePath WorkDirectory DependsOn MinCores MaxCores "
    "Runtime Priority NodeGroups HoldUntil SoftwareLicense TaskValidExitCodes ParentJobIds UnitType"
)
_VALUES = st.text("019-:,.*%{}\\a ", max_size=5) | st.sampled_from(
    ["1", "NodePrep", "ParametricSweep", "true"]
)
_ATTRIBUTES = st.dictionaries(st.sampled_from(_NAMES.split()), _VALUES, max_size=3).map(
    lambda pairs: " ".join(f'{name}="{value}"' for name, value in pairs.items())
)


@settings(max_examples=200)
@given(_ATTRIBUTES, _ATTRIBUTES, _VALUES)
def test_arbitrary_attributes_yield_job_or_short_error(job_attributes, task_attributes, command):
    try:
        spec = load_job(job_attributes, f'{TASK}<Task {task_attributes} CommandLine="x{command}"/>')
    except InputError as error:
        assert 0 < len(str(error)) < 400
    else:
        assert len(spec.steps) + bool(spec.node_prepare or spec.node_release) == 2
