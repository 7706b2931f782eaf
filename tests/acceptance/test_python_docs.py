import doctest

import farm
from tests.support.manual import ROOT, read_code_blocks

MANUAL = (ROOT / "docs/python.md").read_text()


def test_the_examples_do_what_they_show(one_node):
    examples = "\n".join(read_code_blocks("python.md", "pycon"))
    names = {"__name__": "__main__"}
    test = doctest.DocTestParser().get_doctest(examples, names, "python.md", None, 0)
    outcome = doctest.DocTestRunner().run(test, clear_globs=False)
    test.globs["client"].close()
    assert (outcome.failed, outcome.attempted) == (0, MANUAL.count("\n>>> "))


def test_every_error_is_listed():
    assert [name for name in farm.__all__ if name.endswith("Error") and f"{name}`" not in MANUAL] == []
