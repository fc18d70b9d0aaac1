"""The base of attacks, defenses and detectors: frozen settings that can be hashed, stored and overridden."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, ClassVar, Literal, Self, get_args, get_origin, get_type_hints

from typing_extensions import dataclass_transform

from rvbench.core.errors import UserError, unknown_name
from rvbench.core.radius import parse_number

PROFILES = ("quick", "small", "medium", "gpu", "paper")
_STARTS_FROM = {"medium": "small", "gpu": "paper"}

Profiles = Mapping[str, Mapping[str, Any]]

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Method:
    """Each subclass is a frozen dataclass whose fields are its settings: bool, int, float, str or a Literal.

    Defaults are the published settings, that is the `paper` profile. `profiles` overrides them by key: a profile
    ("quick"), a dataset family ("fashion") or both ("paper/fashion"), the later form winning. `medium` starts from
    the overrides of `small`, and `gpu` from those of `paper`. A subclass inherits the overrides of its parents, except
    for the settings that it declares again.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    _given: ClassVar[tuple[str, ...]]

    citation: ClassVar[str] = ""
    version: ClassVar[int] = 1  # raise it when behaviour changes, so that nothing stale is answered from a store
    profiles: ClassVar[Profiles] = {}
    added_settings: ClassVar[tuple[str, ...]] = ()  # those that this `version` began without; see `keyed_settings`
    ignored_by_weights: ClassVar[tuple[str, ...]] = ()  # settings that stay out of the key of a weight file

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)
        for name in cls.setting_names():
            if name in vars(cls) and name not in cls.__annotations__:
                raise TypeError(f"{cls.__name__}.{name} needs a type annotation, or the inherited default would win.")

    def __new__(cls, **given: Any) -> Self:
        method = super().__new__(cls)
        object.__setattr__(method, "_given", tuple(given))
        return method

    @classmethod
    def setting_names(cls) -> list[str]:
        return [field.name for field in fields(cls)]

    @classmethod
    def create(cls, profile: str = "paper", family: str = "", /, **overrides: Any) -> Self:
        """The method as `profile` sets it for a dataset family. Overrides may be text, as typed after --set."""
        if profile not in PROFILES:
            raise unknown_name("profile", profile, PROFILES)
        values: dict[str, Any] = {}
        levels = [_STARTS_FROM[profile], profile] if profile in _STARTS_FROM else [profile]
        for parent in reversed(cls.__mro__):
            values = {name: value for name, value in values.items() if name not in vars(parent)}
            for key in (*levels, family, *(f"{level}/{family}" for level in levels)):
                values.update(vars(parent).get("profiles", {}).get(key, {}))
        types = get_type_hints(cls)
        for name, value in overrides.items():
            if name not in cls.setting_names():
                raise unknown_name("setting", name, cls.setting_names())
            values[name] = _convert(name, value, types[name])
        return replace(cls(**values))  # so that every setting counts as given

    def settings(self) -> dict[str, Any]:
        return asdict(self)

    def given_settings(self) -> dict[str, Any]:
        """Those that were passed to the constructor, as opposed to defaults."""
        return {name: getattr(self, name) for name in self._given}

    def keyed_settings(self) -> dict[str, Any]:
        """Without the added settings that are at their default, so that results from before them are still found."""
        added = {name for parent in type(self).__mro__ for name in vars(parent).get("added_settings", ())}
        unused = {name for name in added if getattr(self, name) == getattr(type(self), name)}
        return {name: value for name, value in self.settings().items() if name not in unused}

    def changes_from(self, other: "Method") -> dict[str, Any]:
        return {name: value for name, value in self.settings().items() if value != getattr(other, name)}

    def require_shares(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) >= 1:
                raise UserError(f"The setting {name} is a share and must be below 1, not {getattr(self, name)}.")

    def require_positive(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) <= 0:
                raise UserError(f"The setting {name} must be above 0, not {getattr(self, name)}.")


def _convert(name: str, value: Any, kind: Any) -> Any:
    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise unknown_name(f"value of {name}", str(value), get_args(kind))
        return value
    text = str(value).strip()
    try:
        if kind is bool:
            return _TRUTH[text.lower()]
        if kind not in (int, float):
            return value
        number = int(text) if kind is int else parse_number(text)
    except (KeyError, ValueError, ZeroDivisionError, OverflowError):
        expected = {bool: "true or false", int: "a whole number", float: "a number such as 0.5 or 8/255"}[kind]
        raise UserError(f"The setting {name} takes {expected}, not {text!r}.") from None
    if not 0 <= number < math.inf:
        raise UserError(f"The setting {name} must be finite and not negative, but is {text}.")
    return number
