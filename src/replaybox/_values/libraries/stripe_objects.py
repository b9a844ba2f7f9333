"""Stripe's objects, without the API key and the HTTP client that each of them carries."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from stripe import StripeObject

from replaybox._values import classes
from replaybox._values.forms import Fields, Writer


def writer_for(cls: type) -> Callable[[Any, Writer], Fields] | None:
    return _write if issubclass(cls, StripeObject) else None


def _content(value: Any) -> dict[str, Any]:
    """Before release 15 an object was a dict."""
    return value if isinstance(value, dict) else value._data


def _write(value: Any, out: Writer) -> Fields:
    data = {"$class": classes.name_of(type(value)), **out.fields(dict(dict.items(_content(value))))}
    if account := value.stripe_account:
        data["$account"] = out.value(account)
    if value._retrieve_params:  # A list asks for its next page with them.
        data["$parameters"] = out.value(dict(value._retrieve_params))
    return data


def build(name: str, fields: dict[Any, Any], tags: Fields) -> Any:
    module = name.partition(":")[0]
    if "__" not in module:  # Stripe imports a resource's module only when a response needs it.
        import_module(module)
    cls = classes.find(name)
    if not issubclass(cls, StripeObject):
        raise TypeError(f"{name} is no Stripe object")
    value = classes.allocate(cls)
    StripeObject.__init__(value, stripe_account=tags.get("$account"))
    value._retrieve_params = tags.get("$parameters", {})
    dict.update(_content(value), fields)
    return value
