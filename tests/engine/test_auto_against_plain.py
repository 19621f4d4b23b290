"""`auto` never loses to `plain`, and always comes back, on simulated machines."""

import pytest
from engines import assert_idle, engine_of
from simulation import CPU, H100, SMALL_CPU, TARGET_LAYERS, Machine
from tiny import save_tiny_model

from foredraft.drafters.lookup.drafter import LookupDrafter

MACHINES = {"h100": H100, "cpu": CPU, "small model on a cpu": SMALL_CPU}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [
        save_tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=layers, max_position_embeddings=1 << 14)
        for layers in (TARGET_LAYERS, 1)
    ]


@pytest.fixture
def race(monkeypatch, models):
    monkeypatch.setenv("FOREDRAFT_CACHE", "off")
    return lambda costs, **settings: Race(Machine(monkeypatch, costs), *models, **settings)


class Race:
    def __init__(self, machine, target, draft, method="auto"):
        self.machine, self._runs = machine, 0
        self.plain = machine.load(target, method="plain")
        self.llm = machine.load(target, method=method, draft=None if method == "lookup" else draft)

    def speedup(self, requests, tokens=300, context=16):
        self._runs += 1
        (plain, expected), (seconds, results) = (
            self.machine.run(llm, requests, tokens, context, self._runs) for llm in (self.plain, self.llm)
        )
        assert [each.token_ids for each in results] == [each.token_ids for each in expected]
        assert_idle(self.llm)
        return plain / seconds


@pytest.mark.slow
@pytest.mark.parametrize("costs", MACHINES.values(), ids=MACHINES)
def test_a_good_drafter_comes_back_at_once_after_bursts_and_long_contexts(race, costs):
    race = race(costs)
    for requests, context in [(128 if costs.is_gpu else 32, 16), (2, 9000), (4, 16), (16, 1500)]:
        assert race.speedup(requests, context=context) > 0.98, (requests, context)
        assert race.speedup(1) > 1.55, (requests, context)


@pytest.mark.slow_unless(costs=[CPU], accuracy=[0.3])
@pytest.mark.parametrize("costs", MACHINES.values(), ids=MACHINES)
@pytest.mark.parametrize("accuracy", [0.0, 0.3])
def test_a_poor_drafter_loses_at_no_load(race, costs, accuracy):
    race = race(costs)
    race.machine.accuracy = accuracy
    for requests, context in [(1, 16), (128 if costs.is_gpu else 16, 16), (4, 16), (1, 9000)]:
        assert race.speedup(requests, 400 if requests > 4 else 800, context) > 0.98, (requests, context)


@pytest.mark.slow_unless(machine=["cpu"], requests=[1])
@pytest.mark.parametrize(("machine", "requests"), [*((name, 1) for name in MACHINES), ("h100", 16), ("cpu", 4)])
def test_a_drafter_that_was_useless_comes_back_when_the_text_suits_it(race, machine, requests):
    race = race(costs := MACHINES[machine])
    race.machine.accuracy = 0.0
    race.speedup(32 if costs.is_gpu else 2, 100)
    assert race.speedup(requests, 600) > 0.98
    race.machine.accuracy = 0.8
    assert race.speedup(requests, 600) > 0.98
    assert race.speedup(requests) > 1.25


@pytest.mark.slow_unless(costs=[CPU])
@pytest.mark.parametrize("costs", MACHINES.values(), ids=MACHINES)
def test_drafting_outlasts_a_spell_in_which_the_machine_is_busy(race, costs):
    race = race(costs)
    for race.machine.slowness in (1.0, 5.0, 1.0, 0.5):
        assert race.speedup(1) > 1.45


@pytest.mark.slow_unless(method=["auto"])
@pytest.mark.parametrize("method", ["auto", "lookup"])
def test_a_gpu_waits_for_lookup_only_while_the_text_repeats(race, method):
    race = race(H100, method=method)
    race.machine.accuracy = 0.0
    for _ in range(2):
        race.machine.repeats = False
        race.speedup(1)
        assert race.speedup(1, 600) > 0.98
        race.machine.repeats = True
        assert race.speedup(1, 600) > 2


def test_a_good_drafter_on_a_gpu_seldom_waits_for_a_useless_lookup(race, monkeypatch):
    race, waits = race(H100), []
    monkeypatch.setattr(LookupDrafter, "propose", lambda *_: waits.append(None))
    assert race.speedup(8, 900) > 1.5
    assert 0 < len(waits) < 0.1 * engine_of(race.llm).passes


@pytest.mark.slow
@pytest.mark.parametrize("requests", [1, 16])
def test_a_steady_load_soon_needs_no_new_graphs(race, requests):
    race, counts = race(H100), []
    for _ in range(4):
        counts.append(len(race.machine.graphs))
        race.speedup(requests, 600)
    counts.append(len(race.machine.graphs))
    assert counts[-1] - counts[0] < 50
    assert counts[-1] - counts[-2] <= 6


def test_only_a_batch_that_is_drafted_meanwhile_leaves_a_gpus_main_stream(monkeypatch, models):
    machine, (target, draft) = Machine(monkeypatch, H100), models
    llm, streams, forward = machine.load(target, method="minedraft", draft=draft, draft_tokens=2), [], machine.forward
    machine.forward = lambda rows, is_target: streams.append((is_target, machine.stream)) or forward(rows, is_target)
    machine.run(llm, 8, 40)
    assert (True, 1) not in streams
    assert streams.count((False, 1)) > 5 * streams.count((False, 0)) > 0
    machine.run(llm, 1, 40)
    assert {stream for _, stream in streams[-30:]} == {0}
