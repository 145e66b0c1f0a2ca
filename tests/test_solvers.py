import math

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from tests import oracle
from torchkme.kernels import Delta, Energy, Gaussian, Laplace, Linear, Polynomial
from torchkme.solvers import Automatic, Cholesky, ConjugateGradient, ConvergenceError, Inverse, Nystrom

each_solver = pytest.mark.parametrize("solver", [Cholesky, ConjugateGradient])


def shifted(gram, shift):
    return gram + shift * torch.eye(len(gram), dtype=gram.dtype, device=gram.device)


def residuals(gram, shift, solution, b):
    b = b.double().reshape(len(b), -1)
    return (shifted(gram, shift) @ solution.double().reshape(b.shape) - b).norm(dim=0) / b.norm(dim=0)


def leaves():
    values = torch.randn(6, 2), torch.randn(6, 2), torch.tensor(0.3), torch.tensor([1.3, 0.8])
    return tuple(value.double().requires_grad_() for value in values)


def dense_solve(x, b, shift, bandwidth):
    return torch.linalg.inv(shifted(oracle.gaussian(x, x, bandwidth), shift)) @ b


def lazy_solve(x, b, shift, bandwidth):
    return Gaussian(bandwidth)(x).solve(b, shift)


@each_solver
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-10)])
@pytest.mark.parametrize(
    ("kernel", "twin"),
    [
        (Gaussian(1.0), oracle.gaussian),
        (Laplace(1.0), oracle.laplace),
        (Linear(), oracle.linear),
        (
            0.5 * Gaussian(1.0) + Polynomial(2) * Laplace(1.0),
            lambda x, y: oracle.gaussian(x, y) / 2 + oracle.polynomial(x, y, 2) * oracle.laplace(x, y),
        ),
    ],
)
def test_every_column_meets_the_tolerance(solver, dtype, tolerance, kernel, twin, device):
    x, solver = torch.randn(257, 3, dtype=dtype, device=device), solver()
    b = torch.randn(257, 3, dtype=dtype, device=device) * torch.tensor([1e-25, 1, 1e25], device=device)
    solution = kernel(x).solve(b, 0.5, solver)
    worst = residuals(twin(x, x), 0.5, solution, b).max().item()
    assert solution.dtype == dtype
    assert worst <= tolerance
    assert solver.report.residual == pytest.approx(worst, rel=0.01, abs=1e-12)


@each_solver
def test_a_hard_solve_raises_its_precision_in_backward_too(solver):
    x, b, upstream = torch.rand(200, 1), torch.randn(200, dtype=torch.float32), torch.randn(200).double()
    solver = solver()
    solution = Gaussian(1.0)(x).solve(b.requires_grad_(), 1e-8, solver)
    assert solution.dtype == torch.float64
    assert residuals(oracle.gaussian(x, x), 1e-8, solution, b) < 1e-4
    forward_report = solver.report
    solution.backward(upstream)
    expected = torch.linalg.solve(shifted(oracle.gaussian(x, x), 1e-8), upstream)
    assert (b.grad - expected).norm() < 1e-4 * expected.norm()
    assert solver.report is not forward_report and solver.report.residual < 1e-4


@each_solver
def test_a_singular_system_raises(solver):
    with pytest.raises(ConvergenceError, match=r"residual is .* Raise the shift"):
        Gaussian(1.0)(torch.zeros(20, 1)).solve(torch.randn(20), 0, solver())


def test_backward_raises_where_only_it_cannot_converge():
    b = torch.ones(20, requires_grad=True)
    solution = Gaussian(1.0)(torch.zeros(20, 1)).solve(b, 0, ConjugateGradient())
    with pytest.raises(ConvergenceError):
        solution.backward(torch.randn(20))


def test_too_few_iterations_raise():
    solver = ConjugateGradient(max_iterations=2, rank=0)
    with pytest.raises(ConvergenceError, match="max_iterations"):
        Laplace(1.0)(torch.randn(300, 2)).solve(torch.randn(300), 1e-2, solver)
    assert solver.report.residual > 1e-4


