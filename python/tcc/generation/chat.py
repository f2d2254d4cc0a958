"""Renders a conversation with a model's chat template. That is a stranger's program, so it runs in Jinja's sandbox."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from tcc.relay_ir.errors import TccError

_SOUND_SANDBOX = (3, 1, 6)
# Options of transformers' own method, which a template would ignore.
_NOT_IMPLEMENTED = {
    *("continue_final_message", "padding", "truncation", "max_length", "return_tensors", "return_dict"),
    *("return_assistant_tokens_mask", "tokenizer_kwargs", "sanitize_control_tokens"),
}


def choose_template(own: str | dict[str, str] | None, asked: str | None, has_tools: bool) -> str:
    """`asked` is a template, or the name of one of the model's."""
    if isinstance(own, dict):
        name = asked or ("tool_use" if has_tools and "tool_use" in own else "default")
        if name not in own and "{" not in name:
            raise TccError(
                f"the model has no chat template '{name}'.\nPass chat_template, as one of {', '.join(own)}, "
                "or on the command line --template."
            )
        return own.get(name, name)
    if not (template := asked or own):
        raise TccError("the model has no chat template.\nPass one as chat_template, or encode plain text.")
    if "{" not in template:
        raise TccError(f"the model has no chat template '{asked}'.\nLeave the name out.")
    return template


def render(template: str, conversation: Any, variables: Mapping[str, Any]) -> str:
    if refused := [name for name in _NOT_IMPLEMENTED & variables.keys() if variables[name]]:
        raise TccError(f"apply_chat_template does not implement {min(refused)}.\nLeave it out.")
    if not (isinstance(conversation, list | tuple) and conversation and all(isinstance(x, dict) for x in conversation)):
        raise TccError(
            'this is not a conversation.\nPass a list of messages, as in [{"role": "user", "content": "Hi"}].'
        )
    messages = [{key: value for key, value in each.items() if value is not None} for each in conversation]
    try:
        # The template is shown nothing but plain data, whose methods the sandbox knows.
        data = json.loads(json.dumps({"tools": None, "documents": None, **variables, "messages": messages}))
    except (TypeError, ValueError) as error:
        raise TccError(f"a chat template takes only JSON data: {error}.\nDescribe each tool by its schema.") from error
    for place, message in enumerate(data["messages"]):
        # Templates know a message's reasoning by either name.
        if thoughts := [message[key] for key in ("reasoning_content", "thinking", "reasoning") if key in message]:
            data["messages"][place] = {"thinking": thoughts[0]} | message | {"reasoning_content": thoughts[0]}
    try:
        return _compiled(template).render(data)
    except TccError:
        raise
    except Exception as error:
        # A template's own operations raise errors of any class.
        raise TccError(
            f"the model's chat template fails: {error}.\nCheck the messages, or give plain text, as with --raw."
        ) from error


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it is only a scope."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    """Holds no private names, under which a template could plant the hooks that other code calls."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.exceptions.SecurityError(f"a namespace cannot hold {name!r}")
        Namespace.__setitem__(self, name, value)


class _Sandbox(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # A class's methods, as in dict.update(x), would get round the checks that its instances have.
        is_class = isinstance(obj, type) or hasattr(type(obj), "__origin__")
        return attr == "fromkeys" if is_class else super().is_safe_attribute(obj, attr, value)


@lru_cache(4)
def _compiled(template: str) -> jinja2.Template:
    if tuple(map(int, re.findall(r"\d+", jinja2.__version__))) < _SOUND_SANDBOX:
        raise TccError("a template can escape the sandbox of this old Jinja.\nUpgrade it with `pip install -U jinja2`.")
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_refuse, strftime_now=_now, namespace=_Namespace)
    return sandbox.from_string(template)


def _to_json(x: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: Any = 0) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(x, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _now(format: str) -> str:
    return datetime.now().strftime(format)


def _refuse(message: Any) -> NoReturn:
    raise TccError(f"the model's chat template refuses the conversation: {message}\nChange the messages to suit it.")
