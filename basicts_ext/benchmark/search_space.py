"""The values that a search may give one setting."""

import math
from dataclasses import dataclass
from typing import Any

from basicts_ext.errors import UserError

_SYNTAX = "Write LOW:HIGH, LOW:HIGH:log, or two or more choices such as 32,64,128."


@dataclass(frozen=True)
class SearchSpace:
    """Either `values` are the choices, or they are the inclusive bounds of a range."""

    values: tuple[Any, ...]
    is_range: bool = False
    is_logarithmic: bool = False

    @property
    def is_integer_range(self) -> bool:
        return self.is_range and all(isinstance(bound, int) for bound in self.values)

    def count_values(self) -> float:
        if not self.is_range:
            return len(self.values)
        return self.values[1] - self.values[0] + 1 if self.is_integer_range else math.inf

    def build_distribution(self) -> Any:
        from optuna import distributions

        if not self.is_range:
            return distributions.CategoricalDistribution(self.values)
        distribution = distributions.IntDistribution if self.is_integer_range else distributions.FloatDistribution
        return distribution(self.values[0], self.values[1], log=self.is_logarithmic)


def parse_search_space(key: str, text: str, current_value: Any) -> SearchSpace:
    """Parse the SPACE of `--search KEY=SPACE`. A range is of floats if a bound or the setting's `current_value` is."""
    choices = tuple(dict.fromkeys(filter(None, _split_choices(text))))
    if len(choices) > 1:
        return SearchSpace(choices)
    parts = [part.strip() for part in text.split(":")]
    is_logarithmic = parts[-1] == "log"
    bounds = parts[:-1] if is_logarithmic else parts
    is_integer = not isinstance(current_value, float) and all(bound.removeprefix("-").isdecimal() for bound in bounds)
    try:
        low, high = map(int if is_integer else float, bounds)
    except ValueError:
        raise UserError(f"Cannot parse --search {key}={text}. {_SYNTAX}") from None
    if not (0 if is_logarithmic else -math.inf) < low < high < math.inf:
        raise UserError(f"--search {key}={text} needs finite bounds with {'0 < ' * is_logarithmic}LOW < HIGH.")
    return SearchSpace((low, high), True, is_logarithmic)


def _split_choices(text: str) -> list[str]:
    """Split at the commas outside brackets, so that a choice can be a list."""
    choices, depth = [""], 0
    for character in text:
        depth += (character in "([{") - (character in ")]}")
        if character == "," and depth == 0:
            choices.append("")
        else:
            choices[-1] += character
    return [choice.strip() for choice in choices]
