"""Choosing between the normal prior on u and a mixture, by held-out fit."""

import torch
from torch import Tensor

from cdvae_pyro.guides.evidence import EvidenceGuide
from cdvae_pyro.inference.ensemble import Ensemble
from cdvae_pyro.inference.significance import z_score
from cdvae_pyro.models.members import stacked
from cdvae_pyro.models.network import NetworkDecoder
from cdvae_pyro.models.priors import GaussianMixture
from cdvae_pyro.terms import CHUNK_ROWS, SAMPLE_ROWS, Records


@torch.no_grad()
def adopt_mixture(ensemble: Ensemble, records: Records, template: GaussianMixture) -> bool:
    """Give a trained model a mixture prior, if held-out units prefer it by three standard errors.

    With the decoder fixed, each unit's record is one Gaussian message about its u, so EM fits the
    mixture in a moment (extreme deconvolution: Bovy, Hogg and Roweis 2011).
    """
    model, (precision, shift, trains, group) = ensemble.model, _messages(ensemble, records)
    identity, counted = torch.eye(model.latent_dim).double()[None], trains[:, None].double()
    _, centres, normal = _posterior(precision, shift, 0 * identity[:, :1], identity)
    # The components start near the first few units.
    means = 0.7 * centres[:, :, 0, torch.arange(template.clusters) % trains.shape[1]].mT
    logits, within = 0 * means[..., 0], 0.6 * identity
    for step in range(1, 61):
        covariance, centres, fit = _posterior(precision, shift, means, within)
        fit = fit + logits.log_softmax(-1)[..., None]
        gains = (fit.logsumexp(1) - normal[:, 0])[~trains]
        if step % 12 == 0 and z_score(group[~trains].bincount(gains)) <= 3:
            return False
        shares = fit.softmax(1) * counted
        sizes = shares.sum(-1) + 1  # Each component also holds one imagined unit at 0.
        found = (centres * shares[:, None]).sum(-1) / sizes[:, None]
        apart = centres.sub_(found[..., None]).mul_(shares.sqrt()[:, None]).flatten(2)
        scatter = apart @ apart.mT + torch.einsum("mu,muij->mij", counted[:, 0], covariance)
        # A little of the normal prior stays, since u also stands in for the decoder's own errors.
        within = (scatter / counted.sum(-1, keepdim=True)).lerp(identity, 0.01)
        # EM creeps, and stepping nearly twice as far still converges.
        logits, means = logits.lerp(sizes.log(), 1.8), means.lerp(found.mT, 1.8)

    # The components' common covariance is diagonal in its own axes, so u is turned to those.
    variance, axes = torch.linalg.eigh(within)
    for side in model.decoder.sides:
        assert isinstance(side, NetworkDecoder)
        for loadings in side.loadings():
            loadings.copy_(loadings @ axes.float()[:, None])
    model.prior = prior = stacked(template, model.members, model.latent_dim)
    prior.logits[:, 0, 0], prior.means[:, 0, 0] = logits, means @ axes
    prior.log_scale[:, 0, 0] = variance.log() / 2
    return True


def _messages(ensemble: Ensemble, records: Records) -> list[Tensor]:
    """For each member and up to about 2,000 units: the message, whether it trained on them, and
    their cluster."""
    model, panel, found = ensemble.model, records.panel, []
    units = records.sample(min(SAMPLE_ROWS, 2000 * len(panel) // panel.n_units))
    folds = ensemble.folds(panel)
    for chunk in records.chunks(CHUNK_ROWS // model.members, units):
        batch, fold = records.batch(chunk), torch.from_numpy(folds[chunk])
        arm, trains = model.decode(batch).observed, torch.arange(model.members)[:, None] != fold
        messages = EvidenceGuide(model).messages(batch, arm, quickly=True)
        across, precision, shift = (x.double() for x in (arm.by_message.mT, *messages))
        message = (across * precision[..., None, :]) @ across.mT, across @ shift[..., None]
        found.append((*message, trains, torch.from_numpy(panel.clusters[chunk]).expand_as(trains)))
    return [torch.cat(parts, 1) for parts in zip(*found, strict=True)]


def _posterior(
    precision: Tensor, shift: Tensor, means: Tensor, within: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each unit's covariance of u, and under each component its mean and its log likelihood.

    The means are ``(member, latent, component, unit)``, since long rows of units vectorise.
    """
    inverse = torch.linalg.inv(within)
    factor, pull = torch.linalg.cholesky_ex(precision + inverse[:, None]).L, means @ inverse
    root = torch.linalg.solve_triangular(factor, torch.eye(len(inverse[0])).to(factor), upper=False)
    covariance = root.mT @ root
    own = (covariance * shift).sum(-2).mT.contiguous()
    centres = (pull[:, None] @ covariance.permute(0, 2, 3, 1).contiguous()).add_(own[:, :, None])
    volume = factor.diagonal(dim1=-2, dim2=-1).log().sum(-1) + within.logdet()[:, None] / 2
    squares = (pull[..., None] * pull[..., None, :]).flatten(2) @ covariance.flatten(2).mT
    fit = pull @ own + (squares - (pull * means).sum(-1, keepdim=True)) / 2
    return covariance, centres, fit + ((shift[..., 0].mT * own).sum(1) / 2 - volume)[:, None]
