"""A standalone Spark cluster on the loopback interface: one master and two workers of one core."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyspark

from tests.processes import find_free_port, kill_process_tree, wait_until

SPARK_HOME = Path(pyspark.__file__).parent
WORKER_MEMORY = "4g"
_WORKER_NAMES = ("a", "b")


@contextmanager
def start_cluster(directory: Path) -> Iterator[str]:
    """Yield the master's URL. The daemons keep their logs and work files in `directory`."""
    port = find_free_port()
    url = f"spark://127.0.0.1:{port}"
    environment = os.environ | {
        "HOME": str(directory),
        "SPARK_HOME": str(SPARK_HOME),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_MASTER_OPTS": "-Dspark.master.rest.enabled=false",
    }
    log_path = directory / "daemons.log"
    with ExitStack() as cleanup:
        log_file = cleanup.enter_context(log_path.open("a"))

        def start_daemon(class_name: str, *arguments) -> None:
            command = [SPARK_HOME / "bin/spark-class", f"org.apache.spark.deploy.{class_name}"]
            command += ["--host", "127.0.0.1", "--webui-port", "0", *arguments]
            process = subprocess.Popen(command, env=environment, stdout=log_file, stderr=log_file)
            cleanup.callback(kill_process_tree, process)

        start_daemon("master.Master", "--port", str(port))
        for name in _WORKER_NAMES:
            resources = "--cores", "1", "--memory", WORKER_MEMORY, "--work-dir", directory / name
            start_daemon("worker.Worker", *resources, url)
        wait_until(
            lambda: log_path.read_text().count("Registering worker") >= len(_WORKER_NAMES),
            "the workers",
        )
        yield url
