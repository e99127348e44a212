"""Computing the EER, FMR100 and FMR1000 from comparison scores."""

import numpy as np

from fixtures import Fixtures
from synthfaces.core.runtime import Runtime
from synthfaces.evaluation.error_rates import ErrorRates
from timing import InputSizes, StageBenchmark, Workload

TARGET_RATIO = 5
INPUT_SIZES = InputSizes(50_000, 100_000, 10_000_000, 1_000_000)
TARGET_FMRS = (0.01, 0.001)


def _compute_rate_agreement(actual: np.ndarray, expected: np.ndarray) -> float:
    return 1 - float(np.abs(actual - expected).max())


def create_benchmark(fixtures: Fixtures, count: int) -> StageBenchmark:
    """Compare the error rates of `count` random scores, a tenth of them genuine, with pyeer's."""
    rng = np.random.default_rng(0)
    genuine = rng.normal(0.5, 0.15, count // 10).astype(np.float32)
    impostor = rng.normal(0.05, 0.1, count - len(genuine)).astype(np.float32)

    def prepare_library(_: Runtime) -> Workload:
        def compute_rates() -> np.ndarray:
            rates = ErrorRates.from_scores(genuine, impostor)
            return np.array([rates.compute_eer(), *map(rates.compute_fnmr_at_fmr, TARGET_FMRS)])

        return Workload(count, compute_rates)

    def prepare_pyeer(_: Runtime) -> Workload:
        from pyeer.eer_stats import calculate_roc, get_eer_values, get_fmr_op

        def compute_rates() -> np.ndarray:
            _, fmr, fnmr = calculate_roc(genuine, impostor)
            fnmrs = [get_fmr_op(fmr, fnmr, target_fmr)[1] for target_fmr in TARGET_FMRS]
            return np.array([get_eer_values(fmr, fnmr)[3], *fnmrs])

        return Workload(count, compute_rates)

    return StageBenchmark(f"{count} scores", prepare_library, {"pyeer": prepare_pyeer}, _compute_rate_agreement, 0.995)
