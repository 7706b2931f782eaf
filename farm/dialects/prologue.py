"""Generate the bash prologue that runs on the node and then executes the script's interpreter."""

import os
import re
import shlex
import sys
from zlib import crc32

from farm.dialects.commands import COMMANDS
from farm.dialects.patterns import PathPattern, to_shell_word
from farm.isolation import get_python_flags

PROLOGUE_VARIABLE = "FARM_PROLOGUE"
"""The environment variable that contains the prologue."""
SHIM_PATH_ENTRY = re.compile(r"(?<![^:])[^:]*/farm-shims-[0-9a-f]{8}:")
"""Matches the directory that the prologue adds to PATH."""
_MODULE_VARIABLES = r"BASH_FUNC_(module|ml|_module_raw)%%|MODULE(PATH|SHOME|S_CMD)|LMOD_(CMD|DIR)"
_SOURCE_PROFILES = """\
farm_kept=$(export -p) farm_directory=$PWD farm_words=("$@")
[ ! -r /etc/profile ] || . /etc/profile
for farm_name in ~/.bash_profile ~/.bash_login ~/.profile; do
  [ ! -r "$farm_name" ] || { . "$farm_name"; break; }
done
farm_path=$PATH; eval "$farm_kept" 2>/dev/null; PATH=$farm_path
set -- "${farm_words[@]}"; builtin cd -- "$farm_directory" || exit"""


def get_module_variables() -> dict[str, str]:
    """Return the submitter's environment variables that the `module` command requires."""
    return {name: value for name, value in os.environ.items() if re.fullmatch(_MODULE_VARIABLES, name)}


def build_profile_lines(path: str, *, prefer_submitter_path: bool, source_profiles: bool) -> list[str]:
    """Return lines that restore `path` and export all functions after the login profiles have run.

    With `source_profiles`, the prologue sources the profiles itself instead of a login shell, and then
    restores the job's directory and variables.
    """
    path = shlex.quote(path)
    return [
        *[_SOURCE_PROFILES] * source_profiles,
        f'[ "$PATH" = {path} ] || PATH='
        + (f'{path}:"$PATH"' if prefer_submitter_path else f'"$PATH":{path}'),
        'for farm_name in $(compgen -A function); do export -f -- "$farm_name"; done 2>/dev/null',
    ]


def build_shim_lines(functions: list[str]) -> list[str]:
    """Return lines that put the schedulers' commands on PATH.

    The commands in `functions` are also defined as shell functions, which survive a reset of PATH. The shims
    are written next to FARM_RESULT, in a directory that only one task uses at a time.
    """
    python, first_command, *other_commands = shlex.quote(sys.executable), *COMMANDS
    command = f"{python} {get_python_flags()} -m farm"
    # Use bash, because sh may drop exported functions such as `module` from the environment.
    shim = shlex.quote(f'#!/usr/bin/env bash\nexec {command} "${{0##*/}}" "$@"')
    return [
        f"if [ -x {python} ]; then",
        f"farm_bin=${{FARM_RESULT%/*}}/farm-shims-{crc32(os.fsencode(python)):08x}",
        f'[ -x "$farm_bin/{first_command}" ] || (mkdir -p "$farm_bin" && builtin cd "$farm_bin" &&',
        f"for farm_name in {first_command} {' '.join(other_commands)}; "
        f'do printf "%s\\n" {shim} >$farm_name; done &&',
        f"chmod u+x {' '.join(other_commands)} {first_command})",
        "PATH=$farm_bin:$PATH",
        *(f'{name}() {{ {command} {name} "$@"; }}; export -f {name}' for name in functions),
        "fi",
    ]


def build_redirect_lines(stream: str, pattern: PathPattern, *, merged: bool, truncate: bool) -> list[str]:
    """Return lines that redirect `stream` to a path that is completed on the node."""
    redirection = {"stdin": "<", "stdout": ">>", "stderr": "2>>"}[stream] + '"$farm_path"' + " 2>&1" * merged
    prepare_file = 'mkdir -p -- "$(dirname -- "$farm_path")" && ' + ': >"$farm_path" && ' * truncate
    return [
        f"farm_path={to_shell_word(pattern)}",
        f"{prepare_file * (stream != 'stdin')}exec {redirection} || exit",
    ]
