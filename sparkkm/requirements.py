"""The packages that sparkkm needs, and a check of their installed versions.

The build reads this module (see hatch_build.py), so it imports only the standard library.
"""

import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple


class Requirement(NamedTuple):
    """A distribution's lower bound, and any further text of its pip requirement."""

    name: str
    min_version: str
    suffix: str = ""

    def __str__(self) -> str:
        return f"{self.name}>={self.min_version}{self.suffix}"


# A vendor's Spark or pyspark-client can provide the module, so it has no metadata to check.
SPARK_REQUIREMENT = Requirement("pyspark", "3.5.0", ",<5")
# The driver and the executors need these.
COMPUTE_REQUIREMENTS = (
    Requirement("numpy", "1.23.5"),
    Requirement("scipy", "1.11.1"),
    Requirement("pyarrow", "14.0.1"),
    Requirement("pandas", "1.5.3", ",<3"),  # PySpark's Arrow functions warn about pandas 3
    Requirement("numba", "0.60.0"),
    Requirement("threadpoolctl", "3.5.0"),  # an earlier release does not find NumPy 2's OpenBLAS
)
DRIVER_REQUIREMENTS = (
    Requirement("bracex", "2.4"),
    Requirement("charset-normalizer", "3.4.0"),  # release 2 takes some UTF-8 for cp1252
    Requirement("jinja2", "3.1.2"),
    Requirement("matplotlib", "3.7.2"),
    Requirement("psutil", "5.9.4"),
    Requirement("scikit-learn", "1.3.0"),
    Requirement("sqlglot", "30.0.0", ",<31"),
    Requirement("tomli", "2.0.0", "; python_version < '3.11'"),
    Requirement("tqdm", "4.65.0"),
)


def check_versions(requirements: Iterable[Requirement], owner: str = "The driver's") -> None:
    """Raise ImportError if an installed package is older than its entry in `requirements`.

    pip does not check that after `--no-deps` or `--py-files`. A package without metadata passes.
    `owner` starts the message, and says whose interpreter this is.
    """
    from importlib import metadata

    outdated = {}
    for requirement in requirements:
        with suppress(metadata.PackageNotFoundError):
            version = metadata.version(requirement.name)
            if version and parse_version(version) < parse_version(requirement.min_version):
                outdated[f"{requirement.name} {version}"] = f'"{requirement}"'
    if outdated:
        raise ImportError(
            f"{owner} Python ({sys.executable}) has {', '.join(outdated)}, which sparkkm does not "
            f"support. Upgrade with: pip install {' '.join(outdated.values())}"
        )


def parse_version(version: str) -> tuple[int, ...]:
    """Return the major, minor and patch numbers of `version`, such as (2, 1, 0) for "2.1rc1"."""
    release = re.split(r"[^\d.]", version)[0]
    return (*map(int, re.findall(r"\d+", release)), 0, 0, 0)[:3]
