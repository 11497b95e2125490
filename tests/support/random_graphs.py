"""Random acyclic graphs of float[2,4] tensors, for Hypothesis."""

from hypothesis import strategies as st

from tests.support.models import build

_PLAIN = {
    "Sin": "{t} = Sin({a})",
    "Tanh": "{t} = Tanh({a})",
    "Add": "{t} = Add({a}, {b})",
    "Sub": "{t} = Sub({a}, {b})",
}
_AWKWARD = {
    "shared weight": "{t} = MatMul({a}, w1)",
    "prepared weight": "{t} = MatMul({a}, turned)",
    "two outputs": "{t}_l, {t}_r = Split<axis=1, num_outputs=2>({a})  {t} = Concat<axis=1>({t}_r, {t}_l)",
    "shape": "{t}_s = Shape({b})  {t} = Reshape({a}, {t}_s)",
    # The same constants in other places, as after an optimiser has merged equal ones.
    "first row": "{t}_s = Slice({a}, at0, at1, at0)  {t} = Add({t}_s, {b})",
    "first column": "{t}_s = Slice({a}, at0, at1, at1)  {t} = Add({t}_s, {b})",
    "captures": """{t}_m = ReduceSum<keepdims=0>({a})  {t}_c = Greater({t}_m, zero)
        {t} = If({t}_c) <then_branch = p () => (float[2,4] {t}_p) {{ {t}_p = Neg({b}) }},
                         else_branch = q () => (float[2,4] {t}_q) {{ {t}_q = MatMul({a}, w2) }}>""",
}


@st.composite
def graphs(draw, most=12, awkward=False):
    """The tensors are t0, t1...; without `awkward`, each has one node and none is dead."""
    forms = list((_PLAIN | _AWKWARD if awkward else _PLAIN).values())
    names, lines, unread = ["x"], ["turned = Transpose(w3)"] * awkward, []
    for number in range(draw(st.integers(2, most))):
        form, a, b = draw(st.sampled_from(forms)), draw(st.sampled_from(names)), draw(st.sampled_from(names))
        lines.append(form.format(t=f"t{number}", a=a, b=b))
        unread = [name for name in unread if name != a and (name != b or "{b}" not in form)] + [f"t{number}"]
        names.append(f"t{number}")
    outputs = sorted({names[-1], *draw(st.lists(st.sampled_from(names)))}) if awkward else unread
    io = f"(float[2,4] x) => ({', '.join(f'float[2,4] {name}' for name in outputs)})"
    return build("\n".join(lines), io, **({"zero": 0.0, "at0": [0], "at1": [1]} if awkward else {}))
