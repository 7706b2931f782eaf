"""Random histories on the real store, compared after every action with a reference model."""

import os
from collections import Counter

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import farm
from farm.model.records import Change
from farm.service.selection_reader import read_selected_steps
from farm.store import connection, nodes, operations
from tests.support.reference_model import CONDITIONS, FINAL, UNSTARTED, Model, Step, Task, all_succeeded
from tests.support.simulation import SimulatedNode

KINDS = ("after", "after_any", "after_fail", "each", "each", "by_group", "by_group", "some", "one_fails")
DEPTH = int(os.environ.get("STATE_MACHINE_DEPTH", "1"))
OUTCOMES = st.sampled_from(["succeeded", "succeeded", "succeeded", "exit", "exit", "requeued"])
NUMBER = st.integers(0, 1000)


class History(RuleBasedStateMachine):
    """Every step sweeps `g` over a and b, and `n` over one of `widths`."""

    def __init__(self, server, widths):
        super().__init__()
        server.redis.flushall()
        self.client, self.widths, self.model = farm.Client(server.url), widths, Model()
        self.node, self.runners = SimulatedNode(server.url, slots=4), []
        self.ids = {}

    def teardown(self):
        try:
            assert self.client.check() == []
        finally:
            self.client.close()
            self.node.connection.close()

    def draw_step(self, data):
        return self.model.steps[data.draw(st.integers(0, len(self.model.steps) - 1))]

    def draw_dependency(self, data, step, options):
        up, kind = self.draw_step(data), data.draw(st.sampled_from(KINDS))
        target = up.name if up.job == step.job else f"{up.job}:{up.name}"
        if kind in ("each", "by_group"):
            if "after_each" in options:
                return
            by_index = kind == "each" and len(step.tasks) == len(up.tasks)
            options |= {"after_each": target, "match": ["g", "n"] if by_index else ["g"]}
            key = (lambda task: task.index) if by_index else (lambda task: task.group)
            step.edges.append(self.model.edge(all_succeeded, up.tasks, key))
            return
        option, upstream_tasks = kind if kind in CONDITIONS else "after", up.tasks
        if up.job != step.job and kind == "some":
            option = data.draw(st.sampled_from(["after", "after_any"]))
            target, upstream_tasks = f"{target}.1-2", upstream_tasks[:2]
        elif up.job != step.job and kind == "one_fails":
            option, target, upstream_tasks = "after_fail", f"{target}.1", upstream_tasks[:1]
        elif up.job != step.job and up.job not in self.with_clean_up and data.draw(st.booleans()):
            target = str(up.job)
            upstream_tasks = [task for each in self.model.steps if each.job == up.job for task in each.tasks]
        if option == "after_fail" and up.job == step.job:
            # Such a job can succeed with skipped tasks, which the model's states cannot tell from a fault.
            self.with_clean_up.add(step.job)
        if option == "after_fail" and len(upstream_tasks) > 1:
            self.judged_by_failure.update(upstream_tasks)
        step.edges.append(self.model.edge(CONDITIONS[option], upstream_tasks))
        options.setdefault(option, []).append(target)

    @initialize(data=st.data())
    def begin(self, data):
        self.judged_by_failure, self.with_clean_up = set(), set()
        self.submit(data, 2)

    @precondition(lambda self: len(self.model.steps) < 5)
    @rule(data=st.data(), count=st.integers(1, 2))
    def submit(self, data, count):
        job, steps = self.model.steps[-1].job + 1 if self.model.steps else 1, {}
        for name in ("one", "two")[:count]:
            width, hold = data.draw(st.sampled_from(self.widths)), data.draw(st.integers(0, 7)) == 7
            tasks = [Task(n + 1, "ab"[n // width], held=hold) for n in range(2 * width)]
            step = Step(job, name, tasks, retries=data.draw(st.sampled_from([0, 0, 1])), held=hold)
            options = {"command": ["true"], "grid": ["g=a,b", f"n=1..{width}:1"], "retries": step.retries}
            for _ in range(data.draw(st.sampled_from([1, 1, 2, 0])) if self.model.steps else 0):
                self.draw_dependency(data, step, options)
            steps[name] = options | {"hold": hold}
            self.ids[f"{job}:{len(steps)}"] = step
            self.model.steps.append(step)
        assert self.client.submit_steps(steps).id == job
        self.model.update_states()

    def record_claim(self, runner):
        held = nodes.read_node_records(self.node.connection)[0]["claims"]
        step = self.ids[next(each["step"] for each in held if each["runner"] == runner.claimant.runner)]
        return step, [step.tasks[ordinal] for ordinal in runner.claim.ordinals]

    @precondition(lambda self: len(self.runners) < 4)
    @rule()
    def claim(self):
        self.node.send_heartbeat()
        runner = self.node.claim()
        ready = [
            s for s in self.model.steps if any(t.state == "queued" and not t.fixed_state for t in s.tasks)
        ]
        assert bool(runner) == bool(ready)
        if runner:
            step, tasks = self.record_claim(runner)
            assert step.priority == max(each.priority for each in ready)
            for place, (task, number) in enumerate(zip(tasks, runner.claim.numbers, strict=True)):
                assert (task.state, task.fixed_state, number) == ("queued", None, task.attempts + 1)
                task.fixed_state, task.batched = "claimed", place > 0
            self.runners.append(runner)
            self.model.update_states()

    @precondition(lambda self: self.runners)
    @rule(which=NUMBER, outcomes=st.lists(OUTCOMES, max_size=4), tiny=st.booleans())
    def commit(self, which, outcomes, tiny):
        runner = self.runners.pop(which % len(self.runners))
        step, tasks = self.record_claim(runner)
        runner.commit(*outcomes, claim_next=False, task_duration=100 if tiny else 10**6)
        for task, outcome in zip(tasks, [*outcomes, *[None] * len(tasks)], strict=False):
            self.model.report(step, task, outcome)
        self.model.update_states()
        self.drain()

    @precondition(lambda self: len(self.runners) < 4)
    @rule(outcomes=st.lists(OUTCOMES, min_size=1, max_size=8), tiny=st.booleans())
    def work(self, outcomes, tiny):
        for outcome in outcomes:
            before = len(self.runners)
            self.claim()
            if len(self.runners) > before:
                self.commit(-1, [outcome] * 128, tiny)

    def drain(self):
        self.node.connection.drain_work_list({"backlog": True})

    def draw_selection(self, data, states):
        """A selection, its steps and tasks in the model, and whether it takes its steps whole."""
        step = self.draw_step(data)
        way = data.draw(st.sampled_from(["range", "range", "stride", "where", "step", "job", "all"]))
        selector, steps, chosen, where = f"{step.job}:{step.name}", [step], lambda task: True, {}
        if way in ("range", "stride"):
            first = data.draw(st.integers(1, len(step.tasks)))
            last, stride = data.draw(st.integers(first, len(step.tasks))), 1 + (way == "stride")
            selector += f".{first}-{last}:{stride}"
            chosen = lambda task: task.index in range(first, last + 1, stride)  # noqa: E731
        elif way == "where":
            selector, steps, where = "*", self.model.steps, {"g": "b"}
            chosen = lambda task: task.group == "b"  # noqa: E731
        elif way != "step":
            selector = step.job if way == "job" else "*"
            steps = [each for each in self.model.steps if way == "all" or each.job == step.job]
        tasks = [t for each in steps for t in each.tasks if chosen(t) and (not states or t.state in states)]
        selection = self.client.select(selector, where=where).filter(state=states)
        return selection, steps, tasks, way in ("step", "job", "all") and not states

    @rule(
        data=st.data(),
        action=st.sampled_from(["hold", "release", "release", "cancel"]),
        states=st.sampled_from([(), (), (), ("queued",), ("waiting", "held")]),
    )
    def change(self, data, action, states):
        selection, steps, tasks, whole = self.draw_selection(data, states)
        if action == "cancel" and whole and not self.judged_by_failure.isdisjoint(tasks):
            return  # Whether that counts as a failure is a rule of its own, with its own test.
        reaches = {"hold": {"waiting", "queued"}, "release": {"held"}, "cancel": UNSTARTED | {"running"}}
        exact = not any(task.fixed_state == "claimed" for task in tasks)
        expected = sum(task.state in reaches[action] for task in tasks)
        change = selection.cancel(wait=False) if action == "cancel" else getattr(selection, action)()
        assert change.tasks == expected or not exact
        # A hold on a whole step also covers what is retried later, until anything of the step is released.
        for step in steps if action == "release" or (whole and action == "hold") else ():
            for task in step.tasks if step.held else ():
                task.held = task.fixed_state in (None, "claimed")
            step.held = action == "hold"
        self.model.apply_action(action, tasks)

    @rule(data=st.data(), states=st.sampled_from([("failed",), ("failed",), ("failed", "succeeded")]))
    def retry(self, data, states):
        selection, _, tasks, _ = self.draw_selection(data, states)
        assert selection.retry().tasks == len(tasks)
        self.model.apply_action("retry", tasks)

    @rule(which=NUMBER, priority=st.integers(-1, 1))
    def alter(self, which, priority):
        step = self.model.steps[which % len(self.model.steps)]
        unstarted = sum(task.state in UNSTARTED for task in step.tasks)
        assert self.client.select(f"{step.job}:{step.name}").alter(priority=priority).tasks == unstarted
        step.priority = priority if unstarted else step.priority

    @invariant()
    def check_store_matches_model(self):
        selection = self.client.select("*")
        for scope, step in zip(
            read_selected_steps(selection.transport.connection, selection.query),
            self.model.steps,
            strict=True,
        ):
            states = [page.get_state(n) for page, ordinals in scope.read_pages() for n in ordinals]
            wrong = [
                (t.index, got, t.state) for t, got in zip(step.tasks, states, strict=True) if got != t.state
            ]
            assert not wrong[:5], f"{step.job}:{step.name}"
            assert scope.step.status.counts == Counter(states)
        for job in selection.jobs():
            assert job.final == (job.counts.keys() <= FINAL)
            assert job.state != "succeeded" or job.counts.keys() <= {"succeeded", "skipped"}
        if max(self.widths) < 100:
            assert self.client.check() == []


@pytest.fixture
def duplicate_requests(monkeypatch):
    """Send every modifying request twice, as after a lost reply. Recalls are not awaited."""
    evaluate = connection.StoreConnection._call_function

    def evaluate_twice(self, name, *arguments):
        if name in ("submit_job", "commit_and_claim", "start_operation", "drain_work_list"):
            evaluate(self, name, *arguments)
        return evaluate(self, name, *arguments)

    def confirm(link, operation, *, gone):
        reply = link.call_script("confirm_operation", {"id": operation, "wait_for_exit": gone})
        assert reply["applied"]
        return Change(reply["job_count"], reply["task_count"])

    monkeypatch.setattr(connection.StoreConnection, "_call_function", evaluate_twice)
    monkeypatch.setattr(operations, "wait_for_confirmation", confirm)


@pytest.mark.parametrize(
    ("widths", "examples", "moves"),
    [
        pytest.param((1, 2, 2, 4), 50, 30, id="small"),
        pytest.param((2, 4500, 4500), 3, 20, id="past a budget"),
    ],
)
def test_random_history_matches_reference_model(server, duplicate_requests, widths, examples, moves):
    server.redis.config_set("appendfsync", "no")
    run_state_machine_as_test(
        lambda: History(server, widths),
        settings=settings(max_examples=examples * DEPTH, stateful_step_count=moves, phases=[Phase.generate]),
    )
