"""Networks whose output holds its logits as `.logits`, as Hugging Face's do."""

from functools import partial
from typing import Any

from torch import fx, nn


def return_logits(network: nn.Module) -> None:
    """Make a network return `.logits` in place of an output that has them.

    Its class, layers and state dict stay as they are. A wrapper would rename its weights, and a hook stop its tracing.
    """
    last = _last(network)
    if not type(last).__module__.startswith(("torch.", "certgap.")) and "forward" not in vars(last):
        vars(last)["forward"] = partial(_logits, last)


def restore_output(network: nn.Module) -> None:
    """Undo `return_logits`."""
    own = vars(_last(network))
    if getattr(own.get("forward"), "func", None) is _logits:
        del own["forward"]


def _last(network: nn.Module) -> nn.Module:
    """The module whose output is the network's."""
    is_chain = isinstance(network, nn.Sequential) and type(network).forward is nn.Sequential.forward
    return _last(network[-1]) if is_chain and len(network) else network  # type: ignore[index, arg-type]


def _logits(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    output = type(module).forward(module, *args, **kwargs)  # looked up at each call, as a method is
    return output if isinstance(output, fx.Proxy) else getattr(output, "logits", output)
