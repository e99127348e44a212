# Tables, figures and pages.


rule tables:
    """Write the results as CSV files. Each is an output, so that it is a valid target."""
    input:
        bind_inputs(jobs.get_tables_inputs),
    output:
        directory(paths.TABLES),
        paths.list_table_files(study),
    log:
        get_log_file("tables"),
    conda:
        CONDA_ENVIRONMENT
    resources:
        **build_resources(scale_memory(1000, 0), scale_runtime(10**7)),
    params:
        study=study.model_dump(mode="json"),
        library=LIBRARY_DIGEST,
    script:
        "../scripts/tables.py"


rule figures:
    """Draw the public figures, as PNG and PDF."""
    input:
        bind_inputs(jobs.get_figures_inputs),
    output:
        directory(paths.FIGURES),
    log:
        get_log_file("figures"),
    conda:
        CONDA_ENVIRONMENT
    resources:
        **build_resources(scale_memory(2000, 0.5), scale_runtime(10**6)),
    params:
        study=study.model_dump(mode="json"),
        private=False,
        library=LIBRARY_DIGEST,
    script:
        "../scripts/figures.py"


use rule figures as private_figures with:
    output:
        directory(paths.PRIVATE_FIGURES),
    log:
        get_log_file("private_figures"),
    params:
        study=study.model_dump(mode="json"),
        private=True,
        library=LIBRARY_DIGEST,


rule report:
    """Write the public and the private page."""
    input:
        bind_inputs(jobs.get_report_inputs),
    output:
        public=report(paths.REPORT),
        private=paths.PRIVATE_REPORT,
    log:
        get_log_file("report"),
    conda:
        CONDA_ENVIRONMENT
    resources:
        **build_resources(scale_memory(2000, 0.5), scale_runtime(10**7)),
    params:
        study=study.model_dump(mode="json"),
        library=LIBRARY_DIGEST,
    script:
        "../scripts/pages.py"
