"""The built-in metrics, which every study computes for a face set under a judge."""

from synthfaces.evaluation.settings import ScoringSettings
from synthfaces.methods import Job, Metric, Summary


class Separability(Metric, ScoringSettings):
    """Verification error rates and intra-class variance of a face set, from a judge's embeddings."""

    def measure(self, job: Job) -> Summary:
        from synthfaces.evaluation.separability import measure_faceset_separability

        return measure_faceset_separability(
            job.faces("faceset"), job.load_array("embeddings"), self, job.seed, job.output("scores")
        )


class SuppliedSeparability(Metric, ScoringSettings):
    """Separability from the supplied scores of an external matcher."""

    def measure(self, job: Job) -> Summary:
        from synthfaces.evaluation.separability import measure_score_separability
        from synthfaces.methods.recognizers.supplied_scores import load_scores

        faceset = job.faces("faceset")
        pairs, variances = load_scores(job.input("supplied") / f"{faceset.directory.name}.npz")
        return measure_score_separability(faceset, pairs, variances, self, job.seed, job.output("scores"))


class IdentityLink(Metric):
    """Similarity between each synthetic identity and the real identity with the same class label."""

    random = False

    def measure(self, job: Job) -> Summary:
        from synthfaces.evaluation.separability import measure_identity_link

        real = job.faces("classes"), job.load_array("classes_embeddings")
        return measure_identity_link(*real, job.faces("faceset"), job.load_array("embeddings"))
