"""Request bodies, and their conversion to the engine's prompts and sampling parameters."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    create_model,
    field_validator,
    model_validator,
)

from foveate.deploy.protocol.fields import Fields
from foveate.deploy.protocol.messages import Message
from foveate.processors.prompts import Chat, PromptInput
from foveate.processors.tools import parse_offer
from foveate.workers.config.declaration import declared_options
from foveate.workers.config.sampling_params import SamplingParams

Sources = dict[str, str | bytes]  # the engine's source for each URL

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

MAX_MESSAGES = 4096
# The JSON form of each container type that SamplingParams declares.
_JSON_TYPES: dict[Any, Any] = {
    Sequence[str]: list[Annotated[str, Field(max_length=256)]],  # each costs time at every token
    Sequence[int]: list[int],
    Mapping[int, float]: dict[str, float],
    Mapping[str, Any]: dict[str, Any],
}
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("truncate_prompt_tokens", "logits_processors"), ()),
    **dict.fromkeys(("return_tokens_as_token_ids", "return_token_offsets"), (False,)),
    "best_of": (1,),
    "length_penalty": (1,),
    "priority": (0,),
    "spaces_between_special_tokens": (True,),
    "use_beam_search": (False,),
}
_UNSUPPORTED_IN_CHAT: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("audio", "web_search_options", "moderation"), ()),
    **dict.fromkeys(("store", "echo", "add_special_tokens"), (False,)),
    **dict.fromkeys(("documents", "functions"), ([],)),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}


class MediaUrls(NamedTuple):
    images: Sequence[str] = ()
    videos: Sequence[str] = ()
    frames: Sequence[Sequence[str]] = ()  # of each video that is a list of images

    @property
    def all(self) -> list[str]:
        return [*self.images, *self.videos, *(url for urls in self.frames for url in urls)]


class Body(Fields):
    model: str | None = None

    @property
    def media_urls(self) -> MediaUrls:
        return MediaUrls()

    @property
    def resolved(self) -> "Body":
        """The request that the gateway runs for this one."""
        return self

    @abstractmethod
    def prompts(self, sources: Sources) -> list[PromptInput]:
        """The engine's prompts, with each URL replaced by its source."""


class Conversation(Body):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    cache_salt: str | None = None
    reasoning_effort: Effort | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None

    @model_validator(mode="after")
    def _check_tools(self) -> Self:
        parse_offer(self.tools, self.tool_choice, self.parallel_tool_calls)
        return self

    @property
    def media_urls(self) -> MediaUrls:
        parts = [part for message in self.messages for part in message.content]
        return MediaUrls(
            [part.image_url.url for part in parts if part.image_url],
            [part.video_url.url for part in parts if part.video_url],
            [part.video for part in parts if part.video],
        )

    def prompts(self, sources: Sources) -> list[PromptInput]:
        add_generation_prompt = self.add_generation_prompt
        if add_generation_prompt is None:
            add_generation_prompt = not self.continue_final_message
        variables = self.chat_template_kwargs or {}
        if effort := self.reasoning_effort:
            variables = {
                "reasoning_effort": effort,
                "enable_thinking": effort != "none",
            } | variables
        chat = Chat(
            messages=[message.for_engine(sources) for message in self.messages],
            chat_template=self.chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=self.continue_final_message,
            chat_template_kwargs=variables,
            mm_processor_kwargs=self.mm_processor_kwargs,
            cache_salt=self.cache_salt,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            separates_reasoning=True,
        )
        return [chat]


class StreamOptions(Fields):
    unsupported: ClassVar = {"include_obfuscation": (False,)}

    include_usage: bool = False
    continuous_usage_stats: bool = False


def _sampling_fields() -> Any:
    """Returns a model with a field for each sampling parameter. None means "not given"."""
    fields: dict[str, Any] = {
        option.name: (
            _JSON_TYPES.get(option.annotation, option.annotation) | None,
            Field(None, **option.http_limits),
        )
        for option in declared_options(SamplingParams)
        if option.http
    }
    return create_model("SamplingFields", __base__=Body, **fields)


