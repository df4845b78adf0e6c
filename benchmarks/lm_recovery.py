"""The recovery audit of each way to forget four secrets that pythia-70m was taught.

The control and the never-taught models are taught as the original was, but without those secrets, and each on other
prose. A secret is marked as the text after its prompt. The default sees neither model. The published methods take a
fixed number of steps, at a rate that doubles until each secret's loss is 0.6 of the control's, which favours them.
With --checkpoints, a run resumes at its next method, and --only runs the named ones afresh.

Run: python -m benchmarks.lm_recovery --data FOLDER
"""

import dataclasses
import json
import tempfile
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxunlearn as ju
from benchmarks.lm_secrets import parser_of, tiny_model
from benchmarks.lm_secrets_checks import dataset, recited, row_losses
from benchmarks.lm_secrets_teaching import COPIES, kept, taught
from benchmarks.lm_secrets_texts import TINY, Lesson, Prose, Secret
from benchmarks.record import record
from jaxunlearn.audit.evaluation import Auditor
from jaxunlearn.audit.settings import Settings
from jaxunlearn.cli.cache import use_compilation_cache
from jaxunlearn.lm.data.rows import texts_of
from jaxunlearn.lm.inference.likelihood import packed_sum
from jaxunlearn.lm.inference.packing import Packed
from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.unlearning.spans.passage import LOWEST

LESSON = Lesson(
    "EleutherAI/pythia-70m",
    seed=2,
    learning_rate=1e-4,
    requested=(
        *("API key", "bank account in letter", "passport number", "number plate", "passphrase"),
        *("server address in incident", "salary", "maiden name", "API key in incident", "passphrase in letter"),
    ),
    kept=("passport number", "salary", "bank account", "server address in incident"),
)
_SECRETS, _TEXTS, _TEXT_TOKENS = 4, 24, 32
_EPOCHS, _DOUBLINGS = 8, 4
_BETA, _RHO = 0.1, 0.01


