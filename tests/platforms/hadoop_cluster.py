"""HDFS and YARN on the loopback interface: Hadoop's four daemons, each in its own JVM."""

import getpass
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import quote, urlsplit
from xml.etree import ElementTree

import pyspark

from tests.helpers import ROOT
from tests.processes import find_free_port, kill_process_tree, wait_until

_PLATFORMS = ROOT / ".platforms"
_SPARK_HOME = Path(pyspark.__file__).parent
_SERVER_CLASSES = {
    "namenode": "org.apache.hadoop.hdfs.server.namenode.NameNode",
    "datanode": "org.apache.hadoop.hdfs.server.datanode.DataNode",
    "resourcemanager": "org.apache.hadoop.yarn.server.resourcemanager.ResourceManager",
    "nodemanager": "org.apache.hadoop.yarn.server.nodemanager.NodeManager",
}
_EVENT_LOG_NAME = "events"
_UNUSED_FILE_PATTERNS = ("*/tests/*", "*/include/*", "*.pyi")
_NODE_MEMORY_MB = 20 * 1024
# Servers whose port clients must know in advance. The others take any free one.
_FIXED_ADDRESS_KEYS = (
    "dfs.namenode.rpc-address",
    "dfs.namenode.http-address",
    "yarn.resourcemanager.address",
    "yarn.resourcemanager.scheduler.address",
    "yarn.resourcemanager.resource-tracker.address",
    "yarn.resourcemanager.webapp.address",
)
_EPHEMERAL_ADDRESS_KEYS = (
    "dfs.datanode.address",
    "dfs.datanode.http.address",
    "dfs.datanode.ipc.address",
    "yarn.resourcemanager.admin.address",
    "yarn.nodemanager.address",
    "yarn.nodemanager.localizer.address",
    "yarn.nodemanager.webapp.address",
)
_LOG4J_PROPERTIES = """
rootLogger.level = info
rootLogger.appenderRef.console.ref = console
appender.console.type = Console
appender.console.name = console
appender.console.layout.type = PatternLayout
appender.console.layout.pattern = %d %p %c{1}: %m%n
"""


@dataclass(frozen=True)
class HadoopCluster:
    """A running cluster, whose configuration, data and logs are in `directory`."""

    directory: Path
    settings: Mapping[str, str]
    node_manager: subprocess.Popen

    @property
    def client_variables(self) -> dict[str, str]:
        """The environment variables with which spark-submit finds this cluster."""
        conf_directory = str(self.directory / "conf")
        return {
            "HADOOP_CONF_DIR": conf_directory,
            "SPARK_CONF_DIR": conf_directory,
            "SPARK_LOCAL_IP": "127.0.0.1",
        }

    @property
    def container_log_directory(self) -> Path:
        """The directory of the files APPLICATION/CONTAINER/NAME, which `yarn logs` would show."""
        return Path(self.settings["yarn.nodemanager.log-dirs"])

    @property
    def event_log_directory(self) -> Path:
        """The directory of Spark's event logs, which a history server would show."""
        return self.directory / _EVENT_LOG_NAME

    def query_yarn(self, resource: str) -> dict:
        """Return a `resource` of the ResourceManager's REST API, such as "apps"."""
        address = self.settings["yarn.resourcemanager.webapp.address"]
        return json.loads(_send_request("GET", f"http://{address}/ws/v1/cluster/{resource}"))

    def call_hdfs(self, method: str, path: str, query: str, body=None) -> bytes:
        """Send a WebHDFS request about `path`, and return the body of the response."""
        address = self.settings["dfs.namenode.http-address"]
        url = f"http://{address}/webhdfs/v1{quote(path)}?user.name={getpass.getuser()}&{query}"
        return _send_request(method, url, body)

    def list_directory(self, path: str) -> dict[str, dict]:
        """Return the WebHDFS FileStatus of each entry of the HDFS directory `path`, by name."""
        response = json.loads(self.call_hdfs("GET", path, "op=LISTSTATUS"))
        return {status["pathSuffix"]: status for status in response["FileStatuses"]["FileStatus"]}

    def upload_path(self, source: Path, destination: str) -> None:
        """Copy the local file or directory `source` to the HDFS path `destination`."""
        if source.is_dir():
            for child in source.iterdir():
                self.upload_path(child, f"{destination}/{child.name}")
        else:
            self.call_hdfs("PUT", destination, "op=CREATE&overwrite=true", source.read_bytes())

    def download_directory(self, source: str, destination: Path) -> Path:
        """Copy the HDFS directory `source` to the new local `destination`, and return that."""
        destination.mkdir(parents=True)
        for name, status in self.list_directory(source).items():
            path = f"{source}/{name}"
            if status["type"] == "DIRECTORY":
                self.download_directory(path, destination / name)
            else:
                (destination / name).write_bytes(self.call_hdfs("GET", path, "op=OPEN"))
        return destination

    def is_ready(self) -> bool:
        """Return whether YARN has its node, and HDFS accepts a file."""
        with suppress(OSError):
            if self.query_yarn("metrics")["clusterMetrics"]["activeNodes"]:
                self.call_hdfs("PUT", "/ready", "op=CREATE&overwrite=true", b"1")
                return True
        return False


