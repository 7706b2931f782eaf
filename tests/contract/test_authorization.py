"""Every request type, sent to a real shared farm as a job's owner, another user and an administrator."""

from contextlib import closing, suppress
from dataclasses import replace
from types import SimpleNamespace

import pytest

import farm
from farm.client.socket_transport import SocketTransport
from farm.client.submission import prepare_submission
from farm.model import limits
from farm.model.job.parent import ParentTask
from farm.model.job.spec import Dependency
from farm.protocol import codec
from farm.protocol.base import StreamRequest
from farm.protocol.calls import CallJob
from farm.protocol.config import GetConfig
from farm.protocol.identity import RegisterMonitor
from farm.protocol.jobs import ListJobs, ListTasks
from farm.protocol.monitoring import TaskSet
from farm.protocol.nesting import ReportWait
from farm.protocol.query import Filters, TaskQuery
from farm.protocol.selection import ResolveSelectors
from farm.protocol.submission import SubmitJobs
from farm.service.access import Principal
from farm.service.dispatch import handle_request
from tests.contract.authorization_table import ADMIN, ANYONE, OWNER, OWNER_ONLY
from tests.support.shared_farm import SharedFarm

TABLE = ANYONE | OWNER | ADMIN
SECRET = "s3cret"


@pytest.fixture(scope="module")
def job(accounts):
    """A failed job of `owner` that has SECRET in every private field, and a transport for each role."""
    with closing(SharedFarm(accounts)) as lab:
        lab.run("up", "--shared", "--slots", "1")
        users = {"owner": accounts.alice, "other": accounts.bob, "admin": accounts.admin}
        transports = {role: SocketTransport(lab.socket, user.name) for role, user in users.items()}
        with closing(SocketTransport(lab.socket)) as root:
            root.send(RegisterMonitor("http://127.0.0.1:1/sign-in"))
        lab.run("config", "set", "admins", accounts.admin.name)
        line = f"""echo '{{"{SECRET}": 1}}' > "$FARM_RESULT"; echo {SECRET}-error >&2; exit 1"""
        options = ["--name", "public", "--grid", f"{SECRET}={SECRET}", "--env", f"TOKEN={SECRET}"]
        options += ["-o", f"{SECRET}.out", "--node-release", f"echo {SECRET} >&2; false"]
        assert lab.run("run", *options, "--shell", line, user=accounts.alice, check=False).returncode == 1
        spec = replace(farm.JobSpec.single(["true"], hold=True, cwd="/", skip_done=True), environment={})
        yield SimpleNamespace(
            id=1,
            query=TaskQuery.from_job_ids([1]),
            tasks=TaskSet.from_ordinal(1, "main", 0),
            calls=CallJob(1, "0"),
            submission=prepare_submission(transports["owner"], spec),
            config=transports["admin"].send(GetConfig())[1],
            transports=transports,
        )
        for transport in transports.values():
            transport.close()


def send_request(transport, request):
    """Return the encoded response, or the encoded items of a stream."""
    is_stream = isinstance(request, StreamRequest)
    return codec.encode_response(list(transport.stream(request)) if is_stream else transport.send(request))


def test_every_request_type_has_one_row():
    assert sorted([*ANYONE, *OWNER, *ADMIN]) == sorted(codec.get_request_types())


@pytest.mark.parametrize("name", TABLE)
def test_access(job, name):
    request = codec.get_request_types()[name](*TABLE[name](job))
    for role, is_allowed in (
        ("other", name in ANYONE),
        ("owner", name not in ADMIN),
        ("admin", name not in OWNER_ONLY),
    ):
        if not is_allowed:
            with pytest.raises(farm.PermissionDeniedError):
                send_request(job.transports[role], request)
        elif role == "other":
            assert SECRET.encode() not in send_request(job.transports[role], request)
        else:
            with suppress(farm.NotFoundError):
                send_request(job.transports[role], request)


def test_the_owner_sees_what_others_do_not(job):
    tasks = {role: next(each.stream(ListTasks(job.query))) for role, each in job.transports.items()}
    assert tasks["owner"] == tasks["admin"]
    assert (tasks["owner"].params, tasks["owner"].message) == ({SECRET: SECRET}, f"{SECRET}-error")
    assert (tasks["other"].params, tasks["other"].state, tasks["other"].exit_code) == ({}, "failed", 1)


def test_filters_and_pairing_do_not_reveal_private_data(job):
    requests = []
    for filters in (Filters({SECRET: [["guess"]]}), Filters(causes=frozenset("a"))):
        requests += [ListJobs(replace(job.query, filters=filters)), ResolveSelectors(["1"], None, filters)]
    requests.append(build_submission(job, dependencies=(Dependency("after_each", "1"),)))
    for request in requests:
        with pytest.raises(farm.PermissionDeniedError):
            send_request(job.transports["other"], request)


def build_submission(job, launch=(), spec=(), **step_fields):
    [step] = job.submission.spec.steps
    step = replace(step, launch=replace(step.launch, **dict(launch)), **step_fields)
    return SubmitJobs(
        [replace(job.submission, spec=replace(job.submission.spec, steps=(step,), **dict(spec)))]
    )


@pytest.mark.parametrize(
    "fields",
    [
        *({"requested": {"cpus": value}} for value in (0, -4, "many", None, [1], float("nan"))),
        {"requested": {"resource": {"licence": -1}}},
        {"requested": {"priority": 10**6}},
        {"requested": {"per_node": 3}},
        {"requested": {"node": ["a\0b"]}},
        {"requested": {"resources": {"licence": -1}}},
        {"name": "a:b"},
        {"begin": float("inf")},
        {"dependencies": (Dependency("after", "main", sibling=True),)},
        {"launch": {"stdin_digest": "0" * 64}},
        {"launch": {"script_digest": "0" * 64}},
        {"spec": {"name": "a\0b"}},
        {"spec": {"umask": -1}},
    ],
    ids=repr,
)
def test_forged_options_are_rejected(job, fields):
    with pytest.raises(farm.InputError):
        job.transports["other"].send(build_submission(job, **fields))


def test_unfinished_jobs_are_limited_per_user(client, monkeypatch):
    monkeypatch.setattr(limits, "USER_LIVE_JOBS", 1)
    request = SubmitJobs([prepare_submission(client.transport, farm.JobSpec.single(["true"]))])
    for user in ("alice", "bob"):
        handle_request(client.transport.connection, Principal(user), request)
    with pytest.raises(farm.RefusedError, match="you have 1 unfinished jobs"):
        handle_request(client.transport.connection, Principal("alice"), request)


def test_a_wait_is_reported_only_for_the_principals_own_task(client, simulate):
    client.submit(["true"])
    runner = simulate("n1", 1).claim().claimant.runner
    request, connection = ReportWait(ParentTask("n1", runner, client.owner)), client.transport.connection
    for user, is_recorded in (("bob", False), (client.owner, True)):
        handle_request(connection, Principal(user), request)
        assert (
            b"wait_expires_at" in connection.execute_command("HGET", "farm:claims:n1", runner)
        ) == is_recorded
