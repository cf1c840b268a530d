"""Deciding given radii by the sequential test, beside the fixed test and Cohen's loop, all with Cohen's bound.

certgap is timed over one whole `Smoothing.certify` call, set-up included. Cohen's loop costs the same on every image,
so it is timed on a few, in turns with certgap, at its best batch size. On a CPU, times are the process's CPU time.
"""

import time
from collections.abc import Callable
from statistics import mean

import common
import numpy as np
from certification import SELECTION, plain_loop
from scipy.stats import binom
from torch import Tensor, nn

from certgap.certification import Job, Smoothing
from certgap.certification.smoothing import confidence
from certgap.evaluation.selection import Selection
from certgap.execution.hardware import keep_freed_memory
from certgap.execution.noise import derive_seed

ASKED = ([0.5], [0, 0.25, 0.5, 0.75, 1])
#: Unless `--whole` is given, the fixed test leaves an image once its other draws would change a verdict only by about
#: this chance.
CURTAIL = 1e-6


def seconds(work: Callable[..., object], *arguments: object) -> float:
    started, wall = time.process_time(), common.seconds_of(work, *arguments)
    return time.process_time() - started if common.device().type == "cpu" else wall


def reached(radius: np.ndarray, radii: list[float]) -> np.ndarray:
    """Which radii are certified, shaped (images, radii)."""
    return (radius[:, None] >= np.array(radii)) & (radius[:, None] > 0)


def fixed_test(certifier: Smoothing, network: nn.Module, images: Tensor, whole: bool) -> tuple[np.ndarray, ...]:
    """Its classes, its verdicts at the last of `ASKED`, and the draws that were made to learn them."""
    model, cap = certifier.bind(network, Job(images[:16], len(images))), certifier.samples

    def verdicts(votes: np.ndarray) -> np.ndarray:
        return reached(model.sigma * confidence.signed_radius(votes, 0, cap, certifier.alpha, "cohen"), ASKED[-1])

    votes, draws = np.zeros((2, len(images)), int)
    rows, drawn = np.arange(len(images)), 0
    with model.running():
        classes = model.voter.count_votes(images, SELECTION, derive_seed("select")).argmax(1).cpu().numpy()
        while len(rows) and drawn < cap:
            step = min(cap if whole else max(drawn // 4, 200), cap - drawn)
            counts = model.voter.count_votes(images[rows], step, derive_seed("count", drawn)).cpu().numpy()
            votes[rows] += counts[np.arange(len(rows)), classes[rows]]
            draws[rows] = drawn = drawn + step
            low = confidence.clopper_pearson_lower(votes[rows], drawn, CURTAIL)
            high = 1 - confidence.clopper_pearson_lower(drawn - votes[rows], drawn, CURTAIL)
            ends = binom.ppf(CURTAIL, cap - drawn, low), binom.isf(CURTAIL, cap - drawn, high)
            least, most = (verdicts(votes[rows] + end) for end in ends)
            rows = rows[(least != most).any(1)]
    return classes, verdicts(votes * cap / draws), draws


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--images", type=int, default=500)
    parser.add_argument("--samples", type=int, default=100_000)
    parser.add_argument("--alpha", type=float, default=0.001)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[64, 128, 256, 400, 1000])
    parser.add_argument("--whole", action="store_true", help="make every draw of the fixed test")
    options = parser.parse_args()
    keep_freed_memory()  # as certgap does, and so for Cohen's loop too
    network, data = common.load(options)
    selection = Selection.of(data.split("test"), options.images, None)
    images, labels = selection.read(selection.indices)
    images, labels, network = images.to(common.device()), labels.numpy(), network.to(common.device())
    certifier = Smoothing(options.samples, options.alpha, "cohen", options.sigma)

    loop = plain_loop(network, options.sigma, network.spec["classes"], images.shape[1:])
    trials = [{size: seconds(loop, images[0], 4000, size) for size in options.batch_sizes} for _ in range(2)]
    batch_size = min(trials[-1], key=trials[-1].__getitem__)  # the first warms up
    classes, verdicts, made = fixed_test(certifier, network, images, options.whole)
    fixed = dict(zip(ASKED[-1], (verdicts & (classes == labels)[:, None]).mean(0), strict=True))
    print(f"The fixed test made {made.sum():,} draws, and all of them on {(made == options.samples).sum()} images.")
    print("Its certified accuracy:", {at: round(100 * float(share), 2) for at, share in fixed.items()})

    theirs, runs = [], []
    for seed in range(options.seeds):
        theirs.append(seconds(loop, images[seed], options.samples, batch_size))
        for radii in ASKED:
            results = []
            took = seconds(lambda *given: results.append(certifier.certify(*given)), network, images, seed, radii)  # noqa: B023
            right = reached(results[0].radius.numpy(), radii) & (results[0].prediction.numpy() == labels)[:, None]
            changes = 100 * (right.mean(0) - [fixed[at] for at in radii])
            runs.append((radii, seed, float(results[0].draws.double().mean()), took, max(changes, key=abs)))
    print(f"Cohen's loop, at batch size {batch_size}, took {[round(value, 2) for value in theirs]} s an image.")
    common.show(
        ["radii", "seed", "mean draws", "× fewer", "seconds", "× faster", "largest change of accuracy, points"],
        [
            [radii, seed, draws, (options.samples + SELECTION) / draws, took, len(images) * mean(theirs) / took, change]
            for radii, seed, draws, took, change in sorted(runs)
        ],
    )


if __name__ == "__main__":
    main()
