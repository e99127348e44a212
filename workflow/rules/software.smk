# The software that jobs run in: a conda environment, a container, or the environment of Snakemake itself.
from snakemake.settings.types import DeploymentMethod

from synthfaces.study import deployment, onnx_jobs

USES_CONDA = DeploymentMethod.CONDA in workflow.deployment_settings.deployment_method
USES_APPTAINER = DeploymentMethod.APPTAINER in workflow.deployment_settings.deployment_method
CONDA_ENVIRONMENT = f"../envs/{call_or_exit(deployment.get_conda_environment)}"
# The conda environments and the container have the CPU build of onnxruntime.
HAS_ONNX_CUDA_PROVIDER = not (USES_CONDA or USES_APPTAINER) and onnx_jobs.has_cuda_provider()

if USES_APPTAINER:

    container: deployment.get_container_image()


# A job on a cluster receives the arguments from the main process.
if USES_APPTAINER and workflow.is_main_process:
    recipe = str(SCRIPTS_DIRECTORY.with_name("envs") / deployment.CONTAINER_RECIPE)
    call_or_exit(deployment.check_container, study, recipe, USES_CONDA, workflow.resource_settings.nodes is not None)
    settings = workflow.deployment_settings
    # The user's own arguments come last, and so take precedence.
    settings.apptainer_args = f"{deployment.build_apptainer_arguments(study)} {settings.apptainer_args or ''}"


def count_model_gpus(wildcards):
    """Return the GPUs of a job that mainly runs the model that `wildcards` name: 0 if that is ONNX on the CPU."""
    return int(HAS_ONNX_CUDA_PROVIDER or not onnx_jobs.runs_onnx_model(study, dict(wildcards.items())))


def count_method_gpus(wildcards):
    """Return the GPUs of a job whose method declares that it uses one."""
    gpu_count = getattr(get_job_spec(wildcards).method, "gpus", 1)
    return gpu_count * count_model_gpus(wildcards) if "algorithm" in wildcards.keys() else gpu_count
