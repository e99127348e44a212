# Evaluation of datasets and recognizers.


rule realism:
    """Compare each synthetic dataset with the reference: KID, precision, recall and mode collapse."""
    input:
        bind_inputs(jobs.get_realism_inputs),
    output:
        summary=paths.REALISM_SUMMARY,
    log:
        get_log_file("realism"),
    conda:
        CONDA_ENVIRONMENT
    threads: divide_cores(len(study.datasets))
    resources:
        **build_resources(scale_memory(4000, 0.2), scale_runtime(20_000), gpus=1 if study.evaluation.features else 0),
    params:
        reference=study.reference,
        limit=study.evaluation.realism_images,
        seed=study.seed,
        library=LIBRARY_DIGEST,
        precision=study.precision,
    script:
        "../scripts/realism.py"


rule verify:
    """Score a recognizer on a benchmark."""
    input:
        bind_inputs(jobs.get_verify_inputs),
    output:
        scores=paths.VERIFICATION_SCORES,
        summary=paths.VERIFICATION_SUMMARY,
    log:
        get_log_file("verify/{name}/{benchmark}"),
    conda:
        CONDA_ENVIRONMENT
    threads: divide_cores(len(study.recognizers) * len(study.benchmarks))
    resources:
        **build_resources(scale_memory(4000, 8), scale_runtime(2000, gpu=True), gpus=count_model_gpus),
    params:
        judge=lambda w: jobs.get_model_cache_key(study.recognizers[w.name]),
        library=LIBRARY_DIGEST,
        precision=study.precision,
    script:
        "../scripts/verify.py"


rule groups:
    """Compute rejection and error rates by demographic group."""
    input:
        bind_inputs(jobs.get_groups_inputs),
    output:
        summary=paths.GROUPS_SUMMARY,
    log:
        get_log_file("groups/{dataset}"),
    conda:
        CONDA_ENVIRONMENT
    resources:
        **build_resources(scale_memory(2000, 8), scale_runtime(100_000)),
    params:
        library=LIBRARY_DIGEST,
    script:
        "../scripts/groups.py"


rule symface:
    """Compare the datasets' quality and similarity scores: distributions, EDC, KL divergence and edit effects."""
    input:
        bind_inputs(jobs.get_symface_inputs),
    output:
        scores=directory(paths.QUALITY_SCORES),
        summary=paths.SYMFACE_SUMMARY,
    log:
        get_log_file("symface"),
    conda:
        CONDA_ENVIRONMENT
    resources:
        **build_resources(scale_memory(2000, 2), scale_runtime(100_000)),
    params:
        study=study.model_dump(mode="json"),
        library=LIBRARY_DIGEST,
    script:
        "../scripts/symface.py"


rule export_onnx:
    """Write a trained recognizer as ONNX."""
    input:
        bind_inputs(jobs.get_export_onnx_inputs),
    output:
        expand(paths.ONNX_MODEL, section="recognizers", allow_missing=True),
    log:
        get_log_file("onnx/{name}"),
    conda:
        CONDA_ENVIRONMENT
    resources:
        **build_resources(scale_memory(4000, 0), scale_runtime(10**7)),
    params:
        library=LIBRARY_DIGEST,
    script:
        "../scripts/export_onnx.py"
