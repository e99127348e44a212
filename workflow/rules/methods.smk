# One rule for each kind of method. The method declares a job's inputs, resources and cache key.


ruleorder: gather_dataset > make_dataset > make_edits


rule train:
    """Train a generator, a recognizer or a quality algorithm."""
    input:
        bind_inputs(jobs.get_method_inputs),
    output:
        weights=paths.MODEL,
        summary=paths.TRAINING_SUMMARY,
    log:
        get_log_file("{section}/{name}"),
    wildcard_constraints:
        section=match_any({node.section for node in TRAININGS}),
        name=match_any({node.name for node in TRAININGS}),
    priority: 2
    retries: TRAINING_RETRIES
    conda:
        CONDA_ENVIRONMENT
    threads: get_training_threads
    resources:
        **add_multinode_resources(
            build_method_resources(count_resident=count_training_images, count_processed=count_training_samples)
        ),
    params:
        cache_key=get_method_cache_key,
    script:
        "../scripts/train.py"


rule make_dataset:
    """Import or sample a face set, or select the rows of one that passed the gate."""
    input:
        bind_inputs(jobs.get_method_inputs),
    output:
        **get_dataset_outputs(add_shard_wildcard),
    log:
        add_shard_wildcard(get_log_file("datasets/{dataset}")),
    wildcard_constraints:
        dataset=match_any(set(UNFILTERED_DATASETS) - set(EDITED_DATASETS)),
    priority: 1
    conda:
        CONDA_ENVIRONMENT
    threads: get_dataset_threads
    resources:
        **build_method_resources(count_resident=count_resident_images),
    params:
        cache_key=get_method_cache_key,
    script:
        "../scripts/make_dataset.py"


use rule make_dataset as make_edits with:
    output:
        **get_dataset_outputs(add_shard_wildcard),
        direction=add_shard_wildcard(paths.EDIT_DIRECTION),
    wildcard_constraints:
        dataset=match_any(EDITED_DATASETS),


rule gather_dataset:
    """Concatenate the shards of a face set."""
    input:
        bind_inputs(jobs.get_gather_dataset_inputs),
    output:
        **get_dataset_outputs(),
    log:
        get_log_file("datasets/{dataset}"),
    wildcard_constraints:
        dataset=match_any(name for name in UNFILTERED_DATASETS if count_dataset_shards(study, name) > 1),
    conda:
        CONDA_ENVIRONMENT
    threads: get_gather_threads
    resources:
        **build_method_resources("gathering", count_resident=count_resident_images),
    params:
        cache_key=get_method_cache_key,
    script:
        "../scripts/gather_dataset.py"


rule score_quality:
    """Score each image of a face set with a quality algorithm."""
    input:
        bind_inputs(jobs.get_method_inputs),
    output:
        paths.RAW_QUALITY_SCORES,
    log:
        get_log_file("quality/{dataset}/{algorithm}"),
    wildcard_constraints:
        algorithm=match_any(study.quality.algorithms),
    conda:
        CONDA_ENVIRONMENT
    threads: divide_cores(len(study.datasets))
    resources:
        **build_method_resources("scoring"),
    params:
        cache_key=get_method_cache_key,
    script:
        "../scripts/score_quality.py"


rule metric:
    """Compute a metric of one face set under one judge."""
    input:
        bind_inputs(jobs.get_method_inputs),
    output:
        summary=paths.METRIC_SUMMARY,
    log:
        get_log_file("{metric}/{dataset}/{judge}"),
    wildcard_constraints:
        metric=match_any(["link", *(f"metrics/{name}" for name in study.evaluation.metrics)]),
    conda:
        CONDA_ENVIRONMENT
    resources:
        **build_method_resources(),
    params:
        cache_key=get_method_cache_key,
    script:
        "../scripts/metric.py"


use rule metric as separability with:
    output:
        summary=paths.SEPARABILITY_SUMMARY,
        scores=paths.PAIR_SCORES,
    log:
        get_log_file("separability/{dataset}/{judge}"),
