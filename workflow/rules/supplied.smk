# Exchange of pairs and results with external programs.


rule export_pairs:
    """List the pairs for an external matcher to score."""
    input:
        bind_inputs(jobs.get_export_pairs_inputs),
    output:
        paths.EXPORTED_PAIRS,
    log:
        get_log_file("pairs/{dataset}"),
    wildcard_constraints:
        dataset=match_any(user_files.list_external_datasets(study)),
    conda:
        CONDA_ENVIRONMENT
    resources:
        **build_resources(scale_memory(1500, 20), scale_runtime(20_000)),
    params:
        sampling=PAIR_SAMPLING,
        library=LIBRARY_DIGEST,
    script:
        "../scripts/export_pairs.py"


rule read_supplied:
    """Match a file of quality scores, embeddings or comparison scores to the images that it names."""
    input:
        bind_inputs(jobs.get_read_supplied_inputs),
    output:
        results=directory(paths.SUPPLIED_RESULTS),
        names=paths.SUPPLIED_NAMES,
        summary=paths.SUPPLIED_SUMMARY,
    log:
        get_log_file("supplied/{section}/{name}"),
    wildcard_constraints:
        section="quality|recognizers",
    conda:
        CONDA_ENVIRONMENT
    resources:
        **build_resources(scale_memory(2000, 80), scale_runtime(20_000)),
    params:
        method=lambda w: jobs.get_model_cache_key(study.get_section(w.section)[w.name]),
        # A file that is replaced by a copy can have an older mtime than before.
        file=lambda w: compute_source_fingerprint(study.get_section(w.section)[w.name].path),
        sampling=PAIR_SAMPLING,
        library=LIBRARY_DIGEST,
    script:
        "../scripts/read_supplied.py"
