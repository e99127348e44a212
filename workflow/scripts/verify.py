from job import RuleJob
from synthfaces.core.tables import UNTRAINED
from synthfaces.core.weights import read_weights_kind
from synthfaces.evaluation.verification import evaluate_verification

with RuleJob() as job:
    if job.get_optional_input("judge") and read_weights_kind(job.input("judge")) == UNTRAINED:
        job.output("scores").touch()
        job.write_summary({UNTRAINED: True})
    else:
        job.write_summary(
            evaluate_verification(
                job.faces("faceset"), job.input("pairs"), job.load_recognizer("judge"), job.output("scores")
            )
        )
