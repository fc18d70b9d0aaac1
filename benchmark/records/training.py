"""What a reader must know of a trained model before comparing it with another."""

from rvbench.core.radius import format_eps
from rvbench.records.schema import Json, Training

_WITHOUT_RADIUS = ("standard", "gaussian", "adp", "ecoc", "empir")  # these have the setting train_eps, but never use it


def training_of(defense: str, settings: Json, parameters: int | None) -> Training:
    has_radius = defense not in _WITHOUT_RADIUS and settings.get("attack_steps") != 0
    return {
        "architecture": _architecture(settings),
        "parameters": parameters,
        "train_eps": settings.get("train_eps") if has_radius else None,
        "schedule": _schedule(settings),
    }


def described(training: Training) -> dict[str, str]:
    """The words for each aspect that is known."""
    count, eps = training["parameters"], training["train_eps"]
    words = {
        "architecture": training["architecture"],
        "size": "" if count is None else f"{count:,} parameters",
        "training radius": "no training radius" if eps is None else f"training radius {format_eps(eps)}",
        "schedule": training["schedule"],
    }
    return {aspect: text for aspect, text in words.items() if text}


def _architecture(settings: Json) -> str:
    if "encoder_width" in settings:
        return f"encoders of depth {settings.get('encoder_depth')} and width {settings['encoder_width']}"
    members = f"{settings['members']} \N{MULTIPLICATION SIGN} " if "members" in settings else ""
    return f"{members}{settings['arch']}" if "arch" in settings else ""


def _schedule(settings: Json) -> str:
    stages = {name: count for name, count in settings.items() if name.endswith("epochs") and count}
    if not settings.get("pretrained"):
        stages.pop("adapt_epochs", None)  # that stage follows a warm start only
    parts = [f"{count} {name.replace('_', ' ')[: -1 if count == 1 else None]}" for name, count in stages.items()]
    if settings.get("train_size"):
        parts.append(f"{settings['train_size']:,} images")
    if settings.keys() >= {"optimizer", "lr", "schedule", "batch_size"}:
        parts.append("{optimizer} at {lr:g} ({schedule}), batches of {batch_size}".format(**settings))
    if settings.get("extra_data"):
        parts.append(f"{settings['extra_share']:.0%} extra images")
    if settings.get("train_sigma"):
        parts.append(f"noise of sigma {settings['train_sigma']:g}")
    if settings.get("pretrained"):
        parts.append(f"starting from {settings['pretrained']}")
    return ", ".join(parts)
