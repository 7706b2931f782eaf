"""Mistaken configuration is refused, and `config apply` reports what it removes."""

import pytest

from farm import Config, InputError
from farm.embedded.settings import get_configured_url


@pytest.mark.parametrize(
    "key",
    [
        "owners.ann.cpus",
        "resources.matlab.count",
        "groups.fast.nodes",
        "templates.short.limt.cpus",
        "templates.short.limit.resource.matlab.count",
    ],
)
def test_unknown_key_is_not_taken_as_a_dotted_name(key):
    with pytest.raises(InputError, match=f"unknown key '{key}'"):
        Config().with_setting(key, "2")


def test_dotted_name_needs_quotes_only_when_new():
    config = Config().with_setting('owners."ann.lee"', "2").with_setting("queues.long.q", "all")
    assert (config.owner_limits, config.queues) == ({"ann.lee": 2}, {"long.q": "all"})
    assert config.with_setting("owners.ann.lee", "3").owner_limits == {"ann.lee": 3}
    config = config.with_setting('templates."a.limit".limit.cpus', "2")
    assert config.templates["a.limit"].limit == {"cpus": 2}


def test_stored_mistaken_name_loads_and_can_be_removed():
    config = Config.from_dict({"owner_limits": {"ann.cpus": 2}, "resources": {"reruns": 1}})
    assert config.with_setting("lease", "5m").owner_limits == {"ann.cpus": 2}
    assert config.with_setting("owners.ann.cpus", "").owner_limits == {}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "sets nothing"),
        ("\ufeff# lease = '5m'\n", "sets nothing"),
        ("url = 'redis://head'\n[groups]\n", "sets nothing"),
        ("[groups]\nfast = 'a'\nlease = '5m'\n", r"lease stands in the table \[groups\]"),
        ("[owners]\nreruns = 5\n", r"reruns stands in the table \[owners\]"),
        ("[owners]\nann.cpus = 2\n", "owners.ann"),
        ("[groups.fast]\nnodes = ['a']\n", "groups.fast"),
        ("[group]\nfast = 'a'\n", "did you mean 'groups'"),
    ],
)
def test_mistaken_file_is_refused(tmp_path, text, message):
    (tmp_path / "farm.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        Config.from_file(tmp_path / "farm.toml")


@pytest.mark.parametrize(
    ("text", "message"),
    [("urll = 'redis://head'", "did you mean 'url'"), ("[groups]\nurl = 'redis://head'", "url stands in")],
)
def test_mistaken_user_file_does_not_select_the_embedded_farm(tmp_path, monkeypatch, text, message):
    monkeypatch.delenv("FARM_URL", raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "farm").mkdir()
    (tmp_path / "farm/farm.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        get_configured_url()


def test_apply_prints_removed_and_changed_keys(cluster, tmp_path):
    limits = {"short": {"limit": {"cpus": 8, "gpus": 1}}}
    document = {"reruns": 1, "resources": {"matlab": 5}, "owners": {"ann.lee": 2}, "templates": limits}
    cluster.client.apply_config(previous := Config.from_document(document))
    (tmp_path / "new.toml").write_text("")
    assert "sets nothing" in cluster.run_cli("config", "apply", "new.toml", check=2).stderr
    assert cluster.client.config() == previous
    (tmp_path / "new.toml").write_text("resources.matlab = 5\ntemplates.short.limit.cpus = 4\n")
    assert cluster.run_cli("config", "apply", "new.toml").stdout.splitlines() == [
        "changed reruns from 1 to 3",
        'removed owners."ann.lee" = 2',
        "changed templates.short.limit.cpus from 8 to 4",
        "removed templates.short.limit.gpus = 1",
    ]
