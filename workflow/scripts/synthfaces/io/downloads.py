"""The catalog of named weights, and downloads into a cache that all studies share."""

import shutil
from pathlib import Path
from typing import NamedTuple

from synthfaces.core.errors import StudyError
from synthfaces.core.progress import log
from synthfaces.core.user_cache import get_cache_directory

FACEXLIB_URL = "https://github.com/xinntao/facexlib/releases/download"
NVIDIA_URL = "https://nvlabs-fi-cdn.nvidia.com/stylegan2-ada-pytorch/pretrained"
IDIAP_URL = "https://gitlab.idiap.ch/bob/bob.paper.tbiom2023_edgeface/-/raw/master/checkpoints"

HUB_PREFIX = "hf://"
DEFAULT_HUB_FILE = "model.safetensors"


def _format_noncommercial_licence(dataset: str, licence: str) -> str:
    return f"{licence}; trained on {dataset}, which is for non-commercial research"


def _format_combined_licence(dataset: str, licence: str) -> str:
    return f"{licence}; trained on {dataset}, whose own terms apply too"


EDGEFACE_LICENCE = _format_noncommercial_licence("WebFace260M", "CC BY-NC-SA 4.0")
RETINAFACE_LICENCE = _format_noncommercial_licence("WIDER FACE", "MIT")


class CatalogEntry(NamedTuple):
    """A downloadable file, with its licence and, where known, its checksum."""

    url: str
    licence: str
    sha256: str | None = None


CATALOG = {
    "edgeface-base": CatalogEntry("hf://Idiap/EdgeFace-Base/edgeface_base.pt", EDGEFACE_LICENCE),
    "edgeface-s": CatalogEntry("hf://Idiap/EdgeFace-S-GAMMA/edgeface_s_gamma_05.pt", EDGEFACE_LICENCE),
    "edgeface-xs": CatalogEntry("hf://Idiap/EdgeFace-XS-GAMMA/edgeface_xs_gamma_06.pt", EDGEFACE_LICENCE),
    "edgeface-xxs": CatalogEntry("hf://Idiap/EdgeFace-XXS/edgeface_xxs.pt", EDGEFACE_LICENCE),
    "edgeface-xs-q": CatalogEntry(f"{IDIAP_URL}/edgeface_xs_q.pt", EDGEFACE_LICENCE),
    "edgeface-xxs-q": CatalogEntry(f"{IDIAP_URL}/edgeface_xxs_q.pt", EDGEFACE_LICENCE),
    "facexlib-arcface": CatalogEntry(
        f"{FACEXLIB_URL}/v0.1.0/recognition_arcface_ir_se50.pth", _format_noncommercial_licence("MS-Celeb-1M", "MIT")
    ),
    "facenet-vggface2": CatalogEntry(
        "https://github.com/timesler/facenet-pytorch/releases/download/v2.2.9/20180402-114759-vggface2.pt",
        _format_combined_licence("VGGFace2", "MIT"),
    ),
    "cvlface-ir18-casia": CatalogEntry(
        "hf://minchul/cvlface_adaface_ir18_casia", _format_noncommercial_licence("CASIA-WebFace", "code MIT")
    ),
    "cvlface-ir50-casia": CatalogEntry(
        "hf://minchul/cvlface_adaface_ir50_casia", _format_noncommercial_licence("CASIA-WebFace", "code MIT")
    ),
    "cvlface-ir101-ms1mv2": CatalogEntry(
        "hf://minchul/cvlface_adaface_ir101_ms1mv2", _format_noncommercial_licence("MS-Celeb-1M", "code MIT")
    ),
    "cvlface-ir101-webface4m": CatalogEntry(
        "hf://minchul/cvlface_arcface_ir101_webface4m", _format_noncommercial_licence("WebFace260M", "code MIT")
    ),
    "stylegan-ffhq": CatalogEntry("https://www.dropbox.com/s/qyv37eaobnow7fu/stylegan_ffhq.pth?dl=1", "CC BY-NC 4.0"),
    "stylegan2-ffhq": CatalogEntry(f"{NVIDIA_URL}/ffhq.pkl", "NVIDIA Source Code License (non-commercial)"),
    "stylegan2-ffhq-256": CatalogEntry(
        f"{NVIDIA_URL}/transfer-learning-source-nets/ffhq-res256-mirror-paper256-noaug.pkl",
        "NVIDIA Source Code License (non-commercial)",
    ),
    "facexlib-retinaface": CatalogEntry(f"{FACEXLIB_URL}/v0.1.0/detection_Resnet50_Final.pth", RETINAFACE_LICENCE),
    "facexlib-retinaface-mobile": CatalogEntry(
        f"{FACEXLIB_URL}/v0.1.0/detection_mobilenet0.25_Final.pth", RETINAFACE_LICENCE
    ),
    "facexlib-hopenet": CatalogEntry(
        f"{FACEXLIB_URL}/v0.2.0/headpose_hopenet.pth", _format_combined_licence("300W-LP", "Apache-2.0")
    ),
    "faceqnet-v1": CatalogEntry(
        "https://github.com/uam-biometrics/FaceQnet/releases/download/v1.0/FaceQnet_v1.h5",
        _format_combined_licence("VGGFace2", "not stated"),
    ),
    "c3ae": CatalogEntry(
        "https://raw.githubusercontent.com/StevenBanama/C3AE/9cfd0cb/model/c3ae_imdb_v89.h5",
        _format_noncommercial_licence("IMDB-WIKI", "BSD-2-Clause"),
        "f5c2fb97285e4394165aa13be56d0877fb5cb3a5fd5178d5be842b19476f7996",
    ),
}

