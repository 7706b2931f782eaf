"""`python -P -m farm.server OPTIONS`: run a server of the farm at FARM_URL. OPTIONS is JSON."""

import json
import logging
import os
import sys

from farm.errors import FarmError
from farm.model.server import ServerOptions
from farm.server.process import run_server


def main() -> int:
    """Run the server until SIGTERM or SIGINT arrives."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("farm.server").setLevel(logging.INFO)
    try:
        run_server(os.environ["FARM_URL"], ServerOptions(**json.loads(sys.argv[1])))
    except FarmError as error:
        print(f"farm: {error}", file=sys.stderr)
        return error.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main())
