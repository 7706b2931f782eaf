"""The job list and the farm's totals."""

from collections import Counter

from farm.model.states import FINAL_STATES, JOB_STATES
from farm.monitor.charts import compute_throughput
from farm.monitor.metrics import count_slots
from farm.monitor.pages.base import Page, TemplateVariables
from farm.monitor.queries import read_jobs
from farm.protocol.monitoring import SearchJobs

_JOBS_PER_PAGE = 25
_STATES_BY_TAB = {
    "active": set(JOB_STATES) - FINAL_STATES,
    "succeeded": {"succeeded"},
    "failed": {"failed"},
    "cancelled": {"cancelled", "skipped"},
}


class JobsPage(Page):
    template = "farm-jobs.html"

    def read_variables(self) -> TemplateVariables:
        summary, search, tab = (
            self.context.summary,
            self.get_text_argument("q"),
            self.get_text_argument("state"),
        )
        job_ids = self.client.transport.send(SearchJobs(search))
        summaries = summary.jobs.copy()
        # The summary lags by one poll, so a job that it lacks has only just been submitted.
        states = [summaries[job_id].state if job_id in summaries else "queued" for job_id in job_ids]
        state_counts = Counter(states)
        tab_counts = {
            name: sum(state_counts[state] for state in tab_states)
            for name, tab_states in _STATES_BY_TAB.items()
        }
        if tab in _STATES_BY_TAB:
            job_ids = [
                job_id for job_id, state in zip(job_ids, states, strict=True) if state in _STATES_BY_TAB[tab]
            ]
        pagination = self.get_pagination(len(job_ids), _JOBS_PER_PAGE)
        return {
            "jobs": list(read_jobs(self.client, job_ids[pagination.rows]))[::-1],
            "summaries": summaries,
            "pagination": pagination,
            "search": search,
            "tab": tab if tab in _STATES_BY_TAB else "",
            "tabs": {"": len(states)} | (tab_counts if summary.task_counts is not None else {}),
            "tasks": summary.task_counts,
            "nodes": summary.nodes,
            "slots": count_slots(summary.nodes or ()),
            "throughput": compute_throughput(summary.history.copy()),
        }
