"""Simulated results of a large study. The real audit and gate run on random embeddings instead of faces."""

from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pandas as pd

from support import build_source_index, create_clustered_embeddings, create_noise_faceset
from synthfaces.core.tables import write_summary
from synthfaces.evaluation.separability import measure_separability
from synthfaces.privacy.audit import audit_faces
from synthfaces.privacy.gate import run_gate
from synthfaces.privacy.matching import AuditedFaces
from synthfaces.privacy.settings import GatePolicy
from synthfaces.report.results import StudyResults
from synthfaces.study import lineage
from synthfaces.study.repeats import expand_repeats, get_original_name
from synthfaces.study.settings import EvaluationSettings, Study

REAL_IDENTITY_NAME = "Jane <i>Realperson"
TITLE = "Faces for <b>Ørsted</b> & Co"
GROUPS = ["=1+1", "<script>alert(1)</script>", "Sámi people of the far north, as they described themselves"]
LONG_DATASET, LONG_JUDGE, LONG_MODEL = (f"a_{kind}_with_a_name_that_is_about_as_long_as_names_get" for kind in "sjm")
BENCHMARKS = [*(f"pairs{index}" for index in range(7)), LONG_MODEL]
ACCURACIES = {"on_real": 0.95, "on_leaky": 0.94, "on_kept": 0.85, LONG_MODEL: 0.7, "judge": 0.99, LONG_JUDGE: 0.98}
IDENTITY_COUNT, IMAGES_PER_IDENTITY = 100, 3

CONFIG = {
    "name": TITLE,
    "repeats": 2,
    "datasets": {
        "real": {"path": "/home/jane/photos"},
        "leaky": {"path": "-", "derived_from": "real"},
        "copied": {"path": "-", "derived_from": "real"},
        "mystery": {"path": "-", "synthetic": True},
        "allowed": {"path": "-", "synthetic": True},
        "fresh": {"generator": "gan", "method": "new_identities", "identities": 5, "guide": "on_real"},
        "kept": {"gated": "fresh"},
        "empty": {"generator": "gan", "method": "new_identities", "identities": 5, "guide": "on_real"},
        LONG_DATASET: {"path": "-", "derived_from": "real"},
    },
    "generators": {"gan": {"train_on": "real"}},
    "recognizers": {
        "judge": {"weights": "dlib"},
        LONG_JUDGE: {"weights": "edgeface-s"},
        "on_real": {"train_on": "real"},
        "on_leaky": {"train_on": "leaky"},
        "on_kept": {"train_on": "kept", "epochs": 3},
        LONG_MODEL: {"train_on": LONG_DATASET},
    },
    "benchmarks": {name: {"path": "-"} for name in BENCHMARKS},
    "evaluation": {"judges": ["judge", LONG_JUDGE]},
    "quality": {
        "algorithms": {
            "own": {"method": "faceqnet_style", "train_on": "real", "labeller": "judge"},
            "foreign": {"method": "faceqnet"},
        }
    },
    "privacy": {"allow_unchecked": ["allowed"]},
    "release": {"kept": {"licence": "<u>CC BY</u>"}, "allowed": {}, "leaky": {}},
}


