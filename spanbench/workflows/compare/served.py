"""Plans served contenders beside those in process, so that both get the same samples."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from spanbench.agents.base import ModelRequest
from spanbench.agents.lookup import get_backend
from spanbench.conf.manifest import Manifest
from spanbench.conf.option_values import GENERATION_OPTIONS, MODEL_OPTIONS
from spanbench.conf.registry import registered
from spanbench.conf.settings import SETTINGS, RunSettings, check_settings
from spanbench.conf.tasks import DEFAULT_INPUT_TOKENS, Generation
from spanbench.datasets.synthetic import SYNTHETIC
from spanbench.errors import InputError, SpanbenchError
from spanbench.harness.protocol.preparation import NOT_FETCHED
from spanbench.harness.protocol.wire import filled_from
from spanbench.models.reference import resolve_reference
from spanbench.models.tokenizer import is_language_model
from spanbench.models.urls import TENSOR_API, url_format
from spanbench.store.result import Setting
from spanbench.workflows.run.config import describe_config
from spanbench.workflows.run.plan import Plan, plan_run
from spanbench.workflows.run.served import with_served_task

Config = Mapping[str, Setting]
"""What `result.json` says of the run in process from which a served contender borrows."""

_ONLY_IN_PROCESS = ("device", "dtype", "threads", "python", "quantize", "max_batch_delay_ms")
_METADATA_TIMEOUT_S = 10


def plan_together(asked: Sequence[RunSettings], stored: Config | None) -> list[Plan]:
    """Plan each contender. If only some are served, each gets only the settings that apply to it.

    `stored` describes a stored baseline, if there is one.
    """
    are_served = [bool(resolve_reference(each.model).main_source.url) for each in asked]
    kinds = {*are_served, *([_is_served(stored)] if stored else [])}
    if len(kinds) == 1:
        return [plan_run(each) for each in asked]
    own = [_applicable(each, served) for each, served in zip(asked, are_served, strict=True)]
    servers = [each for each, served in zip(own, are_served, strict=True) if served]
    generates = any(map(_generates, servers))
    if generates and stored and not _is_served(stored) and not _value(stored, "generation"):
        raise InputError(
            "the server generates text, and the stored run does not; "
            "make that run again with --output-tokens N"
        )
    local = {
        number: _plan_in_process(each, generates)
        for number, each in enumerate(own)
        if not are_served[number]
    }
    lenders = [describe_config(plan, None, plan.loadgen) for plan in local.values()]
    lender = stored if stored and not _is_served(stored) else lenders[0]
    return [
        local.get(number) or borrowing(plan_run(_with_data_of(lender, each)), lender)
        for number, each in enumerate(own)
    ]


def _is_served(config: Config) -> bool:
    return "url" in (_value(config, "source") or ())


def _value(config: Config, name: str) -> Any:
    return config[name].value if name in config else None


def _applicable(settings: RunSettings, is_served: bool) -> RunSettings:
    """Drop the settings that were meant for the other kind of contender."""
    backends = {name: get_backend(name) for name in registered("backend")}
    of_servers = {name: each for name, each in backends.items() if each.describe_served}
    server_options = {key for each in of_servers.values() for key in each.options}
    given = settings.given()
    if (settings.backend in of_servers) != is_served:
        given.pop("backend", None)
    if is_served:
        given = {name: value for name, value in given.items() if name not in _ONLY_IN_PROCESS}
        kept = {*server_options, *MODEL_OPTIONS} - {"weights"}
    else:
        kept = settings.options.keys() - server_options
    options = {key: value for key, value in settings.options.items() if key in kept}
    return check_settings("compare", **given | {"options": options or None})


def _generates(served: RunSettings) -> bool:
    return with_served_task(resolve_reference(served.model), served).generation is not None


def _plan_in_process(settings: RunSettings, server_generates: bool) -> Plan:
    """Beside a server that generates text, a language model generates too, from words."""
    if not server_generates:
        return plan_run(settings)
    has_options = settings.output_tokens or settings.options.keys() & {*GENERATION_OPTIONS}
    manifest = resolve_reference(settings.model)
    if not (has_options or manifest.generation):
        # Only the child can see what a factory returns.
        if not (manifest.main_source.factory or is_language_model(manifest.main_source)):
            raise InputError(
                f"the server generates text, and {manifest.name} cannot; compare it with a "
                "language model, or use --option api=embeddings or a /v2/models/NAME URL"
            )
        options = settings.options | {"max_new_tokens": str(Generation().max_new_tokens)}
        settings = settings.refined("default", options=options)
    plan = plan_run(settings)
    if plan.dataset == SYNTHETIC and not plan.settings.input_tokens:
        return plan_run(settings.resolved("flag", input_tokens=DEFAULT_INPUT_TOKENS))
    return plan


def _with_data_of(lender: Config, served: RunSettings) -> RunSettings:
    if resolve_reference(served.model).dataset:
        return served
    return served.filled("model", dataset=_value(lender, "dataset"))


def borrowing(plan: Plan, lender: Config) -> Plan:
    """Return a served contender's plan, with whatever it lacks taken from the model in process.

    The inputs and the tokenizer are known only once that model has been prepared.
    """
    manifest, url = plan.manifest, plan.source.url
    if not url or plan.dataset != _value(lender, "dataset"):
        return plan
    own = resolve_reference(plan.settings.model)
    preprocess = manifest.preprocess.model_dump()
    preprocess |= {
        name: preprocess[name] or _value(lender, name) for name in ("recipe", "tokenizer")
    }
    fields = {"preprocess": preprocess}
    fields |= {
        name: value
        for name in (
            "label_offset",
            "detection",
            "text",
            *["generation"] * bool(manifest.generation),
        )
        if not getattr(own, name) and (value := _value(lender, name))
    }
    borrowed = Manifest.model_validate({"name": own.name, "sources": own.sources} | fields)
    changes = {name: getattr(borrowed, name) for name in fields}
    if (generation := changes.get("generation")) and manifest.generation:
        # The API decides whether a server applies its template.
        changes["generation"] = replace(generation, chat_template=manifest.generation.chat_template)
    settings = plan.settings
    lacks_inputs = url_format(url) == TENSOR_API and not settings.inputs
    if lacks_inputs and _value(lender, "inputs") and not _declares_inputs(plan, url):
        signature = ("inputs", "constants", "unbatched")
        values = {name: SETTINGS[name].check(_value(lender, name)) for name in signature}
        settings = settings.filled("model", **values)
    return replace(plan, settings=settings, manifest=manifest.model_copy(update=changes))


def _declares_inputs(plan: Plan, url: str) -> bool:
    """Whether the server's metadata has inputs. Preparing it reports a server that is down."""
    assert plan.backend
    describe = get_backend(plan.backend).describe_served
    assert describe
    settings = plan.settings.resolved("default", timeout=_METADATA_TIMEOUT_S)
    with suppress(SpanbenchError):
        return bool(describe(url, filled_from(ModelRequest, settings, model=NOT_FETCHED)).inputs)
    return False
