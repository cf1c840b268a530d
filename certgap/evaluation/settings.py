"""What to evaluate, checked before any work."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from certgap.attacks import Attack, CAAPlus
from certgap.certification import Certifier
from certgap.errors import MAX_DRAWS, InputError, check_count
from certgap.evaluation.radii import parse_radii
from certgap.evaluation.selection import check_selection
from certgap.evaluation.tested import Tested
from certgap.geometry import Norm
from certgap.runs.folder import example_path, local_path


def with_norm(certifier: Certifier, norm: Norm | float = 2.0) -> Certifier:
    """The certifier, in this norm unless it was given its own."""
    return replace(certifier, norm=norm) if certifier.norm is None else certifier


@dataclass(frozen=True)
class Settings:
    """`CertifyAttackCallback` describes each setting."""

    images: int | None = 100
    indices: Sequence[int] | None = None
    attacks: Mapping[str, Attack] | None = None
    judge_samples: int = 10_000
    output_dir: str | Path | None = None
    seed: int = 0
    radii: Sequence[float | str] | None = None
    #: To be recorded. The callback fills it in.
    tested: Tested = field(default_factory=Tested)

    def __post_init__(self) -> None:
        check_selection(self.images, self.indices)
        check_count("judge_samples", self.judge_samples, MAX_DRAWS)
        check_count("seed", self.seed, (1 << 64) - 1, least=0)
        if self.radii is not None:
            object.__setattr__(self, "radii", parse_radii(self.radii))
        if self.output_dir is not None:
            local_path("output_dir", self.output_dir)
        if not isinstance(self.attacks, Mapping | None):
            raise InputError('attacks must map names to attacks, as in {"caa": CAA()}')
        for name, attack in (self.attacks or {}).items():
            if not isinstance(attack, Attack):
                raise InputError(f"attack {name!r} must be an instance of certgap.attacks.Attack, not {attack!r}")
            if not isinstance(name, str) or not name.strip() or len(example_path(name, 0)) > 250:
                raise InputError(f"an attack's name must be a short text, not {name!r}")

    @property
    def asked(self) -> tuple[float, ...]:
        """The `radii` as rising floats, if there are any."""
        return tuple(map(float, self.radii or ()))

    def attacks_for(self, certifier: Certifier) -> dict[str, Attack]:
        """The attacks to run against a certifier, once they are known to suit it."""
        guarantee = with_norm(certifier).guarantee
        attacks: dict[str, Attack] = {"caa_plus": CAAPlus()} if self.attacks is None else dict(self.attacks)
        for attack in attacks.values():
            attack.check_norm(guarantee.norm)
        if not guarantee.noisy and any(attack.sigma for attack in attacks.values()):
            raise InputError(f"an attack has its own sigma, but {type(certifier).__name__} uses no noise")
        if (finder := certifier.finder) and finder.casefold() in map(str.casefold, attacks):
            raise InputError(f"the certifier's own counterexamples are named {finder!r}: give the attack another name")
        if attacks or finder:
            certifier.check_judge(self.judge_samples)
        return attacks
