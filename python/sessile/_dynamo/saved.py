"""The tensors that a forward graph saves for its backward graph: their layout and release."""

import itertools
import operator

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from sessile._dynamo.layout import traced_bytes
from sessile._dynamo.translation import SUPPORTED, example_of, is_view, name_of, root_of

MOST_PARTS = 8
LEAST_RELEASED_BYTES = 8 << 20


def _is_translated(node: Node) -> bool:
    if node.op != "call_function" or not hasattr(node.target, "_schema"):
        return True
    name = name_of(node.target)
    return name in SUPPORTED or name.startswith(("bernoulli", "copy_", "empty", "sym_"))


def save_channels_last(forward: GraphModule, backward: GraphModule, visible: int) -> None:
    """Convolutions work in that layout. Only the first `visible` outputs are the caller's."""
    nodes = [*forward.graph.nodes, *backward.graph.nodes]
    convolves = forward.graph.find_nodes(
        op="call_function", target=torch.ops.aten.convolution.default
    )
    # PyTorch's own views hold only for the strides that they were traced with.
    if not convolves or not all(map(_is_translated, nodes)):
        return
    outputs = forward.graph.output_node().args[0]
    received = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    shown = {
        root_of(each)
        for position, each in enumerate(outputs)
        if isinstance(each, Node) and (position < visible or is_view(each))
    }
    shown |= {root_of(each) for each in backward.graph.output_node().all_input_nodes}
    for node in outputs[visible:]:
        example = example_of(node)
        if (
            node.op == "call_function"
            and isinstance(example, torch.Tensor)
            and example.dim() == 4
            and shown.isdisjoint([node, received.get(node.name)])
            and not any(
                "as_strided" in name_of(user.target) or "bernoulli" in name_of(user.target)
                for user in [node, *node.users]
            )
        ):
            with example.fake_mode:
                node.meta["val"] = torch.empty_permuted(
                    example.shape, (0, 2, 3, 1), dtype=example.dtype, device=example.device
                )


def _bytes_of(node: Node) -> int:
    return sum(
        traced_bytes(each)
        for each in tree_leaves(example_of(node))
        if isinstance(each, torch.Tensor)
    )


def find_cuts(backward: GraphModule) -> set[Node]:
    """The nodes that start a new part, so that what only earlier parts read can go. Each lies where
    the least is handed on."""
    nodes = list(backward.graph.nodes)
    last_read = {
        root_of(each): place for place, node in enumerate(nodes) for each in node.all_input_nodes
    }
    released, crossing = [0] * len(nodes), [0] * (len(nodes) + 1)
    for place, node in enumerate(nodes):
        end = last_read.get(node, place)
        if node.op == "placeholder" and not node.name.startswith("primals"):
            released[end] += _bytes_of(node)
        elif node.op == "call_function" and end < len(nodes) - 1:
            crossing[place + 1] += _bytes_of(node)
            crossing[end + 1] -= _bytes_of(node)
    total = sum(released)
    share = max(total // MOST_PARTS, LEAST_RELEASED_BYTES)
    costs = list(itertools.accumulate(crossing))
    # Windows of a share each, centred on the multiples of a share.
    parts = [(2 * so_far + share) // (2 * share) for so_far in itertools.accumulate(released)]
    cuts = set()
    for part, window in itertools.groupby(range(len(nodes)), parts.__getitem__):
        places = [place for place in window if nodes[place].target is not operator.getitem]
        if places and 0 < part < total // share:
            cuts.add(nodes[min(places, key=costs.__getitem__)])
    return cuts
