"""The provider for Grid Engine."""

from collections.abc import Iterator
from xml.etree import ElementTree

from farm.server.autoscaling.batch import BatchProvider, format_walltime, get_user_name
from farm.server.autoscaling.provider import ProviderError, ProviderJob


class GridEngineProvider(BatchProvider):
    """Uses qsub, qstat and qdel."""

    def submit_script(self, job_name: str, log_path: str, script: str) -> str:
        options, slots = self.options, self.options.node.slots
        arguments = ["-S", "/bin/sh", "-b", "n", "-r", "n", "-cwd", "-j", "y", "-o", log_path]
        arguments += ["-l", f"h_rt={format_walltime(options.time)}"] if options.time else []
        arguments += ["-pe", "smp", str(slots)] if slots != 1 and "-pe" not in options.arguments else []
        arguments += [*options.arguments, "-terse", "-N", job_name]
        return self.run_scheduler_command("qsub", *arguments, stdin=script).strip().rpartition("\n")[2]

    def read_queue(self) -> Iterator[tuple[str, ProviderJob]]:
        # The plain listing truncates job names.
        output = self.run_scheduler_command("qstat", "-xml", "-u", get_user_name())
        try:
            document = ElementTree.fromstring(output.encode(errors="replace"))
        except ElementTree.ParseError as error:
            raise ProviderError(f"the output of `qstat -xml` is not valid XML: {error}") from None
        if document.tag != "job_info":
            raise ProviderError(f"`qstat -xml` failed: {' '.join(''.join(document.itertext()).split())}")
        for job in document.iter("job_list"):
            job_id, is_pending = job.findtext("JB_job_number"), job.get("state") == "pending"
            if "E" in job.findtext("state", ""):
                yield job.findtext("JB_name", ""), ProviderJob(job_id, "error")
            else:
                yield job.findtext("JB_name", ""), ProviderJob(job_id, "pending" if is_pending else "running")

    def cancel_job(self, node_name: str, job: ProviderJob) -> None:
        self.run_scheduler_command("qdel", str(job.job_id))
