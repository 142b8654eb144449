"""What `gpuslice defrag` proposes and prints, with no cluster."""

from dataclasses import replace

import pytest

from allocator.query.listing import Listing
from allocator.scheduling.placer import Placer
from gpuslice.cli.defrag import goals
from gpuslice.cli.defrag.applying import news
from gpuslice.cli.defrag.goals import Goals
from gpuslice.cli.defrag.naming import named_pod
from gpuslice.cli.defrag.report import report_of, show
from gpuslice.core import names
from gpuslice.core.errors import GpusliceError
from gpuslice.core.move_plan import MoveProgress, Progress, Stage
from tests.allocator.moving.replicas import owned, replica
from tests.builders import instances, ledger_of, node, pod, tenant
from tests.cli.support import run
from tests.core.test_move_plan import PLAN, PROGRESS

WHOLE = 16384
PROTECTED = {"karpenter.sh/do-not-disrupt": "true"}
NODES = [node(name, WHOLE) for name in "abc"]
WEB = [replica(f"web-{name}", f"{name}-0", 4096) for name in "abc"]


def waiting(name, mib=WHOLE, second=0, **spec):
    made = pod(name, mib, **{"schedulerName": "gpuslice", **spec})
    made["metadata"]["creationTimestamp"] = f"2026-01-01T00:00:{second:02}Z"
    return made


def listing_of(*objects, hidden=()):
    ledger = ledger_of(*objects)
    pods = {each["metadata"]["uid"]: each for each in objects if "containers" in each["spec"]}
    return Listing(ledger, Placer(ledger), pods, [], {}, [*hidden])


@pytest.fixture
def printed(capsys):
    def print_it(ask, *objects, **more):
        listing = listing_of(*objects, **more)
        proposal = ask(Goals(listing))
        show(report_of(proposal, listing), proposal.goal, applying=False)
        return capsys.readouterr().out

    return print_it


def test_with_no_goal_it_plans_for_the_first_pod_in_the_schedulers_order_that_moves_help(printed):
    pods = [
        waiting("old"),
        waiting("urgent", second=9, priority=5),
        waiting("huge", 2 * WHOLE, priority=9),
        waiting("small", 1024, second=1),
        waiting("gated", second=2, schedulingGates=[{"name": "queue"}]),
        pod("plain", {}),
    ]
    lines = printed(lambda it: it.survey(None), *NODES, *WEB, *pods).splitlines()

    assert lines[0].startswith("1 move would make room for default/urgent on ")
    listed = lines[lines.index("Waiting pods, in the scheduler's order") + 1 : -2]
    assert listed[0].startswith("  default/huge: fits no node")
    assert listed[1:] == [
        "  default/urgent: 1 move",
        "  default/old: 1 move",
        "  default/small: has room already",
        "  default/gated: is held by a scheduling gate",
    ]
    elsewhere = printed(lambda it: it.survey("another"), *NODES, *WEB, *pods)
    assert "No GPU pod waits" in elsewhere and "only in namespace 'another'" in elsewhere


def test_with_no_pod_to_help_it_says_which_nodes_could_be_emptied_and_proposes_no_move(printed):
    objects = [*NODES, node("unused", WHOLE), *WEB[:2], tenant("bare", "c-0", 1024)]

    assert printed(lambda it: it.survey(None), *objects) == (
        "No GPU pod waits. 2 nodes could be emptied.\n\n"
        "Nodes, each by itself\n"
        "  a: 1 move\n"
        "  b: 1 move\n"
        "  c: 1 pod may not be moved: default/bare has no controller to replace it\n\n"
        "To empty one, name it: `gpuslice defrag --node a`.\n"
    )
    assert not Goals(listing_of(*objects)).survey(None).plan.moves
    both = printed(lambda it: it.survey(None), *objects, tenant("bare-too", "c-0", 1024))
    assert "  c: 2 pods may not be moved; the first: default/bare has no controller to replace it\n" in both


def test_a_survey_is_bounded_plans_once_for_like_replicas_and_says_what_it_left_out(printed, monkeypatch):
    monkeypatch.setattr(goals, "MOST_SURVEYED", 2)
    replicas = [owned(waiting(f"big-{n}", 2 * WHOLE), name="big") for n in range(3)]
    singles = [waiting(f"single-{n}", 2 * WHOLE, second=1) for n in range(3)]

    text = printed(lambda it: it.survey(None), *NODES, *WEB, *replicas, *singles)

    assert "  default/big-2: fits no node" in text
    assert "Not looked at: 2 later pods" in text
    assert "Not looked at: 1 fuller node" in text


def test_it_says_what_keeps_each_pod_in_place_whether_or_not_there_is_a_plan(printed):
    kept = [replica("marked", "a-0", 4096, annotations=PROTECTED), tenant("bare", "b-0", 4096)]
    reasons = [
        '  default/marked on a has the annotation karpenter.sh/do-not-disrupt: "true"',
        "  default/bare on b has no controller to replace it",
    ]
    train = waiting("train")

    stuck = printed(lambda it: it.for_pod(train), *NODES[:2], *kept, train)
    helped = printed(lambda it: it.for_pod(train), *NODES, *kept, WEB[2], train, hidden=["PodDisruptionBudgets"])

    assert stuck.startswith("No moves make room for default/train: ")
    assert "`gpuslice explain -n default train`" in stuck and "explain" not in helped
    assert helped.startswith("1 move would make room for default/train on c:\n  default/web-c  4096 MiB  c card 0  ->")
    assert {*reasons} <= {*stuck.splitlines()} & {*helped.splitlines()}
    assert "You may not list PodDisruptionBudgets" in helped