@pytest.mark.parametrize(("d", "ridge", "most"), [(8, 1e-4, 8), (8, 1e-6, 30), (1, 1e-6, 20)])
def test_the_preconditioner_leaves_few_iterations(d, ridge, most):
    x, solver = torch.randn(3000, d), Automatic()
    before = torch.get_rng_state()
    Gaussian()(x).solve(x[:, 0].sin() + x[:, 0].mul(1e4).sin() / 3, 3000 * ridge, solver)
    assert 0 < solver.report.iterations <= most
    assert torch.equal(before, torch.get_rng_state())


def test_the_automatic_choice_is_direct_for_small_systems_and_many_columns():
    def choice(n, columns):
        return type(Automatic().choose(Gaussian(1.0)(torch.zeros(n, 1)), columns))

    assert choice(500, 1) is choice(4000, 1000) is Cholesky
    assert choice(4000, 1) is choice(10**4, 10**4) is ConjugateGradient


@pytest.mark.parametrize("solver", [Cholesky, lambda: ConjugateGradient(1e-13, rank=3)])
def test_first_and_second_derivatives(solver):
    def solve(x, b, shift, bandwidth):
        return Gaussian(bandwidth)(x).solve(b, shift, solver())

    assert gradcheck(solve, leaves(), fast_mode=True, check_forward_ad=True)
    assert gradgradcheck(solve, leaves(), fast_mode=True, check_fwd_over_rev=True)


@each_solver
def test_float32_gradients(solver, device):
    inputs = [torch.randn(300, 3), torch.randn(300, 2), torch.tensor(3.0), torch.tensor(1.5)]
    inputs, upstream = [value.to(device).requires_grad_() for value in inputs], torch.randn(300, 2, device=device)
    x, b, shift, bandwidth = inputs
    ours = torch.autograd.grad(Gaussian(bandwidth)(x).solve(b, shift, solver(1e-6)), inputs, upstream)
    exact = torch.autograd.grad(dense_solve(x, b.double(), shift, bandwidth), inputs, upstream.double())
    for actual, expected in zip(ours, exact, strict=True):
        assert (actual - expected).norm() <= 1e-4 * expected.norm()


@pytest.mark.parametrize("argument", range(4))
@pytest.mark.parametrize("outer", [torch.func.jacrev, torch.func.jacfwd])
@pytest.mark.parametrize("inner", [torch.func.jacrev, torch.func.jacfwd])
def test_function_transforms(argument, outer, inner):
    inputs = [value.detach() for value in leaves()]

    def second(solve):
        return outer(inner(lambda *args: solve(*args).sin().sum(), argument), 3)(*inputs)

    torch.testing.assert_close(second(lazy_solve), second(dense_solve))


@pytest.mark.parametrize("axes", [(0, 0, 0, 0), (None, 0, None, None), (0, None, None, None), (None, None, 0, None)])
def test_vmap_and_its_gradient(axes):
    inputs = [v if axis is None else torch.stack([v, 2 * v, 3 * v]) for v, axis in zip(leaves(), axes, strict=True)]
    results = [torch.vmap(solve, axes)(*inputs) for solve in (lazy_solve, dense_solve)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*[torch.autograd.grad(r.sin().sum(), inputs, retain_graph=True) for r in results])


def test_compiled_code_solves_eagerly():
    x, b, _, bandwidth = leaves()
    kernel = Gaussian(bandwidth.detach())
    ours = torch.compile(lambda x: kernel(x).solve(b, 0.3).sin().sum(), backend="aot_eager")(x)
    expected = dense_solve(x, b, 0.3, bandwidth).sin().sum()
    torch.testing.assert_close(torch.autograd.grad(ours, x), torch.autograd.grad(expected, x))


