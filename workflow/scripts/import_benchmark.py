from job import RuleJob
from synthfaces.alignment.importing import import_benchmark, import_held_out, import_templates
from synthfaces.study.forgetting import get_forgotten_digests

with RuleJob() as job:
    settings, source = job.study.benchmarks[job.wildcards.benchmark], job.input("source")
    outputs = job.output("faceset"), job.output("pairs"), job.output("rejected")
    if name := settings.held_out_of:
        summary = import_held_out(
            source, job.study.get_dataset(name), get_forgotten_digests(job.study, name), job.create_locator(), *outputs
        )
    elif settings.protocol == "ijb":
        summary = import_templates(source, settings.size, job.threads, *outputs)
    else:
        summary = import_benchmark(
            source, job.get_optional_input("pairs"), settings, job.create_locator(), *outputs, settings.group_from
        )
    job.write_summary(summary)
