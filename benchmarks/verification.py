"""Bounds and branch and bound, beside published verdicts, exact distances, α,β-CROWN and auto_LiRPA.

The folder of `--data` holds:
  results.csv, onnx/, properties/   VNN-COMP 2021: a row (benchmark, row, network, verdict) for each property, and for
                                    each benchmark an .npz of uint8 image, label, eps, mean, std and logits
  extra/mnist-200.npz               uint8 image, and label
  extra/*.safetensors               mnist-cnn-a-adv, mipverify-wk17a, sdp-crown-convsmall and sdp-crown-mlp
  extra/mipverify-wk17a.csv         test_index, status, lower and upper

The file of `--peer` holds α,β-CROWN's runs: suite (vnncomp or cnn-a-adv), index, setting, verdict and seconds.
Start-up counts for neither side. Run it on as many threads as the peer had.
"""

import argparse
import contextlib
import math
import resource
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import common
import linf
import torch
import verification_data as data
from torch import Tensor, nn
from verification_data import Property
from verification_lirpa import LirpaCrown

from certgap import progress
from certgap.certification import BranchAndBound, Certifier, Crown, Job
from certgap.evaluation.judge import judge

#: What was measured, its figure, and its target if it has one.
Rows = Iterator[tuple[str, object, str | None]]

CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
DECIDED = ("unsat", "sat")
#: More domains than any time limit leaves room for.
ENDLESS = 10**9
#: Our limit in seconds for each suite. The peer has twice as long.
LIMITS = {"vnncomp": 10, "cnn-a-adv": 15}
#: The median L2 radius of release 7e1e393's `Crown`, on Wong and Kolter's network and every 334th test image.
EARLIER_L2_RADIUS = 0.16371
#: MIPVerify's distances are exact to this.
EXACT_TO = 1e-5


class OutOfTime(Exception):
    """Stops a search from its progress report."""


@dataclass(frozen=True)
class Bracket:
    """The certified radius, and the distance of the certifier's own counterexample if the judge confirms it."""

    lower: float
    upper: float
    seconds: float

    def verdict(self, radius: float) -> str:
        if self.upper <= radius <= self.lower:
            raise AssertionError(f"both proved and broken at {radius}: {self}")
        return "unsat" if self.lower >= radius else "sat" if self.upper <= radius else "undecided"


def bracket(
    certifier: Certifier,
    network: nn.Module,
    image: Tensor,
    label: int,
    clock: str,
    radii: tuple[float, ...] = (),
    limit: float = math.inf,
) -> Bracket:
    """Certify one image. An answer that comes after the limit counts for nothing."""
    model, now = certifier.bind(network, Job(image, 1, radii=radii)), CLOCKS[clock]

    def stop_if_late(share: float) -> None:
        if now() - started > limit:
            raise OutOfTime

    with model.running(), contextlib.suppress(OutOfTime), progress.listening(stop_if_late):
        started = now()
        found = model.certify(image, 0)
        lower, upper = (float(found.radius), math.inf) if found.prediction == label else (0.0, 0.0)
        if upper and found.counterexamples:
            [record] = judge(
                model, image, torch.tensor([label]), *found.counterexamples, 1, 0, certifier.guarantee.norm
            )
            upper = math.inf if record.upper_bound is None else record.upper_bound
        stop_if_late(1)
        return Bracket(lower, upper, now() - started)
    return Bracket(0.0, math.inf, now() - started)


def chosen(properties: Sequence[Property], options: argparse.Namespace) -> list[Property]:
    named = [p for p in properties if any(part in p.name for part in options.networks)]
    return [p for p in named if not options.indices or p.index in options.indices][:: options.thin]


def decide(certifier: Certifier, properties: Sequence[Property], clock: str, limit: float = math.inf) -> dict[int, str]:
    """The verdicts by index."""
    verdicts = {}
    for p in properties:
        found = bracket(certifier, p.network, p.image, p.label, clock, (p.radius,), limit)
        verdicts[p.index] = found.verdict(p.radius)
        print(f"{p.name} {p.index}: {verdicts[p.index]} in {found.seconds:.2f} s, published {p.published}")
    return verdicts