def test_one_factorisation_serves_all_calls_and_backward(monkeypatch):
    prepared, prepare = [], Cholesky.prepare
    monkeypatch.setattr(Cholesky, "prepare", lambda *args: prepared.append(1) or prepare(*args))
    x = torch.randn(50, 2, requires_grad=True)
    inverse = Inverse(Gaussian(1.0)(x), 1.0)
    inverse(inverse(torch.randn(50))).sum().backward()
    assert len(prepared) == 1


@each_solver
def test_zero_and_non_finite_columns_leave_the_others_alone(solver):
    gram, b = Gaussian(1.0)(torch.randn(40, 2)), torch.randn(40, 4)
    b[:, 1], b[3, 2], b[5, 3] = 0, math.inf, math.nan
    solution = gram.solve(b, 1.0, solver())
    torch.testing.assert_close(solution[:, 0], gram.solve(b[:, 0], 1.0), atol=1e-3, rtol=0)
    assert not solution[:, 1].any() and solution[:, 2:].isnan().all()
    assert not gram.solve(b[:, 1], 1.0, solver()).any()


def test_an_overflowing_gradient_reaches_the_points():
    x = torch.randn(9, 2, requires_grad=True)
    Gaussian(1.0)(x).solve(torch.randn(9), 1.0).backward(torch.full((9,), math.inf))
    assert not x.grad.isfinite().any()


@each_solver
def test_usual_forms_of_input(solver):
    x, b = torch.randint(-9, 9, (60, 3)), torch.randint(-9, 9, (2, 60))
    expected = Gaussian(4.0)(x.float()).solve(b.T.float().contiguous(), 1.0, solver())
    with torch.autocast("cpu"):
        results = [Gaussian(4.0)(x.half()).solve(b.T.bfloat16(), torch.tensor([1]), solver())]
    results.append(Gaussian(4.0)(x.numpy()).solve(b.numpy().T, np.float32(1), solver()))
    for result in results:
        torch.testing.assert_close(result, expected, atol=2e-3, rtol=0)
    solution = Delta()(torch.arange(5)).solve([1, 2, 3, 4, 5], solver=solver(1e-7))
    assert solution.tolist() == pytest.approx([1, 2, 3, 4, 5])
    assert Gaussian(1.0)([0.0]).solve([4.0], 1, solver()).item() == pytest.approx(2)


def test_progress_bar(capsys):
    Gaussian(1.0)(torch.randn(50, 2)).solve(torch.randn(50), 1.0, ConjugateGradient(progress=True))
    assert "Conjugate gradients" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: Gaussian(1.0)(x, x + 1).solve(x, 1.0), "symmetric"),
        (lambda x: Energy()(x).solve(x, 1.0), "positive definite"),
        (lambda x: Gaussian(1.0)(x).solve(x, -1.0), "shift must be finite and not negative, got -1"),
        (lambda x: Gaussian(1.0)(x).solve(x, math.nan), "shift must be finite"),
        (lambda x: Gaussian(1.0)(x).solve(x, x), "shift must be a single number"),
        (lambda x: Gaussian(1.0)(x).solve(x[1:], 1.0), r"b must be real, of shape \(5,\)"),
        (lambda x: Gaussian(1.0)(x.log()).solve(x, 1.0), "NaN or infinite"),
        (lambda x: Gaussian(1.0)(x.log()).solve(x, 1.0, ConjugateGradient()), "NaN or infinite"),
        (lambda x: Gaussian(1.0)(torch.zeros(10**5)).solve(torch.ones(10**5), 1.0, Cholesky()), "GiB"),
        (lambda x: Gaussian(1.0)(x).solve(x, 1.0, Nystrom(3)), "solver must be"),
        (lambda x: Cholesky(0), "tolerance"),
        (lambda x: ConjugateGradient(max_iterations=0), "max_iterations"),
        (lambda x: Nystrom(0), "landmarks"),
        (lambda x: Nystrom(x.log()), "landmarks holds"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(torch.linspace(-1, 1, 5))
