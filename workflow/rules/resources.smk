# The threads, memory, time and GPUs that jobs request.
from importlib.util import find_spec

from synthfaces.study.resources import (
    count_dataset_shards,
    estimate_dataset_size,
    estimate_job_size,
    count_shards,
    estimate_training_size,
)
from synthfaces.study.sbatch import format_sbatch_options
from synthfaces.study.slurm_plugin import cap_slurm_poll_interval, restrict_slurm_retries

# The executor is unknown while rules are parsed, but only cluster executors require a limit on the number of jobs.
IS_SUBMITTING = workflow.is_main_process and workflow.resource_settings.nodes is not None
IS_ON_CLUSTER = IS_SUBMITTING or not workflow.is_main_process
# A training that exceeds the time limit resumes from its checkpoint in the next attempt.
TRAINING_RETRIES = 20 if IS_SUBMITTING else None
# Every attempt requests this much time in addition to its work.
STARTUP_MINUTES = 15
# The throughputs in the rules are those of a GPU.
CPU_SLOWDOWN = 30 if study.device == "cpu" else 1
# The face sets that are embedded, measured and searched in shards.
SHARDED_DATASETS = {
    variant
    for name in study.datasets
    if count_shards(study, name) > 1
    for variant in (name, study.get_unfiltered_name(name))
}

if IS_SUBMITTING and find_spec("snakemake_executor_plugin_slurm"):
    cap_slurm_poll_interval()
    restrict_slurm_retries(is_own_rule)


def divide_cores(job_count):
    """Return the threads for each of `job_count` jobs. On one machine, parallel jobs scale better than threads."""
    if IS_ON_CLUSTER:
        return 8
    return max(1, min(16, (workflow.global_resources["_cores"].value or 8) // max(1, job_count)))


def get_training_threads(wildcards):
    is_main_model = wildcards.section in ("generators", "recognizers")
    return divide_cores(sum(node.section == wildcards.section or not is_main_model for node in TRAININGS))


def get_dataset_threads(wildcards):
    return divide_cores(len(IMPORTED_DATASETS if wildcards.dataset in IMPORTED_DATASETS else study.synthetic_datasets))


def get_gather_threads(wildcards):
    return get_dataset_threads(wildcards) if get_job_spec(wildcards).method.gathering.gpu else 1


def count_job_images(wildcards):
    return estimate_job_size(study, dict(wildcards.items()))


def count_searched_images(wildcards):
    sources = lineage.list_gallery_datasets(study, wildcards.dataset)
    return count_job_images(wildcards) + sum(estimate_dataset_size(study, name) for name in sources)


def count_resident_images(wildcards):
    """A sampler with a guide also keeps the embeddings of the source in memory."""
    return (count_searched_images if study.get_guide(wildcards.dataset) else count_job_images)(wildcards)


def count_training_images(wildcards):
    return estimate_training_size(study, get_job_spec(wildcards).method)


def count_training_samples(wildcards):
    return get_job_spec(wildcards).method.count_images_seen(count_training_images(wildcards))


def scale_memory(base_mb, kb_per_image=1, count_images=count_job_images):
    """Return a function for the resource `mem_mb`, which grows by 50% of its first value on each of two retries."""

    def get_memory(wildcards, attempt):
        requested = int((base_mb + kb_per_image * count_images(wildcards) / 1000) * (1 + min(attempt, 3)) / 2)
        return min(requested, study.cluster.max_memory_mb or requested)

    return get_memory


def scale_runtime(images_per_minute, count_images=count_job_images, gpu=False):
    """Return a function of wildcards for the minutes that a job works, from which its `runtime` follows."""
    slowdown = CPU_SLOWDOWN if gpu else 1
    return lambda wildcards: slowdown * count_images(wildcards) / images_per_minute


def format_gres(gpu_count):
    return ":".join(filter(None, ["gpu", study.cluster.gpu_model, str(gpu_count)]))


def build_resources(memory, work_minutes, gpus=0):
    """Return a rule's resources, with the options in `study.cluster`. `gpus` is an int or a function of wildcards."""
    cluster = study.cluster
    # On one machine, `--resources gpu=N` needs the resource `gpu`.
    uses_gres = IS_ON_CLUSTER and cluster.gpu_request == "gres"

    def count_gpus(wildcards):
        return 0 if study.device == "cpu" else gpus(wildcards) if callable(gpus) else gpus

    def select_by_gpus(get_value, cpu_value=None):
        return lambda wildcards: get_value(gpu_count) if (gpu_count := count_gpus(wildcards)) else cpu_value

    def get_runtime(wildcards, attempt):
        return min(cluster.max_minutes, int(attempt * (STARTUP_MINUTES + work_minutes(wildcards))))

    resources = {
        "mem_mb": memory,
        "runtime": get_runtime,
        "gpu": select_by_gpus(lambda gpu_count: None if uses_gres else gpu_count),
        "gpu_model": select_by_gpus(lambda _: None if uses_gres else cluster.gpu_model),
        "nodes": select_by_gpus(lambda _: 1),
        "slurm_account": lambda wildcards: cluster.account,
        "slurm_partition": select_by_gpus(lambda _: cluster.gpu_partition or cluster.partition, cluster.partition),
        # Only `synthfaces plan` reads this one.
        "work_seconds": lambda wildcards: 60 * work_minutes(wildcards),
    }
    # An unset option is omitted, since a resource of None would override the user's `--default-resources`.
    for key in "qos", "constraint":
        value = getattr(cluster, key)
        if gpu_value := getattr(cluster, f"gpu_{key}") or value:
            resources[key] = select_by_gpus(lambda _, gpu_value=gpu_value: gpu_value, value)
    if uses_gres:
        resources["gres"] = select_by_gpus(format_gres)
    if cluster.sbatch_options:
        resources["slurm_extra"] = format_sbatch_options(cluster.sbatch_options)
    return resources


def build_method_resources(attribute="resources", count_resident=count_job_images, count_processed=count_job_images):
    """Return the resources that the job's method declares in `attribute`.

    Memory scales with `count_resident(wildcards)`, and the runtime with `count_processed(wildcards)`.
    """

    def get_declared(wildcards):
        spec = get_job_spec(wildcards)
        return spec.method.get_resources(spec.methods, attribute)

    def get_memory(wildcards, attempt):
        declared = get_declared(wildcards)
        return scale_memory(declared.memory_mb, declared.kb_per_image, count_resident)(wildcards, attempt)

    def get_work_minutes(wildcards):
        declared = get_declared(wildcards)
        return scale_runtime(declared.images_per_minute, count_processed, declared.gpu)(wildcards)

    return build_resources(get_memory, get_work_minutes, lambda w: count_method_gpus(w) * get_declared(w).gpu)


def add_multinode_resources(resources):
    """Return `resources`, except that a multi-node training requests GPUs per node and starts its ranks with srun."""

    def override_resource(key):
        def get_resource(wildcards):
            gpus = getattr(get_job_spec(wildcards).method, "gpus", 1)
            nodes = study.cluster.count_nodes(gpus) if IS_ON_CLUSTER else 1
            multinode = {"nodes": nodes, "tasks": nodes, "tasks_per_gpu": 0, "mpi": "srun"}
            if nodes > 1:
                return (multinode | {"gres": None if study.device == "cpu" else format_gres(gpus // nodes)}).get(key)
            return resources[key](wildcards) if key in resources else None

        return get_resource

    keys = "gpu", "gpu_model", "gres", "nodes", "tasks", "tasks_per_gpu", "mpi"
    return resources | {key: override_resource(key) for key in keys}
