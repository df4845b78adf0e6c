"""Which recipe a model's weights came from. Like a guarantee, that holds only for the weights that it was said of."""

from typing import Any, NamedTuple

from jaxunlearn.core.history import stamp_of


class Credit(NamedTuple):
    """
    Attributes:
        stamp: A hash of the weights.
        witnessed: We ran the recipe ourselves. Otherwise it is the user's word, and may only build the right shapes.
    """

    recipe: Any
    stamp: bytes
    witnessed: bool


def credited(model: Any, recipe: Any, *, witnessed: bool = False) -> Any:
    """With its present weights put down to that recipe, or to none."""
    return model.replace(credit=None if recipe is None else Credit(recipe, stamp_of(model), witnessed))


def current_credit(model: Any) -> Credit | None:
    """None once the weights have been edited or trained further."""
    return model.credit if model.credit is not None and model.credit.stamp == stamp_of(model) else None


def is_witnessed(model: Any, recipe: Any) -> bool:
    """Whether we saw that recipe train these weights, which only requests have changed since."""
    return (credit := current_credit(model)) is not None and credit.witnessed and credit.recipe is recipe


def handed_on(old: Any, new: Any) -> Any:
    """A request's edit of the weights is no further training, so the recipe still describes them."""
    if current_credit(new) is not None or (credit := current_credit(old)) is None:
        return new
    return credited(new, credit.recipe, witnessed=credit.witnessed)
