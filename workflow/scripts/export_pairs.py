from job import RuleJob
from synthfaces.methods.recognizers.supplied_scores import export_pair_list

with RuleJob() as job:
    export_pair_list(job.load_external_images()[job.wildcards.dataset], job.study.evaluation, job.seed, job.output())
