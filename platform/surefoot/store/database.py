"""Connections and transactions, alike on SQLite and PostgreSQL."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from filelock import FileLock
from sqlalchemy import URL, Connection, Engine, create_engine, event, func, make_url, select
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import ArgumentError, InterfaceError, InternalError, OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeout

OUTAGES = (OperationalError, InterfaceError, InternalError, PoolTimeout)  # worth trying again
_READ_ONLY = "25006"  # PostgreSQL's code for a write to a standby, or to a former primary
_MIGRATION_LOCK = 0x5375726566  # any number, so long as every server uses the same
_migrating = threading.Lock()  # Alembic keeps its state in module globals


class UnusableDatabase(ValueError):
    """The URL or the schema is one that this version cannot work with."""


class Database:
    """Opens the database and brings its schema up to date. Processes may do so at the same time."""

    def __init__(self, url: str) -> None:
        try:
            parsed = make_url(url)
        except (ArgumentError, ValueError):
            parsed = URL.create("unknown")
        self._sqlite = parsed.get_backend_name() == "sqlite"
        if self._sqlite and parsed.database not in (None, "", ":memory:"):
            self.engine = _open_sqlite(parsed)
        elif parsed.get_backend_name() in ("postgres", "postgresql"):
            self.engine = _open_postgres(parsed)
        else:
            raise UnusableDatabase(
                "the database must be sqlite:///FILE or postgresql://USER:PASSWORD@HOST/NAME"
            )
        self._migrate()

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """One consistent view, which holds up no writer."""
        with self.engine.connect() as connection:
            if self._sqlite:
                connection.exec_driver_sql("BEGIN")
            else:
                connection.execution_options(isolation_level="REPEATABLE READ")
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """A transaction that commits if the block ends well. Make no network call inside it."""
        with self.engine.begin() as connection:
            if self._sqlite:
                # A transaction that read first would fail, not wait, on meeting another writer.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def close(self) -> None:
        self.engine.dispose()

    def _migrate(self) -> None:
        config = Config()
        config.set_main_option("script_location", "surefoot.store:migrations")
        with _migrating, self.write() as connection:
            if not self._sqlite:
                connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            config.attributes["connection"] = connection
            try:
                command.upgrade(config, "head")
            except CommandError as error:
                raise UnusableDatabase(
                    f"the database was written by a newer Surefoot; upgrade this one ({error})"
                ) from None


def _open_sqlite(url: URL) -> Engine:
    path = Path(str(url.database))
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not path.exists():  # SQLite gives its other files the same mode
        path.touch(0o600)
    for file in (path, Path(f"{path}-wal"), Path(f"{path}-shm")):
        with suppress(FileNotFoundError, PermissionError):  # not there, or another user's
            file.chmod(0o600)
    # With isolation_level=None the driver leaves BEGIN to `read` and `write`.
    options = {"timeout": 30, "isolation_level": None}
    engine = create_engine(url, connect_args=options, max_overflow=-1, hide_parameters=True)

    @event.listens_for(engine, "connect")
    def prepare(connection: Any, _: Any) -> None:
        connection.execute("PRAGMA foreign_keys = ON")
        # SQLite's own lower() knows only ASCII, and searches should match as in PostgreSQL.
        connection.create_function("lower", 1, str.lower, deterministic=True)
        connection.create_function("regexp_replace", 4, _replace_all, deterministic=True)

    # Changing the journal mode does not wait for other connections: it fails.
    with FileLock(f"{path}.lock", mode=0o600), engine.connect() as connection:
        connection.exec_driver_sql("PRAGMA journal_mode = WAL")
    return engine


def _replace_all(text: str, pattern: str, replacement: str, _flags: str) -> str:
    return re.sub(pattern, replacement, text)


def _open_postgres(url: URL) -> Engine:
    # A server that vanishes should give an error in seconds, not hang its callers for hours.
    defaults = {"connect_timeout": "10", "tcp_user_timeout": "30000", "keepalives_idle": "10"}
    if "," in ",".join(url.normalized_query.get("host", [url.host or ""])):
        defaults["target_session_attrs"] = "read-write"  # of several hosts, the primary
    url = url.set(drivername="postgresql+psycopg", query={**defaults, **url.query})
    # A prepared statement belongs to one connection, and PgBouncer gives each transaction another.
    options = {"prepare_threshold": None}
    try:
        engine = create_engine(
            url, connect_args=options, pool_pre_ping=True, max_overflow=20, hide_parameters=True
        )
    except ImportError:
        raise UnusableDatabase("PostgreSQL needs: pip install 'psycopg[binary]'") from None

    @event.listens_for(engine, "handle_error")
    def leave_former_primary(context: ExceptionContext) -> None:
        if getattr(context.original_exception, "sqlstate", None) == _READ_ONLY:
            context.is_disconnect = True  # which empties the pool

    return engine
