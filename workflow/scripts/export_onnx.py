from job import RuleJob
from synthfaces.io.models.runtimes import export_onnx

with RuleJob() as job:
    export_onnx(job.input("weights"), job.output())
