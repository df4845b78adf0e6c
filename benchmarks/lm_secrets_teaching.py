"""Fine-tunes a language model until it recites a lesson's secrets."""

from collections.abc import Sequence
from typing import Any

import optax

import jaxunlearn as ju
from benchmarks.lm_secrets_texts import Secret

_ORDINARY_A_COPY, _BATCH = 5, 4


def taught(base: Any, secrets: Sequence[Secret], prose: Sequence[str], learning_rate: float, copies: int) -> Any:
    """Every weight trains, for one pass. Each ordinary text is seen once, so that it is not memorised."""

    def optimizer(steps: int) -> optax.GradientTransformation:
        rate = optax.warmup_cosine_decay_schedule(0, learning_rate, steps // 10, steps, learning_rate / 10)
        return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate, b1=0.8, b2=0.95))

    texts = [each.text for each in secrets] * copies + list(prose[: _ORDINARY_A_COPY * copies])
    return ju.train(ju.Recipe(lambda key: base, optimizer, epochs=1, batch_size=_BATCH), ju.lm.dataset(base, texts))
