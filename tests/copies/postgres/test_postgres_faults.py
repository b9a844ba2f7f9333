"""A fault in front of a trial's own PostgreSQL database."""

import pytest
from support.postgres import SHOP, run_sql, sandbox

from replaybox import postgres


@pytest.mark.parametrize(("fault", "status"), [("timeout", "paid"), ("lost-reply", "refunded")])
def test_only_a_write_whose_reply_is_lost_reaches_the_copy(fault, status):
    with sandbox(postgres(SHOP), fault=fault) as box, pytest.raises(TimeoutError):
        run_sql("UPDATE orders SET status = 'refunded' WHERE id = 20")

    assert box.outcome["orders"][1]["status"] == status
