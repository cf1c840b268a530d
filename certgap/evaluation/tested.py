"""What a run tested, in a reader's words. It is no part of the run's identity."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tested:
    """Whatever is not known is None.

    Attributes:
        dataset: The class of the data module, or else of the data set.
        split: `test`, `val` or `train`, or what the data set calls it.
        split_sha256: Tells it from other data sets, whichever of its images are tested.
        network: A `Network`'s name, or else the network's class with the names of the `Network`s in it.
        method: The class of the module.
        hyperparameters: The module's plain settings, but for its σ, ε and norm.
        epsilon: The module's own radius, which the tables then show.
        training_seed: The seed with which the training started.
        checkpoint: The file that the weights came from.
        command: The `certgap` command line, without secrets.
    """

    __test__ = False  # or pytest would collect it by its name

    dataset: str | None = None
    split: str | None = None
    network: str | None = None
    method: str | None = None
    epsilon: float | None = None
    training_seed: int | None = None
    checkpoint: str | None = None
    command: str | None = None
    split_sha256: str | None = None
    hyperparameters: dict[str, float | str] | None = None
