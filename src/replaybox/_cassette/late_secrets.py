"""Hide, in lines that are already stored, the secrets that were named only afterwards."""

from msgspec import Raw
from msgspec.structs import replace

from replaybox._cassette.lines import Line, to_json
from replaybox._cassette.packing import snapshot_texts, whole_line
from replaybox._redaction.secrets import Secrets


def concealed(lines: list[Line], secrets: Secrets, *, with_arguments: bool) -> list[Line]:
    """The lines with placeholders for each known secret. Arguments make keys, so they must wait for trials to end."""
    if not (secrets.learned and secrets.appear_in(b"".join([to_json(lines), *snapshot_texts(lines)]))):
        return lines
    renamed: dict[str, str] = {}
    result = []
    for line in lines:
        new = line
        if secrets.might_hold(to_json(whole := whole_line(line))):
            new = replace(whole, **{part: Raw(to_json(secrets.conceal(data))) for part, data in line.data().items()})
            if with_arguments:
                new.args, new.ignored, new.stubs = secrets.conceal([line.args, line.ignored, line.stubs])
                if not line.sample_of:
                    renamed[line.name()] = new.name()
        if line.sample_of in renamed:
            new = replace(whole_line(new), sample_of=renamed[line.sample_of])
        result.append(new)
    return result
