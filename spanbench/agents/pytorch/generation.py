"""Text generation with a Transformers model's own `generate`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from spanbench.agents.pytorch.tensors import from_host
from spanbench.agents.steps import GenerationSteps, awaited
from spanbench.conf.tasks import Generation
from spanbench.datasets.base import Array
from spanbench.datasets.language.text import load_tokenizer
from spanbench.errors import InputError

_SWITCHED_OFF = {
    # These choose a decoding method other than greedy or beam search.
    "do_sample": False,
    "penalty_alpha": None,
    "dola_layers": None,
    "constraints": None,
    "force_words_ids": None,
    "num_beam_groups": 1,
    "diversity_penalty": 0.0,
    # These take several tokens in one step, and only at batch size 1.
    "prompt_lookup_num_tokens": None,
    "assistant_early_exit": None,
    "use_mtp": False,
    # This one rewrites the prompt, and the next would give a slow machine less work.
    "token_healing": False,
    "max_time": None,
    "num_return_sequences": 1,
}
"""The keys of a model's generation config that never apply, with the value used in their place."""
_POSITION_LIMITS = ("max_position_embeddings", "max_target_positions")
_PLAIN_OUTPUT = {
    "return_dict_in_generate": False,
    **{f"output_{part}": False for part in ("scores", "logits", "attentions", "hidden_states")},
}

_Call = tuple[Callable[..., Any], list[Callable[..., torch.Tensor]]]
"""A `generate` function with its prompt bound, and the rules that it must apply to the scores."""