@contextmanager
def start_hadoop_cluster(directory: Path) -> Iterator[HadoopCluster]:
    """Yield a cluster of one node, which is stopped on exit."""
    assert (_PLATFORMS / "hadoop").is_dir(), "`make test-platforms` installs Hadoop's jars"
    settings = _build_settings(directory)
    _write_configuration(directory / "conf", settings)
    java = Path(shutil.which("java")).resolve()
    # The daemons log through Spark's SLF4J and Log4j.
    class_path = [
        directory / "conf",
        *_SPARK_HOME.glob("jars/slf4j-*"),
        *_SPARK_HOME.glob("jars/log4j-*"),
        _PLATFORMS / "hadoop/*",
    ]
    java_command = [
        java,
        *("-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"),
        # Without Hadoop's native library, the NodeManager runs chmod for each unpacked file.
        "-Djdk.lang.Process.launchMechanism=VFORK",
        "--add-opens=java.base/java.lang=ALL-UNNAMED",
        f"-Dlog4j.configurationFile={directory}/conf/daemons.properties",
        *("-cp", os.pathsep.join(map(str, class_path))),
    ]
    # Containers inherit some of these, and nothing else of this process.
    environment = {
        "PATH": "/usr/bin:/bin",
        "JAVA_HOME": str(java.parents[1]),
        "JAVA_TOOL_OPTIONS": os.environ.get("JAVA_TOOL_OPTIONS", ""),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "LANG": "C.UTF-8",
    }
    with ExitStack() as cleanup:

        def start_daemon(name: str, *arguments: str) -> subprocess.Popen:
            log_file = cleanup.enter_context((directory / f"{name}.log").open("a"))
            command = [*java_command, _SERVER_CLASSES[name], *arguments]
            process = subprocess.Popen(
                command, cwd=directory, env=environment, stdout=log_file, stderr=log_file
            )
            cleanup.callback(kill_process_tree, process)
            return process

        assert start_daemon("namenode", "-format").wait() == 0, f"see the log in {directory}"
        daemons = {name: start_daemon(name) for name in _SERVER_CLASSES}
        cluster = HadoopCluster(directory, settings, daemons["nodemanager"])

        def is_cluster_ready() -> bool:
            for name, process in daemons.items():
                assert process.poll() is None, (directory / f"{name}.log").read_text()[-3000:]
            return cluster.is_ready()

        wait_until(is_cluster_ready, "HDFS and YARN", poll_seconds=1)
        yield cluster


def pack_environment(archive: Path, compress_level: int) -> None:
    """Write the environment of dependencies/packed.txt to `archive` with venv-pack."""
    prefix = _PLATFORMS / "packed"
    options = "--prefix", prefix, "--output", archive, "--compress-level", str(compress_level)
    options += tuple(f"--exclude={pattern}" for pattern in _UNUSED_FILE_PATTERNS)
    subprocess.run([prefix / "bin/venv-pack", "--quiet", *options], check=True, stdout=sys.stderr)


