"""Per-sample outcomes, and the rule that combines them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

# One character a sample keeps records small and readable; it limits the judge to 35 draws.
_DIGITS = b"0123456789abcdefghijklmnopqrstuvwxyz"
_ENCODE = bytes.maketrans(bytes(range(len(_DIGITS))), _DIGITS)
_DECODE = bytes.maketrans(_DIGITS, bytes(range(len(_DIGITS))))


def encode_counts(counts: np.ndarray) -> str:
    return counts.astype(np.uint8).tobytes().translate(_ENCODE).decode()


def decode_counts(text: str) -> np.ndarray:
    return np.frombuffer(text.encode().translate(_DECODE), np.uint8)


@dataclass(frozen=True)
class Outcomes:
    """For one point of each sample: on how many of `draws` passes the model withstood it.

    `selection` counts draws that may be used to choose between points. `score` counts other draws, and is all that
    is ever reported. A deterministic model has one draw, and the two are equal.
    """

    score: np.ndarray
    selection: np.ndarray
    draws: int = 1

    def __len__(self) -> int:
        return len(self.score)

    def __getitem__(self, rows: slice | np.ndarray) -> "Outcomes":
        return Outcomes(self.score[rows], self.selection[rows], self.draws)

    @property
    def per_sample(self) -> np.ndarray:
        return self.score / self.draws

    @property
    def accuracy(self) -> float:
        return int(self.score.sum()) / (self.draws * len(self))

    def replaced(self, rows: np.ndarray, other: "Outcomes") -> "Outcomes":
        """A copy that has `other` at `rows`."""
        score, selection = self.score.copy(), self.selection.copy()
        score[rows], selection[rows] = other.score, other.selection
        return Outcomes(score, selection, self.draws)

    def to_json(self) -> dict[str, Any]:
        selection = {"selection": encode_counts(self.selection)} if self.draws > 1 else {}
        return {"draws": self.draws, "score": encode_counts(self.score), **selection}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Outcomes":
        score = decode_counts(stored["score"])
        return cls(score, decode_counts(stored["selection"]) if stored["draws"] > 1 else score, stored["draws"])


def concatenate(parts: Sequence[Outcomes]) -> Outcomes:
    score, selection = np.concatenate([p.score for p in parts]), np.concatenate([p.selection for p in parts])
    return Outcomes(score, selection, parts[0].draws)


def worst_case_choice(attacks: Sequence[Outcomes]) -> tuple[Outcomes, np.ndarray]:
    """Each sample's worst point, and which attack found it.

    The selection draws choose; a minimum of the scores would keep every unlucky one.
    """
    selections, scores = np.stack([a.selection for a in attacks]), np.stack([a.score for a in attacks])
    strongest_first = selections.sum(1).argsort(kind="stable")
    choice, samples = strongest_first[selections[strongest_first].argmin(0)], np.arange(scores.shape[1])
    # By chance the mix can score above one attack alone, whose points are just as valid.
    if scores[choice, samples].sum() > scores.sum(1).min():
        choice[:] = scores.sum(1).argmin()
    return Outcomes(scores[choice, samples], selections[choice, samples], attacks[0].draws), choice


def worst_case(attacks: Iterable[Outcomes]) -> Outcomes:
    return worst_case_choice(list(attacks))[0]
