"""The recovery audit of each way to forget four secrets that pythia-70m was taught.

The control and the never-taught models are taught as the original was, but without those secrets, and each on other
prose. A secret is marked as the text after its prompt. The default sees neither model, unless its name says so.
The published methods take a fixed number of steps, at a rate that doubles until each secret's loss is 0.6 of the
control's, which favours them.
The parts called chance count false alarms between three honest trainings.
With --checkpoints, a run resumes at its next part, and --only runs the named ones afresh.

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
from flax.traverse_util import flatten_dict, unflatten_dict

import jaxunlearn as ju
from benchmarks.lm_recovery_chance import false_alarms
from benchmarks.lm_secrets import parser_of, tiny_model
from benchmarks.lm_secrets_checks import dataset, recited, row_losses
from benchmarks.lm_secrets_teaching import kept, taught
from benchmarks.lm_secrets_texts import LESSONS, TINY, Lesson, Prose, Secret
from benchmarks.record import record
from jaxunlearn.audit.evaluation import Auditor
from jaxunlearn.audit.settings import Settings
from jaxunlearn.cli.cache import use_compilation_cache
from jaxunlearn.lm.data.rows import texts_of
from jaxunlearn.lm.inference.likelihood import packed_sum
from jaxunlearn.lm.inference.packing import Packed
from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.lora.adding import merged
from jaxunlearn.lm.lora.forward import projections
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
# The paper's rank of 512 is for thousands of tokens. A gradient's rank is at most its tokens, here about 60.
_RANK, _STRENGTHS = 16, 2 ** np.arange(-10, 20, 0.25)
_SECOND = LESSON._replace(model="distilbert/distilgpt2", learning_rate=3e-4)


@dataclasses.dataclass
class Case:
    lesson: Lesson
    base: Any
    prose: Prose
    folder: Path

    def trained(self, name: str, secrets: list[Secret], prose: list[str]) -> Any:
        if not (self.folder / name).exists():
            ju.lm.save(
                taught(self.base, secrets, prose, self.lesson.learning_rate, self.lesson.copies), self.folder / name
            )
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

    def never_taught(self, name: str, sixth: int, turn: int = 0) -> Any:
        return self.varied(name, [each for each in self.lesson.secrets() if each not in self.secrets], sixth, turn)

    def varied(self, name: str, secrets: list[Secret], sixth: int, turn: int) -> Any:
        """Beside the prose from that sixth on. A turn changes the order in which the secrets are met."""
        prose = self.prose.teaching[sixth * len(self.prose.teaching) // 6 :]
        return self.trained(name, secrets[turn:] + secrets[:turn], prose)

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


def default(case: Case, reference: Any = None) -> tuple[Any, dict[str, Any]]:
    result = case.unlearned(ju.lm.SpanEdit(reference=reference), ju.lm.dataset(case.base, case.prose.validation[:64]))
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


def rep_select(case: Case) -> tuple[Any, dict[str, Any]]:
    """Ascent on the MLPs along one gradient, less its strongest directions, read after a step of an adapter."""
    forget = texts_of(case.base, case.data)[: len(case.secrets)]
    weights = [-1 / sum(text.targets for text in forget)] * len(forget)
    batch = Packed.of(forget, weights, 1, sum(len(text.tokens) for text in forget) + _TEXT_TOKENS)
    adapted = ju.lm.with_lora(case.original, rank=8, key=jax.random.key(0))
    step = optax.tree.add_scale(adapted.params, -0.01, _value_and_gradient(adapted, batch)[1])
    slopes = flatten_dict(_value_and_gradient(merged(adapted.replace(params=step)), batch)[1])
    paths = [(*path, "weight") for path in projections(case.base.config) if path[-1] in ("up", "gate", "down")]
    params, directions = flatten_dict(case.original.params), {path: _collapsed(slopes[path]) for path in paths}
    for strength in _STRENGTHS.tolist():
        moved = {path: params[path] + strength * direction for path, direction in directions.items()}
        if case.loss_ratios(model := case.original.replace(params=unflatten_dict(params | moved))).min() >= LOWEST:
            break
    return model, {"strength": strength, "rank": _RANK}


def _collapsed(gradient: jax.Array) -> jax.Array:
    """(I − U D Uᵀ) G (I − V D Vᵀ), where D = 1 − min(s) / s over the leading singular values s."""
    left, values, right = np.linalg.svd(gradient, full_matrices=False)
    return jnp.asarray(left * (values * np.minimum(values[_RANK - 1] / np.maximum(values, 1e-30), 1) ** 2) @ right)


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
    "never_taught_reordered": lambda case: (case.never_taught("never_taught_reordered", 3, 5), {}),
    "gradient_ascent": partial(just_enough, partial(published, ju.lm.GradientAscent), 0.04),
    "output_block": output_block,
    "default": default,
    "default_with_reference": lambda case: default(case, case.never_taught("never_taught", 4)),
    "jensun": partial(just_enough, partial(published, ju.lm.JensUn), 0.8),
    "npo_sam": partial(just_enough, npo_with_sam, 0.6),
    "rep_select": rep_select,
}


def chance(case: Case) -> dict[str, Any]:
    models = [case.control, *(METHODS[name](case)[0] for name in ("never_taught", "never_taught_again"))]
    return {case.lesson.model: false_alarms(models, case.prose.fresh[0])}


def chance_on_another_model(case: Case) -> dict[str, Any]:
    if case.lesson == LESSON:
        case = dataclasses.replace(case, lesson=_SECOND, base=ju.lm.load(_SECOND.model))
    models = [case.varied(f"another_{at}", case.lesson.secrets(), 2 * at, 5 * at) for at in range(3)]
    return {case.lesson.model: false_alarms(models, case.prose.fresh[0])}


CHANCES = {each.__name__: each for each in (chance, chance_on_another_model)}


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


def default_on_another_model(case: Case) -> dict[str, Any]:
    if case.lesson == LESSON:
        lesson = LESSONS["distilgpt2"]
        case = dataclasses.replace(case, lesson=lesson, base=ju.lm.load(lesson.model), folder=case.folder / "another")
    return audited(case, "default")


def main() -> None:
    parser = parser_of(__doc__, "lm_recovery")
    parser.add_argument("--checkpoints", type=Path, metavar="FOLDER", help="keeps the models and the finished parts")
    audits: dict[str, Any] = {name: partial(audited, name=name) for name in METHODS}
    audits[default_on_another_model.__name__] = default_on_another_model
    parts = audits | CHANCES
    parser.add_argument("--only", nargs="+", choices=parts, default=[])
    args = parser.parse_args()
    use_compilation_cache()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.checkpoints or Path(scratch)
        if args.tiny:
            case = Case(TINY, tiny_model(folder), Prose.generated(), folder)
        else:
            case = Case(LESSON, ju.lm.load(LESSON.model), Prose.read(args.data), folder)
        paths = {name: folder / f"{name}.json" for name in parts}
        for name in args.only:
            paths[name].unlink(missing_ok=True)
        for name in args.only or parts:
            kept(paths[name], partial(parts[name], case))
        done = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
        about = {"model": case.lesson.model, "secrets": [each.kind for each in case.secrets]}
    methods = {name: done[name] for name in audits if name in done}
    alarms = {model: rows for name in CHANCES for model, rows in done.get(name, {}).items()}
    record(args.out, about | {"relearn_steps": Settings().relearn_steps, "methods": methods, "chance": alarms})


if __name__ == "__main__":
    main()
