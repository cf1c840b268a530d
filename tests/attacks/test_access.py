"""An attack gets what it declares, and nothing more."""

import gc
import weakref
from collections.abc import Mapping

import pytest
import torch
from torch import Tensor, nn

from certgap.attacks import PGD, Attack, CAAPlus, Proposals
from certgap.attacks.access import view_for
from certgap.certification import NOTHING, IntervalBounds, Job, Smoothing
from certgap.errors import InputError
from tests.evaluation.test_gradientless import Blind
from tests.oracles import at_distances, attack_records, linear

SIGMA = 0.4321
CERTIFIERS = pytest.mark.parametrize(
    "certifier", [Smoothing(200, sigma=SIGMA), IntervalBounds()], ids=["noisy", "exact"]
)


def reachable(*roots):
    """Everything that attributes, items, closures and autograd's graph lead to."""
    seen, left = {}, list(roots)
    while left:
        if id(thing := left.pop()) in seen or isinstance(thing, type):
            continue
        seen[id(thing)] = thing
        left += getattr(thing, "__dict__", {}).values()
        left += [cell.cell_contents for cell in getattr(thing, "__closure__", None) or ()]
        left += [getattr(thing, name, None) for name in ("__self__", "grad_fn", "_base", "next_functions")]
        if hasattr(thing, "next_functions"):
            left += [getattr(thing, name) for name in dir(thing) if name.startswith("_saved")]
        left += thing.values() if isinstance(thing, Mapping) else thing if isinstance(thing, list | tuple) else ()
    return list(seen.values())


def secrets(victim, images, labels):
    rows = torch.arange(len(images))
    look = victim.observe(images.clone().requires_grad_(), rows, 8)
    shown = look.scores, look.lead(labels), look.toward(1 - labels, labels), look.radius, look.surplus(labels)
    return [
        thing
        for thing in reachable(victim, look, victim.poll(images, rows, 8), *shown)
        if isinstance(thing, nn.Module)
        or (isinstance(thing, float) and thing == SIGMA)
        or (isinstance(thing, Tensor) and thing.shape in ((2, 16), (16, 2)))
    ]


@CERTIFIERS
def test_no_path_leads_to_the_weights_or_the_true_sigma(certifier):
    found = []

    class Spy(Attack):
        sigma = 0.3

        def propose(self, victim, images, labels, radii):
            found.append(secrets(victim, images, labels))
            return Proposals(images, torch.full_like(labels, NOTHING))

    images, labels = at_distances([0.5])
    (attempt,) = attack_records(linear(), certifier, images, labels, Spy())
    assert found == [[]] and attempt.draws > 0
    assert secrets(certifier.bind(linear(), Job(images, 1)).victim(1, 100, 0, 0.3), images, labels)


@CERTIFIERS
def test_a_view_gives_the_victims_gradients_and_draws_and_holds_nothing_back_in_memory(certifier):
    images, labels = at_distances([0.1, -0.2])
    model, results = certifier.bind(linear(), Job(images, 2)), []
    for viewed in (False, True):
        victim = model.victim(2, 100, seed=0)
        shown = view_for(PGD(), "it", victim) if viewed else victim
        look = shown.observe(images.clone().requires_grad_(), torch.arange(2), 16)
        results.append((look.gradient(look.lead(labels) + look.scores[:, 0] ** 2), victim.draws))
    torch.testing.assert_close(*results)
    alive = weakref.ref(victim)
    del victim, shown, look
    gc.collect()
    assert alive() is None


def test_an_attack_gets_no_more_than_it_declares():
    def run(attack, access):
        attack.access = access
        return attack_records(linear(), IntervalBounds(), *at_distances([0.5]), attack)

    assert run(Blind(), "gradientless")[0].status == "confirmed"
    with pytest.raises(InputError, match="asks for a gradient"):
        run(CAAPlus(), "gradientless")
    with pytest.raises(InputError, match="access of attack 'it'"):
        run(Blind(), "weights")
