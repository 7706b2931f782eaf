"""Jobs of 5 tasks whose template requires one node of ten, with misrouted dispatch messages"""

from tests.support import placement

RUNS = 20_000


def run(cluster, runs, random):
    placement.start_ten_nodes(cluster)
    node = random.choice(placement.NAMES)
    placement.require_nodes(cluster.client, {"group": ["only"]}, [node])
    selection = placement.submit_many(cluster, runs, misrouted=True)
    assert placement.get_task_nodes(cluster, selection) == [node] * 5 * runs
    print(f"  all {5 * runs:,} tasks of {runs:,} jobs ran on {node}", flush=True)
