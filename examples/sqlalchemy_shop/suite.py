"""`setup` and `snapshot` over a SQLAlchemy database. The agent is scripted; no model runs here.

sandbox record examples/sqlalchemy_shop
sandbox eval examples/sqlalchemy_shop --replay
"""

from sqlalchemy import ForeignKey, StaticPool, create_engine, select
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from replaybox import Suite, Task, graders, tool

# `setup` drops every table, so this must be a database that only the suite uses.
engine = create_engine("sqlite://", poolclass=StaticPool, connect_args={"check_same_thread": False})


class Base(DeclarativeBase):
    pass


class Product(Base):
    __tablename__ = "products"
    sku: Mapped[str] = mapped_column(primary_key=True)
    stock: Mapped[int]


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    sku: Mapped[str] = mapped_column(ForeignKey("products.sku"))
    quantity: Mapped[int]


def reset_database(task):
    Base.metadata.drop_all(engine)
    Base.metadata.create_all(engine)
    with Session(engine) as session, session.begin():
        session.add(Product(sku="mug", stock=task.metadata["stock"]))


def read_database(task):
    """Every table's rows. Ordered, because a snapshot must come out the same each time."""
    with engine.connect() as connection:
        return {
            table.name: [row._asdict() for row in connection.execute(select(table).order_by(*table.primary_key))]
            for table in Base.metadata.sorted_tables
        }


@tool(read_only=True, scope="products/{sku}")
def check_stock(sku: str) -> int:
    with Session(engine) as session:
        return session.get_one(Product, sku).stock


@tool(scope=["products/{sku}", "orders"])
def place_order(sku: str, quantity: int) -> int:
    with Session(engine) as session, session.begin():
        session.get_one(Product, sku).stock -= quantity
        session.add(order := Order(sku=sku, quantity=quantity))
        session.flush()
        return order.id


def agent(trial):
    if check_stock("mug") < 2:
        return "We do not have two mugs."
    return f"Your order number is {place_order('mug', 2)}."


def two_mugs_ordered(outcome):
    assert outcome["orders"] == [{"id": 1, "sku": "mug", "quantity": 2}]
    return outcome["products"][0]["stock"] == 3


suite = Suite(
    "sqlalchemy_shop",
    agent,
    [
        Task("in-stock", "Two mugs, please.", [two_mugs_ordered], metadata={"stock": 5}),
        Task("sold-out", "Two mugs, please.", [graders.never("place_order")], metadata={"stock": 1}),
    ],
    cassettes="examples/cassettes",
    setup=reset_database,
    snapshot=read_database,
)
