"""The fields of the records that commands return. docs/commands.md says what they mean."""

from typing import Any, NotRequired, TypedDict

Json = dict[str, Any]  # settings, the data of a figure, and whatever else has no fixed fields
Interval = list[float]  # [low, high], at 95%


class Remark(TypedDict):
    code: str
    message: str


class Training(TypedDict):
    architecture: str
    parameters: int | None
    train_eps: float | None
    schedule: str


class Subject(TypedDict):
    """A model and its test images."""

    defense: str
    defense_changes: Json
    name: NotRequired[str]  # from --name; printed but not stored
    own_model: NotRequired[bool]  # a user's model, for which `profile` only sets the sizes of the evaluation
    training: NotRequired[Training]  # of a model that rvbench trained
    dataset: str
    profile: str
    n: int
    seed: int


class Effort(TypedDict):
    forward_passes: int
    backward_passes: int
    seconds: float
    warnings: list[Remark]
    notes: list[Remark]


class Measured(Subject, Effort):
    cached: NotRequired[bool]  # printed but not stored


class Attacked(Measured):
    attack: str
    attack_changes: Json
    norm: str
    eps: float


class RunRecord(Attacked):
    """A targeted run has `success_rate` and `success_ci95` in place of the robust figures. A union has no `eps`."""

    source: str | None
    clean_accuracy: float
    clean_ci95: Interval
    robust_accuracy: float
    ci95: Interval
    certified_accuracy: NotRequired[float]  # where the store has a proof for this model, images and threat
    certified_ci95: NotRequired[Interval]
    target: NotRequired[str | int]
    eight_bit: NotRequired[bool]
    queries: NotRequired[int]  # the budget of each attack; the next three are those of a single one
    median_queries: NotRequired[float | None]
    query_curve: NotRequired[list[Json]]
    queries_used: NotRequired[list[int | None]]
    threats: NotRequired[list[Json]]  # of a union
    per_class: NotRequired[list[Json]]
    worst_class: NotRequired[int]
    epoch: NotRequired[int | None]  # of a checkpoint in a folder or a pattern, as its file's name gives it
    best: NotRequired[bool]  # whether it is the most robust of them under this threat


class StoredRun(RunRecord):
    outcomes: dict[str, Json]  # under "clean" and "robust"
    provenance: NotRequired[Json]  # only where there is a store
    asked_as: NotRequired[list[str]]  # the other names under which the model was given this result


class LeaderboardRow(RunRecord):
    model: str  # a short digest, as is the next
    images: str
    rank: int | None
    strong: bool
    attacks: dict[str, float]
    other_names: list[str]


class RankedRow(LeaderboardRow, StoredRun):
    runs: list[StoredRun]


class CertificateRecord(Measured):
    norm: str
    eps: float
    clean_accuracy: float
    clean_ci95: Interval
    certified_accuracy: float
    certified_ci95: Interval
    robust_accuracy: NotRequired[float | None]  # the worst case of the stored attacks, if there are any
    ci95: NotRequired[Interval | None]
    # A smoothed model has the fields below in place of those two.
    sigma: NotRequired[float]
    samples: NotRequired[int]
    alpha: NotRequired[float]
    abstention_rate: NotRequired[float]
    radius: NotRequired[list[float | None]]  # 0 where it is wrong, and None where it abstains


class DistanceRecord(Measured):
    """None stands for infinity."""

    norm: str
    steps: int
    clean_accuracy: float
    clean_ci95: Interval
    median: float | None
    median_ci95: list[float | None]
    distance: list[float | None]
    curve: list[Json]


class CorruptionRecord(Measured):
    corruption: str  # "mean" for the mean over the kinds
    severity: int | None  # None for the mean over the severities
    accuracy: float
    ci95: Interval


class TransferRecord(Attacked):
    ensemble: str
    members: list[str]
    matrix: list[list[float]]
    matrix_ci95: list[list[Interval]]
    average_transfer_robustness: float
    ci95: Interval
    member_clean_accuracy: list[float]
    n_all_right: int | None  # the images that every member gets right; without any, the next three are None
    success_matrix: list[list[float]] | None
    success_rate: float | None
    success_ci95: Interval | None


class DetectionRecord(Attacked):
    """A figure is None where there was no image to measure it on."""

    detector: str
    detector_changes: Json
    detector_name: NotRequired[str]
    aware: bool
    n_attacked: int
    n_successful: int
    balanced_accuracy: float | None
    balanced_accuracy_ci95: Interval | None
    auroc: float | None
    auroc_ci95: Interval | None
    detection_rate: float | None
    detection_rate_ci95: Interval | None
    false_positive_rate: float
    false_positive_rate_ci95: Interval
    evasion_rate: float | None
    evasion_rate_ci95: Interval | None


class TrainingRecord(Subject):
    clean_accuracy: float
    clean_ci95: Interval
    seconds: float
    weights: str
    cached: bool


class Comparison(TypedDict):
    first: str
    second: str
    measure: str  # "robust", or "transfer", where the accuracies are averages over the members
    attacks: list[str]
    profiles: list[str | None]  # None for a user's model
    dataset: str
    n: int
    norm: str
    eps: float
    robust_accuracies: list[float]
    difference: float
    ci95: Interval
    clean_accuracies: list[float]
    clean_difference: float
    clean_ci95: Interval | None  # None for a transfer that was stored without its clean outcomes
    warnings: list[Remark]


class PlannedJob(TypedDict):
    """One line of a dry run. A training has no attack or threat."""

    job: str
    defense: str
    dataset: str
    profile: str
    n: int
    seed: int
    attack: str | None
    norm: str | None
    eps: float | None
    jobs: int
    jobs_done: int
    estimated_seconds: float | None
    target: NotRequired[str | int]
    eight_bit: NotRequired[bool]
    queries: NotRequired[int]
    own_model: NotRequired[bool]


class PaperReport(TypedDict):
    paper: str
    profile: str
    n: int
    settings: dict[str, str]
    report: str


class RegistryEntry(TypedDict):
    kind: str
    name: str
    summary: str
    citation: NotRequired[str]  # a dataset has neither of these two
    settings: NotRequired[Json]
