"""The paper's experiment at the scale of a small machine. The same command again resumes it."""

import argparse
import subprocess
import sys
from pathlib import Path

import yaml

from certgap.cli.arguments import read_config

#: Run name: (the model's config, images, draws a step, settings that shorten its training).
RUNS = {
    "lenet5-0.5": ("mnist-lenet5-0.5", 40, 1500, []),
    "lenet5-1.0": ("mnist-lenet5-1.0", 40, 1500, []),
    "ibp": ("mnist-ibp-l2", 200, 1500, []),
    "macer": ("mnist-macer-0.5", 20, 64, []),
    "resnet18-mnist": ("paper-mnist-resnet18-0.5", 20, 64, ["--trainer.max_epochs=2"]),
    "resnet18-cifar10": ("folder-resnet18-0.25", 20, 64, []),
    "misjudged-sigma": ("mnist-lenet5-0.5", 40, 1500, []),
}


def certgap(*arguments: object) -> None:
    if status := subprocess.call([sys.executable, "-m", "certgap", *map(str, arguments)]):
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, default=Path("data"), help="for MNIST, and for CIFAR-10")
    parser.add_argument("--cifar10_folders", type=Path, help="a copy of CIFAR-10 as class folders, to use instead")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/paper"))
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    options = parser.parse_args()

    for name in options.only:
        config, images, draws, shorter = RUNS[name]
        data = [f"--data.root={options.root}"]
        if name == "resnet18-cifar10":
            folders = options.cifar10_folders
            data = [f"--data.root={folders}"] if folders else ["--data=CIFAR10DataModule", *data]
        home = options.output_dir / "models" / config
        checkpoints = sorted(home.rglob("last.ckpt"), key=lambda path: path.stat().st_mtime)
        if not (home / "trained").exists():
            resume = [f"--ckpt_path={path}" for path in checkpoints[-1:]]
            certgap("fit", f"--config={config}", *data, *shorter, *resume, f"--trainer.default_root_dir={home}")
            (home / "trained").touch()
        checkpoint = max(home.rglob("last.ckpt"), key=lambda path: path.stat().st_mtime)

        attacks = read_config(name if name == "misjudged-sigma" else "all-attacks")["evaluation"]["attacks"]
        for attack in attacks.values():
            if attack["class_path"] not in ("CAAPlus", "DDN"):  # these two keep their own few draws
                attack.setdefault("init_args", {})["draws"] = draws
        certgap(
            "test",
            f"--config={config}",
            *data,
            f"--ckpt_path={checkpoint}",
            f"--trainer.default_root_dir={home}",
            "--evaluation.certifier=null",
            f"--evaluation.images={images}",
            f"--evaluation.attacks={yaml.safe_dump(attacks, sort_keys=False, default_flow_style=True)}",
            f"--evaluation.output_dir={options.output_dir / name}",
        )
    runs = [options.output_dir / name for name in options.only]
    certgap(
        "report", *runs, f"--output={options.output_dir / 'report.html'}", f"--export={options.output_dir / 'export'}"
    )


if __name__ == "__main__":
    main()
