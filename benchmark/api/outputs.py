"""The files that a command writes beside its records. Each is checked before the work, so a refusal costs no time."""

from collections.abc import Sequence
from itertools import permutations
from pathlib import Path
from typing import Literal

from rvbench.api.inputs_kept import named_inputs, require_no_input, require_outside_classes
from rvbench.catalogue.setup import Setup
from rvbench.core.errors import UserError
from rvbench.core.outputs import destination, require_replaceable
from rvbench.data.png_folder import png_paths, require_room, write_pngs
from rvbench.evaluation.engine.models import Subject
from rvbench.evaluation.kept_points import Keep
from rvbench.evaluation.measures.attack import Cell
from rvbench.evaluation.measures.examples import Examples, gallery

PICTURES = (".png", ".pdf", ".svg")


def picture_path(setup: Setup, option: Literal["plot", "show"] = "plot") -> Path | None:
    if not (file := setup.options[option]):
        return None
    path = Path(file)
    if path.suffix.lower() not in PICTURES:
        raise UserError(f"--{option} writes {' or '.join(PICTURES)}, but the file is named {file}.")
    require_no_input([path], named_inputs(setup))
    if path.suffix.lower() == ".png":
        require_outside_classes([path], setup)
    require_replaceable(path)
    return path


class ExampleFiles:
    """Those of --save-adv and --show."""

    def __init__(self, setup: Setup) -> None:
        saved = setup.options["save_adv"]
        self.setup, self.picture = setup, picture_path(setup, "show")
        self.kept = Keep.ALL if saved else Keep.EXAMPLES if self.picture else Keep.NOTHING
        self.file = Path(saved) if saved and Path(saved).suffix.lower() == ".npz" else None
        self.folder = Path(saved).expanduser() if saved and not self.file else None
        if self.folder and (not setup.goal.eight_bit or self.folder.suffix.lower() in PICTURES):
            raise UserError(
                f"--save-adv writes .npz, but the file is named {saved}. With --8bit it also writes a folder of PNG "
                "files."
            )
        self.paths = [Path(each) for each in (setup.options["plot"], saved, self.picture) if each]
        for one, other in permutations(self.paths, 2):
            if destination(one).is_relative_to(destination(other)):
                raise UserError(f"The outputs {one} and {other} overlap. Give each a place of its own.")
        require_no_input(self.paths, named_inputs(setup))
        if self.file:
            require_replaceable(self.file)

    def require_room(self, subjects: Sequence[Subject]) -> None:
        """What can be checked only once the images are known."""
        if self.kept and (len(subjects), len(self.setup.threats)) != (1, 1):
            raise UserError("--save-adv and --show take one model and one radius.")
        for subject in subjects if self.paths else ():
            images, names = subject.conditions.images, subject.class_names
            examples = png_paths(self.folder, images.labels, names) if self.folder else []
            require_no_input([*self.paths, *examples], images.files())
            if self.folder:
                require_outside_classes(examples, self.setup)
                require_room(self.folder, images, names)

    def write(self, cells: Sequence[Cell]) -> None:
        class_names = cells[0].subject.class_names
        if self.folder:
            examples = Examples.of(cells)
            write_pngs(self.folder, examples.points, examples.labels, class_names)
        if self.file:
            Examples.of(cells).save(self.file)
        if self.picture:
            from rvbench.reports.plots import show_examples

            show_examples(gallery(cells), class_names, self.picture)
