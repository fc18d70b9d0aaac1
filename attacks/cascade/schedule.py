"""Every constant of cascade. docs/cascade.md explains them, and measures what each part is worth."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Start = Literal["known", "blocks", "noise", "best", "near_best", "borrowed"]


class Move(NamedTuple):
    """A kind of run. Its step size, softness and radius each fall from these first values."""

    start: Start
    step: float  # as a share of the radius
    softness: float  # as a multiple of how far a full step moves each activation's input
    share: float = 1.0  # of a round's rows, before any move has paid
    explores: bool = False  # it takes arms from the whole ranking, and not only the nearest
    widening: float = 1.0  # the radius, as a multiple of the real one
    smoothing: float = 0.0  # the decay of a running sum of gradients, which follows a ridge where single ones zigzag


class Rung(NamedTuple):
    """A kind of round."""

    steps: int
    moves: tuple[str, ...]
    share: float  # of the passes, while no kind pays
    draws: int  # for each gradient of a very noisy model


MOVES = {
    "opening": Move("known", 1.0, 0.5),
    "blocks": Move("blocks", 1.0, 0.5, share=4),
    "soft": Move("blocks", 1.5, 2.0, share=3),
    "near_best": Move("near_best", 0.9, 0.3),
    "polish": Move("best", 0.2, 0.03, share=3, smoothing=0.7),
    "gentle": Move("known", 0.3, 0.03, share=4),
    "explore": Move("noise", 2.0, 2.0, explores=True),
    "borrow": Move("borrowed", 1.0, 0.15, explores=True),
    "cross": Move("noise", 1.0, 0.4, share=3, widening=2.5),
    "wide": Move("blocks", 2.5, 4.0, explores=True, widening=6.0),
}

DETECTOR_RUNG = Rung(30, ("gentle", "polish"), 4.0, 1)  # an alarm may go off at any large start


@dataclass(frozen=True)
class Schedule:
    # Arms and their ranks
    classes: int = 9  # the wrong classes of an image that get an arm
    many_classes: int = 13  # the same, where it has more than that
    floor: float = 0.03  # added to every distance
    fatigue: float = 0.8  # the power of the runs that an arm has had, in its rank
    repeats: float = 1.5  # the same for further runs in one round
    trust: float = 0.3  # the power of the distance, in the rank for a move that explores

    # Rounds
    opening_steps: int = 2
    rungs: tuple[Rung, ...] = (
        Rung(4, ("blocks", "explore"), 0.2, 2),
        Rung(10, ("blocks", "soft", "borrow", "wide"), 1.0, 2),
        Rung(20, ("blocks", "soft", "near_best", "polish", "cross", "borrow", "wide"), 4.0, 6),
    )
    rows: float = 0.125  # of a round of 10 steps on a CPU, as a share of the images
    least_rows: int = 16
    queries: int = 24  # in a round of windows; 0 leaves those rounds out
    areas: tuple[float, float] = (0.05, 0.002)  # of the first and the last window, as shares of the image
    window_steps: int = 40  # it takes as many images as a round of so many steps has rows
    windows_share: float = 0.3
    stuck: float = 0.9  # gradients mislead if the opening gains nothing on this share of the images,
    misleading: float = 0.4  # or if windows lower the median log distance by this much
    blind_effort: int = 4  # the search then has this many times the queries, the price and the budget
    estimate_fatigue: float = 100.0  # since a second estimate of an image's gradient adds little

    # Runs
    last_step: float = 0.02
    last_softness: float = 0.02  # as a share of the first, after 20 steps
    jitter: float = 0.7  # each run's softness is drawn within this much of its move's, on a logarithmic scale
    wide_share: float = 0.75  # of a run, in which a wide ball shrinks to the real one
    offers: int = 8  # the perturbations among which a run borrows the best
    lenders: float = 8  # the rank at which an image is a quarter as likely to lend as the most harmed one
    sparse_step: float = 0.6  # L1 and L0 scale the steps by this,
    sparse_softness: float = 4.0  # a softness above 1 by this,
    sparse_widening: float = 1.7  # and raise the widening to this power

    # Pay, which is counted in images
    near: float = 0.1  # the distance at which an image counts as half broken
    promise: float = 0.25  # the weight of an image that has only come nearer
    surprise: float = 1.2  # a fall in an arm's log distance beyond this pays too, since the ranking did not foresee it
    go_on: float = 2.0  # a round that pays this much is repeated before the next kind is tried
    usual_pool: int = 500  # images; with more, go_on and most_patience grow with the root of their number
    move_memory: float = 0.9
    round_memory: float = 0.5

    # The end
    patience: float = 0.5  # the share of the rounds' passes over which pay is summed
    most_patience: float = 1.5  # prices
    least_patience: int = 1500  # passes
    few_left: int = 10  # with fewer images left, that falls in proportion
    earned_patience: int = 700  # or so many passes for each image that the rounds have broken, if that is more
    rough_patience: int = 4  # times as many behind a detector or a branch, and in these norms,
    rough_norms: tuple[str, ...] = ("l2", "l1", "l0")  # whose whole radius can go to one weak spot that few runs find
    price: float = 20_000  # the passes that one more broken image is worth
    least_pay: float = 0.3
    least_budget: int = 0  # passes for each image that is left
    budget: int = 2000  # the most passes for each image,
    least_pool: int = 100  # counting at least so many

    # Gradients
    trial_images: int = 24
    views: int = 4
    softens: bool = True

    # Randomised models
    settled: float = 3.0  # deviations of the noise, beyond which about one draw in 700 goes the other way
    ratings: int = 16  # the draws that compare two points of a very noisy model
    very_noisy: float = 0.1  # a deviation, as a share of the usual margin
    luck: float = 0.25  # of an image; a smaller gain may come from the draws alone, and pays nothing
    quietest: float = 0.1  # the least deviation at a point, as a share of that at the images
    noisy_steps: int = 10  # added to every run
    noisy_step: float = 0.7  # the least first step
    noisy_budget: int = 700  # added to the least budget, since one round gains too little to measure
    noisy_smoothing: float = 0.6


SCHEDULES = {"standard": Schedule(), "thorough": Schedule(price=80_000, least_budget=400, budget=8000)}
