"""Finds where a container starts vLLM, and the options that decide how much GPU memory it takes."""

import re
from itertools import pairwise
from typing import NamedTuple

from gpuslice.core.field_path import child, path_keys
from gpuslice.core.rawjson import Json, mapping, sequence
from gpuslice.core.request.model import Origin
from webhook.templates.template import PodTemplate
from webhook.validation.command_line import CommandReader, program_of, strings, text_of

FRACTION = "--gpu-memory-utilization"
KV_CACHE = "--kv-cache-memory-bytes"
# Each option's shortest abbreviation that vLLM takes, its whole name, and the field of VllmServer that it sets.
_OPTIONS = (
    ("--gp", FRACTION, "fraction"),
    ("--device-m", "--device-memory-utilization", "fraction"),
    ("--kv-cache-mem", KV_CACHE, "kv_cache"),
    ("--config", "--config", "config"),
    ("--backend", "--backend", "backend"),
)
_HUGGING_FACE = "huggingfaceserver"
_VLLM_SERVE = ("vllm", "serve")
_HUGGING_FACE_SERVER = ("python", "-m", _HUGGING_FACE)
# How KServe starts the container `main` of an LLMInferenceService, and where that kind has its templates.
_LLM_SERVICE = ("bash", "-c", "vllm serve ${VLLM_ADDITIONAL_ARGS:-} $@", "--")
_LLM_TEMPLATES = ("spec.template", "spec.worker", "spec.prefill.template", "spec.prefill.worker")
_SERVING_IMAGE = re.compile(r"vllm-(openai|cuda)(?!-cpu).*")
# Two words in a row that load a model. `vllm chat` and `vllm bench serve` are clients.
_STARTS = re.compile(
    r"(vllm|vllm\.entrypoints\.cli\.main) (serve|run-batch)"
    r"|-m vllm\.entrypoints\.[\w.]*(api_server|grpc_server|run_batch)(\.entry)?"
    rf"|-m {_HUGGING_FACE}"
)
# Every GPU pod is searched for these, and a regular expression takes ten times as long.
_HINTS = ("vllm", _HUGGING_FACE, "memory-utilization", "memory_utilization")
_ONLY_MENTION = {"echo", "printf", "grep", "pgrep", "pkill"}


class VllmServer(NamedTuple):
    """One start of vLLM, with its options as written. None is an option that is absent."""

    fraction: str | None = None
    kv_cache: str | None = None
    config: str | None = None
    # Only for KServe's Hugging Face server: `vllm`, or `auto`, which is vLLM for any model that vLLM supports.
    backend: str | None = None


def vllm_servers(template: PodTemplate, origin: Origin, reader: CommandReader) -> list[VllmServer]:
    container = sequence(template.spec, origin.field)[origin.position]
    command, args = strings(container, "command"), strings(container, "args")
    entrypoint = () if command else _entrypoint(template, origin, container)
    text = " ".join((*entrypoint, *command, *args))
    if not any(hint in text for hint in _HINTS):
        return []
    return [server for words in reader.commands(container, entrypoint) if (server := _server(words))]


def _entrypoint(template: PodTemplate, origin: Origin, container: Json) -> tuple[str, ...]:
    """What a container with no command runs, where its image or KServe says so."""
    image = program_of(text_of(container.get("image"))).partition("@")[0].partition(":")[0]
    runtime = ""
    if template.moved and (inline_at := template.moved.get(child(template.spec_path, origin.field, origin.position))):
        model_format = mapping(container, "modelFormat").get("name") or path_keys(inline_at)[-1]
        runtime = text_of(container.get("runtime") or model_format).lower()
    elif template.partial and template.spec_path in _LLM_TEMPLATES and container.get("name") == "main":
        return _LLM_SERVICE
    elif "GroupSpec" in template.spec_path:
        # KubeRay gives the containers of its head and worker groups a command of its own.
        return ()
    if image == _HUGGING_FACE or "huggingface" in runtime:
        return _HUGGING_FACE_SERVER
    takes_a_model = image == "vllm" and any(word.partition("=")[0] == "--model" for word in strings(container, "args"))
    if _SERVING_IMAGE.fullmatch(image) or "vllm" in runtime or takes_a_model:
        return _VLLM_SERVE
    return ()


def _server(words: list[str]) -> VllmServer | None:
    if "--help" in words or not _ONLY_MENTION.isdisjoint(map(program_of, words[:2])):
        return None
    options: dict[str, str] = {}
    starts = False
    for word, following in pairwise([*words, ""]):
        written, equals, value = word.partition("=")
        name = written.replace("_", "-")
        # Programs that wrap vLLM pass its option on under the same name.
        starts = starts or name == FRACTION or bool(_STARTS.fullmatch(f"{program_of(word)} {following}"))
        for shortest, whole, field in _OPTIONS:
            if name.startswith(shortest) and whole.startswith(name):
                options[field] = value if equals else following
    backend = options.pop("backend", "auto")
    if _HUGGING_FACE in words:
        return None if backend == "huggingface" else VllmServer(**options, backend=backend)
    return VllmServer(**options) if starts else None
