"""What a run's numbers mean, in the plain sentences that the page and the console share."""

import numpy as np

from certgap.reporting import formats
from certgap.reporting.formats import counted
from certgap.reporting.runs import Run
from certgap.reporting.tables import shown_radii
from certgap.reporting.uncertainty import LEVEL, best_attack

_RADIUS = {
    "L2": "an L2 radius of 1 allows one value to change by 1, or a hundred by 0.1 each",
    "L∞": "an L∞ radius lets every value change by that much, and 1/255 is one grey level",
}


def radius_meaning(norm: str) -> str:
    example = _RADIUS.get(norm, f"it limits the {norm} norm of all their changes")
    return f"The radius is how much an attacker may change an image whose pixel values run from 0 to 1: {example}."


def headline(run: Run) -> str:
    """The answer at one radius: the nearest to the model's own ε or σ, or else to its median certificate."""
    radii = shown_radii(run)
    own = run.scale.epsilon or run.sigma or run.metrics["median_radius"] or 0
    name = min(radii, key=lambda name: (radii[name] == 0, abs(radii[name] - own)))
    safe, broken, unknown = formats.percents_of_whole(run.outcomes(radii[name]))
    return (
        f"Of {counted(len(run.records), 'image')} at {run.norm} radius {name}: {safe} proved safe, {broken} broken "
        f"and {unknown} unknown."
    )


def certifier(run: Run) -> str:
    """The certifier, with the settings that its radii depend on."""
    settings = {key: value for key, value in run.certifier.items() if key != "norm" and value is not None}
    name, told = settings.pop("class"), []
    if run.noisy and settings.keys() >= {"sigma", "samples", "alpha", "bound"}:
        draws = f"{'at most ' * bool(run.scale.asked)}{settings['samples']:,} draws"
        told = [f"σ = {settings['sigma']:g}", draws, f"α = {settings['alpha']:g}", f"{settings['bound']} bound"]
        settings = {"precision": "bf16"} if settings.get("precision") == "bf16" else {}
    return ", ".join([f"{name} in {run.norm}", *told, *(f"{key} = {value}" for key, value in settings.items())])


def limits(run: Run) -> list[str]:
    """What keeps images unknown, other than the model."""
    found = []
    if run.scale.asked:
        found.append("Only the asked radii were decided, so nothing is known of the largest radii.")
    elif run.ceiling is not None:
        means = "With these draws, no" if run.noisy else "No"
        found.append(
            f"{means} radius above about {formats.lower_bound(run.ceiling)} can be proved, whatever the model."
        )
    if not run.attacks:
        found.append("No attack was run, so only misclassified images count as broken.")
    elif not np.isfinite(run.columns.least).any() and run.metrics["attacked"]:
        found.append("No example was confirmed, so only misclassified images count as broken.")
    return found


def attacks(run: Run) -> list[str]:
    """Which images were attacked, which attack is the best, and whether its lead is more than noise."""
    own = [f"{run.finder} stands for the examples that the certifier met in its own search."] if run.finder else []
    if run.scale.asked:
        return [
            "Each attack takes only the images on which an asked radius is still undecided, and may stop once it has "
            "decided them. So the attacks cannot be ranked, and their distances are not the smallest.",
            *own,
        ]
    if not run.columns.correct.any():
        return ["No image is certified with its label, so none was attacked."]
    attacked = counted(run.columns.correct.sum(), "image")
    found = [f"The attacks' figures are over the {attacked} certified with the right label.", *own]
    if len(run.attacks) < 2 or not np.isfinite(run.columns.least).any():
        return found
    lead, metrics = best_attack(run.columns.distances), run.metrics["attacks"]
    p = "p < 0.001" if lead.p < 0.001 else f"p = {min(lead.p, 1):.3f}"
    score = (
        f"its example is closer than that of {lead.rival}{', its nearest rival,' * (len(run.attacks) > 2)} on "
        f"{counted(lead.closer, 'image')} and further on {lead.further:,}"
    )
    if lead.p < LEVEL:
        verdict = f"The best attack is {lead.attack}: {score}. That lead is more than noise (sign test, {p})."
    elif lead.closer > lead.further:
        verdict = f"{lead.attack} comes first, but its lead may be noise: {score} (sign test, {p})."
    else:
        verdict = f"No attack beats all the others: {lead.attack} does not get ahead of {lead.rival}."
    leader = metrics[lead.attack]
    flattered = [
        f"{name} has a smaller r50 than {lead.attack}, but over only the "
        f"{counted(np.isfinite(run.columns.distances[name]).sum(), 'image')} that it broke."
        for name, values in metrics.items()
        if 0 < values["success"] < leader["success"] and values["r50"] < leader["r50"]
    ]
    return [verdict, *flattered, *found]
