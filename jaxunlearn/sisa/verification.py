"""Whether the recipe given to `ju.load` is the one that fitted the ensemble, and whether bits will repeat.

A fit records, in `made_with`:

- "epochs" and "batch_size";
- a "fingerprint" of the step's program. If it is equal, so is the recipe; but an upgrade may change it;
- a "probe" of what the step computes, which is compared with a tolerance. Release 0.1.0 recorded none;
- the "setup" that decides the bits.

With a trainer function, it records the setup and the "form" of the rows, and `loop_checks` does the checking.

With a joint head, it also records a digest of the program that gives the "features" in its cache.

A request may add "mixed", which says why the bits are no longer those of one fit, and a "verified" fingerprint.
"""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxunlearn.core.errors import InputError, SolverError
from jaxunlearn.core.models import frozen
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.processes import from_all
from jaxunlearn.sisa.ensemble import Ensemble, lineage_of
from jaxunlearn.sisa.layout import Placed, Stage
from jaxunlearn.sisa.lineage import Lineage
from jaxunlearn.sisa.stages import Members, Trainer
from jaxunlearn.training.digests import software
from jaxunlearn.training.placement import stack_mesh
from jaxunlearn.training.probe import differing, float_leaves
from jaxunlearn.training.recipe import Recipe

# Enough steps to show an optimiser's settings, and few enough that rounding seldom grows.
_FEWEST_STEPS, _TELLING_STEPS = 16, 64
# The relative error that stands for another setup's rounding. An accelerator multiplies with 10 bits or fewer.
_CPU_ROUNDING, _ACCELERATOR_ROUNDING = 1e-6, 1e-3
# One ReLU that rounds the other way can move the weights by a twentieth of their way, so one miss proves little.
_ATTEMPTS = 3
_KERNEL_LIBRARIES = ("nvidia-cudnn", "nvidia-cublas", "libtpu")


def setup(mesh: Mesh | None) -> str:
    """The software and the devices. All processes of the mesh must call, and all get the same."""
    mesh = stack_mesh(mesh)
    device = mesh.local_devices[0]
    traits = [flag for flag in os.environ.get("XLA_FLAGS", "").split() if flag.startswith(f"--xla_{device.platform}")]
    traits += ["unoptimised"] if jax.config.read("jax_disable_most_optimizations") else []
    if device.platform == "cpu":
        # XLA adds in another order on a processor with wider vectors.
        traits += np.show_config(mode="dicts").get("SIMD Extensions", {}).get("found", [])
    else:
        # These choose the kernels, and are upgraded apart from jaxlib.
        installed = {f"{each.name} {each.version}" for each in metadata.distributions()}
        traits += device.client.platform_version.split()
        traits += sorted(each for each in installed if each.replace("_", "-").startswith(_KERNEL_LIBRARIES))
    own = " ".join([device.device_kind, *traits])
    return " and ".join(sorted(set(from_all(mesh, f"{software()} on {own}"))))


def lengths(recipe: Recipe) -> dict[str, int]:
    return {"epochs": int(recipe.epochs), "batch_size": int(recipe.batch_size)}


def replayed_with(known: Lineage, now: str, *, same_bits: bool) -> dict[str, Any]:
    """What the fit recorded, and why the bits are no longer those of one fit, if they are not."""
    made_with = dict(known.made_with)
    if now != made_with["setup"]:
        made_with.setdefault("mixed", f"fitted with {made_with['setup']}, and replayed with {now}")
    if not same_bits:
        made_with.setdefault("mixed", "replayed with a recipe that rounds differently from that of its fit")
    return made_with


def verified(
    ensemble: Ensemble, members: Members, placed: Placed, mesh: Mesh | None, now: str
) -> tuple[Members, dict[str, Any]]:
    """With a loaded recipe checked against the fit's, and the new `made_with`. `placed` has the rows that it saw."""
    if not (known := lineage_of(ensemble)).loaded:
        return members, replayed_with(known, now, same_bits=True)
    members = dataclasses.replace(members, pin=members.fingerprint(placed.data))
    same_bits = _same_bits(ensemble, members, placed, stack_mesh(mesh), now != known.made_with["setup"])
    made_with = replayed_with(known, now, same_bits=same_bits)
    return members, made_with | ({} if members.pin == made_with["fingerprint"] else {"verified": members.pin})