@pytest.mark.parametrize(
    ("waiter", "says"),
    [
        (WEB[0], "has a node already, a"),
        (waiting("other", schedulerName="volcano"), "does not wait for a share from this install"),
        (waiting("member", annotations={names.GANG: "g", names.GANG_SIZE: "2"}), "waits with its gang"),
    ],
)
def test_no_move_is_proposed_for_a_pod_that_room_would_not_place(waiter, says):
    plan = Goals(listing_of(*NODES, *WEB, waiter)).for_pod(waiter).plan

    assert says in plan.obstacle
    assert not plan.moves


def test_an_emptied_node_is_not_cordoned_and_keeps_its_other_pods(printed):
    others = [
        pod("cache", {}, nodeName="a", annotations=PROTECTED),
        owned(pod("agent", {}, nodeName="a"), "DaemonSet", "agent"),
        pod("elsewhere", {}, nodeName="b"),
    ]
    text = printed(lambda it: it.for_node("a"), *NODES, *WEB, *others)

    assert text.startswith("1 move would empty node a:")
    assert 'static ones\n  default/cache has the annotation karpenter.sh/do-not-disrupt: "true"\n\n' in text
    assert "Node a is not cordoned, so new pods may land on it. To keep it empty: `kubectl cordon a`." in text
    cordoned = node("a", WHOLE, spec={"unschedulable": True})
    assert "Node a is cordoned" in printed(lambda it: it.for_node("a"), cordoned, *NODES[1:], *WEB)
    assert "use a node that is empty now" in printed(lambda it: it.for_node("a"), *NODES, WEB[0])
    assert "No move is needed to empty node b" in printed(lambda it: it.for_node("b"), *NODES, WEB[0])


def test_the_advice_to_cordon_a_card_keeps_the_cards_that_are_cordoned(printed):
    cards = node("a", WHOLE, WHOLE, WHOLE, annotations={names.CORDONED_GPUS: "2"})

    text = printed(lambda it: it.for_card("a-0"), cards, WEB[0])

    assert "a card 0  ->  a card 1" in text
    assert f"`kubectl annotate --overwrite node a {names.CORDONED_GPUS}=2,a-0`" in text


@pytest.mark.parametrize(
    ("ask", "says"),
    [
        (lambda it: it.for_node("nowhere"), "there is no node 'nowhere' with cards"),
        (lambda it: it.for_card("z"), "no card has a UUID that starts with 'z'"),
        (lambda it: it.for_card("m-"), "2 cards have a UUID that starts with"),
        (lambda it: it.for_card("m-0"), "name one of its MIG instances: m-100, m-101"),
    ],
)
def test_a_goal_that_is_not_there_is_refused(ask, says):
    with pytest.raises(GpusliceError, match=says):
        ask(Goals(listing_of(*NODES, node("m", *instances("m", 4864, 4864)))))


def test_a_pod_is_named_as_for_explain_and_a_workload_stands_for_its_waiting_pod():
    pods = [owned(waiting("api-1"), name="api-abc"), owned(waiting("api-2", second=1, nodeName="a"), name="api-abc")]

    for written in ("api-1", "pod/api-1", "default/api-1", "api", "deploy/api"):
        assert named_pod(written, None, "default", pods) is pods[0]
    for written, namespace in (("sts/api", None), ("api-1", "other"), ("default/api-1", "other"), ("a/b/c", None)):
        with pytest.raises(GpusliceError):
            named_pod(written, namespace, "default", pods)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["--for", "p", "--node", "n"], "choose between --for and --node"),
        (["--node", "", "--apply"], "--node is empty"),
        (["--withdraw", "--apply"], "takes no goal and no --apply"),
    ],
)
def test_options_that_disagree_are_refused_before_any_request(arguments, says):
    with pytest.raises(GpusliceError, match=says):
        run("/nonexistent", "defrag", *arguments)


def test_every_step_has_its_line_even_if_no_write_showed_it():
    start = Progress.starting(PLAN)

    assert [*news(PLAN, start, PROGRESS)] == [
        "[1/1] evicting web/api-1",
        "[1/1] web/api-1 is evicted; waiting for its replacement",
        "[1/1] web/api-2 is placed; waiting until it is Ready",
        "[1/1] web/api-2 is Ready",
    ]
    assert [*news(PLAN, PROGRESS, PROGRESS)] == []
    gone = replace(start, moves=(MoveProgress(Stage.GONE),))
    assert [*news(PLAN, start, gone)] == ["[1/1] web/api-1 ended before its turn"]


def test_it_warns_before_it_takes_a_replica_from_a_workload_that_is_short(printed):
    stuck = {**WEB[1], "status": {"phase": "Pending"}}

    assert "short already: default/web-b." in printed(lambda it: it.for_node("a"), *NODES, WEB[0], stuck)
    assert "short" not in printed(lambda it: it.for_node("a"), *NODES, *WEB)
