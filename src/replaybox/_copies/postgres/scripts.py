"""Make a seed's SQL fit for the one empty database that it is loaded into, on a server that may be the user's."""

import re
from collections.abc import Iterable, Iterator

from replaybox._errors import Problem

_NAME = rb'(?:"(?:[^"]|"")*"|[^\s",;]+)'
_STARTS_DATA = re.compile(rb"COPY .* FROM stdin\b[^;]*;\s*", re.IGNORECASE)
_STARTS_OBJECTS = (b"-- Name: ", b"-- Data for Name: ", b"CREATE ", b"INSERT ")
_OF_ITS_SERVER = re.compile(
    rb"(?:ALTER .* OWNER TO|GRANT|REVOKE|ALTER DEFAULT PRIVILEGES|SET SESSION AUTH\w+|ALTER ROLE .* IN DATABASE"
    rb"|(?:DROP|CREATE) DATABASE|SET default_tablespace) .*;\s*|\\connect .*\s*"
)
_ITS_DATABASE = re.compile(rb"^((?:ALTER|COMMENT ON) DATABASE) " + _NAME)
_ROLES_OF_POLICY = re.compile(
    rb"^(CREATE POLICY %b ON \S+(?: AS \w+)?(?: FOR \w+)? TO) %b(?:, %b)*" % (_NAME, _NAME, _NAME)
)
_OTHER_DATABASE = re.compile(
    rb'\s*(?:(?:drop|create|alter)\s+database(?:\s+["\w]|\s*$)|\\c(?:onnect)?[ \t]+["\w])', re.I
)


def fitted(lines: Iterable[bytes], *, is_dump: bool) -> Iterator[bytes]:
    """Raises Problem for a line that would reach another database. Blank lines keep the line numbers true."""
    in_data, in_opening = False, True
    for number, line in enumerate(lines, 1):
        if in_data:
            in_data = line.rstrip() != b"\\."
        elif _STARTS_DATA.fullmatch(line):
            in_data, in_opening = True, False
        else:
            in_opening = in_opening and not line.startswith(_STARTS_OBJECTS)
            if is_dump:
                line = _for_any_server(line, in_opening=in_opening)
            if _OTHER_DATABASE.match(line):
                raise Problem(number, "a seed is loaded into a database that replaybox makes, and may name no other")
        yield line


def _for_any_server(line: bytes, *, in_opening: bool) -> bytes:
    """A dump names the roles and the database that it came from, and one made with --clean opens by dropping all."""
    if _OF_ITS_SERVER.fullmatch(line) or (in_opening and line.startswith((b"DROP ", b"ALTER "))):
        return b"\n"
    return _ROLES_OF_POLICY.sub(rb"\1 PUBLIC", _ITS_DATABASE.sub(rb'\1 :"DBNAME"', line))
