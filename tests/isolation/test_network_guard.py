"""In replay, a connection that no cassette answers for is a miss. Every address here is a listener of the test's."""

import asyncio
import smtplib
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from support.http_backend import CLIENTS, Backend

from replaybox import CassetteMiss, Sandbox, SandboxError, tool

pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture
def replay(cassette):
    with Sandbox(cassette, mode="record"):
        pass
    return lambda **options: Sandbox(cassette, mode="replay", **options)


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


def run_on_uvloop(coroutine):
    return pytest.importorskip("uvloop").run(coroutine)


def in_a_bare_thread(address):
    def connect():
        with suppress(BaseException):
            socket.create_connection(address)

    thread = threading.Thread(target=connect)
    thread.start()
    thread.join()


def send_a_datagram(address):
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.sendto(b"x", address)


@pytest.mark.parametrize(
    "connect",
    [
        socket.create_connection,
        lambda address: socket.socket().connect_ex(address),
        lambda address: smtplib.SMTP(*address, timeout=1),
        lambda address: asyncio.run(asyncio.open_connection(*address)),
        lambda address: run_on_uvloop(asyncio.open_connection(*address)),
        in_a_bare_thread,
        send_a_datagram,
    ],
    ids=["socket", "connect_ex", "smtp", "asyncio", "uvloop", "thread", "udp"],
)
def test_a_new_connection_is_a_miss_that_names_the_address(connect, listener, replay):
    address = listener.getsockname()

    with pytest.raises(CassetteMiss, match=f"127.0.0.1:{address[1]}"), replay(), suppress(Exception):
        connect(address)

    with pytest.raises(BlockingIOError):
        listener.accept()


def test_a_connection_opened_before_the_trial_carries_nothing(listener, replay):
    with socket.create_connection(listener.getsockname()) as pooled, listener.accept()[0] as served:
        with pytest.raises(CassetteMiss), replay():
            pooled.sendall(b"DELETE")
        pooled.sendall(b"after")

        assert served.recv(100) == b"after"


@pytest.mark.parametrize("run", [asyncio.run, run_on_uvloop])
def test_an_async_connection_opened_before_the_trial_carries_nothing(run, listener, replay):
    async def main():
        _, writer = await asyncio.open_connection(*listener.getsockname())
        for write in (writer.write, lambda data: writer.transport.write(data)):
            with pytest.raises(CassetteMiss):
                async with replay():
                    write(b"DELETE")
        writer.write(b"after")
        writer.close()
        await writer.wait_closed()

    run(main())

    with listener.accept()[0] as served:
        assert served.recv(100) == b"after"


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_a_database_driver_with_sockets_of_its_own_is_stopped(driver, listener, replay):
    connect, port = pytest.importorskip(driver).connect, listener.getsockname()[1]

    with pytest.raises(CassetteMiss, match=f"127.0.0.1:{port}"), replay():
        connect(f"host=127.0.0.1 port={port} password=hunter2 connect_timeout=2")

    with pytest.raises(BlockingIOError):
        listener.accept()


def test_a_postgres_connection_opened_before_the_trial_carries_nothing(listener, replay):
    psycopg2 = pytest.importorskip("psycopg2")
    listener.setblocking(True)

    def admit():
        served = listener.accept()[0]
        served.recv(1000)
        messages = [b"R\0\0\0\0", b"Sclient_encoding\0UTF8\0", b"SDateStyle\0ISO\0", b"ZI"]
        served.sendall(b"".join(each[:1] + (len(each) + 3).to_bytes(4) + each[1:] for each in messages))
        served.shutdown(socket.SHUT_WR)  # A query that got through would fail, not hang.
        return served

    port = listener.getsockname()[1]
    with ThreadPoolExecutor() as pool:
        admitted = pool.submit(admit)
        connection = psycopg2.connect(host="127.0.0.1", port=port, sslmode="disable", gssencmode="disable")
    with pytest.raises(CassetteMiss, match=f"127.0.0.1:{port}"), replay():
        connection.cursor().execute("DELETE FROM orders")
    connection.close()

    with admitted.result() as served:
        assert served.recv(1) == b"X"  # Its goodbye.


def test_sqlalchemy_is_stopped_whatever_its_driver_unless_the_database_is_local(replay):
    sqlalchemy = pytest.importorskip("sqlalchemy")
    engine = sqlalchemy.create_engine("sqlite://")
    with engine.connect() as connection:
        with replay():
            assert connection.scalar(sqlalchemy.text("SELECT 1")) == 1
        # SQLite plays a driver that no socket shows.
        engine.url = sqlalchemy.make_url("mysql://ann:hunter2@127.0.0.1:3306/shop")
        with pytest.raises(CassetteMiss, match=r"to 127\.0\.0\.1:3306 "), replay():
            connection.execute(sqlalchemy.text("SELECT 1"))
    engine.dispose()


