from job import RuleJob
from synthfaces.report.figures import draw_figures

with RuleJob() as job:
    draw_figures(job.load_results(), job.params.private, job.output())
