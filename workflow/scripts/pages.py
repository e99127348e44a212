from job import RuleJob
from synthfaces.report.pages import write_private_page, write_report

with RuleJob() as job:
    write_report(job.load_results(), job.input("figures"), job.output("public"))
    write_private_page(job.load_results(), job.input("private_figures"), job.output("private"))
