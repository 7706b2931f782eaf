"""Read TOML with a size limit, and report errors as InputError."""

from typing import Any
lazy import tomllib

from farm.errors import InputError
from farm.model import limits
from farm.model.units import format_size


def read_toml(path: str) -> dict[str, Any]:
    """Parse the file at `path`. Error messages omit the path, which the caller adds."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(limits.TOML_BYTES + 1)
    except OSError as error:
        raise InputError(f"{error.strerror}; give a file that you can read") from None
    except UnicodeDecodeError:
        raise InputError("the file is not UTF-8 text; save it as UTF-8") from None
    if len(text) > limits.TOML_BYTES:
        raise InputError(
            f"the file is over {format_size(limits.TOML_BYTES)}; move long lists into separate files"
        )
    return parse_toml(text)


def parse_toml(text: str) -> dict[str, Any]:
    """Parse `text`. Floats are returned as strings, so that `1e-4` keeps its notation."""
    try:
        return tomllib.loads(text, parse_float=lambda number: number.replace("_", ""))
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid TOML: {error}; check the quotes and brackets there") from None
