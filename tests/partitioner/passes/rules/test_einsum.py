import pytest

from tests.support.models import build, noise
from tests.support.rewriting import forms


def found(equation, *shapes, **weights):
    """A dynamic size is 5."""
    inputs = dict(zip("abc", shapes, strict=False))
    declared = ", ".join(f"float[{shape}] {name}" for name, shape in inputs.items())
    body = f'y = Einsum<equation="{equation}">({", ".join([*inputs, *weights])})'
    feeds = {
        name: noise(name, [int(size) if size.isdigit() else 5 for size in shape.split(",")])
        for name, shape in inputs.items()
    }
    return forms("einsum_as_matmul", build(body, f"({declared}) => (float[] y)", **weights), feeds)


@pytest.mark.parametrize(
    ("equation", "shapes", "first"),
    [
        ("bhqk,bhkd->bhqd", ("n,2,q,k", "n,2,k,3"), "MatMul"),
        ("bqhd,bkhd->bhqk", ("n,q,2,3", "n,k,2,3"), "Transpose Transpose MatMul"),
        ("bqc,bchw->bqhw", ("2,3,4", "2,4,2,3"), "Reshape MatMul Reshape"),
        ("bhwc,hkc->bhwk", ("n,2,w,3", "2,4,3"), "Transpose MatMul"),
        ("...ij, ...jk", ("n,1,2,3", "1,4,3,2"), "MatMul"),
        ("kj,ji", ("2,3", "3,4"), "MatMul Transpose"),
        ("ijs,jk->ik", ("2,3,4", "3,2"), "ReduceSum MatMul"),
        ("ij,jk->ik", ("2,1", "3,4"), "ReduceSum Reshape Mul"),
        ("i,j->ij", ("n", "3"), "Reshape Reshape Mul"),
        ("ij,ij->", ("2,3", "2,3"), "Reshape Reshape MatMul Reshape"),
        ("ijk->ki", ("n,2,3",), "ReduceSum Transpose"),
    ],
)
def test_a_product_takes_only_the_nodes_that_it_needs(equation, shapes, first):
    assert found(equation, *shapes)[0] == first


def test_a_weight_is_stored_as_the_product_wants_it():
    assert found("bsd,hdk->bshk", "n,s,4", w=(2, 4, 3))[0] == "MatMul Reshape"


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ii,ij->ij", ("3,3", "3,2")),
        ("ij,jk,kl->il", ("2,2", "2,2", "2,2")),
        ("ij,jk->ik", ("2,n", "m,2")),  # either may be 1, which Einsum broadcasts and MatMul does not
    ],
)
def test_what_is_no_plain_product_stays(equation, shapes):
    assert found(equation, *shapes) == []