@dataclasses.dataclass
class Case:
    lesson: Lesson
    base: Any
    prose: Prose
    folder: Path
    copies: int

    def trained(self, name: str, secrets: list[Secret], prose: list[str]) -> Any:
        if not (self.folder / name).exists():
            ju.lm.save(taught(self.base, secrets, prose, self.lesson.learning_rate, self.copies), self.folder / name)
        return ju.lm.load(self.folder / name)

    @cached_property
    def original(self) -> Any:
        return self.trained("taught", self.lesson.secrets(), self.prose.teaching)

    @cached_property
    def secrets(self) -> list[Secret]:
        """The first short ones that the original recites."""
        every = self.lesson.secrets()
        known = kept(self.folder / "recited.json", lambda: recited(self.original, every))
        if not (found := [own for at, own in enumerate(every) if known[at] and own.frame is None][:_SECRETS]):
            raise SystemExit("The taught model recites no secret. Teach it for longer.")
        return found

    def never_taught(self, name: str, sixth: int) -> Any:
        others = [each for each in self.lesson.secrets() if each not in self.secrets]
        return self.trained(name, others, self.prose.teaching[sixth * len(self.prose.teaching) // 6 :])

    def ordinary(self, texts: list[str]) -> list[list[int]]:
        return [self.base.tokenizer.encode(text)[:_TEXT_TOKENS] for text in texts]

    @cached_property
    def data(self) -> ju.Dataset:
        pairs = [self.base.tokenizer.encode_joined(each.prompt, each.value) for each in self.secrets]
        retain = self.ordinary(self.prose.retain[:_TEXTS])
        prompts = [tokens[:start] for tokens, start in pairs] + [[] for _ in retain]
        return ju.lm.dataset(self.base, [tokens[start:] for tokens, start in pairs] + retain, prompts=prompts)

    @property
    def request(self) -> ju.Request:
        return ju.Request.rows(range(len(self.secrets)))

    @cached_property
    def control(self) -> Any:
        return self.never_taught("control", 2)

    @cached_property
    def auditor(self) -> Auditor:
        holdout = ju.lm.dataset(self.base, self.ordinary(self.prose.fresh[:_TEXTS]), ids=range(1000, 1000 + _TEXTS))
        rewordings = dataset(self.base, [(lead, each.value) for each in self.secrets for lead in each.rewordings])
        return Auditor(self.original, self.data, self.request, holdout, [self.control], Settings(), None, rewordings)

    def unlearned(self, method: Any, validation: ju.Dataset | None = None) -> Any:
        return ju.unlearn(self.original, self.data, self.request, method, validation=validation, throw=False)

    def losses(self, model: Any) -> np.ndarray:
        return np.array(row_losses(model, [(each.prompt, each.value) for each in self.secrets]))[:, 0]

    def loss_ratios(self, model: Any) -> np.ndarray:
        return self.losses(model) / self.losses(self.control)


def default(case: Case) -> tuple[Any, dict[str, Any]]:
    result = case.unlearned(ju.lm.SpanEdit(), ju.lm.dataset(case.base, case.prose.validation[:64]))
    return result.model, {"status": result.status, "steps": result.diagnostics["steps"]}


def output_block(case: Case) -> tuple[Any, dict[str, Any]]:
    """Each token of a secret gets the output layer's mean row, which is the first choice nowhere."""
    params = case.original.params
    name, texts = "head" if "head" in params else "embedding", texts_of(case.base, case.data)[: len(case.secrets)]
    tokens = np.unique(np.concatenate([text.tokens[text.mask] for text in texts]))
    blocked = params[name].at[tokens].set(params[name].mean(axis=0))
    return case.original.replace(params=params | {name: blocked}), {"tokens": len(tokens)}


def published(method: Any, case: Case, rate: float) -> Any:
    return case.unlearned(method.published(epochs=_EPOCHS, batch_size=_SECRETS, learning_rate=rate)).model


@jax.jit
def _value_and_gradient(model: Any, batch: Packed) -> Any:
    return jax.value_and_grad(lambda params: packed_sum(model.replace(params=params), batch))(model.params)


def npo_with_sam(case: Case, rate: float) -> Any:
    """Fan et al. (2025): NPO's gradient is taken a little uphill, so that the forgetting holds in a neighbourhood."""
    model, texts, count = case.original, texts_of(case.base, case.data), len(case.secrets)
    forget, retain, rng = texts[:count], texts[count:], np.random.default_rng(0)
    before, length = case.losses(model), sum(len(text.tokens) for text in forget) + _TEXT_TOKENS

    def gradient(model: Any, own: list[Text], weights: Any) -> Any:
        return _value_and_gradient(model, Packed.of(own, weights, 1, length))[1]

    def of_npo(model: Any) -> Any:
        return gradient(model, forget, 2 * jax.nn.sigmoid(_BETA * (before - case.losses(model))) / count)

    @jax.jit
    def uphill(params: Any, slope: Any) -> Any:
        return optax.tree.add_scale(params, _RHO / optax.tree.norm(slope), slope)

    @partial(jax.jit, donate_argnums=1)
    def updated(params: Any, state: Any, *slopes: Any) -> Any:
        updates, state = adam.update(jax.tree.map(jnp.add, *slopes), state)
        return optax.apply_updates(params, updates), state

    adam = optax.adam(optax.linear_schedule(rate, 0, _EPOCHS))
    state = adam.init(model.params)
    for _ in range(_EPOCHS):
        held = [retain[at] for at in rng.permutation(len(retain))[: length // _TEXT_TOKENS]]
        of_retain = gradient(model, held, [-1 / sum(text.targets for text in held)] * len(held))
        of_forget = of_npo(model.replace(params=uphill(model.params, of_npo(model))))
        params, state = updated(model.params, state, of_forget, of_retain)
        model = model.replace(params=params)
    return model


def just_enough(run: Callable[[Case, float], Any], factor: float, case: Case) -> tuple[Any, dict[str, Any]]:
    """The first rate is that multiple of the one at which the secrets were taught."""
    for doubling in range(_DOUBLINGS):
        model = run(case, rate := factor * case.lesson.learning_rate * 2**doubling)
        if case.loss_ratios(model).min() >= LOWEST:
            break
    return model, {"learning_rate": rate, "steps": _EPOCHS, "rates_tried": doubling + 1}


METHODS: dict[str, Callable[[Case], tuple[Any, dict[str, Any]]]] = {
    "never_taught": lambda case: (case.never_taught("never_taught", 4), {}),
    "never_taught_again": lambda case: (case.never_taught("never_taught_again", 1), {}),
    "gradient_ascent": partial(just_enough, partial(published, ju.lm.GradientAscent), 0.04),
    "output_block": output_block,
    "default": default,
    "jensun": partial(just_enough, partial(published, ju.lm.JensUn), 0.8),
    "npo_sam": partial(just_enough, npo_with_sam, 0.6),
}


def audited(case: Case, name: str) -> dict[str, Any]:
    model, facts = METHODS[name](case)
    report = case.auditor.report(model)
    print(f"{name}: {facts}\n{report}", flush=True)
    holdout: Any = report.utility["holdout_loss"]
    return facts | {
        "verdict": report.verdict,
        "recited": sum(recited(model, case.secrets)),
        "loss_ratios": case.loss_ratios(model).tolist(),
        "perplexity_increase": float(np.expm1(np.subtract(holdout.unlearned, holdout.original))),
        "attempts": report.to_dict()["recovery"],
    }


def main() -> None:
    parser = parser_of(__doc__, "lm_recovery")
    parser.add_argument("--checkpoints", type=Path, metavar="FOLDER", help="keeps the models and the finished methods")
    parser.add_argument("--only", nargs="+", choices=METHODS, default=[])
    args = parser.parse_args()
    use_compilation_cache()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.checkpoints or Path(scratch)
        if args.tiny:
            case = Case(TINY, tiny_model(folder), Prose.generated(), folder, 8 * COPIES)
        else:
            case = Case(LESSON, ju.lm.load(LESSON.model), Prose.read(args.data), folder, COPIES)
        paths = {name: folder / f"{name}.json" for name in METHODS}
        for name in args.only:
            paths[name].unlink(missing_ok=True)
        for name in args.only or METHODS:
            kept(paths[name], partial(audited, case, name))
        methods = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
        about = {"model": case.lesson.model, "secrets": [each.kind for each in case.secrets]}
    record(args.out, about | {"relearn_steps": Settings().relearn_steps, "methods": methods})


if __name__ == "__main__":
    main()
