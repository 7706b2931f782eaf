"""The table of commands. Only the one that was called is imported and built.

To add a command, write a Typer function whose docstring ends with `Examples:`, add a line to
`COMMANDS`, and run `scripts/cli-reference`.
"""

import sys
from importlib import import_module
from typing import Annotated, Any
lazy from difflib import get_close_matches
lazy from importlib import metadata

import typer
from typer.core import TyperGroup
from typer.main import get_command

from farm.cli.declaration import ClickCommand, ClickContext, Command, PlainHelp
from farm.errors import BROKEN_PIPE_EXIT_CODE
lazy from farm.cli.equivalents import COMMAND_EQUIVALENTS

# Topic -> command -> "module:function". Two words make a subcommand of a group in GROUPS.
COMMANDS = {
    "Run jobs": {
        "run": "farm.cli.run:run_job",
        "submit": "farm.cli.submit:submit_job",
        "resubmit": "farm.cli.resubmit:resubmit_job",
        "wait": "farm.cli.wait:wait_for_jobs",
    },
    "Inspect jobs": {
        "status": "farm.cli.status:list_jobs",
        "tasks": "farm.cli.tasks:list_tasks",
        "show": "farm.cli.show:show_details",
        "logs": "farm.cli.logs:print_logs",
        "why": "farm.cli.show:explain_state",
        "results": "farm.cli.results:list_results",
        "failures": "farm.cli.failures:list_failures",
        "events": "farm.cli.events:list_events",
        "monitor": "farm.cli.monitor:run_monitor",
    },
    "Control jobs": {
        "cancel": "farm.cli.changes:cancel_tasks",
        "hold": "farm.cli.changes:hold_tasks",
        "release": "farm.cli.changes:release_tasks",
        "retry": "farm.cli.revisions:retry_tasks",
        "alter": "farm.cli.revisions:alter_tasks",
    },
    "Manage the farm": {
        "up": "farm.cli.embedded:start_farm",
        "down": "farm.cli.embedded:stop_farm",
        "url": "farm.cli.embedded:print_url",
        "nodes": "farm.cli.nodes:list_nodes",
        "node start": "farm.cli.nodes:start_node",
        "node drain": "farm.cli.nodes:drain_node",
        "node resume": "farm.cli.nodes:resume_node",
        "node restart": "farm.cli.nodes:restart_node",
        "node stop": "farm.cli.nodes:stop_node",
        "node remove": "farm.cli.nodes:remove_node",
        "autoscale add": "farm.cli.pools:add_pool",
        "autoscale list": "farm.cli.pools:list_pools",
        "autoscale pause": "farm.cli.pools:pause_pool",
        "autoscale resume": "farm.cli.pools:resume_pool",
        "autoscale remove": "farm.cli.pools:remove_pool",
        "server start": "farm.cli.server:start_server",
        "config apply": "farm.cli.config:apply_config",
        "config set": "farm.cli.config:set_config",
        "config show": "farm.cli.config:show_config",
        "doctor": "farm.cli.doctor:check_farm",
        "usage": "farm.cli.usage:report_usage",
        "whoami": "farm.cli.identity:show_identity",
        "audit": "farm.cli.identity:list_audit_entries",
        "backup": "farm.cli.archive:back_up_store",
        "restore": "farm.cli.archive:restore_store",
        "repair": "farm.cli.archive:repair_store",
        "migrate": "farm.cli.migrate:migrate_store",
        "purge": "farm.cli.archive:purge_jobs",
    },
    "Other schedulers": {
        "qsub": "farm.cli.dialects:run_qsub",
        "sbatch": "farm.cli.dialects:run_sbatch",
        "shims": "farm.cli.dialects:write_shims",
    },
}

