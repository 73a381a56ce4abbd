"""Seeded captions for checks and benchmarks of text encoders."""

import json
import random
from pathlib import Path

_WORDS = """a the
of in on with and at by near under two three old young small large red blue green white black
golden wooden photo photograph painting portrait view close-up cat dog woman man child horse bird train street
city mountain beach forest kitchen table window sunset morning light standing sitting walking holding looking
detailed vintage modern background watercolour cinematic 35mm 2019 4K Paris Tokyo""".split()
_ODD_PIECES = [
    *"</s> <pad> <unk> <extra_id_0> <extra_id_99> <extra_id_100> <s> <|endoftext|>".split(),
    *"&amp; <b> {x} \\ ^ ~".split(),
    *"夕焼けの富士山 一只猫坐在沙发上 고양이가 кошка قطة बिल्ली แมว naïve Straße İstanbul".split(),
    *"😀 👩‍👩‍👧 🇯🇵 ❤️ ½ ™ … № https://example.com/a_b.jpg?x=1 $19.99 don't".split(),
    *[
        "\ufb01ne",
        "\uff21\uff22",
        "e\u0301",
        "\u2019",
        "\u2581",
        "\u200b",
        "\ufeff",
        "\ufffd",
        "\x00",
        "\x1c",
    ],
    *["\n", "\t", "\r\n", "   ", "\u00a0", "\u3000", "\x85"],
]


def ordinary_captions(count, seed=0):
    """Distinct, with log-normal lengths: a median of 18 words, and one in twenty over 60."""
    rng = random.Random(seed)
    lengths = (max(2, round(rng.lognormvariate(2.9, 0.75))) for _ in range(count))
    return [f"{' '.join(rng.choices(_WORDS, k=words))} {index}" for index, words in enumerate(lengths)]


def varied_captions(count):
    """Empty, blank and overlong ones, then ordinary ones with other scripts, emoji and special tokens."""
    rng = random.Random(1)
    captions = ["", " \n", "a cat </s>", "the long road, " * 200]
    for index, caption in enumerate(ordinary_captions(count, seed=1)):
        words = caption.split() * (40 if index % 50 == 49 else 1)
        for _ in range((6, 3, 1, 0)[index % 4]):
            words.insert(rng.randint(0, len(words)), rng.choice(_ODD_PIECES))
        captions.append("".join(word + rng.choice([" "] * 9 + [""]) for word in words))
    # A job drops these from a caption before it stores and embeds it.
    return [text.removeprefix("\ufeff").rstrip("\r\n") for text in captions[:count]]


def write_table(folder, captions):
    """An input with one tiny picture for all captions. Returns its path."""
    from PIL import Image

    Image.new("RGB", (8, 8)).save(Path(folder, "a.png"))
    table = Path(folder, "captions.jsonl")
    table.write_text("".join(json.dumps({"image": "a.png", "caption": text}) + "\n" for text in captions))
    return table
