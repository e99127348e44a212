"""Check that the baselines match the library, and that the benchmarks run."""

import pkgutil
import subprocess
import sys

import pytest
import torch

import gpu_check
import plain_stylegan
import scale
from checks.training import TRAINERS, check_resume
from fixtures import Fixtures
from plain_stylegan import run_discriminator, run_mapping, run_synthesis
from speedups import OPTIMIZATIONS
from support import ROOT, TINY_GENERATOR, assert_close
from synthfaces.core.runtime import Runtime
from synthfaces.methods.generators.stylegan.discriminator import StyleGanDiscriminator
from synthfaces.networks.shapes import StyleGanShape
from synthfaces.networks.stylegan import StyleGan2


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 2e-2)])
def test_plain_stylegan_matches_library(dtype, tolerance, monkeypatch):
    monkeypatch.setattr(plain_stylegan, "_cast_for_resolution", lambda x, size, _: x.to(dtype) if size > 4 else x)
    shape, z, labels = StyleGanShape(**TINY_GENERATOR), torch.randn(4, 8), torch.tensor([0, 2, 1, 0])
    generator, discriminator = StyleGan2(shape, "abc"), StyleGanDiscriminator(shape, 3)
    for parameter in [*generator.parameters(), *discriminator.parameters()]:
        parameter.data += 0.1 * torch.randn_like(parameter)
    noise = generator.synthesis.get_constant_noise()
    styles = run_mapping(generator.mapping, z, labels)[:, None].expand(-1, generator.synthesis.style_count, -1)
    assert_close(images := run_synthesis(generator, styles, noise), generator(z, labels, noise).detach(), tolerance)
    assert_close(run_discriminator(discriminator, images, labels), discriminator(images, labels).detach(), tolerance)


@pytest.mark.parametrize("name", OPTIMIZATIONS)
def test_optimization_patch_target_exists(name):
    assert callable(pkgutil.resolve_name(OPTIMIZATIONS[name].patch_target))


@pytest.mark.gpu
@pytest.mark.parametrize("trainer", TRAINERS)
def test_gpu_training_resumes_from_checkpoint(trainer, tmp_path):
    """`check_resume` raises an AssertionError if the next step differs from the uninterrupted training's."""
    check_resume(trainer, Fixtures(tmp_path, Runtime.create("cuda"), tiny=True))


@pytest.mark.slow
@pytest.mark.parametrize("stage", scale.ROW_COUNTS)
def test_scale_benchmark_stage_runs(stage):
    seconds, _ = scale.measure_stage(stage, min(600, scale.ROW_COUNTS[stage]))
    assert seconds > 0


@pytest.mark.parametrize(("peer_rate", "outcome"), [(99, "passed"), (101, "FAILED: slower than peer")])
def test_gpu_check_fails_on_a_ratio_under_one(runtime, tmp_path, monkeypatch, peer_rate, outcome):
    monkeypatch.setattr(gpu_check, "check_stage", lambda *_: {"default": 100, "baselines": {"peer": peer_rate}})
    assert gpu_check.run_check("align", Fixtures(tmp_path, runtime))["outcome"] == outcome


def test_tiny_gpu_check_passes_without_snakemake(tmp_path):
    program = "import runpy, sys; sys.modules['snakemake'] = None; runpy.run_path('gpu_check.py', run_name='__main__')"
    report_path = tmp_path / "report.md"
    process = subprocess.run(
        [sys.executable, "-c", program, "--tiny", "--out", report_path],
        cwd=ROOT / "benchmarks",
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert report_path.read_text().count("| passed |") == 17
    assert "| plain IDnet step | " in report_path.read_text()