class Generator:
    """Generates with the run's settings, and follows the model's generation config for the rest."""

    def __init__(
        self, model: Any, settings: Generation, device: torch.device, tokenizer: str | None = None
    ) -> None:
        if not (hasattr(model, "can_generate") and model.can_generate()):
            raise InputError(
                f"{type(model).__name__} cannot generate text; choose a Transformers model with "
                "a language-model head, or another --dataset"
            )
        self._model, self._settings, self._device = model, settings, device
        self._has_encoder = model.config.is_encoder_decoder
        own = {key: v for key, v in vars(model.generation_config).items() if v is not None}
        self.end_ids = np.atleast_1d(own.get("eos_token_id", []))
        self._pad_id = int(own.get("pad_token_id", [*self.end_ids, 0][0]))
        limits = (getattr(model.config, name, None) for name in _POSITION_LIMITS)
        self._positions = next(filter(None, limits), None)
        main_input = getattr(model, "main_input_name", "")
        self._audio_input = main_input if main_input in ("input_features", "input_values") else ""
        self._penalises_repeats = own.get("repetition_penalty", 1) != 1
        chosen: dict[str, Any] = {key: v for key, v in _SWITCHED_OFF.items() if key in own}
        chosen |= {"use_cache": True, "num_beams": settings.num_beams}
        chosen |= {"max_new_tokens": settings.max_new_tokens, "max_length": None}
        if settings.num_beams > 1:
            chosen["early_stopping"] = True
        self._min_total_tokens = 0
        if settings.min_new_tokens:
            chosen |= {"min_new_tokens": settings.min_new_tokens, "min_length": None}
        elif not (self._has_encoder or "min_new_tokens" in own):
            self._min_total_tokens = own.get("min_length", 0)
        self._stop_strings = None
        has_fixed_length = settings.min_new_tokens == settings.max_new_tokens
        if own.get("stop_strings") and tokenizer and not has_fixed_length:
            self._stop_strings = _stop_string_rule(own["stop_strings"], tokenizer)
        else:
            chosen["stop_strings"] = None
        self.notes = _notes_on_replaced(own, chosen)
        fewest = settings.min_new_tokens or self._own_min_new_tokens(own)
        self.min_new_tokens = 0 if self._min_total_tokens else fewest
        """The minimum that applies, or 0 if it depends on the prompt's length."""
        self._arguments = chosen | _PLAIN_OUTPUT
        self._arguments |= {
            "min_new_tokens": fewest,
            "min_length": None,
            "stop_strings": None,
            "pad_token_id": self._pad_id,
        }

    def _own_min_new_tokens(self, own: Mapping[str, Any]) -> int:
        """Return the model's own minimum, but at least 1, because LoadGen needs two tokens."""
        # An encoder-decoder's `min_length` counts its start token.
        from_length = own.get("min_length", 0) - 1 if self._has_encoder else 0
        wanted: int = own.get("min_new_tokens", from_length)
        return max(1, min(wanted, self._settings.max_new_tokens))

    def generate(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """Return the generated token ids and each row's length, counting the end token."""
        watcher = _StepWatcher(len(inputs[0]))
        generate, rules = (
            self._from_audio(*inputs) if self._audio_input else self._from_text(*inputs)
        )
        stops = [partial(self._has_stop_string, watcher)] if self._stop_strings else []
        if awaited.best_scores:
            rules.append(_report_best_scores)
        sequences = generate(
            stopping_criteria=[watcher, *stops], logits_processor=rules, **self._arguments
        )
        start = watcher.prompt_tokens
        tokens = sequences[:, start:].numpy(force=True)
        ends = np.isin(tokens, self.end_ids)
        for stop in stops:
            for step in range(tokens.shape[1]):
                ends[:, step] |= stop(sequences[:, : start + step + 1], None).numpy(force=True)
        return tokens, np.where(ends.any(axis=1), ends.argmax(axis=1) + 1, tokens.shape[1])

    def _from_text(self, ids: Array, mask: Array) -> _Call:
        ids, mask = self._aligned(ids, mask)
        self._check_length(ids.shape[1], in_decoder=not self._has_encoder)
        prompt = {"input_ids": self._tensor(ids), "attention_mask": self._tensor(mask)}
        return partial(self._model.generate, **prompt), self._minimum_length_rules(mask)

    def _from_audio(self, features: Array, ids: Array) -> _Call:
        from transformers import GenerationMixin

        self._check_length(ids.shape[1], in_decoder=True)
        audio = self._tensor(features).to(self._model.dtype)
        prompt = {self._audio_input: audio, "decoder_input_ids": self._tensor(ids)}
        # Whisper's own `generate` may decode a clip again, and strips the end token.
        return partial(GenerationMixin.generate, self._model, **prompt), []

    def _tensor(self, array: Array) -> torch.Tensor:
        return from_host(array).to(self._device)

    def _has_stop_string(
        self, watcher: "_StepWatcher", sequences: torch.Tensor, scores: object
    ) -> torch.Tensor:
        """Return which rows end in a stop string. LoadGen needs two tokens, so one is too few."""
        assert self._stop_strings
        found: torch.Tensor = self._stop_strings(sequences, scores)
        return found & (sequences.shape[1] > watcher.prompt_tokens + 1)

    def _minimum_length_rules(self, mask: Array) -> list[Callable[..., torch.Tensor]]:
        """Return the rule that holds a decoder-only model to its own `min_length`, if it has one.

        That length includes the prompt. Transformers' rule would also count the batch's padding.
        """
        if not (self._min_total_tokens and len(self.end_ids)):
            return []
        padding = np.repeat(mask.shape[1] - mask.sum(axis=1), self._settings.num_beams)
        widths = torch.from_numpy(self._min_total_tokens + padding).to(self._device)[:, None]
        end_ids = self.end_ids.tolist()

        def forbid_early_end(sequences: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            is_short = sequences.shape[1] < widths
            scores[:, end_ids] = scores[:, end_ids].masked_fill(is_short, -torch.inf)
            return scores

        return [forbid_early_end]

    def _aligned(self, ids: Array, mask: Array) -> tuple[Array, Array]:
        """Return the ids and their mask, padded only to the batch's longest prompt.

        A decoder-only model continues from the last position, so its padding goes on the left.
        """
        lengths = np.count_nonzero(mask, axis=1)
        places = np.arange(lengths.max())
        used = (places if self._has_encoder else places[::-1]) < lengths[:, None]
        aligned = np.full(used.shape, self._pad_id, dtype=np.int64)
        if self._penalises_repeats and not self._has_encoder:
            # The penalty ignores the mask, so padding with the end token would lengthen answers.
            aligned[:] = ids[np.arange(len(ids)), (mask != 0).argmax(axis=1), None]
        aligned[used] = ids[mask != 0]
        return aligned, used.astype(np.int64)

    def _check_length(self, prompt_tokens: int, in_decoder: bool) -> None:
        new_tokens = self._settings.max_new_tokens
        needed = prompt_tokens + new_tokens if in_decoder else max(prompt_tokens, new_tokens)
        if self._positions and needed > self._positions:
            raise InputError(
                f"a prompt of {prompt_tokens:,} tokens and {new_tokens:,} new ones do not fit the "
                f"model's {self._positions:,} positions; lower --input-tokens or --output-tokens, "
                "or --option max_input_tokens or max_new_tokens"
            )


def _report_best_scores(sequences: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    if awaited.best_scores:
        awaited.best_scores(scores.amax(-1).float().numpy(force=True))
    return scores


def _stop_string_rule(stop_strings: str | list[str], tokenizer: str) -> Callable[..., Any]:
    from transformers import PreTrainedTokenizerFast, StopStringCriteria

    loaded = load_tokenizer(tokenizer, "stop_strings")
    wrapped = PreTrainedTokenizerFast(tokenizer_object=loaded)  # type: ignore[no-untyped-call]
    return StopStringCriteria(wrapped, stop_strings)


def _notes_on_replaced(own: Mapping[str, Any], chosen: Mapping[str, Any]) -> list[str]:
    """Return a note that lists the values of the model's generation config that do not apply."""
    replaced = [
        f"{key} = {own[key]!r}" + ("" if value is None else f" (the run uses {value})")
        for key, value in chosen.items()
        if own.get(key, value) != value
    ]
    if not replaced:
        return []
    return [f"these parts of the model's generation config do not apply: {', '.join(replaced)}"]


class _StepWatcher:
    """Reports each step of generation, in the form of a stopping rule that never stops.

    A streamer would be simpler, but Transformers does not call one during beam search.
    """

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._steps = GenerationSteps()
        self.prompt_tokens = 0
        """The number of tokens that the decoder had before its first step."""
        self._go_on: torch.Tensor | None = None

    def __call__(self, sequences: torch.Tensor, scores: object, **others: object) -> torch.Tensor:
        if self._go_on is None:
            self._go_on = sequences.new_zeros(len(sequences), dtype=torch.bool)
            self.prompt_tokens = sequences.shape[1] - 1
            # Beam search has several rows for each sample, the best first.
            leading = sequences[:: len(sequences) // self._batch_size, -1]
            self._steps.prefilled(leading.numpy(force=True))
        else:
            self._steps.decoded()
        return self._go_on
