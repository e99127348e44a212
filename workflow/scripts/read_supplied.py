from pathlib import Path

from job import RuleJob
from synthfaces.io.supplied import SampleIndex, check_results_current
from synthfaces.study.paths import get_fingerprint_file

with RuleJob() as job:
    method, output_directory = job.study.get_section(job.wildcards.section)[job.wildcards.name], job.output("results")
    sample_index = SampleIndex(job.load_external_images(), job.input("path"))
    output_directory.mkdir(parents=True, exist_ok=True)
    method.read(job.input("path"), sample_index, job.study.evaluation, job.seed, output_directory)
    summary = sample_index.write_report(job.output("names"))
    used = {dataset: images for dataset, images in sample_index.images.items() if sample_index.used_counts[dataset]}
    # The fingerprint file survives both a rerun of this job and `synthfaces forget`.
    fingerprint_file = get_fingerprint_file("supplied", f"{job.wildcards.section}-{job.wildcards.name}")
    check_results_current(job.input("path"), used, Path(fingerprint_file))
    job.write_summary(summary)
