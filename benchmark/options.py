"""Every option, once. The flags, the Python keywords and the table in docs/commands.md are made from this. No torch."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from inspect import Parameter
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict, get_args

from rvbench.core.errors import UserError, unknown_name
from rvbench.core.method import PROFILES, Method
from rvbench.defaults import DEFAULT_ATTACK, DEFAULT_DATASET, DEFAULT_PAPER_PROFILE, DEFAULT_RESULTS

if TYPE_CHECKING:
    import torch

Names = str | Sequence[str]
Given = str | Method | type[Method]  # a name or FILE.py:CLASS; or the method itself
Methods = Given | Sequence[Given]
Radii = str | float | Sequence[str | float]
Location = str | os.PathLike[str]
Channels = str | float | Sequence[str | float]
Models = str | Callable[..., Any] | Sequence[str | Callable[..., Any]]

REQUIRED = Parameter.empty

# Sets of commands, by the names of their functions. Three functions have no command of their own.
OF_MODELS = ("run", "audit", "transfer", "distances", "certify", "corruptions")
MEASURING = (*OF_MODELS, "detect")
THREATENING = ("run", "audit", "transfer", "detect", "certify")
LOADING = ("load_defense", "load_detector")
ON_IMAGES = (*MEASURING, "evaluate", "train", *LOADING)
COMPUTING = (*MEASURING, "train", "reproduce")
PAPERS = ("reproduce", "tables")
READING = ("leaderboard", "compare")


@dataclass(frozen=True)
class Use:
    """What an option means to some commands."""

    commands: Sequence[str]
    value: str  # as the help shows it, with any words that it may be between bars; empty for a switch
    help: str
    default: Any = None
    _: KW_ONLY
    flag: str = ""  # where it is not the option's name with dashes
    repeats: bool = False
    at_least: int | None = None
    only: Literal["shell", "python", None] = None
    is_argument: bool = False  # the shell takes it by position
    variable: str | None = None  # of the environment, which the shell reads where the flag is not given
    in_shell: Any = None  # the default there, if it is another


_PROFILES, _NORMS, _FORMATS, _STORE = "|".join(PROFILES), "linf|l2|l1|l0", "markdown|latex|csv", "RVBENCH_RESULTS"


# fmt: off
class Options(TypedDict, total=False):
    """A keyword that is None has its default."""

    paper: Annotated[str, Use(PAPERS, "mae|acn|all", "The paper.", "all", is_argument=True, in_shell=REQUIRED)]
    folder: Annotated[Location,
        Use(["corruptions"], "FOLDER", "The corrupted images.", ".", is_argument=True, in_shell=REQUIRED)]
    first: Annotated[str, Use(["compare"], "FIRST", "A model, by its leaderboard name.", REQUIRED, is_argument=True)]
    second: Annotated[str, Use(["compare"], "SECOND", "The other model.", REQUIRED, is_argument=True)]
    kind: Annotated[str | None,
        Use(["entries"], "[defenses|detectors|attacks|datasets]", "List only these.", is_argument=True)]

    # What is measured
    defense: Annotated[Methods | None,
        Use(["run", "audit", "distances", "certify", "corruptions", "train"], "NAMES",
            "Defenses, like pgd_at,trades, or FILE.py:CLASS.", repeats=True),
        Use(["detect", "load_detector"], "NAME", "The classifier to guard.", "standard")]
    ensemble: Annotated[Methods | None, Use(["transfer"], "NAMES", "Ensembles, like acn,vanilla.", repeats=True)]
    detector: Annotated[Methods | None, Use(["detect"], "NAMES", "Detectors, like mae_det,odds.", repeats=True)]
    model: Annotated[Models | None,
        Use(OF_MODELS, "SPEC", "FILE.py:NAME, module:NAME, timm:NAME, hf:NAME or robustbench:NAME.", repeats=True),
        Use(["evaluate"], "MODEL", "A module, or a function from images to logits.", REQUIRED)]
    model_args: Annotated[Mapping[str, Any],
        Use(OF_MODELS, "KEY=VALUE", "An argument for the model's builder.", {}, flag="--model-arg", repeats=True)]
    weights: Annotated[Location | Sequence[Location] | None,
        Use((*MEASURING, *LOADING), "FILE",
            "A checkpoint of the model, a folder or a pattern of them, or a file from `rvbench train`.", repeats=True)]
    prompt: Annotated[Names | None,
        Use(OF_MODELS, "TEXT", "For CLIP and SigLIP, with {} for a class. By default 'a photo of a {}.'", repeats=True)]
    mean: Annotated[Channels | None,
        Use((*OF_MODELS, "evaluate"), "R,G,B", "The mean of a normalisation that the model does not do itself.")]
    std: Annotated[Channels | None, Use((*OF_MODELS, "evaluate"), "R,G,B", "The deviation of that normalisation.")]
    allow_low_accuracy: Annotated[bool,
        Use((*OF_MODELS, "evaluate"), "", "Accept a model near guessing, or far below its checkpoint.", False)]
    name: Annotated[Names | None,
        Use((*MEASURING, "evaluate"), "TEXT", "A name for rows and legends; one for each model.", repeats=True),
        Use(LOADING, "NAME", "The method.", REQUIRED)]

    # The attacker
    attack: Annotated[Methods | None,
        Use(["run", "evaluate"], "NAMES", "Attacks, like fgsm,pgd, or FILE.py:CLASS.", DEFAULT_ATTACK, repeats=True),
        Use(["transfer"], "NAMES", "Attacks on each member.", "fgsm,pgd", repeats=True),
        Use(["detect"], "NAMES", "Attacks that ignore the detector.", "pgd", repeats=True)]
    eps: Annotated[Radii | None,
        Use((*THREATENING, "evaluate"), "RADII",
            "Radii, like 8/255,0.1. By default 8/255; 0.5 in l2, 12 in l1 and 10 in l0.", repeats=True),
        Use(["distances"], "RADII", "The radii at which the table gives the accuracy.", repeats=True, only="shell"),
        Use(READING, "RADIUS", "Only this radius.")]
    norm: Annotated[str,
        Use(("run", "audit", "transfer", "detect", "evaluate", "distances"), _NORMS,
            "The norm in which changes are measured.", "linf"),
        Use(["certify"], "linf|l2", "The norm. By default linf, or l2 with --sigma."),
        Use(READING, _NORMS, "Only this norm.")]
    threat: Annotated[Names | Mapping[str, str | float] | None,
        Use(["run"], "NORM:EPS", "Threats, like linf:8/255,l2:0.5: each, and their union.", repeats=True)]
    source: Annotated[str | None, Use(["run"], "DEFENSE|SPEC", "Craft the examples on this model instead.")]
    source_weights: Annotated[Location | None, Use(["run"], "FILE", "The weights of the source.")]
    target: Annotated[str | int | None, Use(["run"], "least_likely|random|CLASS", "Count the images driven there.")]
    eight_bit: Annotated[bool,
        Use(["run", "evaluate"], "", "Allow only examples that an 8-bit image file can hold.", False, flag="--8bit")]
    queries: Annotated[int | None,
        Use(["run", "evaluate"], "N", "Attack a black box, with so many queries for each image.", at_least=1)]
    sigma: Annotated[float | None, Use(["certify"], "NUMBER", "Certify the model as smoothed by this Gaussian noise.")]
    samples: Annotated[int | None,
        Use(["certify"], "N", "Draws of that noise for each image. By default the profile decides.", at_least=1)]
    alpha: Annotated[float | None,
        Use(["certify"], "NUMBER", "The chance that an image's smoothed certificate is wrong. By default 0.001.")]
    nearest: Annotated[int, Use(["audit"], "N", "Survivors on which to run AutoAttack.", 8, at_least=0)]
    steps: Annotated[int | None, Use(["distances"], "N", "The number of gradients for each image.", at_least=2)]

    # The images and the scale
    data: Annotated[Any,
        Use(["certify", "distances"], "DATA", "The images, as for `evaluate`.", only="python"),
        Use(["evaluate"], "DATA", "(x, y) as tensors or arrays, a Dataset, a DataLoader, a name or a path.", REQUIRED)]
    dataset: Annotated[Any,
        Use((*MEASURING, "train", *LOADING), "NAME|PATH", "A name, an .npz, class folders, a CSV or a list of files.",
            DEFAULT_DATASET),
        Use(READING, "NAME", "Only this dataset.")]
    data_dir: Annotated[Location | None,
        Use((*ON_IMAGES, "reproduce"), "DIR", "Where named datasets or listed files are. By default $RVBENCH_DATA.")]
    resize: Annotated[str | int | None,
        Use(ON_IMAGES, "SIDE[:CROP]|model", "Scale the shorter side and crop the centre, like 256:224.")]
    classes: Annotated[Location | Sequence[str] | Mapping[Any, Any] | None,
        Use(ON_IMAGES, "FILE", "The names of the model's outputs in order, as text or JSON.")]
    n: Annotated[int | None,
        Use((*MEASURING, "evaluate", *PAPERS), "N", "The number of test images. By default the profile decides.")]
    profile: Annotated[str | None,
        Use(ON_IMAGES, _PROFILES, "The preset of sizes. By default quick on fashion-mini, and small elsewhere."),
        Use(["reproduce"], _PROFILES, "The scale; quick runs on fashion-mini.", DEFAULT_PAPER_PROFILE),
        Use(["tables"], _PROFILES, "The scale. By default the largest that has results.")]
    settings: Annotated[Mapping[str, Any],
        Use((*ON_IMAGES, *PAPERS), "[NAME.]KEY=VALUE", "A setting of every method that has it, or of the one named.",
            {}, flag="--set", repeats=True)]
    seed: Annotated[int | None,
        Use((*MEASURING, "evaluate"), "N", "The seed of the evaluation.", 0),
        Use(["train"], "N", "The defense's train_seed.", 0)]
    table: Annotated[Names, Use(PAPERS, "NUMBERS", "Only these tables, like 2,4a.", (), repeats=True)]
    figure: Annotated[Names, Use(["reproduce"], "NUMBERS", "Only these figures.", (), repeats=True)]

    # How it is run
    device: Annotated["str | torch.device | None",
        Use((*ON_IMAGES, "reproduce"), "auto|cpu|cuda|cuda:N|mps", "By default CUDA, or else MPS, or else the CPU.")]
    batch_size: Annotated[int | None,
        Use((*MEASURING, "evaluate", "reproduce"), "N", "Images a pass; halved when memory runs out.", at_least=1),
        Use(["train"], "N", "The defense's batch_size.", at_least=1)]
    no_train: Annotated[bool, Use((*MEASURING, "reproduce", *LOADING), "", "Refuse to train missing weights.", False)]
    force: Annotated[bool, Use(["train"], "", "Train even if there are weights.", False)]
    workers: Annotated[int | None,
        Use((*MEASURING, "reproduce", "load_detector"), "N", "Run jobs on N local processes.", at_least=1)]
    ray_address: Annotated[str | None,
        Use((*MEASURING, "reproduce", "load_detector"), "HOST:PORT", "Run jobs on this Ray cluster.")]
    dry_run: Annotated[bool,
        Use((*MEASURING, "reproduce"), "", "Give the plan and a time estimate; run and download nothing.", False)]
    config: Annotated[str | None, Use(COMPUTING, "FILE.toml", "Read flags from a file.", only="shell")]

    # What comes out
    results: Annotated[Location | None,
        Use((*MEASURING, "evaluate"), "DIR", "The store of results.", variable=_STORE, in_shell=DEFAULT_RESULTS),
        Use(["reproduce"], "DIR", "The store of results.", DEFAULT_RESULTS, variable=_STORE),
        Use(READING, "DIR", "The store of results.", REQUIRED, variable=_STORE, in_shell=DEFAULT_RESULTS),
        Use(["tables"], "DIR", f"The store. Without any, {DEFAULT_RESULTS} or rvbench's own.", variable=_STORE)]
    measure: Annotated[Literal["robust", "transfer", "all"],
        Use(["compare"], "robust|transfer|all", "What to compare.", "all")]
    per_class: Annotated[bool, Use(["run"], "", "Also give the accuracy of each class.", False)]
    success_rate: Annotated[bool,
        Use(["transfer"], "", "Show how often the attack succeeds, on the images that all get right.", False)]
    plot: Annotated[Location | None, Use(MEASURING, "FILE.pdf|png|svg", "Draw the results.")]
    save_adv: Annotated[Location | None,
        Use(["run"], "FILE.npz|FOLDER", "Write the adversarial examples; to a folder only in 8 bits.")]
    show: Annotated[Location | None, Use(["run"], "FILE.png", "Draw some of the examples.")]
    robustbench: Annotated[Location | None, Use(["run"], "FILE.json", "Write a submission to RobustBench.")]
    tensorboard: Annotated[Location | None, Use(["train"], "DIR", "Write each epoch's history for TensorBoard.")]
    html: Annotated[Location | None, Use(["leaderboard"], "DIR", "Also write a page that needs no network there.")]
    output: Annotated[Location | None,
        Use(["train"], "DIR", "Also copy the weights there."),
        Use(["tables"], "DIR", "Also write all formats and the figures there.")]
    table_format: Annotated[Literal["markdown", "latex", "csv"],
        Use((*COMPUTING, *READING), _FORMATS, "The format of tables.", "markdown", flag="--format", only="shell"),
        Use(["tables"], _FORMATS, "The format of tables.", "markdown", flag="--format")]
    as_json: Annotated[bool,
        Use((*COMPUTING, *READING, "entries"), "", "Print records as JSON.", False, flag="--json", only="shell")]
    cite: Annotated[bool,
        Use(["run"], "", "Print a paragraph on the evaluation, with BibTeX, in place of tables.", False, only="shell")]
    fail_under: Annotated[float | None,
        Use(["run"], "FRACTION", "Exit 1 if a robust accuracy is below this.", only="shell")]
# fmt: on


TYPES: dict[str, Any] = {name: get_args(annotated)[0] for name, annotated in Options.__annotations__.items()}
USES: dict[str, tuple[Use, ...]] = {name: get_args(each)[1:] for name, each in Options.__annotations__.items()}
FLAGS = {name: uses[0].flag or "--" + name.replace("_", "-") for name, uses in USES.items()}
DEFAULTS: Any = {name: uses[0].default for name, uses in USES.items()} | {"attack": None}  # where it is not offered


def offered(command: str, side: Literal["shell", "python"]) -> dict[str, Use]:
    pairs = ((name, use) for name, uses in USES.items() for use in uses)
    return {name: use for name, use in pairs if command in use.commands and use.only in (None, side)}


def completed(uses: Mapping[str, Use], given: Mapping[str, Any]) -> Options:
    """Every option, with its default where it is not given, and checked as far as this table can."""
    options = DEFAULTS.copy()
    for name, use in uses.items():
        options[name] = value = use.default if given.get(name) is None and use.default is not REQUIRED else given[name]
        if None not in (use.at_least, value) and value < use.at_least:
            raise UserError(f"{FLAGS[name]} must be at least {use.at_least}, not {value}.")
        if getattr(TYPES[name], "__origin__", None) is Literal and value not in get_args(TYPES[name]):
            raise unknown_name(FLAGS[name].lstrip("-"), str(value), get_args(TYPES[name]))
    return options
