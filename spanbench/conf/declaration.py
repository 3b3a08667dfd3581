"""How a setting is declared, and how a set of values remembers where each one came from.

`--help` reads the declarations, so this module imports pydantic only when it checks a value.
"""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Flag, auto
from pathlib import Path
from types import UnionType
from typing import (
    Any,
    ClassVar,
    Generic,
    Literal,
    Self,
    TypeVar,
    dataclass_transform,
    get_args,
    get_origin,
)

from spanbench.conf.choices import Choice, Scenario
from spanbench.conf.paths import user_path
from spanbench.errors import InputError

StrPath = str | os.PathLike[str]
SettingSource = Literal[
    "flag", "user.conf", "manifest", "model", "rules", "calibration", "search", "default"
]
"""Where a value came from. A Python keyword and a line of a sweep file both count as a flag."""

LOADGEN_COMMANDS = ("run", "compare", "sweep", "tune")
MODEL_COMMANDS = (*LOADGEN_COMMANDS, "profile")

Value = TypeVar("Value")
Keyword = TypeVar("Keyword")


class Role(Flag):
    """The ways in which generic code treats one setting differently from the others.

    A setting with no role can be varied, is stored in `result.json`, is compared between runs,
    tells one sweep from another, and is repeated by `audit` if the user gave it.
    """

    NONE = 0
    IN_MANIFEST = auto()
    """A manifest may give its value, which a flag overrides."""
    INPUT_PATH = auto()
    """It names a file or folder that the run reads. In a sweep file, it is relative to the file."""
    NOT_STORED = auto()
    """It says how many runs to make or how to show them, so it is not in one run's `config`."""
    NOT_VARIED = auto()
    """It is not a key for `--vary`."""
    IMPLIES_SCENARIO = auto()
    """Giving it chooses the scenario of a sweep or a comparison, as varying it does."""
    SAME_FOR_CONTENDERS = auto()
    """`compare` refuses to vary it, although `sweep` can."""
    CHANGES_SAMPLES = auto()
    """Runs that differ in it are expected to have different samples."""
    CHANGES_WORKLOAD = auto()
    """Cells of a sweep that differ in it do different work, so they are not ranked together."""
    NO_EFFECT_ON_RESULTS = auto()
    """A sweep can be resumed with another value of it."""
    NOT_COMPARED = auto()
    """A comparison does not list it among the differences between runs."""
    HEADLINE = auto()
    """A comparison states it at the top if all the runs share it."""
    NOT_REPLAYED = auto()
    """`audit` leaves it out when it runs a stored run's model again."""
    REPLAYED_AS_RESOLVED = auto()
    """`audit` repeats the value that the run ended up with, even if the user did not give it."""


@dataclass(kw_only=True, eq=False)
class Declared(Generic[Value, Keyword]):
    """The declaration of one setting, and the descriptor through which its value is read.

    `Value` is the type of the checked value, and `Keyword` is the type that a Python caller may
    pass. A `Choice` is parsed by name, a `Path` has `~` expanded, a `bool` is a flag with no value,
    and a tuple or a dict is a flag that can be repeated.
    """

    default: Any = None
    help: str
    """The help text. The default and the names of a `Choice` are added to it."""
    default_help: str = ""
    """What happens if the setting is left out, where `default` does not say it."""
    group: str = ""
    """The heading under which `--help` lists the flag."""
    metavar: str | None = None
    flag: str = ""
    """The flag, if it is not the setting's name with hyphens."""
    commands: tuple[str, ...] = MODEL_COMMANDS
    completions: Callable[[], Iterable[str]] | None = None
    """Returns the values that the shell offers. A `Choice` offers its names without this."""
    parse: Callable[[Any], Any] | None = None
    """Converts and checks the text of a value, of each item of a tuple, or each value of a dict."""
    limits: Mapping[str, float] = field(default_factory=dict)
    """The range of a number, as pydantic's `gt`, `ge` and `le`."""
    scenarios: tuple[Scenario, ...] = tuple(Scenario)
    """The scenarios in which it has an effect. Varying it implies the first of them."""
    loadgen_key: str | None = None
    """The key of `user.conf` that it overrides."""
    loadgen_scale: int | None = None
    """How many of LoadGen's whole units make one of the setting's units."""
    vary_aliases: tuple[str, ...] = ()
    default_depends_on: tuple[str, ...] = ()
    """If `compare` varies one of these settings, this one is expected to differ too."""
    unfair_if_unequal: str | None = None
    """The warning that a comparison gives if its runs differ in it. `{}` stands for the values."""
    roles: Role = Role.NONE

    name: str = field(init=False)
    kind: type = field(init=False)
    """The class of a checked value, such as `int` or `tuple`."""
    keyword_type: Any = field(init=False)

    def __set_name__(self, owner: type, name: str) -> None:
        value_type, self.keyword_type = get_args(owner.__annotations__[name])
        if isinstance(value_type, UnionType):
            value_type, _none = get_args(value_type)
        self.name, self.kind = name, get_origin(value_type) or value_type
        self.flag = self.flag or "--" + name.replace("_", "-")

    def __get__(self, settings: "SettingValues", owner: type | None = None) -> Value:
        value: Value = settings._values[self.name]
        return value

    def __set__(self, settings: "SettingValues", value: Keyword | None) -> None:
        # Type checkers take the type of the constructor's keyword from this signature.
        raise AttributeError(f"settings do not change; use resolved() to set {self.name} in a copy")

    @property
    def choices(self) -> list[str]:
        """The names that a `Choice` takes. Any other setting has none."""
        return [member.value for member in self.kind] if issubclass(self.kind, Choice) else []

    @property
    def full_help(self) -> str:
        """The help text, followed by the choices and the default."""
        sentences = [self.help]
        if self.choices:
            sentences.append(f"One of {', '.join(self.choices[:-1])} or {self.choices[-1]}.")
        if self.default_help or (self.default is not None and self.kind not in (bool, tuple, dict)):
            sentences.append(f"Default: {self.default_help or self.default}.")
        return " ".join(sentences)

    def check(self, given: object) -> Any:
        """Convert what the user gave to the setting's type, or raise `InputError`."""
        from spanbench.conf.validation import converted

        parse = self.parse or str
        if issubclass(self.kind, Choice):
            return self.kind.parse(str(given))
        if self.kind is str:
            return parse(converted(given, str))
        if self.kind is tuple:
            items = [given] if isinstance(given, str) else converted(given, tuple)
            return tuple(parse(str(item)) for item in items)
        if self.kind is dict:
            return {str(key): parse(value) for key, value in converted(given, dict).items()}
        if self.kind is Path:
            return user_path(converted(given, Path))
        return converted(given, self.kind, **self.limits)


