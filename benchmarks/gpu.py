"""Run the CUDA tests and every GPU benchmark, and print one table. It needs the `dev` extra, and no network access.

A network that is not given is trained briefly, and the demo's digits stand in for images that are not given. Each
contender is timed in a new process, with its set-up and with PyTorch's default flags, while nothing else runs.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import attacks
import certification
import common
import screening
import timm  # noqa: F401 (imports are not timed)
import torch
import torch.utils.tensorboard
import training
from certification import SELECTION
from common import alone, seconds_of
from gpu_models import MODELS, prepare

from certgap.certification import Smoothing
from certgap.evaluation.selection import Selection
from certgap.lightning_modules import GaussianNoiseModule

#: What is measured, the peer's figure, ours, the ratio, and remarks.
Row = tuple[str, object, object, float | None, str]
PARTS = ("tests", "votes", "certification", "attack", "training")
#: The mean draws an image of the CAA authors' code at its faster setting.
AUTHORS_DRAWS = 66_000
#: (model, method, batch size, epochs, most batches an epoch)
TRAININGS = (
    ("lenet", "gaussian", 64, 3, 1000),
    ("lenet", "macer", 64, 1, 1000),
    ("resnet110", "gaussian", 256, 1, 1000),
    ("resnet110", "macer", 64, 1, 80),
)


def changed(job: argparse.Namespace, **settings: object) -> argparse.Namespace:
    return argparse.Namespace(**vars(job) | settings)


def vote_row(name: str, job: argparse.Namespace, scale: float) -> Row:
    samples = max(round(MODELS[name].votes * scale) // 100, 20)
    images = min(round(100 * min(100 * scale, 1)), len(common.load(job)[1].split("test")))
    precision = "screened" if common.device().type == "cuda" else "float32"  # a CPU may take minutes over bf16
    changes, right = screening.changed_votes(changed(job, images=images, samples=samples, precisions=[precision]))
    found = changes[precision]
    remarks = (
        f"{found.close_calls or 0:.1%} close calls, {found.failed_audits} failed audits, {right:.0%} for the label"
    )
    remarks += f", largest margin {max(found.margins):.1e}" if found.margins else ""
    return f"{MODELS[name].title}: changed votes of {images * samples:,}", None, len(found.margins), None, remarks


def prepare_and_check(name: str, options: argparse.Namespace, root: Path) -> tuple[argparse.Namespace, list[Row]]:
    common.quieten_lightning()
    job = prepare(name, options, root / name)
    return job, [vote_row(name, job, options.scale)] if "votes" in options.parts and MODELS[name].votes else []


def warm_peers(job: argparse.Namespace, sizes: tuple[int, ...]) -> tuple[dict[str, tuple[float, int]], int]:
    """Each peer's best rate and the batch size that gives it; and the number of test images."""
    best = {}
    for peer in certification.PEERS:
        certify, images = certification.ready_peer(changed(job, images=1), peer)
        # The toolbox makes its noise with NumPy, and so takes far longer over a trial.
        for size in sizes if peer == "plain loop" else sizes[:2]:
            draws = size if peer == "toolbox" else max(4 * size, 2 * sizes[-1]) // size * size
            seconds = min(seconds_of(certify, images[0], count, size) / (count + SELECTION) for count in (size, draws))
            best[peer] = max(best.get(peer, (0.0, 0)), (1 / seconds, size))
    return best, len(common.load(job)[1].split("test"))


def bare_seconds(job: argparse.Namespace) -> float:
    """`Smoothing.certify`, which like the peers writes no run folder or report."""
    network, data = common.load(job)
    selection = Selection.of(data.split("test"), job.images, None)
    arguments = network.to(common.device()), selection.read(selection.indices)[0].to(common.device())
    return seconds_of(Smoothing(job.samples, sigma=job.sigma).certify, *arguments)


def certification_rows(name: str, job: argparse.Namespace, options: argparse.Namespace) -> Iterator[Row]:
    model = MODELS[name]
    rates, available = alone(
        warm_peers, job, tuple(max(round(s * min(10 * options.scale, 1)), 2) for s in model.batch_sizes)
    )
    peer = max(rates, key=rates.__getitem__)
    (rate, size), (peak, share) = rates[peer], alone(certification.peak_share, job)
    for length, samples in ((60 * options.scale, model.samples), (2 * min(10 * options.scale, 1), 10_000)):
        images = min(max(round(length * rate / samples), 1), available)
        samples = samples if 0.5 < images * samples / (length * rate) < 2 else max(round(length * rate / images), 20)
        job = changed(job, images=images, samples=samples, peer_seconds=options.peer_seconds)
        draws, title = images * (samples + SELECTION), f"{model.title}: {images:,} × {samples:,} draws, seconds"
        theirs = draws / alone(certification.peer_rate, job, peer, size)[1]
        how, ours = alone(certification.our_rate, job, "auto")
        if length > 2:
            how += f"; {ours * share:.0%} of the {peak} Warm draws a second: "
            how += ", ".join(f"{name} {rate:,.0f} at batch {size}" for name, (rate, size) in rates.items())
        yield title, theirs, draws / ours, theirs * ours / draws, how
    ours = alone(bare_seconds, job)
    yield "    the same by Smoothing.certify", theirs, ours, theirs / ours, ""


