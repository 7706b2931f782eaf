"""The options of `farm up`, which persist on disk across crashes until `farm down`."""

import json
from pathlib import Path
from typing import NamedTuple

from farm.embedded.settings import write_private
from farm.errors import RefusedError


class FarmOptions(NamedTuple):
    """What the embedded farm's supervisor must run."""

    slots: int | None = None
    gpus: list[str] | None = None
    node: bool = True
    listen: str | None = None
    tls: bool = False
    """Whether the listener uses TLS. Files from before TLS support lack the key, and mean plain TCP."""
    blob_port: int | None = None

    @classmethod
    def load(cls, home: Path) -> FarmOptions:
        """Return the options saved in `home`, or the defaults."""
        try:
            return cls(**json.loads((home / "plan.json").read_text()))
        except FileNotFoundError:
            return cls()
        except ValueError:
            raise RefusedError(f"{home / 'plan.json'} is damaged. `farm down` resets it.") from None

    def save(self, home: Path) -> None:
        """Save these options in `home`."""
        # Defaults are omitted: a supervisor that was started before an upgrade rejects unknown keys.
        options = {key: value for key, value in self._asdict().items() if value != self._field_defaults[key]}
        write_private(home / "plan.json", json.dumps(options))

    @staticmethod
    def delete(home: Path) -> None:
        """Delete the saved options, which restores the defaults."""
        (home / "plan.json").unlink(missing_ok=True)
