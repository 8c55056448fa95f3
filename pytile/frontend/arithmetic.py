"""Operations on symbolic scalars."""

from pytile.frontend.values import apply, as_condition, one_of, power, select, split, truth

__all__ = ["apply", "as_condition", "one_of", "power", "select", "split", "truth"]
