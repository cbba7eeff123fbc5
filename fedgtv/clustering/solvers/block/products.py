"""Products of M with a block of vectors, on every core or on a torch device."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, cached_property, reduce
from itertools import pairwise
from operator import iadd
from typing import Any

import numpy as np
from scipy import sparse
from threadpoolctl import ThreadpoolController

from fedgtv.clustering.affinity import LandmarkKernel, symmetric_product
from fedgtv.clustering.problem import FairProblem
from fedgtv.errors import InputError

LANE = 8  # vectors: a narrower block costs nearly as much

Strip = tuple[sparse.csc_array, slice]  # some columns of a matrix, and which they are


class Products:
    """M, cut into one strip of columns a thread. BLAS threads a dense product by itself."""

    def __init__(self, problem: FairProblem, pool: ThreadPoolExecutor, threads: int, device: Any) -> None:
        self.problem, self.pool, self.threads, self.device = problem, pool, threads, device
        W, n = problem.weights, problem.n
        self.is_sparse = sparse.issparse(W)
        self.weights_per_row = W.nnz / n if isinstance(W, sparse.csr_array) else n
        if isinstance(W, LandmarkKernel):
            self.weights_per_row = 2 * W.membership.nnz / n

    @cached_property
    def single(self) -> Any:
        M = self.problem.normalized(np.float32, self.pool.map)
        return M.T if self.is_sparse else M  # as in symmetric_product, but transposed only once

    @cached_property
    def _strips(self) -> dict[Any, list[Strip]]:
        return {np.float32: self._cut(self.single), np.float64: self._cut(self.problem.weights)}

    @cached_property
    def _on_device(self) -> Any:
        import torch

        return torch.from_numpy(self.single).to(self.device)

    def _cut(self, W: Any) -> list[Strip]:
        rows = W.indptr.searchsorted(np.linspace(0, W.nnz, self.threads + 1))
        strips = []
        for first, last in pairwise(rows):
            # Filled in afterwards, since the constructor would copy these views.
            strip, held = sparse.csc_array((W.shape[1], last - first)), slice(W.indptr[first], W.indptr[last])
            strip.data, strip.indices = W.data[held], W.indices[held]
            strip.indptr = W.indptr[first : last + 1] - W.indptr[first]
            strips.append((strip, slice(first, last)))
        return strips

    def serial(self, X: np.ndarray) -> np.ndarray:
        """M X in the precision of X, starting no threads of ours."""
        if X.dtype == np.float64:
            return self.problem.multiply(X)
        if self.device is None:
            return self.single @ X if self.is_sparse else symmetric_product(self.single, X)
        return (self._on_device @ self._on_device.new_tensor(X)).cpu().numpy()

    def multiply(self, X: np.ndarray) -> np.ndarray:
        """M X in the precision of X."""
        if not self.is_sparse or self.threads == 1:
            return self.serial(X)
        if X.dtype == np.float32:
            return self._by_strips(np.ascontiguousarray(X))
        scale = self.problem.scale[:, None]
        return scale * self._by_strips(scale * X)

    def _by_strips(self, X: np.ndarray) -> np.ndarray:
        return reduce(iadd, self.pool.map(lambda strip: strip[0] @ X[strip[1]], self._strips[X.dtype.type]))

    def within(self, basis: np.ndarray, X: np.ndarray) -> np.ndarray:
        """The projection of X on the orthonormal rows of `basis`."""
        shares = np.array_split(basis, self.threads if self.is_sparse else 1)
        return reduce(iadd, self.pool.map(lambda rows: ((rows @ X).T @ rows).T, shares))

    def by_columns(self, work: Callable[[np.ndarray], np.ndarray], X: np.ndarray) -> np.ndarray:
        """Apply `work`, which treats each column alone, to a share of the columns on each thread."""
        shares = min(self.threads, X.shape[1] // LANE) if self.is_sparse else 1
        if shares <= 1:
            return work(X)
        return np.hstack(list(self.pool.map(work, np.array_split(X, shares, axis=1))))


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def one_blas_thread() -> AbstractContextManager[Any]:
    return _blas().limit(limits=1)


@contextmanager
def open_products(problem: FairProblem, device: str | None) -> Iterator[Products]:
    """Use as many threads as BLAS is allowed. Beside sparse products BLAS gets one, as its idle ones spin."""
    if device is not None:
        _check_device(problem, device)
    threads = min((library["num_threads"] for library in _blas().info()), default=1)
    limit = one_blas_thread() if sparse.issparse(problem.weights) else nullcontext()
    with limit, ThreadPoolExecutor(threads) as pool:
        yield Products(problem, pool, threads, device)


def _check_device(problem: FairProblem, device: str) -> None:
    if not isinstance(problem.weights, np.ndarray):
        raise InputError("device applies only to a dense affinity; leave it unset for this one")
    import torch

    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, TypeError) as error:  # a build without CUDA asserts
        raise InputError(f"cannot use the device {device!r}: {str(error).splitlines()[0]}") from error
