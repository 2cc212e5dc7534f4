"""Saves and restores process-wide state: the random generators, and what BasicTS changes globally."""

import logging
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import setproctitle
import torch
from easytorch.device import get_device_type, set_device_type
from easytorch.utils.logging import logger_initialized

from basicts_ext.utils.devices import fork_rng

_LOGGER = "BasicTS"


@contextmanager
def preserve_global_state(device: torch.device) -> Iterator[None]:
    """Restore the random generators, the environment, the process title, and easytorch's device and logger."""
    title, device_type = setproctitle.getproctitle(), get_device_type()
    generators = random.getstate(), np.random.get_state()
    variables = set(os.environ)
    logger = logging.getLogger(_LOGGER)
    disabled, propagate, was_initialized = logger.disabled, logger.propagate, _LOGGER in logger_initialized
    # easytorch adds no handler to a logger that it believes it has set up.
    logger_initialized.add(_LOGGER)
    logger.disabled = True
    set_device_type("gpu" if device.type == "cuda" else "cpu")
    try:
        with fork_rng(device), torch.enable_grad():
            yield
    finally:
        for added in set(os.environ) - variables:
            del os.environ[added]
        set_device_type(device_type)
        setproctitle.setproctitle(title)
        random.setstate(generators[0])
        np.random.set_state(generators[1])
        logger.disabled, logger.propagate = disabled, propagate
        if not was_initialized:
            logger_initialized.discard(_LOGGER)


@contextmanager
def disable_default_process_group() -> Iterator[None]:
    """BasicTS wraps a new model in DDP if it sees a process group, in a way that CPUs refuse. Our runner wraps it."""
    world, torch.distributed.group.WORLD = torch.distributed.group.WORLD, None
    try:
        yield
    finally:
        torch.distributed.group.WORLD = world


def get_rng_states(device: torch.device) -> dict[str, Any]:
    algorithm, keys, *position = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (algorithm, keys.tolist(), *position),  # type: ignore[attr-defined]
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }


def set_rng_states(states: dict[str, Any], device: torch.device) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if states["cuda"] is not None and device.type == "cuda":
        torch.cuda.set_rng_state(states["cuda"], device)


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
