"""Install conda-forge's Redis server: `python -m farm.embedded.fetch PREFIX`."""

import asyncio
import sys
import tempfile
from pathlib import Path

from rattler import Gateway, VirtualPackage, install, solve

from farm.embedded.redis_binary import FETCHED_MAJOR


async def install_server(prefix: Path) -> None:
    """Install the server and its libraries into `prefix`, and delete the downloads."""
    with tempfile.TemporaryDirectory(prefix="download-", dir=prefix.parent) as downloads:
        records = await solve(
            ["conda-forge"],
            [f"redis-server {FETCHED_MAJOR}.*"],
            gateway=Gateway(cache_dir=Path(downloads, "index")),
            virtual_packages=VirtualPackage.detect(),
        )
        await install(records, prefix, cache_dir=Path(downloads, "packages"), show_progress=False)


if __name__ == "__main__":
    try:
        asyncio.run(install_server(Path(sys.argv[1])))
    except Exception as error:  # rattler's errors have no common base.
        sys.exit(str(error).partition("\n")[0])
