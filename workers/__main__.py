"""`python -P -m workers OPTIONS`: run a node of the farm at FARM_URL. OPTIONS is NodeOptions as JSON."""

import atexit
import json
import logging
import os
import sys
import time

from farm.errors import FarmError, RefusedError
from farm.model.node import NodeOptions
lazy from workers import recovery
lazy from workers.cgroups import remove_cgroup
lazy from workers.node import Node
lazy from workers.supervisor import Supervisor


def main() -> int:
    """Run the node until it is stopped."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("workers").setLevel(logging.INFO)
    try:
        if sys.platform != "linux":
            raise RefusedError("a node needs Linux. Set FARM_URL to submit to a farm on a Linux host.")
        options = {name: value for name, value in json.loads(sys.argv[1]).items() if value is not None}
        environment = dict(os.environ)
        node = Node.start(os.environ["FARM_URL"], NodeOptions(**options))
        atexit.register(remove_cgroup, node.cgroup)
        recovery.recover_and_register(node)
        supervisor = Supervisor(node)
        status = supervisor.run()
        if supervisor.must_restart:
            if node.expires_at is not None:
                options["lifetime"] = node.expires_at - time.monotonic()
            os.execve(sys.executable, [*sys.orig_argv[:-1], json.dumps(options)], environment)
        return status
    except FarmError as error:
        print(f"farm: {error}", file=sys.stderr)
        return error.exit_code


if __name__ == "__main__":
    sys.exit(main())
