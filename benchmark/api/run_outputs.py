"""The files that `run` writes beside its records."""

from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from typing import Any

from rvbench.api.inputs_kept import named_inputs, require_no_input, require_outside_classes
from rvbench.api.keywords import Location
from rvbench.api.pictures import PICTURES, picture_path
from rvbench.catalogue.setup import Setup
from rvbench.core.errors import UserError
from rvbench.core.outputs import destination, require_replaceable
from rvbench.data.images import Images
from rvbench.data.png_folder import png_paths, require_room, write_pngs
from rvbench.evaluation.examples import Examples, gallery
from rvbench.evaluation.goals import Goal
from rvbench.evaluation.kept_points import Keep
from rvbench.evaluation.runner import Report


@dataclass(frozen=True)
class Outputs:
    plot: Location | None
    save_adv: Location | None
    show: Location | None
    goal: Goal
    setup: Setup

    def __post_init__(self) -> None:
        picture_path("--plot", self.plot, self.setup)
        picture_path("--show", self.show, self.setup)
        if self._folder and (not self.goal.eight_bit or self._folder.suffix.lower() in PICTURES):
            raise UserError(
                f"--save-adv writes .npz, but the file is named {self.save_adv}. With --8bit it also writes a folder "
                "of PNG files."
            )
        for one, other in permutations(self._paths, 2):
            if destination(one).is_relative_to(destination(other)):
                raise UserError(f"The outputs {one} and {other} overlap. Give each a place of its own.")
        require_no_input(self._paths, named_inputs(self.setup))
        if self.save_adv and not self._folder:
            require_replaceable(Path(self.save_adv))

    @property
    def _paths(self) -> list[Path]:
        return [Path(each) for each in (self.plot, self.save_adv, self.show) if each]

    @property
    def keep(self) -> Keep:
        return Keep.ALL if self.save_adv else Keep.EXAMPLES if self.show else Keep.NOTHING

    @property
    def _folder(self) -> Path | None:
        is_folder = self.save_adv and Path(self.save_adv).suffix.lower() != ".npz"
        return Path(self.save_adv).expanduser() if self.save_adv and is_folder else None

    def require_room(self, images: Images, class_names: list[str]) -> None:
        """What can be checked only once the images are known."""
        examples = png_paths(self._folder, images.labels, class_names) if self._folder else []
        require_no_input([*self._paths, *examples], images.files())
        if self._folder:
            require_outside_classes(examples, self.setup)
            require_room(self._folder, images, class_names)

    def write(self, report: Report, records: list[Any], class_names: list[str]) -> None:
        if self.plot:
            from rvbench.reports.plots import plot_runs

            plot_runs(records, Path(self.plot))
        if self._folder:
            examples = Examples.of(report.groups[0])
            write_pngs(self._folder, examples.points, examples.prepared.conditions.images.labels, class_names)
        elif self.save_adv:
            Examples.of(report.groups[0]).save(Path(self.save_adv))
        if self.show:
            from rvbench.reports.plots import show_examples

            show_examples(gallery(report.groups[0]), class_names, Path(self.show))
