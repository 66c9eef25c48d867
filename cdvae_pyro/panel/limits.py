"""How large a panel may be. Input past a limit raises ``PanelError``."""

#: Rows of one unit.
MAX_PERIODS = 10_000

#: Distinct values of one categorical covariate.
MAX_LEVELS = 200

#: Covariate columns, counting one for each level of a categorical.
MAX_COVARIATE_COLUMNS = 2_000
