"""What a report calls a class. A label may be a person's name or number, so by default a report holds none."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from jaxunlearn.core.errors import listed


class StandIn(str):
    """Such as #2. It is not quoted in a message, as a label would be."""

    def __repr__(self) -> str:
        return str(self)


def stand_ins_for(labels: Iterable[Any]) -> dict[Any, str]:
    """Each label's place among these, from 0. Empty if they only count the classes, as 0 to 9 or −1 and 1 do."""
    distinct = dict.fromkeys(labels)
    if all(isinstance(label, numbers.Real) and -1 <= float(label) <= len(distinct) for label in distinct):
        return {}
    return {label: StandIn(f"#{place}") for place, label in enumerate(distinct)}


def shown(labels: Iterable[Any], stand_ins: Mapping[Any, str]) -> list[Any]:
    return [stand_ins[label] for label in labels] if stand_ins else list(labels)


def class_name(label: Any, stand_ins: Mapping[Any, str]) -> str:
    return f"class {listed(shown([label], stand_ins))}"


def without_labels(message: str, stand_ins: Mapping[Any, str]) -> str:
    """An error's message, which quotes labels."""
    for label, stand_in in stand_ins.items():
        message = message.replace(repr(label), stand_in) if isinstance(label, str) else message
    return message
