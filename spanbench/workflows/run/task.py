"""Decides what a model is to do, such as generate text, from its data set and the flags."""

import re
from dataclasses import replace
from pathlib import Path

from spanbench.conf.choices import Mode
from spanbench.conf.manifest import Manifest
from spanbench.conf.option_values import GENERATION_OPTIONS, PROMPT_COLUMN_OPTIONS, TEXT_OPTIONS
from spanbench.conf.registry import load_plugin
from spanbench.conf.settings import SETTINGS, RunSettings
from spanbench.conf.tasks import DEFAULT_INPUT_TOKENS, Generation
from spanbench.datasets.language.cnn import CNN_FILE
from spanbench.datasets.language.prompting import require_prompts
from spanbench.datasets.synthetic import SYNTHETIC
from spanbench.errors import InputError
from spanbench.models.manifest_overrides import with_generation_options, with_options
from spanbench.models.tokenizer import is_encoder_decoder, is_language_model
from spanbench.models.urls import TEXT_API, split_api, url_format

_TEXT, _CNN = "text", "cnn"
_PROMPT_LENGTHS = ("input_tokens", "shared_prefix_tokens")
_PEEKED_BYTES = 200_000


def complete_task(manifest: Manifest, settings: RunSettings) -> tuple[Manifest, RunSettings]:
    """Add to the manifest and the settings what the data set needs and what the flags imply."""
    manifest = with_options(manifest, settings.options)
    is_served = _is_served_text(manifest)
    is_implied = manifest.generation is None and _implies_generation(manifest, settings)
    # Such a model has only the default `Generation`, which nobody chose for it.
    has_defaults = is_implied or (is_served and manifest.generation == Generation())
    if is_implied:
        manifest = manifest.model_copy(update={"generation": Generation()})
    if is_implied and not _asks_to_generate(settings):
        # `audit` repeats a run's flags, in other modes and with its data set named. With no such
        # option, that would be a forward pass.
        option = {"max_new_tokens": str(Generation.max_new_tokens)}
        settings = settings.resolved("flag", options=settings.options | option)
    if manifest.generation or is_served:
        settings = _with_prompt_data(manifest, settings, has_defaults or is_served)
    name = settings.dataset or SYNTHETIC
    if is_served:
        require_prompts(name)
    manifest = _with_dataset_generation(manifest, name, has_defaults)
    takes_prompts = is_served or manifest.generation is not None
    _refuse_unread_options(settings, name, takes_prompts)
    _refuse_unread_lengths(settings, name, takes_prompts)
    manifest = with_generation_options(manifest, settings.options, settings.output_tokens)
    if is_served and manifest.generation:
        manifest, settings = _as_served(manifest, manifest.generation, settings)
    return _with_tokenizer(manifest, settings, name, is_served), settings


def _is_served_text(manifest: Manifest) -> bool:
    url = manifest.main_source.url
    return url is not None and url_format(url) == TEXT_API


def _asks_to_generate(settings: RunSettings) -> bool:
    has_option = settings.options.keys() & set(GENERATION_OPTIONS)
    return bool(has_option or settings.output_tokens or _given_lengths(settings))


def _implies_generation(manifest: Manifest, settings: RunSettings) -> bool:
    """Return whether the flags ask a language model for what one forward pass cannot do."""
    source, name = manifest.main_source, settings.dataset
    if source.url or source.definition or name not in (None, SYNTHETIC, _TEXT):
        return False
    if _asks_to_generate(settings):
        # Only the child can see what a factory returns.
        return bool(source.factory) or is_language_model(source)
    if settings.data_dir is None or name == SYNTHETIC:
        return False
    has_classes = manifest.text and (
        manifest.text.label_names or manifest.text.threshold is not None
    )
    is_scored = settings.mode is not Mode.PERFORMANCE and not has_classes
    has_messages = re.match(r'\s*[\[{].*"role"\s*:', _start_of(settings.data_dir), re.DOTALL)
    return bool(name is None or is_scored or has_messages) and is_language_model(source)


def _with_prompt_data(manifest: Manifest, settings: RunSettings, wants_words: bool) -> RunSettings:
    """Choose the data set if the user did not, and the length of synthetic prompts."""
    if manifest.dataset not in (None, SYNTHETIC, _TEXT, _CNN) and not wants_words:
        return settings
    has_flags = bool(_given_lengths(settings) or settings.output_tokens or settings.tokenizer)
    if not settings.is_given("dataset"):
        if settings.data_dir and settings.dataset != _TEXT:
            return settings.resolved("default", dataset=_dataset_in(settings.data_dir, settings))
        is_timed_only = settings.mode is Mode.PERFORMANCE
        if not settings.data_dir and (_given_lengths(settings) or (has_flags and is_timed_only)):
            settings = settings.resolved("default", dataset=SYNTHETIC)
    is_synthetic = settings.dataset in (None, SYNTHETIC)
    # A manifest that is run with none of these flags gets random token ids.
    if is_synthetic and (wants_words or has_flags) and not _input_lengths(settings):
        return settings.filled("default", input_tokens=DEFAULT_INPUT_TOKENS)
    return settings


