import operator
import random

import numpy as np
import pytest
from making import column, png, tar_bytes, write

from jaxenc.errors import RequestError, SampleError
from jaxenc.transforms import where

SIGNS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


def random_condition(rng, row, depth):
    """Text with only the brackets it needs, its truth, and how tightly it binds."""
    kind = rng.choice(["compare", "null", "not", "and", "or"] if depth else ["compare", "null"])
    name = rng.choice(list(row))
    if kind == "compare":
        sign, number = rng.choice(list(SIGNS)), rng.choice([-1, 0, 0.5, 2])
        return f"{name} {sign} {number}", row[name] is not None and SIGNS[sign](row[name], number), 3
    if kind == "null":
        test = rng.choice(["== null", "is null", "!= null", "is not null"])
        return f"{name} {test}", (row[name] is None) == (test in ("== null", "is null")), 3
    binding = {"not": 2, "and": 1, "or": 0}[kind]
    parts = [random_condition(rng, row, depth - 1) for _ in range(1 if kind == "not" else 2)]
    texts = [f"({text})" if inner < binding else text for text, _, inner in parts]
    truths = [truth for _, truth, _ in parts]
    if kind == "not":
        return f"not {texts[0]}", not truths[0], binding
    return f" {kind} ".join(texts), (all if kind == "and" else any)(truths), binding


def test_random_conditions_mean_what_they_say():
    rng = random.Random(0)
    for _ in range(2000):
        row = {name: rng.choice([None, -1, 0, 0.5, 3]) for name in ("a", "b.c", "nothing")}
        text, truth, _ = random_condition(rng, row, 4)
        assert where.parse(text).holds(row.get) == truth, (text, row)


def test_random_text_parses_or_is_refused():
    rng, refused = random.Random(1), 0
    pieces = "a b ( ) < == != and or not is null 1 -2.5e3 'x' \" ` . [ ] + __import__ \\ é".split()
    for _ in range(3000):
        try:
            assert where.parse(" ".join(rng.choices(pieces, k=rng.randint(1, 6)))).holds(lambda _: None) in (
                True,
                False,
            )
        except RequestError:
            refused += 1
        except SampleError:
            pass
    assert 1000 < refused < 3000


@pytest.mark.parametrize(
    ("text", "truth"),
    [
        ("0 < n <= 2 AND `two words` = 'it\\'s'", True),
        ("digits > 9", True),
        ("single < 0.7", False),
        ("nan < 1 or nan >= 1 or nan != null", False),
        ("flag and flag == true", True),
        ("big == 9007199254740993 and big != 9007199254740992", True),
    ],
)
def test_values(text, truth):
    row = {"n": 2, "two words": "it's", "digits": "10", "single": float(np.float32(0.7)), "nan": float("nan")}
    assert where.parse(text).holds((row | {"flag": True, "big": 2**53 + 1}).get) == truth


@pytest.mark.parametrize(
    "text", ["__import__('os').system('x')", "a <", "a + 1 < 2", "(" * 500, "a < null", "1"]
)
def test_anything_else_is_refused(text):
    with pytest.raises(RequestError, match="--where"):
        where.parse(text)


def test_json_keys_filter_before_decoding_and_unknown_names_are_refused(encode, pixels, status):
    members = {
        "a.png": png(0),
        "a.json": '{"size": {"w": 9}}',
        "b.png": "broken",
        "b.json": '{"size": {"w": 1}}',
    }
    write({"x.tar": tar_bytes(members | {"c.png": png(0)})})
    assert "did you mean 'size'" in pixels("x.tar", "--where=sise > 1", exit=2)
    for name in ("size.w", "metadata.size.w", "json.size.w"):
        assert column(encode("x.tar", f"--where={name} > 5"), "key") == ["a"]
    assert (status()["filtered"], status()["skipped"]) == (2, 0)
