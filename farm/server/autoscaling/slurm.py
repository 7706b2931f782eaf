"""The provider for Slurm."""

import math
from collections.abc import Iterator

from farm.server.autoscaling.batch import BatchProvider, format_walltime, get_user_name
from farm.server.autoscaling.provider import ProviderJob


class SlurmProvider(BatchProvider):
    """Uses sbatch, squeue and scancel."""

    def build_environment(self) -> dict[str, str]:
        # These variables would filter the listing, so that live jobs would appear to have ended.
        environment = super().build_environment()
        return {
            key: value for key, value in environment.items() if not key.startswith(("SQUEUE_", "SCANCEL_"))
        }

    def submit_script(self, job_name: str, log_path: str, script: str) -> str:
        options, node = self.options, self.options.node
        arguments = ["--nodes=1", "--ntasks=1", f"--cpus-per-task={node.slots}", "--no-requeue"]
        arguments += [f"--output={log_path.replace('%', '%%')}"]
        arguments += [f"--time={format_walltime(options.time)}"] if options.time else []
        # sbatch rejects two ways of requesting the same resource, so the user's arguments take precedence.
        if node.mem and not any(argument.startswith("--mem") for argument in options.arguments):
            arguments.append(f"--mem={math.ceil(node.mem / 2**20)}M")
        if node.gpus and not any(each.startswith(("--gres", "--gpus", "-G")) for each in options.arguments):
            arguments.append(f"--gres=gpu:{len(node.gpus)}")
        arguments += [*options.arguments, "--parsable", f"--job-name={job_name}"]
        output = self.run_scheduler_command("sbatch", *arguments, stdin=script)
        return output.strip().rpartition("\n")[2].partition(";")[0]

    def read_queue(self) -> Iterator[tuple[str, ProviderJob]]:
        arguments = "--noheader", "--all", f"--user={get_user_name()}", "--format=%i %T %j"
        for line in self.run_scheduler_command("squeue", *arguments).splitlines():
            if len(fields := line.split()) == 3:
                job_id, state, name = fields
                yield (
                    name,
                    ProviderJob(job_id, "running" if state in ("RUNNING", "COMPLETING") else "pending"),
                )

    def cancel_job(self, node_name: str, job: ProviderJob) -> None:
        self.run_scheduler_command("scancel", str(job.job_id))
