"""Real PostgreSQL and S3 servers on loopback.

A test module gets the fixtures with `pytest_plugins = ["tests.support.servers"]`.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.needs import program


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in sockets]


def _await_ready(process, log, probe, errors):
    deadline = time.monotonic() + 120
    while True:
        try:
            return probe()
        except errors as error:
            if process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"the server did not start: {error}\n{log.read_text()[-3000:]}")
            time.sleep(0.05)


class Postgres:
    """It can be stopped and started again, for tests of an outage."""

    def __init__(self):
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        self._bin = Path(program("initdb", "postgres", *debian)).resolve().parent
        # PostgreSQL refuses to run as root, and another user cannot enter pytest's folders.
        self.user = "nobody" if os.geteuid() == 0 else None
        self.folder = Path(tempfile.mkdtemp(prefix="surefoot-postgres-"))
        if self.user:
            shutil.chown(self.folder, self.user)
        (self.port,) = free_ports(1)
        options = ["--username=surefoot", "--auth=trust", "--encoding=UTF8", "--locale=C.UTF-8"]
        subprocess.run(
            [self._bin / "initdb", "--no-sync", *options, "data"],
            cwd=self.folder,
            user=self.user,
            check=True,
            capture_output=True,
        )

    def start(self):
        import psycopg

        log = self.folder / "log"
        listen = ["-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        with log.open("a") as output:
            self._process = subprocess.Popen(
                [self._bin / "postgres", "-D", "data", "-F", *listen],
                cwd=self.folder,
                user=self.user,
                stdout=output,
                stderr=output,
            )
        _await_ready(self._process, log, lambda: self.execute("SELECT 1"), psycopg.Error)

    def stop(self):
        self._process.send_signal(signal.SIGINT)  # drops its clients
        self._process.wait(60)

    def remove(self):
        self.stop()
        shutil.rmtree(self.folder)

    def url(self, name):
        return f"postgresql://surefoot@127.0.0.1:{self.port}/{name}"

    def new_database(self):
        name = f"test_{uuid.uuid4().hex}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def execute(self, statement):
        import psycopg

        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(statement)


@pytest.fixture(scope="session")
def postgres():
    server = Postgres()
    server.start()
    yield server
    server.remove()


@pytest.fixture
def postgres_url(postgres):
    """An empty database."""
    return postgres.new_database()


@pytest.fixture
def pgbouncer_url(postgres, postgres_url):
    """The same through PgBouncer, which gives each transaction the next of its connections."""
    import psycopg

    (port,), folder = free_ports(1), postgres.folder
    (folder / "users").write_text('"surefoot" ""\n')
    (folder / "pgbouncer.ini").write_text(f"""
[databases]
* = host=127.0.0.1 port={postgres.port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = trust
auth_file = users
pool_mode = transaction
server_round_robin = 1
""")
    command = [program("pgbouncer", "postgres", "/usr/sbin"), "pgbouncer.ini"]
    url, log = postgres_url.replace(f":{postgres.port}/", f":{port}/"), folder / "pgbouncer.log"
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=folder, user=postgres.user, stderr=output)
    _await_ready(process, log, lambda: psycopg.connect(url).close(), psycopg.Error)
    yield url
    process.kill()
    process.wait()


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request, tmp_path):
    """An empty database of each kind."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'surefoot.db'}"
    return request.getfixturevalue("postgres_url")


@pytest.fixture(scope="session")
def s3_environment(tmp_path_factory):
    """Starts SeaweedFS with a bucket named surefoot. These variables point an S3 client at it."""
    weed = program("weed", "s3")
    import botocore.config
    import botocore.exceptions
    import botocore.session

    folder = tmp_path_factory.mktemp("s3")
    keys = {"accessKey": "surefoot-test", "secretKey": uuid.uuid4().hex}
    identity = {"name": "test", "credentials": [keys], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    parts = ("s3", "master", "volume", "filer")
    names = [f"{part}.port{grpc}" for part in parts for grpc in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    flags = [
        *(f"-{name}={port}" for name, port in ports.items()),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.peers=none"),
        *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-dir=.", "-volume.max=64"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *("-master.volumeSizeLimitMB=256", "-volume.minFreeSpace=100MiB"),
    ]
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": keys["accessKey"],
        "AWS_SECRET_ACCESS_KEY": keys["secretKey"],
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as patch:
        _use(patch, environment)
        once = botocore.config.Config(retries={"total_max_attempts": 1})
        client = botocore.session.get_session().create_client("s3", config=once)

    def writable():
        if not client.list_buckets()["Buckets"]:
            client.create_bucket(Bucket="surefoot")
        for _ in range(2):  # a new server takes one write, then holds the next for up to 15 s
            client.put_object(Bucket="surefoot", Key="ready", Body=b"yes")

    with (folder / "log").open("w") as log:
        process = subprocess.Popen([weed, "server", *flags], cwd=folder, stdout=log, stderr=log)
    try:
        errors = (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError)
        _await_ready(process, folder / "log", writable, errors)
        yield environment
    finally:
        process.kill()
        process.wait()


def _use(patch, environment):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        patch.delenv(name)
    for name, value in environment.items():
        patch.setenv(name, value)


@pytest.fixture
def s3_url(s3_environment, monkeypatch):
    """An empty prefix, with this process's environment set up to reach it."""
    _use(monkeypatch, s3_environment)
    return f"s3://surefoot/{uuid.uuid4().hex}"


@pytest.fixture(params=["folder", "s3"])
def storage_url(request, tmp_path):
    """Empty storage of each kind."""
    if request.param == "folder":
        return str(tmp_path / "storage")
    return request.getfixturevalue("s3_url")
