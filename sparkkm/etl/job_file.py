"""Reading a TOML job file, and substituting the `${NAME}` variables in its values."""

import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sparkkm.errors import InputError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# `${NAME}`, or the escape `$${`, for which the group is None.
_VARIABLE_REFERENCE = re.compile(r"\$\$\{|\$\{(\w+)\}")


def read_job_file(path: str) -> dict[str, Any]:
    """Return the entries of the TOML file at `path`, with variables not yet substituted."""
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the job file {path}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}.") from None


def substitute_variables(
    value: Any, variables: Mapping[str, str], label: str
) -> tuple[Any, set[str]]:
    """Replace `${NAME}` by `variables[NAME]`, and `$${` by `${`, in every string inside `value`.

    Return the new value and the names of the variables that it uses. `label` identifies the job
    file entry in the InputError for a variable that is unset or empty.
    """
    used_names: set[str] = set()

    def resolve_reference(match: re.Match[str]) -> str:
        """Return the replacement for one `match` of _VARIABLE_REFERENCE."""
        name = match[1]
        if name is None:
            return "${"
        if not variables.get(name):  # an empty value would turn data/${DAY} into all of data/
            raise InputError(
                f"{label} uses {match[0]}, which is not set. Export it, or pass --var {name}=VALUE."
            )
        used_names.add(name)
        return variables[name]

    def substitute_recursively(item: Any) -> Any:
        """Substitute in a string, or in the strings of nested lists and tables."""
        if isinstance(item, str):
            return _VARIABLE_REFERENCE.sub(resolve_reference, item)
        if isinstance(item, list):
            return [substitute_recursively(element) for element in item]
        if isinstance(item, dict):
            return {key: substitute_recursively(element) for key, element in item.items()}
        return item

    return substitute_recursively(value), used_names
