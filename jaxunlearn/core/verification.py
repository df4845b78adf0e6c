"""What a direct check of an exact guarantee finds."""

from typing import NamedTuple

NO_EFFECT = " The original would pass too: at this precision, the request makes no difference to the model."


class Verification(NamedTuple):
    """What `Model.verify` returns.

    Attributes:
        holds: Whether the model is the one that training on the data after the request gives. None if that cannot be
            told, as when this machine cannot repeat the bits.
        account: What was compared and found, in plain sentences. It goes into reports, so it names no row or person.
        other_settings: It was not shown to hold, but the model may be an honest retrain with other settings.
        rests_on_trainer: It holds only if the training code brought in nothing of the rows, which was not seen.
    """

    holds: bool | None
    account: str
    other_settings: bool = False
    rests_on_trainer: bool = False
