"""Follows advice as a reader would: each phrase is an edit, made with the names and numbers in the phrase itself."""

import re

import yaml

from gpuslice.core import names
from gpuslice.core.field_path import path_keys
from gpuslice.core.quantity import parse_quantity
from tests.builders import node, pool
from tests.webhook.advice.editing import WANTED_MIB, Edit
from webhook.review import Present

NAME = r"([\w.-]+/[\w.-]*\w)"
UNIT = r"(MiB|GiB|blocks of \d+ MiB)"
_ALTERNATIVE = re.compile(r"\bor\b|\binstead\b(?!\.|$)|\. For more|\. Or,")
_IMPERATIVE = re.compile(
    r"(?:^|[;,.:] |\b(?:or|and|so|else) )(write|remove|add|set|ask|keep|move|use|name|make|list|split|have|let|choose"
    r"|replace|leave|round|spread|separate|restart|try|recreate|rename|change|delete|drop|give|put|lower|raise|pick)\b",
    re.IGNORECASE,
)
STEPS = []


def step(pattern, edit=None):
    """Teaches the reader a phrase. Of two that start at the same place, the earlier one here is taken."""

    def register(function):
        STEPS.append((re.compile(pattern), function))
        return function

    return register(edit) if edit else register


def alternatives(message):
    """Each way that the message offers, as a list of edits. It fails on advice that no step reads."""
    ways, position = [], 0
    while True:
        found = [(match, edit) for pattern, edit in STEPS if (match := pattern.search(message, position))]
        match, edit = min(found, key=lambda each: each[0].start(), default=(None, None))
        between = message[position : match.start() if match else None]
        assert not (verb := _IMPERATIVE.search(between)), f"add a step that reads {verb[1]!r} in: {message}"
        if match is None:
            return ways
        if not ways or _ALTERNATIVE.search(between):
            ways.append([])
        ways[-1].append((edit, match.groups()))
        position = match.end()


def follow(case, findings, choice):
    """A copy of the case with every finding's advice taken: its alternative number `choice`, or else its last."""
    case = case.copy()
    for edit in [Edit(case, finding) for finding in findings]:
        if ways := alternatives(edit.message):
            for change, words in ways[min(choice, len(ways) - 1)]:
                change(edit, *words)
    return case


def _unit_mib(unit):
    return {"MiB": 1, "GiB": 1024}.get(unit) or int(unit.split()[2])


# Resource names.


