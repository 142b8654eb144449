"""Gangs that draw each warning about a gang as a whole, and the steps that follow its advice."""

from gpuslice.core import names
from gpuslice.core.field_path import path_keys
from tests.builders import node
from tests.webhook.advice.editing import Case, dicts_in
from tests.webhook.advice.following import step
from tests.webhook.gangs import MIB, OPT_IN, gang, job, replicated, rolling
from tests.webhook.objects import quota
from tests.webhook.updates.test_rollouts import changed, own, replica_set_of, stored
from tests.webhook.validation.test_gang_warnings import ROOMY, STUCK
from webhook.review import Present


def gangs():
    for obj, *_ in STUCK.values():
        yield Case(obj, OPT_IN, [ROOMY])
    yield Case(job(gang(3), 3), cluster=[ROOMY], quotas=[quota({"pods": "2"})])
    yield Case(job(gang(3), 3, 8000), cluster=[node("n", 16384)])

    for strategy, cards in ((rolling(1, 0), 4), (rolling(2, 0), 3)):
        old = stored(replicated("Deployment", gang(2), 2, strategy=strategy))
        pods = [own(f"p{n}", MIB, "set", f"n-{n}") for n in range(2)]
        review = {"old": old, "present": Present(pods, [replica_set_of(old)])}
        yield Case(changed(old), cluster=[node("n", *[16384] * cards), *pods], review=review)

    old = stored(replicated("StatefulSet", {}, 2, podManagementPolicy="Parallel"))
    pods = [own(f"sample-{n}", MIB, card=f"n-{n}") for n in range(2)]
    new = replicated("StatefulSet", gang(2), 2, podManagementPolicy="Parallel")
    yield Case(new, cluster=[ROOMY, *pods], review={"old": old, "present": Present(pods)})


@step(r"set (spec\S+(?: and spec\S+)?) to (\d+)")
def _raise_counts(edit, paths, number):
    for *parents, key in map(path_keys, paths.split(" and ")):
        edit.at(parents)[key] = int(number)


@step(r'write "(\d+)" on every member')
def _resize(edit, size):
    for annotations in (each for each in dicts_in(edit.case.obj) if names.GANG_SIZE in each):
        annotations[names.GANG_SIZE] = size


@step(r"take (\S+) off every template")
def _take_off(edit, key):
    for each in dicts_in(edit.case.obj):
        each.pop(key, None)


@step("take the submitter out of the gang, and count only the cluster's pods")
def _leave_the_submitter_out(edit):
    size = int(edit.remove()[names.GANG_SIZE])
    _resize(edit, str(size - 1))


step(r"have an operator add (\S+) to (gangsFrom)", lambda edit, kind, key: edit.case.settings.update({key: [kind]}))
step("add nodes that it may use", lambda edit: setattr(edit.case, "cluster", [ROOMY]))