def tally(verdicts: dict[int, str]) -> str:
    counts = Counter(verdicts.values())
    return f"{counts['unsat'] + counts['sat']} ({counts['unsat']} proved, {counts['sat']} broken) of {len(verdicts)}"


def contradictions(verdicts: dict[int, str], others: dict[int, str]) -> list[int]:
    return [index for index, verdict in verdicts.items() if {verdict, others.get(index)} == set(DECIDED)]


def logits(options: argparse.Namespace) -> Rows:
    properties = data.competition(options.data)
    error = max(float((p.network(p.image)[0] - p.logits).abs().max()) for p in properties)
    yield f"largest error in the logits of {len({p.name for p in properties})} ONNX networks", error, "rounding"


def published(options: argparse.Namespace) -> Rows:
    properties = chosen(data.competition(options.data), options)
    verdicts = decide(BranchAndBound(norm=math.inf, domains=options.few_domains), properties, options.clock)
    yield f"decided with {options.few_domains} domains", tally(verdicts), None
    yield "against the published verdict", contradictions(verdicts, {p.index: p.published for p in properties}), "[]"


def beside_peer(suite: str, properties: Sequence[Property], options: argparse.Namespace) -> Rows:
    """The peer is credited with whatever any of its settings decides."""
    properties, limit = chosen(properties, options), LIMITS[suite]
    runs = [run for run in data.read_rows(options.peer) if run["suite"] == suite]
    theirs = {int(run["index"]): "undecided" for run in runs}
    theirs |= {
        int(r["index"]): r["verdict"] for r in runs if r["verdict"] in DECIDED and float(r["seconds"]) <= 2 * limit
    }
    if missing := [p.index for p in properties if p.index not in theirs]:
        sys.exit(f"{options.peer} has no run of {suite} {missing}")
    theirs = {p.index: theirs[p.index] for p in properties}
    ours = decide(BranchAndBound(norm=math.inf, domains=ENDLESS), properties, options.clock, limit)
    known = {p.index: theirs[p.index] if p.published == "open" else p.published for p in properties}
    yield f"{suite}: decided in {limit} s", tally(ours), f"≥ the peer in {2 * limit} s: {tally(theirs)}"
    yield f"{suite}: only the peer decides", [i for i in ours if ours[i] not in DECIDED and theirs[i] in DECIDED], None
    yield f"{suite}: against the published verdict or the peer's", contradictions(ours, known), "[]"


def vnncomp(options: argparse.Namespace) -> Rows:
    return beside_peer("vnncomp", data.competition(options.data)[::3], options)


def cnn_a_adv(options: argparse.Namespace) -> Rows:
    network = linf.read_network(options.data / "extra" / "mnist-cnn-a-adv.safetensors")
    return beside_peer("cnn-a-adv", data.on_mnist_200(options.data, "mnist-cnn-a-adv", network, 0.3)[:40], options)


def searching(norm: float, options: argparse.Namespace) -> BranchAndBound:
    return BranchAndBound(norm=norm, **({"domains": options.domains} if options.domains else {}))


def narrow(network: nn.Module, indices: list[int], options: argparse.Namespace) -> list[Bracket]:
    """The L∞ brackets of these MNIST test images."""
    brackets = []
    for index, image, label in zip(indices, *linf.mnist(options.root, indices), strict=True):
        brackets.append(found := bracket(searching(math.inf, options), network, image[None], int(label), options.clock))
        print(f"image {index}: [{found.lower:.6f}, {found.upper:.6f}] in {found.seconds:.2f} s")
    return brackets


def median_gap(lower: Sequence[float], upper: Sequence[float]) -> float:
    """In per cent, over the images that are classified correctly."""
    pairs = [(low, high) for low, high in zip(lower, upper, strict=True) if high]
    return statistics.median(100 * (high / low - 1) if low else math.inf for low, high in pairs)


def seconds_each(brackets: Sequence[Bracket]) -> str:
    seconds = [found.seconds for found in brackets]
    return f"{statistics.mean(seconds):.1f} on average, {max(seconds):.1f} at most"


