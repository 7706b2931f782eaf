"""Allocations whose size depends on the node."""

import pytest

from farm.errors import InputError
from farm.model.config import Config
from farm.model.job.options import parse_options
from farm.model.job.scheduling import apply_alterations, resolve_scheduling

GIB = 2**30


def get_usage(client):
    (node,) = client.nodes()
    return node.used_slots, node.used_mem // GIB


def test_exclusive_task_gets_all_gpus_and_memory_for_all_cpus(client, simulate):
    node = simulate("n1", 4, gpus=["0", "1"])
    client.submit(["true"], exclusive=True, mem="1G", mem_per_cpu="1G")
    assert node.claim().claim.gpus == ["0", "1"]
    assert get_usage(client) == (4, 4)


@pytest.mark.parametrize(
    ("max_cpus", "gib_per_cpu", "expected"), [(4, 1, (5, 4)), (99, 1, (8, 7)), (99, 5, (4, 15))]
)
def test_max_cpus_takes_what_is_free(client, simulate, max_cpus, gib_per_cpu, expected):
    node = simulate("n1", 8, mem=16 * GIB)
    client.submit(["true"])
    node.claim()
    client.submit(
        ["true"], cpus=2, max_cpus=max_cpus, mem=2 * gib_per_cpu * GIB, mem_per_cpu=gib_per_cpu * GIB
    )
    node.claim()
    assert get_usage(client) == expected


def test_reserved_memory_is_allocated_but_is_no_limit(client, simulate):
    job = client.submit(["true"], reserved_mem="3G")
    simulate("n1").claim()
    assert get_usage(client) == (1, 3) and job.steps()[0].terms.mem == 0


def test_templates_and_fixed_amounts_bound_variable_ones():
    config = Config.from_document({"templates": {"default": {"limit": {"cpus": 6, "mem": "8G"}}}})
    requested = parse_options({"cpus": 2, "max_cpus": 16, "mem": "2G", "mem_per_cpu": "1G"})
    assert resolve_scheduling(requested, config).max_cpus == 6
    assert resolve_scheduling(requested | {"mem_per_cpu": 2 * GIB}, config).max_cpus == 4
    assert resolve_scheduling(apply_alterations(requested, cpus=3), config).max_cpus is None
    for option in ({"exclusive": True}, {"reserved_mem": 9 * GIB}):
        with pytest.raises(InputError, match="limits --mem to 8G"):
            resolve_scheduling(requested | option, config)


def test_quotas_bound_variable_allocations(client, simulate):
    node = simulate("n1", 8, gpus=["0", "1"])
    client.apply_config(Config.from_document({"quotas": {"default": {"gpus": 1, "mem": "3G"}}}))
    exclusive = client.submit(["true"], exclusive=True)
    assert node.claim() is None
    exclusive.cancel()
    client.submit(["true"], max_cpus=8, mem="1G", mem_per_cpu="1G")
    node.claim()
    assert get_usage(client) == (3, 3)