@dataclass_transform(field_specifiers=(Declared,))
class SettingValues:
    """An immutable value for each setting that a subclass declares, with the value's source."""

    declarations: ClassVar[dict[str, Declared[Any, Any]]] = {}

    def __init_subclass__(cls) -> None:
        own = {name: each for name, each in vars(cls).items() if isinstance(each, Declared)}
        cls.declarations = cls.declarations | own

    def __init__(self, **given: object) -> None:
        """Check the values that the user gave. None or False stands for one that was left out."""
        self._values = {name: copy.copy(each.default) for name, each in self.declarations.items()}
        self._sources: dict[str, SettingSource] = dict.fromkeys(self._values, "default")
        for name, value in only_given(given).items():
            declared = self.declarations[name]
            try:
                self._values[name], self._sources[name] = declared.check(value), "flag"
            except InputError as problem:
                raise InputError(f"{declared.flag}: {problem}") from None

    def source_of(self, name: str) -> SettingSource:
        return self._sources[name]

    def is_given(self, name: str) -> bool:
        return self._sources[name] == "flag"

    def is_chosen(self, name: str) -> bool:
        """Return whether the user gave the value, as a flag or in a manifest."""
        return self._sources[name] in ("flag", "manifest")

    def given(self) -> dict[str, Any]:
        """Return the values that the user gave, from which these settings can be made again."""
        return {name: value for name, value in self._values.items() if self.is_given(name)}

    def items(self) -> Iterator[tuple[str, Any]]:
        """Yield the name and value of each setting that is stored with a run."""
        for name, value in self._values.items():
            if Role.NOT_STORED not in self.declarations[name].roles:
                yield name, value

    def resolved(self, source: SettingSource, **values: object) -> Self:
        """Return a copy with `values`, which came from `source` and are not checked.

        A value that the user chose keeps its source, unless this changes the value.
        """
        changed = {
            name: value
            for name, value in values.items()
            if not (self._outranks(name, source) and value == self._values[name])
        }
        return self._copy(changed, dict.fromkeys(changed, source))

    def refined(self, source: SettingSource, **values: object) -> Self:
        """Return a copy with `values`, which spell out what was asked for, as `cpu` does `auto`.

        Only a value that still has its default takes `source`. The others keep their sources.
        """
        defaults = [name for name in values if self._sources[name] == "default"]
        return self._copy(values, dict.fromkeys(defaults, source))

    def filled(self, source: SettingSource, **values: object) -> Self:
        """Return a copy with those of `values` that the user has not chosen."""
        return self.resolved(source, **{n: v for n, v in values.items() if not self.is_chosen(n)})

    def _outranks(self, name: str, source: SettingSource) -> bool:
        return source != "flag" and self.is_chosen(name)

    def _copy(self, values: Mapping[str, object], sources: Mapping[str, SettingSource]) -> Self:
        settings = copy.copy(self)
        settings._values = {**self._values, **values}
        settings._sources = {**self._sources, **sources}
        return settings

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SettingValues) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._values})"


def only_given(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the keywords that are None or False, which is how a flag that was left out arrives."""
    return {name: v for name, v in keywords.items() if v is not None and v is not False}
