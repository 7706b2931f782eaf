"""Check farm's guarantees with many repetitions or at full scale. Each case runs on a new farm."""

import argparse
import contextlib
import importlib
import os
import pkgutil
import random
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import farm
from tests import soak
from tests.support.cluster import Cluster
from tests.support.server import RedisServer

CASES = {
    module.name: importlib.import_module(f"{soak.__name__}.{module.name}")
    for module in pkgutil.iter_modules(soak.__path__)
    if not module.name.startswith("_")
}


@contextlib.contextmanager
def create_cluster():
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="farm-soak-")))
        server = stack.enter_context(contextlib.closing(RedisServer()))
        stack.enter_context(contextlib.chdir(directory))
        os.environ.update(FARM_URL=server.url, FARM_HOME=str(directory / "home"))
        cluster = Cluster(server, stack.enter_context(farm.Client()), directory)
        stack.callback(cluster.kill_nodes)
        yield cluster
        assert cluster.client.check() == []
        for name in cluster.nodes:
            assert "Traceback" not in cluster.read_node_log(name), cluster.read_node_log(name)


def main():
    titles = [f"  {name:12}{case.__doc__.splitlines()[0]}" for name, case in CASES.items()]
    parser = argparse.ArgumentParser(
        prog="scripts/soak",
        description=__doc__,
        epilog="\n".join(["cases:", *titles]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="CASE", help="the cases to run (default: all)")
    parser.add_argument("--runs", type=int, help="repetition count (default: depends on the case)")
    parser.add_argument("--seed", type=int, default=random.getrandbits(32))
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in CASES]:
        parser.error(f"unknown case {unknown[0]!r}; choose from {', '.join(CASES)}")
    # Raise KeyboardInterrupt on SIGTERM, so that the nodes and the store are stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    failed = False
    for name in arguments.names or CASES:
        case, started_at, result = CASES[name], time.monotonic(), "passed"
        runs = arguments.runs or case.RUNS
        print(f"{name}: --runs {runs} --seed {arguments.seed}", flush=True)
        try:
            with create_cluster() as cluster:
                case.run(cluster, runs, random.Random(arguments.seed))
        except Exception:
            traceback.print_exc()
            failed, result = True, "FAILED"
        print(f"{name}: {result} in {time.monotonic() - started_at:.0f} s", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
