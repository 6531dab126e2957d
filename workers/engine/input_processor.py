"""Checks and preprocesses a request, so that nothing can be wrong with it once it is scheduled."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from foveate.models.lora import Adapter
from foveate.processors import cost
from foveate.processors.errors import RequestError
from foveate.processors.layout import ProcessedPrompt
from foveate.processors.processor import PromptProcessor, check_token_ids
from foveate.processors.prompts import PromptInput
from foveate.processors.reply_format import ReplyFormat
from foveate.workers.config.lora import LoRARequest
from foveate.workers.config.sampling_params import SamplingParams
from foveate.workers.config.speculative import SpeculativeConfig
from foveate.workers.drafts.drafter import Drafter
from foveate.workers.drafts.sources import as_prose
from foveate.workers.engine.adapters import AdapterStore
from foveate.workers.engine.detokenizer import TokenDecoder
from foveate.workers.engine.request_handle import RequestHandle
from foveate.workers.sampling.constraint import Constraint, bitmask_of
from foveate.workers.sampling.generation_rules import GenerationRules
from foveate.workers.sampling.grammar import GrammarCompiler


@dataclass(frozen=True, slots=True)
class EngineCoreRequest:
    handle: RequestHandle
    prompt: ProcessedPrompt
    params: SamplingParams
    seed: int
    constraint: Constraint = field(default_factory=Constraint)
    prediction: list[int] | None = None  # its tokens
    drafter: Drafter | None = None
    adapter: Adapter | None = None


@dataclass(frozen=True, slots=True)
class InputProcessor:
    """Thread-safe."""

    processor: PromptProcessor
    token_decoder: TokenDecoder
    grammars: GrammarCompiler
    max_logprobs: int
    rules: GenerationRules | None = None
    speculative: SpeculativeConfig | None = None  # None on the transformers backend
    adapters: AdapterStore | None = None

    def __call__(
        self,
        handle: RequestHandle,
        prompt: PromptInput,
        params: SamplingParams,
        seed: int,
        lora: LoRARequest | str | None = None,
    ) -> EngineCoreRequest:
        if lora is not None and self.adapters is None:
            raise RequestError("This engine has no room for adapters: set enable_lora=True.")
        adapter = self.adapters.get(lora) if self.adapters else None
        self._check_params(params)
        if isinstance(prompt, ProcessedPrompt):
            processed = prompt
        else:
            processed = self.processor(prompt, params.max_tokens)
        reply = processed.reply and self._resolve_reply(processed.reply, params)
        constraint = self._make_constraint(params, reply)
        if reply:
            processed = replace(processed, reply=reply)
            handle.output.tools_ignored = reply.tools_ignored
        if params.prompt_logprobs is not None:
            check_token_ids(processed.token_ids, self.processor.settings.vocab_size)
            handle.output.prompt_logprobs = [None] * len(processed.token_ids)
        if self.adapters and adapter:
            processed = self.adapters.with_own_keys(processed, adapter)
        handle.output.prompt = processed.text
        handle.output.prompt_token_ids = processed.token_ids
        handle.output.num_image_tokens = len(processed.image_indices)
        handle.output.detail_reduced = processed.detail_reduced
        prediction = self._draft_tokens(str(params.prediction)) if params.prediction else None
        drafter = self._make_drafter(processed, prediction or ())
        return EngineCoreRequest(
            handle, processed, params, seed, constraint, prediction, drafter, adapter
        )

    def _make_drafter(self, prompt: ProcessedPrompt, prediction: Sequence[int]) -> Drafter | None:
        config = self.speculative
        if config is None or not config.max_draft_tokens:
            return None
        text_layer = self._draft_tokens(as_prose(prompt.text_layer)) if prompt.text_layer else ()
        if not (prediction or text_layer or config.ngram):
            return None
        return Drafter(config, prompt.token_ids, prediction, text_layer)

    def _draft_tokens(self, text: str) -> list[int]:
        cost.charge(len(text) * cost.SECONDS_PER_CHARACTER)
        valid = text.encode(errors="ignore").decode()  # a tokenizer refuses lone surrogates
        size = self.processor.settings.vocab_size  # a tokenizer may have tokens with no embedding
        return [token_id for token_id in self.token_decoder.encode(valid) if token_id < size]

    def _check_params(self, params: SamplingParams) -> None:
        """The limits that depend on the model or on the engine's options."""
        size = self.processor.settings.vocab_size
        for name in ("stop_token_ids", "logit_bias", "allowed_token_ids"):
            if (largest := max(getattr(params, name) or (0,))) >= size:
                raise RequestError(f"{name} has token id {largest}; ids run to {size - 1}.")
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(params, name) or 0) > self.max_logprobs:
                raise RequestError(
                    f"{name}={count} is over the limit of {self.max_logprobs}: "
                    "ask for fewer, or raise max_logprobs."
                )
        if params.prompt_logprobs is not None and self.speculative is None:
            raise RequestError("The transformers backend has no prompt_logprobs: leave it out.")

    def _resolve_reply(self, reply: ReplyFormat, params: SamplingParams) -> ReplyFormat:
        if reply.offer and (params.allowed_token_ids or params.bad_words):
            raise RequestError("tools cannot be used with allowed_token_ids or bad_words.")
        is_constrained = bool(params.structure or (reply.offer and reply.offer.required))
        # A grammar can make an exception only for one token that opens the reasoning.
        added_tokens = self.token_decoder.added_tokens_in(*reply.literals)
        may_reason = reply.starts_in_reasoning or reply.reasoning_id(added_tokens) is not None
        reasoning = reply.reasoning if may_reason or not is_constrained else None
        return replace(reply, is_constrained=is_constrained, reasoning=reasoning)

    def _make_constraint(self, params: SamplingParams, reply: ReplyFormat | None) -> Constraint:
        structure = params.structure
        if reply and (reply.offer or structure):
            added_tokens = self.token_decoder.added_tokens_in(*reply.literals)
            grammar = self.grammars.compile_reply(reply, structure, added_tokens)
            return Constraint(grammar=grammar, bitmask=grammar.next_bitmask())
        if structure:
            grammar = self.grammars.compile(structure)
            return Constraint(grammar=grammar, bitmask=grammar.next_bitmask())
        if params.allowed_token_ids:
            cost.charge(len(params.allowed_token_ids) * cost.SECONDS_PER_TOKEN)
            return Constraint(bitmask=bitmask_of(params.allowed_token_ids))
        words = params.bad_words or ()
        cost.charge(2 * sum(map(len, words)) * cost.SECONDS_PER_CHARACTER)
        return Constraint(
            bad_words=[ids for w in words for ids in self.token_decoder.tokenizations(w)],
            rules=self.rules,
        )