def _dataset_in(path: Path, settings: RunSettings) -> str:
    if not path.is_file():
        return _CNN if (path / CNN_FILE).exists() else settings.dataset or _TEXT
    start = _start_of(path)
    has_articles = start.lstrip().startswith("[") and re.search(r'"(instruction|input)"\s*:', start)
    return _CNN if has_articles or path.name == CNN_FILE else _TEXT


def _start_of(path: Path) -> str:
    """Return the ASCII characters at the start of a file, whichever Unicode encoding it has."""
    try:
        if not path.is_file():
            return ""
        with path.open("rb") as file:
            return file.read(_PEEKED_BYTES).replace(b"\0", b"").decode("ascii", "ignore")
    except OSError:
        # The data set reports this when it reads the file.
        return ""


def _with_dataset_generation(manifest: Manifest, name: str, has_defaults: bool) -> Manifest:
    dataset, generation = load_plugin("dataset", name), manifest.generation
    if has_defaults and name != _CNN:
        # A server would not cut the user's prompts either.
        generation = Generation(max_input_tokens=0)
    elif generation is None and not manifest.main_source.url:
        own = getattr(dataset, "generation_for_encoder_decoders", None)
        if getattr(dataset, "needs_generation", False):
            generation = Generation()
        elif own and is_encoder_decoder(manifest.main_source):
            generation = own
    return manifest.model_copy(update={"generation": generation})


def _refuse_unread_options(settings: RunSettings, name: str, takes_prompts: bool) -> None:
    given = set(TEXT_OPTIONS) & set(settings.options)
    for key in given - {*getattr(load_plugin("dataset", name), "text_options", ())}:
        reader = "audio" if key == "language" else "text"
        raise InputError(f"--option {key} is for --dataset {reader}; add that, or drop the option")
    if takes_prompts and name == _TEXT:
        for key in given - {*PROMPT_COLUMN_OPTIONS}:
            fix = "use --option max_input_tokens" if key == "max_length" else "drop it"
            raise InputError(f"--option {key} does not apply to prompts; {fix}")


def _refuse_unread_lengths(settings: RunSettings, name: str, takes_prompts: bool) -> None:
    for flag in _given_lengths(settings):
        if not takes_prompts:
            raise InputError(
                f"{flag} is for a language model with synthetic prompts; drop it, or give a "
                "sample's length with --input, as in --input input_ids:64:int64"
            )
        if name != SYNTHETIC:
            raise InputError(
                f"{flag} is for synthetic prompts, and this run reads {name}; drop it, "
                "or use --dataset synthetic with no --data-dir"
            )
        if _input_lengths(settings) - {settings.input_tokens}:
            raise InputError(f"{flag} and --input both set the prompts' length; drop --input")


def _given_lengths(settings: RunSettings) -> list[str]:
    return [SETTINGS[name].flag for name in _PROMPT_LENGTHS if settings.is_given(name)]


def _input_lengths(settings: RunSettings) -> set[object]:
    """Return the lengths that `--input` fixes. A manifest's own give way to `--input-tokens`."""
    if _given_lengths(settings) and not settings.is_given("inputs"):
        return set()
    return {axis for spec in settings.inputs for axis in spec.shape if not isinstance(axis, str)}


def _as_served(
    manifest: Manifest, generation: Generation, settings: RunSettings
) -> tuple[Manifest, RunSettings]:
    """Match the API to `chat_template`, because a server applies its template only to a chat."""
    if generation.num_beams > 1:
        raise InputError("a server cannot be asked for beam search; use --option num_beams=1")
    url = manifest.main_source.url or ""
    base, api = split_api(url, settings.options.get("api"))
    is_chosen = "api" in settings.options or base != url.rstrip("/")
    if generation.chat_template is False and not is_chosen:
        api = "completions"
        settings = settings.refined("default", options=settings.options | {"api": api})
    is_chat = api == "chat"
    if generation.chat_template not in (None, is_chat):
        raise InputError(
            "a server applies its chat template with api=chat, and with no other; "
            f"use --option chat_template={str(is_chat).lower()}, or change --option api"
        )
    generation = generation if is_chat else replace(generation, chat_template=False)
    return manifest.model_copy(update={"generation": generation}), settings


def _with_tokenizer(
    manifest: Manifest, settings: RunSettings, name: str, is_served: bool
) -> Manifest:
    if not settings.tokenizer:
        return manifest
    is_read = getattr(load_plugin("dataset", name), "needs_tokenizer", False)
    if not (is_read or is_served or settings.input_tokens):
        raise InputError(f"--tokenizer: {name} has no text to split for this model; drop it")
    preprocess = manifest.preprocess.model_copy(update={"tokenizer": settings.tokenizer})
    return manifest.model_copy(update={"preprocess": preprocess})
