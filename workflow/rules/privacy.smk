# The gate, and the releases that it permits.


rule gate:
    """Decide which images may be released or shown."""
    input:
        bind_inputs(jobs.get_gate_inputs),
    output:
        passed=paths.PASSED_MASK,
        summary=paths.GATE_SUMMARY,
        withheld=paths.WITHHELD_IMAGES,
    log:
        get_log_file("gate/{dataset}"),
    conda:
        CONDA_ENVIRONMENT
    resources:
        **build_resources(scale_memory(1500, 2, count_searched_images), scale_runtime(100_000)),
    params:
        family=lambda w: jobs.describe_family(study, w.dataset),
        policy=study.privacy.model_dump(include={"min_power", "max_unsearched"}),
        allow_unchecked=lambda w: study.allows_unchecked(w.dataset),
        library=LIBRARY_DIGEST,
    script:
        "../scripts/gate.py"


rule withdraw:
    """Remove the releases and pages that have no current verdict, before any other job runs."""
    input:
        paths.STUDY_FINGERPRINT,
    output:
        touch(paths.WITHDRAWAL_FLAG),
    log:
        get_log_file("withdraw"),
    priority: 100
    localrule: True
    conda:
        CONDA_ENVIRONMENT
    resources:
        **build_resources(scale_memory(500, 0), scale_runtime(100_000)),
    params:
        fingerprints={
            name: paths.get_fingerprint_file("verdicts", study.get_ungated_name(name)) for name in study.release
        },
    script:
        "../scripts/withdraw.py"


rule resemblance:
    """Compare the images that passed with training identities, unseen identities and their parent classes."""
    input:
        bind_inputs(jobs.get_resemblance_inputs),
    output:
        summary=paths.RESEMBLANCE_SUMMARY,
    log:
        get_log_file("resemblance/{dataset}/{judge}"),
    conda:
        CONDA_ENVIRONMENT
    resources:
        **build_resources(scale_memory(1500, 4, count_searched_images), scale_runtime(100_000)),
    params:
        seed=study.seed,
        library=LIBRARY_DIGEST,
    script:
        "../scripts/resemblance.py"


rule release:
    """Write the images that passed the gate, and their data card."""
    input:
        bind_inputs(jobs.get_release_inputs),
    output:
        directory(paths.RELEASE),
    log:
        get_log_file("release/{dataset}"),
    wildcard_constraints:
        dataset=match_any(study.release),
    conda:
        CONDA_ENVIRONMENT
    threads: divide_cores(len(study.release) + 1)
    resources:
        **build_resources(scale_memory(2000, 8), scale_runtime(1000)),
    params:
        settings=lambda w: study.release[w.dataset].model_dump(),
        evaluation=study.evaluation.model_dump(include={"judges", "impostors_per_image", "bootstrap"}),
        percentile=study.privacy.percentile,
        guide=lambda w: study.get_guide(study.get_ungated_name(w.dataset)),
        provenance=lambda w: provenance.describe_provenance(study, w.dataset),
        library=LIBRARY_DIGEST,
    script:
        "../scripts/release.py"
