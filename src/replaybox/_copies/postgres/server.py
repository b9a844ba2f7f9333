"""Make and drop templates and copies on one server, private or the user's.

Each database that is made here has a role of the same name, which bears a mark. Whoever uses it holds a shared advisory
lock on that name. So a marked role with no lock is a leftover, and nothing without the mark is ever touched.
"""

import base64
import hashlib
import hmac
import secrets
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

import psycopg
from psycopg import sql

from replaybox._copies.postgres import capture
from replaybox._copies.postgres.programs import OLDEST_VERSION
from replaybox._copies.postgres.seed import Seed, load
from replaybox._errors import SandboxError

_MARK = "Made by replaybox, which drops this role and its database when no run uses them."
_CONNECTIONS_OF_A_TRIAL = 50


class Server:
    """A superuser's connection to a server. Threads may share it."""

    def __init__(self, url: str, *, is_private: bool) -> None:
        self._url = url
        self._is_private = is_private
        self._admin = self.connect()
        self._idle: list[psycopg.Connection[Any]] = []
        info = self._admin.info
        self.address = info.host, info.port
        if info.server_version < OLDEST_VERSION * 10_000 or info.parameter_status("is_superuser") != "on":
            self._admin.close()
            raise SandboxError(f"postgres(): `url` must be a superuser's, on PostgreSQL {OLDEST_VERSION} or later.")
        # Advisory locks are seen only within one database, so each database that `url` may name has its own names.
        self._prefix = f"replaybox_{self.value('SELECT oid FROM pg_database WHERE datname = current_database()')}_"

    def connect(self, database: str | None = None) -> psycopg.Connection[Any]:
        return capture.connect(self._url, database)

    def execute(self, statement: str, *names: str, **values: Any) -> psycopg.Cursor[Any]:
        """`names` fill the numbered fields of the statement as identifiers, and `values` the named ones."""
        return self._admin.execute(sql.SQL(statement).format(*map(sql.Identifier, names), **values))

    def value(self, statement: str, **values: Any) -> Any:
        row = self.execute(statement, **values).fetchone()
        return row[0] if row else None

    def url_of(self, name: str, password: str) -> str:
        """The URL at which the role of this name reaches its database."""
        parts = urlsplit(self._url)
        query = [pair for pair in parse_qsl(parts.query) if pair[0] not in ("user", "password", "dbname")]
        address = f"postgresql://{name}:{password}@{parts.netloc.rpartition('@')[2]}/{name}"
        return f"{address}?{urlencode(query, safe='/', quote_via=quote)}" if query else address

    def new_password(self, role: str) -> str:
        password = secrets.token_hex(16)
        self.execute("ALTER ROLE {0} PASSWORD {secret}", role, secret=_scram_secret(password))
        return password

    def _create_role(self, name: str, attributes: str) -> None:
        self.execute(f"CREATE ROLE {{0}} LOGIN {attributes}; COMMENT ON ROLE {{0}} IS {{mark}}", name, mark=_MARK)

    def _advisory(self, function: str, name: str) -> Any:
        return self.value(f"SELECT pg_{function}(hashtextextended({{name}}, 0))", name=name)

    def template_name(self, key: str) -> str:
        return f"{self._prefix}seed_{key}"

    def load_template(self, seed: Seed, key: str) -> None:
        """Load the seed, unless another process has."""
        name = self.template_name(key)
        self._advisory("advisory_lock_shared", name)
        self._advisory("advisory_lock", f"loading {name}")
        try:
            if self.value("SELECT rolcanlogin FROM pg_roles WHERE rolname = {name}", name=name) is not False:
                self._drop(name)
                self._load(seed, name)
        finally:
            self._advisory("advisory_unlock", f"loading {name}")

    def _load(self, seed: Seed, name: str) -> None:
        if self._is_private:
            self.execute("REVOKE ALL ON DATABASE postgres, template1 FROM PUBLIC")
            self.execute("ALTER ROLE replaybox PASSWORD {secret}", secret=_scram_secret(self._admin.info.password))
        self._create_role(name, "SUPERUSER")  # Most extensions take a superuser to create.
        self.execute("ALTER ROLE {0} SET timezone = {zone}", name, zone=seed.timezone)
        self.execute("CREATE DATABASE {0} TEMPLATE template0", name)
        self.execute("REVOKE ALL ON DATABASE {0} FROM PUBLIC", name)
        load(seed, self.url_of(name, self.new_password(name)))
        self.disconnect(name)
        with closing(self.connect(name)) as template:
            capture.prepare_template(template)
        self.execute("ALTER ROLE {0} NOSUPERUSER NOLOGIN", name)

    @contextmanager
    def _apart(self) -> Iterator[psycopg.Connection[Any]]:
        """A connection for slow work, which would hold up everyone on the shared one."""
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self.connect()
        try:
            yield connection
        finally:
            self._idle.append(connection)

    @contextmanager
    def _locking(self, lock: str, template: str) -> Iterator[psycopg.Connection[Any]]:
        """A database cannot be copied while anyone is connected to it."""
        with self._apart() as connection:
            connection.execute(f"SELECT pg_{lock}(hashtextextended(%s, 0))", [f"reading {template}"])
            try:
                yield connection
            finally:
                connection.execute("SELECT pg_advisory_unlock_all()")

    @contextmanager
    def reading(self, template: str) -> Iterator[psycopg.Connection[Any]]:
        with self._locking("advisory_lock", template), closing(self.connect(template)) as connection:
            yield connection

    def clone(self, template: str, timezone: str) -> str:
        """Make a copy and its role, and return their name. What is in the copy still belongs to the template's role."""
        name = f"{self._prefix}copy_{secrets.token_hex(6)}"
        self._advisory("advisory_lock_shared", name)
        self._create_role(name, f"CONNECTION LIMIT {_CONNECTIONS_OF_A_TRIAL}")
        create = sql.SQL("CREATE DATABASE {0} TEMPLATE {1} OWNER {0} STRATEGY FILE_COPY")
        with self._locking("advisory_lock_shared", template) as connection:
            if connection.info.server_version >= 180_000:
                with suppress(psycopg.errors.InvalidParameterValue):  # Not every system can share a file's blocks.
                    connection.execute("SET file_copy_method = clone")
            connection.execute(create.format(sql.Identifier(name), sql.Identifier(template)))
        # PostgreSQL does not copy what the seed has set with ALTER DATABASE, such as the search path.
        self.execute(
            """
            REVOKE ALL ON DATABASE {0} FROM PUBLIC;
            ALTER ROLE {0} SET timezone = {zone};
            ALTER ROLE {0} SET temp_file_limit = '4GB';
            INSERT INTO pg_db_role_setting
            SELECT copy.oid, 0, setconfig FROM pg_db_role_setting, pg_database seed, pg_database copy
            WHERE setdatabase = seed.oid AND setrole = 0 AND seed.datname = {template} AND copy.datname = {name}
            """,
            name,
            zone=timezone,
            template=template,
            name=name,
        )
        return name

    def settings_of(self, name: str) -> Any:
        """What a copy's role can change that is kept outside its database."""
        return self.value(
            """
            SELECT (d.datacl, d.datconnlimit, d.datistemplate, d.datallowconn, shobj_description(d.oid, 'pg_database'),
                    ARRAY(SELECT s::text FROM pg_db_role_setting s
                          WHERE setdatabase = d.oid OR setrole = d.datdba ORDER BY 1))::text
            FROM pg_database d WHERE datname = {name}
            """,
            name=name,
        )

    def disconnect(self, role: str) -> None:
        """End the role's sessions, which rolls back what they left open, and wait until they are gone."""
        ending = "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity WHERE usename = {role}"
        while self.value(ending, role=role):
            time.sleep(0.002)

    def statements_under_way(self) -> set[Any]:
        query = "SELECT pid, query FROM pg_stat_activity WHERE state = 'active' AND usename <> current_user"
        return set(self.execute(query))

    def _is_ours(self, name: str) -> bool:
        marks = "SELECT shobj_description(oid, 'pg_authid') FROM pg_roles WHERE rolname = {name}"
        return bool(self.value(marks, name=name) == _MARK)

    def _drop(self, name: str) -> None:
        if self._is_ours(name):
            with suppress(psycopg.errors.InvalidCatalogName):
                self.execute("ALTER DATABASE {0} IS_TEMPLATE false", name)
            with self._apart() as connection:
                connection.execute(sql.SQL("DROP DATABASE IF EXISTS {} WITH (FORCE)").format(sql.Identifier(name)))
            # A template's role owns objects in copies that are being made. A later clearing drops it.
            with suppress(psycopg.errors.DependentObjectsStillExist):
                self.execute("DROP ROLE IF EXISTS {0}", name)

    def drop_copy(self, name: str) -> None:
        self._drop(name)
        self._advisory("advisory_unlock_shared", name)

    def clear_unused(self) -> None:
        """Drop what no process uses. This connection's own locks do not count, so it must have none that matter."""
        listing = "SELECT rolname FROM pg_roles WHERE starts_with(rolname, {prefix}) ORDER BY 1"
        for (name,) in self.execute(listing, prefix=self._prefix).fetchall():
            if self._advisory("try_advisory_lock", name):
                self._drop(name)
                self._advisory("advisory_unlock", name)

    def close(self) -> None:
        with closing(self._admin), suppress(psycopg.Error):
            if not self._is_private:
                self.execute("SELECT pg_advisory_unlock_all()")
                self.clear_unused()
        while self._idle:
            self._idle.pop().close()


def _scram_secret(password: str) -> str:
    """One round of hashing is enough for a random password. The usual 4,096 would slow every connection."""
    salt = secrets.token_bytes(16)
    salted = hashlib.pbkdf2_hmac("sha256", password.encode(), salt, 1)
    stored_key = hashlib.sha256(hmac.digest(salted, b"Client Key", "sha256")).digest()
    parts = salt, stored_key, hmac.digest(salted, b"Server Key", "sha256")
    return "SCRAM-SHA-256$1:{}${}:{}".format(*(base64.b64encode(part).decode() for part in parts))