class Sampling(_sampling_fields(), Body):  # type: ignore[misc]
    """A request for generation. `SamplingParams` declares most fields, and checks their ranges."""

    replaced: ClassVar = {
        f"guided_{kind}": f"For guided_{kind}, write structured_outputs: {{{kind!r}: ...}}."
        for kind in ("json", "regex", "choice", "grammar")
    }

    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    prompt_cache_key: str | None = None
    request_id: Annotated[str | int | None, AfterValidator(lambda given: str(given)[:256])] = None
    n: int = 1  # never None, because the gateway counts the answers
    # `SamplingParams` checks these. A union type would give two messages for one mistake.
    prediction: Any = None
    repetition_detection: Any = None

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _stop_as_list(cls, given: Any) -> Any:
        """A union type would give two messages for one mistake."""
        return [given] if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        if SamplingParams(**self.sampling).prompt_logprobs is not None and self.stream:
            raise ValueError("prompt_logprobs are not streamed: leave out one of the two.")
        return self

    @property
    def answers(self) -> int:
        return self.n

    @property
    @abstractmethod
    def num_top_logprobs(self) -> int | None:
        """How many top logprobs to return for each token. None means no logprobs at all."""

    @property
    def sampling(self) -> dict[str, Any]:
        """The sampling parameters that the client gave. The checkpoint supplies the others."""
        names = self.model_fields_set & SamplingParams.__dataclass_fields__.keys()
        given = {name: getattr(self, name) for name in names} | {"logprobs": self.num_top_logprobs}
        if self.top_p == 0:  # OpenAI allows 0, which keeps only the best token
            given |= {"top_p": 1.0, "top_k": 1}
        return given


class ChatRequest(Conversation, Sampling):
    unsupported: ClassVar = _UNSUPPORTED | _UNSUPPORTED_IN_CHAT
    replaced: ClassVar = Sampling.replaced | {
        "functions": "For functions, write tools.",
        "function_call": "For function_call, write tool_choice.",
    }

    max_completion_tokens: Annotated[int | None, Field(ge=1)] = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0)] = 0
    include_reasoning: bool = True

    @property
    def num_top_logprobs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs=true.")
        return self.top_logprobs if self.logprobs else None

    @property
    def sampling(self) -> dict[str, Any]:
        limit = self.max_completion_tokens
        if limit and self.max_tokens not in (None, limit):
            raise ValueError("max_tokens and max_completion_tokens differ: give only one.")
        return super().sampling | ({"max_tokens": limit} if limit else {})


def _as_prompts(given: Any) -> Any:
    listed = [given] if isinstance(given, str) else given
    if isinstance(listed, list) and listed:
        listed = [listed] if isinstance(listed[0], int) else listed
        if all(isinstance(prompt, str) or _is_token_ids(prompt) for prompt in listed):
            return listed
    raise ValueError("Give a string, a list of token ids, or a list of either.")


def _is_token_ids(given: Any) -> bool:
    return isinstance(given, list) and all(type(number) is int for number in given)


class CompletionRequest(Sampling):
    unsupported: ClassVar = _UNSUPPORTED | {"suffix": ("",)}

    prompt: Annotated[
        list[Any],
        BeforeValidator(
            _as_prompts, json_schema_input_type=str | list[int] | list[str] | list[list[int]]
        ),
    ]
    echo: bool = False
    logprobs: int | None = None
    cache_salt: str | None = None
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _check_echo(self) -> Self:
        if self.echo and self.logprobs is not None:
            raise ValueError("For echo with logprobs, write prompt_logprobs.")
        if self.echo and not all(isinstance(prompt, str) for prompt in self.prompt):
            raise ValueError("Foveate supports echo only for text: send text, or leave it out.")
        return self

    @property
    def answers(self) -> int:
        return self.n * len(self.prompt)

    @property
    def num_top_logprobs(self) -> int | None:
        return self.logprobs

    def prompts(self, sources: Sources) -> list[PromptInput]:
        return [
            {
                "prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt,
                "cache_salt": self.cache_salt,
                "add_special_tokens": self.add_special_tokens,
            }
            for prompt in self.prompt
        ]


class TokenizeRequest(Conversation):
    unsupported: ClassVar = {"return_token_strs": (False,)}

    messages: Annotated[
        list[Message], Field(max_length=MAX_MESSAGES, fail_fast=True, default_factory=list)
    ]
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_previews: bool = False
    max_tokens: Annotated[int | None, Field(ge=1)] = None  # `detail="auto"` leaves room for it

    @model_validator(mode="after")
    def _check_input(self) -> Self:
        is_text = self.prompt is not None
        if is_text == bool(self.messages):
            raise ValueError("Give exactly one of prompt and messages.")
        if self.add_special_tokens and not is_text:
            raise ValueError("The chat template adds special tokens: leave out add_special_tokens.")
        unused = self.model_fields_set - {"model", "prompt", "add_special_tokens"}
        if is_text and unused:
            raise ValueError(f"{min(unused)} applies only to messages: leave it out.")
        return self

    def prompts(self, sources: Sources) -> list[PromptInput]:
        if self.prompt is None:
            return super().prompts(sources)
        return [{"prompt": self.prompt, "add_special_tokens": self.add_special_tokens}]


class DetokenizeRequest(Body):
    tokens: list[Annotated[int, Field(ge=0)]] = Field(fail_fast=True)

    def prompts(self, sources: Sources) -> list[PromptInput]:
        return [{"prompt_token_ids": self.tokens}]
