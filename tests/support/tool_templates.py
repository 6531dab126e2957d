"""Chat templates in the styles that publishers use for tools, and models that follow a script."""

import contextlib
from unittest import mock

import transformers

from foveate.workers.sampling.sampler import Sampler
from tests.support.checkpoints.idefics3 import save_tiny_checkpoint
from tests.support.doctags import save_reciting_checkpoint

TAGS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>"),
    *("<arg_value>", "</arg_value>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "<|tool_call>"),
    *("<tool_call|>", '<|"|>'),
]
_FRAME = (
    "<|im_start|>{% if tools %}Tools: {{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{{ m.role }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endif %}"
    "{% if m.role == 'tool' %}#{{ m.tool_call_id }}{% endif %}"
    "{% for call in m.tool_calls or [] %}{% set f = call.function %}CALL{% endfor %}"
    "<end_of_utterance>{% endfor %}"
    "{% if add_generation_prompt %}assistant:"
    "{% if enable_thinking is true %}{{ '<think>\\n' }}{% endif %}"
    "{% if enable_thinking is false %}{{ '<think></think>\\n' }}{% endif %}{% endif %}"
)
_BREAK = "{{ '\\n' if not loop.first }}"
_CALLS = {
    # Qwen2.5-VL, Qwen3-VL and InternVL3
    "hermes": _BREAK + '<tool_call>\n{"name": "{{ f.name }}", "arguments": '
    "{{ f.arguments | tojson }}}\n</tool_call>",
    "qwen3.5": _BREAK + "<tool_call>\n<function={{ f.name }}>\n"
    "{% for key, value in f.arguments | items %}<parameter={{ key }}>\n"
    "{{ value | tojson if value is iterable and value is not string else value }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>",
    "glm": "<tool_call>{{ f.name }}{% for key, value in f.arguments | items %}"
    "<arg_key>{{ key }}</arg_key><arg_value>{{ value if value is string else value | tojson }}"
    "</arg_value>{% endfor %}</tool_call>",
    "mistral": "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}",
    "mistral_list": "{{ '[TOOL_CALLS][' if loop.first else ', ' }}{{ (f | tojson)[:-1] }}"
    ', "id": "{{ call.id }}"}{{ "]" if loop.last }}',
    "llama": "{{ raise_exception('one call') if not loop.first }}"
    '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
    "gemma4": '{% macro write(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
    "{% elif v is mapping %}{{ '{' }}{% for key, item in v | dictsort %}"
    "{{ ',' if not loop.first }}{{ key }}:{{ write(item) }}{% endfor %}}"
    "{% elif v is iterable %}[{% for item in v %}{{ ',' if not loop.first }}{{ write(item) }}"
    "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    "<|tool_call>call:{{ f.name }}{{ write(f.arguments) }}<tool_call|>",
}
TEMPLATES = {name: _FRAME.replace("CALL", call) for name, call in _CALLS.items()}


def tool(name, required=None, **properties):
    schema = {"type": "object", "properties": properties, "required": required or list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def save_tool_checkpoint(folder, tags=TAGS):
    """Tags that are not in `tags` take several tokens."""
    save_tiny_checkpoint(folder, vocab_size=352, max_position_embeddings=4096)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([tag for tag in tags if tag.startswith("[")], special_tokens=True)
    tokenizer.add_tokens([tag for tag in tags if not tag.startswith("[")])
    tokenizer.add_tokens([">\n", "k>{"])  # tokens that run over the end of a tag
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATES["hermes"])
    return folder


def save_agent_checkpoint(folder):
    """A model that reasons "Hm", says "OK" and calls a tool. Its grammar chooses the arguments."""
    answer = "<think>Hm</think>OK<tool_call></tool_call>"
    save_reciting_checkpoint(folder, answer, max_position_embeddings=4096)
    (folder / "chat_template.jinja").write_text(TEMPLATES["hermes"])
    return folder


@contextlib.contextmanager
def scripted(llm, text):
    """The model prefers the tokens of `text` and then stops. A grammar can still forbid them."""
    tokenizer = llm.get_tokenizer()
    script = iter(tokenizer.encode(text, add_special_tokens=False))
    sample = Sampler.sample

    def prefer(self, logits, metadata):
        logits[:, next(script, tokenizer.eos_token_id)] += 1000
        return sample(self, logits, metadata)

    with mock.patch.object(Sampler, "sample", prefer):
        yield
