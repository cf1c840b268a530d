"""Each level of access, a transfer attack and HopSkipJump, on one network. The same command again resumes it."""

from pathlib import Path

import numpy as np
from common import load, parser, show
from hop_skip_jump import PEERS, HopSkipJump

from certgap.attacks import Attack, CAAPlus, QueryAttack, Transfer
from certgap.certification import IntervalBounds, Smoothing
from certgap.evaluation import measures
from certgap.evaluation.run import Settings, evaluate
from certgap.networks import Network
from certgap.reporting import access, load_run
from certgap.reporting.uncertainty import median_interval

LEVELS = ("label", "radius", "votes")


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--bounds", action="store_true", help="interval bounds in L2, in place of smoothing")
    options.add_argument("--images", type=int, default=40)
    options.add_argument("--queries", type=int, default=1000)
    options.add_argument("--draws", type=int, default=100)
    options.add_argument("--surrogate", nargs=2, metavar=("NAME", "WEIGHTS"), help="trained under noise of --sigma")
    options.add_argument("--peers", nargs="*", choices=PEERS, default=[], help="they get five times the queries")
    options.add_argument("--output_dir", type=Path, default=Path("runs/queries"))
    given = options.parse_args()
    if given.bounds and given.peers:
        options.error("the peers attack a smoothed network")
    network, data = load(given)

    attacks: dict[str, Attack] = {
        name: QueryAttack(access=name, queries=given.queries, draws=given.draws) for name in LEVELS
    }
    attacks["full"] = CAAPlus()
    if given.surrogate:
        surrogate = Network(given.surrogate[0], weights=given.surrogate[1])
        attacks["transfer"] = Transfer(CAAPlus(), surrogate, draws=given.draws)
        attacks["transfer_smoothed"] = Transfer(CAAPlus(sigma=given.sigma), surrogate, draws=given.draws)
    certifier = IntervalBounds(2) if given.bounds else Smoothing(sigma=given.sigma)

    def run(attacks: dict[str, Attack], folder: str) -> Path:
        settings = Settings(given.images, attacks=attacks, output_dir=given.output_dir / folder)
        return evaluate(network, data.load(train=False), certifier, settings).path

    ours = load_run(run(attacks, "levels"))
    table = access.access_table(ours)
    show(table.header, [[cell.replace("\n", " ") for cell in row] for row in table.rows])
    print(*access.verdicts(ours), sep="\n")

    distances, rows = dict(ours.columns.distances), []
    for library in given.peers:  # in their own folder, since the report would take them for attacks with full access
        peer = {library: HopSkipJump(network, library, 5 * given.queries, given.draws)}
        distances |= load_run(run(peer, library)).columns.distances
    for name, values in distances.items():
        found, ratios = values[ours.columns.correct], measures.paired_ratios(values, distances["label"])
        interval = np.round(median_interval(ratios) or [], 3)
        rows.append([name, np.isfinite(found).sum(), measures.r50_of_all(found), measures.median(ratios), interval])
    show(["last example", "confirmed", "r50 of all", "over label", "95% interval"], rows)


if __name__ == "__main__":
    main()
