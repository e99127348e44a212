# Per-image embeddings and measures of a face set, and the filter.


ruleorder: select_embeddings > gather_embeddings > embed
ruleorder: gather_measures > measure


rule embed:
    """Compute a face set's unit embeddings."""
    input:
        bind_inputs(jobs.get_embed_inputs),
    output:
        add_shard_wildcard(paths.EMBEDDINGS),
    log:
        add_shard_wildcard(get_log_file("embed/{dataset}/{judge}")),
    # It is the longest job of an audit. Started last, it would leave the other cores idle.
    priority: 5
    conda:
        CONDA_ENVIRONMENT
    threads: divide_cores(len(study.datasets))
    resources:
        **build_resources(scale_memory(4000, 2), scale_runtime(5000, gpu=True), gpus=count_model_gpus),
    params:
        judge=get_judge_cache_key,
        version=STAGE_VERSIONS["embed"],
        precision=study.precision,
    script:
        "../scripts/embed.py"


rule select_embeddings:
    """Select the embeddings of a gated dataset from those of the dataset that it subsets."""
    input:
        bind_inputs(jobs.get_select_embeddings_inputs),
    output:
        paths.EMBEDDINGS,
    log:
        get_log_file("embed/{dataset}/{judge}"),
    wildcard_constraints:
        dataset=match_any(name for name in study.datasets if study.get_ungated_name(name) != name),
    conda:
        CONDA_ENVIRONMENT
    resources:
        **build_resources(scale_memory(1000, 2), scale_runtime(100_000)),
    script:
        "../scripts/select_embeddings.py"


rule measure:
    """Measure eye distance, illumination, pose, smile and age in each unaligned image."""
    input:
        bind_inputs(jobs.get_measure_inputs),
    output:
        add_shard_wildcard(paths.MEASURES),
    log:
        add_shard_wildcard(get_log_file("measure/{dataset}")),
    conda:
        CONDA_ENVIRONMENT
    threads: divide_cores(len(study.datasets))
    resources:
        **build_resources(scale_memory(4000), scale_runtime(300, gpu=True), gpus=1),
    params:
        root=lambda w: jobs.get_list_root(study, w.dataset),
        version=STAGE_VERSIONS["measure"],
    script:
        "../scripts/measure.py"


rule gather_embeddings:
    """Concatenate the shards of a per-image output."""
    input:
        bind_inputs(jobs.get_gather_rows_inputs, paths.EMBEDDINGS),
    output:
        paths.EMBEDDINGS,
    log:
        get_log_file("embed/{dataset}/{judge}"),
    wildcard_constraints:
        dataset=match_any(SHARDED_DATASETS),
    conda:
        CONDA_ENVIRONMENT
    resources:
        **build_resources(scale_memory(1500, 0), scale_runtime(100_000)),
    script:
        "../scripts/gather_rows.py"


use rule gather_embeddings as gather_measures with:
    input:
        bind_inputs(jobs.get_gather_rows_inputs, paths.MEASURES),
    output:
        paths.MEASURES,
    log:
        get_log_file("measure/{dataset}"),


rule apply_filter:
    """Keep the images whose measures are within the filter's limits."""
    input:
        bind_inputs(jobs.get_apply_filter_inputs),
    output:
        **get_dataset_outputs(),
        verdicts=paths.FILTER_DECISIONS,
    log:
        get_log_file("datasets/{dataset}"),
    wildcard_constraints:
        dataset=match_any(filter(study.get_limits, study.datasets)),
    conda:
        CONDA_ENVIRONMENT
    resources:
        **build_resources(scale_memory(2000, 2), scale_runtime(2000)),
    params:
        limits=lambda w: study.get_limits(w.dataset).model_dump(exclude_defaults=True),
        has_age_model=study.quality.age is not None,
        version=STAGE_VERSIONS["filter"],
    script:
        "../scripts/apply_filter.py"
