"""`sandbox mcp`: a stand-in MCP server on standard input and output."""

from pathlib import Path

import click


@click.command("mcp", context_settings={"allow_interspersed_args": False})
@click.option("--cassette", required=True, type=click.Path(dir_okay=False, path_type=Path), help="The cassette file.")
@click.option("--record", is_flag=True, help="Send unknown calls to the real server, and add them.")
@click.option("--fresh", is_flag=True, help="Record into an empty cassette, which replaces the old one on success.")
@click.option("--setup", metavar="COMMAND", help="Puts the real backend in its starting state before live calls.")
@click.option("--tools", metavar="JSON", help='Tool options, such as \'{"refund": {"ignore": ["reason"]}}\'.')
@click.option("--header", "headers", multiple=True, metavar="'NAME: VALUE'", help="An HTTP header for a URL.")
@click.argument("server", nargs=-1, type=click.UNPROCESSED, metavar="-- COMMAND|URL")
def command(
    cassette: Path,
    record: bool,
    fresh: bool,
    setup: str | None,
    tools: str | None,
    headers: tuple[str, ...],
    server: tuple[str, ...],
) -> None:
    """Stand in for an MCP server, from a cassette.

    Put this command in your agent's MCP configuration in place of the real server's. It speaks stdio. Without
    --record the real server is neither started nor contacted. Exits with 3 after a miss, drift or an outage.
    """
    from replaybox._mcp_proxy import require_sdk

    require_sdk()
    from replaybox._mcp_proxy.command import serve

    if (record or fresh) and not server:
        raise click.UsageError("Recording needs the real server: end the command with -- COMMAND or -- URL.")
    if reason := serve(
        cassette, server, record=record or fresh, fresh=fresh, setup=setup, tools=tools, headers=headers
    ):
        click.echo(reason, err=True)
        raise SystemExit(3)
