"""Every request type has a handler and a contract test."""

from importlib import import_module
from pathlib import Path

from farm.protocol.codec import get_request_types
from farm.service.dispatch import get_handler


def test_every_request_type_has_a_handler():
    assert all(callable(get_handler(request_type)) for request_type in get_request_types().values())


def test_every_request_type_has_a_contract_test():
    modules = [
        import_module(f"tests.contract.{path.stem}") for path in Path(__file__).parent.glob("test_*.py")
    ]
    tests = [test for module in modules for name, test in vars(module).items() if name.startswith("test_")]
    covered = {each.__name__ for test in tests for each in getattr(test, "covered_types", ())}
    assert covered == set(get_request_types())
