"""What is built of a site's name can be read from it again."""

from hypothesis import given, settings
from hypothesis import strategies as st

from paritycheck.dump import sites

names = st.from_regex(r"[a-z][a-z_]{0,8}", fullmatch=True)
paths = st.lists(names | st.integers(0, 40).map(str), min_size=1, max_size=4).map(".".join)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(paths, paths, names, st.integers(1, 12))
def test_names_are_taken_apart_as_they_were_built(path, other, name, count):
    call = sites.repeated_site(path, count)
    argument = sites.argument_site(call, sites.item_site(name, count))
    assert sites.argument_name(argument) == f"{name}[{count}]"
    assert sites.operator_name(sites.operator_site(call, count, name)) == name
    assert sites.without_item(sites.item_site(call, count)) == call
    assert sites.input_name(sites.input_site(name)) == name
    assert sites.in_module(sites.in_module(argument, path, other), other, path) == argument
    assert sites.parent_of(sites.member_site(path, name)) == path


def test_a_module_named_like_the_output_is_not_the_output():
    names = ["output", "output[1]", "output_proj", "output_proj[1]", "blocks.0.output"]
    assert [*map(sites.is_output, names)] == [True, True, False, False, False]
