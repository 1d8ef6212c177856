"""Lays out a command's help, and explains the flags of other libraries that it lacks."""

from typing import Any

from typer.core import TyperCommand

from seq2onnx.errors import OptionError
from seq2onnx.options.transformers_names import explain_transformers_name

_NAME_COLUMNS = 26


# Newer Typer has its own copy of Click, so the types of contexts and formatters have no stable name.
class Command(TyperCommand):
    """A Typer command with plain help, which says what to do about a flag from another library."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Write the help in plain sections, everyday flags first. Typer's tables would cut long names."""
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": [], "Files": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                is_option = parameter.param_type_name == "option"
                title = (
                    (getattr(parameter, "rich_help_panel", None) or "Options") if is_option else "Arguments"
                )
                name = _option_name(parameter) if is_option else str(parameter.metavar)
                sections.setdefault(title, []).append((name, record[1]))
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows, col_max=_NAME_COLUMNS)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            flag = getattr(error, "option_name", "")
            name = flag.removeprefix("--").removeprefix("no-").replace("-", "_")
            if hasattr(error, "possibilities") and (message := explain_transformers_name(name, flag)):
                raise OptionError(message) from None
            raise


def _option_name(option: Any) -> str:
    names = ", ".join([*sorted(option.opts, key=len), *option.secondary_opts])
    return names if option.is_flag else f"{names} {option.metavar or 'NAME'}"