def _same_bits(ensemble: Ensemble, members: Members, placed: Placed, mesh: Mesh, upgraded: bool) -> bool:
    """Raises unless the recipe is the fit's to rounding. False if it was seen to round differently."""
    known = lineage_of(ensemble)
    made_with = known.made_with
    if any(made_with[name] != value for name, value in lengths(members.recipe).items()):
        raise _refusal(f"it had {made_with['epochs']} epochs and a batch size of {made_with['batch_size']}")
    on_cpus = mesh.devices.flat[0].platform == "cpu" and " on cpu" in made_with["setup"]
    epsilons = [float(jnp.finfo(leaf.dtype).eps) for leaf in float_leaves(members.template)]
    rounding = max(_CPU_ROUNDING if on_cpus else _ACCELERATOR_ROUNDING, *epsilons)
    if (initial := _stored(known, Stage(0, 0))) is not None:
        stored = _vector(initial)
        if np.linalg.norm(_vector(members.template) - stored) > 10 * rounding * np.linalg.norm(stored):
            raise _refusal("its initial weights differ")
    if members.pin is not None and members.pin in (made_with["fingerprint"], made_with.get("verified")):
        return True
    slack = 1 if rounding == _CPU_ROUNDING else 5
    if "probe" in made_with and (part := differing(made_with["probe"], members.probe(placed.data), slack)):
        raise _refusal(f"its {'network, loss or augmentation' if part == 'network' else part} differs")
    trainer = Trainer(members, placed, mesh)
    stages = _telling(ensemble, trainer)
    for attempt in range(_ATTEMPTS):
        again, at = divmod(attempt, len(stages))
        # On the setup of the fit, its own recipe has its fingerprint. Another gets no allowance for rounding.
        nudge = rounding * 4**again if upgraded or members.pin is None else 0.0
        with suppress(SolverError):
            if (gap := _repeated(trainer, *_stretch(ensemble, members, stages[at]), nudge)) is not None:
                return not gap
    raise _refusal("it does not repeat the stored stages")


def _repeated(trainer: Trainer, start: Model, stages: list[Stage], end: Model, nudge: float) -> float | None:
    """Train from `start` again. The distance from `end`, if rounding explains it.

    Training may magnify rounding without limit. So if the two are not close, it runs once more from nudged weights,
    which shows how far rounding can lead. However far, it changes the length of the way by less than half or so.
    """
    stored, ways = _ways(start, end), _ways(start, trainer.through(stages, start))
    moved, gaps, spreads = _lengths(stored), _lengths(ways, stored), np.zeros(2)
    if nudge and (gaps > 2e-3 * moved).any():
        nudged = _nudged(start, nudge)
        spreads = _lengths(ways, _ways(nudged, trainer.through(stages, nudged)))
    close = gaps <= 2e-3 * moved + 4 * spreads
    as_long = np.abs(_lengths(ways) - moved) <= 0.02 * moved + 0.6 * np.minimum(spreads, moved)
    return float(gaps.sum()) if (close & as_long).all() else None


def _telling(ensemble: Ensemble, trainer: Trainer) -> list[Stage]:
    """The stages that are worth training again, the best first."""
    stages = (Stage(shard, number + 1) for shard in ensemble.active for number in range(ensemble.slices))
    steps = {stage: trainer.steps(stage) for stage in stages}
    fewest = min(_FEWEST_STEPS, max(steps.values()))
    return sorted((each for each in steps if steps[each] >= fewest), key=lambda each: abs(steps[each] - _TELLING_STEPS))


def _stretch(ensemble: Ensemble, members: Members, stage: Stage) -> tuple[Model, list[Stage], Model]:
    """The stage between its two checkpoints. Where those are lost, it takes in its neighbours."""
    shard, slices, known = stage.shard, ensemble.slices, lineage_of(ensemble)

    def stored(numbers: range) -> Iterator[tuple[int, Model]]:
        return ((at, model) for at in numbers if (model := _stored(known, Stage(shard, at))) is not None)

    before, start = next(stored(range(stage.number - 1, -1, -1)), None) or (0, members.initial(shard))
    last, end = next(stored(range(stage.number, slices)), None) or (slices, ensemble.member(shard))
    return start, [Stage(shard, number) for number in range(before + 1, last + 1)], end


def _stored(known: Lineage, stage: Stage) -> Model | None:
    return known.checkpoints.sound(known.names[stage.shard][stage.number], known.members.template)


def _ways(start: Model, end: Model) -> list[np.ndarray]:
    """How the weights moved, and how the state did."""
    return [_vector(end.params) - _vector(start.params), _vector(end.state) - _vector(start.state)]


def _lengths(ways: list[np.ndarray], less: Sequence[Any] = (0, 0)) -> np.ndarray:
    return np.array([np.linalg.norm(way - other) for way, other in zip(ways, less, strict=True)])


def _nudged(model: Model, share: float) -> Model:
    rng = np.random.default_rng(0)

    def nudged(leaf: Any) -> np.ndarray:
        return (np.asarray(leaf, np.float64) * (1 + share * rng.choice([-1, 1], np.shape(leaf)))).astype(leaf.dtype)

    return model.replace(params=jax.tree.map(nudged, model.params))


def _vector(tree: Any) -> np.ndarray:
    leaves = float_leaves(frozen.hollow(tree))
    return np.concatenate([np.zeros(0), *(np.asarray(leaf, np.float64).ravel() for leaf in leaves)])


def _refusal(reason: str) -> InputError:
    return InputError(
        f"The recipe given to ju.load trains differently from the one that fitted this ensemble: {reason}. Load it "
        "with the recipe of the fit, and pass rows of the same dtype. If they are the same, an upgrade has changed "
        "what they compute: use ju.Retrain(lambda data, seed: ju.sisa.fit(recipe, data, ...))."
    )
