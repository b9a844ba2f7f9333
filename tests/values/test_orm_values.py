"""The instances of SQLAlchemy's mapped classes come back with what they had loaded."""

from decimal import Decimal

import pytest
from sqlalchemy import ForeignKey, create_engine, inspect, select
from sqlalchemy.orm import DeclarativeBase, Mapped, MappedAsDataclass, Session, mapped_column, relationship
from sqlalchemy.orm.exc import DetachedInstanceError
from support.values import replayed

from replaybox import Sandbox, SandboxError, Suite, Task, tool

pytestmark = pytest.mark.usefixtures("project")


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    status: Mapped[str] = mapped_column(default="paid")
    total: Mapped[Decimal | None]
    lines: Mapped[list["Line"]] = relationship(back_populates="order")  # noqa: UP037


class Line(Base):
    __tablename__ = "lines"
    item: Mapped[str] = mapped_column(primary_key=True)
    order_id: Mapped[int] = mapped_column(ForeignKey("orders.id"))
    order: Mapped[Order] = relationship(back_populates="lines")


class Login(MappedAsDataclass, Base):
    __tablename__ = "logins"
    name: Mapped[str] = mapped_column(primary_key=True)
    password: Mapped[str]


@pytest.fixture
def session(tmp_path):
    engine = create_engine(f"sqlite:///{tmp_path}/shop.db")
    Base.metadata.create_all(engine)
    with Session(engine) as session:
        session.add(Order(id=1, total=Decimal("4.50"), lines=[Line(item="mug"), Line(item="pot")]))
        session.commit()
        yield session
    engine.dispose()


def test_relationships_that_point_both_ways_come_back_linked(session, tmp_path):
    loaded = session.get(Order, 1)
    assert [line.order for line in loaded.lines] == [loaded, loaded]

    order, (line,) = replayed(tmp_path, [loaded, session.execute(select(Line).filter_by(item="pot")).one()])

    assert (type(order), order.total, inspect(order).identity) == (Order, Decimal("4.50"), (1,))
    assert [(each.item, each.order) for each in order.lines] == [("mug", order), ("pot", order)]
    assert line.order.lines[1] is line


def test_an_instance_that_a_commit_expired_has_its_columns_and_can_be_passed_on(session, cassette):
    @tool
    def create():
        session.add(order := Order(id=2))
        session.commit()
        return order

    @tool
    def refund(order):
        with Session(session.bind) as other:
            other.add(order)
            count = len(order.lines)
            other.execute(Order.__table__.update().filter_by(id=order.id).values(status="refunded"))
            other.commit()
        return count

    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode):
            order = create()
            assert (order.id, order.status, order.total) == (2, "paid", None)
            assert refund(order) == 0
    assert session.scalar(select(Order.status).filter_by(id=2)) == "refunded"


def test_a_relationship_that_only_a_session_could_load_is_no_failure_of_the_agent(session):
    look_up = tool(lambda: session.get(Order, 1), name="look_up", read_only=True)
    suite = Suite("shop", lambda trial: len(look_up().lines), [Task("count", "", lambda outcome: True)])

    with pytest.raises(SandboxError, match=r"Order\.lines was not loaded.*selectinload"):
        suite.run("record", cassettes="cassettes", trials=1)


def test_a_detached_or_new_instance_behaves_as_it_did(session, tmp_path):
    detached = session.get(Order, 1)
    session.close()
    detached.status = "held"

    old, new = replayed(tmp_path, [detached, Order(status="draft")])

    with pytest.raises(DetachedInstanceError):
        len(old.lines)
    assert (new.id, new.status, new.lines, inspect(new).transient) == (None, "draft", [], True)
    session.add(old)
    session.commit()
    assert session.scalar(select(Order.status)) == "held"


def test_a_mapped_dataclass_keeps_its_secret_out_of_the_cassette(cassette):
    look_up = tool(lambda: Login("ann", "correct-horse-9"), name="look_up", read_only=True)

    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode):
            assert repr(look_up()).startswith("Login(name='ann', password='REDACTED-")
    assert "correct-horse" not in cassette.read_text()
