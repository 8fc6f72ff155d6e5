"""The checks that the other tests rely on."""

import pytest
import torch
from helpers import assert_near, assert_rounded_once, relative_error

CHECKS = {
    "near": lambda result, exact: assert_near(result, exact, 0.03),
    "near, in a sequence": lambda result, exact: assert_near([exact, result], [exact, exact], 0.03),
    "rounded once": lambda result, exact: assert_rounded_once(result, exact, exact.abs()),
}


@pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("error", [0.5, torch.nan, torch.inf])
def test_one_wrong_element_fails(error, dtype, check):
    exact = torch.randn(200, 300, dtype=torch.promote_types(dtype, torch.float64))
    result = exact.to(dtype)
    check(result, exact)
    result[17, 5] += error
    with pytest.raises(AssertionError, match=r"1 of 60000 wrong, first at \[17, 5\]"):
        check(result, exact)


def test_an_element_may_be_off_by_a_share_of_itself_and_of_the_root_mean_square():
    expected = torch.tensor([0.0, 0, 0, 4])
    assert_near(expected + torch.tensor([0.19, -0.19, 0, 0.59]), expected, 0.1)
    with pytest.raises(AssertionError, match=r"2 of 4 wrong, first at \[1\]"):
        assert_near(expected + torch.tensor([0, -0.21, 0, 0.61]), expected, 0.1)


@pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)
def test_neither_broadcasting_nor_an_infinite_reference_excuses_a_result(check):
    for exact in (torch.ones(1, 2), torch.tensor([1, torch.inf]), torch.tensor([1, torch.nan])):
        with pytest.raises(AssertionError):
            check(torch.ones(2), exact)


def test_a_result_of_another_dtype_fails():
    with pytest.raises(AssertionError, match="float32 is not"):
        assert_near(torch.ones(2), torch.ones(2).half(), 0.1)


def test_the_relative_error_is_a_ratio_of_norms():
    assert relative_error(torch.tensor([3.0, 5]), torch.tensor([3.0, 4])) == pytest.approx(0.2)
