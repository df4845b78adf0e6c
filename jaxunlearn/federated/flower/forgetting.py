"""The job that serves a request: classes go, clients leave, or clients erase some of their rows."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from flwr.app import RecordDict

from jaxunlearn.checkpoint.storage import save
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import ForgettingError, InputError, RequestError, SolverError, UnsupportedError, listed
from jaxunlearn.core.guarantee import weakest
from jaxunlearn.core.history import FAILURES
from jaxunlearn.core.method import Outcome
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.unlearn import concluded, explained, validation_rows
from jaxunlearn.federated.flower import ledger, wire
from jaxunlearn.federated.flower.delivery import Delivery
from jaxunlearn.federated.flower.job import Job
from jaxunlearn.federated.flower.journal import Journal, weights_digest
from jaxunlearn.federated.flower.keys import client_names
from jaxunlearn.federated.messages import Exchange, Instruction, class_numbers
from jaxunlearn.federated.methods import class_pruning, restart
from jaxunlearn.federated.methods.class_pruning import ClassPruning
from jaxunlearn.federated.methods.restart import Restart
from jaxunlearn.federated.model import Leaving, after_leaving, as_federated, recipe_for, with_record
from jaxunlearn.training.retrain import ON_TRUST

_EDITIONS = "editions"
_DROPPED = "Some replies were missing, so it takes validation rows to show that this is as good as the old training."
_UNCONFIRMED = "The clients {} were away and did not confirm their tickets, so check that those are the right clients."


class Forgetting(Job[Outcome]):
    """A job that serves a request, as `ju.unlearn` does. Its `result` is an Outcome.

    Args:
        classes: The labels to forget.
        method: A `Restart`, as by default, or for classes alone a `ClassPruning`. It takes no `dropout`, which is
            simulated, and no `optimizer`: each client trains by its own recipe.
        leaving: The names of the clients that leave. Nothing is asked of them.
        erasures: For each client that erases rows, its ticket or a list of them. See `Client`.
        clients, wait: As in `Training`.
        seed, validation, throw: As in `ju.unlearn`. The validation rows stay on the server. If the request fails,
            `Server.run` and `result` raise `ju.ForgettingError`, whose own `result` is the Outcome.
    """

    def __init__(
        self,
        model: Model,
        classes: Any = (),
        method: Restart | ClassPruning | None = None,
        *,
        clients: Iterable[int | str],
        leaving: Iterable[int | str] = (),
        erasures: Mapping[int | str, str | list[str]] | None = None,
        seed: int = 0,
        validation: Dataset | None = None,
        wait: float = 120.0,
        throw: bool = True,
    ) -> None:
        # A simulation's hashes cover the rows that are to go.
        self._model = with_record(as_federated(model), holdings=())
        self._request = Leaving(class_numbers("classes", classes), _leavers(leaving), _tickets(erasures))
        if not any(self._request):
            raise RequestError("The request is empty. Name classes as integer labels, or pass leaving= or erasures=.")
        self._method = method = restart.default_method(self._request.classes) if method is None else method
        if not isinstance(method, Restart | ClassPruning):
            raise UnsupportedError(f"Only ju.federated.Restart and ClassPruning run on Flower, not {method!r}.")
        if method.dropout:
            raise InputError("Real clients have their own recipes and drop-outs. Leave dropout out of the method.")
        if method.optimizer is not None:
            raise InputError("An optimizer cannot be sent. Leave it out, and put it in each flower.Client's recipe.")
        if isinstance(method, Restart):
            recipe_for(self._model, method.recipe)
            federation = restart.federation_for(method, self._model)
        elif self._request.clients or self._request.erasures:
            raise UnsupportedError("ClassPruning removes whole classes, and nothing else. Use ju.federated.Restart().")
        else:
            federation = class_pruning.federation_for(method, self._model)
        self._validation, self._throw = None if validation is None else validation_rows(model, validation), throw
        self._checked = False
        super().__init__(clients, federation, seed, wait)

    @property
    def result(self) -> Outcome:
        outcome = super().result
        if self._throw and outcome.status in FAILURES:
            raise ForgettingError(explained(outcome, self._method, "ju.federated.Restart()"), outcome)
        return outcome

    def _admitted(self, folder: Path, earlier: Leaving) -> tuple[Iterable[str], Any]:
        after = ledger.kept_out(after_leaving(self._model, self._request))
        for name, theirs, ours in zip(Leaving._fields, earlier, after, strict=True):
            if kept := [each for each in theirs if each not in ours]:
                raise RequestError(
                    f"This model has not forgotten the {name} {listed(kept)}, which {folder / ledger.FILE} lists. Go "
                    "on from the model of the last request, or name them in this one too."
                )
        settings = {name: value for name, value in vars(self._method).items() if name != "recipe"}
        return after.clients, (weights_digest(self._model), after, settings)

    def _exchange(self, journal: Journal) -> Exchange[Outcome]:
        method, server, model = self._method, self._server, self._model
        if isinstance(method, Restart):
            outcome = yield from restart.restarting(method, server, model, self._request, self._validation)
        else:
            request = self._request.classes, self._validation
            outcome = yield from class_pruning.class_removal(method, server, model, *request)
        if outcome.status == "ok" and self._validation is None and server.traffic["missing"]:
            outcome = replace(outcome, status="unchecked", diagnostics={**outcome.diagnostics, "note": _DROPPED})
        holders = {name for name, _ in self._request.erasures}.intersection(server.clients)
        if outcome.status == "ok" and (silent := holders.difference((journal.read(_EDITIONS) or [{}])[0])):
            note = _UNCONFIRMED.format(listed(sorted(silent)))
            outcome = replace(outcome, status="unchecked", diagnostics={**outcome.diagnostics, "note": note})
        # The server sees neither the clients' recipes nor their rows.
        outcome = replace(outcome, guarantee=weakest(outcome.guarantee, ON_TRUST))
        # The server has no rows, so it cannot record the fingerprint of those that remain.
        return concluded(model, outcome, model.history._replace(trained_on=None))

    def _as_sent(self, ins: Instruction, delivery: Delivery, journal: Journal) -> Instruction:
        """The server has no rows, so only the clients can tell it of a class or a ticket that does not exist."""
        if self._checked:
            return ins
        tickets: dict[str, list[str]] = {name: [] for name in ins.clients if self._request.classes}
        for name, ticket in self._request.erasures:
            if name in self._server.clients:
                tickets.setdefault(name, []).append(ticket)
        asked = {name: wire.addressed(name, tickets=own) for name, own in tickets.items()}
        self._heard(answers := delivery.ask(wire.REQUEST, asked), journal)
        for name, lacking in _field(answers, "lacking", list).items():
            if lacking:
                raise RequestError(
                    f"Client {name!r} has no request with the tickets {listed(lacking)}. Check the client and the "
                    "ticket, or start that client again with it in its erasures."
                )
        if self._request.classes:
            if not (counts := _field(answers, "classes", int)):
                return ins._replace(clients=())
            class_numbers("classes", self._request.classes, max(counts.values()))
        self._checked = True
        return ins

    def _heard(self, answers: Mapping[str, RecordDict], journal: Journal) -> None:
        """A client that mends its request midway has trained the finished rounds on the rows that were meant."""
        known = (journal.read(_EDITIONS) or ({}, []))[0]
        holders = {name: answers[name] for name, _ in self._request.erasures if name in answers}
        editions = _field(holders, "edition", str)
        if changed := [name for name, edition in editions.items() if known.get(name, edition) != edition]:
            journal.erase()
            raise SolverError(
                f"The rows of the clients {listed(changed)} have changed since this job began, so its finished rounds "
                "may hold rows that must go. They are erased: run the job again."
            )
        if editions.keys() - known.keys():
            journal.write(_EDITIONS, known | editions)

    def _finish(self, value: Outcome, folder: Path, journal: Journal, out: Path | None) -> None:
        if served := value.status not in FAILURES:
            ledger.write_ledger(folder, after_leaving(self._model, self._request))
        if out is not None and (served or not self._throw):
            save(value.model, out)
        # Any job that was left unfinished has models from before this request.
        journal.erase(others_too=served)


def _field(answers: Mapping[str, RecordDict], key: str, kind: type) -> dict[str, Any]:
    """Of each answer that has it and can be read."""
    found = {}
    for name, content in answers.items():
        with contextlib.suppress(Exception):
            found[name] = kind(wire.from_content(content).header[key])
    return found


def _leavers(leaving: Any) -> tuple[str, ...]:
    if isinstance(leaving, str) or not isinstance(leaving, Iterable):
        raise RequestError(f"leaving must list clients' names, such as ['south'], not {leaving!r}.")
    return tuple(sorted(client_names(names))) if (names := list(leaving)) else ()


def _tickets(erasures: Any) -> tuple[tuple[str, str], ...]:
    if erasures is None:
        return ()
    if isinstance(erasures, Mapping):
        own = {name: each if isinstance(each, list | tuple) else [each] for name, each in erasures.items()}
        pairs = [(str(name), ticket) for name, tickets in own.items() for ticket in tickets]
        if all(isinstance(ticket, str) and ticket for _, ticket in pairs):
            return tuple(sorted({*pairs}))
    raise RequestError("erasures must map clients' names to tickets, which are text, as in {'north': '2027-014'}.")
