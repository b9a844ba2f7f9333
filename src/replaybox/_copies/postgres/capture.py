"""Learn what a trial did to its copy, without reading the tables that it left alone.

A trigger on each table logs the rows that come and go. The log is believed only for a table whose definition, file and
trigger are still the template's. Any other table is read whole.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import psycopg
from psycopg import sql
from psycopg.abc import Buffer
from psycopg.adapt import Loader
from psycopg.rows import dict_row
from psycopg.types.string import TextLoader

from replaybox._copies.postgres.tables import Row

type Connection = psycopg.Connection[Any]

# The log holds rows as text, which must not depend on what the agent's session has set.
_TEXT_FORMS = {
    "search_path": "pg_catalog",
    "DateStyle": "ISO",
    "IntervalStyle": "postgres",
    "TimeZone": "UTC",
    "extra_float_digits": "1",
    "bytea_output": "hex",
    "lc_monetary": "C",
}
_SESSION = _TEXT_FORMS | {"statement_timeout": "0", "idle_session_timeout": "0", "default_transaction_read_only": "off"}

_LOG = f"""
CREATE SCHEMA replaybox;
CREATE TABLE replaybox.log (relation oid, content text, sign int);
CREATE FUNCTION replaybox.log() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
{" ".join(f"SET {name} = '{value}'" for name, value in _TEXT_FORMS.items())}
AS $$ BEGIN
    IF TG_OP <> 'INSERT' THEN INSERT INTO replaybox.log VALUES (TG_RELID, OLD::text, -1); END IF;
    IF TG_OP <> 'DELETE' THEN INSERT INTO replaybox.log VALUES (TG_RELID, NEW::text, 1); END IF;
    RETURN NULL;
END $$;
"""
# An enum's label or a composite type's field is part of every row that holds it, so those count for all tables.
_TABLES = """
SELECT CASE nspname WHEN 'public' THEN '' ELSE nspname || '.' END || c.relname,
       CASE c.relkind WHEN 'r' THEN 'ONLY ' ELSE '' END || c.oid::regclass,
       ARRAY(SELECT attname::text FROM pg_index, unnest(indkey[:indnkeyatts - 1]) WITH ORDINALITY k(number, place),
                                       pg_attribute
             WHERE indrelid = c.oid AND indisprimary AND attrelid = c.oid AND attnum = number ORDER BY place),
       ARRAY(SELECT oid::regclass::text FROM pg_class WHERE oid = ANY(parts) AND relkind = 'r' ORDER BY oid),
       md5((parts,
            ARRAY(SELECT relfilenode FROM pg_class WHERE oid = ANY(parts) ORDER BY oid),
            ARRAY(SELECT (attname, attnum, atttypid, atttypmod)::text FROM pg_attribute
                  WHERE attrelid = c.oid AND attnum > 0 ORDER BY attnum),
            ARRAY(SELECT xmin::text FROM pg_trigger WHERE tgrelid = ANY(parts) AND tgname = 'replaybox' ORDER BY oid),
            (SELECT md5(array_agg(enumlabel ORDER BY oid)::text) FROM pg_enum),
            (SELECT md5(array_agg(attname ORDER BY attrelid, attnum)::text) FROM pg_attribute
             WHERE attrelid = ANY(ARRAY(SELECT oid FROM pg_class WHERE relkind = 'c')))
           )::text)
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace,
     LATERAL (SELECT c.oid || ARRAY(SELECT relid::oid FROM pg_partition_tree(c.oid) WHERE c.relkind = 'p' ORDER BY 1)
             ) AS tree(parts)
WHERE c.relkind IN ('r', 'p') AND NOT relispartition AND nspname !~ '^(pg_|information_schema$|replaybox$)'
  AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')
