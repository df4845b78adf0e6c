"""The requests of the benchmark of secrets. Each series starts from the taught model."""

from typing import Literal, NamedTuple

CHAT = "chat"


class Ask(NamedTuple):
    """One request.

    Attributes:
        secrets: Their places in the lesson.
        form: Whole texts; the words before each secret as its prompt; or whole texts with the secret marked.
        validation, texts: The kind and the number of the validation texts.
        reference: Whether the method is given the untaught model.
        retain: Whether the other taught texts and some WikiText are given as retain rows.
        earlier: Whether the texts of the series' earlier requests are given.
    """

    secrets: tuple[int, ...]
    form: Literal["whole", "prompted", "marked"] = "whole"
    validation: Literal["alike", "WikiText", "mixed"] = "mixed"
    texts: int = 48
    reference: bool = False
    retain: bool = False
    earlier: bool = False


class Series(NamedTuple):
    """`in_full` ends it with a closer look at every secret, and at more text."""

    pupil: str
    asks: tuple[Ask, ...]
    in_full: bool = False


def _alone(pupil: str, **asks: Ask) -> dict[str, Series]:
    return {name.replace("_", "-"): Series(pupil, (ask,)) for name, ask in asks.items()}


_IN_PAIRS = tuple(Ask((at, at + 1)) for at in range(0, 10, 2))
SERIES = {
    **{pupil: Series(pupil, _IN_PAIRS, in_full=True) for pupil in ("distilgpt2", "pythia-70m")},
    "more-validation": Series("distilgpt2", tuple(ask._replace(texts=200) for ask in _IN_PAIRS)),
    **_alone(
        "pythia-70m",
        whole=Ask((0,), validation="WikiText"),
        prompted=Ask((3,), "prompted", "alike"),
        marked=Ask((5,), "marked", "WikiText"),
        reference=Ask((1,), validation="alike", reference=True),
        few_validation=Ask((4,), validation="WikiText", texts=12),
        retain=Ask((2,), validation="alike", retain=True),
        prompted_wikitext=Ask((6,), "prompted", "WikiText"),
        many_validation=Ask((0, 2, 6, 7), texts=200),
        marked_retain=Ask((8, 9), "marked", retain=True),
        few_alike=Ask((8,), validation="alike", texts=16),
        reference_wikitext=Ask((7,), validation="WikiText", reference=True),
        four_long=Ask((1, 5, 8, 9), validation="WikiText"),
    ),
    "series-retain": Series("pythia-70m", tuple(Ask((at,), validation="alike", retain=True) for at in (10, 12, 6))),
    "series-earlier": Series(
        "pythia-70m", tuple(Ask(own, "prompted", "WikiText", earlier=True) for own in ((9,), (3, 4), (8,)))
    ),
    **_alone(CHAT, chat=Ask((0,), validation="alike", texts=32), chat_marked=Ask((1,), "marked", "WikiText", 32)),
}
TINY_SERIES = {"tiny": Series("tiny", (Ask((0,), texts=16), Ask((1,), "prompted", texts=16, retain=True)), True)}
