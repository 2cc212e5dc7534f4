"""The training loop. It keeps BasicTS's hooks, callbacks and meters, and replaces its loops."""

import math
from copy import copy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from basicts.runners import BasicTSRunner
from basicts.runners.callback import EarlyStopping
from basicts.utils import RunnerStatus
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from basicts_ext.errors import UserError
from basicts_ext.training.budget import Clock
from basicts_ext.training.checkpoints import CheckpointStore, defer_signals
from basicts_ext.training.config import SCHEDULE_SETTINGS, TrainingConfig
from basicts_ext.training.global_state import (
    disable_default_process_group,
    get_rng_states,
    seed_generators,
    set_rng_states,
)
from basicts_ext.training.graphed_step import GraphedTrainStep
from basicts_ext.training.optim import WeightAverage, build_optimizer
from basicts_ext.training.phase import Phase
from basicts_ext.utils import devices
from basicts_ext.utils.distributed import SINGLE_PROCESS, DistributedContext
from basicts_ext.utils.progress import ProgressReporter

_MAX_VALIDATION_FRACTION = 0.1  # of a time budget
_DIVERGENCE_CHECK_INTERVAL = 50  # in steps: reading the loss synchronises a GPU
# Attribute of `TrainingLoop` -> key in a checkpoint.
_STATE_KEYS = {
    "global_steps": "global_steps",
    "epoch": "epoch",
    "epochs_trained": "epochs_trained",
    "history": "history",
    "extra_results": "records",
    "seconds": "seconds",
    "finished_phases": "finished",
    "best_metrics": "best_metrics",
    "divergence": "divergence",
}


class DivergenceError(UserError):
    """The loss or the forecasts became NaN or infinite."""


@dataclass(frozen=True)
class RunContext:
    """Output directory, progress reporter and process group of a run.

    If `resumable`, checkpoints are written every `save_seconds`.
    """

    directory: Path
    reporter: ProgressReporter
    group: DistributedContext = SINGLE_PROCESS
    resumable: bool = False


class _ModelPlaceholder(nn.Module):
    """BasicTS builds a model from its config alone, and ours also need the graph, so they are built outside it."""

    def __init__(self, config: Any) -> None:
        super().__init__()

    def forward(self, inputs: Tensor) -> None:
        """BasicTS inspects this signature."""


