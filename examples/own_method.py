"""A method written outside the package. `own_method.toml` runs it beside the default, and audits both."""

import dataclasses

import jax
import optax

import jaxunlearn as ju


@dataclasses.dataclass(frozen=True)
class ShrinkAndRetrain:
    """Shrink every weight, which loosens the fit to single rows, then train briefly on the rows that remain."""

    factor: float = 0.3
    epochs: int = 5

    needs = frozenset({"retain"})

    def check(self, model: ju.Model, change: ju.Change) -> None:
        if type(model) is not ju.Model:
            raise ju.UnsupportedError("ShrinkAndRetrain serves a single network. Use the model's default method.")

    def apply(self, model: ju.Model, change: ju.Change, context: ju.Context) -> ju.Outcome:
        shrunk = model.replace(params=jax.tree.map(lambda weights: self.factor * weights, model.params))
        recipe = ju.Recipe(lambda key: shrunk, optax.adam(1e-2), epochs=self.epochs, batch_size=64)
        # It measures nothing, so it keeps the defaults: an empirical guarantee, and the status "unchecked".
        return ju.Outcome(ju.train(recipe, change.after, seed=context.seed, mesh=context.mesh))
