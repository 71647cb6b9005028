"""A real MinIO on the loopback address, for tests and benchmarks. It needs `minio` on PATH, and s3fs."""

import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

USER, PASSWORD = "made-up-user", "made-up-password"


@contextmanager
def minio(folder: Path) -> Iterator[dict[str, str]]:
    """Gives the environment for its clients, in which they contact nothing else. It has the bucket `team`."""
    (folder / "data" / "team").mkdir(parents=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    settings = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", str(folder / "data")]
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "MINIO_CALLHOME_ENABLE": "off", **settings}
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            while not _is_ready(port):
                if server.poll() is not None:
                    raise RuntimeError(f"MinIO did not start: {(folder / 'log').read_text()}")
                time.sleep(0.1)
            yield {
                "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
                "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
                "FSSPEC_S3_ENDPOINT_URL": f"http://127.0.0.1:{port}",
                "AWS_ACCESS_KEY_ID": USER,
                "AWS_SECRET_ACCESS_KEY": PASSWORD,
                "AWS_SESSION_TOKEN": "",
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
                "AWS_CONFIG_FILE": os.devnull,
                "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
                "no_proxy": "127.0.0.1",
            }
        finally:
            server.kill()


def _is_ready(port: int) -> bool:
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    with suppress(OSError):
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200
    return False
