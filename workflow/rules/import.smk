# Downloads, the built-in datasets, and benchmarks.


rule download:
    """Download a file through the shared cache. The rule is local, because compute nodes may be offline."""
    output:
        paths.DOWNLOAD,
    log:
        get_log_file("downloads/{download}"),
    wildcard_constraints:
        download=match_any(DOWNLOADS),
    # An unavailable model should fail the run before any training starts.
    # `withdraw` has a higher priority, so that a failed download cannot leave an outdated release in place.
    priority: 50
    localrule: True
    conda:
        CONDA_ENVIRONMENT
    resources:
        **build_resources(scale_memory(1000, 0), scale_runtime(100_000)),
    params:
        url=lambda w: DOWNLOADS[w.download].url,
        sha256=lambda w: DOWNLOADS[w.download].sha256,
    script:
        "../scripts/download.py"


rule unpack:
    """Extract the images behind the paths `orl:` and `lfw:`: a training split, and a test split with its pairs."""
    input:
        bind_inputs(jobs.get_unpack_inputs),
    output:
        train=directory(paths.CORPUS["train"]),
        test=directory(paths.CORPUS["test"]),
        pairs=paths.CORPUS["pairs"],
    log:
        get_log_file("unpack/{corpus}"),
    wildcard_constraints:
        corpus="orl|lfw",
    conda:
        CONDA_ENVIRONMENT
    resources:
        **build_resources(scale_memory(1000, 0), scale_runtime(100_000)),
    params:
        version=lambda w: STAGE_VERSIONS[w.corpus],
    script:
        "../scripts/unpack.py"


rule unpack_more:
    """Extract the images behind `lfw:more`. The rule is separate, because most studies do not use them."""
    input:
        bind_inputs(jobs.get_unpack_inputs),
    output:
        directory(paths.CORPUS["more"]),
    log:
        get_log_file("unpack/{corpus}-more"),
    wildcard_constraints:
        corpus="lfw",
    conda:
        CONDA_ENVIRONMENT
    resources:
        **build_resources(scale_memory(1000, 0), scale_runtime(100_000)),
    params:
        version=STAGE_VERSIONS["lfw"],
    script:
        "../scripts/unpack_more.py"


rule import_benchmark:
    """Align the images that a benchmark's pairs refer to."""
    input:
        bind_inputs(jobs.get_import_benchmark_inputs),
    output:
        faceset=directory(paths.BENCHMARK_FACESET),
        pairs=paths.BENCHMARK_PAIRS,
        rejected=paths.BENCHMARK_REJECTIONS,
        summary=paths.BENCHMARK_SUMMARY,
    log:
        get_log_file("benchmarks/{benchmark}"),
    conda:
        CONDA_ENVIRONMENT
    threads: divide_cores(len(study.benchmarks) + len(study.datasets))
    resources:
        **build_resources(scale_memory(4000, 20), scale_runtime(1000, gpu=True), gpus=1),
    params:
        settings=lambda w: study.benchmarks[w.benchmark].model_dump(mode="json"),
        library=LIBRARY_DIGEST,
    script:
        "../scripts/import_benchmark.py"
