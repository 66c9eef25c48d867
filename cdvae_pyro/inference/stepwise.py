"""Choosing a regression's terms one by one, as adaptive splines do (Friedman 1991)."""

import math

import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.models.transition import Atom, Product, design

#: The most terms of one regression, unless more are forced.
MOST_TERMS = 40


def forward(
    gram: np.ndarray, cross: np.ndarray, total: float, rows: int, forced: list[int], penalty: float
) -> list[int]:
    """The ``forced`` columns, then each next best while it gains a χ² of at least ``penalty``.

    It takes the columns' Gram matrix, their products with a target, and the target's own square.
    """
    chosen: list[int] = []
    left, cross, residual, factors = gram.diagonal().copy(), cross.copy(), total, gram[:0]
    for step in range(max(len(forced), MOST_TERMS)):
        gains = np.where(left > 1e-4 * gram.diagonal() + 1e-6, cross**2 / left.clip(min=1e-9), 0)
        best = forced[step] if step < len(forced) else int(gains.argmax())
        noise = (residual + 1e-5 * total) / max(rows - len(chosen), 1) + 1e-10
        if step >= len(forced) and gains[best] <= penalty * noise:
            break
        chosen.append(best)
        if gains[best] > 0:
            factor = (gram[best] - factors[:, best] @ factors) / math.sqrt(left[best])
            cross -= factor * cross[best] / math.sqrt(left[best])
            left, residual, factors = (
                left - factor**2,
                residual - gains[best],
                np.vstack([factors, factor]),
            )
    return chosen


def grown(
    terms: tuple[Product, ...], values: list[Tensor], target: Tensor, bending: list[int]
) -> tuple[Product, ...]:
    """These terms, and whichever products of a term and a hinge are plainly needed besides.

    Hinges are in the ``bending`` sources, which are standardised. They level off at ±4, so that no
    simulated path can feed on their products.
    """
    lines = [Atom(i, -4.0, 4.0) for i in bending]
    atoms = lines + [
        Atom(i, *((knot, 4.0) if knot >= 0 else (-4.0, knot)), knot)
        for i in bending
        if len(values[i][:200].unique()) > 3
        for knot in (-1.5, -1.0, -0.5, 0.0, 0.5, 1.0, 1.5)
    ]
    hinges = design(tuple((atom,) for atom in atoms), values)
    squares, start = hinges**2, len(terms)
    for _ in range(6):
        have = design(terms, values)
        inverse = torch.linalg.inv((have @ have.T).double() + 1e-3 * torch.eye(len(have)))
        residual = target - (inverse @ (have @ target).double()).float() @ have
        # A few wild values must not get terms of their own.
        residual = residual.clamp(-4 * residual.std(), 4 * residual.std())
        parents = [
            terms[0],
            *((line,) for line in lines),
            *(t for t in terms[start:] if len(t) < 3),
        ]
        factors = design(tuple(parents), values)
        # A first look that ignores what the terms so far explain, to leave few for the exact one.
        sizes = (factors**2 @ squares.T - (factors @ hinges.T) ** 2 / len(target)).clamp(min=1.0)
        scores = ((factors * residual) @ hinges.T) ** 2 / sizes
        best = [
            divmod(i, len(atoms)) for i in scores.flatten().argsort(descending=True)[:24].tolist()
        ]
        best += [(best[0][0], i) for i, atom in enumerate(atoms) if atom[0] == atoms[best[0][1]][0]]
        tried = tuple((*parents[parent][: 3 * (parent > 0)], atoms[atom]) for parent, atom in best)
        columns = design(tried, values)
        columns *= columns.count_nonzero(1)[:, None] >= 20
        columns = torch.cat([have, columns, residual[None]])
        gram = (columns @ columns.T).double().numpy()
        known, penalty = [*range(len(terms))], 4 + 2 * math.log(scores.numel())
        chosen = forward(gram[:-1, :-1], gram[-1, :-1], gram[-1, -1], len(target), known, penalty)
        if len(chosen) == len(terms):
            break
        terms = tuple((*terms, *tried)[i] for i in chosen)
    return terms
