"""Decide which of a job's GPUs a step of srun takes, and which of them each task sees."""

import os
import re

from farm.dialects.slurm import resources
from farm.dialects.syntax import ParsedOptions
from farm.errors import InputError
from farm.model.values import quote_value


def get_job_gpus() -> list[str]:
    """Return the devices of the job, or of the enclosing step."""
    return list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))


def _get_setting(parsed: ParsedOptions, option: str) -> str:
    """Return the value of `option`, or else that of the variable in which sbatch passes it on."""
    return parsed.get(option) or os.environ.get("SLURM" + option[1:].upper().replace("-", "_"), "")


def count_step_gpus(parsed: ParsedOptions, task_count: int) -> int | None:
    """Return the number of GPUs that the step takes, or None if it shares all of the job's GPUs."""
    counts = [
        resources.parse_gpu_count(parsed.get(option))
        for option in ("--gpus", "--gpus-per-node")
        if option in parsed
    ]
    for item in parsed.get_list("--gres"):
        name, *fields = item.removeprefix("gres:").split(":")
        if name in ("gpu", "none"):
            counts.append(int(fields[-1]) if fields and fields[-1].isdecimal() else int(name == "gpu"))
    if "--gpus-per-task" in parsed or not counts:
        per_task = resources.parse_gpu_count(_get_setting(parsed, "--gpus-per-task"))
        counts += [per_task * task_count] if per_task else []
    return max(counts, default=None)


def bind_tasks(parsed: ParsedOptions, gpus: list[str], task_count: int) -> list[list[str]]:
    """Return the devices that each task sees, among the step's `gpus`."""
    binding = _get_setting(parsed, "--gpu-bind").removeprefix("verbose").removeprefix(",")
    if not binding and (per_task := resources.parse_gpu_count(_get_setting(parsed, "--gpus-per-task"))):
        binding = f"per_task:{per_task}"
    elif not binding and (tasks_per_gpu := _get_setting(parsed, "--ntasks-per-gpu")):
        binding = f"single:{tasks_per_gpu}"
    ranks = range(task_count)
    if not gpus or binding in ("", "none", "closest"):
        return [gpus] * task_count
    if match := re.fullmatch("per_task:([1-9][0-9]{0,3})", binding):
        size = min(int(match[1]), len(gpus))
        indices = [range(rank * size, (rank + 1) * size) for rank in ranks]
    elif match := re.fullmatch("single:([1-9][0-9]{0,8})", binding):
        indices = [range(first := rank // int(match[1]), first + 1) for rank in ranks]
    elif match := re.fullmatch("map_gpu:([0-9]{1,4}(?:,[0-9]{1,4})*)", binding):
        mapping = list(map(int, match[1].split(",")))
        indices = [range(first := mapping[rank % len(mapping)], first + 1) for rank in ranks]
    else:
        raise InputError(
            f"farm does not support --gpu-bind {quote_value(binding)}; "
            "use none, closest, per_task:N, single:N or map_gpu:LIST"
        )
    return [[gpus[index % len(gpus)] for index in task_indices] for task_indices in indices]
