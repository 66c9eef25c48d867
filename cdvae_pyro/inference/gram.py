"""The products of a tall matrix's columns with each other."""

from torch import Tensor


def gram(rows: Tensor) -> Tensor:
    """``rows.T @ rows`` from its upper triangle, since torch has no symmetric product."""
    size = rows.shape[1]
    upper, step = rows.new_zeros(size, size), 48
    for at in range(0, size, step):
        upper[at : at + step, at:] = rows[:, at : at + step].T @ rows[:, at:]
    return upper.triu() + upper.triu(1).T
