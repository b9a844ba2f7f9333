from datetime import UTC, datetime, timedelta, timezone

import pytest

from replaybox import Sandbox, tool


@pytest.mark.parametrize("zone", [None, UTC, timezone(timedelta(hours=-5))])
def test_a_hidden_datetime_keeps_its_type_and_offset_and_can_be_passed_back(cassette, project, zone):
    born = datetime(1987, 6, 5, 4, 3, tzinfo=zone)
    patient = tool(lambda: {"born": born}, name="patient", read_only=True)
    matches = tool(lambda moment: moment == born, name="matches", read_only=True)

    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode, redact=["born"]):
            hidden = patient()["born"]
            assert hidden < born and hidden.utcoffset() == born.utcoffset()
            assert matches(hidden)

    assert "1987-06-05" not in cassette.read_text()