def exact(options: argparse.Namespace) -> Rows:
    stem = options.data / "extra" / "mipverify-wk17a"
    rows = [row for row in data.read_rows(stem.with_suffix(".csv")) if row["status"] == "exact"][:: options.thin]
    found = narrow(linf.read_network(stem.with_suffix(".safetensors")), [int(r["test_index"]) for r in rows], options)
    missed = [
        int(row["test_index"])
        for row, ours in zip(rows, found, strict=True)
        if ours.lower > float(row["upper"]) + EXACT_TO or ours.upper < float(row["lower"]) - EXACT_TO
    ]
    width = median_gap([ours.lower for ours in found], [ours.upper for ours in found])
    yield f"exact: median width of {len(rows)} brackets, %", width, "≤ 2"
    yield "exact: brackets that miss the distance", missed, "[]"
    yield "exact: seconds an image", seconds_each(found), None


def gap(options: argparse.Namespace) -> Rows:
    network, indices = linf.read_network(options.wong_kolter), list(range(0, 10_000, 334))[:: options.thin]
    images, labels = linf.mnist(options.root, indices)
    attacked, found = linf.caa_plus(network, images, labels).tolist(), narrow(network, indices, options)
    lower, upper = [f.lower for f in found], [min(f.upper, at) for f, at in zip(found, attacked, strict=True)]
    crown = Crown(norm=math.inf).certify(network, images).radius.tolist()
    yield "gap: median of Crown and CAAPlus, %", median_gap(crown, attacked), None
    yield f"gap: median with branch and bound on {len(indices)} images, %", median_gap(lower, upper), "≤ 13"
    yield "gap: radii past a counterexample", [i for i, a, b in zip(indices, lower, upper, strict=True) if a > b], "[]"
    yield "gap: seconds an image, without CAAPlus", seconds_each(found), "≤ 30"


def l2_radius(options: argparse.Namespace) -> Rows:
    images, _ = linf.mnist(options.root, list(range(0, 10_000, 334)))
    radius = statistics.median(Crown(norm=2).certify(linf.read_network(options.wong_kolter), images).radius.tolist())
    yield "Crown's median L2 radius", radius, None
    yield "that radius over release 7e1e393's", radius / EARLIER_L2_RADIUS, "≥ 1.25"


def l2_accuracy(options: argparse.Namespace) -> Rows:
    cases = ("sdp-crown-convsmall", linf.read_network, 0.3, "≥ 81.5"), ("sdp-crown-mlp", data.read_mlp, 1.0, "≥ 36")
    for name, read, radius, target in cases:
        network = read(options.data / "extra" / f"{name}.safetensors")
        if properties := chosen(data.on_mnist_200(options.data, name, network, radius), options):
            for certifier, wanted in (Crown(norm=2), None), (searching(2, options), target):
                proved = [verdict == "unsat" for verdict in decide(certifier, properties, options.clock).values()]
                what = f"{name}: % of {len(proved)} that {type(certifier).__name__} certifies at {radius}"
                yield what, 100 * statistics.mean(proved), wanted


def crown_cases(options: argparse.Namespace) -> Iterator[tuple[str, nn.Module, Tensor, float]]:
    """Plain and residual networks, each with up to 16 images and one radius."""
    network = linf.read_network(options.wong_kolter)
    properties = data.on_mnist_200(options.data, "wong-kolter", network, 0.1) + data.competition(options.data)
    for name in "wong-kolter", "cifar_base_kw", "resnet_2b", "resnet_4b":
        if own := chosen([p for p in properties if p.name == name][:16], options):
            yield name, own[0].network, torch.cat([p.image for p in own]), statistics.median(p.radius for p in own)


def memory(options: argparse.Namespace) -> Rows:
    for _, network, images, _ in crown_cases(options):
        Crown(norm=math.inf).certify(network, images)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # Linux counts in KiB
    yield "peak GiB of Crown and all parts above", peak, "< 4"