class SimulatedStudy:
    """Writes the result files of `CONFIG` under `directory`, and opens them as a `StudyResults`."""

    def __init__(self, directory):
        self.directory, self.files, self.rng = directory, defaultdict(list), np.random.default_rng(0)
        self.study = expand_repeats(Study.model_validate(CONFIG))
        self.real_embeddings, labels = create_clustered_embeddings(IDENTITY_COUNT, IMAGES_PER_IDENTITY)
        self.source_index = build_source_index(self.real_embeddings, labels)
        self.add_survey("real", len(labels))
        for index, name in enumerate(self.study.datasets):
            identity_count = 0 if "empty" in name else IDENTITY_COUNT
            self.add_dataset(name, *create_clustered_embeddings(identity_count, IMAGES_PER_IDENTITY, seed=index))
        for name in self.study.recognizers:
            self.add_recognizer(name)
        self.add_analyses()
        self.results = StudyResults(self.study, self.files.__getitem__)

    def register_path(self, kind, name):
        (path := self.directory / kind / name).parent.mkdir(parents=True, exist_ok=True)
        self.files[kind] += [path] * (path not in self.files[kind])
        return path

    def add_summary(self, kind, **summary):
        write_summary(path := self.register_path(kind, f"{len(self.files[kind])}.json"), summary)
        return path

    def add_survey(self, name, row_count, unsearched_count=0):
        directory = self.register_path("surveys", name)
        create_noise_faceset(directory / "extra", [])
        write_summary(directory / "coverage.json", {"pictures": row_count, "unsearched_pictures": unsearched_count})
        np.savez(directory / "index.npz", keys=np.arange(row_count), upright=np.ones(row_count, bool))
        pd.DataFrame(columns=["duplicate", "name"], dtype=str).to_parquet(directory / "duplicates.parquet")
        return directory

    def add_dataset(self, name, embeddings, labels):
        prefix = REAL_IDENTITY_NAME if name == "real" else "number"
        faceset = create_noise_faceset(
            self.register_path("facesets", name), [f"{prefix} {label:03d}" for label in labels]
        )
        counts = {"identities": len(faceset.identities), "images": len(faceset), "reasons": {}}
        self.add_summary("datasets", dataset=name, rejected=2 * (name == "copied"), **counts)
        noisy_set = create_clustered_embeddings(len(faceset.identities), IMAGES_PER_IDENTITY, 1.5)
        rates = measure_separability(*noisy_set, EvaluationSettings(bootstrap=20), 0)
        for judge in self.study.judges:
            self.add_summary("separability", dataset=name, judge=judge, **rates)
        if name != "real" and self.study.get_ungated_name(name) == name:
            self.add_verdict(name, faceset, embeddings)

    def add_verdict(self, name, faceset, embeddings):
        """Audit and gate a dataset. Half of `leaky` is real; in `copied`, three identities have one copied image."""
        rows = np.arange(len(faceset))
        is_copy = np.isin(rows, [1, 4, 7]) & (name == "copied")
        is_real = is_copy | ((rows < len(rows) // 2) & (name == "leaky"))
        embeddings[is_real] = self.real_embeddings[rows[is_real]]
        inspection = pd.DataFrame(
            {"copy": is_copy, "possible_copy": is_copy, "likeness": 1.0 * is_copy, "original": rows}
        )
        inspection.to_parquet(inspection_path := self.register_path("inspections", f"{name}.parquet"))
        sources, audits, matches = lineage.trace_dataset_origin(self.study, name).authentic, [], []
        power_model = SimpleNamespace(get_power=lambda _: np.full(len(rows), 0.9))
        for judge in self.study.judges if sources else ():
            matches.append(matches_path := self.register_path("matches", f"{name}/{judge}.parquet"))
            faces = AuditedFaces.from_rows(embeddings, faceset.labels)
            summary = audit_faces(faces, self.source_index, power_model, 99, matches_path)
            audits.append(self.add_summary("audits", dataset=name, judge=judge, same_model_as=None, **summary))
        audit_inputs = {
            "name": name, "faceset": faceset.directory, "inspection": [inspection_path], "audits": audits,
            "matches": matches, "real": [self.directory / "facesets" / source for source in sources],
            "surveys": [self.directory / "surveys" / source for source in sources],
            "obstacle": lineage.get_config_blocking_reason(self.study, name), "independent": self.study.judges,
            "own_survey": [self.add_survey(name, len(rows), 2 * (name == "copied"))],
            "made_elsewhere": False, "is_imported": True, "is_base": False,
        }  # fmt: skip
        outputs = self.register_path("passed", f"{name}.npy"), self.register_path("withheld", f"{name}.csv")
        policy = GatePolicy(allow_unchecked=self.study.allows_unchecked(name))
        self.add_summary("gates", dataset=name, **run_gate([audit_inputs], policy, self.directory, *outputs))

    def add_recognizer(self, name):
        for benchmark in BENCHMARKS:
            correct = self.rng.random(100) < ACCURACIES[get_original_name(self.study, name)]
            pd.DataFrame({"correct": correct}).to_csv(self.register_path("pair_scores", f"{benchmark}/{name}.csv"))
            rates = {"pairs": 100, "accuracy": correct.mean(), "fnmr": 0.1, "fmr": 0.1}
            tar = {"tar": correct.mean(), "tar_low": correct.mean() - 0.05, "tar_high": 1.0}
            groups = [rates | {"group": group, "accuracy": 0.95 - 0.2 * i} for i, group in enumerate(GROUPS)]
            result = rates | {"std": 0.02, "tar": [tar | {"far": 10.0**-power} for power in range(1, 7)]}
            result["groups"] = groups if benchmark == BENCHMARKS[-1] else []
            self.files["acceptance"].append(self.add_summary("verification", name=name, benchmark=benchmark, **result))

    def add_analyses(self):
        names = [name for name in self.study.datasets if "empty" not in name]
        rates = {"images": 100, "identities": 30, "rejected_for_light": 0.0, "fnmr": 0.1, "fmr": "too few impostors"}
        rows = [
            rates | {"group": group, "judge": LONG_JUDGE, "rejected": 0.7 * (group == GROUPS[0])} for group in GROUPS
        ]
        self.add_summary("groups", dataset="real", rows=rows)
        metrics = {"precision": 0.0, "recall": 0.02, "coverage_sample": 50, "variation": 1.0}
        rows = [{"dataset": name, "kid": i, "kid_low": i - 0.1, "kid_high": i + 0.1} for i, name in enumerate(names)]
        self.add_summary("realism", rows=[row | metrics for row in rows])
        summary = defaultdict(list)
        for name in names:
            for algorithm, pauc in ("own", 0.003), ("foreign", 0.0095):
                keys = {"dataset": name, "algorithm": algorithm}
                histogram = np.histogram(self.rng.normal(0.5, 20 * pauc, 300), 40, (0, 1))[0]
                summary["quality"].append(keys | {"images": 300, "mean": 0.5, "std": 20 * pauc, "histogram": histogram})
                paucs = {"pauc": pauc, "pauc_low": pauc - 0.001, "pauc_high": pauc + 0.001, "pauc_random": 0.01}
                curve = {"curve": np.linspace(0.05, 10 * pauc, 200), "starting_error": 0.05, "discard_limit": 0.2}
                summary["edc"].append(keys | paucs | curve | {"judge": LONG_JUDGE, "pairs": 300, "pauc_best": 0.001})
                divergence = {"against": "real", "scores": "quality", "model": algorithm, "kl": self.rng.random()}
                summary["kl"] += [{"dataset": name} | divergence] * (name != "real")
        self.add_summary("symface", **summary)
