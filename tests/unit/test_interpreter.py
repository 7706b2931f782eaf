import os

from workers.python.interpreter import Interpreter


def test_journal_is_created_without_os_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    inherited = []

    def spawn(descriptors):
        inherited.extend(os.get_inheritable(int(descriptor)) for descriptor in descriptors)
        return 0

    Interpreter(spawn, []).close()
    assert inherited == [True, True]
