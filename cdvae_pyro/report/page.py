"""Putting the sections on a page."""

import os
from collections.abc import Iterator

import jinja2

from cdvae_pyro.atomic import destination, written_whole
from cdvae_pyro.errors import CdvaeError, PanelError
from cdvae_pyro.queries.diagnosis.findings import Finding
from cdvae_pyro.report.blocks import Block, Text
from cdvae_pyro.report.sections import SECTIONS
from cdvae_pyro.report.subject import Subject
from cdvae_pyro.version import __version__


class Report(Subject):
    """One HTML file that needs no network and runs no script.

    Making it fits a mixed model, to compare with.

    Parameters
    ----------
    fit : Fit
    panel : Panel
    source : str
        What to call the data, such as the name of their file.
    seed : int
    treatment, versus : optional
        The contrast to report on. By default those of :meth:`Fit.contrasts`.
    plans, horizon : optional
        Two strategies by their names, as in ``{"early": [1, 0], "late": [0, 1]}``. By default each
        side of a contrast throughout.

    Examples
    --------
    >>> Report(fit, panel).write("report.html")
    """

    @property
    def serious(self) -> tuple[Finding, ...]:
        """The serious findings, whether on the training panel or on this one."""
        try:
            found = self.diagnosis.serious
        except PanelError:  # The diagnosis section gives the reason.
            found = ()
        return tuple({f.name: f for f in (*self.fit.run.serious, *found)}.values())

    def html(self) -> str:
        """The page. A section that these data do not allow says why."""
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("cdvae_pyro", "report"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        # A panel or a contrast that the fit cannot read is an error, not a page.
        _ = self.fit.records(self.sample), self.contrasts
        sections = {title: _as_far_as_possible(make(self)) for title, make in SECTIONS.items()}
        template = environment.get_template("report.html.jinja")
        return template.render(report=self, sections=sections, version=__version__)

    def write(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the page whole or not at all. An existing file is kept unless ``overwrite``."""
        path, page = destination(path, overwrite=overwrite), self.html()
        with written_whole(path) as file:
            file.write(page.encode(errors="replace"))


def _as_far_as_possible(blocks: Iterator[Block]) -> list[Block]:
    made = []
    try:
        for block in blocks:
            made.append(block)
    except CdvaeError as error:
        made.append(Text(f"Not available. {error}", "unavailable"))
    return made
