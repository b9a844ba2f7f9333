"""Where every trial words its SQL differently, the summary names what the statements did."""

SUITE = """
    import sqlite3
    from contextlib import closing
    from pathlib import Path
    from replaybox import Suite, Task, current_trial, tool

    def execute(path, script):
        with closing(sqlite3.connect(path)) as database:
            database.executescript(script)

    @tool(always_run=True)
    def sql(query):
        execute(current_trial().dir / "shop.db", query)

    def agent(trial):
        sql(f"UPDATE orders AS o{trial.index} SET status = '{'lost' if trial.index % 2 else 'refunded'}'")

    execute("shop.db", "CREATE TABLE orders (status); INSERT INTO orders VALUES ('paid')")
    files = {"shop.db": Path("shop.db")}
    task = Task("t", "", lambda outcome: outcome["orders"][0]["status"] == "refunded", files=files)
    suite = Suite("s", agent, [task])
"""


def test_failures_are_told_from_passes_by_the_rows_that_they_leave_in_sqlite(project):
    project.write("suite.py", SUITE)
    summary = project.sandbox("eval", "suite.py", code=1).stdout
    assert "4 of 4 failures left orders.0.status='lost'; 0 of 4 passes did" in summary
