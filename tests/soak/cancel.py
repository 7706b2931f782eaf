"""Cancel two chained arrays by pattern at a random time, for every kind of dependency"""

from tests.support.cancellation import DEPENDENCIES, cancel_chained_arrays

RUNS = 200


def run(cluster, runs, random):
    cluster.start_node("n1", 3)
    for number in range(runs):
        for dependency in DEPENDENCIES:
            cancel_chained_arrays(cluster, dependency, random, by_command=number % 50 == 0)
    print(f"  no task of the second array started in {runs} runs of each of {', '.join(DEPENDENCIES)}")
