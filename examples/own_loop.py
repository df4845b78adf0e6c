"""One published loss in a training loop of your own: NegGrad+ makes a small network forget the digit 3."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxunlearn as ju

x, y = load_digits(return_X_y=True)
data = ju.Dataset(np.float32(x / 16), y)
recipe = ju.Recipe(lambda key: ju.nets.mlp([64, 32, 10], key=key), optax.adam(1e-2), epochs=5, batch_size=64)
model, change, optimizer = ju.train(recipe, data), ju.Request.classes([3]).resolve(data), optax.adam(3e-3)


def objective(params: Any, retain: Any, forget: Any) -> jax.Array:
    kept, gone = (model.loss(model.apply(params, model.state, x)[0], y) for x, y in (retain, forget))
    # Ascent has no bound, so leave a row alone once the model is surely wrong about it.
    return ju.objectives.neg_grad_plus(kept, gone, alpha=0.8, forget_weights=gone < 2 * jnp.log(10))


@jax.jit
def step(params: Any, state: Any, retain: Any, forget: Any) -> tuple[Any, Any]:
    updates, state = optimizer.update(jax.grad(objective)(params, retain, forget), state)
    return optax.apply_updates(params, updates), state


rng, params, state = np.random.default_rng(0), model.params, optimizer.init(model.params)
for _ in range(200):
    retain, forget = (rows[rng.choice(len(rows), 64, replace=False)] for rows in (change.retain, change.forget))
    params, state = step(params, state, (retain.x, retain.y), (forget.x, forget.y))

# Nothing here was judged, so the model carries no guarantee and no status. Audit it with ju.audit.evaluate.
right = model.replace(params=params).predict(data) == y
print(f"Training accuracy: {right[y == 3].mean():.0%} on the digit 3, {right[y != 3].mean():.0%} on the others")
