"""The settings of a CDVAE."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace

from cdvae_pyro.arguments import check_whole
from cdvae_pyro.errors import SettingError
from cdvae_pyro.estimators.base import (
    INPUT_BOUND,
    NOISE_RANGE,
    Estimator,
    bumps,
    latest_inputs,
    resolve,
)
from cdvae_pyro.guides.encoder import Encoder, RecurrentEncoder
from cdvae_pyro.inference.clusters import adopt_mixture
from cdvae_pyro.inference.confirmation import confirm
from cdvae_pyro.inference.ensemble import Ensemble, Parts
from cdvae_pyro.inference.schedules import SCHEDULES, Schedule
from cdvae_pyro.inference.stopping import Pace
from cdvae_pyro.inference.training import Objective
from cdvae_pyro.inference.weights import WEIGHTINGS, Weighting
from cdvae_pyro.models.architecture import Hidden, Network
from cdvae_pyro.models.heads import Heads, MLPHeads
from cdvae_pyro.models.latent import LATENTS, Latent
from cdvae_pyro.models.priors import PRIORS, GaussianMixture, Prior, StandardNormal
from cdvae_pyro.terms import Encoding, Records
from cdvae_pyro.terms.terms import OutcomeLags, RecordSoFar, Sizes
from cdvae_pyro.terms.treatment import Treatment

# None stands for what is built into the decoder and the model.
HEADS: dict[str, Callable[[], Heads | None]] = {"linear": lambda: None, "mlp": MLPHeads}
GUIDES: dict[str, Callable[[], Encoder | None]] = {
    "evidence": lambda: None,
    "recurrent": RecurrentEncoder,
}

#: The hidden layers on a window of history. An LSTM in their place is as wide as the first.
WIDTHS = (24, 16)
EFFECT_BOUND = 4.0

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
        ``"normal"``, ``"student_t"``, ``"lognormal"``, ``"gamma"``, ``"growth"``,
        ``"hurdle_lognormal"``, ``"hurdle_gamma"``, ``"bernoulli"``, ``"poisson"``,
        ``"negative_binomial"`` or ``"zero_inflated_poisson"``. The default, ``"auto"``, chooses one
        from the outcome, and the fit's ``estimator.likelihood`` says which.
    members : int
        How many models to train together, each holding out one fold of the units.
    confounding : {"auto", "none", "lasting"}
        Whether what is fixed about a unit may drive its treatment: as far as the data say, not at
        all, or for certain.
    latent_dim : int
        The size of u. Dimensions that the data do not need are switched off; 0 means no latent.
    latent : {"static", "drifting"} or Drifting
        Whether a unit's u is fixed or follows an autoregression.
    prior : {"auto", "normal", "mixture"} or Prior
        By default the normal, unless held-out units clearly prefer a mixture.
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
    latent: str | Latent = "static"
    prior: str | Prior = "auto"
    weighting: str | Weighting = "overlap"
    kl_schedule: str | Schedule = "cyclical"
    heads: str | Heads = "linear"
    guide: str | Encoder = "evidence"
    outcome_lags: int | None = 2
    LEASH = 0.75

    def __post_init__(self) -> None:
        check_whole("latent_dim", self.latent_dim, 0, 32)
        if self.outcome_lags is not None:
            check_whole("outcome_lags", self.outcome_lags, 0, 64)
        parts = self.parts()
        if parts.latent.drifts and (parts.guide or type(parts.prior) is not StandardNormal):
            raise SettingError('A drifting latent needs guide="evidence" and prior="normal".')
        super().__post_init__()

    def lags(self) -> int:
        return 1 if self.outcome_lags is None else self.outcome_lags

    def objective(self) -> Objective:
        quick = self.solvable and self.outcome_lags is not None
        return Objective(
            resolve("weighting", self.weighting, WEIGHTINGS, Weighting),
            resolve("kl_schedule", self.kl_schedule, SCHEDULES, Callable),  # type: ignore[arg-type]
            PACE if quick else SLOW_PACE,
        )

    def parts(self) -> Parts:
        return Parts(
            self.family(),
            resolve("prior", self.prior, dict(auto=PRIORS["normal"], **PRIORS), Prior),
            resolve("latent", self.latent, LATENTS, Latent),
            resolve("heads", self.heads, HEADS, Heads),
            resolve("guide", self.guide, GUIDES, Encoder),
        )

    def decoder(self, encoding: Encoding) -> Network:
        inputs = encoding.inputs
        # A guide that must learn collapses if the decoder gets there first, by any shortcut.
        exact = self.parts().guide is None
        withheld = (RecordSoFar,) if exact else (RecordSoFar, Sizes)
        hidden = Hidden(tuple(inputs.other_than(*withheld)), INPUT_BOUND, WIDTHS, recurrent=False)
        if self.outcome_lags is None:
            hidden = Hidden(latest_inputs(encoding), INPUT_BOUND, WIDTHS[:1], True)
        # Sizes that stay within the noise's own range need no powers, which only add error there.
        sizes = [i for i in inputs.positions(Sizes, column=0) if 3 * inputs.scale[i] > NOISE_RANGE]
        alone = [k for k, term in enumerate(encoding.treatment.terms) if len(term) == 1]
        # An arm that is fixed acts on a hazard in every row alike, so all of them should tell.
        centred = exact and not (encoding.fixed and encoding.columns.event)
        return Network(
            self.latent_dim,
            hidden,
            bumps(encoding, knots=5, last=1.6),
            encoding.treatment.centre,
            *_effects(encoding.treatment),
            NOISE_RANGE,
            stretching=tuple(sizes),
            steady=(0, *inputs.positions(OutcomeLags, column=0)) if exact else (0,),
            following=tuple(alone) if centred else (),
            effect_bound=EFFECT_BOUND,
            # An encoder learns a unit's response only if the decoder already makes much of it.
            effect_start=0.1 if exact else 3.5,
        )

    def _finish(self, ensemble: Ensemble, records: Records) -> Parts:
        parts, mixture = self.parts(), GaussianMixture(clusters=12)
        if not self.solvable:
            return parts
        free = self.prior == "auto" and self.latent_dim and not parts.latent.drifts
        # One event says too little of a unit's u to show the shape of its prior.
        if (
            free
            and not records.encoding.columns.event
            and adopt_mixture(ensemble, records, mixture)
        ):
            parts = replace(parts, prior=mixture)
        confirm(ensemble, records)
        return parts


def _effects(kind: Treatment) -> tuple[tuple[tuple[int, ...], ...], int]:
    """One free effect for each treatment, which its arms share, and shrunk ones for the rest."""
    own = [(k,) for k in range(len(kind.terms)) if (k,) not in kind.groups]
    return (*kind.groups, *own), len(kind.groups)
