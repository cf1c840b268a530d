"""`certgap fit`, `validate` and `test`, through LightningCLI."""

import inspect
import logging
import re
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NoReturn

import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar, TQDMProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from certgap.callbacks import CertifyAttackCallback
from certgap.cli import values
from certgap.cli.arguments import Arguments, prepare
from certgap.cli.outcome import Outcome
from certgap.cli.saving import LOGS, LastCheckpoint, SaveConfig, is_remote, version_of
from certgap.datamodules.base import ImageDataModule  # with its package, so that short class names resolve
from certgap.errors import InputError, one_line
from certgap.evaluation.run import Settings
from certgap.evaluation.tested import Tested
from certgap.execution.hardware import has_bf16
from certgap.lightning_modules import CertifiedModule, DenoiserModule
from certgap.networks import Denoised, Denoiser
from certgap.networks.denoised import classifier_of
from certgap.networks.weights import Preset, load_weights
from certgap.runs.redaction import command_line
from certgap.runs.signals import TERMINATED


def run(arguments: list[str]) -> None:
    """Run a command line that starts with `fit`, `validate` or `test`."""
    quieten_lightning()
    try:
        _CLI(prepare(arguments), command_line(["certgap", *arguments]))
    except SIGTERMException:  # whose status is 0, after which a script would go on with a half-trained model
        print("Stopped. To resume a training, give its last checkpoint as --ckpt_path.", file=sys.stderr)
        sys.exit(TERMINATED)
    except MisconfigurationException as error:
        raise InputError(one_line(error)) from error
    except (ValueError, TypeError) as error:  # jsonargparse wraps what a constructor raises
        cause: BaseException | None = error
        while cause and not isinstance(cause, InputError):
            cause = cause.__cause__
        raise cause or error from None


