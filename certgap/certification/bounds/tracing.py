"""From a network to its graph, and the check that the two agree."""

import torch
from torch import Tensor, nn

from certgap.certification.bounds.graph import Graph
from certgap.certification.bounds.recording import Recording, record
from certgap.certification.bounds.rules import Statistics, Translator
from certgap.certification.bounds.values import NoRuleError, Uploads
from certgap.errors import InputError
from certgap.execution.modes import frozen_copy, true_float32
from certgap.execution.profiling import check_finite


def trace(network: nn.Module, image: Tensor, relus: bool = True) -> Graph:
    """The graph of a network in eval mode, on images like this batch of one. It shares the network's weights.

    With `relus`, sorts and absolute values are written in ReLUs, so that no operation is `Nonexpansive`.

    Raises:
        InputError: The logits depend on an operation without a rule. The message names it and its line.
    """
    return translate(record(network, image), image, {}, relus, {})


def translate(recording: Recording, image: Tensor, uploads: Uploads, relus: bool, statistics: Statistics) -> Graph:
    """The graph of a recording on this image. With the same `uploads` again, a GPU need not wait for the host."""
    needed, calls, differentiable = {recording.logits.call}, recording.calls, torch.is_grad_enabled()
    for call in reversed(calls):
        needed.update(view.call for view in (call.views if call in needed else ()))
    translator = Translator(calls[0], image, uploads, relus, statistics)
    try:
        with torch.inference_mode(False), torch.set_grad_enabled(differentiable):  # so that training can use uploads
            for call in filter(needed.__contains__, calls[1:]):
                translator.translate(call)
            logits = translator.value(recording.logits)
    except NoRuleError as error:
        raise (error.call or call).place.refusal(error.what, recording.network) from None
    return translator.builder.graph(translator.builder.reshape(logits.node, [logits.shape.numel()]))


@torch.no_grad()
def check(graph: Graph, network: nn.Module, sample: Tensor) -> None:
    """Refuse a graph that does not give the network's own logits, on the sample and on noise.

    A network in float64 stands for one in float32, whose logits the graph must give too.
    """
    noise = torch.rand(4, *sample.shape[1:], generator=torch.Generator().manual_seed(0))
    images = torch.cat([sample, noise.to(sample)])
    with true_float32(images.device):
        found = graph.values(images)[-1]
        if not _agree(found, network(images.clone())):
            raise InputError(
                "bounds cannot pass through this network: the operations that it applies to one image do not give its "
                "logits for others. Does it depend on the batch, or keep a state between calls?"
            )
        if images.dtype == torch.float64:
            trace(rough := frozen_copy(network), images[:1].float(), relus=False)  # autocast, for one, spares float64
            if not _agree(found, rough(images.float())):
                raise InputError("bounds work in float64, where this network gives other logits than in float32")


def _agree(found: Tensor, expected: Tensor) -> bool:
    """Equal far above the rounding of `expected`'s type. Constants of the network's may be float32 in any case."""
    check_finite(expected.isfinite().all())
    tolerance = max(4 * torch.finfo(expected.dtype).eps ** 0.5, 1e-6) * (expected.abs().max() + 1e-2)
    return found.shape == expected.shape and bool((found - expected).abs().max() <= tolerance)