@step(rf"write {NAME}(?:: (\d+)|, in {UNIT})?(?:, with {NAME})?,? in a container's resources.limits( instead)?")
def _move_to_limits(edit, name, amount, unit, beside, instead):
    if instead:
        edit.remove()
    edit.ask(name, amount or (unit and WANTED_MIB // _unit_mib(unit)))
    if beside:
        edit.ask(beside)


step("write (apps/v1)", Edit.set)


@step(rf"write {NAME}(?:, in {UNIT})?(?:, as (\d+))?")
def _rename(edit, name, unit, amount):
    # A count of whole cards says nothing about an amount of memory.
    was_cards = edit.message.startswith("no node offers")
    edit.rename(name)
    if amount or was_cards:
        edit.set(amount or str(WANTED_MIB // _unit_mib(unit) if unit else edit.wanted(name)))


@step(rf"ask with {NAME}(?:, in {UNIT})?(?:, with {NAME})?( instead)?")
def _ask(edit, name, unit, beside, instead):
    if instead:
        edit.remove()
    edit.ask(name, unit and WANTED_MIB // _unit_mib(unit))
    if beside:
        edit.ask(beside)


@step(rf"replace (?:it|{NAME}) with {NAME}")
def _replace(edit, old, new):
    edit.drop(lambda name: name == (old or edit.key))
    edit.ask(new)


@step(r"ask with its names: (.*)")
def _use_these_names(edit, listed):
    edit.drop(edit.names.get)
    for name in listed.split(", "):
        if edit.names[name][1] in ("memory", "cores"):
            edit.ask(name)


@step(rf"{NAME} puts the whole pod on one card, so every GPU container of this pod must use it")
def _use_only(edit, name):
    edit.drop(edit.names.get)
    edit.ask(name)


step(rf"add {NAME}: (\d+) to the limits", Edit.ask)
step(rf"(?:add|, with|and set|ask for more with) (?!{names.GANG}){NAME}(?:: (\d+))?", Edit.ask)
step(rf"and {NAME} too", lambda edit, name: edit.ask(name, edit.limits[edit.key]))
step(rf"and remove {NAME}", lambda edit, name: edit.drop(name.__eq__))
step(
    rf"^{NAME} and \S+ belong to different dialects; keep the names of one",
    lambda edit, kept: edit.drop(lambda name: edit.names[name][0] is not edit.names[kept][0]),
)
step("remove the share", lambda edit: edit.drop(edit.names.get))
step("remove its request", lambda edit: edit.drop(edit.names.get))
step("it belongs in a container's resources.limits|move it to limits", lambda edit: edit.ask(edit.key, edit.remove()))

# Amounts.


@step(rf"spread it over cards with {NAME}")
def _spread(edit, count):
    asked, largest = map(int, re.search(r"(\d+) MiB.* has (\d+) MiB", edit.message).groups())
    total = asked * int(edit.limits.get(count, 1))
    cards = -(-total // largest)
    edit.ask(count, cards)
    edit.set(str(-(-total // cards // edit.names[edit.key][0].memory_unit_mib)))


@step("ask for (less|fewer cores)")
def _quarter(edit, what):
    for limits in (container["resources"]["limits"] for container in edit.spec["containers"]):
        for name in limits:
            if edit.names[name][1] == ("memory" if what == "less" else "cores"):
                limits[name] = str(int(limits[name]) // 4)


@step(r"--gpu-memory-utilization=\S+ vLLM claims .*?; write ([\d.]+|F)(?:, where F is (\d+) divided by)?")
@step(r"add --gpu-memory-utilization=([\d.]+|F) to its command line(?:, where F is (\d+) divided by)?")
def _set_fraction(edit, value, mib):
    kept = [word for word in edit.container.get("args", ()) if not word.startswith("--gpu-memory-utilization")]
    edit.container["args"] = [*kept, f"--gpu-memory-utilization={int(mib) / 16384 if mib else value}"]


@step(r"^(--[\w-]+) gives vLLM .*; remove it")
def _remove_option(edit, option):
    edit.set([word for word in edit.owner[edit.key] if not word.startswith(option)])


step(r"add (--backend=\w+)", lambda edit, word: edit.container.setdefault("args", []).append(word))
step(r"write whole MiB, or add Mi or Gi \(m is thousandths\), such as (\w+)", Edit.set)
step(r"(?:write [\w ]+ or, say,|add a unit, such as|write a number such as 4096,) (\w+)", Edit.set)
step(r"(?:write|write at most|is above the limit of|(?<=\d or)) (\d+(?:Mi|Gi)?)\b", Edit.set)
step("write a positive whole number", lambda edit: edit.set(edit.owner[edit.key].lstrip("-")))
step("round it", lambda edit: edit.set(str(round(parse_quantity(edit.owner[edit.key])))))
step(rf"set it, in {UNIT}", lambda edit, unit: edit.set(str(WANTED_MIB // _unit_mib(unit))))
step(r"set it between \d+ and (\d+)", Edit.set)
step("make them equal", lambda edit: edit.set(edit.limits[edit.key]))
step("(?<=make them equal or )remove it", lambda edit: edit.owner.pop(edit.key))

# Annotations.


@step(r"^'(\S+)' (?:has no effect|is not a gpuslice annotation).*; did you mean (\S+)\?")
def _respell(edit, written, meant):
    edit.annotations[meant] = edit.annotations.pop(written)


step(r"^'(\S+)' is not a gpuslice annotation.*; remove it\. Ours .*", lambda edit, key: edit.annotations.pop(key, None))


@step(r"this cluster has ([^,]+), .*lists the UUIDs")
def _choose_a_model(edit, model):
    edit.annotations.clear()
    edit.annotations[names.USE_MODELS] = model


@step(r"list fewer")
def _list_fewer(edit):
    edit.annotations.update({key: value.partition(",")[0] for key, value in edit.annotations.items()})


@step(r"separate the names with commas")
def _separate(edit):
    edit.annotations.update({key: ",".join(value.split()) for key, value in edit.annotations.items()})


@step(rf"move it to (\S*annotations)(?: as {NAME})?")
def _move_annotation(edit, path, key):
    edit.at(path_keys(path))[key or edit.key] = edit.remove()


def _annotate(edit, key, value):
    edit.annotations[key] = value


step(r'write a whole number from 1 to \d+ in quotes, such as "(\d+)"', Edit.set)
step(rf'add {NAME} with the number of pods that must be placed together, such as "(\d+)"', _annotate)
step(rf"give each member the annotation {NAME}", lambda edit, key: _annotate(edit, key, "2"))
step(rf"(?:add|with one name in) ({names.GANG})(?!-)", lambda edit, key: _annotate(edit, key, "a"))
step("write a name of 1 to", lambda edit: edit.set("a"))
step("choose nodes by label", lambda edit: edit.annotations.clear())
step(rf"add the annotation {NAME}: (\S+)", _annotate)
step(rf"choose (pack) or spread with {NAME}", lambda edit, value, key: _annotate(edit, key, value))
step(rf"{NAME}: (\w+) comes closest", _annotate)
step(rf"steer that with \S+ or {NAME}", lambda edit, key: _annotate(edit, key, "pack"))
step(r"add '([^']+)'", lambda edit, models: edit.set(f"{edit.owner[edit.key]},{models}"))
step(r"write '([^']+)'", Edit.set)
step(r"gpuslice knows ([\w-]+) and", Edit.set)
step("write one quoted string, with commas between any items", lambda edit: edit.set(",".join(edit.owner[edit.key])))
step(r"not honoured by gpuslice|ignored, because \S+ is also set$", Edit.remove)

# The rest of the pod.


@step(r"add (\{key: .*\})")
def _tolerate(edit, tolerations):
    edit.owner.setdefault(edit.key, []).extend(map(yaml.safe_load, tolerations.split(" and ")))


@step(r"(?:ask for the GPU under) (\S+)")
def _move_to_app_container(edit, path):
    edit.at(path_keys(path))[0]["resources"] = edit.container.pop("resources")


@step("split the pod|move this container to a pod of its own")
def _keep_one_container(edit):
    del edit.spec["containers"][1:]


@step("run it in a pod of its own")
def _drop_the_init_container(edit):
    edit.container.pop("resources")


@step("write (keys and values|a list|a string)")
def _retype(edit, kind):
    edit.set({"keys and values": {}, "a list": [], "a string": ""}[kind])


@step("remove it, and ask for that class in resourceClaims")
def _claim(edit):
    edit.remove()
    edit.spec.setdefault("resourceClaims", []).append({"name": "device", "resourceClaimName": "device"})


@step(r"if that is gone, write a (\S+) (Job)")
def _change_kind(edit, version, kind):
    edit.case.obj |= {"apiVersion": version, "kind": kind, "spec": {"template": {"spec": edit.spec}}}


@step("leave it as it is")
def _restore(edit):
    edit.set(edit.case.review["old"]["metadata"]["annotations"][edit.key])


step(r"remove (schedulerName|resourceClaims)", lambda edit, key: edit.spec.pop(key))
step(r"becomes (\S+); write that in a bare pod", Edit.set)
step("name the GPU image by its digest", lambda edit: edit.container.update(image="server@sha256:0"))
step("by runtimeVersion", lambda edit: edit.container.update(runtimeVersion="1-gpu"))
step(r"(?:write|(?<=require or)|(?<=pack or)) ([A-Za-z][\w-]*)", Edit.set)
step("remove it from limits and requests", Edit.remove)
step("remove (?:it|the field|th(?:e|is) annotation)|keep one of them|leave it out", Edit.remove)

# Rollouts.


@step(r"write (`.*?`) here|only (`type: Recreate`)")
def _write_here(edit, snippets, only):
    if only:
        edit.at(edit.keys).clear()
    for snippet in re.findall("`(.*?)`", snippets or only):
        edit.at(edit.keys).update(yaml.safe_load(snippet))


@step(r"use a canary with no trafficRouting and with `(.*)`")
def _use_a_canary(edit, snippet):
    edit.set({"canary": yaml.safe_load(snippet)})


step("change what it asks for", lambda edit: _quarter(edit, "less"))


@step("make room")
def _double_the_cards(edit):
    edit.case.cluster = [node("n", 16384, 16384), *edit.case.cluster[1:]]


@step(r"delete the old pods? (.*)|apply this while the old one is scaled to zero")
def _end_pods(edit, listed):
    def stays(each):
        return "containers" not in each["spec"] or (listed and each["metadata"]["name"] not in listed.split(", "))

    present = edit.case.review["present"]
    edit.case.cluster = [*filter(stays, edit.case.cluster)]
    edit.case.review = {**edit.case.review, "present": Present([*filter(stays, present.pods)], present.replica_sets)}


step(r"for fewer replicas: .*?(\d+) of", lambda edit, most: edit.at(["spec"]).update(replicas=int(most)))
step("select only nodes with room", lambda edit: edit.spec.update(nodeSelector={"room": "yes"}))

# Quotas.


@step(r"(replace it with|add) (`\S+: .*`)")
def _write_keys(edit, verb, lines):
    if verb != "add":
        edit.remove()
    for line in re.findall("`(.*?)`", lines):
        edit.owner.update(yaml.safe_load(line))


@step("have the quota raised")
def _raise_quotas(edit):
    for hard in (each["spec"]["hard"] for each in edit.case.quotas):
        hard.update({key: str(parse_quantity(amount) * 10) for key, amount in hard.items()})


step("put those keys in a quota with no such scope", Edit.remove)

# What an operator is asked for.


def _operator(edit, key, value):
    edit.case.settings[key] = value


def _append(edit, key, value, default=()):
    edit.case.settings[key] = [*(each for each in edit.case.settings.get(key, default) if each != value), value]


@step(r"add this kind to the setting admission.workloads")
def _describe_kind(edit):
    group, kind = edit.case.obj["apiVersion"].partition("/")[0], edit.case.obj["kind"]
    spec = ".".join(edit.keys[: edit.keys.index("containers")])
    workload = {"group": group, "kind": kind, "resource": f"{kind.lower()}s", "pods": [{"spec": spec}]}
    _operator(edit, "admission", {"workloads": [workload]})


@step("if an autoscaler can add other nodes, have an operator declare them in the setting pools")
def _declare_a_pool(edit):
    written = next((value for key, value in edit.annotations.items() if re.search("/use-(models|gputype)", key)), "Z9")
    shape = {"gpus": 64, "model": written.partition(",")[0], "memoryMiB": 2**24}
    _operator(edit, "pools", [pool("large", **shape)])


step(r"(?:have an operator )?set (wholeGpuPods): (claim)", _operator)
step(r"have an operator add (\S+) to dialects", lambda edit, base: _append(edit, "dialects", base, ["hami"]))
step("add its name to (schedulerAliases)", lambda edit, key: _append(edit, key, edit.owner[edit.key]))
step("ask for that$|once an operator sets plugin.mig$", lambda edit: _operator(edit, "plugin", {"mig": True}))
step("have an operator remove extendedResourceName from that class", lambda edit: edit.case.classes.clear())


def _elsewhere(edit):
    """Advice about something other than this object and the settings, which leaves both as they are."""


step("and recreate the pod to get another share", _elsewhere)
step("and cap them with a ResourceQuota or Kueue|and ask for the most that the container needs", _elsewhere)
step("so keep the pod off those", _elsewhere)
step(r"(?<=; )restart it, or remove this annotation", Edit.remove)
