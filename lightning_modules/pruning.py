"""Reading the weights of a network that is being pruned."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn
from torch.nn.utils.prune import BasePruningMethod


@contextmanager
def masks_applied(network: nn.Module) -> Iterator[None]:
    """Give each pruned layer its present masked weights, and take off the hooks that do so, which bounds refuse."""
    with ExitStack() as undo:
        for layer in network.modules():
            for key, hook in list(layer._forward_pre_hooks.items()):
                if isinstance(hook, BasePruningMethod):
                    hook(layer, ())
                    undo.callback(layer._forward_pre_hooks.__setitem__, key, layer._forward_pre_hooks.pop(key))
        yield
