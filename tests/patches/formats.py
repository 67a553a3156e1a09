"""What a model writes, in the format of each of vLLM's tool and reasoning parsers."""

import json
import re

REASONING = "Need the chart first"
CONTENT = "Rain 🌧 is due."
ARGUMENTS = {"port": "Tórshavn", "days": 3}

_JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
_CALL = f'{{"name": "sail", "arguments": {_JSON}}}'
_PYTHON = 'sail(port="Tórshavn", days=3)'


def _each(template):
    """The template once for each argument."""
    return "".join(
        template.format(key=key, value=value, is_string=json.dumps(key == "port"))
        for key, value in ARGUMENTS.items()
    )


def _dsml(block, space=""):
    tag = f"｜DSML｜{space}"
    parameter = f'<{tag}parameter name="{{key}}" string="{{is_string}}">{{value}}'
    return (
        f'{CONTENT}<{tag}{block}>\n<{tag}invoke name="sail">\n'
        + _each(f"{parameter}</{tag}parameter>\n")
        + f"</{tag}invoke>\n</{tag}{block}>"
    )


def _invoke(prefix=""):
    return (
        f'<{prefix}invoke name="sail">'
        + _each(f'<{prefix}parameter name="{{key}}">{{value}}</{prefix}parameter>')
        + f"</{prefix}invoke>"
    )


def _within(tag, text):
    return f"{CONTENT}<{tag}>{text}</{tag}>"


def _deepseek(call):
    return (
        f"{CONTENT}<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{call}"
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    )


def _k3(name, text, attributes=""):
    return f"<|open|>{name}{attributes}<|sep|>{text}<|close|>{name}<|sep|>"


def _plamo(name, text):
    return f"<|plamo:begin_{name}:plamo|>{text}<|plamo:end_{name}:plamo|>"


def _m3(tag, text, attributes=""):
    return f"]<]minimax[>[<{tag}{attributes}>{text}]<]minimax[>[</{tag}>"


def _by_name(groups):
    return {name: text for names, text in groups.items() for name in names.split()}


_FUNCTION = (
    "\n<function=sail>\n"
    + _each("<parameter={key}>\n{value}\n</parameter>\n")
    + "</function>\n"
)
_PAIRS = _each("<arg_key>{key}</arg_key><arg_value>{value}</arg_value>")
_MUSE_CONTENT = f" to=user<|message|>{CONTENT}"

TOOL_FORMATS = _by_name({
    "apertus": f'{CONTENT}<|tools_prefix|>[{{"sail": {_JSON}}}]<|tools_suffix|>',
    "deepseek_v3": _deepseek(f"function<｜tool▁sep｜>sail\n```json\n{_JSON}\n```"),
    "deepseek_v31": _deepseek(f"sail<｜tool▁sep｜>{_JSON}"),
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "deepseek_v41": _dsml("calls", " "),
    "dots": _within("dots_function_call", _invoke()),
    "ernie45 hermes qwen3_json granite4 ripple": _within("tool_call", f"\n{_CALL}\n"),
    "functiongemma": f"{CONTENT}<start_function_call>call:sail"
    "{port:<escape>Tórshavn<escape>,days:<escape>3<escape>}<end_function_call>",
    "gemma4": f"{CONTENT}<|tool_call>call:sail"
    '{port:<|"|>Tórshavn<|"|>,days:3}<tool_call|>',
    "gigachat3": f"{CONTENT}<|function_call|>{_CALL}",
    "glm45 glm47 ling3": _within("tool_call", f"sail{_PAIRS}"),
    "granite": f"<|tool_call|>[{_CALL}]",
    "granite-20b-fc": f"<function_call> {_CALL}",
    "granite_toolcall_parser qwen3_coder qwen3_xml qwen4 step3p5 step5": _within(
        "tool_call", _FUNCTION
    ),
    "hunyuan_a13b": f"<tool_calls>[{_CALL}]</tool_calls>",
    "hy_v3": _within("tool_calls", f"<tool_call>sail<tool_sep>{_PAIRS}</tool_call>"),
    "hy_v4": _within("tool_calls", f"<tool_call>sail{_PAIRS}</tool_call>"),
    "inkling": f"<|content_text|>{CONTENT}<|end_message|><|message_model|>"
    f'<|content_invoke_tool_json|>{{"name": "sail", "args": {_JSON}}}<|end_message|>',
    "internlm": f"{CONTENT}<|action_start|><|plugin|>"
    f'{{"name": "sail", "parameters": {_JSON}}}<|action_end|>',
    "k2_horizon": _within(
        "ifm|tool_calls",
        f"<ifm|tool_call>sail{_PAIRS.replace('arg_', 'ifm|arg_')}</ifm|tool_call>",
    ),
    "kimi_k2": f"{CONTENT}<|tool_calls_section_begin|><|tool_call_begin|>"
    f"functions.sail:0<|tool_call_argument_begin|>{_JSON}"
    "<|tool_call_end|><|tool_calls_section_end|>",
    "kimi_k3": _k3("response", CONTENT) + _k3("tools", _k3(
        "call",
        _k3("argument", "Tórshavn", ' key="port" type="string"')
        + _k3("argument", "3", ' key="days" type="number"'),
        ' tool="sail" index="1"',
    )),
    "lfm2": f"<|tool_call_start|>[{_PYTHON}]<|tool_call_end|>",
    "llama3_json llama4_json": _CALL,
    "llama4_pythonic pythonic": f"[{_PYTHON}]",
    "longcat": _within("longcat_tool_call", f"\n{_CALL}\n"),
    "mimo": _within("tool_call", _FUNCTION.replace("\n", "")),
    "minicpm5": '<function name="sail">'
    + _each('<param name="{key}">{value}</param>') + "</function>",
    "minimax_m2": _within("minimax:tool_call", _invoke()),
    "minimax_m3": CONTENT + _m3(
        "tool_call", _m3("invoke", _each(_m3("{key}", "{value}")), ' name="sail"')
    ),
    "mistral": f"{CONTENT}[TOOL_CALLS][{_CALL}]",
    "muse musespark muse_glimmer": f"{_MUSE_CONTENT}<|eom|><|start|>assistant to=sail"
    f"<|message|><atem:function_calls>{_invoke('atem:')}</atem:function_calls><|eot|>",
    "olmo3": f"<function_calls>{_PYTHON}</function_calls>",
    "phi4_mini_json": f"functools[{_CALL}]",
    "plamo3": CONTENT + _plamo("tool_requests", _plamo(
        "tool_request",
        _plamo("tool_name", "sail")
        + _plamo("tool_arguments", f"<|plamo:constrain|>json<|plamo:msg|>{_JSON}"),
    )),
    "poolside_v1": _within("tool_call", f"sail\n{_PAIRS}"),
    "seed_oss": _within("seed:tool_call", _FUNCTION),
    "step3": f"{CONTENT}<｜tool_calls_begin｜><｜tool_call_begin｜>function"
    f"<｜tool_sep｜>{_invoke('steptml:')}<｜tool_call_end｜><｜tool_calls_end｜>",
    "xlam": f"[{_CALL}]",
    "zaya zaya_xml": _within("zyphra_tool_call", _FUNCTION),
})  # fmt: skip

