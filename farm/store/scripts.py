"""Build one library of Redis functions from the files in `lua/` and the task state tables.

A file that begins with `#!lua` is a script, which callers name by its file name. Any other file is a module,
which Lua code loads with `require("directory.name")`. Unlike an EVAL script, a library keeps its modules
between calls. Its name contains the digest of its source, so each version of farm runs its own code.
"""

import os
from functools import cache
from typing import NamedTuple

from farm.model.digests import compute_digest
from farm.model.states import TRANSITIONS, VIEWS
from farm.store.formats import FORMAT

PAGE_SIZE = 250
"""The tasks in a page. With its header, a page fits exactly in Redis's 256-byte allocation."""

_DIRECTORY = os.path.join(os.path.dirname(__file__), "lua")


class Library(NamedTuple):
    """A library of Redis functions, in which the script S is the function `name`_S."""

    name: str
    source: str


def get_channel_name(db: int, name: str = "") -> str:
    """Return a pub/sub channel. Redis shares channels between databases, so its name includes `db`."""
    return f"farm:{db}:{name}"


def _format_lua_table(tables: dict[str, dict[str, str]]) -> str:
    rows = (
        name + "={" + ",".join(f'{code}="{target}"' for code, target in table.items()) + "}"
        for name, table in tables.items()
    )
    return "{" + ",".join(rows) + "}"


def _read_sources() -> dict[str, str]:
    """Return the text of each Lua file by its name in the form `directory.name`."""
    sources = {}
    for directory in sorted(entry.name for entry in os.scandir(_DIRECTORY) if entry.is_dir()):
        for name in sorted(os.listdir(f"{_DIRECTORY}/{directory}")):
            if name.endswith(".lua"):
                with open(f"{_DIRECTORY}/{directory}/{name}", "rb", buffering=0) as file:
                    sources[f"{directory}.{name.removesuffix('.lua')}"] = file.readall().decode()
    return sources


def _wrap_source(name: str, source: str) -> str:
    """Return the Lua statement that registers the script or defines the module `name`."""
    if not source.startswith("#!lua"):
        return f'loaders["{name}"] = function()\n{source}end'
    shebang, body = source.split("\n", 1)
    flags = "".join(f'"{flag}"' for flag in shebang.split("flags=")[1:])
    return f'register_script("{name.partition(".")[2]}", {{{flags}}}, function()\n{body}end)'


@cache
def build_library(db: int) -> Library:
    """Return the library for the Redis database number `db`."""
    sources = _read_sources()
    parts = [
        f'local FORMAT, PAGE_SIZE, CHANNEL_PREFIX = {FORMAT}, {PAGE_SIZE}, "{get_channel_name(db)}"',
        f"local TRANSITIONS, VIEWS = {_format_lua_table(TRANSITIONS)}, {_format_lua_table(VIEWS)}",
        sources.pop("core.runtime"),
        *(_wrap_source(name, source) for name, source in sources.items()),
    ]
    code = "\n".join(parts)
    name = f"farm_{compute_digest(code.encode())[:16]}"
    return Library(name, f'#!lua name={name}\nlocal PREFIX = "{name}_"\n{code}')
