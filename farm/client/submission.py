"""Prepares a `Submission`, which includes everything that has to be read from the user's files."""

from dataclasses import replace

from farm.client.transport import Transport
from farm.model.command.programs import identify_programs
from farm.model.job.spec import JobSpec
from farm.protocol.submission import ReuseInput, Submission
lazy from farm.client.file_checks import check_candidates, read_identifiers
lazy from farm.protocol.reuse import FindReuseCandidates


def prepare_submission(transport: Transport, spec: JobSpec, *, offline: bool = False) -> Submission:
    """Identify the job's programs and, with `skip_done`, check the files of its earlier attempts.

    No request is sent without `skip_done`, or with `offline`.
    """
    launches = [*(step.launch for step in spec.steps), spec.node_prepare, spec.node_release]
    programs = [
        identify_programs(each, spec.environment) if each and not each.calls else {} for each in launches
    ]
    if offline or not spec.skip_done:
        return Submission(spec, programs, [])
    inputs = [
        ReuseInput(read_identifiers(spec, step, programs[index]), {}) for index, step in enumerate(spec.steps)
    ]
    # The response is empty if a job already has the submission's key.
    for index, history in enumerate(transport.send(FindReuseCandidates(Submission(spec, programs, inputs)))):
        inputs[index] = replace(inputs[index], file_checks=check_candidates(spec, spec.steps[index], history))
    return Submission(spec, programs, inputs)
