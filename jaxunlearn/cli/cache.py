"""The compilation cache on disk. It is a global JAX setting, so the library itself never turns it on."""

import logging
import os

import jax
import platformdirs

log = logging.getLogger(__name__)


def use_compilation_cache() -> None:
    """Keep compiled programs between commands, unless JAX's own settings say otherwise."""
    if not jax.config.values["jax_enable_compilation_cache"]:
        return
    if jax.config.values["jax_compilation_cache_dir"] is None:
        try:
            folder = platformdirs.user_cache_path("jaxunlearn", ensure_exists=True)
        except OSError as error:
            log.warning("Compiled programs will not be kept: %s. Set JAX_COMPILATION_CACHE_DIR to keep them.", error)
            return
        jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        # Most of our programs compile in less than JAX's default threshold of a second.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
