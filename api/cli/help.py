"""`--help` in plain text, with commands and options in groups."""

from collections import defaultdict
from typing import Any

from typer.core import TyperCommand, TyperGroup

# An option that is not listed here comes under "Options".
OPTION_GROUPS = {
    "Shapes": "tp ep redundant_experts tokens quant swiglu_limit fuse_shared with_router engine",
    "Search": "budget time_limit seed sampler tries baseline min_gain deterministic fresh",
    "Output": "format_name output merge no_shipped json",
    "Where it runs": "ray server db",
}


class Commands(TyperGroup):
    """Lists the commands under their `rich_help_panel`, which Typer does only with Rich."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        groups = defaultdict(list)
        for name, command in self.commands.items():
            summary = command.get_short_help_str(formatter.width)
            groups[getattr(command, "rich_help_panel", "")].append((name, summary))
        _write(groups, formatter)


class GroupedOptions(TyperCommand):
    """Lists a command's options by `OPTION_GROUPS`."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        titles = {name: title for title, names in OPTION_GROUPS.items() for name in names.split()}
        groups: dict[str, Any] = {title: [] for title in ("Arguments", "Options", *OPTION_GROUPS)}
        for parameter in self.get_params(ctx):
            title = titles.get(str(parameter.name), f"{parameter.param_type_name.title()}s")
            groups[title].append(parameter.get_help_record(ctx))
        _write(groups, formatter)


def examples(*commands: str) -> str:
    """An epilog. Its `\\b` keeps the lines from being rewrapped."""
    return "\n  ".join(["\b\nExamples:", *(f"moetune {command}" for command in commands)])


def _write(groups: dict[str, Any], formatter: Any) -> None:
    for title, rows in groups.items():
        if rows:
            with formatter.section(title):
                formatter.write_dl(rows)
