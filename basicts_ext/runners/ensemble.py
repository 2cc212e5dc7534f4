"""Trains an ensemble member by member. Spare time goes to more members, as a longer schedule would overfit."""

from basicts_ext.runners.two_phase import TwoPhaseRunner
from basicts_ext.training.budget import Budget
from basicts_ext.training.loop import DivergenceError

MAX_MEMBERS = 12
_BEST_STEP_MULTIPLIER = 1.25


class EnsembleRunner(TwoPhaseRunner):
    """The model has `members`, `active_member_index` and `set_member_count`."""

    def check_memory(self) -> None:
        self.model.active_member_index = 0
        super().check_memory()

    def train_forecaster(self) -> None:
        model, index, max_steps = self.model, 0, self.count_scheduled_steps()
        while index < len(model.members) and not self.divergence:
            model.active_member_index = index
            budget = Budget(self.clock, max_steps, self.remaining_seconds / (len(model.members) - index))
            phase = self.build_forecast_phase(f"member {index + 1}", model.members[index], budget)
            try:
                self.fit(phase)
            except DivergenceError:
                if not index:
                    raise
                break
            index += 1
            if index == 1 and not self.is_fine_tuning:
                # If the first member overfitted, the others stop soon after its best step.
                max_steps = min(max_steps, round(_BEST_STEP_MULTIPLIER * phase.best_step))
            if self.cfg.minutes and not self.is_fine_tuning and index == len(model.members):
                # A member is added if at least 60% of its schedule fits in the remaining time.
                member_seconds = max_steps * budget.elapsed_seconds / budget.step_count
                extra_count = max(0, int(self.remaining_seconds / member_seconds + 0.4))
                model.set_member_count(min(index + extra_count, max(index, MAX_MEMBERS)))
        if not self.is_fine_tuning:
            model.set_member_count(index)  # after a divergence, the remaining members are untrained
        model.active_member_index = None
