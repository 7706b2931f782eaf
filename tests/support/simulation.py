import os

from farm.store import attempts, nodes
from farm.store.attempts import AttemptRecord
from farm.store.claims import Claimant
from farm.store.connection import StoreConnection
from farm.store.nodes import NodeRegistration


class SimulatedNode:
    """A node that uses the real store but runs no process, so that the test decides every outcome."""

    def __init__(self, url, name="n1", slots=2, groups=(), mem=2**34, gpus=(), resources=None, lifetime=None):
        self.name, self.connection = name, StoreConnection(url)
        self.member = NodeRegistration(
            name, name, name, 1, "/nowhere", slots, mem, gpus, resources or {}, groups
        )
        nodes.register_node(self.connection, self.member, lifetime)
        self.send_heartbeat()

    def send_heartbeat(self):
        return nodes.send_heartbeat(self.connection, self.member, consuming=True, worker_pid=None)

    def claim(self, dispatch_message=None):
        """Return a new runner with its claim, or None if the store has no task for this node."""
        runner = SimulatedRunner(self)
        return runner if runner.commit(claim_next=True, dispatch_message=dispatch_message) else None

    def claim_all(self):
        return list(iter(self.claim, None))

    def run_all(self, outcome=lambda claim, ordinal: "succeeded"):
        """Claim and commit until nothing is left. Returns (job, ordinal) of each task, in order."""
        ran, runner = [], self.claim()
        while runner and (claim := runner.claim):
            ran += [(claim.job, ordinal) for ordinal in claim.ordinals if claim.kind == "task"]
            runner.commit(*(outcome(claim, ordinal) for ordinal in claim.ordinals), claim_next=True)
            # On a loaded machine a long run would exceed the timeout after which a node is silent.
            if runner.serial % 500 == 0:
                self.send_heartbeat()
        return ran


class SimulatedRunner:
    def __init__(self, node):
        self.node, self.claimant = node, Claimant(node.connection, node.name, os.urandom(5).hex())
        self.claim, self.serial, self.result = None, 0, None

    def reports(self, outcomes):
        """Return reports with `outcomes` for the claim's first tasks."""
        tasks = zip(self.claim.ordinals, self.claim.numbers, outcomes, strict=False) if self.claim else ()
        return [
            attempts.build_report(
                AttemptRecord(ordinal, number, outcome, int(outcome == "exit"), None, 0, 1, 1, None, 0, 0),
                self.result,
            )
            for ordinal, number, outcome in tasks
        ]

    def commit(self, *outcomes, **options):
        """Close the claim with `outcomes`, in order, and requeue its other tasks. Return the next claim."""
        self.serial += 1
        close_serial = self.claim and self.claim.serial
        options.setdefault("batch_window", 25_000)
        self.claim = self.claimant.commit_and_claim(
            close_serial, self.reports(outcomes), serial=self.serial, **options
        )
        return self.claim

    def renew(self, *outcomes):
        """Report `outcomes` for the first tasks and renew the lease for the next. Return the decision."""
        current = self.claim.ordinals[len(outcomes)]
        return self.claimant.renew_lease(self.claim.serial, current, self.reports(outcomes))[0]
