"""Find the positions of a sequence that are only padding, whose values no application reads."""

from __future__ import annotations

import numpy as np
from onnx import NodeProto

from onnx_seam.compare.thresholds import MASKED_PROBABILITY
from onnx_seam.data.caches import CACHE_NAME
from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import SHAPE_OPS
from onnx_seam.graph.tensors import Array, Fetch
from onnx_seam.util.errors import LoadError, RunError

# In a mask that these take, as [batch, length], 1 is a token.
_FUSED_ATTENTION = ("Attention", "MultiHeadAttention", "GroupQueryAttention", "QAttention")


def find_tokens(source: Graph, fetch: Fetch) -> Array | None:
    """Return where a padded batch has tokens, as [batch, length]; or None if nothing is padded.

    An input of zeros and ones is a mask only if the source's attention really ignores those positions.
    """
    for name in (name for name, spec in source.inputs.items() if len(spec.shape or ()) == 2):
        try:
            mask = fetch(name)
            if not (isinstance(mask, np.ndarray) and mask.dtype.kind in "biuf" and mask.ndim == 2):
                continue
            if set(np.unique(mask).tolist()) != {0, 1} or (node := _first_attention(source, name)) is None:
                continue
            if node.op_type != "Softmax" and "mask" in name.lower():
                return np.asarray(mask == 1)
            weights = fetch(node.output[0])
        except (LoadError, RunError):
            continue
        if weights.shape[-1:] == mask.shape[1:] and weights.size and not len(weights) % len(mask):
            attended = weights.reshape(len(mask), -1, mask.shape[1]).max(1) > MASKED_PROBABILITY
            # The first token may draw all the attention, so a token need not get any.
            for tokens in (mask == 1, mask == 0):
                if not attended[~tokens].any():
                    return np.asarray(tokens)
    return None


def without_padding(source: Graph, value: Array, tokens: Array) -> Array | None:
    """Return a tensor's values at the tokens, one after another; or None if it has no such axis."""
    batch, length = tokens.shape
    # With two axes, it may be a pooled vector that happens to be as long.
    # A decoder's mask is as long as its cache, and its hidden states may happen to be as wide.
    has_cache = any(
        len(spec.shape or ()) > 3 or CACHE_NAME.search(name) for name, spec in source.inputs.items()
    )
    if value.ndim < 3 or len(value) != batch or length not in value.shape[1 : -1 if has_cache else None]:
        return None
    return np.asarray(np.moveaxis(value, value.shape.index(length, 1), 1)[tokens])


def _first_attention(source: Graph, name: str) -> NodeProto | None:
    """Return the first Softmax or attention op that an input's values reach."""
    reached = {name}
    for node, reads in zip(source.nodes, source.reads, strict=True):
        if node.op_type not in SHAPE_OPS and not reached.isdisjoint(reads):
            if node.op_type in ("Softmax", *_FUSED_ATTENTION):
                return node
            reached.update(node.output)
    return None
