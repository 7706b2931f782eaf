"""Checks that the resource sums of nodes, owners and the farm equal what the claims hold."""

from collections import Counter
from collections.abc import Iterable, Iterator

from farm.model.limits import GPU_UNITS
from farm.store.connection import StoreConnection
from farm.store.invariants.reading import read_atomically, read_node_names, unpack_active_claims
from farm.store.packing import unpack
lazy from farm.store.schema.records import ClaimRecord, FarmRecord, LuaMap, NodeRecord, OwnerRecord


def _sum_resources(amounts: Iterable[LuaMap[int]]) -> dict[str, int]:
    return dict(sum((Counter(dict(amount)) for amount in amounts), Counter[str]()))


def _sum_cpus(claims: Iterable[ClaimRecord]) -> int:
    return sum(dict(claim["resources"]).get("cpus", 0) for claim in claims)


def _sum_loans(claims: list[ClaimRecord]) -> dict[str, int]:
    lent = _sum_cpus(claim for claim in claims if "lending" in claim)
    borrowed = sum(claim.get("borrowed_cpus", 0) for claim in claims)
    return {"lent": lent, "borrowed": borrowed, "overlap": min(lent, borrowed)}


def _select_claims(claims: list[ClaimRecord], quota_class: str) -> list[ClaimRecord]:
    return [claim for claim in claims if claim.get("quota_class") == quota_class]


def _check_quota_totals(
    farm: FarmRecord, owners: list[OwnerRecord], claims: list[ClaimRecord]
) -> Iterator[str]:
    counted = _select_claims(claims, "counted")
    held = _sum_resources(claim["resources"] for claim in counted)
    expected = (
        held.get("mem", 0),
        held.get("gpus", 0) * GPU_UNITS + sum(claim.get("gpu_share", 0) for claim in counted),
        _sum_cpus(_select_claims(claims, "preemptible")),
    )
    totals = (
        sum(owner.get("mem", 0) for owner in owners),
        sum(owner.get("gpus", 0) for owner in owners),
        sum(owner.get("preemptible_cpus", 0) for owner in owners),
    )
    if totals != expected:
        yield f"the owners count {totals} of memory, GPU units and preemptible CPUs, not {expected}"
    if sum(owner.get("lent_cpus", 0) for owner in owners) > _sum_loans(claims)["lent"]:
        yield "the owners count more lent CPUs than their claims lend"
    preemptible = {(claim["node"], claim["runner"]) for claim in _select_claims(claims, "preemptible")}
    for name, preemption in farm.get("preemptions", {}).items():
        if not preemptible.issuperset((name, runner) for runner in preemption["runners"]):
            yield f"node {name} preempts a claim that has ended or is not preemptible"


def _check_node(node: NodeRecord, claims: list[ClaimRecord]) -> Iterator[str]:
    loans = _sum_loans(claims)
    if loans != node.get("loans", _sum_loans([])):
        yield f"counts the loans {node.get('loans')}, but its claims have {loans}"
    held = Counter(_sum_resources(claim["resources"] for claim in claims))
    shares = _sum_resources(
        {claim["gpus"][0]: claim["gpu_share"]} for claim in claims if "gpu_share" in claim
    )
    held["gpus"] += len(shares)
    if shares != node.get("gpu_shares", {}):
        yield f"counts the GPU shares {node.get('gpu_shares')}, but its claims hold {shares}"
    if any(units > GPU_UNITS or gpu in dict(node["busy_gpus"]) for gpu, units in shares.items()):
        yield f"has over-committed a shared GPU: {shares}"
    if len(_select_claims(claims, "preemptible")) != node.get("preemptible_count", 0):
        yield "has a count of preemptible tasks that disagrees with its claims"
    used = dict(held - Counter(cpus=loans["overlap"]))
    if used != dict(node["used"]) or len(claims) != node["claim_count"]:
        yield f"counts {node['used']} in {node['claim_count']} claims, but they hold {used}"
    # A lender can resume before its borrower has ended.
    not_borrowed = Counter(used) - Counter(cpus=loans["borrowed"] - loans["overlap"])
    if any(amount > node["capacity"].get(resource, 0) for resource, amount in not_borrowed.items()):
        yield f"is over-committed: {used} of {node['capacity']}"
    gpus = [gpu for claim in claims if "gpu_share" not in claim for gpu in claim.get("gpus", ())]
    if sorted(gpus) != sorted(dict(node["busy_gpus"])):
        yield f"has GPUs {list(node['busy_gpus'])} busy, but its claims hold {gpus}"
    tags = Counter(tag for claim in claims for tag in claim.get("tags", ()))
    if any(tags[tag] > limit for claim in claims for tag, limit in claim.get("tags", {}).items()):
        yield "runs more tasks with one tag than --per-node allows"
    if tags != {tag: usage["count"] for tag, usage in dict(node["tags"]).items()}:
        yield f"counts tags {node['tags']}, but its claims hold {dict(tags)}"


def check_allocations(connection: StoreConnection) -> Iterator[str]:
    """Yield each sum that differs from the claims."""
    names = read_node_names(connection)
    packed_farm, packed_nodes, packed_owners, lenders, *claim_hashes = read_atomically(
        connection,
        ("HGET", "farm:meta", "state"),
        ("HVALS", "farm:nodes"),
        ("HVALS", "farm:owners"),
        ("SMEMBERS", "farm:lenders"),
        *(("HGETALL", f"farm:claims:{name}") for name in names),
    )
    if len(packed_nodes) != len(names):
        return  # A node joined between the two reads, so its claims are missing.
    farm: FarmRecord = unpack(packed_farm)
    owners: list[OwnerRecord] = list(map(unpack, packed_owners))
    claims = unpack_active_claims(claim_hashes)
    for node in map(unpack, packed_nodes):
        node_claims = [claim for claim in claims if claim["node"] == node["name"]]
        yield from (f"node {node['name']} {problem}" for problem in _check_node(node, node_claims))
    if _sum_resources(claim.get("farm_resources", {}) for claim in claims) != dict(farm["used"]):
        yield "the farm-wide resources in use disagree with the claims"
    expected = {f"{claim['node']} {claim['runner']}".encode() for claim in claims if "lending" in claim}
    lender_count = sum(owner.get("lender_count", 0) for owner in owners)
    if set(lenders) != expected or not len(expected) == lender_count == farm.get("lender_count", 0):
        yield "the index or the counts of lenders disagree with the claims"
    yield from _check_quota_totals(farm, owners, claims)
    if sum(owner["cpus"] for owner in owners) != _sum_cpus(claims):
        yield "the owners' slots disagree with the claims"