def race(network: nn.Module, batches: Sequence[Tensor], radius: float, options: argparse.Namespace) -> str:
    """Each side's best round, taken in turns, with auto_LiRPA in the faster of its two modes."""
    model = Crown(norm=math.inf).bind(network, Job(batches[0], sum(map(len, batches)), radii=(radius,)))

    def crown(images: Tensor, radius: float) -> Tensor:
        with model.running():
            return model.certify(images, 0).radius >= radius

    sides = {"Crown": crown} | {mode: LirpaCrown(network, batches[0], mode).proves for mode in ("patches", "matrix")}
    seconds, proved, now = dict.fromkeys(sides, math.inf), {}, CLOCKS[options.clock]
    for _ in range(options.rounds):
        for side, proves in sides.items():
            started = now()
            proved[side] = sum(int(proves(images, radius).sum()) for images in batches)
            seconds[side] = min(seconds[side], (now() - started) / sum(map(len, batches)))
    mode = min("patches", "matrix", key=seconds.__getitem__)
    each = (f"{side} {1000 * seconds[side]:.1f} ms an image, {proved[side]} proved" for side in ("Crown", mode))
    return f"{seconds[mode] / seconds['Crown']:.2f} ({'; '.join(each)})"


def speed(options: argparse.Namespace) -> Rows:
    for name, network, images, radius in crown_cases(options):
        for size in 1, len(images):
            ratio = race(network, images.split(size), radius, options)
            yield f"{name}: Crown's speed over auto_LiRPA's, batches of {size}", ratio, "≥ 2"


def tightness(options: argparse.Namespace) -> Rows:
    for name, network, images, _ in crown_cases(options):
        peer, few = LirpaCrown(network, images[:1], "patches"), images[:4]
        radii = Crown(norm=math.inf).certify(network, few).radius.tolist()
        least = min(ours / peer.radius(image, 2 * ours) for ours, image in zip(radii, few.split(1), strict=True))
        yield f"{name}: Crown's radius over auto_LiRPA's, least of {len(few)}", least, "≥ 1, to the search's tolerance"


#: Each part, in the order in which they run, and the option that it needs. `memory` comes before auto_LiRPA is loaded.
PARTS = {
    "logits": (logits, "data"),
    "published": (published, "data"),
    "vnncomp": (vnncomp, "peer"),
    "cnn-a-adv": (cnn_a_adv, "peer"),
    "exact": (exact, "data"),
    "gap": (gap, "wong_kolter"),
    "l2-radius": (l2_radius, "wong_kolter"),
    "l2-accuracy": (l2_accuracy, "data"),
    "memory": (memory, "wong_kolter"),
    "speed": (speed, "wong_kolter"),
    "tightness": (tightness, "wong_kolter"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--peer", type=Path, help="for vnncomp and cnn-a-adv")
    parser.add_argument("--wong_kolter", type=Path, help="the .safetensors file of their small MNIST network")
    parser.add_argument("--root", type=Path, default=Path("data"), help="MNIST's folder")
    parser.add_argument(
        "--auto_lirpa", nargs="+", default=[], help="folders to import it from, for speed and tightness"
    )
    parser.add_argument("--domains", type=int, help="for exact, gap and l2-accuracy; by default BranchAndBound's own")
    parser.add_argument("--few_domains", type=int, default=32, help="for published")
    parser.add_argument("--rounds", type=int, default=3, help="for speed")
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits one thread on a busy machine")
    parser.add_argument("--networks", nargs="+", default=[""], help="only properties of networks with this in the name")
    parser.add_argument("--indices", nargs="+", type=int, help="only these properties")
    parser.add_argument("--thin", type=int, default=1, help="only every so many of a part's properties or images")
    options = parser.parse_args()
    parts = {name: part for name, part in PARTS.items() if name in options.parts}
    for name, (_, needed) in parts.items():
        if not getattr(options, needed):
            parser.error(f"{name} needs --{needed}")
    sys.path += options.auto_lirpa
    sys.stdout.reconfigure(line_buffering=True)
    table = []
    for part, _ in parts.values():
        for what, figure, target in part(options):
            table.append([what, f"{figure:.4g}" if isinstance(figure, float) else str(figure), target])
            print(*table[-1][:2], sep=": ")
    common.show(["what", "measured", "target"], table)


if __name__ == "__main__":
    main()