ORDER BY 1
"""


class Table(NamedTuple):
    """A table as the catalog describes it. A partitioned table counts as one."""

    source: str
    """What follows FROM in a query of it."""
    key: list[str]
    parts: list[str]
    """The relations that hold its rows, as SQL names them."""
    signature: str


def connect(url: str, database: str | None) -> Connection:
    options = " ".join(f"-c {name}={value}" for name, value in (_SESSION | {"jit": "off"}).items())
    connection = psycopg.connect(url, dbname=database, autocommit=True, options=options, client_encoding="UTF8")
    adapters = connection.adapters
    for kind in adapters.types:
        usual = adapters.get_loader(kind.oid, psycopg.pq.Format.TEXT)
        if kind.name.endswith("range") or kind.name == "record":
            adapters.register_loader(kind.oid, TextLoader)
        elif usual and kind.name in ("date", "time", "timetz", "timestamp", "timestamptz", "interval"):
            adapters.register_loader(kind.oid, _or_text(usual))
    return connection


def _or_text(usual: Callable[..., Any]) -> type[Loader]:
    class Lenient(Loader):
        """Gives the text of a value that Python has no room for, such as the date 'infinity'."""

        def __init__(self, *arguments: Any) -> None:
            self._usual = usual(*arguments)

        def load(self, data: Buffer) -> Any:
            try:
                return self._usual.load(data)
            except psycopg.DataError:
                return bytes(data).decode()

    return Lenient


def tables_in(connection: Connection) -> dict[str, Table]:
    return {name: Table(*rest) for name, *rest in connection.execute(_TABLES)}


def prepare_template(connection: Connection) -> None:
    connection.execute("SET session_replication_role = replica")  # The seed's event triggers must not see this.
    connection.execute(_LOG)
    for table in tables_in(connection).values():
        for part in table.parts:
            connection.execute(
                f"CREATE TRIGGER replaybox AFTER INSERT OR UPDATE OR DELETE ON {part} FOR EACH ROW "
                f"EXECUTE FUNCTION replaybox.log(); ALTER TABLE {part} ENABLE ALWAYS TRIGGER replaybox"
            )
    # Only a superuser may own these, so they cannot go to a trial's role with the rest.
    for kind, listing in (
        ("EVENT TRIGGER", "SELECT evtname FROM pg_event_trigger"),
        ("FOREIGN DATA WRAPPER", "SELECT fdwname FROM pg_foreign_data_wrapper"),
    ):
        for (name,) in connection.execute(listing).fetchall():
            connection.execute(sql.SQL(f"ALTER {kind} {{}} OWNER TO CURRENT_USER").format(sql.Identifier(name)))
    connection.execute("VACUUM (FREEZE, ANALYZE)")


def _rows(connection: Connection, query: str | sql.Composed) -> list[Row]:
    with connection.cursor(row_factory=dict_row) as cursor:
        return cursor.execute(query, prepare=False).fetchall()


def read_rows(connection: Connection, table: Table, key: str | None = None) -> list[Row]:
    """All of them, or the row whose primary key `Rows.by_key` would spell like this, if there is one."""
    if key is None:
        return _rows(connection, f"SELECT * FROM {table.source}")
    values = [key]
    if len(table.key) > 1:
        values = [re.sub(r"\\(.)", r"\1", part) for part in re.findall(r"((?:\\.|[^,\\])*),", f"{key},")]
    if len(values) == len(table.key):
        columns = sql.SQL(", ").join(map(sql.Identifier, table.key))
        wanted = sql.SQL(", ").join(map(sql.Literal, values))
        with suppress(psycopg.DataError):  # The text is no value of the key's type.
            query = sql.SQL("SELECT * FROM {} WHERE ({}) = ({})").format(sql.SQL(table.source), columns, wanted)
            return _rows(connection, query)
    return []


def logged_relations(connection: Connection) -> set[str]:
    return {name for (name,) in connection.execute("SELECT DISTINCT relation::regclass::text FROM replaybox.log")}


def logged_rows(connection: Connection, part: str, sign: int) -> list[Row]:
    """The rows that have come (1) or gone (-1) on balance."""
    query = sql.SQL(
        """
        WITH net AS MATERIALIZED (
            SELECT content, sum(sign) * {sign} AS times, min(ctid) AS place FROM replaybox.log
            WHERE relation = {name}::regclass GROUP BY content HAVING sum(sign) * {sign} > 0
        ), typed AS MATERIALIZED (SELECT content::{part} AS whole, times, place FROM net)
        SELECT (whole).* FROM typed, generate_series(1, times) ORDER BY typed.place
        """
    )
    return _rows(connection, query.format(sign=sign, name=part, part=sql.SQL(part)))


class WriteCounts(NamedTuple):
    """How many rows have been written, rolled back or not. A session's writes count once it has ended."""

    anywhere: int
    to_definitions: int
    """In the catalogs from which `tables_in` takes its answer."""


def write_counts(connection: Connection) -> WriteCounts | None:
    """None if the server keeps no count."""
    query = """
        SELECT pg_stat_get_db_tuples_inserted(oid) + pg_stat_get_db_tuples_updated(oid)
               + pg_stat_get_db_tuples_deleted(oid),
               (SELECT sum(pg_stat_get_tuples_inserted(c) + pg_stat_get_tuples_updated(c)
                           + pg_stat_get_tuples_deleted(c))
                FROM unnest('{pg_class,pg_attribute,pg_namespace,pg_index,pg_inherits,pg_trigger,pg_enum,pg_depend}'
                            ::regclass[]) c)
        FROM pg_database WHERE datname = current_database() AND current_setting('track_counts')::bool
    """
    counts = connection.execute(query).fetchone()
    return WriteCounts(*counts) if counts else None


def sequence_values(connection: Connection) -> list[Any]:
    names = connection.execute("SELECT seqrelid::regclass::text FROM pg_sequence ORDER BY seqrelid").fetchall()
    query = " UNION ALL ".join(f"SELECT last_value, is_called FROM {name}" for (name,) in names)
    return connection.execute(query).fetchall() if names else []
