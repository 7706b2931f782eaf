"""The provider for TORQUE, OpenPBS and PBS Professional."""

import math
import re
from collections.abc import Iterator

from farm.server.autoscaling.batch import BatchProvider, format_walltime
from farm.server.autoscaling.provider import ProviderJob

_ENDED_STATES = ("C", "F", "X")
_RUNNING_STATES = ("R", "E")


class PbsProvider(BatchProvider):
    """Uses qsub, qstat and qdel, with only the options that all variants have."""

    def submit_script(self, job_name: str, log_path: str, script: str) -> str:
        options, node = self.options, self.options.node
        arguments = ["-S", "/bin/sh", "-r", "n", "-j", "oe", "-o", log_path]
        arguments += ["-l", f"walltime={format_walltime(options.time)}"] if options.time else []
        # PBS Professional converts this syntax, but rejects it beside a select statement.
        if not re.search(r"(select|nodes|ncpus)=", " ".join(options.arguments)):
            gpus = f":gpus={len(node.gpus)}" if node.gpus else ""
            arguments += ["-l", f"nodes=1:ppn={node.slots}{gpus}"]
            arguments += ["-l", f"mem={math.ceil(node.mem / 2**20)}mb"] if node.mem else []
        arguments += [*options.arguments, "-N", job_name]
        return self.run_scheduler_command("qsub", *arguments, stdin=script).strip().rpartition("\n")[2]

    def read_queue(self) -> Iterator[tuple[str, ProviderJob]]:
        for block in re.split(r"(?m)^Job Id: *", self.run_scheduler_command("qstat", "-f"))[1:]:
            attributes = dict(re.findall(r"(?m)^ +(Job_Name|job_state) = (\S+)", block))
            if (state := attributes.get("job_state")) not in _ENDED_STATES:
                job = ProviderJob(block.split()[0], "running" if state in _RUNNING_STATES else "pending")
                yield attributes.get("Job_Name", ""), job

    def cancel_job(self, node_name: str, job: ProviderJob) -> None:
        self.run_scheduler_command("qdel", str(job.job_id))
