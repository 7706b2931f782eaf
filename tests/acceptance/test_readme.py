"""The examples in README.md behave as it describes."""

import subprocess
import sys

from tests.support.manual import read_code_blocks, run_page


def test_shell_examples(one_node, tmp_path):
    output = run_page("../README.md", tmp_path)
    assert [row["y"] for row in one_node.client.job("squares").results()] == [1, 4, 9, 16, 25]
    assert "\n0.01 2\n" in output
    assert one_node.client.job("shaky").status().counts == {"succeeded": 6, "failed": 3}


def test_python_example(one_node):
    [example] = read_code_blocks("../README.md", "python")
    output = subprocess.run(
        [sys.executable, "-c", example], capture_output=True, text=True, check=True
    ).stdout
    assert output == "{'succeeded': 1000}\n333283335000\n"
