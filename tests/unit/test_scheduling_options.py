"""Test the configuration, and how its templates apply to requested scheduling options."""

import tomllib

import msgpack
import pytest

from farm.errors import InputError
from farm.model.config import Config
from farm.model.job.scheduling import SchedulingOptions, apply_alterations, resolve_scheduling
from farm.model.job.spec import JobSpec
from tests.support.manual import ROOT

EXAMPLE = Config.from_file(ROOT / "config" / "farm.toml")


def parse_request(**options):
    return JobSpec.single(["true"], **options).steps[0].requested


def resolve_options(config=EXAMPLE, **options):
    return resolve_scheduling(parse_request(**options), config)


def round_trip_msgpack(data):
    return msgpack.unpackb(msgpack.packb(data))


def test_example_config_round_trips_through_msgpack_and_toml():
    assert EXAMPLE.groups["fast"] == ["calc1", "calc2", "calc3", "calc4"]
    assert (EXAMPLE.owner_limits, EXAMPLE.resources) == ({"*": 200, "nightly": 20}, {"matlab": 5})
    assert (EXAMPLE.lease, EXAMPLE.reruns) == (Config().lease, Config().reruns)
    assert Config.from_dict(round_trip_msgpack(EXAMPLE.to_dict())) == EXAMPLE
    assert Config.from_document(tomllib.loads(EXAMPLE.to_toml())) == EXAMPLE


def test_every_option_is_resolved():
    assert resolve_options(Config()) == SchedulingOptions()
    options = {"cpus": "2", "mem": "1G", "gpus": 1, "resource": ["l=2"], "time": "1m", "grace": "0"}
    options |= {"warn_signal": "SIGINT@5s", "node": "n[1-3]", "exclude": "n2", "group": ["b|a", "c"]}
    options |= {"per_node": ["2", "io=1"], "exclusive": True, "spread": True, "priority": "-5", "retries": 1}
    resolved = resolve_options(
        Config(), **options, max_running=3, max_failures=4, no_rerun=True, requeue_codes=[99]
    )
    assert resolved == SchedulingOptions(
        *(2, 2**30, 1, {"l": 2}, True, True, ("n1", "n3"), (("a", "b"), ("c",)), ("n2",), 2, {"io": 1}),
        *(60, 0, (2, 5), -5, 3, 1, False, 4, (99,)),
    )
    assert SchedulingOptions.from_dict(round_trip_msgpack(resolved.to_dict())) == resolved


def test_unset_options_take_template_defaults_and_limits():
    resolved = resolve_options(template="short", priority=1)
    assert (resolved.time, resolved.priority, resolved.grace, resolved.mem) == (300, 1, 30, 16 * 2**30)
    assert resolve_options(template="short", mem="0").mem == 16 * 2**30


def test_requirements_apply_to_requests_and_alterations():
    assert resolve_options(template="short", group="big|all").groups == (("all", "big"), ("fast",))
    request = parse_request(template="import", node="calc[2-3]", per_node="io=5")
    resolved = resolve_scheduling(request, EXAMPLE)
    assert (resolved.nodes, resolved.tags) == (("calc2",), {"io": 1})
    assert resolve_scheduling(apply_alterations(request, node="*"), EXAMPLE).nodes == ("calc1", "calc2")
    with pytest.raises(InputError, match="allows only the nodes calc1, calc2"):
        resolve_scheduling(apply_alterations(request, node="calc9"), EXAMPLE)
    with pytest.raises(InputError, match="--template cannot be changed"):
        apply_alterations(request, template="short")


def test_default_template_applies_with_named_template():
    config = EXAMPLE.with_setting(
        "templates.default.require", '{ group = "ours", exclusive = true, cpus = 4 }'
    )
    resolved = resolve_options(config, template="short", exclusive=False)
    assert (resolved.groups, resolved.exclusive, resolved.cpus) == ((("fast",), ("ours",)), True, 4)
    with pytest.raises(InputError, match="template default requires cpus = 4"):
        resolve_options(config, cpus=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"template": "short", "cpus": 9}, "template short limits --cpus to 8"),
        ({"template": "short", "time": "1h"}, "limits --time to 15m"),
        ({"template": "short", "priority": 101}, "template default limits --priority"),
        ({"template": "import", "resource": "matlab=2"}, "limits --resource to matlab=1"),
        ({"template": "import", "exclude": "calc[1-2]"}, "also excluded"),
        ({"template": "shrot"}, "did you mean 'short'"),
        ({"warn_signal": "USR1@1m"}, "add --time"),
    ],
)
def test_invalid_request_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        resolve_options(**options)


def test_with_setting_changes_only_one_key():
    assert EXAMPLE.with_setting("lease", "5").lease == EXAMPLE.with_setting("lease", "5s").lease == 5
    assert EXAMPLE.with_setting('groups."a.b"', "n[1-2],m").groups["a.b"] == ["n1", "n2", "m"]
    assert EXAMPLE.with_setting("groups.fast", '["x"]').groups["fast"] == ["x"]
    assert EXAMPLE.with_setting("owners.default", "7").owner_limits["*"] == 7
    assert resolve_options(Config().with_setting("templates.default.limit.max-running", "3")).max_running == 3
    reduced = EXAMPLE.with_setting("templates.short", "")
    assert (reduced.groups, set(reduced.templates)) == (EXAMPLE.groups, {"default", "training", "import"})


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("leas", "5", "did you mean 'lease'"),
        ("lease", "1s", "too short"),
        ("lease.x", "1", "lease is not a table"),
        ("groups", "3", "not a table"),
        ("groups.all", "a", "every node"),
        ("groups.none", "", "is not set"),
        ("templates.short.limit.node", "a", "templates.short: limit: unknown key 'node'"),
        ("templates.short.default.mem", "4", "mem: '4' is not a size"),
        ("templates.short.default.cpus", "9", "contradicts itself"),
    ],
)
def test_invalid_setting_is_rejected(key, value, message):
    with pytest.raises(InputError, match=message):
        EXAMPLE.with_setting(key, value)
