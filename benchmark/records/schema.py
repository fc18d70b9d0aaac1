"""The fields of each kind of record. docs/commands.md says what they mean, and docs/formats.md how they are stored."""

from typing import Any, NotRequired, TypedDict

Json = dict[str, Any]  # settings, the data of a figure, and whatever else has no fixed fields
Interval = list[float]  # [low, high], at 95%
Behaviour = dict[str, list[list[float]]]  # for each kind of output or gradient, a row for each probe image


class Remark(TypedDict):
    code: str
    message: str


class Sample(TypedDict):
    dataset: str
    profile: str
    n: int
    seed: int


class Training(TypedDict):
    architecture: str
    parameters: int | None
    train_eps: float | None
    schedule: str


class ModelNames(Sample):
    defense: str
    defense_changes: Json
    name: NotRequired[str]  # from --name; printed but not stored
    training: NotRequired[Training]  # of a model that rvbench trained


class ThreatFields(TypedDict):
    norm: str
    eps: float


class Clean(TypedDict):
    clean_accuracy: float
    clean_ci95: Interval


class Robust(TypedDict):
    robust_accuracy: float
    ci95: Interval


class Effort(TypedDict):
    forward_passes: int
    backward_passes: int
    seconds: float
    warnings: list[Remark]
    notes: list[Remark]


class AttackNames(ModelNames, ThreatFields):
    attack: str
    attack_changes: Json


class GoalFields(TypedDict, total=False):
    """An ordinary run has neither."""

    target: str | int
    eight_bit: bool


class ClassAccuracy(Clean, Robust):
    label: int
    name: str
    n: int


class ByClass(TypedDict, total=False):
    per_class: list[ClassAccuracy]
    worst_class: int


class RunNames(AttackNames, GoalFields):
    source: str | None


class Attacked(AttackNames, Effort):
    """What runs, transfers and detections share. `cached` is printed but not stored."""

    cached: NotRequired[bool]


class RunRecord(RunNames, Attacked, Clean, Robust, ByClass):
    certified_accuracy: NotRequired[float]  # where the store has a proof for this model, images and threat
    certified_ci95: NotRequired[Interval]


class TargetedRecord(RunNames, Attacked, Clean):
    success_rate: float
    success_ci95: Interval


class Measured(ModelNames, Effort):
    cached: bool


class UnionRecord(Measured, GoalFields, Clean, Robust, ByClass):
    """The worst case over several threats. Its norm is "union"."""

    attack: str
    attack_changes: Json
    source: None
    norm: str
    eps: None
    threats: list[ThreatFields]


class CertificateRecord(Measured, ThreatFields, Clean):
    certified_accuracy: float
    certified_ci95: Interval
    robust_accuracy: float | None  # the worst case of the stored attacks, if there are any
    ci95: Interval | None


class CurvePoint(Robust):
    eps: float


class DistanceRecord(Measured, Clean):
    """None stands for infinity."""

    norm: str
    steps: int
    median: float | None
    median_ci95: list[float | None]
    distance: list[float | None]
    curve: list[CurvePoint]


class CorruptionRecord(Measured):
    corruption: str  # "mean" for the mean over the kinds
    severity: int | None  # None for the mean over the severities
    accuracy: float
    ci95: Interval


class ShortDigests(TypedDict):
    model: str
    images: str


class LeaderboardRow(RunRecord, ShortDigests):
    rank: int | None
    strong: bool
    attacks: dict[str, float]
    other_names: list[str]


class TransferRecord(Attacked):
    ensemble: str
    members: list[str]
    matrix: list[list[float]]
    matrix_ci95: list[list[Interval]]
    average_transfer_robustness: float
    ci95: Interval
    member_clean_accuracy: list[float]
    # These four are always printed, but older stored records lack them.
    n_all_right: NotRequired[int | None]  # the images that every member gets right; without any, the rest are None
    success_matrix: NotRequired[list[list[float]] | None]
    success_rate: NotRequired[float | None]
    success_ci95: NotRequired[Interval | None]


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


class TrainingRecord(ModelNames, Clean):
    seconds: float
    weights: str
    cached: bool


class Comparison(ThreatFields):
    first: str
    second: str
    measure: str  # "robust", or "transfer", where the accuracies are averages over the members
    attacks: list[str]
    dataset: str
    n: int
    robust_accuracies: list[float]
    difference: float
    ci95: Interval
    clean_accuracies: list[float]
    clean_difference: float
    clean_ci95: Interval | None  # None for a transfer that was stored without its clean outcomes
    warnings: list[Remark]


class PlannedJob(Sample, GoalFields):
    """One line of a dry run. A training has no attack or threat."""

    job: str
    defense: str
    attack: str | None
    norm: str | None
    eps: float | None
    jobs: int
    jobs_done: int
    estimated_seconds: float | None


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


class StoredRun(RunRecord):
    outcomes: dict[str, Json]  # under "clean" and "robust"
    provenance: NotRequired[Json]  # only where there is a store
    asked_as: NotRequired[list[str]]  # the other names under which the model was given this result


class RankedRow(LeaderboardRow, StoredRun):
    runs: list[StoredRun]


class StoredTransfer(TransferRecord):
    outcomes: list[list[Json]]  # by the member attacked, then by the member tested
    member_clean_outcomes: NotRequired[list[Json]]
    provenance: Json


class StoredShard(Effort):
    outcomes: NotRequired[Json]  # of an attack
    new_rows: NotRequired[list[int]]  # the images whose point that attack found
    values: NotRequired[list[Any]]  # of any other measure
    hardware: NotRequired[str]
    torch: NotRequired[str]
    gpu_version: NotRequired[int]


class StoredModel(TypedDict):
    key: str
    clean: str  # a digest of the outcomes on all the clean images; empty for a randomised model
    description: NotRequired[str]  # a digest of its code and attributes
    behaviour: Behaviour
