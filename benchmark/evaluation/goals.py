"""What an attack must achieve beyond a wrong answer: a chosen class, a point that 8 bits can hold, or few queries."""

from dataclasses import dataclass

from rvbench.core.errors import UserError
from rvbench.data.classes import is_class_number
from rvbench.records.schema import Json

RULES = ("least_likely", "random")
GOAL_VERSION = 2  # raise it when the choice of classes, the view of the model or the search on the grid changes


@dataclass(frozen=True)
class Goal:
    target: str | int | None = None  # a class, or one of `RULES`
    eight_bit: bool = False
    queries: int | None = None  # for each image

    @classmethod
    def parse(cls, target: str | int | None, eight_bit: bool, queries: int | None = None) -> "Goal":
        if queries and (target is not None or eight_bit):
            raise UserError("--queries counts towards any wrong answer. Leave out --target and --8bit.")
        if target is None or target in RULES:
            return cls(target, eight_bit, queries)
        if not is_class_number(str(target)):
            raise UserError(f"--target takes {', '.join(RULES)} or the number of a class, not {target!r}.")
        return cls(int(target), eight_bit)

    @property
    def kind(self) -> str:
        """The folder of the store. Whatever ranks or merges results reads `runs` alone."""
        if self.queries:
            return "queries"
        return "targeted" if self.target is not None else "eight_bit" if self.eight_bit else "runs"

    def fields(self) -> Json:
        fields: Json = {} if self.target is None else {"target": self.target}
        fields |= {"queries": self.queries} if self.queries else {}
        return fields | {"eight_bit": True} if self.eight_bit else fields

    def key_parts(self) -> list:
        return [GOAL_VERSION, self.fields()] if self.fields() else []


ORDINARY = Goal()
