"""Calls that use Python 3.15's features, from a script whose definitions are pickled by value."""

import ast
import os
import subprocess
import sys

import cloudpickle

import farm
from tests.support.manual import ROOT


def test_script_features_behave_as_they_do_locally(shared_cluster, tmp_path):
    package = tmp_path / "node_packages" / "node_only"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "values.py").write_text("ANSWER = 42")
    command = [sys.executable, "-P", ROOT / "tests/support/current_python.py", package.parent]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"FARM_URL": shared_cluster.url}, check=True)


def test_module_sentinels_and_lazy_imports(shared_cluster, tmp_path, monkeypatch):
    (tmp_path / "by_reference.py").write_text(
        "_UNSET = sentinel('UNSET')\nclass A:\n  AUTO = sentinel('AUTO')"
    )
    (tmp_path / "by_value.py").write_text("lazy from math import tau\ndef get_tau(): return tau")
    monkeypatch.syspath_prepend(tmp_path)
    by_reference, by_value = __import__("by_reference"), __import__("by_value")
    (tmp_path / "by_value.py").unlink()
    cloudpickle.register_pickle_by_value(by_value)
    try:
        with farm.Executor(client=shared_cluster.client) as executor:
            sentinels = by_reference._UNSET, by_reference.A.AUTO
            assert executor.submit(lambda: sentinels == (by_reference._UNSET, by_reference.A.AUTO)).result()
            assert executor.submit(lambda: int(by_value.get_tau())).result() == 6
    finally:
        cloudpickle.unregister_pickle_by_value(by_value)
        del sys.modules["by_reference"], sys.modules["by_value"]


def test_pickling_package_needs_only_the_standard_library_and_public_cloudpickle():
    allowed = {*sys.stdlib_module_names, "cloudpickle", "farm_pickling"}
    for path in ROOT.glob("farm_pickling/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Import(names=names):
                    assert {alias.name for alias in names} <= allowed, path
                case ast.ImportFrom(module=module):
                    assert module.partition(".")[0] in allowed - {"cloudpickle"}, path
                case ast.Attribute(value=ast.Name(id="cloudpickle"), attr=name):
                    assert name in ("Pickler", "list_registry_pickle_by_value"), path
