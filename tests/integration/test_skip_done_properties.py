"""After any history, a pipeline under `--skip-done` has the results of a run without reuse.

In the model each task writes one file, from its command and from the files of the tasks that it waits for.
Its result is that file. A failure leaves invalid content in it.
"""

import json
from dataclasses import dataclass
from hashlib import blake2b
from itertools import product
from random import Random

import pytest

from farm.store import specs

VALUES = {"x": "abcd", "y": "uv"}


@dataclass
class Step:
    names: tuple[str, ...]
    after: dict[str, bool]
    """The upstream steps, each with True for `after_each` and False for `after`."""


class Pipeline:
    def __init__(self, random):
        self.random, self.steps = random, {}
        for name in "pqrs"[: random.randint(2, 4)]:
            names = random.choice([(), ("x",), ("x",), ("y",), ("x", "y")])
            upstream_names = random.sample(list(self.steps), min(len(self.steps), random.randint(1, 2)))
            shared = {
                upstream: bool(set(names) & set(self.steps[upstream].names)) for upstream in upstream_names
            }
            self.steps[name] = Step(
                names, {upstream: shared[upstream] and random.random() < 0.7 for upstream in upstream_names}
            )
        self.versions, self.values = dict.fromkeys(self.steps, 0), {"x": ["a", "b"], "y": ["u"]}

    def mutate_definition(self):
        if self.random.random() < 0.5:
            self.versions = self.versions | {self.random.choice(list(self.steps)): self.random.randrange(2)}
        else:
            name = self.random.choice("xxy")
            count = self.random.randint(1, len(VALUES[name]))
            self.values = self.values | {name: self.random.sample(VALUES[name], count)}

    def build_options(self):
        return {
            name: {
                "command": ["make", name, str(self.versions[name])],
                "grid": {key: self.values[key] for key in step.names} or None,
                "after": [upstream for upstream, is_paired in step.after.items() if not is_paired] or None,
                "after_each": [upstream for upstream, is_paired in step.after.items() if is_paired] or None,
            }
            for name, step in self.steps.items()
        }

    def list_points(self, name, values):
        names = self.steps[name].names
        return [dict(zip(names, row, strict=True)) for row in product(*map(values.get, names))]

    def compute_output(self, name, params, versions, values, files):
        inputs = sorted(
            files.get(get_output_path(upstream, point), "missing")
            for upstream, is_paired in self.steps[name].after.items()
            for point in self.list_points(upstream, values)
            if not is_paired or all(params.get(key, value) == value for key, value in point.items())
        )
        return blake2b(
            repr((get_output_path(name, params), versions[name], inputs)).encode(), digest_size=4
        ).hexdigest()

    def compute_expected_files(self):
        files = {}
        for name in self.steps:
            for params in self.list_points(name, self.values):
                files[get_output_path(name, params)] = self.compute_output(
                    name, params, self.versions, self.values, files
                )
        return files


def get_output_path(step, params):
    return step + "".join(params[name] for name in VALUES if name in params)


class Simulation:
    def __init__(self, client, node, seed):
        self.client, self.node, self.random, self.name = client, node, Random(seed), f"seed{seed}"
        self.pipeline, self.files, self.jobs, self.history = Pipeline(self.random), {}, {}, []

    def run_tasks(self, failure_probability=0, cancel_probability=0):
        """Run all runnable tasks, and return their count."""
        self.node.send_heartbeat()
        executed, runner = [], self.node.claim()
        while runner and (claim := runner.claim):
            step = specs.load_step(self.node.connection, claim.spec).name
            versions, values = self.jobs[claim.job]
            params, fails = (
                self.pipeline.list_points(step, values)[claim.ordinals[0]],
                self.random.random() < failure_probability,
            )
            output = (
                "invalid"
                if fails
                else self.pipeline.compute_output(step, params, versions, values, self.files)
            )
            self.files[get_output_path(step, params)], runner.result = (
                output,
                json.dumps({"made": output}).encode(),
            )
            executed.append(get_output_path(step, params) + "!" * fails)
            if self.random.random() < cancel_probability:
                self.files[get_output_path(step, params)] = "incomplete"
                runner.commit("requeued")
                self.client.job(claim.job).cancel()
                executed.append("cancelled")
                break
            runner.commit("exit" if fails else "succeeded", claim_next=True)
        self.history.append(f"  ran {executed}")
        return len(executed)

    def submit_job(self, skip_done=True):
        job = self.client.submit_steps(self.pipeline.build_options(), name=self.name, skip_done=skip_done)
        self.jobs[job.id] = self.pipeline.versions, self.pipeline.values
        self.history.append(f"job {job.id}: {self.jobs[job.id]} {skip_done=}")
        return job

    def check_results(self):
        job = self.submit_job()
        self.run_tasks()
        actual = {
            get_output_path(row["step"], {k: v for k, v in row.items() if v}): row["made"]
            for row in job.results()
        }
        assert actual == self.pipeline.compute_expected_files(), "\n".join(
            [str(self.pipeline.steps), *self.history]
        )

    def apply_random_action(self):
        action = self.random.choice(["check", "check", "check", "fail", "cancel", "no reuse", "retry"])
        if action == "retry" and self.jobs:
            job, step = self.random.choice(list(self.jobs)), self.random.choice(list(self.pipeline.steps))
            self.history.append(f"retry {job}:{step}")
            self.client.select(f"{job}:{step}").filter(state=["failed", "succeeded"]).retry()
            self.run_tasks(failure_probability=0.1)
            return
        for _ in range(self.random.randint(0, 2)):
            self.pipeline.mutate_definition()
        if action == "check":
            self.check_results()
        else:
            self.submit_job(skip_done=action != "no reuse")
            self.run_tasks(
                failure_probability=0.3 * (action == "fail"), cancel_probability=0.3 * (action == "cancel")
            )


@pytest.mark.parametrize("first_seed", range(0, 60, 10))
def test_results_equal_those_of_a_run_without_reuse(server, client, simulate, first_seed):
    server.redis.config_set("appendfsync", "no")
    node = simulate()
    for seed in range(first_seed, first_seed + 10):
        simulation = Simulation(client, node, seed)
        for _ in range(7):
            simulation.apply_random_action()
        simulation.check_results()
        simulation.submit_job()
        assert simulation.run_tasks() == 0, "\n".join([str(simulation.pipeline.steps), *simulation.history])


def test_a_retry_that_read_a_newer_jobs_files_is_not_reused(client, simulate):
    simulation = Simulation(client, simulate(), 0)
    pipeline = simulation.pipeline
    pipeline.steps = {"p": Step(("x",), {}), "q": Step(("x",), {"p": True})}
    for version in (0, 1):
        pipeline.versions = {"p": version, "q": 0}
        simulation.check_results()
    client.select("1:q", state="succeeded").retry()
    assert simulation.run_tasks() == 2
    pipeline.versions = {"p": 0, "q": 0}
    simulation.check_results()
