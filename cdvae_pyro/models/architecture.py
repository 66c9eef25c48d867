"""A model's architecture as plain data: every size and constant that its answers depend on.

Fields have no defaults, so a saved architecture never borrows today's. The estimators choose them.
"""

from msgspec import Struct

from cdvae_pyro.models.priors import Priors

#: Positions among a batch's inputs, in increasing order.
Reads = tuple[int, ...]


class Plain(Struct, frozen=True, forbid_unknown_fields=True):
    """Data that a saved fit holds field by field."""


class Hidden(Plain, frozen=True):
    """Layers of these ``widths`` or, if ``recurrent``, an LSTM of the last width.

    They see the inputs clipped at ``bound``, so that one wild value cannot swing them.
    """

    reads: Reads
    bound: float
    widths: tuple[int, ...]
    recurrent: bool


class Bumps(Plain, frozen=True):
    """For each input, a Gaussian bump of this ``width`` and ``height`` at each knot."""

    reads: Reads
    knots: tuple[float, ...]
    width: float
    height: float


class Network(Plain, frozen=True, tag=True):
    """The CDVAE's decoder."""

    latent_dim: int
    hidden: Hidden
    bumps: Bumps
    #: Subtracted from the treatment's basis, so that the effect can be shrunk by itself.
    centre: tuple[float, ...]
    #: For each effect, the terms of that basis whose sum it multiplies. An effect that several arms
    #: share lets a rare one borrow from the others. The first ``free`` have unshrunk intercepts.
    effects: tuple[tuple[int, ...], ...]
    free: int
    #: How far the history, or the treatment, may move the log of the noise's scale. Unbounded, it
    #: would run to zero on rows that repeat their last outcome, and these would decide everything.
    noise_range: float
    #: The inputs that are logs of sizes, of which each output may follow a power.
    stretching: Reads
    #: The inputs, and the positions in the propensity's mean of the basis, that are steady terms.
    steady: Reads
    following: tuple[int, ...]
    #: Where the effect's linear terms clip their inputs, so that a wild one makes no huge effect.
    effect_bound: float
    #: How large the effect's loadings start, against the baseline's. If they start as large, they
    #: may explain the level of a unit that never changes arm.
    effect_start: float


class Linear(Plain, frozen=True, tag=True):
    """The mixed model's decoder: the inputs with fixed effects, and those with random slopes."""

    baseline: Reads
    effect: Reads
    random: Reads
    priors: Priors


class Logistic(Plain, frozen=True):
    """The propensity. Its gains let log odds reach several units in a few hundred steps."""

    hidden: Hidden
    bumps: Bumps
    calendar_gain: float
    staying_gain: float
    #: How far the history may move the log of a dose's spread.
    noise_range: float


class Architecture(Plain, frozen=True):
    """The decoder, the propensity, and which inputs an encoder would read, clipped where."""

    decoder: Network | Linear
    propensity: Logistic
    encoder_reads: Reads
    encoder_bound: float
    #: Whether results that look ahead use only the member that never trained on the unit.
    cross_fitted: bool
