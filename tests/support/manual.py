"""Extract and run the code blocks of the manual."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", (DOCS / page).read_text(), re.M | re.S)


def run_page(page, directory, example=None):
    """Run the page's `sh` blocks in one shell, and return their combined stdout and stderr.

    `example` names a directory in examples/, beside DOCS, whose files are first copied to `directory`.
    """
    if example:
        shutil.copytree(DOCS.parent / "examples" / example, directory, dirs_exist_ok=True)
    script = "".join(read_code_blocks(page, "sh"))
    script = re.sub(
        r"^(.*?) +# exits with (\d+)$", r"code=0; \1 || code=$?; test $code = \2", script, flags=re.M
    )
    result = subprocess.run(
        ["bash", "-e", "-c", script],
        cwd=directory,
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=100,
        check=False,
    )
    assert result.returncode == 0, result.stdout
    return result.stdout
