"""Nodes come and go over one job and their disks are deleted; all output is read back byte for byte"""

from tests.support.shipping import run_transient_nodes

RUNS = 100
"""The number of nodes."""


def run(cluster, runs, random):
    byte_count = run_transient_nodes(cluster, runs, 4, random)
    print(f"  read back {byte_count:,} bytes from {3 * runs} tasks on {runs} nodes")
