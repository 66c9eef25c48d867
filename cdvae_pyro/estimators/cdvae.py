"""The settings of a CDVAE."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from cdvae_pyro.data.tensors.encoding import Encoding
from cdvae_pyro.errors import SettingError
from cdvae_pyro.estimators.base import Estimator, resolve
from cdvae_pyro.guides.encoder import Encoder, EncoderGuide, RecurrentEncoder
from cdvae_pyro.guides.evidence import EvidenceGuide
from cdvae_pyro.inference.ensemble import Ensemble
from cdvae_pyro.inference.schedules import SCHEDULES, Schedule
from cdvae_pyro.inference.stopping import Pace
from cdvae_pyro.inference.training import Objective
from cdvae_pyro.inference.weights import WEIGHTINGS, Weighting
from cdvae_pyro.models.cdvae import CDVAEModel
from cdvae_pyro.models.decoder import Decoder
from cdvae_pyro.models.heads import Heads, MLPHeads
from cdvae_pyro.models.latent import LATENTS, Static
from cdvae_pyro.models.priors import PRIORS, Prior, StandardNormal
from cdvae_pyro.models.propensity import Propensity
from cdvae_pyro.results.arguments import check_whole

# None stands for what is built into the decoder and the model.
HEADS: dict[str, Callable[[], Heads | None]] = {"linear": lambda: None, "mlp": MLPHeads}
GUIDES: dict[str, Callable[[], Encoder | None]] = {
    "evidence": lambda: None,
    "recurrent": RecurrentEncoder,
}

PACE = Pace(annealing=160, cells=2000, learning_rate=0.02)
#: Networks that must learn what the evidence guide computes need more and smaller steps.
SLOW_PACE = Pace(annealing=400, cells=1000, learning_rate=0.01)


@dataclass(frozen=True, repr=False)
class CDVAE(Estimator):
    """The causal dynamic variational autoencoder of El Bouchattaoui et al. (2023).

    The original architecture is ``CDVAE(heads="mlp", guide="recurrent", outcome_lags=None)``.

    Parameters
    ----------
    likelihood : str or Likelihood
        ``"normal"``, ``"student_t"``, ``"lognormal"``, ``"gamma"``, ``"bernoulli"``, ``"poisson"``,
        ``"negative_binomial"`` or ``"zero_inflated_poisson"``.
    members : int
        How many models to train together, each holding out one fold of the units.
    latent_dim : int
        The size of u. Dimensions that the data do not need are switched off; 0 means no latent.
    latent : {"static", "drifting"} or Drifting
        Whether a unit's u is fixed or follows an autoregression.
    prior : {"normal", "mixture"} or Prior
        A learned mixture is a little more accurate where units cluster, and less well calibrated.
    weighting : {"overlap", "inverse", "context", "none"} or Weighting
    kl_schedule : {"cyclical", "monotone", "constant"} or callable
        A callable maps progress through the annealing phase, from 0 to 1, to β.
    heads : {"linear", "mlp"} or Heads
        How η depends on u.
    guide : {"evidence", "recurrent"} or Encoder
    outcome_lags : int or None
        How many earlier outcomes the decoder reads. None gives it an LSTM over all of them, with
        which it can infer u by itself and let the latent collapse.
    """

    _: KW_ONLY
    latent_dim: int = 6
    latent: str | Static = "static"
    prior: str | Prior = "normal"
    weighting: str | Weighting = "overlap"
    kl_schedule: str | Schedule = "cyclical"
    heads: str | Heads = "linear"
    guide: str | Encoder = "evidence"
    outcome_lags: int | None = 2

    def __post_init__(self) -> None:
        check_whole("latent_dim", self.latent_dim, 0, 32)
        if self.outcome_lags is not None:
            check_whole("outcome_lags", self.outcome_lags, 0, 64)
        latent, prior, _, encoder = self._parts()
        if latent.drifts and (encoder is not None or type(prior) is not StandardNormal):
            raise SettingError('A drifting latent needs guide="evidence" and prior="normal".')
        super().__post_init__()

    def lags(self) -> int:
        return 1 if self.outcome_lags is None else self.outcome_lags

    def objective(self) -> Objective:
        _, _, heads, encoder = self._parts()
        quick = heads is None and encoder is None and self.outcome_lags is not None
        return Objective(
            resolve("weighting", self.weighting, WEIGHTINGS, Weighting),
            resolve("kl_schedule", self.kl_schedule, SCHEDULES, Callable),  # type: ignore[arg-type]
            PACE if quick else SLOW_PACE,
        )

    def build(self, encoding: Encoding, members: int) -> Ensemble:
        latent, prior, heads, encoder = self._parts()
        likelihood, recurrent = self.family(), self.outcome_lags is None
        decoder = Decoder(
            encoding, members, self.latent_dim, likelihood.predictors, heads, recurrent=recurrent
        )
        model = CDVAEModel(decoder, likelihood, prior, latent)
        guide = (
            EvidenceGuide(model)
            if encoder is None
            else EncoderGuide(model, encoding.features, encoder)
        )
        return Ensemble(model, guide, Propensity(encoding, members))

    def _parts(self) -> tuple[Static, Prior, Heads | None, Encoder | None]:
        return (
            resolve("latent", self.latent, LATENTS, Static),
            resolve("prior", self.prior, PRIORS, Prior),
            resolve("heads", self.heads, HEADS, Heads),
            resolve("guide", self.guide, GUIDES, Encoder),
        )
