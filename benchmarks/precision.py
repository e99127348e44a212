"""Measures the effect of `precision: auto` on a benchmark: the accuracy, and the lowest cosine to fp32 embeddings."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from synthfaces.core.faceset import FaceSet
from synthfaces.core.runtime import Runtime
from synthfaces.evaluation.verification import evaluate_verification
from synthfaces.io.models.embedder import Embedder, embed_faceset
from timing import compute_min_cosine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faceset", type=Path, help="an imported benchmark's face set")
    parser.add_argument("pairs", type=Path, help="its pairs.csv")
    parser.add_argument("weights", nargs="+", help="each recognizer's weights file, or dlib")
    args = parser.parse_args()
    auto_runtime, faceset = Runtime.create(threads=2), FaceSet(args.faceset)
    runtimes = dict.fromkeys([auto_runtime.with_fp32(), replace(auto_runtime, bf16=False), auto_runtime])
    for weights in args.weights:
        expected = None
        for runtime in runtimes:
            embedder = Embedder(weights if weights == "dlib" else Path(weights), runtime)
            with tempfile.NamedTemporaryFile() as scores_file:
                accuracy = evaluate_verification(faceset, args.pairs, embedder, Path(scores_file.name))["accuracy"]
            actual = embed_faceset(faceset, embedder)
            expected = actual if expected is None else expected
            raw, centered = (compute_min_cosine(actual - mean, expected - mean) for mean in (0, expected.mean(axis=0)))
            print(f"{weights}, {runtime.arithmetic}: {accuracy:.2%}, cosine {raw:.5f}, centered {centered:.5f}")


if __name__ == "__main__":
    main()
