"""A crash at any step of `write().overwrite().save()` leaves a model that loads."""

import itertools
import shutil
from contextlib import suppress
from pathlib import Path

import sparkkm
from sparkkm import KMeans
from sparkkm.core.persistence.store import ArrowStore
from sparkkm.ml.saving import save_to_store
from tests.helpers import make_vector_frame


class CrashError(Exception):
    """Simulates the termination of the process."""


class CrashingStore(ArrowStore):
    """Raises CrashError at the `crash_step`-th of the states that a write passes through."""

    def __init__(self, crash_step):
        self._remaining_steps = crash_step

    def write_text(self, directory, line, overwrite):
        self._write_in_steps(super().write_text, directory, line, overwrite)

    def write_table(self, directory, table, overwrite):
        self._write_in_steps(super().write_table, directory, table, overwrite)

    def _write_in_steps(self, write, directory, content, overwrite):
        shutil.rmtree(directory, ignore_errors=True)
        self._count_step()
        write(directory, content, overwrite)
        [file] = Path(directory).iterdir()
        complete = file.read_bytes()
        file.write_bytes(complete[: len(complete) // 2])
        self._count_step()
        file.write_bytes(complete)
        self._count_step()

    def _count_step(self):
        self._remaining_steps -= 1
        if self._remaining_steps < 0:
            raise CrashError


def test_overwrite_with_two_consecutive_crashes_loads_old_or_new_model(tmp_path):
    models = {k: KMeans(k=k).fit(make_vector_frame([0, 1, 5, 9])) for k in (1, 2, 3, 4)}
    observed_ks = set()
    for crash_steps in itertools.product(range(13), repeat=2):
        directory = tmp_path / str(crash_steps)
        models[1].save(directory)
        current_k = 1
        for new_k, crash_step in zip((2, 3), crash_steps, strict=True):
            with suppress(CrashError):
                save_to_store(
                    CrashingStore(crash_step), str(directory), models[new_k], overwrite=True
                )
            loaded_k = len(sparkkm.load(directory).clusterIds)
            assert loaded_k in (current_k, new_k), crash_steps
            current_k = loaded_k
        observed_ks.add(current_k)
        models[4].write().overwrite().save(str(directory))
        assert len(sparkkm.load(directory).clusterIds) == 4
        assert sorted(path.name for path in directory.iterdir()) == ["data", "metadata"]
    assert observed_ks == {1, 2, 3}
