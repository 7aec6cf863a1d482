"""The argparse parser of the command line, built from the option definitions."""

import argparse
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from sparkkm import __version__
from sparkkm.etl.option_parsers import KEY_VALUE_PARSERS, parse_repeated_values
from sparkkm.etl.options import (
    COMMAND_OPTIONS,
    HELP_SECTIONS,
    POSITIONAL_ARGUMENTS,
    format_flag,
    format_option_help,
)
from sparkkm.etl.redaction import Redactor
from sparkkm.params import (
    ParamDefinition,
    parse_boolean,
    parse_column_names,
    parse_ids,
    parse_integer,
    parse_number,
)

_COMMAND_DESCRIPTIONS = {
    "fit": "cluster INPUT, and publish assignments, a model and a report in OUTPUT",
    "predict": "assign the rows of INPUT to the clusters of a saved model",
    "export": "print a SQL query that assigns the rows of a table to clusters",
    "runs": "list the live run of OUTPUT, and the runs that --history has kept",
    "rollback": "make a kept run the live OUTPUT again",
}
_SUBMIT_DESCRIPTION = "run a command through spark-submit, shipping sparkkm with it"
_COMPILE_DESCRIPTION = "compile every kernel into the installed package, so that no job has to"
_EPILOG = "Exit codes: 0 done, 2 bad usage or input, 3 a quality gate failed, 1 anything else."
_METAVAR_BY_PARSER: dict[Any, str] = {
    parse_integer: "N",
    parse_number: "X",
    parse_column_names: "A,B",
    parse_ids: "ID,ID",
}


class CommandLine(NamedTuple):
    """The parts of a command line, in the order in which `load_job_config` takes them."""

    command: str
    # The unparsed values of the flags and positional arguments that were given, by option name.
    flags: dict[str, Any]
    job_file: str | None
    # The values of `--var`, by name.
    variables: dict[str, str]


def parse_arguments(arguments: Sequence[str]) -> CommandLine:
    """Split the `arguments` of a command that has options. A usage error exits with code 2."""
    values = vars(_build_parser().parse_args(arguments))
    command = values.pop("command")
    job_file = values.pop("config")
    variables = dict(values.pop("var"))
    flags = {
        name: dict(value) if COMMAND_OPTIONS[command][name].parser in KEY_VALUE_PARSERS else value
        for name, value in values.items()
        if value is not None
    }
    if command == "rollback" and job_file and "run_id" not in flags and "output" in flags:
        flags["run_id"] = flags.pop("output")  # the job file gives OUTPUT
    return CommandLine(command, flags, job_file, variables)


class _RedactingParser(argparse.ArgumentParser):
    """A parser that hides credentials, since argparse quotes the arguments that it rejects."""

    def error(self, message: str) -> NoReturn:
        """Print the usage and the redacted `message`, and exit with code 2."""
        super().error(Redactor().redact_secrets(message))


def _build_parser() -> argparse.ArgumentParser:
    """Return the top-level parser, which has a subparser for each command."""
    parser = _RedactingParser(prog="sparkkm", description="Clustering for Spark.", epilog=_EPILOG)
    parser.add_argument("--version", action="version", version=f"sparkkm {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for command, description in _COMMAND_DESCRIPTIONS.items():
        subparser = subparsers.add_parser(
            command,
            help=description,
            description=description,
            usage=f"sparkkm {command} {' '.join(POSITIONAL_ARGUMENTS[command]).upper()} [options]",
            epilog=_EPILOG,
            allow_abbrev=False,
        )
        _add_command_arguments(subparser, command)
    # These two are only for --help and usage errors. The arguments of `submit` are split by
    # submit.py, and `compile` has none.
    subparsers.add_parser("compile", help=_COMPILE_DESCRIPTION, description=_COMPILE_DESCRIPTION)
    subparsers.add_parser(
        "submit",
        help=_SUBMIT_DESCRIPTION,
        description=_SUBMIT_DESCRIPTION,
        usage="sparkkm submit [spark-submit options] -- fit|predict|runs|rollback ...",
    )
    return parser


def _add_command_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    """Add the positional arguments and the flags of `command` to its `parser`."""
    options = COMMAND_OPTIONS[command]
    for name in POSITIONAL_ARGUMENTS[command]:
        parser.add_argument(name, nargs="?", metavar=name.upper(), help=options[name].description)
    parser.add_argument("--config", metavar="FILE", help="a TOML job file; flags override it")
    parser.add_argument(
        "--var", help="a value for ${KEY} in the job file", default=[], **_KEY_VALUE_KEYWORDS
    )
    flag_names = options.keys() - POSITIONAL_ARGUMENTS[command]
    for heading, names in HELP_SECTIONS.items():
        group = parser.add_argument_group(heading)
        for option in (options[name] for name in names if name in flag_names):
            group.add_argument(
                format_flag(option.name),
                help=format_option_help(option, command),
                **_get_argparse_keywords(option),
            )


def _split_key_value(text: str) -> tuple[str, str]:
    key, separator, value = text.partition("=")
    if not separator:  # the message omits `text`, which may be a secret
        raise argparse.ArgumentTypeError("needs the form KEY=VALUE")
    return key, value


_KEY_VALUE_KEYWORDS: dict[str, Any] = {
    "action": "append",
    "type": _split_key_value,
    "metavar": "KEY=VALUE",
}


def _get_argparse_keywords(option: ParamDefinition) -> dict[str, Any]:
    """Return the `action`, `type` and `metavar` that `add_argument` needs for `option`."""
    if option.parser is parse_boolean:
        return {"action": argparse.BooleanOptionalAction}
    if option.parser in KEY_VALUE_PARSERS:
        return _KEY_VALUE_KEYWORDS
    if option.parser is parse_repeated_values:
        return {"action": "append", "metavar": "VALUE"}
    if option.choices:
        return {"metavar": "{" + " ".join(option.choices) + "}"}
    return {"metavar": _METAVAR_BY_PARSER.get(option.parser, "VALUE")}