class TrainingLoop(BasicTSRunner):
    """A resumed run goes through its phases again: `fit` skips the finished ones, and restores the saved one."""

    model: Any
    loss: Any
    lr_scheduler: Any
    status: RunnerStatus
    validates_initial_weights = False

    def __init__(self, cfg: TrainingConfig, context: RunContext) -> None:
        self.context, self.directory = context, context.directory
        self.reporter, self.group = context.reporter, context.group
        self.device = devices.choose_device(cfg.device)
        self.dtype = devices.get_training_dtype(cfg.precision, self.device)
        required = getattr(cfg.model, "_required_callbacks", [])
        added = [cls() for cls in required if not any(isinstance(callback, cls) for callback in cfg.callbacks)]
        added += [EarlyStopping(cfg.patience)] if cfg.patience else []
        host_cfg = copy(cfg)
        # BasicTS would rebuild a loss function without its default arguments.
        host_cfg.update(model=_ModelPlaceholder, loss="MAE", callbacks=[*cfg.callbacks, *added])
        with disable_default_process_group():
            super().__init__(host_cfg)
        self.cfg = cfg
        self.training_unit = "step"
        self.global_steps = self.epoch = 0
        self.epochs_trained = 0.0  # passes over the training windows, in forecasting phases
        self.history: list[dict[str, Any]] = []
        self.extra_results: dict[str, Any] = {}  # merged into result.json
        self.seconds: dict[str, float] = {}
        self.finished_phases: dict[str, tuple[int, int, float]] = {}  # name -> step count, best step, clock seconds
        self.divergence: str | None = None
        self.clock, self.checkpoints = Clock(), CheckpointStore(self.directory / "resume", self.reporter)
        # BasicTS's `register_meter` acts on rank 0 only, and early stopping reads the meter on every rank.
        self.meter_pool.register("val/MAE", "val")

    def _get_ckpt_save_dir(self, cfg: TrainingConfig) -> str:
        return str(self.directory)

    def set_env(self, cfg: TrainingConfig) -> None:
        seed_generators((cfg.seed + 1_000_003 * self.group.rank) % 2**32)  # each rank draws its own dropout masks

    def start_clock(self) -> None:
        self.checkpoint = self.group.run_on_rank_zero(self.checkpoints.load_latest) if self.context.resumable else None
        self.resumed_seconds = self.checkpoint["clock"] if self.checkpoint else 0.0
        self.clock.restart_at(0.0)

    def sync_clock(self) -> float:
        (self.clock.seconds,) = self.group.all_reduce_max(self.clock.read_local_seconds())
        return self.clock.seconds

    def fit(self, phase: Phase) -> None:
        """Optimise until the phase's budget ends, then load the weights that validated best."""
        if self.checkpoint and (summary := self.checkpoint["runner"]["finished"].get(phase.name)):
            phase.budget.step_count, phase.best_step, self.clock.seconds = summary
            return
        self.setup_phase(phase)
        if self.checkpoint:
            self.load_state_dict(self.checkpoint)
            self.checkpoint = None
            self.reporter.log(f"Resuming '{phase.name}' after step {phase.budget.step_count}")
        elif phase.is_forecasting and self.validates_initial_weights:
            self._validate_and_keep_best()  # so that fine-tuning never returns a worse model
        self._run_phase()
        del self.forward_backward  # a CUDA graph holds the memory of a whole step
        if phase.best_weights is not None:
            phase.module.load_state_dict(phase.best_weights)
        elif self.divergence:
            raise DivergenceError(self.divergence)
        self.seconds[phase.name] = phase.budget.elapsed_seconds
        self.finished_phases[phase.name] = phase.budget.step_count, phase.best_step, self.clock.seconds

    def setup_phase(self, phase: Phase) -> None:
        """Make `phase` the current one, and build its optimiser, scheduler and weight average."""
        self.phase = phase
        compute_loss = self.group.wrap_ddp(phase.module, phase.compute_loss)
        eager_step = partial(self._forward_backward, compute_loss)
        self.forward_backward = GraphedTrainStep(phase, self.dtype) if self.uses_cuda_graphs else eager_step
        self.optimizer = build_optimizer(self.cfg, phase.module, self.dtype)
        for group in self.optimizer.param_groups:
            group["lr"] *= phase.lr_factor
        scheduler_class = self.cfg.lr_scheduler if phase.is_forecasting else None
        self.lr_scheduler = scheduler_class and scheduler_class(self.optimizer, **(self.cfg.lr_scheduler_params or {}))
        self.weight_average = WeightAverage(phase.module, self.cfg.weight_average if phase.is_forecasting else 0)
        self.best_metrics: dict[str, float] = {}
        self.should_training_stop = False

    @property
    def uses_cuda_graphs(self) -> bool:
        """A CUDA graph would skip the Python code of a user's callbacks or loss, and DDP's hooks."""
        is_capturable = self.cfg.entry.replayable and not self.cfg.callbacks and isinstance(self.cfg.loss, str)
        is_capturable &= all(getattr(module, "replayable", True) for module in self.model.modules())
        return is_capturable and self.device.type == "cuda" and self.group.size == 1

    def state_dict(self) -> dict[str, Any]:
        """Return the state between two steps. Every rank must call it, and gets the state of all ranks."""

        def get_rank_state() -> dict[str, Any]:
            return get_rng_states(self.device) | {"losses": [loss.cpu() for loss in self.phase.losses]}

        return {
            **self.phase.state_dict(),
            **self.weight_average.state_dict(),
            "lengths": self._get_schedule(),
            "stopped": self.should_training_stop,
            "clock": self.clock.seconds,
            "runner": {key: getattr(self, name) for name, key in _STATE_KEYS.items()},
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.lr_scheduler and self.lr_scheduler.state_dict(),
            "callbacks": [
                {key: value for key, value in vars(callback).items() if type(value) in (int, float, bool)}
                for callback in self.callback_handler.callbacks
            ],
            "processes": self.group.all_gather(get_rank_state),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call it after `setup_phase`."""
        phase, rank_state = self.phase, state["processes"][self.group.rank]
        self.clock.restart_at(state["clock"])
        phase.load_state_dict(state)
        phase.losses = [loss.to(self.device) for loss in rank_state["losses"]]
        for name, key in _STATE_KEYS.items():
            setattr(self, name, state["runner"][key])
        # A longer schedule may have added ensemble members.
        self.model.load_state_dict(self.model.state_dict() | state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        if self.lr_scheduler is not None:
            self.lr_scheduler.load_state_dict(state["scheduler"])
        self.weight_average.load_state_dict(state)
        for callback, attributes in zip(self.callback_handler.callbacks, state["callbacks"], strict=True):
            vars(callback).update(attributes)
        set_rng_states(rank_state, self.device)

        self.should_training_stop = state["stopped"]
        if state["lengths"] != self._get_schedule():
            self.extra_results.setdefault("continued_from", []).append(state["lengths"])
            self.should_training_stop &= phase.budget.progress == 1 or self.divergence is not None
        phase.last_validation_progress = min(phase.last_validation_progress, phase.budget.progress)

    def _get_schedule(self) -> dict[str, Any]:
        return {key: self.cfg[key] for key in SCHEDULE_SETTINGS}

    def _run_phase(self) -> None:
        last_save_time, is_resumable = self.clock.seconds, self.context.resumable
        with self.reporter.track_progress(self.phase.name) as on_progress, defer_signals(is_resumable) as signals:
            while not self.should_training_stop:
                signal = self._run_iteration(signals)
                on_progress(self.phase.budget.progress)
                is_save_due = signal or self.clock.seconds - last_save_time >= self.cfg.save_seconds
                # Accumulated gradients are not saved, so a save waits for the next optimiser step.
                if is_resumable and (self.should_training_stop or (is_save_due and self.should_optimizer_step)):
                    self.group.run_on_rank_zero(partial(self.checkpoints.save, self.state_dict(), self.global_steps))
                    last_save_time = self.clock.seconds
                    if signal:
                        self.reporter.log(f"Stopped, and saved in {self.directory}. The same command resumes.")
                        raise SystemExit(128 + signal)

    def _run_iteration(self, signals: list[int]) -> int:
        """Run one step, with its callbacks and validation. Return the signal that any rank received, or 0."""
        phase, budget = self.phase, self.phase.budget
        if phase.is_between_epochs:
            self.epoch = 1 + budget.step_count // phase.count_batches(self.group)
            self._trigger("on_epoch_start", epoch=self.epoch)
        self.run_step(phase.get_next_batch(self.group))
        has_diverged = len(phase.losses) % _DIVERGENCE_CHECK_INTERVAL == 0 and not phase.losses[-1].isfinite()
        self.clock.seconds, should_stop, signal = self.group.all_reduce_max(
            self.clock.read_local_seconds(), self.should_training_stop or has_diverged, max(signals, default=0)
        )
        self.should_training_stop = bool(should_stop) or budget.progress == 1

        is_validation_due = phase.is_between_epochs
        if count := self.cfg.validations:
            is_validation_due = int(budget.progress * count) > int(phase.last_validation_progress * count)
        if self.should_training_stop or is_validation_due:
            self._validate_and_log()
        if self.should_training_stop or phase.is_between_epochs:
            if self.cfg.num_epochs:
                self._step_scheduler()
            self._trigger("on_epoch_end", epoch=self.epoch, step=self.global_steps)
            self.should_training_stop = bool(self.group.all_reduce_max(self.should_training_stop)[0])
        return int(signal)

    def _trigger(self, event: str, **arguments: Any) -> None:
        if self.phase.is_forecasting:
            self.callback_handler.trigger(event, self, **arguments)

    def run_step(self, origins: Tensor) -> None:
        phase = self.phase
        if self.status != RunnerStatus.TRAINING or not self.model.training:
            self.status = RunnerStatus.TRAINING
            self.model.train()
        self.global_steps += 1
        self._trigger("on_step_start", epoch=self.epoch, step=self.global_steps)
        phase.losses.append(self.forward_backward(origins))
        phase.accumulated_batch_count += 1
        self.epochs_trained += phase.is_forecasting / phase.count_batches(self.group)
        if self.should_optimizer_step:
            self._update_weights()
        phase.budget.step_count += 1
        self._trigger("on_step_end", step=self.global_steps)

    def _forward_backward(self, compute_loss: Any, origins: Tensor) -> Tensor:
        with devices.autocast(self.device, self.dtype):
            loss = compute_loss(origins, *self.phase.draw_cpu_inputs(origins))
        self._trigger("on_backward", loss=loss)
        loss.backward()
        return loss.detach()

    def _update_weights(self) -> None:
        phase = self.phase
        if phase.accumulated_batch_count > 1:  # BasicTS's GradAccumulation sums the gradients, and we need their mean
            gradients = [weight.grad for weight in phase.module.parameters() if weight.grad is not None]
            torch._foreach_div_(gradients, phase.accumulated_batch_count)
        phase.accumulated_batch_count = 0
        if self.lr_scheduler is None and self.cfg.schedule == "linear":
            factor = phase.budget.learning_rate_factor
            for group in self.optimizer.param_groups:
                group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor
        self._trigger("on_optimizer_step")
        self._optimizer_step()
        self.weight_average.update()
        if not self.cfg.num_epochs:
            self._step_scheduler()

    def _step_scheduler(self) -> None:
        """As in BasicTS, a torch scheduler counts epochs, or steps if only `num_steps` is set."""
        if self.lr_scheduler is not None and not isinstance(self.lr_scheduler, ReduceLROnPlateau):
            self.lr_scheduler.step()

    def _validate_and_log(self) -> None:
        phase, budget = self.phase, self.phase.budget
        loss = sum(self.group.all_gather(lambda: float(torch.stack(phase.losses).mean()))) / self.group.size
        phase.losses, phase.last_validation_progress = [], budget.progress
        record: dict[str, Any] = {"phase": phase.name, "step": budget.step_count, "seconds": self.clock.seconds}
        record |= {"loss": loss, "lr": float(self.optimizer.param_groups[0]["lr"])}
        has_time = phase.validation_seconds < _MAX_VALIDATION_FRACTION * budget.max_seconds * budget.progress
        if phase.is_forecasting and (self.should_training_stop or has_time):
            record["val_MAE"] = self._validate_and_keep_best()
        if not math.isfinite(loss + record.get("val_MAE", 0)):
            cause = "its forecasts hold NaN or infinity" if math.isfinite(loss) else f"its loss is {loss}"
            self.divergence = (
                f"Training diverged in '{phase.name}' by step {budget.step_count}: {cause}. Lower lr and muon_lr."
            )
        should_stop = self.should_training_stop or bool(self.divergence)
        self.should_training_stop = bool(self.group.all_reduce_max(should_stop)[0])
        self.history.append(record)
        for key in record.keys() & {"loss", "lr", "val_MAE"}:
            self.tensorboard_writer.add_scalar(f"{phase.name}/{key}", record[key], budget.step_count)
        score = f", validation MAE {record['val_MAE']:.4g}" if "val_MAE" in record else ""
        self.reporter.log(f"{phase.name}: step {budget.step_count}, {record['seconds']:.0f} s, loss {loss:.4g}{score}")

    def _validate_and_keep_best(self) -> float:
        start_time, phase = self.sync_clock(), self.phase
        self._trigger("on_validate_start")
        self.group.broadcast_state(phase.module)  # each rank's batch normalisation has seen different windows
        self.weight_average.swap()
        error = self.validate()
        self.meter_pool.reset()
        self.meter_pool.update("val/MAE", error)
        self._trigger("on_validate_end", train_step=self.global_steps, train_epoch=self.epoch)
        if error < self.best_metrics.get("val/MAE", math.inf):
            self.best_metrics["val/MAE"], phase.best_step = error, phase.budget.step_count
            phase.best_weights = {name: tensor.clone() for name, tensor in phase.module.state_dict().items()}
        self.weight_average.swap()
        if isinstance(self.lr_scheduler, ReduceLROnPlateau):
            self.lr_scheduler.step(error)
        phase.budget.reserved_seconds = self.sync_clock() - start_time
        phase.validation_seconds += phase.budget.reserved_seconds
        return error