REASONING_FORMATS = _by_name({
    "deepseek_r1 deepseek_v3 deepseek_v4 deepseek_v41 ernie45 glm45 glm47 holo2 hy_v3 "
    "granite_thinking_parser hy_v4 kimi_k2 ling3 mimo minicpmv nemotron_v3 olmo3 "
    "poolside_v1 qwen3 qwen4 ripple step3p5 step5 zaya":
        f"<think>{REASONING}</think>{CONTENT}",
    "minimax_m2 minimax_m2_append_think step3": f"{REASONING}</think>{CONTENT}",
    "ergo": f"{REASONING}<ctrl2>{CONTENT}",
    "gemma4": f"<|channel>thought\n{REASONING}<channel|>{CONTENT}",
    "granite": f"Here is my thought process:{REASONING}Here is my response:{CONTENT}",
    "inkling": f"<|content_thinking|>{REASONING}<|end_message|><|message_model|>"
    f"<|content_text|>{CONTENT}<|end_message|>",
    "k2_horizon": f"<ifm|think>{REASONING}</ifm|think>{CONTENT}",
    "kimi_k3": _k3("think", REASONING) + _k3("response", CONTENT),
    "minimax_m3": f"<mm:think>{REASONING}</mm:think>{CONTENT}",
    "mistral": f"[THINK]{REASONING}[/THINK]{CONTENT}",
    "muse musespark muse_glimmer": f" to=self<|message|>{REASONING}<|eom|>"
    f"<|start|>assistant{_MUSE_CONTENT}<|eot|>",
    "plamo3": _plamo("think", REASONING) + CONTENT,
    "seed_oss": f"<seed:think>{REASONING}</seed:think>{CONTENT}",
})  # fmt: skip

# These need their model's own tokenizer, or another package.
NEED_THEIR_MODEL = {
    "tool": {"beam", "cohere_command3", "cohere_command4", "ergo", "hf", "openai"},
    "reasoning": {"beam", "cohere_command3", "cohere_command4", "hf"}
    | {"hunyuan_a13b", "openai_gptoss"},
}

_MARKER = re.compile(r"</?[^\s<>=\[\]]+>|</?｜DSML｜ calls>|\[/?[A-Z_]+\]")
_PLAIN_TEXT = re.compile(r"(invoke|param|parameter|function|port|days)>")


def markers_in(text):
    """The strings that are one token each in the model's own tokenizer."""
    found = dict.fromkeys(_MARKER.findall(text))
    return [marker for marker in found if not _PLAIN_TEXT.search(marker)]


MARKERS = markers_in("".join([*TOOL_FORMATS.values(), *REASONING_FORMATS.values()]))
# poolside_v1, granite and olmo3 need these to be tokens too.
MARKERS += ["<assistant>", "Here", "Ġ</", "</", "think"]
