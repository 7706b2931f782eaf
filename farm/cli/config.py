"""`farm config ...`."""

from pathlib import Path
from typing import Annotated
lazy import shlex

import typer

from farm.cli.listing import get_json_encoder
from farm.cli.selection import connect
from farm.display.warnings import print_warning
from farm.errors import FarmError
from farm.model.config import Config


def apply_config(file: Annotated[Path, typer.Argument(metavar="FILE")]) -> None:
    """Replace the farm's configuration with the content of a TOML file.

    Running nodes apply it immediately. Each key that is removed or changed is printed with its previous
    value. A file that sets nothing is refused.

    Examples:
        farm config apply config/farm.toml
    """
    config, client = Config.from_file(file), connect()
    previous = client.config()
    client.apply_config(config)
    for change in config.describe_changes(previous):
        print(change)
    print_warning(f"applied {file}")


def _complete_key() -> list[str]:
    """Return the settings, each section with a dot, and the keys that the sections have."""
    try:
        config = connect().config()
    except FarmError:
        config = Config()
    return [key for key in config.list_keys() if shlex.quote(key) == key]


def set_config(
    key: Annotated[str, typer.Argument(metavar="KEY", autocompletion=_complete_key)],
    value: Annotated[str, typer.Argument(metavar="VALUE")],
) -> None:
    """Change one setting.

    An empty VALUE removes the key. A new name that contains a dot needs double quotes.

    Examples:
        farm config set lease 5m
        farm config set resources.matlab 10
        farm config set 'owners."ann.lee"' 50
    """
    connect().set_config(key, value)


def show_config(json: Annotated[bool, typer.Option("--json", help="Write JSON.")] = False) -> None:
    """Print the configuration, in the form that `apply` reads.

    Examples:
        farm config show > farm-config.toml
    """
    config = connect().config()
    print(get_json_encoder()(config.to_dict()) if json else config.to_toml().rstrip("\n"))