# The copy of Labeled Faces in the Wild that scikit-learn uses: the image archive and the official pairs.
LFW = {
    part: CatalogEntry(f"https://ndownloader.figshare.com/files/{file_id}", "research use", sha256)
    for part, file_id, sha256 in (
        ("archive", 5976018, "055f7d9c632d7370e6fb4afc7468d40f970c34a80d4c6f50ffec63f5a8d536c0"),
        ("pairs", 5976006, "ea42330c62c92989f9d7c03237ed5d591365e89b3e649747777b70e692dc1592"),
    )
}


def _download_from_hub(url: str) -> Path:
    """Download `hf://OWNER/REPOSITORY[@REVISION][/PATH]` into the Hugging Face cache."""
    from huggingface_hub import hf_hub_download

    owner, repository, *path_parts = url.removeprefix(HUB_PREFIX).split("/")
    repository, _, revision = repository.partition("@")
    file_name = "/".join(path_parts) or DEFAULT_HUB_FILE
    return Path(hf_hub_download(f"{owner}/{repository}", file_name, revision=revision or None))


def _get_download_error(path: Path, actual_sha256: str, expected_sha256: str | None) -> str | None:
    with path.open("rb") as stream:
        header = stream.read(64)
    if not header:
        return "returned an empty response: the server may be busy or block scripts. Retry, or use a browser"
    if header.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return "returned a web page; download it with a browser"
    if expected_sha256 and actual_sha256 != expected_sha256.lower():
        return f"has the sha256 {actual_sha256}, not {expected_sha256}"
    return None


def fetch_to_cache(url: str, sha256: str | None, file_name: str) -> Path:
    """Download `url` unless it is cached, validate it, and return its path in the cache.

    pooch and huggingface_hub both write to a temporary file first, so an interrupted download leaves no cache entry.

    Args:
        url: An HTTP(S) or `hf://` URL.
        sha256: The expected checksum, or None to skip that check.
        file_name: The name of the cache entry. It is not used for `hf://` URLs.

    Raises:
        StudyError: If the download fails, is empty, is a web page or has another checksum.
    """
    import pooch

    pooch.get_logger().setLevel("WARNING")
    try:
        if url.startswith(HUB_PREFIX):
            cached_path = _download_from_hub(url)
        else:
            cached_path = Path(pooch.retrieve(url, None, file_name, get_cache_directory()))
    # pooch and huggingface_hub raise different exceptions for HTTP errors, timeouts and truncated responses.
    except Exception as error:
        raise StudyError(
            f"{url} could not be downloaded ({' '.join(str(error).split())[:300]}). "
            "Download it manually, and set its path in the config."
        ) from error
    actual_sha256 = pooch.file_hash(str(cached_path))
    if message := _get_download_error(cached_path, actual_sha256, sha256):
        cached_path.resolve().unlink()
        raise StudyError(f"{url} {message}")
    log.info("%s has the sha256 %s", url, actual_sha256)
    return cached_path


def download_file(url: str, sha256: str | None, output_path: Path) -> None:
    """Fetch `url` through the cache, and copy it atomically to `output_path`."""
    cached_path = fetch_to_cache(url, sha256, output_path.name)
    temporary_path = output_path.with_name(f"{output_path.name}.part")
    shutil.copyfile(cached_path, temporary_path)
    temporary_path.replace(output_path)