GROUPS = {
    "node": "Start, drain, restart, stop or remove nodes.\n\nExamples:\n    farm node start --slots 8",
    "autoscale": "Start nodes on demand, with Slurm or any command.\n\nExamples:\n    farm autoscale list",
    "server": "Run a server beside your own Redis.\n\nExamples:\n    farm server start",
    "config": (
        "Set node groups (partitions), templates and limits.\n\nExamples:\n    farm config apply farm.toml"
    ),
}


class Group(PlainHelp, TyperGroup):
    """The root command `farm`, or one of GROUPS."""

    def _get_topics(self) -> dict[str, str]:
        """Return the help topic of each direct subcommand."""
        prefix = f"{self.name} " if self.name in GROUPS else ""
        return {
            path.removeprefix(prefix).split()[0]: "Commands" if prefix else topic
            for topic, commands in COMMANDS.items()
            for path in commands
            if path.startswith(prefix)
        }

    def list_commands(self, ctx: ClickContext) -> list[str]:
        return list(self._get_topics())

    def get_command(self, ctx: ClickContext, cmd_name: str) -> ClickCommand | None:
        if cmd_name not in self._get_topics():
            return None
        return build_command(f"{self.name} {cmd_name}" if self.name in GROUPS else cmd_name)

    def resolve_command(
        self, ctx: ClickContext, args: list[str]
    ) -> tuple[str | None, ClickCommand | None, list[str]]:
        command = self.get_command(ctx, args[0])
        if command is None and not ctx.resilient_parsing:
            if self.name not in GROUPS and (equivalent := COMMAND_EQUIVALENTS.get(args[0])):
                ctx.fail(f"There is no command {args[0]!r}. The equivalent is `{equivalent}`.")
            suggestions = " or ".join(get_close_matches(args[0], self.list_commands(ctx), n=2))
            ctx.fail(
                f"There is no command {args[0]!r}." + (f" Did you mean {suggestions}?" if suggestions else "")
            )
        return args[0], command, args[1:]

    def parse_args(self, ctx: ClickContext, args: list[str]) -> list[str]:
        if args[:1] in ([], ["help"]) and not ctx.resilient_parsing:
            args = [*args[1:], "--help"]
        return super().parse_args(ctx, args)

    def invoke(self, ctx: ClickContext) -> Any:
        try:
            super().invoke(ctx)
            sys.stdout.flush()
        except BrokenPipeError:
            raise typer.Exit(BROKEN_PIPE_EXIT_CODE) from None

    def help_sections(self, ctx: ClickContext) -> dict[str, list[tuple[str, str]]]:
        sections: dict[str, list[tuple[str, str]]] = {}
        for name, topic in self._get_topics().items():
            command = self.get_command(ctx, name)
            if command and not command.hidden:
                sections.setdefault(topic, []).append((name, command.get_short_help_str(100)))
        return sections | super().help_sections(ctx)


def build_command(path: str) -> ClickCommand:
    """Import and build the command or group that `path` names, such as `node start`."""
    if path in GROUPS:
        return Group(name=path, help=GROUPS[path], rich_markup_mode=None)
    module, name = next(table[path] for table in COMMANDS.values() if path in table).split(":")
    function = getattr(import_module(module), name)
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    settings = getattr(function, "context_settings", None)
    app.command(path.split()[-1], cls=Command, context_settings=settings)(function)
    return get_command(app)


def get_version() -> str:
    return metadata.version("farm")


def _print_version(requested: bool) -> None:
    if requested:
        print("farm", get_version())
        raise typer.Exit


def _handle_root_options(
    _version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Run sweeps, array jobs and pipelines of ordinary programs, on a laptop or a cluster.

    Examples:
        farm run --array 1-100 -- echo hello {index}
        farm submit --help
    """


def build_application() -> ClickCommand:
    """Return the root command."""
    app = typer.Typer(name="farm", rich_markup_mode=None)
    app.callback(cls=Group, context_settings={"help_option_names": ["-h", "--help"]})(_handle_root_options)
    return get_command(app)