def attack_row(job: argparse.Namespace, images: int) -> Row:
    network, data = common.load(job)
    images = min(images, len(data.split("test")))
    result = common.through_callback(GaussianNoiseModule(network, job.sigma), data, images=images)
    attempts = [record.attacks["caa_plus"] for record in result.records if record.correct]
    theirs = len(attempts) * AUTHORS_DRAWS * attacks.plain_seconds_a_draw(network, data.split("test")[0][0], job.sigma)
    ours, confirmed = sum(a.seconds for a in attempts), sum(a.status == "confirmed" for a in attempts)
    return (
        f"LeNet-5: CAAPlus on {len(attempts):,} images, seconds",
        theirs,
        ours,
        theirs / ours,
        f"{confirmed} confirmed",
    )


def timed_training(train: Callable[..., torch.nn.Module], method: str, job: argparse.Namespace) -> tuple[float, float]:
    """Seconds, and the accuracy under noise."""
    torch.zeros(1, device=common.device())
    started = time.perf_counter()
    network = train(method, job, 0)
    seconds, test = time.perf_counter() - started, common.StoredImages(job.root).split("test")
    images = (test.pixels[:: len(test) // 1000 + 1] / 255).to(common.device())
    with torch.no_grad():
        votes = network.to(images)(images + training.SIGMA * torch.randn_like(images)).argmax(1).cpu()
    return seconds, float((votes == test.labels[:: len(test) // 1000 + 1]).float().mean())


def training_rows(jobs: dict[str, argparse.Namespace], scale: float) -> Iterator[Row]:
    for name, method, size, epochs, batches in TRAININGS:
        job = changed(jobs[name], network=MODELS[name].network, epochs=epochs)
        job = changed(job, batch_size=max(round(size * min(10 * scale, 1)), 2), batches=max(round(batches * scale), 2))
        (theirs, their_share), (ours, our_share) = (
            alone(timed_training, f, method, job) for f in (training.theirs, training.ours)
        )
        length = f"{epochs} epoch{'s' * (epochs > 1)}" if batches == 1000 else f"{batches} steps"
        title = f"{MODELS[name].title}: {method}, {length} in batches of {size}, seconds"
        yield title, theirs, ours, theirs / ours, f"accuracy {their_share:.1%} and {our_share:.1%}"


def measure(options: argparse.Namespace, root: Path) -> Iterator[Row]:
    names = [name for name, model in MODELS.items() if model.steps or getattr(options, name)]
    # What is not timed runs side by side.
    command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "-n", "4", "--dist", "worksteal", "--tb", "short"]
    command += ["-p", "no:cacheprovider", "tests/devices", "tests/callbacks", "tests/runs"]
    with (root / "tests.txt").open("w") as log, ProcessPoolExecutor(len(MODELS), get_context("fork")) as pool:
        tests = "tests" in options.parts and subprocess.Popen(command, cwd=Path(__file__).parents[1], stdout=log)
        prepared = {name: pool.submit(prepare_and_check, name, options, root) for name in names}
        if tests:
            tests.wait()
            print(output := (root / "tests.txt").read_text().strip(), file=sys.stderr)
            yield "CUDA tests", None, "failed" if tests.returncode else "passed", None, output.splitlines()[-1]
    jobs = {name: future.result()[0] for name, future in prepared.items()}
    yield from (row for future in prepared.values() for row in future.result()[1])
    for name in names:
        if "certification" in options.parts and MODELS[name].samples:
            yield from certification_rows(name, jobs[name], options)
    for images in (1000, 100) if "attack" in options.parts else ():
        yield alone(attack_row, jobs["lenet5"], max(round(images * options.scale), 2))
    if "training" in options.parts:
        yield from training_rows(jobs, options.scale)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path, help="torchvision's root")
    parser.add_argument("--cifar10", type=Path, help="torchvision's root, or class folders under train and test")
    parser.add_argument("--imagenet", type=Path, help="the folder that holds val; for --pretrained")
    for name, model in MODELS.items():
        parser.add_argument(f"--{name}", type=Path, help=f"a .ckpt from `certgap fit`, or weights for {model.network}")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--peer_seconds", type=float, default=3, help="a peer starts no image after this")
    parser.add_argument("--scale", type=float, default=1, help="of every job; 0.001 is a rehearsal for a CPU")
    options = parser.parse_args()
    if bool(options.imagenet) != bool(options.pretrained):
        parser.error("give --imagenet and --pretrained together: no brief training learns ImageNet")
    if options.scale >= 1 and alone(common.device).type != "cuda":
        parser.error("there is no CUDA device; rehearse with --scale 0.001")
    common.quieten_lightning()
    rows, started, failed = [], time.perf_counter(), False
    with tempfile.TemporaryDirectory() as root:
        try:
            for row in measure(options, Path(root)):
                rows.append(row)
                print(f"[{time.perf_counter() - started:3.0f} s]", *row, file=sys.stderr)
        except Exception:  # what was measured is still shown
            failed = True
            traceback.print_exc()
    cells = [[f"{cell:.3g}" if isinstance(cell, float) else cell for cell in row] for row in rows]
    common.show(["", "peer", "certgap", "ratio", ""], cells)
    print(f"In {time.perf_counter() - started:.0f} s.")
    sys.exit(failed or any(row[2] == "failed" for row in rows))


if __name__ == "__main__":
    main()