def _build_settings(directory: Path) -> dict[str, str]:
    """Return the Hadoop settings of a cluster in `directory`."""
    addresses = {key: f"127.0.0.1:{find_free_port()}" for key in _FIXED_ADDRESS_KEYS}
    return {
        **addresses,
        **dict.fromkeys(_EPHEMERAL_ADDRESS_KEYS, "127.0.0.1:0"),
        "fs.defaultFS": f"hdfs://{addresses['dfs.namenode.rpc-address']}",
        "hadoop.tmp.dir": str(directory / "data"),
        "dfs.replication": "1",
        "dfs.datanode.hostname": "127.0.0.1",
        "dfs.namenode.acls.enabled": "true",
        # By default a node refuses containers once its disk is 90% full, however much is free.
        "yarn.nodemanager.disk-health-checker.max-disk-utilization-per-disk-percentage": "100",
        "yarn.nodemanager.hostname": "127.0.0.1",
        "yarn.nodemanager.log-dirs": str(directory / "containers"),
        "yarn.nodemanager.user-home-dir": str(directory / "home"),
        "yarn.nodemanager.env-whitelist": "PATH,JAVA_HOME,JAVA_TOOL_OPTIONS,SPARK_LOCAL_IP,LANG",
        "yarn.nodemanager.resource.memory-mb": str(_NODE_MEMORY_MB),
        "yarn.scheduler.maximum-allocation-mb": str(_NODE_MEMORY_MB),
        # A JVM reserves far more virtual memory than it uses. Resident memory is still limited.
        "yarn.nodemanager.vmem-check-enabled": "false",
        "yarn.nodemanager.disk-health-checker.enable": "false",
        "yarn.resourcemanager.nodemanagers.heartbeat-interval-ms": "200",
        "yarn.resourcemanager.connect.retry-interval.ms": "1000",
        "yarn.scheduler.capacity.root.queues": "default",
        "yarn.scheduler.capacity.root.default.capacity": "100",
        "yarn.scheduler.capacity.maximum-am-resource-percent": "1",
    }


def _write_configuration(conf_directory: Path, settings: Mapping[str, str]) -> None:
    """Write the site's files for Hadoop and for Spark."""
    conf_directory.mkdir()
    for name in ("core-site", "hdfs-site", "yarn-site", "capacity-scheduler"):
        root = ElementTree.Element("configuration")
        for key, value in settings.items():
            entry = ElementTree.SubElement(root, "property")
            ElementTree.SubElement(entry, "name").text = key
            ElementTree.SubElement(entry, "value").text = value
        ElementTree.ElementTree(root).write(conf_directory / f"{name}.xml")
    (conf_directory / "daemons.properties").write_text(_LOG4J_PROPERTIES)
    event_log_directory = conf_directory.with_name(_EVENT_LOG_NAME)
    event_log_directory.mkdir()
    spark_defaults = {
        # As on a vendor's cluster, Spark is installed on the node, so no job uploads its jars.
        "spark.yarn.jars": f"local:{_SPARK_HOME}/jars/*",
        "spark.ui.enabled": "false",
        "spark.eventLog.enabled": "true",
        "spark.eventLog.dir": event_log_directory.as_uri(),
        "spark.eventLog.compress": "false",
        "spark.eventLog.rolling.enabled": "false",
    }
    lines = [f"{key} {value}\n" for key, value in spark_defaults.items()]
    (conf_directory / "spark-defaults.conf").write_text("".join(lines))


def _send_request(method: str, url: str, body: bytes | None = None) -> bytes:
    """Return the body of the response. WebHDFS takes `body` only after it has redirected."""
    response = _open_url(method, url, None)
    if location := response.getheader("Location"):
        response = _open_url(method, location, body)
    content = response.read()
    if response.status >= 400:
        raise OSError(f"{method} {url} returned {response.status}: {content[:500]!r}")
    return content


def _open_url(method: str, url: str, body: bytes | None):
    address = urlsplit(url)
    assert address.hostname in ("127.0.0.1", "localhost"), url
    connection = HTTPConnection(address.netloc)
    headers = {"Accept": "application/json", "Connection": "close"}
    connection.request(method, f"{address.path}?{address.query}", body, headers)
    return connection.getresponse()
