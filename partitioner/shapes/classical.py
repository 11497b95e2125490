"""Shapes for the `ai.onnx.ml` ops that scikit-learn exports. For most of them, onnx infers no rank."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from partitioner.model.tensors import Dim
from partitioner.shapes.site import Site


def _rows(site: Site) -> Dim:
    """A vector is one row. Whatever the operand's rank, the result is a table."""
    shape = site.operands[0].spec.shape
    return None if shape is None else 1 if len(shape) < 2 else shape[0]


def _classified(site: Site) -> list[Dim]:
    """A label and some scores for each row. With two classes, runtimes give one score or two."""
    classes = site.attribute("classlabels_strings") or site.attribute("classlabels_int64s")
    classes = classes or site.attribute("classlabels_ints", ())
    # Without probabilities, support vectors give a score for each pair of classes.
    is_pairwise = site.attribute("vectors_per_class") and not site.attribute("prob_a")
    scores = len(classes) if len(classes) > 2 and not is_pairwise else None
    return [_rows(site), scores] if site.output else [_rows(site)]


def _extracted(site: Site) -> list[Dim]:
    *leading, _ = site.shape(0)
    indices = site.operands[1].spec.shape
    return [*(leading or [1]), None if indices is None else site.symbols.product(indices)]


def _vocabulary(site: Site) -> list[Dim]:
    return [1, len(site.attribute("string_vocabulary") or site.attribute("int64_vocabulary"))]


_RULES: dict[str, Callable[[Site], Sequence[Dim]]] = {
    **dict.fromkeys(
        ("Scaler", "Normalizer", "Imputer", "Binarizer", "LabelEncoder", "CategoryMapper"),
        lambda site: site.shape(0),
    ),
    **dict.fromkeys(("LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier"), _classified),
    **dict.fromkeys(
        ("TreeEnsembleRegressor", "TreeEnsemble"), lambda site: [_rows(site), site.attribute("n_targets")]
    ),
    "LinearRegressor": lambda site: [_rows(site), site.attribute("targets", 1)],
    "SVMRegressor": lambda site: [_rows(site), 1],
    "FeatureVectorizer": lambda site: [_rows(site), sum(site.attribute("inputdimensions"))],
    "ArrayFeatureExtractor": _extracted,
    "DictVectorizer": _vocabulary,
    "CastMap": lambda _: [1, None],
}
CLASSICAL_RULES = {f"ai.onnx.ml.{op}": rule for op, rule in _RULES.items()}
