"""Runs the gate's stages in one process, as the rules chain them, on directories of images."""

import hashlib
import io
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
from PIL import Image

from synthfaces.alignment.importing import import_dataset
from synthfaces.alignment.locator import FaceLocator
from synthfaces.alignment.settings import ImportSettings
from synthfaces.core.faceset import FaceSet
from synthfaces.io.models.embedder import Embedder, embed_faceset
from synthfaces.io.sources.datasets import open_source
from synthfaces.privacy.pipeline import EmbeddedSet, SourceAuditor


def encode_image(image, image_format="JPEG", quality=95):
    image.save(buffer := io.BytesIO(), image_format, quality=quality)
    return buffer.getvalue()


def encode_transformed(path, transform):
    return encode_image(transform(Image.open(path)))


def write_directory(parent, files):
    """Write `files`, a path or bytes by name, to a new directory under `parent`, and return that directory."""
    directory = Path(mkdtemp(dir=parent))
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content.read_bytes() if isinstance(content, Path) else content)
    return directory


def name_by_identity(prefix, identities):
    """Map `PREFIX<identity>/<index>.jpg` to each image of `identities`, a list of lists."""
    return {
        f"{prefix}{identity}/{index}.jpg": path
        for identity, paths in enumerate(identities)
        for index, path in enumerate(paths)
    }


class PerImageCache:
    """Memoizes a model's batched methods per image, since the cases share most of their images."""

    def __init__(self, *args):
        super().__init__(*args)
        self.cached_results = {}

    def call_cached(self, method, images, *args, **kwargs):
        call = repr((method.__name__, args, kwargs))
        keys = [(call, pixels.shape, hashlib.sha256(pixels.tobytes()).digest()) for pixels in map(np.asarray, images)]
        if missing := {key: image for key, image in zip(keys, images, strict=True) if key not in self.cached_results}:
            batch = np.array(list(missing.values())) if isinstance(images, np.ndarray) else list(missing.values())
            self.cached_results.update(zip(missing, method(batch, *args, **kwargs), strict=True))
        return [self.cached_results[key] for key in keys]


class CachedEmbedder(PerImageCache, Embedder):
    def __call__(self, *args, **kwargs):
        embeddings = self.call_cached(super().__call__, *args, **kwargs)
        return np.array(embeddings, np.float32).reshape(-1, self.embedding_size)


class CachedLocator(PerImageCache, FaceLocator):
    def __call__(self, *args, **kwargs):
        return self.call_cached(super().__call__, *args, **kwargs)

    def find_all(self, *args, **kwargs):
        return list(map(list, self.call_cached(super().find_all, *args, **kwargs)))


class ImportedSet:
    def __init__(self, path, judge, locator, **settings):
        self.judge, self.locator = judge, locator
        self.work_directory = Path(mkdtemp(dir=path.parent))
        import_dataset(
            path,
            ImportSettings(path=".", **settings),
            locator,
            self.work_directory / "faces",
            self.work_directory / "rejected.csv",
        )
        self.faceset = FaceSet(self.work_directory / "faces")
        self.embeddings = embed_faceset(self.faceset, judge)
        self.dataset = EmbeddedSet(self.faceset, open_source(path, None, self.faceset.identity_from), self.embeddings)


class AuditedSource(ImportedSet):
    def __init__(self, path, judge, locator, forgotten=(), **settings):
        super().__init__(path, judge, locator, **settings)
        self.auditor = SourceAuditor(self.dataset, judge, locator, self.work_directory, forgotten)
        self.coverage, self.calibration = self.auditor.faces.coverage, self.auditor.index.calibration

    def run_gate(self, path, records=None, **settings):
        """Audit the set at `path`. Return its verdict, with the `passed` identities and the `withheld` list."""
        synthetic = ImportedSet(path, self.judge, self.locator, **settings)
        result = self.auditor.audit_set(synthetic.dataset, synthetic.work_directory, records=records)
        passed = set(synthetic.faceset.table["identity"][result.passed])
        return result.summary | {"passed": passed, "withheld": result.withheld}
