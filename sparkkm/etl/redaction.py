"""Keeping secrets out of everything that a job prints or stores."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote, unquote

_PLACEHOLDER = "[hidden]"
# The options whose value is a path or a URL, which may contain credentials.
_LOCATION_OPTIONS = ("input", "output", "previous", "model", "distance_table", "master", "remote")
_PRIVATE_KEY_VALUE_OPTIONS = ("source_option", "spark")
# A run publishes these on purpose, so a variable in them is not private.
_PUBLISHED_OPTIONS = ("run_id", "output_partition")
# Later runs read these back from summary.json.
_VERBATIM_OPTIONS = ("run_id", "assignments_format")
_SECRET_NAME = re.compile("pass|pwd|secret|token|key|credential|auth|sig", re.IGNORECASE)
_CREDENTIAL_PATTERNS = (
    re.compile(r"(?<=://)[^/@\s:]*:[^\s]*(?=@)"),
    # A token with no password. In Azure's URLs, the part before @ is a container.
    re.compile(r"(?<!abfs)(?<!abfss)(?<!wasb)(?<!wasbs)://([^/@\s:]+)(?=@)"),
    re.compile(r"jdbc:oracle:\w+:([^/@\s]+/[^@\s]+)(?=@)"),
    re.compile(rf"[?&;][\w.-]*(?:{_SECRET_NAME.pattern})[\w.-]*=([^&;\s]+)", re.IGNORECASE),
)
_PUBLIC_KEYS = re.compile(
    r"dbtable|driver|encoding|mode|.*format|spark\.(driver|executor)\.(memory|cores)", re.IGNORECASE
)
# Shorter values are hidden only where the context suggests a secret, or every "true" would be.
_MIN_OPTION_LENGTH = 8
_MIN_FRAGMENT_LENGTH = 6


@dataclass(frozen=True, repr=False)
class Redactor:
    """Hides the secrets of a job. Without `options`, it hides only the credentials in URLs."""

    # The job's option values by name.
    options: Mapping[str, Any] = field(default_factory=dict)
    # The values to show as `${NAME}`, by name.
    private_variables: Mapping[str, str] = field(default_factory=dict)

    def redact_secrets(self, message: str) -> str:
        """Return `message` without URL credentials, source option values or Spark property values.

        Those become "[hidden]", and the value of a private variable becomes `${NAME}`.
        """
        substitutes = dict.fromkeys(self._iterate_secrets(message), _PLACEHOLDER)
        # A short value is replaced only where it is a whole word in a path or a table name.
        path_substitutes: dict[str, str] = {}
        for name, value in self.private_variables.items():
            for variant in _list_variants(value):
                is_distinctive = len(variant) >= _MIN_FRAGMENT_LENGTH or _is_secret_name(name)
                (substitutes if is_distinctive else path_substitutes)[variant] = f"${{{name}}}"
        return _apply_substitutes(message, substitutes, path_substitutes)

    def redact_options(self) -> dict[str, Any]:
        """Return `options` without secrets, for the `settings` entry of summary.json."""
        # A column named `orders` is not hidden merely because a directory has that name too.
        secret_variables = {
            name: value for name, value in self.private_variables.items() if _is_secret_name(name)
        }
        name_redactor = replace(self, private_variables=secret_variables)
        redacted = dict(self.options)
        for name, value in self.options.items():
            if name in _PRIVATE_KEY_VALUE_OPTIONS:
                redacted[name] = dict.fromkeys(value, _PLACEHOLDER)
            elif name in _LOCATION_OPTIONS:
                redacted[name] = self.redact_secrets(value)
            elif isinstance(value, str) and name not in _VERBATIM_OPTIONS:
                redacted[name] = name_redactor.redact_secrets(value)
        return redacted

    def _iterate_secrets(self, message: str) -> Iterator[str]:
        """Yield each string to hide, in every variant that Hadoop or Spark may print."""
        option_texts = [self.options.get(name, "") for name in _LOCATION_OPTIONS]
        for name in _PRIVATE_KEY_VALUE_OPTIONS:
            for key, value in self.options.get(name, {}).items():
                option_texts.append(value)
                is_private = len(value) >= _MIN_OPTION_LENGTH or _is_secret_name(key)
                if value and is_private and not _PUBLIC_KEYS.fullmatch(key):
                    yield value
        yield from find_credentials(message)
        for text in option_texts:
            for credential in find_credentials(text):
                yield from _iterate_credential_variants(credential)


def find_credentials(text: str) -> list[str]:
    """Return the user information and the secret query values of the URLs in `text`."""
    return [part for pattern in _CREDENTIAL_PATTERNS for part in pattern.findall(text)]


def select_private_variables(
    variables: Mapping[str, str], used_names: Mapping[str, Collection[str]], run_id: str | None
) -> dict[str, str]:
    """Return those of a job file's `variables` whose values must not be printed or stored.

    `used_names` has the variable names that each option uses. A variable is private if its name
    suggests a secret, or if a location, source option or Spark property uses it and the run does
    not publish its value anyway, as it does `run_id`.
    """
    published_names = {name for option in _PUBLISHED_OPTIONS for name in used_names.get(option, ())}
    return {
        name: variables[name]
        for option, names in used_names.items()
        for name in sorted(names)
        if _is_secret_name(name)
        or (
            option in (*_LOCATION_OPTIONS, *_PRIVATE_KEY_VALUE_OPTIONS)
            and name not in published_names
            and variables[name] != run_id
        )
    }


def _is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def _apply_substitutes(
    message: str, substitutes: Mapping[str, str], path_substitutes: Mapping[str, str]
) -> str:
    """Replace the keys of `substitutes` anywhere in `message`, and the others only in paths."""
    if not substitutes and not path_substitutes:
        return message

    def replace_match(match: re.Match[str]) -> str:
        """Return the substitute of `match`, or `match` itself if it is outside a path."""
        if match[0] in substitutes:
            return substitutes[match[0]]
        prefix = re.split(r"\s", message[: match.start()])[-1]
        suffix = re.split(r"\s", message[match.end() :])[0]
        token = prefix + match[0] + suffix
        return path_substitutes[match[0]] if "/" in token or "table:" in token else match[0]

    # One pass, longest value first, so that no substitute is itself replaced.
    values = sorted({*substitutes, *path_substitutes}, key=len, reverse=True)
    patterns = [
        re.escape(value) if value in substitutes else rf"(?<![^\W_]){re.escape(value)}(?![^\W_])"
        for value in values
    ]
    return re.sub("|".join(patterns), replace_match, message)


def _iterate_credential_variants(credential: str) -> Iterator[str]:
    """Yield the variants of a URL's `credential`, and of each fragment that may appear alone."""
    yield credential
    yield from _list_variants(credential)
    if re.match(r"[^:]*:\d{2,5}/", credential):  # a port and a path, not a password
        return
    # Hadoop truncates a URL at a slash in its password.
    for fragment in (credential.partition(":")[2], *re.split("[:/@?#]", credential)):
        if len(fragment) >= _MIN_FRAGMENT_LENGTH:
            yield from _list_variants(fragment)


def _list_variants(value: str) -> set[str]:
    """Return `value` as given and as a normalized path, each with and without URL encoding."""
    normalized = re.sub(r"(?<!:)/{2,}", "/", re.sub(r"^file:/+|^(\.\.?/)+", "/", value))
    normalized = normalized.rstrip("/").removeprefix("/" if value.startswith(".") else "")
    variants = {
        variant
        for text in (value, normalized)
        for variant in (text, unquote(text), quote(text, "/:@="))
    }
    return {variant for variant in variants if re.search(r"\w", variant)}