def quieten_lightning() -> None:
    """Drop Lightning's banners, and advice that does not apply here."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
    for advice in (
        "does not have many workers",
        "args parameter is intended",
        "LeafSpec",
        "smaller than the logging",
        "callbacks used to create the checkpoint",
        "The dirpath has changed",
        "Using `DistributedSampler`.*trainer.test",  # the callback shares out the images itself
    ):
        warnings.filterwarnings("ignore", f".*{advice}")


class _Parser(LightningArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["parser_mode"] = values.MODE
        super().__init__(*args, **kwargs)

    def add_argument(self, *args: Any, **kwargs: Any) -> Any:
        if "type" in kwargs:
            kwargs["type"] = values.lenient(kwargs["type"])
        elif hint := getattr(kwargs.get("action"), "_typehint", None):  # as a signature's compound types arrive
            kwargs["action"]._typehint = values.lenient(hint)
        return super().add_argument(*args, **kwargs)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        # For an optional setting, jsonargparse also lists why the value is not None, and repeats the value.
        noise = r"Does not validate against .*|Subtypes: .*|Errors:|- Expected a <class 'NoneType'>|Given value.*"
        message = re.sub(noise, "", message).replace('Parser key "config":', "").replace("Parser key", "in")
        hint = "; `python -m certgap` also looks in the current folder" if "No module named" in message else ""
        raise InputError(message.rstrip() + hint)


class _CLI(LightningCLI):
    def __init__(self, arguments: Arguments, command: str) -> None:
        self.arguments, self.command = arguments, command
        super().__init__(
            CertifiedModule,
            subclass_mode_model=True,
            args=arguments.line,
            parser_class=_Parser,
            seed_everything_default=0,
            trainer_defaults={"default_root_dir": "runs", "enable_model_summary": False},
            save_config_callback=SaveConfig,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """Only the command in hand, since each parser takes time to build."""
        command = self.arguments.line[0]
        return {command: LightningCLI.subcommands()[command] | {"weights_only", "verbose"}}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(CertifyAttackCallback, "evaluation")
        parser.add_argument(
            "--weights", type=str | None, help="A state dict or checkpoint for a network class of your own."
        )

    def _parse_ckpt_path(self) -> None:
        """LightningCLI would let the checkpoint override the command line. `prepare` has done the opposite."""

    def before_instantiate_classes(self) -> None:
        self.config = values.plain(self.config)
        if is_remote(root := self._get(self.config, "trainer.default_root_dir")):
            raise InputError(f"default_root_dir {root} is a URL: give a local folder, and copy it afterwards")
        data, trained_on = self._get(self.config, "data"), self.arguments.trained_on
        if not data or not trained_on or not issubclass(kind := resolve_name(data.class_path), ImageDataModule):
            return
        settings, parameters = data.get("init_args", {}), inspect.signature(kind).parameters

        def is_open(name: str) -> bool:
            if name not in parameters or name not in settings:
                return False
            given = name in self.arguments.data_given or settings[name] != parameters[name].default
            return settings[name] is None or not given

        supplied = trained_on.data_settings(None if is_open("size") else settings.get("size"))
        if names := [name for name in supplied if is_open(name) and settings[name] != supplied[name]]:
            rank_zero_only(print)(f"Using the checkpoint's {', '.join(f'`{name}`' for name in names)} for the data.")
        for name in names:
            settings[name] = supplied[name]

    def _resumed(self) -> Path | None:
        """The checkpoint, unless the method or one of its settings has changed, which makes this a new training."""
        same = all(self.arguments.trained_with.get(name, now) == now for name, now in self.model.hparams.items())
        return self.arguments.checkpoint if same and self.arguments.module == type(self.model).__name__ else None

    def _tested(self) -> Tested:
        """What only the command line knows."""
        network = "model.init_args.network.init_args"
        keys = ("weights", f"{network}.weights", f"{network}.classifier.init_args.weights")
        weights = next(filter(None, (self._get(self.config, key) for key in keys)), None)
        return Tested(checkpoint=str(weights) if isinstance(weights, str | Path) else None, command=self.command)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        settings = {**self._get(self.config_init, "trainer"), **kwargs}
        given = settings["callbacks"] or []
        given = given if isinstance(given, list) else [given]
        extra: list[Callback] = []
        evaluation = self._get(self.config_init, "evaluation")
        if self.subcommand == "test" and not any(isinstance(callback, CertifyAttackCallback) for callback in given):
            extra.append(evaluation)
        elif self.subcommand == "test" and (evaluation.certifier or evaluation.settings != Settings()):
            raise InputError(
                "set up the evaluation either under `evaluation` or among the trainer's callbacks, not both"
            )
        for callback in (*given, *extra):
            if isinstance(callback, CertifyAttackCallback):
                callback.settings = replace(callback.settings, tested=self._tested())
        on_gpu = torch.cuda.is_available() and settings["accelerator"] != "cpu"
        wants_bar = settings["enable_progress_bar"] is not False and not settings["barebones"]
        if wants_bar and not any(isinstance(callback, ProgressBar) for callback in given):
            # Redrawing slows small steps; Rich's bar, the default, more so.
            extra.append(TQDMProgressBar(refresh_rate=25 if on_gpu else 5))
        if self.subcommand != "fit":
            settings["enable_checkpointing"] = any(isinstance(callback, ModelCheckpoint) for callback in given)
        else:
            if settings["max_epochs"] is None and settings["max_steps"] == -1:
                settings["max_epochs"] = 10
            extra.append(Outcome())
            if settings["enable_checkpointing"] is not False and not settings["fast_dev_run"]:
                extra.append(LastCheckpoint(resumed := self._resumed()))
                root = Path(settings["default_root_dir"] or ".").expanduser()
                if resumed and settings["logger"] in (None, True) and (version := version_of(resumed, root / LOGS)):
                    settings["logger"] = TensorBoardLogger(root, LOGS, version)
            if settings["precision"] is None and has_bf16(torch.device("cuda" if on_gpu else "cpu")):
                settings["precision"] = "bf16-mixed"
        try:
            return self._instantiate_trainer(settings, extra)
        except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"in the trainer's settings: {one_line(error)}") from error

    def after_instantiate_classes(self) -> None:
        if self.datamodule is None:
            raise InputError("no data: give --data (such as MNISTDataModule) and --data.root, or a --config")
        self._load_weights()
        for name in ("sigma", "epsilon", "norm"):
            trained, now = self.arguments.trained_with.get(name), self.model.hparams.get(name)
            if None not in (trained, now) and trained != now:
                if getattr(self._get(self.config_init, "evaluation").certifier, name, None) not in (None, now):
                    raise InputError(f"the model's {name} is given as {now}, but the certifier has another: give one")
                rank_zero_only(print)(f"Using {name} = {now} as given; the checkpoint was trained with {trained}.")

    def _load_weights(self) -> None:
        """Load `--weights` into a classifier of the user's, and refuse to go on with parts that nothing has trained."""
        network, checkpoint = self.model.network, self.arguments.checkpoint
        classifier = classifier_of(network)
        loaded, spec = getattr(classifier, "loaded", False), getattr(classifier, "spec", {})
        if weights := self._get(self.config_init, "weights"):
            if spec:
                raise InputError("a Network takes its file as --model.network.weights, not --weights")
            load_weights(classifier, weights, Preset())
            loaded = True
        if checkpoint:
            if loaded:  # as when the config of a fine-tuning is given again
                rank_zero_only(print)(f"Using the weights of {checkpoint}, in place of the network's own.")
            return
        other = "its `weights` or `pretrained`" if spec else "a state dict as --weights"
        if self.subcommand == "fit":
            if isinstance(self.model, DenoiserModule) and not loaded:
                raise InputError(f"the classifier is untrained, and stays frozen: give {other}")
        elif isinstance(network, Denoised) and isinstance(network.denoiser, Denoiser):
            raise InputError("the denoiser is untrained: give the --ckpt_path that `certgap fit` printed")
        elif not loaded:
            raise InputError(f"the network is untrained: give --ckpt_path, or {other}")

    def fit(self, **kwargs: Any) -> None:
        self.trainer.fit(**kwargs, weights_only=True)

    def validate(self, **kwargs: Any) -> None:
        self.trainer.validate(**kwargs, weights_only=True)

    def test(self, **kwargs: Any) -> None:
        self.trainer.test(**kwargs, weights_only=True, verbose=False)