def test_a_named_service_is_stopped_before_it_is_looked_up(replay):
    # A numeric-only look-up, so that no name server is asked even if the guard fails.
    with pytest.raises(CassetteMiss, match=r"db\.invalid:5432"), replay():
        socket.getaddrinfo("db.invalid", 5432, flags=socket.AI_NUMERICHOST)


@pytest.mark.parametrize("entry", ["localhost", "localhost:{}", "127.0.0.*", "http://127.0.0.1:{}/v1"])
def test_live_hosts_are_let_through(entry, listener, replay):
    port = listener.getsockname()[1]

    with replay(live_hosts=[entry.format(port)]), socket.create_connection(("localhost", port)) as sock:
        sock.sendall(b"hello")

    with listener.accept()[0] as served:
        assert served.recv(100) == b"hello"


def test_live_hosts_with_a_port_lets_only_that_port_through(listener, replay):
    with pytest.raises(CassetteMiss), replay(live_hosts=["127.0.0.1:1"]):
        socket.create_connection(listener.getsockname())


def test_a_tool_may_connect_while_it_is_recorded(listener, cassette):
    @tool
    def ping():
        with socket.create_connection(listener.getsockname()) as sock:
            return sock.send(b"ping")

    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode):
            assert ping() == 4


def test_socket_pairs_event_loops_and_servers_inside_a_trial_are_not_connections(replay):
    with replay():
        left, right = socket.socketpair()
        with left, right:
            left.sendall(b"x")
            assert right.recv(1) == b"x"
    with replay():
        assert asyncio.run(asyncio.to_thread(lambda: 1)) == 1
        with Backend() as model:
            model.routes["*"] = lambda handler: handler.reply({"response": "hi"})
            assert CLIENTS["requests"]("POST", f"{model.url}/api/generate", b'{"model":"m","prompt":"p"}').status == 200


@pytest.mark.parametrize("client", ["httpx", "aiohttp"])
def test_a_websocket_is_a_connection_not_a_call(client, listener, replay):
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"

    with pytest.raises(CassetteMiss, match="a connection to"), replay():
        CLIENTS[client]("GET", url, headers={"Upgrade": "websocket"})


def test_a_thread_that_outlives_its_trial_still_cannot_connect(listener, replay):
    over = threading.Event()

    def connect_later():
        over.wait()
        with suppress(SandboxError):
            socket.create_connection(listener.getsockname())

    with replay():
        thread = threading.Thread(target=connect_later)
        thread.start()
    over.set()
    thread.join()

    with pytest.raises(BlockingIOError):
        listener.accept()


@pytest.mark.parametrize("run", [asyncio.run, run_on_uvloop])
def test_a_live_host_that_is_listed_by_name_can_be_written_to(run, listener, replay, monkeypatch):
    monkeypatch.setattr("replaybox._isolation.network._names_of", {})

    async def main():
        _, writer = await asyncio.open_connection("localhost", listener.getsockname()[1], family=socket.AF_INET)
        writer.write(b"hello")
        writer.close()
        await writer.wait_closed()

    with replay(live_hosts="localhost"):
        run(main())

    with listener.accept()[0] as served:
        assert served.recv(100) == b"hello"


def test_grpc_and_curl_are_stopped_unless_their_host_is_live(project):
    # In a process of its own, since gRPC's threads would stay in this one, where other tests fork.
    source = """
        import asyncio, sys
        from concurrent.futures import ThreadPoolExecutor
        import curl_cffi, grpc
        from replaybox import CassetteMiss, Sandbox

        server, url, direct = grpc.server(ThreadPoolExecutor(1)), sys.argv[1], [("grpc.enable_http_proxy", 0)]
        refund = grpc.unary_unary_rpc_method_handler(lambda request, context: b"done")
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Shop", {"Refund": refund})])
        target = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        early = grpc.insecure_channel(target, direct).unary_unary("/Shop/Refund")

        async def with_async_grpc():
            async with grpc.aio.insecure_channel(f"dns:///{target}", direct) as channel:
                await channel.unary_unary("/Shop/Refund")(b"")

        async def with_async_curl():
            async with curl_cffi.AsyncSession(base_url=url) as session:
                await session.get("/orders")

        calls = [lambda: early(b""), lambda: curl_cffi.get(url)]
        for call in [*calls, lambda: asyncio.run(with_async_grpc()), lambda: asyncio.run(with_async_curl())]:
            with Sandbox("c.jsonl", mode="replay", state={}, live_hosts=["127.0.0.1"]):
                call()
            try:
                with Sandbox("c.jsonl", mode="replay", state={}):
                    call()
            except CassetteMiss as miss:
                print(miss)
        server.stop(None).wait()
    """
    with Backend() as shop:
        shop.routes["*"] = lambda handler: handler.reply({})
        output = subprocess.check_output([sys.executable, project.write("native.py", source), shop.url], text=True)

    assert output.count("a connection to 127.0.0.1:") == 4
    assert len(shop.seen) == 2
