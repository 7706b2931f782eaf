"""Detect the dialect of a qsub or qstat call, or of a file given to `farm submit`."""

import os
import re
from collections.abc import Container, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

from farm import Client
from farm.dialects.commands import PBS_VERSION
from farm.dialects.syntax import ParsedOptions, UnsupportedError, VerbatimError
from farm.errors import InputError
from farm.model.config import QSUB_DIALECTS
from farm.model.values import make_unknown_name_error
lazy from farm.dialects.gridengine import options as gridengine_options
lazy from farm.dialects.gridengine import status as gridengine_status
lazy from farm.dialects.hpcpack.job import load_job_xml
lazy from farm.dialects.pbs import options as pbs_options
lazy from farm.dialects.pbs import status as pbs_status
lazy from farm.dialects.script import Script
lazy from farm.dialects.site import Site
lazy from farm.model.job.spec import JobSpec

_PBS_VALUES = (
    r"-j (oe|eo)|-R [oe]+$|-w (?![ewnpv]$)|-t (0|.*%)"
    r"|-l (.*,)?(walltime|nodes|select|ncpus|pmem|pvmem|vmem|cput|procs)="
)
_GRID_ENGINE_VALUES = r"-j y|-R [yn]|-w |-l (.*,)?([hs]_[a-z]+|mem_free|ram_free|slots|h|hostname)="


def get_default_dialect(client: Client) -> str:
    """Return the dialect for ambiguous calls: FARM_QSUB, or else the `qsub` setting."""
    name = os.environ.get("FARM_QSUB") or client.config().qsub
    if name not in QSUB_DIALECTS:
        raise make_unknown_name_error("FARM_QSUB", name, QSUB_DIALECTS)
    return name


def _infer_dialect(parses: Mapping[str, ParsedOptions], pbs_option_names: Container[str]) -> str | None:
    """Return the dialect that the options imply, or None if they are ambiguous.

    Almost every Grid Engine option also parses as combined PBS flags, so if both parsers succeed, the Grid
    Engine result is the one that is inspected.
    """
    if len(parses) == 1:
        return next(iter(parses))
    options = parses["gridengine"].options
    texts = [f"{name} {value}" for name, value in options]
    if any(re.match(_PBS_VALUES, text) for text in texts):
        return "pbs"
    has_gridengine_option = any(name not in pbs_option_names for name, _ in options)
    return (
        "gridengine"
        if has_gridengine_option or any(re.match(_GRID_ENGINE_VALUES, text) for text in texts)
        else None
    )


def qsub(args: list[str]) -> int:
    """Submit in the dialect of the script's directives, else that of the options, else the default."""
    modules = {"gridengine": gridengine_options, "pbs": pbs_options}
    parses: dict[str, ParsedOptions] = {}
    errors: dict[str, InputError] = {}
    for name, module in modules.items():
        try:
            parses[name] = module.SYNTAX.parse(args)
        except InputError as error:
            errors[name] = error
    # Report `-cwd -bogus` as a Grid Engine error instead of parsing `-cwd` as PBS's `-c wd`.
    long_options = {word for word in args if len(word) > 2 and word[1] != "-"}
    if "gridengine" in errors and not long_options.isdisjoint(gridengine_options.SYNTAX.entries):
        raise errors["gridengine"]
    if not parses:
        raise errors["pbs" if isinstance(errors["pbs"], UnsupportedError) else "gridengine"]
    first = next(iter(parses.values()))
    if "--version" in first:
        print(PBS_VERSION)
        return 0
    script = None if gridengine_options.is_binary(first) or "--" in first else _read_script(first)
    site = Site(Client(), start=True)
    dialects = [name for name in (script.detect_dialects() if script else ()) if name in modules]
    if "-C" in first or len(dialects) != 1:
        dialects = [_infer_dialect(parses, pbs_options.SYNTAX.entries) or get_default_dialect(site.client)]
    if dialects[0] in errors:
        raise errors[dialects[0]]
    if dialects == ["pbs"] and "gridengine" in parses:
        for option, _ in parses["gridengine"].options:
            if option in long_options:
                raise InputError(
                    f"{option} is Grid Engine's, and the script or another option is PBS's; use one kind"
                )
    return int(import_module(f"farm.dialects.{dialects[0]}.submit").qsub(parses[dialects[0]], script, site))


def _read_script(parsed: ParsedOptions) -> Script:
    path, failure = (
        (parsed.operands[0] if parsed.operands else None),
        "Unable to read script file because of error",
    )
    try:
        script = Script.read(path)
    except OSError as error:
        raise VerbatimError(f"{failure}: error opening {path}: {error.strerror}", 14) from None
    if not script.content.strip():
        raise VerbatimError(f"{failure}: no input read from {script.path or 'stdin'}", 4)
    return script


def qstat(args: list[str]) -> int:
    """Run the qstat whose syntax accepts the arguments. If both do, use the default dialect."""
    client, gridengine_parse, pbs_parse = Client(), None, None
    if not args:
        return int(
            import_module(f"farm.dialects.{get_default_dialect(client)}.status").qstat(
                ParsedOptions(), client
            )
        )
    with suppress(InputError):
        gridengine_parse = gridengine_status.SYNTAX.parse(args)
    with suppress(InputError):
        pbs_parse = pbs_status.SYNTAX.parse(args)
    # Grid Engine's `-s p` also parses as PBS's flag `-s` followed by a queue name.
    if gridengine_parse and (gridengine_parse.get("-s") or "").isalpha():
        pbs_parse = None
    if pbs_parse and (
        not gridengine_parse or gridengine_parse.operands or get_default_dialect(client) == "pbs"
    ):
        return pbs_status.qstat(pbs_parse, client)
    return gridengine_status.qstat(gridengine_status.SYNTAX.parse(args), client)


def load_file(path: str, arguments: list[str], options: Mapping[str, Any]) -> JobSpec | None:
    """Load an HPC Pack XML file or a script with directives, and return None for any other file.

    `options` override the file. A script in a pipe is always loaded, because the caller could not read it
    again.
    """
    if path.lower().endswith(".xml"):
        if arguments:
            raise InputError(f"a job file takes no arguments; put farm's options before {path}")
        return load_job_xml(path, Site(Client(), start=True, verbose=True), options)
    if not os.path.exists(path) or os.path.isdir(path):
        return None
    if not (dialects := (script := Script.read(path)).detect_dialects()):
        if os.path.isfile(path):
            return None
        # A pipe can be read only once.
        if not script.content.strip():
            raise InputError(f"the script {path} is empty; check the command that writes it")
        piped_options: dict[str, Any] = {**options, "script": path, "script_text": script.content}
        return JobSpec.single(arguments, **piped_options)
    translate_job = import_module(f"farm.dialects.{dialects[0]}.submit").translate_job
    spec: JobSpec = translate_job(
        ParsedOptions(), script, Site(Client(), start=True, verbose=True), {**options, "command": arguments}
    )[0]
    return spec
