"""The style names that cassettes store keep their meaning."""

import pytest

from replaybox._values.json_layout import STYLES, style_of

VALUE = {"é": [1e-07]}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("spaced", '{"\\u00e9": [1e-07]}'),
        ("compact newline", '{"\\u00e9":[1e-07]}\n'),
        ("indent2 unicode", '{\n  "é": [\n    1e-07\n  ]\n}'),
        ("indent4 unicode newline", '{\n    "é": [\n        1e-07\n    ]\n}\n'),
    ],
)
def test_a_style_is_found_from_its_text_and_writes_it_again(name, text):
    assert style_of(text, VALUE) == name
    assert STYLES[name].write(VALUE) == text


def test_text_that_no_style_writes_has_none():
    assert style_of('{"é" : [1e-7]}', VALUE) is None
