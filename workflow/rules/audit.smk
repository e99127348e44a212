# The search for real identities and copies in synthetic datasets.


ruleorder: gather_inspections > inspect_pictures


rule survey:
    """Index every face in a dataset's files, including those that its face set lacks."""
    input:
        bind_inputs(jobs.get_survey_inputs),
    output:
        directory(paths.SURVEY),
    log:
        get_log_file("survey/{dataset}"),
    conda:
        CONDA_ENVIRONMENT
    threads: divide_cores(len(study.datasets))
    resources:
        **build_resources(scale_memory(4000), scale_runtime(5000, gpu=True), gpus=1),
    params:
        root=lambda w: jobs.get_list_root(study, w.dataset),
        forgotten=lambda w: (
            get_forgotten_digests(study, w.dataset)
            if isinstance(study.get_dataset(w.dataset), ImportedDataset)
            else []
        ),
        version=STAGE_VERSIONS["survey"],
    script:
        "../scripts/survey.py"


rule calibrate:
    """Estimate a judge's thresholds and power on the authentic data."""
    input:
        bind_inputs(jobs.get_calibrate_inputs),
    output:
        **paths.CALIBRATION,
    log:
        get_log_file("calibrate/{gallery}/{judge}"),
    # The audits wait for it, while the shorter evaluations can fill any gap.
    priority: 10
    conda:
        CONDA_ENVIRONMENT
    threads: divide_cores(len(study.gate_judges) + 1)
    resources:
        **build_resources(scale_memory(4000, 8), scale_runtime(20_000, gpu=True), gpus=1),
    params:
        judge=get_judge_cache_key,
        version=STAGE_VERSIONS["calibrate"],
        precision=study.precision,
    script:
        "../scripts/calibrate.py"


rule inspect_pictures:
    """Search each whole image and each face crop for pixel-level copies of source images."""
    input:
        bind_inputs(jobs.get_inspection_inputs),
    output:
        add_shard_wildcard(paths.INSPECTION),
    log:
        add_shard_wildcard(get_log_file("inspection/{dataset}")),
    conda:
        CONDA_ENVIRONMENT
    threads: divide_cores(len(study.synthetic_datasets) + 1)
    resources:
        **build_resources(
            scale_memory(3000, 2, count_searched_images), scale_runtime(5000, count_searched_images, gpu=True), gpus=1
        ),
    params:
        library=LIBRARY_DIGEST,
    script:
        "../scripts/inspect_pictures.py"


use rule gather_embeddings as gather_inspections with:
    input:
        bind_inputs(jobs.get_gather_rows_inputs, paths.INSPECTION),
    output:
        paths.INSPECTION,
    log:
        get_log_file("inspection/{dataset}"),
    params:
        library=LIBRARY_DIGEST,


rule search:
    """Find the nearest authentic image for each image in one shard of a dataset."""
    input:
        bind_inputs(jobs.get_search_inputs),
    output:
        add_shard_wildcard(paths.NEAREST_NEIGHBORS),
    log:
        add_shard_wildcard(get_log_file("search/{dataset}/{judge}")),
    conda:
        CONDA_ENVIRONMENT
    threads: divide_cores(len(study.synthetic_datasets) + 1)
    resources:
        **build_resources(
            scale_memory(3000, 6, count_searched_images),
            scale_runtime(20_000, count_searched_images, gpu=True),
            gpus=1,
        ),
    script:
        "../scripts/search.py"


rule audit:
    """Find the nearest authentic image for each synthetic image and identity."""
    input:
        bind_inputs(jobs.get_audit_inputs),
    output:
        matches=paths.AUDIT_MATCHES,
        summary=paths.AUDIT_SUMMARY,
    log:
        get_log_file("audit/{dataset}/{judge}"),
    conda:
        CONDA_ENVIRONMENT
    threads: divide_cores(len(study.synthetic_datasets) + 1)
    resources:
        **build_resources(
            scale_memory(3000, 6, count_searched_images),
            scale_runtime(20_000, count_searched_images, gpu=True),
            gpus=1,
        ),
    params:
        percentile=study.privacy.percentile,
        makers=get_alias_cache_keys,
        library=LIBRARY_DIGEST,
    script:
        "../scripts/audit.py"


rule benchmark_overlap:
    """Search a recognizer's training set for the identities of a benchmark."""
    input:
        bind_inputs(jobs.get_benchmark_overlap_inputs),
    output:
        summary=paths.OVERLAP_SUMMARY,
    log:
        get_log_file("overlap/{benchmark}/{dataset}/{judge}"),
    conda:
        CONDA_ENVIRONMENT
    threads: divide_cores(len(study.datasets))
    resources:
        **build_resources(
            scale_memory(4000, 4, lambda w: estimate_dataset_size(study, w.dataset)),
            scale_runtime(2000, gpu=True),
            gpus=count_model_gpus,
        ),
    params:
        judge=get_judge_cache_key,
        library=LIBRARY_DIGEST,
        precision=study.precision,
    script:
        "../scripts/benchmark_overlap.py"
