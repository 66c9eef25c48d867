"""How large a panel may be. Input past a limit raises ``PanelError``."""

#: Rows of one unit.
MAX_PERIODS = 10_000

#: Distinct values of one categorical covariate.
MAX_LEVELS = 200

#: Combinations of the treatments' arms, where a dose counts as three.
MAX_COMBINATIONS = 27

#: Covariate columns, counting one for each level of a categorical.
MAX_COVARIATE_COLUMNS = 2_000
#: Beyond this, the square of a dose would overflow.
MAX_DOSE = 1e15
